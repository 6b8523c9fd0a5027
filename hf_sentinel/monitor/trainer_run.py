"""Following one `train()`, `evaluate()` or `predict()` from inside, by wrapping a few public methods of the trainer."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import torch
import xxhash
from torch.utils.data import DataLoader
from transformers import TrainerControl

from hf_sentinel.diagnosis.spikes.findings import to_show
from hf_sentinel.failure import NON_FINITE_GRADIENTS
from hf_sentinel.messages import warn_of_fault
from hf_sentinel.monitor import gradients
from hf_sentinel.monitor.attempt import Attempt, Supervisor, open_record, row_count
from hf_sentinel.monitor.checkpoints import Checkpoints, step_of
from hf_sentinel.monitor.config import Config
from hf_sentinel.monitor.envelope import Envelope
from hf_sentinel.monitor.evaluation import Evaluations
from hf_sentinel.monitor.idleness import IdleWatch
from hf_sentinel.monitor.sites import site_of_trainer
from hf_sentinel.monitor.skipping import Skip
from hf_sentinel.monitor.spikes import SpikeWatch
from hf_sentinel.monitor.tap import Pass, Tap, TappedLoader, is_prepared
from hf_sentinel.patches import Patches
from hf_sentinel.probe.step import Batch
from hf_sentinel.ranks import Ranks
from hf_sentinel.recording.randomness import random_state, restore_rng
from hf_sentinel.recording.snapshots import Snapshots
from hf_sentinel.report import Finding
from hf_sentinel.rules.rows.non_finite_gradient import NonFiniteGradient
from hf_sentinel.trainers.entry_points import Training
from hf_sentinel.trainers.stock import StockTrainer

T = TypeVar("T")
_RULE = NonFiniteGradient().name
Window = tuple[list[Batch], torch.Tensor | int | None]
"""The batches of an optimizer step, and the count of items that their loss is divided by."""


class _StepStart(NamedTuple):
    """What a checkpoint at the start of a step must hold, beyond the weights and the optimizer."""

    step: int
    rng: list[bytes]
    statistics: list[torch.Tensor]


class TrainerRun:
    def __init__(
        self,
        config: Config,
        adapter: StockTrainer,
        datasets: Mapping[str, object],
        supervisor: Supervisor | None,
        training: Training | None,
    ) -> None:
        """`training` is None for a lone `evaluate()` or `predict()`."""
        self._config, self._adapter, self._trainer = config, adapter, adapter.trainer
        trainer, args, ranks = adapter.trainer, adapter.trainer.args, Ranks.announced()
        resumed_from, trial = training or (None, None)
        settings = (
            type(trainer.model).__name__, args.seed, args.learning_rate, args.gradient_accumulation_steps, args.optim
        )  # fmt: skip
        self._recorder = recorder = open_record(
            config,
            site_of_trainer(config, adapter, trial, trains=training is not None),
            ranks,
            adapter.name,
            datasets,
            device=args.device.type,
            devices=max(args.n_gpu, 1),
            first_step=step_of(resumed_from) if training else trainer.state.global_step,
            resumed_from=resumed_from and os.path.abspath(resumed_from),
            identity=xxhash.xxh3_64_hexdigest(repr(settings).encode()),
        )
        self.checkpoints = Checkpoints(adapter, trial, resumed_from, recorder, ranks)
        self.attempt = Attempt(
            config,
            adapter,
            datasets,
            ranks,
            recorder,
            supervisor=supervisor,
            save_checkpoint=self._save_checkpoint if training else lambda: None,
            accumulation=args.gradient_accumulation_steps,
            trains=training is not None,
        )
        keeps_snapshots = not adapter.is_sharded and ranks.rank == 0 and config.record == "batches"
        self._snapshots = Snapshots(recorder.path, config.snapshot_steps if keeps_snapshots else 0)
        self._spikes = SpikeWatch(self.attempt, adapter, resumed=bool(resumed_from))
        self._idleness = IdleWatch(self.attempt, adapter, resumed=bool(resumed_from))
        self._statistics = gradients.running_statistics(trainer.model)
        self._earlier_wrapper = adapter.wrapper
        self._start: _StepStart | None = None
        self._epoch: tuple[Iterator[Batch], Iterator[Batch]] | None = None
        """The iterator that Trainer holds, and the one to read in its place."""
        self._taps: list[Tap] = []
        self._window: list[Envelope] = []
        self._waiting: list[Envelope] = []
        self._running = Envelope()
        self._losses: list[torch.Tensor] = []
        self._norm: torch.Tensor | None = None
        self._last_step: tuple[float | None, float | None] = (None, None)
        """The gradient norm and the loss of the step before."""
        self._patches = Patches()
        if adapter.is_sharded:
            self.attempt.kit.pack_before_sharding()
        if resumed_from:
            self.attempt.endings.mention_changed_length(resumed_from, row_count(datasets))
        self._attach(Evaluations(self.attempt, adapter, datasets, self._begin), training is not None)

    def _attach(self, evaluations: Evaluations, training: bool) -> None:
        trainer, around = self._trainer, self._patches.around
        around(trainer, "get_eval_dataloader", evaluations.get_dataloader)
        around(trainer, "evaluation_loop", evaluations.loop)
        if not training:
            return
        around(trainer, "get_train_dataloader", self._get_train_dataloader)
        around(trainer, "get_batch_samples", self._get_batch_samples)
        around(trainer, "training_step", self._training_step)
        around(trainer, "log", self._log)
        around(trainer.accelerator, "backward", self._backward)
        if _RULE not in self._config.ignore:
            around(trainer.accelerator, "clip_grad_norm_", self._clip_grad_norm)
            around(trainer.callback_handler, "on_pre_optimizer_step", self._before_update)

    def close(self) -> None:
        self._patches.undo()
        self._spikes.sum_up()
        # Nothing may keep loader workers alive.
        self._epoch, self._taps, self._window, self._waiting = None, [], [], []

    def _begin(self, tap: Tap, planned_batches: int | None = None) -> None:
        self.attempt.ranks.connect(have_met=self._adapter.wrapper not in (None, self._earlier_wrapper))
        self.attempt.begin(
            tap,
            keeps_model=self._trainer.args.local_process_index == 0,
            planned_batches=planned_batches,
        )

    def _get_train_dataloader(self, original: Callable[[], DataLoader]) -> DataLoader:
        loader = original()
        if is_prepared(loader) or not isinstance(loader, DataLoader):
            return loader
        return TappedLoader(self.attempt.tap(loader, "train", self._patches))  # A subclass built its own.

    def _begin_epoch(self, iterator: Iterator[Batch]) -> None:
        """A resumed run rebuilds its loader, so the live one is found through the epoch's iterator."""
        frame, state = getattr(iterator, "gi_frame", None), self._trainer.state
        owner = iterator.tap if isinstance(iterator, Pass) else frame.f_locals.get("self") if frame else None
        known = type(owner) is Tap or is_prepared(owner)
        tap = owner if type(owner) is Tap else self.attempt.tap(owner if known else iterator, "train", self._patches)
        self._taps = [*(other for other in self._taps if other is not tap), tap]
        self._epoch = iterator, iterator if known else iter(tap)
        self._begin(tap, (state.max_steps - state.global_step) * self._trainer.args.gradient_accumulation_steps)
        tap.arm(int(state.epoch or 0))
        self._recorder.mark("data")

    def _get_batch_samples(
        self, original: Callable[..., Window], iterator: Iterator[Batch], *args: object, **kwargs: object
    ) -> Window:
        trainer, recorder, before_fetch = self._trainer, self._recorder, None
        recorder.step, recorder.split = trainer.state.global_step + 1, "train"
        if not self._epoch or iterator is not self._epoch[0]:
            self._begin_epoch(iterator)
            # A run resumed at an epoch's start loads the random state before the fetch; elsewhere, after it.
            before_fetch = random_state(trainer.args.device)
        elif not self._taps[-1].announces_fetches:
            recorder.mark("data")
        assert self._epoch
        tap = self._taps[-1]
        batches, items = original(self._epoch[1], *args, **kwargs)
        self._window = envelopes = tap.take(len(batches))
        self._waiting, self._losses = envelopes[tap.per_step - 1 :: tap.per_step], []
        try:
            rng = random_state(trainer.args.device)
            self._start = _StepStart(recorder.step, before_fetch or rng, [one.clone() for one in self._statistics])
            rates = [float(group["lr"]) for group in trainer.optimizer.param_groups]
            recorder.window(self.attempt.numbered(envelopes, "train"), rng, rates, *self._last_step)
        except Exception as error:
            warn_of_fault("this step was not recorded", error)
        self.attempt.decisions.settle(envelopes, tap)
        for batch, envelope in zip(batches, envelopes):
            if envelope.true_labels is not None:
                batch["labels"] = envelope.true_labels.to(batch["labels"].device)
                items = items.clamp(min=1) if isinstance(items, torch.Tensor) else items and max(items, 1)
        return batches, items

    def _training_step(
        self,
        original: Callable[..., torch.Tensor],
        model: torch.nn.Module,
        inputs: Batch,
        *args: object,
        **kwargs: object,
    ) -> torch.Tensor:
        recorder, waiting = self._recorder, self._waiting
        self._running = envelope = waiting.pop(0) if waiting else Envelope(number=recorder.batch_number)
        recorder.batch_number = envelope.number
        recorder.mark("forward")
        loss = self.attempt.run_pass(
            lambda batch: original(model, batch, *args, **kwargs), inputs, envelope, self._taps[-1]
        )
        self._losses.append(loss * 0 if self._running.weightless else loss)
        if not waiting:
            recorder.advance("optimizer")
        return self._losses[-1]

    def _backward(self, original: Callable[..., T], loss: torch.Tensor, **kwargs: object) -> T:
        self._recorder.advance("backward")
        return original(loss * 0 if self._running.weightless else loss, **kwargs)

    def _clip_grad_norm(self, original: Callable[..., torch.Tensor], *args: object, **kwargs: object) -> torch.Tensor:
        self._norm = original(*args, **kwargs)
        return self._norm

    def _log(self, original: Callable[..., T], logs: dict[str, float], *args: object, **kwargs: object) -> T:
        decisions, report, at_end = self.attempt.decisions, self.attempt.endings.report, "train_runtime" in logs
        counts = {
            "skipped_rows": len(decisions.skips.rows),
            "bad_batches": decisions.warned_batches,
            "spikes": len(self._spikes.steps),
            "warnings": len(report.findings) - len(report.errors) if at_end else 0,
        }
        ours = {f"sentinel/{name}": count for name, count in counts.items() if at_end or (count and "loss" in logs)}
        logged = logs | ours
        result = original(logged, *args, **kwargs)
        logs.update({name: value for name, value in logged.items() if name not in ours})  # train() returns this dict.
        return result

    def _before_update(self, callbacks: Callable[..., T], *args: object, **kwargs: object) -> T:
        """The user's own callback may clear bad gradients, and then there is nothing to stop for."""
        control, ruinous = callbacks(*args, **kwargs), False
        try:
            ruinous = self._read_gradients()
        except Exception as error:
            warn_of_fault("the gradients of this step were not checked", error)
        if self._spikes.rejects(*self._last_step, self._window) and self._start:
            self._undo(self._start)
        if ruinous and self._start:
            self._prevent_update(self._start)
        return control

    def _read_gradients(self) -> bool:
        """Whether the update would ruin the weights."""
        model, sharded, scaled = self._trainer.model, self._adapter.is_sharded, self._adapter.scales_loss
        norm, self._norm, self._last_step = self._norm, None, (None, None)
        if norm is None and not (sharded or scaled):  # Older versions compute no norm when clipping is off.
            norm = torch.nn.utils.get_total_norm(gradients.gradients_of(model.parameters()))
        if norm is None:
            return False
        value = gradients.read(norm)
        self._last_step = measured = value, sum(gradients.read(loss.sum()) for loss in self._losses)
        self._recorder.measured(*measured)
        self._idleness.observe(value, self._window)
        return not scaled and gradients.are_ruinous(value, model, sharded)  # A scaler skips its own overflows.

    def _prevent_update(self, start: _StepStart) -> None:
        ranks, decisions = self.attempt.ranks, self.attempt.decisions
        if self._config.on_bad_row == "warn" and self._adapter.update != "skipped":
            message = f"step {start.step}: {NON_FINITE_GRADIENTS}"
            decisions.warn([Finding(rule=_RULE, severity="error", split="train", message=message)], 1)
            return
        if self._adapter.update == "skipped":  # The weights are sound, so the run would finish.
            message = f"step {start.step} had non-finite gradients, and DeepSpeed skipped its update"
            show = to_show(self._recorder.folder.output_dir, start.step)
            fix = f"# if it recurs, lower the learning rate, or look at the rows of that step: {show}"
            decisions.warn([Finding(rule=_RULE, severity="warning", split="train", message=message, fix=fix)], 1)
            return
        if self._adapter.update == "applied":
            self.attempt.endings.stop_on_gradients(None, in_time=False)
        self._undo(start)
        if self._config.on_bad_row == "skip" and ranks.connected:  # A rank that skipped alone would drift away.
            rows = [row for envelope in self._window for row in envelope.ids or ()]
            own = [Skip("train", row, _RULE, start.step, self._taps[-1].epoch, ranks.rank) for row in rows]
            skips = [skip for part in ranks.gather(own) for skip in part]
            if skips and decisions.has_room_for(skips):
                decisions.skip(skips, update=True)
                return
        self.attempt.endings.stop_on_gradients(self._save_checkpoint())

    def _undo(self, start: _StepStart) -> None:
        """Take back what the passes of this step have done."""
        self._trainer.model.zero_grad()
        for buffer, clean in zip(self._statistics, start.statistics):
            buffer.copy_(clean)

    def after_update(self, control: TrainerControl) -> None:
        if control.should_save or control.should_evaluate or control.should_log:
            self._recorder.mark("between steps")  # Otherwise the next step's mark follows at once.
        if self._recorder.working:
            trainer = self._trainer
            self._snapshots.after_step(
                trainer.state.global_step, trainer.model, trainer.optimizer, trainer.accelerator.scaler
            )

    def _save_checkpoint(self) -> str | None:
        """At the last step boundary, with the random state that a resumed run needs there."""
        step = self._trainer.state.global_step
        if self._start and self._start.step == step + 1:
            self._undo(self._start)
            restore_rng(self._start.rng, self._trainer.args.device)
        return self.checkpoints.save(step)
