"""The resumed run trains other weights than its checkpoint did, so the stored optimizer cannot be loaded.

Usually layers were frozen or unfrozen in between, or the adapter has other targets.

Fix: train the same weights as before, or load the checkpoint as the model and do not resume.
"""

from collections.abc import Sequence

from hf_sentinel.rules.checkpoints import FromWeights
from hf_sentinel.rules.kit import Advice, Rule


class ResumeTrainsOtherWeights(Rule):
    """Names the finding that `monitor.outcome.resuming` makes before the optimizer is loaded."""

    severity = "error"

    def advise(self, stored: Sequence[int], now: Sequence[int], fix: FromWeights) -> Advice:
        before, after = (" + ".join(map(str, sizes)) for sizes in (stored, now))
        problem = f"the optimizer of {fix.checkpoint.name} has {before} tensors, and this run's has {after}"
        return Advice(f"{problem}, so it cannot be loaded; other layers are frozen or trainable than before", fix)
