"""How the ranks of a restarted job settle on one start, whichever supervisors they have and whatever disks they share.

They talk through the store of the job's own process group. A job that no supervisor has restarted waits for nothing.
"""

import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from hf_sentinel.checkpoints import files
from hf_sentinel.messages import listed
from hf_sentinel.ranks import JobStore, job_store
from hf_sentinel.supervisor.job import Resume
from hf_sentinel.supervisor.resuming import CannotResume

T = TypeVar("T")
_LONGEST_ARRIVAL = 120
"""The ranks make their TrainingArguments within this many seconds of each other, since that joins them into a job."""
_NOT_REACHED = (
    "not every rank of the job is under `hf-sentinel run`, so some would begin elsewhere. Put `run` in front of the "
    "launcher on each machine, or in front of srun"
)


class Beginning(msgspec.Struct, kw_only=True):
    """Says how one `train()` is to begin."""

    resume: Resume | None = None
    set_aside: dict[str, dict[int, str]] = {}
    objection: str | None = None
    """The job must not go on, for this reason."""


def announce(*, is_restart: bool) -> JobStore | None:
    """Tell the other ranks of this one, without waiting. It is called as soon as there is a process group."""
    if job := job_store("starts"):
        if is_restart:
            job.store.set("restarted", "")
        if job.store.add(f"present/{job.rank}", 1) == 1:
            job.store.add("present", 1)
    return job


def settle(own: Beginning, run: int, *, is_restart: bool) -> Beginning | None:
    """Return the start that every rank makes, or None if no rank was restarted. Raise `CannotResume` on all or none."""
    if not (job := announce(is_restart=is_restart)):
        return _combined([own]) if is_restart else None
    _, size, store, timeout = job
    if not store.check(["restarted"]):
        store.set(f"{run}/gone ahead", "")
        return None

    def exchange(name: str, value: T, kind: type[T]) -> list[T] | None:
        store.append(key := f"{run}/{name}", msgspec.json.encode(value) + b"\n")
        store.add(f"{key}/count", 1)
        has_all = _wait(lambda: store.add("present", 0) >= size, min(_LONGEST_ARRIVAL, timeout / 4)) and _wait(
            lambda: store.add(f"{key}/count", 0) >= size, timeout, lambda: store.check([f"{run}/gone ahead"])
        )
        if store.compare_set(f"{key}/verdict", "", str(has_all)) != b"True":  # The first rank decides for all.
            return None
        return msgspec.json.Decoder(kind).decode_lines(store.get(key))

    if (starts := exchange("starts", own, Beginning)) is None:
        if own.resume or own.objection:
            raise CannotResume(own.objection or _NOT_REACHED)
        return own
    start = _combined(starts)
    if start.resume:
        path = start.resume.checkpoint
        _require_alike(path, exchange("copies", _Copy.of(Path(path)), _Copy))
    return start


def _wait(is_done: Callable[[], bool], seconds: float, is_hopeless: Callable[[], bool] = bool) -> bool:
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline or is_hopeless():
            return False
        time.sleep(0.1)
    return True


def _combined(starts: list[Beginning]) -> Beginning:
    """Take the earliest checkpoint, since a machine that knows of a later one had that one too, and all bad rows."""
    if objections := sorted(start.objection for start in starts if start.objection):
        raise CannotResume(objections[0])
    resumes = [start.resume for start in starts if start.resume]
    combined = Beginning(resume=min(resumes, key=lambda resume: (resume.step, resume.checkpoint), default=None))
    for start in starts:
        for split, rows in start.set_aside.items():
            combined.set_aside.setdefault(split, {}).update(rows)
    return combined


class _Copy(msgspec.Struct):
    """Holds what one rank's machine has of a checkpoint."""

    host: str
    is_loadable: bool
    absent: list[str]

    @classmethod
    def of(cls, checkpoint: Path) -> "_Copy":
        flaws = files.flaws_of(checkpoint)
        return cls(socket.gethostname(), not flaws.unloadable, flaws.absent)


def _require_alike(checkpoint: str, copies: list[_Copy] | None) -> None:
    if copies is None:
        raise CannotResume(_NOT_REACHED)
    best = max((copy.is_loadable, -len(copy.absent)) for copy in copies)
    if lacking := sorted({copy.host for copy in copies if (copy.is_loadable, -len(copy.absent)) < best}):
        raise CannotResume(
            f"{checkpoint} is not whole on {listed(lacking)}. It must lie on a shared disk, or be saved on each machine"
        )
