"""`compute_metrics` fails on the -100 with which Trainer pads predictions and labels.

Decoding them raises `OverflowError` at the first evaluation.

Fix: apply `np.where(ids != -100, ids, tokenizer.pad_token_id)` to both before decoding.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from hf_sentinel.data.nested import each_leaf
from hf_sentinel.failure import Failure
from hf_sentinel.rules.kit import IGNORED, METRICS, Advice, Change, Code, Contract, Experiment, FailedBatch, SetupRule

FIX = Code(
    "ids = np.where(ids != -100, ids, tokenizer.pad_token_id)", note="for predictions and labels, before decoding"
)


class IgnoreIndexDecoded(SetupRule):
    """Trainer pads with -100 when it joins batches of different widths.

    The function is tried on made-up predictions, and the warning is given only if it passes without the padding.
    """

    def experiments(self, failed: FailedBatch, contract: Contract) -> Iterator[Experiment[Advice]]:
        def unpadded(names: list[str], given: dict[str, object]) -> dict[str, object]:
            pad = contract.tokens.pad or 0
            return given | {
                name: each_leaf(given[name], lambda ids: np.where(ids == IGNORED, pad, ids)) for name in names
            }

        for names in (["predictions"], ["labels"], ["predictions", "labels"]) if failed.stage == METRICS else ():
            problem = f"compute_metrics fails on {' and '.join(names)} that are padded with -100"
            problem += f", and passes without that ({failed.error}), so the first evaluation may crash"
            yield Experiment(Change(batch=partial(unpadded, names)), Advice(problem, FIX))


def explains(failure: Failure) -> bool:
    """Tell whether `compute_metrics` crashed on this padding in the run. Its inputs are gone, so no trial can tell."""
    in_decoding = "decode" in failure.stack and failure.kind == "index"
    return failure.type == "OverflowError" or in_decoding or "-100" in failure.message
