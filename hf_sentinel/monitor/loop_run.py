"""Following a hand-written loop from inside, through the batches that it is handed."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import repeat

import torch
from torch.utils.data import DataLoader

from hf_sentinel.messages import log, survived
from hf_sentinel.monitor import gradients
from hf_sentinel.monitor.attempt import Attempt, Supervisor
from hf_sentinel.monitor.config import Config
from hf_sentinel.monitor.indices import BeyondTable, CheckedIndices
from hf_sentinel.monitor.note import BatchNote
from hf_sentinel.monitor.sites import site_of_loop
from hf_sentinel.probe.step import Batch
from hf_sentinel.recording.randomness import random_state
from hf_sentinel.trainers.loop import PlainLoop
from hf_sentinel.trainers.optimizers import tensors_in

_END = object()


class LoopRun:
    def __init__(
        self,
        config: Config,
        adapter: PlainLoop,
        loader: DataLoader,
        optimizer: torch.optim.Optimizer | None,
        supervisor: Supervisor | None,
    ) -> None:
        self.loader, self._steps, self._epochs = loader, 0, 0
        self._device = next((parameter.device for parameter in adapter.model.parameters()), torch.device("cpu"))
        self.attempt = Attempt(
            config,
            adapter,
            adapter.datasets(),
            site_of_loop(config, adapter.model),
            supervisor,
            accumulation=1,
            keeps_model=os.environ.get("LOCAL_RANK", "0") == "0",
            device=self._device.type,
            optimizer_known=False,
        )
        self._tap = self.attempt.tap_on(loader, "train")
        self._pass, self._hook = ExitStack(), None
        self._doubted: BatchNote | None = None
        if config.on_spike == "skip":
            log.warning('on_spike="skip" does nothing in a plain loop, whose loss Sentinel does not see')
        if optimizer is not None and gradients.RULE not in config.ignore:
            self._hook = getattr(optimizer, "optimizer", optimizer).register_step_pre_hook(self._before_update)

    def failed(self, error: BaseException) -> None:
        """Diagnose the loop's error. If our own index check raised it, raise `SentinelError` with the rows instead."""
        self._pass.close()
        if isinstance(error, BeyondTable) and self._doubted:
            self.attempt.stop_or_skip(error, self._doubted, self._tap, can_repeat=False)
        self.attempt.endings.crashed(error)

    def close(self) -> None:
        self._pass.close()
        self.attempt.close()
        if self._hook:
            self._hook.remove()

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        found = gradients.gradients_of(tensors_in(optimizer))
        scaled = hasattr(optimizer, "found_inf")  # A scaler is about to skip this step by itself.
        if found and not scaled and not torch.nn.utils.get_total_norm(found, torch.inf).isfinite():
            self.attempt.endings.stop_on_gradients(None)

    def begin_pass(self) -> Iterator[Batch]:
        """Begin a pass over the loader. Ranks may make different numbers of passes, so none waits for another."""
        self.attempt.begin(self._tap)
        self._tap.arm(self._epochs, in_order=True)
        self._epochs += 1
        return map(self._next_batch, repeat(iter(self.loader)))  # Unlike a generator, it outlives an exception.

    def _next_batch(self, batches: Iterator[Batch]) -> Batch:
        attempt, recorder = self.attempt, self.attempt.recorder
        self._pass.close()
        if self._doubted:
            attempt.admission.let_through(self._doubted)
        self._doubted = None
        recorder.mark("data")
        while (batch := self._read(batches)) is not _END:
            self._steps = recorder.step = self._steps + 1
            if self._steps == 2:  # Only a step of the job's own makes sure that every rank has arrived.
                recorder.join(attempt.ranks)
            notes = self._tap.take([batch])
            with survived("this step was not recorded"):
                recorder.window(attempt.numbered(notes, "train"), random_state(self._device), [], None, None)
            recorder.batch_number = notes[-1].number if notes else 0
            attempt.decisions.settle(notes, self._tap)
            note = notes[0] if notes else BatchNote()
            # The user computes the loss, so a stand-in batch cannot be given no weight. One process omits it.
            if note.weightless and attempt.ranks.size == 1:
                continue
            if note.true_labels is not None:
                batch["labels"] = note.true_labels.to(batch["labels"].device)
            if note.doubts and attempt.config.on_bad_row != "warn":
                self._doubted = note
                self._pass.enter_context(CheckedIndices())
            recorder.mark("step")
            return batch
        recorder.mark("between steps")
        raise StopIteration

    def _read(self, batches: Iterator[Batch]) -> Batch:
        with self._tap:
            return next(batches, _END)


class WatchedLoader:
    """What `watch` yields. It iterates the loader under watch, and passes all other attributes through to it."""

    def __init__(self, run: LoopRun) -> None:
        vars(self)["_run"] = run

    def __iter__(self) -> Iterator[Batch]:
        return vars(self)["_run"].begin_pass()

    def __len__(self) -> int:
        return len(vars(self)["_run"].loader)

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self)["_run"].loader, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(vars(self)["_run"].loader, name, value)
