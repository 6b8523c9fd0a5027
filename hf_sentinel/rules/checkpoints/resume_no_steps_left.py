"""The checkpoint to resume from is at or past the run's last step, so nothing will be trained.

Trainer counts steps and epochs from the start of the first run, even on new data.

Fix: raise `num_train_epochs` or `max_steps`. For new data, load the checkpoint as the model and do not resume.
"""

import math

from hf_sentinel.rules.kit import Advice, Rule, Setting


class ResumeNoStepsLeft(Rule):
    """Names the finding that `monitor.outcome.resuming` makes as training begins.

    Trainer reports such a run as finished, after one step at most.
    """

    def advise(self, name: str, step: int, steps: int, epochs: float | None) -> Advice:
        """`epochs` is None if the run's length is given in steps."""
        problem = f"no steps are left, so nothing will be trained: {name} is at step {step:,}, "
        problem += f"and this run ends at step {steps:,}"
        note = "the total, with what is done; for new data, load the checkpoint as the model and do not resume"
        if epochs is None:
            return Advice(problem, Setting("max_steps", step + steps, note=note))
        return Advice(problem, Setting("num_train_epochs", math.ceil(epochs * (step + steps) / steps), note=note))
