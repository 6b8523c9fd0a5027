"""A token id is negative, or beyond the model's embedding table.

On a GPU the crash reads `srcIndex < srcSelectDimSize` or `vectorized gather kernel index out of bounds`. Usual causes
are added tokens, another model's tokenizer, and -100 in the inputs.

Fix: call `model.resize_token_embeddings(len(tokenizer))` after adding tokens, or tokenize again with the model's own
tokenizer.
"""

from collections.abc import Iterable

from hf_sentinel.data.columns import IGNORED, holds_tokens
from hf_sentinel.report.fixes import RESIZE, Fix, MapColumn, Words, cell
from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, Range, RowRule, Seen, values_where
from hf_sentinel.rules.remedies import keep_by_values, within


def token_range(column: str, contract: Contract) -> Range | None:
    if column in contract.ranges or column in contract.depths:
        return contract.ranges.get(column)
    return contract.ranges.get("input_ids") or (contract.ranges.get("labels") if contract.predicts_tokens else None)


def beyond_the_table(seen: Seen, contract: Contract, high: int | None) -> tuple[str, Fix] | None:
    """Return the likely cause of ids that are too large, and its fix."""
    tokens = contract.tokens
    if high is None or not seen.values or min(seen.values) < high:
        return None
    if tokens.size and max(seen.values) < tokens.size and high >= (tokens.first_added or 0) - 8:
        return "tokens were added to the tokenizer, but the model was not resized", RESIZE
    if len(seen.values) > 8:
        return "the data looks tokenized for another model", Words("tokenize again, with this model's own tokenizer")
    return None


class TokenOutOfVocab(RowRule):
    """The lookup fails even where `attention_mask` is 0."""

    severity = "error"
    judges_values = True
    bounds = "token ids"
    explained_by = ("wrong-type",)

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        return [name for name in chunk.columns if holds_tokens(name) and token_range(name, contract)]

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        valid = token_range(column, contract)
        assert valid
        allowed = valid.allowed if column in contract.ranges else [value for value in valid.allowed if value != IGNORED]
        return values_where(chunk[column], chunk[column].outside(valid.low, valid.high, allowed), certain=valid.certain)

    def safe_range(self, column: str, chunk: Chunk, contract: Contract) -> Range | None:
        return contract.ranges.get(column)

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        valid = token_range(seen.column, contract)
        assert valid
        problem = "a token id outside the vocabulary"
        fix = keep_by_values(seen, within(valid.low, valid.high, valid.allowed))
        if story := beyond_the_table(seen, contract, valid.high):
            problem, fix = f"{problem}: {story[0]}", story[1]
        elif seen.values == {IGNORED}:
            problem += ": -100 belongs in the labels only"
            fix = MapColumn(
                seen.stored, f"[{contract.tokens.pad or 0} if v == -100 else v for v in {cell(seen.stored)}]"
            )
        return Advice(problem, fix, f"ids {valid}; {valid.source}")

    def missing(self, columns: Iterable[str], contract: Contract) -> str | None:
        if not contract.measured and any(holds_tokens(name) and not token_range(name, contract) for name in columns):
            return "no vocabulary size is known (--model or --vocab-size)"
        return None
