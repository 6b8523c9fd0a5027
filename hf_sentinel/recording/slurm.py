"""Reads what Slurm says of a job: in the environment, through `squeue`, and in the job's log."""

import glob
import os
import re
import subprocess
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import IO, NamedTuple

from hf_sentinel.recording.formats import SlurmRun

_FIELDS = ("JobID", "State", "Reason", "StartTime", "EndTime", "PreemptTime", "WorkDir", "STDERR")
_PATIENCE, _LONGEST_CLEARING = 5, 60
_END_OF_LOG = 4 << 20


class JobFacts(NamedTuple):
    """Holds one answer of `squeue`. A time that is not set is zero."""

    state: str
    reason: str
    start: int
    end: int
    """While the job runs, this is when its time limit will be reached."""
    preempted: int
    log: str
    """This pattern matches the file that gets the job's stderr."""


class Cancellation(NamedTuple):
    """Holds one of the lines that Slurm writes into a job's log when it sends SIGTERM."""

    whole_job: bool
    time: float
    reason: str


def this_run() -> SlurmRun | None:
    if not (job := os.environ.get("SLURM_JOB_ID", "")).isdecimal():
        return None
    names = ("SLURM_JOB_START_TIME", "SLURM_JOB_END_TIME", "SLURM_RESTART_COUNT")
    return SlurmRun(int(job), *(_number(os.environ.get(name, "")) for name in names))


def start_asking(job: int, answer: IO[bytes] | int) -> subprocess.Popen[bytes]:
    """Have `squeue` write what the controller knows to `answer`. The user's own defaults for it could hide the job."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    return subprocess.Popen(
        ["squeue", "--noheader", "--states=all", f"--jobs={job}", "--Format=" + ",".join(f"{f}:|" for f in _FIELDS)],
        env=environment | {"SLURM_TIME_FORMAT": "%s"},
        stdin=subprocess.DEVNULL, stdout=answer, stderr=subprocess.DEVNULL,
    )  # fmt: skip


def ask(job: int) -> JobFacts | None:
    """Return what the controller knows now. By default it forgets a job five minutes after its end."""
    with suppress(OSError, subprocess.TimeoutExpired), start_asking(job, subprocess.PIPE) as asking:
        try:
            return facts_in(os.fsdecode(asking.communicate(timeout=_PATIENCE)[0]), job)
        finally:
            asking.kill()
    return None


def has_taken_back(job: int) -> bool:
    """Tell whether a job was cancelled, pre-empted or out of time. While Slurm clears it away, its state is hidden."""
    deadline = time.monotonic() + _LONGEST_CLEARING
    while (facts := ask(job)) and facts.state == "COMPLETING" and time.monotonic() < deadline:
        time.sleep(1)
    return facts is not None and facts.state in ("CANCELLED", "PREEMPTED", "TIMEOUT")


def facts_in(answer: str, job: int) -> JobFacts | None:
    for line in answer.splitlines():  # The id of an array also selects its other tasks.
        if len(values := line.split("|")[:-1]) == len(_FIELDS) and values[0] == str(job):
            _, state, reason, start, end, preempted, folder, log = values
            pattern = re.sub(r"%\d*\w", "*", glob.escape(os.path.join(folder, log)).replace("%j", str(job)))
            return JobFacts(state, reason, _number(start), _number(end), _number(preempted), pattern)
    return None


def cancellations(job: int, log: str, since: float) -> list[Cancellation] | None:
    """Return Slurm's lines in the job's log, or None if no log that was written to `since` then can be read."""
    line = re.compile(rf"\*\*\* (JOB|STEP) {job}\b\S* ON \S+ CANCELLED AT (\S+)(?: DUE (?:TO|to) ([\w ,]+))? \*\*\*")
    found: list[Cancellation] | None = None
    for path in filter(Path.is_file, map(Path, glob.glob(log))):
        with suppress(OSError, ValueError), path.open("rb") as file:
            if (facts := path.stat()).st_mtime >= since:
                file.seek(max(facts.st_size - _END_OF_LOG, 0))
                found = (found or []) + [
                    Cancellation(what == "JOB", datetime.fromisoformat(when).timestamp(), reason)
                    for what, when, reason in line.findall(file.read(_END_OF_LOG).decode(errors="replace"))
                ]
    return found


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else 0
