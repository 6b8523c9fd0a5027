"""The loss stays at that of a blind guess, or does not move from where it began.

A blind guess is the best that a model can do without looking at its input. With a clear cause, such as a learning rate
that is far too high, the warning can come after 50 steps. Otherwise it comes much later, since the run may only be
starting slowly.

Fix: the finding names the likeliest cause.
"""

from hf_sentinel.rules.kit import Advice, Rule, Words
from hf_sentinel.rules.learning import Circumstances, LikelyCause, likeliest_cause


class NotLearning(Rule):
    def at_chance(self, loss: float, guess: float | None, steps: int, cause: LikelyCause) -> Advice:
        level = f"no better than a blind guess ({guess:.3g})" if guess else "no lower than at its start"
        return Advice(
            f"after {steps:,} steps the loss is {loss:.3g}, {level}. Likeliest cause: {cause.text}", cause.fix
        )

    def constant(self, loss: float, steps: int, run: Circumstances) -> Advice:
        problem = f"the loss was {loss:.4g} at each of {steps:,} steps, whatever the rows"
        if (cause := likeliest_cause(run)).is_plain:
            return Advice(f"{problem}. Likeliest cause: {cause.text}", cause.fix)
        return Advice(
            f"{problem}, as it is when the loss compares the model with itself, or a row with itself",
            Words("see that a reference model shares no trained weight with the model, and that pairs differ"),
        )
