"""Reading the gradients before each update, and keeping non-finite ones from reaching the weights."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from hf_sentinel import patches
from hf_sentinel.checking.observation import Observation
from hf_sentinel.diagnosis.spikes.findings import to_show
from hf_sentinel.failure import NON_FINITE_GRADIENTS
from hf_sentinel.messages import counted, warn_of_fault
from hf_sentinel.monitor.attempt import Attempt
from hf_sentinel.monitor.current_step import CurrentStep, StepNumbers
from hf_sentinel.monitor.outcome.learning import LearningWatch
from hf_sentinel.monitor.remaking import Remaker
from hf_sentinel.monitor.spikes import SpikeWatch
from hf_sentinel.report import Example
from hf_sentinel.report.fixes import DropRows, Words
from hf_sentinel.rules.rows.non_finite_gradient import NonFiniteGradient
from hf_sentinel.trainers.hooks import TrainerListener
from hf_sentinel.trainers.learning import held_weights
from hf_sentinel.trainers.stock import StockTrainer

RULE = NonFiniteGradient().name


def gradients_of(parameters: Iterable[nn.Parameter]) -> list[torch.Tensor]:
    return [p.grad for p in parameters if p.grad is not None and not p.grad.is_sparse]


def _read(value: torch.Tensor) -> float:
    """Return the sum of the tensor's values, which waits for the device."""
    value = value.sum() if getattr(value, "ndim", 0) else value
    return float(value.full_tensor() if hasattr(value, "full_tensor") else value)


