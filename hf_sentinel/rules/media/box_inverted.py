"""A box in `bbox` has a negative width or height, which crashes models such as LayoutLM.

Fix: store boxes as `[x0, y0, x1, y1]` with `x0 <= x1` and `y0 <= y1`.
"""

from collections.abc import Iterable

import numpy as np

from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, MapColumn, RowRule, Seen, cell, values_where


class BoxInverted(RowRule):
    """LayoutLM looks up each box's width and height, so it crashes although every coordinate is in range."""

    severity = "error"
    explained_by = ("index-out-of-range",)

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        return ["bbox"] if chunk.has("bbox", depth=2) else []

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        boxes = chunk[column].where(chunk[column].sizes % 4 == 0)
        corners = boxes.values.reshape(-1, 4)
        flags = np.zeros(corners.shape, bool)
        flags[:, 2:] = corners[:, 2:] < corners[:, :2]
        return values_where(boxes, flags.reshape(-1), certain="inverted-box" in contract.rejects)

    def detail(self, column: str, row: int, position: int | None, chunk: Chunk, contract: Contract) -> str:
        token = (position or 0) // 4
        return f"{chunk[column].row(row)[4 * token : 4 * token + 4].tolist()} at token {token}"

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        ordered = f"[[min(a, c), min(b, d), max(a, c), max(b, d)] for a, b, c, d in {cell(seen.stored)}]"
        return Advice("a box whose corners are in the wrong order", MapColumn(seen.stored, ordered))
