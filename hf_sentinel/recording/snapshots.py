"""Keeps two rolling snapshots of the trainable weights and the optimizer, so that a replay can start near a crash."""

import shutil
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from hf_sentinel.messages import log, warn_of_fault
from hf_sentinel.recording import formats
from hf_sentinel.recording.anchors import changed_by_training, save, size_of, weights_of
from hf_sentinel.recording.room import Room


class Budget(NamedTuple):
    size: int
    """The two snapshots together may take this many bytes."""
    time_share: float
    free_seconds: float
    """A snapshot that is quicker than this is not rationed."""
    least_gap: float
    """Snapshots are at least this many seconds apart. A replay soon makes up for so short a time."""


BY_DEFAULT, ON_REQUEST = Budget(1 << 30, 0.01, 0, 5), Budget(4 << 30, 0.05, 0.05, 0)
_FIRST_GUESS_SECONDS, _FIRST_GUESS_BYTES_PER_SECOND = 0.002, 300e6
_DISK_TO_SPARE = 20
"""A snapshot that nobody asked for is taken only if this many times its size is free on the disk."""


def has_room(room: Room, size: int, *, asked: bool) -> bool:
    return room.allows_weights(size) and (asked or shutil.disk_usage(room.folder).free >= _DISK_TO_SPARE * size)


class Snapshots:
    def __init__(self, room: Room, every: int | None) -> None:
        """Take a snapshot `every` so many steps. None means as often as the budget allows, and 0 means never."""
        self._room, self._asked, self._every = room, every is not None, 1 if every is None else every
        self._budget = ON_REQUEST if self._asked else BY_DEFAULT
        self._kept: list[Path] = []
        self._not_before: float | None = 0 if self._asked else None

    def after_step(
        self, step: int, model: nn.Module, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler | None
    ) -> None:
        if not self._every or step % self._every or time.monotonic() < (self._not_before or 0):
            return
        try:
            self._take(step, _training_state(model, optimizer), scaler)
        except Exception as error:
            self._every = 0
            if self._asked:
                warn_of_fault("snapshots are off", error)
            else:
                log.debug("snapshots are off", exc_info=error)

    def _take(self, step: int, tensors: dict[str, torch.Tensor], scaler: torch.amp.GradScaler | None) -> None:
        started, size = time.monotonic(), sum(map(size_of, tensors.values()))
        if 2 * size > self._budget.size:
            raise OverflowError(f"two would take more than {self._budget.size >> 30} GB")
        if not has_room(self._room, size, asked=self._asked):
            raise OSError("the disk is nearly full")
        if self._not_before is None:  # The first one must be paid for too.
            taken = _FIRST_GUESS_SECONDS + size / _FIRST_GUESS_BYTES_PER_SECOND
        else:
            if len(self._kept) == 2:
                self._kept.pop(0).unlink(missing_ok=True)
            self._kept.append(self._room.folder / formats.SNAPSHOT.format(step))
            save(tensors, self._kept[-1], scaler)
            taken = time.monotonic() - started
        gap = max(taken / self._budget.time_share, self._budget.least_gap)
        self._not_before = started + gap if taken > self._budget.free_seconds else 0


def _training_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    weights = weights_of(model)
    tensors = changed_by_training(weights)
    for name, weight in weights.items():
        state = optimizer.state.get(weight, {})
        tensors |= {f"{name}/{key}": value for key, value in state.items() if torch.is_tensor(value)}
    return tensors
