"""A row is nested more or less deeply than the model takes, or than the other rows.

Usually `tokenizer(text, return_tensors="pt")` in an unbatched `map` has stored `[[101, ...]]` for `[101, ...]`.

Fix: leave out `return_tensors`, or take `[0]` of the result.
"""

from collections.abc import Iterable

from hf_sentinel.report.fixes import Fix, MapColumns, Words, quoted
from hf_sentinel.rules.kit import CONVERT_IMAGES, Advice, Chunk, Contract, Hit, RowRule, Seen, rows_where

_OF_IMAGES = ("pixel", "image", "video")


class WrongNesting(RowRule):
    severity = "error"
    shapes_only = True
    explains_all = True
    explained_by = ("malformed-row", "null-value", "wrong-type")

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        return chunk.columns

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        values = chunk[column]
        hits = [Hit(values.misnested, variant="uneven")]
        stacked = chunk.has("input_ids") and any(word in column for word in _OF_IMAGES)  # A row may hold several.
        expected = contract.depths.get(column, 1 if column == "input_ids" and not contract.measured else None)
        if values.shapes is not None and expected == values.depth - 1 and not stacked:
            hits += rows_where(values.shapes[:, 0] == 1, certain=contract.measured, variant="extra")
        return hits

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        if seen.variant == "uneven":
            fix: Fix = CONVERT_IMAGES if seen.column == "pixel_values" else Words("store every row the same way")
            return Advice(f"{quoted(seen.stored)} nested differently from the other rows", fix)
        fix = MapColumns("row[name][0]", columns=seen.siblings if seen.stored in seen.siblings else [seen.stored])
        return Advice(f"an extra level of nesting in {quoted(seen.stored)}", fix)
