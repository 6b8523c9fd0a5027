"""A row has no tokens or no audio, usually because the source text has a blank line.

A batch of only such rows fails. If the collator pads the row beside others, it merely teaches nothing, which is a
warning.

Fix: drop the rows.
"""

from collections.abc import Iterable

from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, KeepRows, RowRule, Seen, cell, quoted, rows_where


class EmptyRow(RowRule):
    severity = "error"
    shapes_only = True
    explains_all = True
    passes_in_company = True
    explained_by = ("malformed-row", "null-value", "wrong-type", "wrong-nesting")

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        if chunk.chats:  # Such a row has no ids only for a reason that another rule names.
            return []
        return [name for name in ("input_ids", "input_values", "input_features") if chunk.has(name)][:1]

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        return () if chunk[column].smallest else rows_where(chunk[column].sizes == 0)

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        return Advice(
            f"nothing in {quoted(seen.stored)}", KeepRows(f"len({cell(seen.stored)}) > 0", columns=[seen.stored])
        )
