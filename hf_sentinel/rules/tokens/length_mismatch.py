"""A column that needs one entry per token is longer or shorter than `input_ids`.

The step fails. If the collator pads the difference away, labels may land on the wrong tokens instead, which is a
warning.

Fix: build and truncate the columns together. Spread per-word tags over the tokens with `word_ids()`. For a causal
model, join the prompt and the answer into one sequence.
"""

from collections.abc import Iterable

import numpy as np

from hf_sentinel.report.fixes import KeepRows, Words, cell, quoted
from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, RowFields, RowRule, Seen, counted, rows_where, tasks

JOIN = Words("join the ids: input_ids = prompt + answer; labels = [-100] * len(prompt) + answer")
ALIGN = Words(
    "with encoded = tokenizer(words, is_split_into_words=True, truncation=True), set\n"
    "labels = [-100 if word is None else tags[word] for word in encoded.word_ids()]"
)


class LengthMismatch(RowRule):
    """The labels of an encoder-decoder or a speech model have their own length, and are not compared."""

    severity = "error"
    shapes_only = True

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        if not chunk.has("input_ids") or not (depth := chunk["input_ids"].depth):
            return []
        # A mask with more dimensions is a ready-made attention matrix.
        return [name for name in contract.aligned if chunk.has(name, depth=depth + (name == "bbox"))]

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        return rows_where(_entries(column, chunk) != chunk["input_ids"].lengths)

    def warning_if_hidden(self) -> str | None:
        return "the collator hides it"

    def detail(self, column: str, row: int, position: int | None, chunk: Chunk, contract: Contract) -> str:
        return f"{_entries(column, chunk)[row]:,} entries for {counted(chunk['input_ids'].lengths[row], 'token')}"

    def marked(self, column: str, first: int | None, row: RowFields, contract: Contract) -> Iterable[int]:
        return range(*sorted((len(row[column]), len(row.get("input_ids", ())))))

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        problem = f"{quoted(seen.stored)} of another length than the input"
        if seen.column == "labels" and contract.task == "token-classification":
            return Advice(f"{problem}: the model needs a tag for each token, and these look given per word", ALIGN)
        if 2 * seen.faulty <= seen.total or seen.faulty == 1:  # Stray rows, which say nothing of how the rest was made.
            ids = next(iter(seen.siblings), "input_ids")
            return Advice(
                problem, KeepRows(f"len({cell(seen.stored)}) == len({cell(ids)})", columns=[seen.stored, ids])
            )
        if seen.column == "labels" and contract.task in tasks.GENERATE:
            return Advice(f"{problem}: this model learns from one sequence, not from a source and a target", JOIN)
        return Advice(problem, Words(f"build {quoted(seen.stored)} together with the ids, and cut or pad both alike"))


def _entries(column: str, chunk: Chunk) -> np.ndarray:
    shapes = chunk[column].shapes
    return shapes[:, -2] if column == "bbox" and shapes is not None else chunk[column].lengths
