"""Audio or image features do not have the shape that the model requires.

For example, Whisper takes exactly 3,000 frames, and ViT one image size with three channels.

Fix: use the checkpoint's own processor with its default padding, and convert images to RGB.
"""

from collections.abc import Iterable

import numpy as np

from hf_sentinel.report.fixes import Words, quoted
from hf_sentinel.rules.kit import CONVERT_IMAGES, Advice, Chunk, Contract, Hit, Ragged, RowRule, Seen, rows_where


class FeatureShapeMismatch(RowRule):
    severity = "error"
    shapes_only = True

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        flat = ["pixel_values"] * (
            len(contract.shapes.get("pixel_values", ())) == 3 and chunk.has("pixel_values", depth=2)
        )
        return [name for name, dims in contract.shapes.items() if chunk.has(name, depth=len(dims))] + flat

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        required = np.array([size or 0 for size in contract.shapes[column]])
        shapes = _shapes(chunk[column])
        if shapes.shape[1] < len(required):
            return rows_where(chunk[column].sizes > 0, variant="channels")
        wrong = (shapes != required) & (required > 0)
        # Grey, grey with alpha, and RGBA or CMYK.
        other_mode = np.isin(shapes[:, 0], (1, 2, 4)) & (column == "pixel_values" and required[0] == 3)
        return [*rows_where(other_mode, variant="channels"), *rows_where(wrong.any(1) & ~other_mode)]

    def detail(self, column: str, row: int, position: int | None, chunk: Chunk, contract: Contract) -> str:
        return "shape " + " × ".join(map(str, _shapes(chunk[column])[row]))

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        shape = " × ".join(str(size or "any") for size in contract.shapes[seen.column])
        if seen.variant and contract.shapes[seen.column][0] == 3:
            return Advice("an image that does not have three channels", CONVERT_IMAGES, f"{shape} (measured)")
        fix = Words("compute the features again with this checkpoint's own processor, and its default padding")
        if seen.column == "pixel_values":
            fix = Words(
                'pass each image through image.convert("RGB"), then through this checkpoint\'s own image processor'
            )
        return Advice(f"{quoted(seen.stored)} of a shape that the model refuses", fix, f"{shape} (measured)")


def _shapes(column: Ragged) -> np.ndarray:
    return column.lengths[:, None] if column.shapes is None else column.shapes
