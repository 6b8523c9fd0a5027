"""At least 5% of the rows contain the unknown token, so part of their text is lost.

T5's tokenizer, for example, has no `<` or `{`, and a model trained on such targets writes `<unk>`.

Fix: add the missing characters as tokens and resize the model, or choose another tokenizer.
"""

from collections.abc import Iterable, Mapping

from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, RowRule, Seen, Words, quoted, tasks, values_where


class UnknownTokens(RowRule):
    hinders_learning = True

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        tokens = contract.tokens
        if tokens.unknown in (None, tokens.pad, tokens.eos, tokens.bos):
            return []
        names = ["input_ids", "labels"] if contract.task in tasks.SEPARATE_LABELS else ["input_ids"]
        return [name for name in names if chunk.has(name, depth=1)]

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        assert contract.tokens.unknown is not None
        return values_where(chunk[column], chunk[column].equals(contract.tokens.unknown))

    def worth_reporting(self, counts: Mapping[str, int], rows: int) -> Iterable[str]:
        return counts if counts[""] >= 0.05 * rows else ()

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        fix = Words("tokenizer.add_tokens([...the missing characters...]), then resize the model and tokenize again")
        return Advice(f"the unknown token in {quoted(seen.stored)}, so part of the text is lost", fix)
