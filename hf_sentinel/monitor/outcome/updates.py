"""Watches whether a run's updates are applied, and whether they move its weights. This holds for any loss."""

import math
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from hf_sentinel.contract import Contract
from hf_sentinel.contract.declared import is_own
from hf_sentinel.messages import survived, warn_of_fault
from hf_sentinel.monitor.attempt import Attempt
from hf_sentinel.monitor.current_step import StepNumbers
from hf_sentinel.monitor.note import BatchNote
from hf_sentinel.monitor.outcome.circumstances import circumstances_of
from hf_sentinel.monitor.outcome.weights import WeightSample
from hf_sentinel.rules.base import Advice, Ruling
from hf_sentinel.rules.learning import Circumstances
from hf_sentinel.rules.learning.idle_steps import IdleSteps
from hf_sentinel.rules.learning.loss_scale_collapsed import SMALLEST_SCALE, LossScaleCollapsed
from hf_sentinel.rules.learning.rate_schedule import PlannedRates, RateSchedule
from hf_sentinel.rules.weights.nothing_trainable import NothingTrainable
from hf_sentinel.trainers.learning import may_choose_weights, shows_gradients, updates_any_weight
from hf_sentinel.trainers.stock import StockTrainer

_FIRST_STEPS = 20
_FEWEST_UNLABELLED, _UNLABELLED_SHARE = 3, 0.1
_FEWEST_OVERFLOWS = 10
_MOST_WEIGHTS = 0.75
_POINTS_OF_A_SCHEDULE = 200
_NOT_JUDGED = "whether the updates change the weights is not judged"


