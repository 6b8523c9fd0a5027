"""Reads one rank's folder, however much of it survived."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from hf_sentinel import process
from hf_sentinel.checkpoints.files import is_being_written
from hf_sentinel.contract import Contract
from hf_sentinel.data.vocabulary import Vocabulary
from hf_sentinel.files import cache_dir, with_the_cache
from hf_sentinel.messages import InputError
from hf_sentinel.recording import formats, places
from hf_sentinel.recording.formats import (
    Ending,
    Exit,
    Meta,
    Pulse,
    RecordedBatch,
    RecordedSpike,
    RecordedWindow,
    Skipped,
    Status,
    summary,
)
from hf_sentinel.recording.ring import read_ring
from hf_sentinel.recording.status import read_status

T = TypeVar("T")
_SILENCE_ELSEWHERE = 300
"""A run on another machine is taken for dead after this many seconds without a sign of life."""
_LONGEST_GRACE = 1800
"""A rank that has trained for this many seconds after SIGTERM has ignored it."""


class Record:
    def __init__(self, path: Path) -> None:
        self.path, self._homes = path, places.candidates(path)
        meta = self._json(formats.META, Meta)
        stored = {"format": meta.format} if meta else self._json(formats.META, dict)
        if stored and isinstance(stored.get("format"), int) and stored["format"] > formats.FORMAT:
            raise InputError(
                f"{path} was written in format {stored['format']}, by a newer hf-sentinel. Upgrade to read it."
            )
        if meta is None:
            raise InputError(f"{path / formats.META} is missing or damaged, so the record cannot be read. Run again.")
        self.meta = meta

    def __reduce__(self) -> tuple[object, tuple[object, ...]]:
        """Pickle only the path, so that another process reads the files for itself."""
        return with_the_cache, (cache_dir().absolute(), Record, self.path)

    def _json(self, name: str, kind: type[T]) -> T | None:
        with (
            suppress(OSError, msgspec.DecodeError, UnicodeError, RecursionError),
            open(self._found(name), "rb") as file,
        ):
            return msgspec.json.decode(file.read(), type=kind)
        return None

    def _entries(self, name: str, kind: Any) -> Iterator[Any]:
        single = self.meta.format == 1  # In later formats a frame holds a list of entries.
        decoder = msgspec.msgpack.Decoder(kind if single else list[kind])
        for frame in read_ring(self.shared(name) if name == formats.SPARES else self.file(name)):
            with suppress(msgspec.DecodeError, UnicodeError):
                yield from [decoder.decode(frame)] if single else decoder.decode(frame)

    def text(self, name: str) -> str:
        with suppress(OSError), open(self._found(name), encoding="utf-8", errors="replace") as file:
            return file.read(1 << 20)
        return ""

    def file(self, name: str) -> Path:
        return Path(self._found(name))

    def _found(self, name: str) -> str:
        """Find a file as `places.found` does. A large job has thousands, and a `Path` costs more than a read."""
        *elsewhere, own = (f"{home}{os.sep}{name}" for home in self._homes)
        return next(filter(os.path.exists, elsewhere), own)

    def shared(self, name: str) -> Path:
        """Return the path of a file that only one rank of each machine writes."""
        if (own := self.file(name)).exists():
            return own
        return places.found(next(iter(places.matching(self.path.parent, f"rank-*/{name}")), own))

    @cached_property
    def exit(self) -> Exit | None:
        return self._json(formats.EXIT, Exit)

    @cached_property
    def ending(self) -> Ending | None:
        return self._json(formats.ENDING, Ending)

    @cached_property
    def fault(self) -> str:
        """Return the stacks that a fatal signal has left, or an empty text."""
        return self.text(formats.FAULT)

    @cached_property
    def pulse(self) -> Pulse | None:
        return self._json(formats.PULSE, Pulse)

    @cached_property
    def hosts(self) -> dict[int, str]:
        """Return the machine of each rank of the job, as far as this rank has heard of them."""
        return self._json(formats.HOSTS, dict[int, str]) or {}

    @cached_property
    def contract(self) -> Contract | None:
        return self._json(formats.CONTRACT, Contract)

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        path = self.shared(formats.VOCABULARY)
        return Vocabulary.at(path) if path.exists() else None

    @cached_property
    def written_checkpoints(self) -> dict[int, str]:
        return self._json(formats.EVENTS, dict[int, str]) or {}

    @cached_property
    def checkpoints(self) -> dict[int, str]:
        """Return by step the finished checkpoints that this attempt wrote or resumed from, and that still exist."""
        written = self.written_checkpoints
        resumed = {self.meta.first_step: self.meta.resumed_from} if self.meta.resumed_from else {}
        found = {}
        for step, name in (resumed | written).items():
            # The output folder may have been moved since.
            for path in (self.path.parents[2] / Path(name).name, Path(name))[step not in written :]:
                if path.is_dir() and not is_being_written(path):
                    found[step] = str(path)
        return found

    @cached_property
    def status(self) -> Status:
        start = Status(self.meta.first_step + 1, "start", 0)
        if self.meta.format == 1:  # Format 1 kept the status in a ring.
            return [start, *self._entries(formats.STATUS, Status)][-1]
        return read_status(self.file(formats.STATUS)) or start

    @property
    def last_sign_of_life(self) -> float:
        for name in (formats.PULSE, formats.STATUS):
            with suppress(OSError):
                return self.file(name).stat().st_mtime
        return 0.0

    def vital_signs(self) -> object:
        """Return something that differs from one call to a later one only if the rank has lived in between."""
        return read_status(self.file(formats.STATUS)), self.text(formats.PULSE)

    def written_at(self, name: str) -> float | None:
        """Return when a file was last written to, or None if it is empty or absent."""
        with suppress(OSError):
            return facts.st_mtime if (facts := self.file(name).stat()).st_size else None
        return None

    @property
    def told_to_end(self) -> float | None:
        """Return when the rank last got SIGTERM."""
        moment = self.written_at(formats.TERMINATED)
        return moment if moment and self.last_sign_of_life - moment < _LONGEST_GRACE else None

    @property
    def has_finished(self) -> bool:
        return bool(self.ending and self.ending.state == "finished")

    @property
    def is_local(self) -> bool:
        return self.meta.host == socket.gethostname()

    @property
    def alive(self) -> bool:
        if self.ending:
            return False
        if self.is_local:
            return process.running(self.meta.pid, self.meta.started)
        return not self.left_a_trace and time.time() - self.last_sign_of_life < _SILENCE_ELSEWHERE

    @property
    def left_a_trace(self) -> bool:
        """Tell whether the files show that the process has ended, which can be seen from any machine."""
        ended_on_the_signal = (moment := self.told_to_end) and moment >= self.last_sign_of_life  # A handler goes on.
        return bool(self.ending or self.exit or self.fault or ended_on_the_signal)

    @cached_property
    def _ring(self) -> list[RecordedBatch | RecordedWindow]:
        return list(self._entries(formats.RING, RecordedBatch | RecordedWindow))

    @cached_property
    def batches(self) -> dict[int, RecordedBatch]:
        """Return the batches by number. Spare rows, set aside at the start as controls, have negative numbers."""
        recorded = [*self._entries(formats.SPARES, RecordedBatch), *self._ring]
        return {frame.number: frame for frame in recorded if isinstance(frame, RecordedBatch)}

    @cached_property
    def windows(self) -> dict[int, RecordedWindow]:
        """Return the windows by step, each with its whole random state. One whose state was lost is left out."""
        windows: dict[int, RecordedWindow] = {}
        before = None
        for window in self._ring:
            if not isinstance(window, RecordedWindow):
                continue
            if before and window.step - before.step in (0, 1):
                window.rng = [old if part is None else part for part, old in zip(window.rng, before.rng)]
            if None not in window.rng:
                windows[window.step] = window
            before = window
        return windows

    @cached_property
    def steps(self) -> dict[int, tuple[list[int], int]]:
        """Return the rows of each step and a checksum of their content, which are kept far longer than the batches."""
        steps = {step: (ids, digest) for step, ids, digest in self._entries(formats.STEPS, tuple[int, list[int], int])}
        for window in () if self.ending else self._ring:  # A run that was killed has its last steps only there.
            if isinstance(window, RecordedWindow) and all(number in self.batches for number in window.batches):
                steps[window.step] = summary([self.batches[number] for number in window.batches])[1:]
        return steps

    @cached_property
    def history(self) -> dict[int, tuple[float | None, float | None]]:
        """Return the loss and gradient norm of each completed step, which are kept far longer than the batches."""
        stored = list(self._entries(formats.HISTORY, tuple[int, float | None, float | None]))
        recent = [
            (window.step - 1, window.previous_loss, window.previous_norm)
            for window in (() if self.ending and stored else self._ring)
            if isinstance(window, RecordedWindow) and window.previous_norm is not None
        ]
        return {step: (loss, norm) for step, loss, norm in sorted([*stored, *recent], key=lambda entry: entry[0])}

    @cached_property
    def spikes(self) -> dict[int, RecordedSpike]:
        """Return the spikes by step. An entry without excesses takes back the step's earlier one."""
        latest = {spike.step: spike for spike in self._entries(formats.SPIKES, RecordedSpike)}
        return {step: spike for step, spike in latest.items() if spike.excesses}

    @cached_property
    def skips(self) -> list[Skipped]:
        return list(self._entries(formats.SKIPS, Skipped))

    @cached_property
    def dropped_updates(self) -> set[int]:
        return {skip.step for skip in self.skips if skip.update}

    @cached_property
    def anchors(self) -> dict[int, str]:
        """Return the paths of stored weights, oldest first, by the number of steps that they have had."""
        initial = self.shared(formats.INITIAL)
        found = {self.meta.first_step: str(initial)} if initial.exists() else {}
        for path in places.matching(self.path.parent, "rank-*/" + formats.SNAPSHOT.format("*")):
            if (step := path.stem.partition("-")[2]).isdigit():
                found[int(step)] = str(places.found(path))
        return dict(sorted((found | self.checkpoints).items()))
