"""A row's image placeholder tokens do not match its images.

The step fails, or an image silently lands in another row's text. Usually truncation has cut into the placeholders.

Fix: run the processor on the text and images together, and do not truncate inside an image.
"""

from collections.abc import Iterable

import numpy as np

from hf_sentinel.data.columns import IMAGE_GRID
from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, Ragged, RowRule, Seen, Words, counted, rows_where


class ImageTokenMismatch(RowRule):
    """The model checks only a batch's total, so counts that cancel out pass, and so do placeholders without any image.

    Where an image's size sets its number of placeholders, as in Qwen2-VL, that is worked out from `image_grid_thw`.
    """

    severity = "error"

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        if contract.image_token is None or not chunk.has("input_ids", depth=1):
            return []
        countable = contract.tokens_per_image or _has_grids(chunk, contract)
        return ["input_ids"] if countable or (chunk.collated and not has_images(chunk)) else []

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        found = _placeholders(chunk, contract)
        if not has_images(chunk):
            return rows_where(found > 0, certain=False, variant="no image") if chunk.collated else ()
        if (wanted := _wanted(chunk, contract)) is None:
            return ()
        wrong = found != wanted
        if chunk.collated:  # Images are stacked, so one row may own several and the next none.
            broken = found % (contract.tokens_per_image or 1) != 0
            wrong = broken if found.sum() == wanted.sum() or broken.any() else np.ones_like(broken)
        cut = chunk[column].holds(-1, contract.image_token or 0)
        return [*rows_where(wrong & cut, variant="cut"), *rows_where(wrong & ~cut)]

    def detail(self, column: str, row: int, position: int | None, chunk: Chunk, contract: Contract) -> str:
        found, wanted = counted(_placeholders(chunk, contract)[row], "placeholder"), _wanted(chunk, contract)
        known = wanted is not None and (len(chunk[column]) == 1 or not chunk.collated)
        return f"{found}, and its images need {wanted[row]:,}" if known and wanted is not None else found

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        each = contract.tokens_per_image
        limit = f"{each:,} placeholders per image (measured)" if each else None
        if seen.variant == "cut":
            fix = Words(
                "raise the length limit or turn truncation off; for shorter rows, give the processor smaller images"
            )
            return Advice("too few image placeholders, since truncation cut into them", fix, limit)
        problem = (
            "image placeholders but no image" if seen.variant else "image placeholders that do not match its images"
        )
        return Advice(problem, Words("run the processor on text and images together, without truncation"), limit)


def has_images(chunk: Chunk) -> bool:
    return any("pixel" in name or "image" in name for name in (*chunk.columns, *chunk.others))


def _has_grids(chunk: Chunk, contract: Contract) -> bool:
    """Tell whether the grids give the number of placeholders. A video may use the same placeholder."""
    names = (*chunk.columns, *chunk.others)
    return bool(contract.patches_per_token) and IMAGE_GRID in names and not any("video" in name for name in names)


def _wanted(chunk: Chunk, contract: Contract) -> np.ndarray | None:
    """Return how many placeholders each row's images need. For a batch, only the sum of these is right."""
    if _has_grids(chunk, contract):
        grids = chunk.columns.get(IMAGE_GRID) or Ragged.from_array(chunk.others[IMAGE_GRID][None])
        if (grids.sizes % 3).any():
            return None
        tokens = grids.values.reshape(-1, 3).prod(1).astype(np.int64) // (contract.patches_per_token or 1)
        return np.diff(np.append(0, tokens.cumsum())[grids.offsets // 3])
    images, each = chunk.columns.get("pixel_values"), contract.tokens_per_image
    if each and (stacked := chunk.others.get("pixel_values")) is not None:
        return np.array([len(stacked) * each]) if stacked.ndim == 4 else None
    if not each or images is None or images.shapes is None:
        return None
    if chunk.collated and images.depth != 3:  # Such a stack may be filled up with blank images.
        return None
    return each * (images.shapes[:, 0] if images.depth == 4 else images.sizes > 0)


def _placeholders(chunk: Chunk, contract: Contract) -> np.ndarray:
    assert contract.image_token is not None
    return chunk["input_ids"].count(chunk["input_ids"].equals(contract.image_token))
