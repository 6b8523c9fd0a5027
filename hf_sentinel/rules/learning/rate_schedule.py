"""The schedule keeps the learning rate at or near zero for much of the run.

Either the warm-up is far longer than the run, or the scheduler was made for fewer steps, or the rate itself is 0.

Fix: shorten the warm-up, or make the scheduler for the steps that will really run.
"""

from collections.abc import Mapping
from typing import NamedTuple

from hf_sentinel.rules.kit import Advice, Code, Rule, Setting

_FEWEST_STEPS, _FEWEST_IDLE = 100, 20
_LEAST_PEAK, _IDLE_SHARE = 0.1, 0.25
_NO_RATE = Advice("the learning rate is 0, so no update changes anything", Setting("learning_rate", 5e-5))
_TRAINERS_SCHEDULE = "Trainer(..., optimizers=(optimizer, None))"


class PlannedRates(NamedTuple):
    steps: int
    rate: float
    """This is the rate that the optimizer has."""
    asked: float
    """This is the rate in the training arguments, which an optimizer of the user's own does not read."""
    is_used: bool
    """An earlier run has advanced the schedule."""


class RateSchedule(Rule):
    hinders_learning = True

    def of_factors(self, factors: Mapping[int, float], plan: PlannedRates) -> Advice | None:
        """Judge a schedule by the factor that it gives the rate at steps throughout the run."""
        planned, rate = plan.steps, plan.rate
        if not any(factors.values()) and planned >= _FEWEST_IDLE:
            return self.of_zero_rate(1, plan)
        peak, last_moving = max(factors.values()), max((step for step in factors if factors[step]), default=planned)
        if planned >= _FEWEST_STEPS and peak < _LEAST_PEAK and factors[max(factors)] == peak > factors[0]:
            problem = f"the warm-up is longer than the run: in {planned:,} steps the learning rate only reaches"
            return Advice(f"{problem} {peak * rate:.2g} of {rate:.3g}", Setting("warmup_steps", planned // 10))
        if planned - last_moving >= max(_FEWEST_IDLE, _IDLE_SHARE * planned):
            return self.of_zero_rate(min(step for step in factors if step > last_moving) + 1, plan)
        return None

    def of_zero_rate(self, since: int, plan: PlannedRates) -> Advice:
        if not (plan.rate or plan.asked):
            return _NO_RATE
        if not plan.rate:
            problem = f"the learning rate of your optimizer or its schedule is 0, and {plan.asked:g} is not applied"
            rates = f'for group in optimizer.param_groups: group["lr"] = group["initial_lr"] = {plan.asked:g}'
            return Advice(problem, Code(f"{rates}\n{_TRAINERS_SCHEDULE}"))
        problem = f"the schedule makes the learning rate 0 from step {since:,} of {plan.steps:,}"
        if plan.is_used:
            fix = Code("trainer.lr_scheduler = None", note="before train()")
            return Advice(f"{problem}, as an earlier train() has used it up", fix)
        fix = Code(_TRAINERS_SCHEDULE, note=f"or make the schedule with num_training_steps={plan.steps}")
        return Advice(f"{problem}, as it was made for fewer steps", fix)
