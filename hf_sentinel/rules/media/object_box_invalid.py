"""A detector's boxes are not `[centre x, centre y, width, height]` as fractions of the image, one for each object.

A negative size or a missing box crashes the loss. Boxes in pixels are a warning: the run finishes and learns nothing.

Fix: give the image processor COCO's `[x, y, width, height]` in pixels, and let it convert them.
"""

from collections.abc import Iterable

import numpy as np

from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, RowRule, Seen, Words, counted, rows_where, values_where

_LARGEST_SHARE = 2
"""Augmentation may push a box somewhat beyond the image."""
_CONVERT = Words(
    "give the image processor COCO's [x, y, width, height] in pixels, and train on the labels that it returns"
)


class ObjectBoxInvalid(RowRule):
    severity = "error"

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        return ["boxes"] if contract.object_classes and chunk.has("boxes", "class_labels") else []

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        sizes, wanted, stock = chunk[column].sizes, 4 * chunk["class_labels"].sizes, not contract.own_code
        boxes = chunk[column].where(sizes == wanted)
        negative = (boxes.values.reshape(-1, 4) < 0) & [False, False, True, True]
        return [
            *rows_where(sizes < wanted, certain=stock, variant="count"),
            *rows_where(sizes > wanted, certain=False, variant="count"),
            *values_where(boxes, negative.reshape(-1), certain=stock, variant="negative"),
            *values_where(boxes, boxes.values > _LARGEST_SHARE if stock else None, certain=False, variant="pixels"),
        ]

    def detail(self, column: str, row: int, position: int | None, chunk: Chunk, contract: Contract) -> str:
        values = chunk[column].row(row)
        if position is None:
            return f"{counted(len(values), 'coordinate')} for {counted(chunk['class_labels'].sizes[row], 'object')}"
        return f"box {position // 4} is {np.round(values.astype(float).reshape(-1, 4)[position // 4], 3).tolist()}"

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        if seen.variant == "count":
            return Advice('"boxes" that are not one for each class', Words("where you drop a box, drop its class too"))
        if seen.variant == "negative":
            return Advice('a negative width or height in "boxes"', _CONVERT)
        return Advice('"boxes" in pixels, where the model takes shares of the image', _CONVERT)
