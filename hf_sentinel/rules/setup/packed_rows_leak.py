"""The documents in a packed row can attend to each other.

Restarting `position_ids` keeps them apart only when there is no `attention_mask` and the cache is off.

Fix: remove the mask from packed rows, and set `model.config.use_cache = False`.
"""

from collections.abc import Iterable

import numpy as np

from hf_sentinel.report.fixes import DatasetEdit, Fix, Setting, Steps
from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, RowRule, Seen, values_where


class PackedRowsLeak(RowRule):
    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        leaks = chunk.has("attention_mask", depth=1) or (contract.leaks_packed_rows and not chunk.has("attention_mask"))
        return ["position_ids"] if chunk.has("position_ids", depth=1) and leaks and contract.task == "causal-lm" else []

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        masked = chunk.has("attention_mask", depth=1)
        positions, mask = chunk.lined_up(column, "attention_mask") if masked else (chunk[column], None)
        restarts = np.zeros(positions.values.size, bool)
        restarts[1:] = positions.equals(0)[1:] & (positions.values[:-1] > 0)
        restarts[positions.starts] = False
        if mask:  # Padding restarts the count too.
            restarts[1:] &= mask.equals(1)[1:] & mask.equals(1)[:-1]
        return values_where(positions, restarts, variant="mask" if masked else "cache")

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        unmask = DatasetEdit('dataset.remove_columns("attention_mask")', columns=["attention_mask"])
        steps: list[Fix] = [unmask] if seen.variant == "mask" else []
        steps += [Setting("use_cache", False, "model.config")] * contract.leaks_packed_rows
        fix = Steps(steps, as_settings={"data.separate_documents": True})
        return Advice(f"packed documents that attend to each other, because of the {seen.variant}", fix)
