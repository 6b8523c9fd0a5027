"""Following one `train()`, `evaluate()` or `predict()` from inside: each batch is guarded and recorded for its step."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import xxhash
from transformers import TrainerControl

from hf_sentinel.checkpoints.files import step_of
from hf_sentinel.contract.declared import caller_is_own
from hf_sentinel.messages import log, survived, warn_of_fault
from hf_sentinel.monitor import gradients
from hf_sentinel.monitor.attempt import Attempt, Supervisor
from hf_sentinel.monitor.checkpoints import Checkpoints
from hf_sentinel.monitor.config import Config
from hf_sentinel.monitor.current_step import CurrentStep
from hf_sentinel.monitor.evaluation import EvaluationWatch
from hf_sentinel.monitor.loaders.tap import UNSEEN_LOADER, Tap, loader_behind
from hf_sentinel.monitor.note import BatchNote
from hf_sentinel.monitor.outcome.resuming import ResumeWatch
from hf_sentinel.monitor.outcome.saving import SaveWatch
from hf_sentinel.monitor.outcome.summary import tell_outcome
from hf_sentinel.monitor.remaking import Remaker
from hf_sentinel.monitor.sites import site_of_trainer
from hf_sentinel.patches import Patches
from hf_sentinel.probe.step import Batch
from hf_sentinel.recording.randomness import random_state
from hf_sentinel.recording.snapshots import Snapshots
from hf_sentinel.report import SentinelError
from hf_sentinel.report.data import RunOutcome
from hf_sentinel.trainers.entry_points import Training
from hf_sentinel.trainers.hooks import HookedCall, TrainerListener
from hf_sentinel.trainers.stock import StockTrainer


class TrainerRun(TrainerListener):
    def __init__(
        self,
        config: Config,
        adapter: StockTrainer,
        datasets: Mapping[str, object],
        supervisor: Supervisor | None,
        training: Training | None,
    ) -> None:
        """`training` is None for a lone `evaluate()` or `predict()`."""
        trainer, args = adapter.trainer, adapter.trainer.args
        resumed_from, trial, _ = started = training or Training(None, None)
        settings = (
            type(trainer.model).__name__, args.seed, args.learning_rate, args.gradient_accumulation_steps, args.optim
        )  # fmt: skip
        identity = xxhash.xxh3_64_hexdigest(repr(settings).encode())
        self.attempt = attempt = Attempt(
            config,
            adapter,
            datasets,
            site_of_trainer(config, adapter, trial, trains=training is not None),
            supervisor,
            accumulation=args.gradient_accumulation_steps,
            keeps_model=args.local_process_index == 0,
            device=args.device.type,
            devices=max(args.n_gpu, 1),
            first_step=step_of(resumed_from) if training else trainer.state.global_step,
            resumed_from=resumed_from and os.path.abspath(resumed_from),
            identity=identity,
        )
        self._adapter, self._trainer, self._recorder = adapter, trainer, attempt.recorder
        self._step = CurrentStep(trainer.model)
        self.checkpoints = Checkpoints(adapter, trial, resumed_from, self._step, attempt.recorder, attempt.ranks)
        self._remaker = Remaker(attempt, adapter, self._step)
        self._trains, self._has_run_a_pass = training is not None, False
        self._is_remade = False
        """The current step was made again as a whole, so Trainer's remaining passes of it have nothing to do."""
        self._gradients = gradients.GradientWatch(
            attempt, adapter, self._step, self._remaker, resumed=bool(resumed_from)
        )
        keeps_snapshots = not adapter.is_sharded and attempt.ranks.rank == 0 and config.record == "batches"
        self._snapshots = Snapshots(attempt.recorder.room, config.snapshot_steps if keeps_snapshots else 0)
        self._earlier_wrapper = adapter.wrapper
        self._loader: object = None
        self._epoch: tuple[object, Tap] | None = None
        """The iterator that Trainer reads in this epoch, and the tap on its loader."""
        self._has_own_loop = False
        """The user's own loop may mend, drop or reorder the batches that it fetches, so each is judged at its step."""
        self._waiting: list[BatchNote] = []
        self._running = BatchNote()
        self._patches = Patches()
        if adapter.is_sharded:
            attempt.kit.pack_before_sharding()
        self.saving = SaveWatch(attempt, adapter, adapter.output_dir(trial))
        self._resuming = ResumeWatch(attempt, adapter, started, identity)
        self._has_checked_checkpoints = False
        EvaluationWatch(attempt, trainer, datasets, self._begin).listen_to(trainer, self._patches)
        if training:
            attempt.decisions.save_checkpoint = self.checkpoints.save
            for listener in (self, self.saving, self._resuming):
                listener.listen_to(trainer, self._patches)
        if training and gradients.RULE not in config.ignore:
            self._gradients.listen_to(trainer, self._patches)

    def close(self) -> None:
        """Remove the hooks, and let go of the loaders so that their workers can end."""
        self.saving.close()
        self._patches.undo()
        self.attempt.close()
        self._remaker.close()
        self._loader, self._epoch, self._step.notes, self._waiting = None, None, [], []

    def fail(self, error: BaseException) -> None:
        self.attempt.endings.crashed(error, retried=self._trainer.args.auto_find_batch_size)
        if self.attempt.ranks.leads and (spikes := self._gradients.spikes.summary()):
            log.warning("%s", spikes)

    def finish(self) -> None:
        attempt, learning, report = self.attempt, self._gradients.learning, self.attempt.endings.report
        state = self._trainer.state
        if self._trains and state.global_step < state.max_steps and self._recorder.was_told_to_end:
            attempt.endings.end_as_told()
            return
        with survived("the outcome of the run could not be summed up"):
            if self._trains:
                learning.at_the_end()
                report.outcome = RunOutcome(learnt=learning.summary(), saved=self.saving.summary())
        attempt.endings.finish()
        if report.outcome and attempt.ranks.leads:
            spikes, folder = self._gradients.spikes.summary(), self._recorder.folder.output_dir
            tell_outcome(report.outcome, report.findings, attempt.decisions.skips, spikes, folder)

    def _begin(self, tap: Tap, planned_batches: int | None = None, *, mends: bool = False) -> None:
        self.attempt.ranks.connect(have_met=self._adapter.wrapper not in (None, self._earlier_wrapper))
        if tap.split != "train" or self._has_checked_checkpoints:
            self.attempt.begin(tap, planned_batches=planned_batches, mends=mends)
            return
        with self.saving.trying() as of_the_save:
            self.attempt.begin(tap, planned_batches=planned_batches, mends=mends)
            self._has_checked_checkpoints = True
            found = self.attempt.ranks.first(lambda: self._resuming.take_findings() + of_the_save())
        self.attempt.decisions.rule_on(found)

    def around_train_loader(self, call: HookedCall) -> Any:
        try:
            return call()
        except ValueError:
            self.attempt.checks.explain_missing_loader()
            raise

    def on_train_loader(self, loader: object) -> None:
        self._loader = loader
        self.attempt.tap_on(loader, "train")

    def expect_new_epoch(self) -> None:
        """Forget the epoch's iterator, since a loader with persistent workers returns the same one for each epoch."""
        self._epoch = None

    def _begin_epoch(self, iterator: object, *, in_order: bool) -> Tap:
        state, accumulation = self._trainer.state, self._trainer.args.gradient_accumulation_steps
        live = loader_behind(iterator)  # A resumed run builds another loader than the one that it asked for.
        tap = self.attempt.tap_on(self._loader if live is None else live, "train")
        self._epoch, self._has_own_loop = (iterator, tap), caller_is_own()
        mends = live is None or self._has_own_loop
        self._begin(tap, (state.max_steps - state.global_step) * accumulation if state.max_steps else None, mends=mends)
        tap.arm(int(state.epoch or 0), in_order=in_order and not mends, window=accumulation)
        self._recorder.mark("data")
        return tap

    def around_fetch(self, call: HookedCall) -> Any:
        trainer, recorder, step, before_fetch = self._trainer, self._recorder, self._step, None
        recorder.step, recorder.split = trainer.state.global_step + 1, "train"
        if not self._epoch or call.value is not self._epoch[0]:
            tap = self._begin_epoch(call.value, in_order=call.is_stock)
            # A run resumed at an epoch's start loads the random state before the fetch; elsewhere, after it.
            before_fetch = random_state(trainer.args.device)
        elif not (tap := self._epoch[1]).announces_fetches:
            recorder.mark("data")
        with tap:
            window = call()
        batches, items = window if isinstance(window, tuple | list) and len(window) == 2 else (None, None)
        if not isinstance(batches, list | tuple):  # Reading them here would use them up, or run their code twice.
            self._epoch, self._is_remade = None, False
            self._remaker.close()
            return window
        step.notes = notes = tap.take(batches)
        self._waiting, step.losses = notes[tap.notes_per_batch - 1 :: tap.notes_per_batch], []
        self._is_remade = False
        try:
            rng = random_state(trainer.args.device)
            step.note_start(recorder.step, before_fetch or rng)
            rates = [float(group["lr"]) for group in trainer.optimizer.param_groups]
            recorder.window(self.attempt.numbered(notes, "train"), rng, rates, *self._gradients.norm_and_loss)
            if self.attempt.config.on_bad_row == "skip":
                self._remaker.begin_step(tap, partial(self._record_again, rates, self._gradients.norm_and_loss))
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

    def _record_again(
        self,
        rates: list[float],
        step_before: tuple[float | None, float | None],
        notes: list[BatchNote],
        rng: list[bytes],
    ) -> None:
        """Record a step that has lost rows over its first version, so that a later replay makes the same update."""
        batches = self.attempt.recorded_anew(notes)
        for emptied in (batch for batch in batches if batch.weightless):
            self._recorder.batch(emptied)
        kept = [batch for batch in batches if not batch.weightless]
        self._recorder.window(kept, rng, rates, *step_before)

    def around_step(self, call: HookedCall) -> torch.Tensor:
        if self._is_remade:
            return torch.zeros((), device=self._trainer.args.device)
        recorder, batch = self._recorder, call.value
        tap = self._epoch[1] if self._epoch else self._meet_at_the_step(batch)
        waiting = self._waiting
        self._running = note = waiting.pop(0) if waiting else BatchNote(number=recorder.batch_number)
        if self._epoch and self._has_own_loop:
            self._running = note = self.attempt.enter_alone(tap, batch)[0]
        recorder.batch_number = note.number
        if not self._has_run_a_pass:
            self._has_run_a_pass = True
            self._gradients.learning.before_first_pass(tap)
        self._remaker.before_pass()
        recorder.mark("forward")
        try:
            loss = self.attempt.run_pass(call, batch, note, tap)
        except Exception as error:
            counted = self._step.losses
            if isinstance(error, SentinelError) or not self._remaker.after_error(error, note):
                raise
            self._is_remade = True
            return self._remaker.loss_beyond(counted)
        self._step.losses.append(loss := loss * 0 if note.weightless else loss)
        if not waiting:
            recorder.advance("optimizer")
        return loss

    def _meet_at_the_step(self, batch: Batch) -> Tap:
        """Guard and record a batch that a subclass's own loop has fetched without `get_batch_samples`."""
        tap, recorder = self.attempt.tap_on(UNSEEN_LOADER, "train"), self._recorder
        recorder.step, recorder.split = self._trainer.state.global_step + 1, "train"
        self._begin(tap)
        self._step.notes, self._step.losses = self.attempt.enter_alone(tap, batch), []
        self._waiting = list(self._step.notes)
        return tap

    def around_backward(self, call: HookedCall) -> Any:
        self._recorder.advance("backward")
        return call(call.value * 0) if self._running.weightless else call()

    def after_update(self, control: TrainerControl) -> None:
        if self._gradients.update_is_doubted:
            self._gradients.check_weights()
        if control.should_save or control.should_evaluate or control.should_log:
            self._recorder.mark("between steps")  # Otherwise the next step's mark follows at once.
        if self._recorder.working:
            trainer = self._trainer
            self._snapshots.after_step(
                trainer.state.global_step, trainer.model, trainer.optimizer, trainer.accelerator.scaler
            )

    def around_log(self, call: HookedCall) -> Any:
        if not isinstance(logs := call.value, dict):
            return call()
        decisions, report, at_end = self.attempt.decisions, self.attempt.endings.report, "train_runtime" in logs
        counts = {
            "skipped_rows": len(decisions.skips.rows),
            "bad_batches": decisions.warned_batches,
            "spikes": len(self._gradients.spikes.steps),
            "warnings": len(report.findings) - len(report.errors) if at_end else 0,
        }
        ours = {f"sentinel/{name}": count for name, count in counts.items() if at_end or (count and "loss" in logs)}
        logs.update(ours)
        try:
            return call()
        finally:
            for name in ours:  # train() returns this dict as its metrics.
                logs.pop(name, None)

    def before_save(self) -> None:
        self._recorder.make_room_for_a_save()

    def on_checkpoint_written(self, _: None) -> None:
        if self._recorder.was_told_to_end:  # A save on SIGTERM, as under `enable_jit_checkpoint`, skips `on_save`.
            self.checkpoints.note_saved(self._trainer.state.global_step)

    def before_last_callbacks(self) -> None:
        self.attempt.endings.content.before_the_last_callbacks()
