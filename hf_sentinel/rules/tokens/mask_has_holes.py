"""`attention_mask` is 0 between attended tokens.

Usually two padded sequences were joined, or the mask was made as `input_ids != pad_token_id` while the pad token also
ends each turn.

Fix: join sequences before padding, and take the mask from the tokenizer.
"""

from collections.abc import Iterable

import numpy as np

from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, RowRule, Seen, Words, rows_where


class MaskHasHoles(RowRule):
    explained_by = ("mask-not-binary",)

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        return ["attention_mask"] if chunk.has("attention_mask", depth=1) else []

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        mask = chunk[column]
        if not mask.occurrences(0):
            return ()
        padding = mask.equals(0)
        starts_run = np.empty_like(padding)
        as_bytes = padding.view(np.uint8)  # numpy compares these several times faster than booleans.
        np.greater(as_bytes[:-1], as_bytes[1:], out=starts_run[1:])
        starts_run[mask.starts] = ~padding[mask.starts]
        # Each row that is attended at an end has a run. If there are no more runs than those, there is no hole.
        if np.count_nonzero(starts_run) == np.count_nonzero(mask.holds(0, 1) | mask.holds(-1, 1)):
            return ()
        return rows_where(mask.count(starts_run) > 1)

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        return Advice(
            "a masked gap between attended tokens", Words("join sequences before padding; keep the tokenizer's mask")
        )
