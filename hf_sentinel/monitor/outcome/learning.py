"""Judges whether a run is learning, from the numbers that it computes anyway. It warns at most once."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from hf_sentinel.contract import declared
from hf_sentinel.messages import counted, survived, warn_of_fault
from hf_sentinel.monitor.attempt import Attempt
from hf_sentinel.monitor.current_step import StepNumbers
from hf_sentinel.monitor.loaders.tap import Tap
from hf_sentinel.monitor.note import BatchNote
from hf_sentinel.monitor.outcome import weights
from hf_sentinel.monitor.outcome.curve import LossCurve, MeanLoss
from hf_sentinel.monitor.outcome.guess import BlindGuess
from hf_sentinel.monitor.outcome.updates import UpdateWatch
from hf_sentinel.monitor.spikes import SpikeWatch
from hf_sentinel.rules.base import Advice, Rule
from hf_sentinel.rules.learning import Circumstances, LikelyCause, likeliest_cause
from hf_sentinel.rules.learning.high_first_loss import HighFirstLoss
from hf_sentinel.rules.learning.loss_climbed import LossClimbed
from hf_sentinel.rules.learning.not_learning import NotLearning
from hf_sentinel.rules.learning.untrained_base import UntrainedBase
from hf_sentinel.trainers.learning import means_in_a_loss
from hf_sentinel.trainers.samplers import is_shuffled
from hf_sentinel.trainers.stock import StockTrainer

_STEPS_WITH_A_CAUSE, _STEPS_WITHOUT, _STEPS_IN_A_LONG_RUN = 50, 150, 2000
"""A loss is said to stay at chance after so many steps, according to whether a cause can be seen."""
_MOST_OF_A_RUN = 0.75
_REAL_SIZE = 10_000_000
_NEAR_A_GUESS, _STILL_HIGH = 0.85, 0.6
_LOGGED_STEPS = 30
_FEWEST_BLOCKS, _HARDLY_A_CHANGE = 2, 0.02
_NOT_JUDGED = "whether the run learns is not judged"


class LearningWatch:
    def __init__(self, attempt: Attempt, adapter: StockTrainer, spikes: SpikeWatch, *, resumed: bool) -> None:
        self._attempt, self._adapter, self._spikes, self._resumed = attempt, adapter, spikes, resumed
        self.updates = UpdateWatch(attempt, adapter, resumed=resumed)
        self._curve, self._is_shuffled = LossCurve(0), False
        self._before_resume: MeanLoss | None = None
        self._is_pretrained: bool | None = None
        self._is_working = self._has_warned = False
        self._gathered: Circumstances | None = None

    def before_first_pass(self, tap: Tap) -> None:
        """Look at the run as its callbacks have left it, and stop it if it cannot learn. Every rank must call this."""
        self._is_shuffled = is_shuffled(getattr(tap.loader, "batch_sampler", None))
        self.updates.before_first_pass(shuffled=self._is_shuffled)
        with survived(_NOT_JUDGED):
            self._begin()

    def _begin(self) -> None:
        state, model = self._adapter.trainer.state, self._adapter.model
        logged = [entry for entry in state.log_history if math.isfinite(entry.get("loss", math.nan))] * self._resumed
        self._curve = LossCurve(state.max_steps, logged[0]["loss"] if logged else None)
        last = [entry["loss"] for entry in logged if entry["step"] > state.global_step - _LOGGED_STEPS]
        if last and self._is_shuffled:  # Rows in a fixed order may be harder after the checkpoint.
            self._before_resume = MeanLoss.of(last, state.global_step, 0)._replace(steps=_LOGGED_STEPS)
        self._is_working = not self._adapter.traits.compares_completions
        self._is_pretrained = None if self._adapter.is_sharded else weights.is_pretrained(model)
        if self._has_untrained_base and ((run := self._circumstances()).checkpoint_name or run.values >= _REAL_SIZE):
            self._tell(UntrainedBase(), UntrainedBase().advice(run))

    @cached_property
    def _has_untrained_base(self) -> bool:
        model = self._adapter.model
        return self._is_pretrained is False and bool(weights.frozen_values(model)) and not weights.was_loaded(model)

    @cached_property
    def _guess(self) -> BlindGuess:
        """This is first read after a pass, since a classifier settles its kind of loss at its first batch."""
        adapter, guard = self._adapter, self._attempt.admission.guard
        contract = guard.checker.contract if guard else declared.outline(adapter)
        task = declared.task_of(adapter.model) if adapter.has_the_models_loss and not contract.own_code else None
        head = declared.head_range(adapter.model, contract)
        summed = 1 if task == "causal-lm" else means_in_a_loss(adapter)
        return BlindGuess(task, head.high if head else None, adapter.trainer.args.label_smoothing_factor, summed)

    def observe(self, step: StepNumbers, window: Sequence[BatchNote]) -> None:
        """Take in a step before its update. Every rank must call this."""
        self.updates.observe(step, window)
        if not (self._is_working and math.isfinite(step.loss + step.norm)):
            return
        try:
            for note in window if self._guess.wants_labels else ():
                self._guess.count(note.batch)
            if not self._curve.first:
                self._guess.settle_scale(step.loss)
            if self._curve.add(step.number, step.loss, step.rate):
                self._judge(at_the_end=False)
        except Exception as error:
            self._is_working = False
            warn_of_fault(_NOT_JUDGED, error)

    def at_the_end(self) -> None:
        self.updates.at_the_end()
        self._curve.end_block()
        if self._is_working and self._curve.blocks:
            self._judge(at_the_end=True)

    def _judge(self, *, at_the_end: bool) -> None:
        curve, rule = self._curve, LossClimbed()
        if self._has_warned or self.updates.changes_nothing:
            return
        if len(curve.blocks) == 1 and self._before_resume and curve.has_lost(self._before_resume, self._guess.loss):
            self._tell(rule, rule.after_resume(self._before_resume.loss, curve.blocks[0].loss))
        elif climb := curve.climb(self._guess.loss, shuffled=self._is_shuffled):
            run = self._circumstances(best_rate=climb.best.rate, has_overshot=True)
            checkpoint = self._attempt.recorder.last_checkpoint(climb.last_good_step)
            advice = rule.advice(climb.best.loss, climb.last_good_step, climb.now.loss, checkpoint, run)
            self._tell(rule, advice, trend_since=climb.best.last_step - climb.best.steps)
        elif not self._resumed and len(curve.blocks) >= _FEWEST_BLOCKS:
            self._judge_progress(at_the_end)
            self._judge_start()

    def _judge_start(self) -> None:
        """Warn of a pretrained language model that starts at a blind guess, and does not recover.

        It may only be new to its task, so it gets longer unless its tokenizer is another model's.
        """
        curve, guess, adapter, rule = self._curve, self._guess.loss, self._adapter, HighFirstLoss()
        if not (guess and self._is_pretrained and self._guess.task in ("causal-lm", "masked-lm")):
            return
        if min(curve.start, curve.blocks[0].loss) < _NEAR_A_GUESS * guess or curve.latest.loss < _STILL_HIGH * guess:
            return
        if any(one.is_prompt_learning for one in getattr(adapter.model, "peft_config", {}).values()):
            return
        run, name = self._as_last_gathered(), getattr(adapter.tokenizer, "name_or_path", "")
        foreign = name if run.checkpoint_name and name != run.checkpoint_name else ""
        is_due = not run.earlier and (foreign or self.updates.at_full_rate >= _STEPS_WITH_A_CAUSE)
        if is_due and not (run := self._circumstances()).earlier:
            self._tell(rule, rule.advice(curve.start, guess, foreign, run))

    def _judge_progress(self, at_the_end: bool) -> None:
        """Warn of a loss that stays at chance. With no cause in sight it may be a slow start, and gets longer."""
        curve, guess, rule, steps = self._curve, self._guess.loss, NotLearning(), self.updates.applied
        if steps < _STEPS_WITH_A_CAUSE or 2 * self.updates.at_full_rate < _STEPS_WITH_A_CAUSE:
            return
        if curve.is_constant:
            self._tell(rule, rule.constant(curve.start, steps, self._circumstances()))
            return
        if guess and self._has_untrained_base and curve.latest.loss > _NEAR_A_GUESS * guess:
            self._tell(UntrainedBase(), UntrainedBase().advice(self._circumstances()))
            return
        has_overshot = curve.has_overshot(guess)
        if guess and (late := curve.stays_at(guess, may_be_falling=not has_overshot)):
            planned = self._adapter.trainer.state.max_steps
            is_long = steps >= max(_STEPS_WITHOUT, min(_MOST_OF_A_RUN * planned, _STEPS_IN_A_LONG_RUN))
            if cause := self._cause(has_overshot, must_be_plain=not (is_long and (self._is_pretrained or at_the_end))):
                self._tell(rule, rule.at_chance(late.loss, guess, steps, cause), trend_since=0)
        elif (has_overshot or steps >= _STEPS_WITHOUT) and (at_the_end or len(curve.blocks).bit_count() == 1):
            self._judge_against_start(has_overshot)

    def _judge_against_start(self, has_overshot: bool) -> None:
        """Warn of a loss that stays where it began. The model may have nothing to gain, so the cause must be plain."""
        curve, rule = self._curve, NotLearning()
        late = curve.stays_at(curve.earliest.loss, may_be_falling=not has_overshot)
        if late and (cause := self._cause(has_overshot, must_be_plain=True)):
            self._tell(rule, rule.at_chance(late.loss, None, self.updates.applied, cause), trend_since=0)

    def _cause(self, has_overshot: bool, *, must_be_plain: bool) -> LikelyCause | None:
        """Return the likeliest cause. Only the rate and the loss can make a cause plain that was not so before."""
        if must_be_plain and not likeliest_cause(self._as_last_gathered(has_overshot=has_overshot)).is_plain:
            return None
        cause = likeliest_cause(self._circumstances(has_overshot=has_overshot))
        return cause if cause.is_plain or not must_be_plain else None

    def _circumstances(self, **more: Any) -> Circumstances:
        """Gather the circumstances anew, which walks the whole model and waits for the device."""
        self._gathered = self.updates.circumstances()._replace(is_pretrained=self._is_pretrained)
        return self._gathered._replace(**more)

    def _as_last_gathered(self, **more: Any) -> Circumstances:
        return (self._gathered or self._circumstances())._replace(rate=self.updates.highest_rate, **more)

    def _tell(self, rule: Rule, advice: Advice, trend_since: int | None = None) -> None:
        if self._has_warned or rule.name in self._attempt.config.ignore:
            return
        self._has_warned = True
        if trend_since is not None:
            self._spikes.give_way_to_a_trend(trend_since)
        self._attempt.decisions.advise(rule, advice)

    def summary(self) -> str:
        """Return what the run has learnt, as a short clause."""
        curve, applied, overflows = self._curve, self.updates.applied, self.updates.overflows
        if not applied:
            return f"nothing: all {counted(overflows, 'step')} overflowed" if overflows else "no update was seen"
        steps = counted(applied, "update") + (f" and {counted(overflows, 'overflow')}" if overflows else "")
        if len(curve.blocks) < _FEWEST_BLOCKS:
            return f"{steps}, too few to tell" if self._is_working else f"{steps}; this loss does not show progress"
        first, last = curve.earliest, curve.latest
        course = f"went from {first.loss:.3g} to {last.loss:.3g}, which may be chance,"
        if math.isclose(first.loss, last.loss, rel_tol=_HARDLY_A_CHANGE):
            course = f"stayed near {last.loss:.3g}"
        elif first.is_above(last) or last.is_above(first):
            course = f"{'fell' if last.loss < first.loss else 'rose'} from {first.loss:.3g} to {last.loss:.3g}"
        held_out = [entry["eval_loss"] for entry in self._adapter.trainer.state.log_history if "eval_loss" in entry]
        if len(held_out) > 1:
            steps += f", and in evaluation went from {held_out[0]:.3g} to {held_out[-1]:.3g}"
        guess = f"; a blind guess gives {self._guess.loss:.3g}" if self._guess.loss else ""
        verdict = "not as it should: " if self._has_warned or self.updates.changes_nothing else ""
        return f"{verdict}the loss {course} in {steps}{guess}"
