"""A column that the model reads is null, is missing, or has a null inside a list.

The collator fails on it, or drops the labels of the whole batch so that the model returns no loss.

Fix: drop the rows, or fill in the values.
"""

from collections.abc import Iterable

from hf_sentinel.data.columns import FEATURE_COLUMNS, KNOWN_COLUMNS, RowFields, holds_tokens
from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, KeepRows, RowRule, Seen, cell, quoted


class NullValue(RowRule):
    """`default_data_collator` drops a batch's labels when the first is null. Other nulls make a collator fail."""

    severity = "error"
    explains_all = True
    judges_text = True
    explained_by = ("malformed-row",)

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        return [] if chunk.collated else chunk.columns

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        # Text-only rows among rows with images or audio are ordinary, and lack whatever comes with those.
        essential = holds_tokens(column) or (column in KNOWN_COLUMNS and column not in FEATURE_COLUMNS)
        optional = chunk.has("input_ids") and chunk[column].depth and not essential
        return () if optional else [Hit(chunk[column].nulls)]

    def marked(self, column: str, first: int | None, row: RowFields, contract: Contract) -> Iterable[int]:
        return [at for at, value in enumerate(row[column]) if value is None]

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        value = cell(seen.stored)
        condition = f"{value} is not None" + (f" and None not in {value}" if seen.depth == 1 else "")
        return Advice(f"a null in {quoted(seen.stored)}", KeepRows(condition, columns=[seen.stored]))