class UpdateWatch:
    def __init__(self, attempt: Attempt, adapter: StockTrainer, *, resumed: bool) -> None:
        self._attempt, self._adapter, self._decisions = attempt, adapter, attempt.decisions
        self._resumed = resumed
        """A resumed run may have reached a gradient of zero by learning, so its first steps prove nothing."""
        self.applied = self.overflows = self._overflows_in_a_row = self._bad_losses = 0
        self._without_gradient = self._unlabelled = self._without_rate = 0
        self.at_full_rate = 0
        """This many updates were made at half the optimizer's own rate or more."""
        self._full_rate = 0.0
        self.highest_rate = 0.0
        self._sample: WeightSample | None = None
        self._sample_without_rate: WeightSample | None = None
        self._trainable: dict[str, nn.Parameter] = {}
        self._unreached: list[str] = []
        """These trainable weights have had no gradient in any of the first steps."""
        self._shows_gradients = self._is_shuffled = self.changes_nothing = False
        self._is_working = True

    def before_first_pass(self, *, shuffled: bool) -> None:
        """Stop the run if no update can change anything. Every rank must call this."""
        adapter, can_learn, self._is_shuffled = self._adapter, True, shuffled
        with survived(_NOT_JUDGED):
            groups = adapter.trainer.optimizer.param_groups
            self._full_rate = max((float(one.get("initial_lr", one["lr"]) or 0) for one in groups), default=0)
            self._shows_gradients = shows_gradients(adapter)
            self._judge_schedule()
            can_learn = updates_any_weight(adapter) or may_choose_weights(adapter)
        if not self._attempt.ranks.any(can_learn):
            self.changes_nothing = True
            self._decisions.rule_on([(NothingTrainable(), self._of_frozen_weights())])

    def _of_frozen_weights(self) -> Advice:
        model = self._adapter.model
        trainable = any(weight.requires_grad for weight in model.parameters())
        return NothingTrainable().advice(trainable=trainable, adapted=hasattr(model, "peft_config"))

    def circumstances(self) -> Circumstances:
        """Return what may explain why the run does not learn. This reads the sample of the weights again."""
        attempt, sample = self._attempt, self._sample
        return circumstances_of(self._adapter, attempt.endings.report.findings, attempt.row_count)._replace(
            rate=self.highest_rate,
            unreached=tuple(self._unreached),
            trainable=len(self._trainable),
            greatest_move=sample.greatest_move() if sample else None,
            half_precision=sample.half_precision if sample else None,
        )

    def _judge_schedule(self) -> None:
        """Work out the rates of the whole run. Only a library's function may be asked for steps yet to come."""
        rule, scheduler, planned = RateSchedule(), self._scheduler, self._adapter.trainer.state.max_steps
        if self._resumed or type(scheduler) is not LambdaLR:
            return
        if not is_own(getattr(factor := scheduler.lr_lambdas[0], "func", factor)):
            factors = {step: factor(step) for step in range(0, planned, planned // _POINTS_OF_A_SCHEDULE + 1)}
            if advice := rule.of_factors(factors, self._schedule()):
                self._decisions.advise(rule, advice)

    def observe(self, step: StepNumbers, window: Sequence[BatchNote]) -> None:
        """Count a step before its update. Every rank must call this."""
        if not math.isfinite(step.norm):
            self._count_overflow(step)
            return
        self.applied, self._overflows_in_a_row = self.applied + 1, 0
        self.at_full_rate += 2 * step.rate >= self._full_rate
        self.highest_rate = max(self.highest_rate, step.rate)
        self._without_rate = 0 if step.rate else self._without_rate + 1
        if step.norm == 0 and not any(note.weightless for note in window):
            self._without_gradient += 1
            self._unlabelled += all(note.size and not note.labels for note in window)
        if self._is_working and not self.changes_nothing:
            try:
                self._note_gradients()
                if found := self._idleness(step):
                    self.changes_nothing = True
                    self._decisions.advise(*found)
            except Exception as error:
                self._is_working = False
                warn_of_fault(_NOT_JUDGED, error)

    def _note_gradients(self) -> None:
        if self.applied > _FIRST_STEPS or not self._shows_gradients:
            return
        if self.applied == 1:
            self._trainable = {name: one for name, one in self._adapter.model.named_parameters() if one.requires_grad}
            self._sample = WeightSample(self._trainable.values())
            self._unreached = list(self._trainable)
        self._unreached = [name for name in self._unreached if self._trainable[name].grad is None]

    def _idleness(self, step: StepNumbers) -> Ruling | None:
        adapter, rule = self._adapter, IdleSteps()
        if self._without_rate and (advice := self._idle_without_rate(step)):
            return RateSchedule(), advice
        if self.applied == _FIRST_STEPS and not updates_any_weight(adapter):
            return NothingTrainable(), self._of_frozen_weights()
        if self._resumed:
            return None
        if self._unlabelled >= max(_FEWEST_UNLABELLED, _UNLABELLED_SHARE * self.applied):
            contract = guard.checker.contract if (guard := self._attempt.admission.guard) else Contract()
            return rule, rule.without_labels(self._unlabelled, self.applied, contract)
        if self.applied == _FIRST_STEPS:
            if self._without_gradient == _FIRST_STEPS and (self._shows_gradients or adapter.is_sharded):
                return rule, rule.without_gradients(
                    self.applied, adapter.traits.compares_completions, self.circumstances()
                )
            is_cut_off = self._is_shuffled and len(self._unreached) > _MOST_WEIGHTS * len(self._trainable)
            if is_cut_off and not may_choose_weights(adapter):  # In a fixed order, later rows may reach the rest.
                return rule, rule.unreached(self.circumstances())
        is_due = self.at_full_rate == _FIRST_STEPS and 2 * step.rate >= self._full_rate > 0
        if is_due and self._sample and 2 * self._without_gradient < self.applied and self._sample.greatest_move() == 0:
            return rule, rule.unmoved(self.applied, self.circumstances())
        return None

    def _idle_without_rate(self, step: StepNumbers) -> Advice | None:
        """Judge steps whose rate is zero. Some optimizers keep their real rate elsewhere, so the weights decide."""
        if self._without_rate == 2 and self._shows_gradients:
            self._sample_without_rate = WeightSample(self._adapter.model.parameters())
        if self._without_rate != _FIRST_STEPS or not self._sample_without_rate:
            return None
        if self._sample_without_rate.greatest_move() != 0:
            return None
        return RateSchedule().of_zero_rate(step.number - _FIRST_STEPS + 1, self._schedule())

    @property
    def _scheduler(self) -> Any:
        """The scheduler, without Accelerate's wrapper."""
        scheduler = self._adapter.trainer.lr_scheduler
        return getattr(scheduler, "scheduler", scheduler)

    def _schedule(self) -> PlannedRates:
        trainer = self._adapter.trainer
        is_used = getattr(self._scheduler, "last_epoch", 0) > trainer.state.global_step
        return PlannedRates(trainer.state.max_steps, self._full_rate, trainer.args.learning_rate, is_used)

    def _count_overflow(self, step: StepNumbers) -> None:
        if not (scaler := self._adapter.trainer.accelerator.scaler):
            return
        self.overflows, self._overflows_in_a_row = self.overflows + 1, self._overflows_in_a_row + 1
        self._bad_losses += not math.isfinite(step.loss)
        if self._attempt.ranks.any(scaler.get_scale() >= SMALLEST_SCALE):
            return
        rule = LossScaleCollapsed()
        advice = rule.of_steps(self.overflows, self.applied, self._bad_losses, scaler.get_scale())
        if self._overflows_in_a_row >= _FEWEST_OVERFLOWS:
            self._decisions.rule_on([(rule, advice)], has_progress=bool(self.applied))
        elif self.applied:
            self._decisions.advise(rule, advice)

    def at_the_end(self) -> None:
        """Warn of a run that ended before its scale could collapse, if no scale would have helped any of its steps."""
        if self._bad_losses == self.overflows > 1 and not self.applied:
            rule, scale = LossScaleCollapsed(), self._adapter.trainer.accelerator.scaler.get_scale()
            advice = rule.of_steps(self.overflows, 0, self._bad_losses, scale)
            self._decisions.advise(rule, advice)
