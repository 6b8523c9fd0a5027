"""A setting that you gave the resumed run has no effect, because the checkpoint replaces it.

A checkpoint restores the optimizer's settings, how often to save, evaluate and log, and before transformers 5 the batch
size.

Fix: load the checkpoint as the model and do not resume. To change only an interval, edit its `trainer_state.json`.
"""

from collections.abc import Mapping

from hf_sentinel.rules.checkpoints import FromWeights
from hf_sentinel.rules.kit import Advice, Rule, Words, listed

INTERVALS = ("save_steps", "eval_steps", "logging_steps")


class ResumeOverridesSettings(Rule):
    """Names the finding that `monitor.outcome.resuming` makes as training begins."""

    def advise(self, replaced: Mapping[str, tuple[object, object]], anew: FromWeights) -> Advice:
        """`replaced` holds, for each setting, the value that was asked for and the one that will be used."""
        values = listed(f"{setting}={used} in place of {asked}" for setting, (asked, used) in replaced.items())
        name, only_intervals = anew.checkpoint.name, replaced.keys() <= set(INTERVALS)
        fix = Words(f"set {listed(replaced)} in {name}/trainer_state.json") if only_intervals else anew
        return Advice(f"the run will use what {name} has stored: {values}", fix)
