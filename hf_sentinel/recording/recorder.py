"""Writes one rank's folder. After its first failure to write, the recorder warns once and does nothing more."""

import functools
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec
import psutil

from hf_sentinel import process
from hf_sentinel.failure import Failure
from hf_sentinel.files import write_atomically
from hf_sentinel.frameworks import current_launch
from hf_sentinel.messages import InputError, log, warn_of_fault
from hf_sentinel.ranks import Ranks
from hf_sentinel.recording import formats, places, slurm, status, trust
from hf_sentinel.recording.codec import Marked
from hf_sentinel.recording.formats import Command, Ending, Meta, Phase, RecordedBatch, RecordedWindow, summary
from hf_sentinel.recording.pulse import PulseWriter
from hf_sentinel.recording.record import Record
from hf_sentinel.recording.ring import RingWriter, create, write_at
from hf_sentinel.recording.room import Room
from hf_sentinel.recording.site import Site
from hf_sentinel.recording.stacks import StackDumps
from hf_sentinel.report import Report, secrets
from hf_sentinel.report.text import shell_word

F = TypeVar("F", bound=Callable[..., None])
DEFAULT_RECORD_BYTES = 128 << 20
_STEPS_BYTES = 8 << 20
_STEPS_AT_ONCE = 256
_KEPT_AFTER_SUCCESS = (
    formats.META, formats.ENDING, formats.STATUS, formats.STEPS, formats.HISTORY, formats.EVENTS, formats.SOURCES,
    formats.SPIKES, formats.SKIPS, formats.HOSTS,
)  # fmt: skip
_KEPT_FOR_SPIKES = (
    formats.CAPSULE, formats.CONTRACT, formats.VOCABULARY, formats.INITIAL, formats.FINGERPRINTS, formats.DATASETS,
    formats.SPIKE_BATCHES.format("*"), formats.SPIKE_WEIGHTS.format("*"),
)  # fmt: skip
_encode, _pack, _CODES = msgspec.msgpack.Encoder().encode, status.HEADER.pack, status.CODES


def _harmless(method: F) -> F:
    @functools.wraps(method)
    def guarded(self: "Recorder", *args: object, **kwargs: object) -> None:
        if self.working:
            try:
                method(self, *args, **kwargs)
            except Exception as error:
                self.give_up(error)

    return cast(F, guarded)


def _without_marked_rows(batch: RecordedBatch) -> None:
    if batch.rows and Marked.of(batch.rows):
        batch.rows = None


