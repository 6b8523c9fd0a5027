"""Following one `train()`, `evaluate()` or `predict()` from inside, by wrapping a few public methods of the trainer."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
import xxhash
from transformers import Trainer, TrainerControl

from hf_sentinel.contract.declared import caller_is_own
from hf_sentinel.diagnosis.spikes.findings import to_show
from hf_sentinel.failure import NON_FINITE_GRADIENTS
from hf_sentinel.messages import warn_of_fault
from hf_sentinel.monitor import gradients
from hf_sentinel.monitor.attempt import Attempt, Supervisor, open_record, row_count
from hf_sentinel.monitor.checkpoints import Checkpoints, step_of
from hf_sentinel.monitor.config import Config
from hf_sentinel.monitor.evaluation import Evaluations
from hf_sentinel.monitor.idleness import IdleWatch
from hf_sentinel.monitor.loaders.tap import Tap, loader_behind
from hf_sentinel.monitor.loaders.taps import UNSEEN_LOADER
from hf_sentinel.monitor.note import BatchNote
from hf_sentinel.monitor.sites import site_of_trainer
from hf_sentinel.monitor.skipping import Skip
from hf_sentinel.monitor.spikes import SpikeWatch
from hf_sentinel.patches import Patches, argument, is_written_in, with_argument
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
        self._snapshots = Snapshots(recorder.room, config.snapshot_steps if keeps_snapshots else 0)
        self._spikes = SpikeWatch(self.attempt, adapter, resumed=bool(resumed_from))
        self._idleness = IdleWatch(self.attempt, adapter, resumed=bool(resumed_from))
        self._statistics = gradients.running_statistics(trainer.model)
        self._earlier_wrapper = adapter.wrapper
        self._start: _StepStart | None = None
        self._loader: object = None
        self._epoch: tuple[object, Tap] | None = None
        """The iterator that Trainer reads in this epoch, and the tap on its loader."""
        self._has_own_loop = False
        """The code that fetches a window may then mend, drop or reorder its batches, so each is judged at its step."""
        self._update_is_doubted = False
        self._window: list[BatchNote] = []
        self._waiting: list[BatchNote] = []
        self._running = BatchNote()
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
        around(trainer, "save_model", self._recorder.around_a_save)
        around(trainer.callback_handler, "on_train_end", self.attempt.endings.around_the_last_callbacks)
        around(trainer.accelerator, "backward", self._backward)
        if _RULE not in self._config.ignore:
            around(trainer.accelerator, "clip_grad_norm_", self._clip_grad_norm)
            around(trainer.callback_handler, "on_pre_optimizer_step", self._before_update)

    def close(self) -> None:
        self._patches.undo()
        self._spikes.sum_up()
        # Nothing may keep loader workers alive.
        self.attempt.taps.close()
        self._loader, self._epoch, self._window, self._waiting = None, None, [], []

    def let_go(self) -> None:
        """Call last. Our parts refer to each other, and would keep a deleted trainer until the garbage is collected."""
        for part in (self.attempt.admission, self.attempt, self):
            vars(part).clear()

    def _begin(self, tap: Tap, planned_batches: int | None = None, *, mends: bool = False) -> None:
        self.attempt.ranks.connect(have_met=self._adapter.wrapper not in (None, self._earlier_wrapper))
        self.attempt.begin(
            tap,
            keeps_model=self._trainer.args.local_process_index == 0,
            planned_batches=planned_batches,
            mends=mends,
        )

    def _get_train_dataloader(self, original: Callable[..., T], /, *args: object, **kwargs: object) -> T:
        self._loader = loader = original(*args, **kwargs)
        self.attempt.taps.on(loader, "train")
        return loader

    def expect_new_epoch(self) -> None:
        """A loader with persistent workers returns the same iterator for every epoch."""
        self._epoch = None

    def _begin_epoch(self, iterator: object, *, in_order: bool) -> Tap:
        """A resumed run rebuilds its loader, so the live one is found through the epoch's iterator."""
        state, accumulation = self._trainer.state, self._trainer.args.gradient_accumulation_steps
        live = loader_behind(iterator)
        tap = self.attempt.taps.on(self._loader if live is None else live, "train")
        self._epoch, self._has_own_loop = (iterator, tap), caller_is_own()
        mends = live is None or self._has_own_loop
        self._begin(tap, (state.max_steps - state.global_step) * accumulation if state.max_steps else None, mends=mends)
        tap.arm(int(state.epoch or 0), in_order=in_order and not mends, window=accumulation)
        self._recorder.mark("data")
        return tap

    def _get_batch_samples(self, original: Callable[..., Window], /, *args: object, **kwargs: object) -> Window:
        trainer, recorder, before_fetch = self._trainer, self._recorder, None
        recorder.step, recorder.split = trainer.state.global_step + 1, "train"
        iterator = argument(args, kwargs, 0, "epoch_iterator")
        if not self._epoch or iterator is not self._epoch[0]:
            tap = self._begin_epoch(iterator, in_order=is_written_in(Trainer.__module__, original))
            # A run resumed at an epoch's start loads the random state before the fetch; elsewhere, after it.
            before_fetch = random_state(trainer.args.device)
        elif not (tap := self._epoch[1]).announces_fetches:
            recorder.mark("data")
        with tap:
            window = original(*args, **kwargs)
        batches, items = window if isinstance(window, tuple | list) and len(window) == 2 else (None, None)
        if not isinstance(batches, list | tuple):  # Reading them here would use them up, or run their code twice.
            self._epoch = None
            return window
        self._window = notes = tap.take(batches)
        self._waiting, self._losses = notes[tap.notes_per_batch - 1 :: tap.notes_per_batch], []
        try:
            rng = random_state(trainer.args.device)
            self._start = _StepStart(recorder.step, before_fetch or rng, [one.clone() for one in self._statistics])
            rates = [float(group["lr"]) for group in trainer.optimizer.param_groups]
            recorder.window(self.attempt.numbered(notes, "train"), rng, rates, *self._last_step)
        except Exception as error:
            warn_of_fault("this step was not recorded", error)
        if not self._has_own_loop:
            self.attempt.decisions.settle(notes, tap)
        for batch, note in zip(batches, notes):
            if note.true_labels is not None:
                batch["labels"] = note.true_labels.to(batch["labels"].device)
                window = batches, items.clamp(min=1) if isinstance(items, torch.Tensor) else items and max(items, 1)
            if self._has_own_loop:
                tap.put_back(note, batch)
        return window

    def _training_step(self, original: Callable[..., torch.Tensor], /, *args: object, **kwargs: object) -> torch.Tensor:
        def run(batch: Batch) -> torch.Tensor:
            if batch is inputs:
                return original(*args, **kwargs)
            step_args, step_kwargs = with_argument(args, kwargs, 1, "inputs", batch)
            return original(*step_args, **step_kwargs)

        recorder, inputs = self._recorder, argument(args, kwargs, 1, "inputs")
        tap = self._epoch[1] if self._epoch else self._meet_at_the_step(inputs)
        waiting = self._waiting
        self._running = note = waiting.pop(0) if waiting else BatchNote(number=recorder.batch_number)
        if self._epoch and self._has_own_loop:
            self._running = note = self.attempt.enter_alone(tap, inputs)[0]
        recorder.batch_number = note.number
        recorder.mark("forward")
        loss = self.attempt.run_pass(run, inputs, note, tap)
        self._losses.append(loss * 0 if note.weightless else loss)
        if not waiting:
            recorder.advance("optimizer")
        return self._losses[-1]

    def _meet_at_the_step(self, inputs: Batch) -> Tap:
        """Guard and record a batch of a subclass's own loop, which has fetched it without `get_batch_samples`."""
        tap, recorder = self.attempt.taps.on(UNSEEN_LOADER, "train"), self._recorder
        recorder.step, recorder.split = self._trainer.state.global_step + 1, "train"
        self._begin(tap)
        self._window, self._losses = self.attempt.enter_alone(tap, inputs), []
        self._waiting = list(self._window)
        return tap

    def _backward(self, original: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        self._recorder.advance("backward")
        if self._running.weightless:
            args, kwargs = with_argument(args, kwargs, 0, "loss", argument(args, kwargs, 0, "loss") * 0)
        return original(*args, **kwargs)

    def _clip_grad_norm(
        self, original: Callable[..., torch.Tensor], /, *args: object, **kwargs: object
    ) -> torch.Tensor:
        self._norm = original(*args, **kwargs)
        return self._norm

    def _log(self, original: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        logs = argument(args, kwargs, 0, "logs")
        if not isinstance(logs, dict):
            return original(*args, **kwargs)
        decisions, report, at_end = self.attempt.decisions, self.attempt.endings.report, "train_runtime" in logs
        counts = {
            "skipped_rows": len(decisions.skips.rows),
            "bad_batches": decisions.warned_batches,
            "spikes": len(self._spikes.steps),
            "warnings": len(report.findings) - len(report.errors) if at_end else 0,
        }
        ours = {f"sentinel/{name}": count for name, count in counts.items() if at_end or (count and "loss" in logs)}
        logs.update(ours)
        try:
            return original(*args, **kwargs)
        finally:
            for name in ours:  # train() returns this dict as its metrics.
                logs.pop(name, None)

    def _before_update(self, callbacks: Callable[..., T], /, *args: object, **kwargs: object) -> T:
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
        weights = gradients.updated_by(self._trainer.optimizer, model)
        return not scaled and gradients.are_ruinous(value, weights, sharded)  # A scaler skips its own overflows.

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
        if self._config.on_bad_row == "stop" and self._adapter.has_own_update:  # It may clean or skip such gradients.
            self._update_is_doubted = True
            return
        self._undo(start)
        if self._config.on_bad_row == "skip" and ranks.connected:  # A rank that skipped alone would drift away.
            rows = [(note, row) for note in self._window for row in note.ids or ()]
            own = [Skip("train", row, _RULE, start.step, note.epoch, ranks.rank) for note, row in rows]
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
        doubted, self._update_is_doubted = self._update_is_doubted, False
        if doubted and not all(weight.isfinite().all() for weight in self._trainer.model.parameters()):
            self.attempt.endings.stop_on_gradients(None, in_time=False)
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
