"""Where a restart resumes. It never writes over a checkpoint of this job: it goes on from it, moves it, or stops."""

import os
import re
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from hf_sentinel.checkpoints import files
from hf_sentinel.messages import InputError, listed, log
from hf_sentinel.recording.folder import RunFolder, records_of
from hf_sentinel.recording.formats import SlurmRun
from hf_sentinel.recording.record import Record
from hf_sentinel.supervisor.job import Job, Registered, Resume

_SEARCH_DEPTH, _SEARCH_SECONDS = 4, 5


class CannotResume(Exception):
    """The message is the reason."""


class JobCheckpoints:
    """The checkpoints that a job has written, over all of its starts."""

    def __init__(self, since: float) -> None:
        self._since = since
        self._finished: dict[str, dict[int, str]] = defaultdict(dict)
        self._scripts_own: set[str] = set()
        self._failed: Registered | None = None

    def resumes(self, attempts: list[Registered], folders: set[str], bad_step: int | None) -> dict[str, Resume | None]:
        """Return where each output folder resumes, and move later checkpoints aside.

        `bad_step` is an update to undo.
        """
        self.read(attempts)
        undone = attempts[-1].output if bad_step else None
        if undone and bad_step:
            self._finished[undone] = {step: path for step, path in self._finished[undone].items() if step < bad_step}
        resumes = {folder: self._latest(folder) for folder in sorted(folders | self._finished.keys())}
        later = {folder: self._written(folder, resume.step if resume else -1) for folder, resume in resumes.items()}
        for folder, paths in later.items():
            if paths and not resumes[folder] and folder != undone:
                raise CannotResume(
                    f"Sentinel has no record that {paths[-1]} was finished, and a run that starts over would write "
                    "over it. Either the save was cut short, or Sentinel was not attached to the training loop"
                )
        for paths in filter(None, later.values()):
            _move_aside(paths)
        return resumes

    def read(self, attempts: list[Registered]) -> None:
        """Take in the attempts of one start."""
        runs: dict[str, set[tuple[int, int]]] = defaultdict(set)
        for registered in attempts:
            with suppress(InputError):
                records = records_of(registered.attempt)
                first, output = records[0], registered.output
                if not output:
                    for path in filter(self._is_new, map(Path, first.checkpoints.values())):
                        raise CannotResume(f"the run that wrote {path} is out of reach, and would start over")
                    continue
                runs[output].add((first.meta.pid, registered.run))
                if (given := first.meta.resumed_from) and not self._is_new(Path(given)):
                    self._scripts_own.add(given)
                # A checkpoint is whole only once every rank has finished its part.
                steps = set.intersection(*(set(record.checkpoints) for record in records))
                self._finished[output] |= {step: first.checkpoints[step] for step in steps}
                self._failed = None if first.has_finished else registered
        for output, sharing in runs.items():
            if len(sharing) > 1 and (self._finished[output] or self._written(output)):
                raise CannotResume(f"{len(sharing)} training runs share {output}, so one would write over another's")

    def _latest(self, folder: str) -> Resume | None:
        found = {step: path for step, path in self._finished[folder].items() if os.path.isdir(path)}
        if not found:
            return None
        step, path = max(found.items())
        if path not in self._scripts_own and (missing := files.absent_parts(Path(path))):
            raise CannotResume(
                f"{path} has no {listed(missing)}: it is damaged, lies on no shared disk, or save_only_model is set"
            )
        return Resume(path, step, self._failed.run if self._failed and self._failed.output == folder else None)

    def _written(self, folder: str, after: int = -1) -> list[Path]:
        """The checkpoints that have changed since the job began, finished or not, in the order of their steps."""
        return [
            path for step, path in files.checkpoints_of(Path(folder)).items() if step > after and self._is_new(path)
        ]

    def _is_new(self, checkpoint: Path) -> bool:
        with suppress(OSError):
            return any(path.lstat().st_mtime >= self._since for path in (checkpoint, *checkpoint.iterdir()))
        return False


def after_a_requeue(now: SlurmRun, folder: RunFolder, output: str) -> Resume | None:
    """Return where a run resumes if Slurm has begun its job anew. Only the records remain of the last supervisor."""
    earlier: list[tuple[Path, Record]] = []
    for attempt in folder.attempts():
        with suppress(InputError):
            first = records_of(attempt)[0]
            if (then := first.meta.slurm) and then.job == now.job:
                if then.requeues == now.requeues:  # This supervisor has seen the folder at work, and knows best.
                    return None
                earlier.append((attempt, first))
    if not earlier:
        return None
    for (_, before), (_, after) in pairwise(earlier):
        if before.has_finished and after.written_checkpoints and not after.meta.resumed_from:
            raise CannotResume(f"several training runs share {output}, so one would write over another's")
    checkpoints = JobCheckpoints(earlier[0][1].meta.started)
    for attempt, _ in earlier:
        checkpoints.read([Registered(0, attempt, output)])
    return checkpoints.resumes([], {output}, None)[output]


def output_folders(job: Job, command: list[str]) -> set[str]:
    return set(job.outputs() or (() if job.attempts() else _folders_with_checkpoints(command)))


def make_way(chosen: Resume, offered: Resume) -> None:
    """Move aside the checkpoints that this machine has finished and another has not."""
    found = files.checkpoints_of(Path(offered.checkpoint).parent)
    if later := [path for step, path in found.items() if chosen.step < step <= offered.step]:
        _move_aside(later)


def _move_aside(paths: list[Path]) -> None:
    """Trainer neither rotates nor pushes a folder of this name. Several ranks may move the same paths at once."""
    try:
        shelter = Path(tempfile.mkdtemp(prefix="_before-restart-", dir=paths[0].parent))
        for path in paths:
            with suppress(FileNotFoundError):
                path.rename(shelter / path.name)
        if moved := sorted(os.listdir(shelter)):
            log.warning("moved %s to %s, since the restart begins earlier", listed(moved), shelter)
        else:
            shelter.rmdir()
    except OSError as error:
        raise CannotResume(f"{paths[0]} would be written over, and cannot be moved ({error.strerror})") from None


def _folders_with_checkpoints(command: list[str]) -> Iterator[str]:
    """Search the disk for the output folders of Trainers that our start-up file never reached, as under `python -I`."""
    named = [word for word in re.split(r"[\s=]", " ".join(command)) if word.strip("/.") and os.path.isdir(word)]
    waiting, deadline = deque((Path(root), 0) for root in [*named, "."]), time.monotonic() + _SEARCH_SECONDS
    while waiting and time.monotonic() < deadline:
        folder, depth = waiting.popleft()
        with suppress(OSError):
            if files.NAME.fullmatch(folder.name) and (folder / "trainer_state.json").exists():
                yield os.path.realpath(folder.parent)
            elif depth <= _SEARCH_DEPTH:
                waiting += ((inner, depth + 1) for inner in folder.glob("[!._]*/"))
