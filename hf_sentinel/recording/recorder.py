"""Writing one rank's folder. After the first failure to write it warns once and does nothing more."""

import functools
import os
import shutil
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

import msgspec
import psutil
import xxhash

from hf_sentinel import process
from hf_sentinel.failure import Failure
from hf_sentinel.files import write_atomically
from hf_sentinel.messages import warn_of_fault
from hf_sentinel.recording import formats, trust
from hf_sentinel.recording.folder import RunFolder
from hf_sentinel.recording.formats import Batch, Command, Ending, Meta, Phase, Window
from hf_sentinel.recording.ring import RingWriter
from hf_sentinel.recording.stacks import StackDumps
from hf_sentinel.report import Report

F = TypeVar("F", bound=Callable[..., None])
DEFAULT_RECORD_BYTES = 128 << 20
_STEPS_BYTES = 8 << 20
_STATUS_BYTES = 1 << 12
_KEPT_AFTER_SUCCESS = (formats.META, formats.ENDING, formats.STATUS, formats.STEPS, formats.EVENTS)
_encode = msgspec.msgpack.Encoder().encode


def _harmless(method: F) -> F:
    @functools.wraps(method)
    def guarded(self: "Recorder", *args: Any, **kwargs: Any) -> None:
        if self.working:
            try:
                method(self, *args, **kwargs)
            except Exception as error:
                self.give_up(error)

    return cast(F, guarded)


class Recorder:
    def __init__(self, folder: RunFolder, attempt: str, rank: int, capacity: int) -> None:
        self.folder, self.attempt, self.capacity = folder, folder.path / attempt, capacity
        self.path = self.attempt / f"rank-{rank}"
        self.working = True
        self.step, self.batch_number, self.split = 1, 0, "train"
        self.phase: Phase = "start"
        self._rank = rank
        self._writers: list[RingWriter] = []
        self._stacks: StackDumps | None = None
        self._checkpoints: dict[int, str] = {}
        self._rng: list[bytes] = []
        self._whole_rng_at = 0

    @_harmless
    def open(self, **facts: Any) -> None:
        self.folder.create(self.attempt.name, self._rank)
        self.step = facts.get("first_step", 0) + 1
        meta = Meta(
            format=formats.FORMAT,
            rank=self._rank,
            pid=os.getpid(),
            host=socket.gethostname(),
            started=psutil.Process().create_time(),
            oom_kills=process.oom_kills(),
            **facts,
        )
        self.write(formats.META, meta)
        for name, capacity in (
            (formats.RING, self.capacity),
            (formats.STEPS, _STEPS_BYTES),
            (formats.STATUS, _STATUS_BYTES),
        ):
            self._writers.append(RingWriter(self.path / name, capacity))
        self._ring, self._steps, self._status = self._writers
        self._stacks = StackDumps(self.path)
        self.mark("start")

    @_harmless
    def command(self, of_job: list[str] | None) -> None:
        words = of_job or [sys.executable, *sys.orig_argv[1:]]
        if of_job or "ipykernel" not in sys.modules:
            self.write(
                formats.COMMAND,
                trust.signed(msgspec.json.encode(Command(trust.redacted(words), os.getcwd(), bool(of_job)))),
            )

    @_harmless
    def write(self, name: str, value: Any) -> None:
        write_atomically(self.path / name, value if isinstance(value, bytes) else msgspec.json.encode(value))

    @_harmless
    def report(self, report: Report) -> None:
        self.folder.save(report, self.attempt)

    def mark(self, phase: Phase, fetching: list[int] | None = None) -> None:
        """Called several times a step, hence without the decorator."""
        self.phase = phase
        if self._writers:
            try:
                self._status.write(
                    _encode((self.step, phase, self.batch_number, self.split, fetching and fetching[:256]))
                )
            except Exception as error:
                self.give_up(error)

    @_harmless
    def batch(self, batch: Batch) -> None:
        self._ring.write(_encode(batch))

    def window(self, batches: Sequence[Batch], rng: list[bytes], rates: list[float], norm: float | None) -> list[int]:
        """Record the step that is about to begin. Returns the numbers of its batches."""
        numbers: list[int] = []
        ids: list[int] = []
        digest = 0
        for batch in batches:
            numbers.append(batch.number)
            ids += batch.ids or ()
            digest = xxhash.xxh3_64_intdigest(batch.rows or batch.collated or b"", digest)
        if self._writers:
            try:
                for batch in batches:
                    self._ring.write(_encode(batch))
                self._ring.write(_encode(Window(self.step, numbers, self._moved(rng), rates, norm)))
                self._steps.write(_encode((self.step, ids, digest)))
            except Exception as error:
                self.give_up(error)
        return numbers

    def _moved(self, rng: list[bytes]) -> list[bytes | None]:
        """Only the parts that changed, but all of them often enough that the ring's oldest steps can be read."""
        before, self._rng = self._rng, rng
        if self._ring.written >= self._whole_rng_at:
            self._whole_rng_at = self._ring.written + self.capacity // 64
            return list(rng)
        return [None if part == old else part for part, old in zip(rng, before)]

    @_harmless
    def spares(self, batches: Sequence[Batch]) -> None:
        writer = RingWriter(self.path / formats.SPARES, self.capacity // 4)
        try:
            for batch in batches:
                writer.write(_encode(batch))
        finally:
            writer.close()

    @property
    def is_open(self) -> bool:
        return bool(self._writers)

    def checkpoint(self, step: int, path: str) -> None:
        self._checkpoints = {s: p for s, p in self._checkpoints.items() if os.path.isdir(p)} | {
            step: os.path.abspath(path)
        }
        self.write(formats.EVENTS, self._checkpoints)

    def end(self, state: Any, failure: Failure | None = None) -> None:
        self.write(formats.ENDING, Ending(state=state, time=time.time(), failure=failure))
        self._close()
        if state == "finished":
            with suppress(OSError):
                for path in self.path.iterdir():
                    if path.name not in _KEPT_AFTER_SUCCESS:
                        path.unlink()

    def discard(self) -> None:
        self._close()
        shutil.rmtree(self.path, ignore_errors=True)
        if not any(self.attempt.glob("rank-*")):
            shutil.rmtree(self.attempt, ignore_errors=True)

    def give_up(self, error: BaseException) -> None:
        warn_of_fault("recording is off, so a crash cannot be diagnosed; training goes on", error)
        self.working = False
        self.discard()  # A stale record would blame the wrong batch, and a full disk needs the room.

    def _close(self) -> None:
        while self._writers:
            with suppress(OSError):
                self._writers.pop().close()
        if self._stacks:
            self._stacks.close()
            self._stacks = None
