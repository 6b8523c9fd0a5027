"""In distributed training, a batch has no image, so its rank skips the vision layers while the others wait for it.

The job then hangs until its timeout. Under gradient accumulation, FSDP or DeepSpeed this is only a warning.

Fix: set `ddp_find_unused_parameters=True`. With a sharded model, have the collator add a blank image that is masked
out.
"""

from collections.abc import Iterable

import numpy as np

from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, RowRule, Seen, Setting, Words, rows_where
from hf_sentinel.rules.media.image_token_mismatch import has_images


class TextOnlyBatch(RowRule):
    """The hang is certain under plain DDP, if the vision layers train and each batch ends a step."""

    severity = "error"
    shapes_only = True
    passes_in_company = True

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        return ["input_ids"] if contract.image_layers and chunk.has("input_ids", depth=1) else []

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        ids, layers = chunk[column], contract.image_layers
        assert layers and contract.image_token is not None
        without = (
            np.full(len(ids), not has_images(chunk))
            if chunk.collated
            else ids.count(ids.equals(contract.image_token)) == 0
        )
        return rows_where(without & chunk.training, certain=layers == "each batch" and not contract.own_code)

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        problem = "no image: a rank whose batch is text alone skips the vision layers, and the other ranks wait for it"
        if contract.image_layers == "sharded":
            return Advice(
                problem, Words("have the collator add a blank image to such a batch, with its tokens masked out")
            )
        return Advice(problem, Setting("ddp_find_unused_parameters", True))