class GradientWatch(TrainerListener):
    def __init__(
        self, attempt: Attempt, adapter: StockTrainer, step: CurrentStep, remaker: Remaker, *, resumed: bool
    ) -> None:
        self._attempt, self._adapter, self._trainer, self._step = attempt, adapter, adapter.trainer, step
        self._remaker = remaker
        self.spikes = SpikeWatch(attempt, adapter, resumed=resumed)
        self.learning = LearningWatch(attempt, adapter, self.spikes, resumed=resumed)
        self._norm: torch.Tensor | None = None
        self.norm_and_loss: tuple[float | None, float | None] = (None, None)
        """The gradient norm and the loss of the latest step that has reached its update."""
        self._follows_an_overflow = self._has_named_rows = False
        self.update_is_doubted = False
        """Non-finite gradients were left to the user's own optimizer, so `check_weights` must follow the update."""

    def on_gradient_norm(self, norm: torch.Tensor) -> None:
        self._norm = norm

    def before_update(self, _: object) -> None:
        logged_norm, ruinous = self._norm, self._check()
        is_suspect = (
            self._may_skip and self._step.number and (ruinous or self._was_dropped or self._scaler_hides_a_bad_loss())
        )
        if is_suspect and self._remaker.after_non_finite_gradients():
            with patches.suspended():
                self._norm = self._adapter.prepare_update()
            if logged_norm is not None:
                logged_norm.copy_(self._norm)
            ruinous = self._check()
        if not ruinous and self._was_dropped and self._step.number:
            self._warn_of_dropped_update()
        self._follows_an_overflow = not math.isfinite(self.norm_and_loss[0] or 0)
        numbers = self._numbers()
        if self.spikes.rejects(numbers, self._step.notes) and self._step.number:
            self._step.undo()
        elif not ruinous and self.norm_and_loss[0] is not None:
            self.learning.observe(numbers, self._step.notes)
        if ruinous and self._step.number:
            self._prevent_update(self._step.number)

    def _numbers(self) -> StepNumbers:
        """Return the step's numbers, which all ranks then judge alike. Every rank must call this."""
        norm, loss = self.norm_and_loss
        own = (math.nan, math.nan) if loss is None or norm is None else (loss, norm)
        notes = self._step.notes
        sizes = sum(note.labels for note in notes), sum(note.size for note in notes)
        rate = max([float(group.get("lr") or 0) for group in self._trainer.optimizer.param_groups], default=0)
        loss, norm, labels, rows = self._attempt.ranks.means((*own, *sizes))
        return StepNumbers(self._attempt.recorder.step, loss, norm, labels, rows, rate)

    @property
    def _may_skip(self) -> bool:
        """Whether rows may be skipped now. A rank that skipped alone would drift away from the others."""
        attempt = self._attempt
        return attempt.config.on_bad_row == "skip" and attempt.ranks.connected and self._adapter.update == "pending"

    @property
    def _was_dropped(self) -> bool:
        """Whether the trainer's own clipping has thrown away gradients that were not numbers, as ms-swift's does."""
        if not math.isnan(self.norm_and_loss[0] or 0) or self._adapter.scales_loss or self._adapter.is_sharded:
            return False
        return not gradients_of(self._trainer.model.parameters())

    def _warn_of_dropped_update(self) -> None:
        """The weights are sound, so the run goes on. Only the first such step is replayed, to name its rows."""
        attempt, step = self._attempt, self._attempt.recorder.step
        replays, self._has_named_rows = attempt.config.diagnose and not self._has_named_rows, True
        rows = self._remaker.rows_with_non_finite_gradients() if replays else []
        cause = f", through {counted(len(rows), 'row')}" if rows else ""
        look = Words(
            f"if it recurs, look at the rows of that step: {to_show(attempt.recorder.folder.output_dir, step)}"
        )
        seen = Observation(
            rule=RULE,
            split="train",
            message=f"step {step} had NaN gradients{cause}, and the trainer dropped its update",
            rows=rows,
            examples=[Example(row=row) for row in rows],
            fix=DropRows(rows, "train", RULE) if rows else look,
        )
        attempt.decisions.warn([seen], 1)

    def _scaler_hides_a_bad_loss(self) -> bool:
        """Return whether a scaler is about to drop a step whose loss, which no scale affects, is not finite.

        Only the first of several dropped steps in a row counts, since a model that overflows would be tried at each.
        """
        (norm, loss), adapter = self.norm_and_loss, self._adapter
        if math.isfinite(norm or 0) or self._follows_an_overflow or not adapter.scales_loss or adapter.is_sharded:
            return False
        return self._attempt.ranks.any(not math.isfinite(loss or 0))

    def _check(self) -> bool:
        """Measure the step, and return whether its update would ruin the weights."""
        try:
            if math.isfinite(self._measure()) or self._adapter.scales_loss:  # A scaler skips its own overflows.
                return False
            if self._would_ruin_weights():
                return True
            if self.norm_and_loss[0] == math.inf:
                self._warn_of_infinite_norm()
        except Exception as error:
            warn_of_fault("the gradients of this step were not checked", error)
        return False

    def _warn_of_infinite_norm(self) -> None:
        recorder = self._attempt.recorder
        message = f"step {recorder.step} had gradients so large that their norm is infinite, so clipping made them zero"
        show = to_show(recorder.folder.output_dir, recorder.step)
        fix = Words(f"such a step learns nothing; if it recurs, scale the loss down, or look at its rows: {show}")
        self._attempt.decisions.warn([Observation(rule=RULE, split="train", message=message, fix=fix)], 1)

    def _measure(self) -> float:
        """Record the step's gradient norm and loss. Return the norm, or 0 where it cannot be known."""
        norm, self._norm, self.norm_and_loss = self._norm, None, (None, None)
        if norm is None:  # Older versions of transformers compute no norm when clipping is off.
            if self._adapter.is_sharded or self._adapter.scales_loss:
                return 0
            norm = torch.nn.utils.get_total_norm(gradients_of(self._trainer.model.parameters()))
        value = _read(norm)
        self.norm_and_loss = measured = value, sum(map(_read, self._step.losses))
        self._attempt.recorder.measured(*measured)
        return value

    def _would_ruin_weights(self) -> bool:
        """Return whether gradients with a non-finite norm are harmful.

        Finite gradients can overflow in the sum of their squares, and clipping then zeroes them harmlessly.
        """
        found = gradients_of(held_weights(self._adapter) or self._trainer.model.parameters())
        return self._adapter.is_sharded or not all(gradient.isfinite().all() for gradient in found)

    def _prevent_update(self, step: int) -> None:
        attempt, decisions, update = self._attempt, self._attempt.decisions, self._adapter.update
        if update == "skipped":  # The weights are sound, so the run would finish.
            message = f"step {step} had non-finite gradients, and DeepSpeed skipped its update"
            show = to_show(attempt.recorder.folder.output_dir, step)
            fix = Words(f"if it recurs, lower the learning rate, or look at the rows of that step: {show}")
            decisions.warn([Observation(rule=RULE, split="train", message=message, fix=fix)], 1)
        elif attempt.config.on_bad_row == "warn":
            message = f"step {step}: {NON_FINITE_GRADIENTS}"
            decisions.warn([Observation(rule=RULE, certain=True, split="train", message=message)], 1)
        elif update == "applied":
            attempt.endings.stop_on_gradients(None, in_time=False)
        elif attempt.config.on_bad_row == "stop" and self._adapter.has_own_update:
            self.update_is_doubted = True
        else:
            self._step.undo()
            skips = decisions.skips_of_step(self._step.notes, RULE) if self._may_skip else []
            if not (skips and decisions.has_room_for(skips)):
                attempt.endings.stop_on_gradients(decisions.save_checkpoint())
            decisions.skip(skips, update=True)

    def check_weights(self) -> None:
        self.update_is_doubted = False
        if not all(weight.isfinite().all() for weight in self._trainer.model.parameters()):
            self._attempt.endings.stop_on_gradients(None, in_time=False)