class Recorder:
    def __init__(self, site: Site, attempt: str, rank: int, capacity: int) -> None:
        self.site, self.folder, self.attempt, self.capacity = site, site.folder, site.folder.path / attempt, capacity
        self.path = self.attempt / f"rank-{rank}"
        """The files are written here. `open` may move this outside the attempt's folder."""
        self.room = Room(self.path)
        self.began = time.time()
        self.report_path = self.folder.path / formats.REPORT
        self.trim: Callable[[RecordedBatch], None] = _without_marked_rows
        """This takes the columns that nothing reads out of a batch's rows."""
        self.working = True
        self.step, self.batch_number, self.split = 1, 0, "train"
        self.phase: Phase = "start"
        self._rank = rank
        self._writers: dict[str, RingWriter] = {}
        self._status: int | None = None
        self._stacks: StackDumps | None = None
        self._asking_slurm: subprocess.Popen[bytes] | None = None
        self._pulse: PulseWriter | None = None
        self._checkpoints: dict[int, str] = {}
        self._saved_when_told = False
        self._rng: Sequence[bytes | None] = ()
        self._recent_steps: list[tuple[int, list[int], int]] = []
        self._recent_history: list[tuple[int, float | None, float]] = []
        self._catch_up_at = 0

    @_harmless
    def open(self, **facts: Any) -> None:
        secrets.note_the_environment()
        self.path = self.site.open(self.attempt) / self.path.name
        self.path.mkdir(mode=0o700)
        if places.stays_cached(self.attempt) and not self._rank:
            log.warning(
                "%s cannot rename, map or overwrite files as a disk does, so the record is in %s on %s; "
                "`hf-sentinel diagnose %s` finds it there",
                self.folder.path, self.path.parent, socket.gethostname(), shell_word(self.folder.output_dir),
            )  # fmt: skip
        self.room = Room(self.path, self.site.checkpoint_bytes, self.site.output)
        self.capacity = self.room.for_a_ring(self.capacity, facts["ranks"])
        self.step = facts.get("first_step", 0) + 1
        self._meta = Meta(
            format=formats.FORMAT,
            rank=self._rank,
            pid=os.getpid(),
            host=socket.gethostname(),
            started=psutil.Process().create_time(),
            oom_kills=process.oom_kills(),
            launch=current_launch(),
            slurm=slurm.this_run(),
            **facts,
        )
        self.write(formats.META, self._meta)
        self._ring = self._writers[formats.RING] = RingWriter(self.path / formats.RING, self.capacity)
        self._steps, self._history = self._log(formats.STEPS), self._log(formats.HISTORY)
        self._status = create(self.path / formats.STATUS)
        self._stacks = StackDumps(self.path)
        self.mark("start")
        if self._meta.slurm and not (self._rank or self.site.passing):  # One rank asks, and does not wait.
            with suppress(OSError), open(self.path / formats.SLURM, "wb") as answer:
                self._asking_slurm = slurm.start_asking(self._meta.slurm.job, answer)

    @_harmless
    def listen_for_signals(self) -> None:
        if self._stacks:
            self._stacks.listen()

    @property
    def was_told_to_end(self) -> bool:
        """Tell whether SIGTERM has come, which the process has outlived through a handler of its own."""
        with suppress(InputError):
            return bool(Record(self.attempt / self.path.name).told_to_end)
        return False

    @_harmless
    def join(self, ranks: Ranks) -> None:
        """Record what tells this rank's part in a failure of the job. Call it again when more ranks have arrived."""
        if ranks.size > 1:
            self.write(formats.HOSTS, ranks.hosts())
        if ranks.size > 1 and self.is_open and not self._pulse:
            self._pulse = PulseWriter(self.path, ranks, lambda: (self.step, self.batch_number, self.phase))

    @functools.cached_property
    def is_first_on_its_disk(self) -> bool:
        """Tell whether no lower rank records where this one does. Ask only once all ranks have arrived."""
        return not any(places.exists(self.attempt / f"rank-{rank}") for rank in reversed(range(self._rank)))

    @_harmless
    def rename_dataset(self, name: str) -> None:
        self.write(formats.META, msgspec.structs.replace(self._meta, dataset=name))

    @_harmless
    def command(self, of_job: list[str] | None) -> None:
        words = of_job or [sys.executable, *sys.orig_argv[1:]]
        if of_job or "ipykernel" not in sys.modules:
            command = Command(secrets.removed_from_command(words), os.getcwd(), bool(of_job))
            self.write(formats.COMMAND, trust.signed(msgspec.json.encode(command)))

    @_harmless
    def write(self, name: str, value: object) -> None:
        write_atomically(self.path / name, value if isinstance(value, bytes) else msgspec.json.encode(value))

    @_harmless
    def report(self, report: Report) -> None:
        self.report_path = self.folder.save(report, self.attempt)

    def mark(self, phase: Phase, fetching: list[int] | None = None) -> None:
        """Write the rank's status. This runs several times a step, so it avoids the cost of `_harmless`."""
        self.phase = phase
        if self._status is not None:
            try:
                details = b""
                if fetching or self.split != "train":
                    details = _encode((self.split, fetching and fetching[: status.MOST_IDS]))
                write_at(self._status, _pack(_CODES[phase], self.step, self.batch_number, len(details)) + details, 0)
            except Exception as error:
                self.give_up(error)

    def advance(self, phase: Phase) -> None:
        """Write a later phase of the same batch, which takes one byte."""
        self.phase = phase
        try:
            if self._status is not None:
                write_at(self._status, _CODES[phase], 0)
        except OSError as error:
            self.give_up(error)

    @_harmless
    def batch(self, batch: RecordedBatch) -> None:
        self.trim(batch)
        self._ring.write(_encode([batch]))

    @_harmless
    def window(
        self, batches: list[RecordedBatch], rng: list[bytes], rates: list[float], norm: float | None, loss: float | None
    ) -> None:
        """Record the step that is about to begin, and how the one before went."""
        if not self._writers:
            return
        if self._ring.written >= self._catch_up_at or len(self._recent_steps) >= _STEPS_AT_ONCE:
            self._catch_up()
        moved, self._rng = [None if part == old else part for part, old in zip(rng, self._rng)], rng
        for batch in batches:
            self.trim(batch)
        numbers, ids, digest = summary(batches)
        for batch in batches[:-1]:
            self._ring.write(_encode([batch]))
        self._ring.write(_encode([*batches[-1:], RecordedWindow(self.step, numbers, moved, rates, norm, loss)]))
        self._recent_steps.append((self.step, ids, digest))

    def measured(self, norm: float, loss: float) -> None:
        """Note the gradient norm and the loss of the step that is about to end."""
        if self._writers:
            self._recent_history.append((self.step, loss, norm))

    @_harmless
    def append(self, name: str, entry: msgspec.Struct) -> None:
        """Add an entry to a log of rare events. The log's file is made with its first entry."""
        if self._writers:
            self._log(name).write(_encode([entry]))

    def _log(self, name: str) -> RingWriter:
        if name not in self._writers:
            self._writers[name] = RingWriter(self.path / name, _STEPS_BYTES)
        return self._writers[name]

    def _catch_up(self) -> None:
        """Store the recent steps' ids before the ring overwrites them, and have the next random state stored whole."""
        self._catch_up_at, self._rng = self._ring.written + self.capacity // 64, [None] * 4
        for writer, entries in ((self._steps, self._recent_steps), (self._history, self._recent_history)):
            if entries:
                writer.write(_encode(entries))
                entries.clear()

    @_harmless
    def _write_last_steps(self) -> None:
        if self._writers:
            self._catch_up()

    @_harmless
    def spares(self, batches: Sequence[RecordedBatch]) -> None:
        with closing(RingWriter(self.path / formats.SPARES, self.capacity // 4)) as writer:
            for batch in batches:
                self.trim(batch)
                writer.write(_encode([batch]))

    @property
    def is_open(self) -> bool:
        return bool(self._writers)

    def checkpoint(self, step: int, path: str) -> None:
        self._checkpoints = {earlier: one for earlier, one in self._checkpoints.items() if os.path.isdir(one)}
        self._checkpoints[step] = os.path.abspath(path)
        self.write(formats.EVENTS, self._checkpoints)
        self.room.note_checkpoint(Path(path))
        self._saved_when_told = self.was_told_to_end

    def last_checkpoint(self, step: int) -> str | None:
        """Return the newest checkpoint of this attempt that is no later than `step`, and that still exists."""
        kept = [one for earlier, one in sorted(self._checkpoints.items()) if earlier <= step and os.path.isdir(one)]
        return kept[-1] if kept else None

    def make_room_for_a_save(self) -> None:
        with suppress(OSError):
            if not self.room.give_way(self.folder) and self.working:
                self.give_up(InputError("the disk is nearly full, and the checkpoint comes first"))

    def end(self, state: formats.RunState, failure: Failure | None = None) -> None:
        self._write_last_steps()
        failure = failure and replace(failure.rewritten(secrets.removed), stack=secrets.removed(failure.stack))
        if state == "finished":
            self._return_to_the_run_folder()
        ending = Ending(state=state, time=time.time(), failure=failure, saved_when_told=self._saved_when_told)
        self.write(formats.ENDING, ending)
        self._close()
        if state == "finished":
            self.drop_needless(self.path)

    @_harmless
    def _return_to_the_run_folder(self) -> None:
        """Write to the run folder from now on, since another rank may be removing the shelter."""
        if self.path.parent != self.attempt and not places.stays_cached(self.attempt):
            self.path = self.attempt / self.path.name
            places.make_private(self.path)

    def drop_needless(self, rank: Path) -> None:
        """Delete those files of a rank that only the diagnosis of a crash would need."""
        replayable = bool(places.matching(self.attempt, "rank-*/" + formats.SPIKE_BATCHES.format("*")))
        kept = _KEPT_AFTER_SUCCESS + _KEPT_FOR_SPIKES * replayable
        for path in places.matching(rank, "[!.]*"):  # A hidden file is one that its rank is writing just now.
            if not any(map(path.match, kept)):
                with suppress(OSError):
                    places.found(path).unlink()

    def discard(self) -> None:
        self._close()
        shutil.rmtree(self.path, ignore_errors=True)
        if not places.matching(self.attempt, "rank-*"):
            shutil.rmtree(self.path.parent, ignore_errors=True)

    def give_up(self, error: BaseException) -> None:
        warn_of_fault("recording is off, so a crash cannot be diagnosed; training goes on", error)
        self.working = False
        self.discard()  # A stale record would blame the wrong batch, and a full disk needs the room.

    def _close(self) -> None:
        if self._pulse:
            self._pulse.stop()
        while self._writers:
            with suppress(OSError):
                self._writers.popitem()[1].close()
        if self._status is not None:
            file, self._status = self._status, None
            with suppress(OSError):
                os.close(file)
        if self._stacks:
            self._stacks.close()
            self._stacks = None
        if self._asking_slurm:
            self._asking_slurm.kill()
            self._asking_slurm.wait()
