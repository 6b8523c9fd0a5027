"""One start of the supervised command, from its launch to its end."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import psutil

from hf_sentinel import process
from hf_sentinel.messages import InputError, listed, log, printable
from hf_sentinel.recording import formats
from hf_sentinel.recording.folder import records_of
from hf_sentinel.report import Report
from hf_sentinel.supervisor import hangs
from hf_sentinel.supervisor.job import VARIABLE, Job, Plan, Registered
from hf_sentinel.supervisor.output import Clues, Relay
from hf_sentinel.supervisor.peers import Peers
from hf_sentinel.supervisor.shield.in_kernel import Shield

_ENDING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
_PASSED_ON = (*_ENDING, "SIGUSR1", "SIGUSR2")
_GRACE_SECONDS = 3
_SUSPENDED = 10
"""A supervisor that has not run for this many seconds was suspended, and its command with it."""
_TIME_TO_SAVE = 600
"""A rank may answer SIGTERM with a checkpoint, and outlive its launcher by this many seconds while it writes."""


@dataclass(kw_only=True)
class Termination:
    code: int
    exit: formats.Exit
    interrupted: bool = False
    """Whether the supervisor was told to end, in which case nothing is restarted."""
    concluded_on: str | None = None
    """The supervisor on this host has already stored the job's report."""
    last_error: str = ""
    slurm_job: int | None = None
    """The command's stderr has named this job."""
    attempts: list[Registered] = field(default_factory=list)
    stops: dict[str, Report] = field(default_factory=dict)
    """The reports that the command has left for us to print, by the name of the attempt."""
    left_running: set[psutil.Process] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    """For a start that is thrown away, what a report must say about its writes."""

    @property
    def failed(self) -> bool:
        return self.code != 0 or self.exit.hung

    def peers(self, job: Job) -> Peers:
        return Peers(job.name, self.attempts[-1].attempt if self.attempts else None)


def run_once(
    job: Job, plan: Plan, *, hang_timeout: float | None = None, folder: str | None = None, quiet: bool = False
) -> Termination:
    """Run the command to its end. `quiet` sends its stdout to stderr, to keep ours for a report."""
    clues, kills_before = Clues(), process.oom_kills()
    relays = [Relay(2, clues), *([Relay(1, None)] if hang_timeout else [])]
    shield = Shield(str(job.path), job.note_refusal)
    environment, stdout = (
        job.prepare(plan) | relays[-1].environment,
        relays[-1].child_end if hang_timeout or quiet else None,
    )

    def launch() -> subprocess.Popen[bytes]:
        return subprocess.Popen(plan.command, env=environment, cwd=folder, stdout=stdout, stderr=relays[0].child_end)

    try:
        child = shield.start(launch) if plan.is_thrown_away else launch()
    except OSError as error:
        shield.close()
        raise InputError(f"cannot run {plan.command[0]!r}: {error.strerror}. Check the command after `--`.") from None
    finally:
        for relay in relays:
            relay.start()
    own: set[psutil.Process] = set()
    hang, ends_all, watch = None, True, hangs.HangWatch(job, hang_timeout or 0)
    try:
        with _signals_passed_to(child) as received:
            while child.poll() is None and not hang and not (plan.is_thrown_away and job.refusal()):
                began = time.time()
                own = {member for member in own if member.is_running()} | set(process.family(child.pid))
                with suppress(subprocess.TimeoutExpired):
                    child.wait(0.5)
                if clues.is_queued or time.time() - began > _SUSPENDED:
                    watch = hangs.HangWatch(job, hang_timeout or 0)
                elif hang_timeout and child.poll() is None:
                    hang = watch.check(max(relay.last_output for relay in relays))
            ends_all = bool(hang or plan.is_thrown_away)
            if signal.SIGTERM in received and not ends_all:
                _end((own | _marked(job)) & _training(job), grace=_TIME_TO_SAVE)
    finally:
        own |= _marked(job)
        if hang:  # A launcher gets the time to end its ranks on other machines.
            _end(own & _ranks(job), grace=0)
        if ends_all or child.returncode:
            _end(own if ends_all else own & _ranks(job))
        child.wait()
        left_running, spared = _living(own), shield.close()
        for relay in relays:
            relay.finish(is_held=bool(left_running))
    name, kills = clues.signal or process.fatal_signal(child.returncode), process.oom_kills()
    description = process.describe_exit(child.returncode) + (
        f", after a process died of {clues.signal}" if clues.signal else ""
    )
    has_risen = name == "SIGKILL" and not hang and None not in (kills, kills_before) and kills != kills_before
    out_of_memory = [*clues.out_of_memory, *[socket.gethostname()] * has_risen]
    description += "; the OOM-kill counter rose" if has_risen else "; Slurm says Out Of Memory" * bool(out_of_memory)
    seen = formats.Exit(
        description=hang or description,
        signal=name, asserts=clues.asserts, hung=bool(hang), oom_killed=bool(out_of_memory), hardware=clues.hardware,
    )  # fmt: skip
    outcome = Termination(
        code=child.returncode,
        exit=seen,
        interrupted=bool(received),
        last_error=clues.last_error,
        slurm_job=clues.slurm_job,
        attempts=job.attempts(),
        stops=job.stops(),
        left_running=left_running,
        notes=_notes_on_writes(job, spared),
    )
    if outcome.interrupted and outcome.failed:
        end_what_was_left(outcome)
    outcome.peers(job).note_exit(seen, out_of_memory)
    return outcome


def end_what_was_left(outcome: Termination) -> None:
    """End the processes that outlived a command which was told to end, or whose restart may need their devices."""
    names = []
    for member in outcome.left_running:
        with suppress(psutil.Error):
            names.append(printable(f"{member.name()} ({member.pid})"))
    if names:
        log.warning("ending what the command left running: %s", listed(sorted(names)))
        _end(outcome.left_running)


def _training(job: Job) -> set[psutil.Process]:
    """Return the processes of this machine that still train. Ranks can outlive a launcher that has failed."""
    ranks: set[psutil.Process] = set()
    for registered in job.attempts():
        with suppress(InputError):
            for record in records_of(registered.attempt):
                ranks.update(process.family(record.meta.pid)[:1] if record.is_local and record.alive else ())
    return ranks


def _ranks(job: Job) -> set[psutil.Process]:
    return {member for rank in _training(job) for member in process.family(rank.pid)}


def _notes_on_writes(job: Job, spared: list[str]) -> list[str]:
    notes = []
    if spared:
        notes.append(f"the real run will change {printable(listed(spared, 5))}; this time those writes were set aside")
    if job.was_unshielded:
        notes.append("on this system your files were shielded only from writes by Python, torch.save and safetensors")
    return notes


@contextmanager
def _signals_passed_to(child: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        name = signal.Signals(number).name
        if name in _ENDING:
            received.append(number)
        if name not in ("SIGINT", "SIGQUIT") or not _in_foreground():  # A terminal sends those to the child itself.
            child.send_signal(number)

    previous = {}
    with suppress(ValueError):  # Only the main thread can handle signals.
        for number in [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]:
            if signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, stay ignoring.
                previous[number] = signal.signal(number, pass_on)
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    for stream in (0, 1, 2):
        with suppress(OSError):
            return not hasattr(os, "tcgetpgrp") or os.tcgetpgrp(stream) == os.getpgrp()
    return False


def _marked(job: Job) -> set[psutil.Process]:
    """Return the processes that have this job in their environment, which finds those that have left the tree."""
    found = set()
    for candidate in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if candidate.environ().get(VARIABLE) == str(job.path):
                found.add(candidate)
    return found


def _living(processes: set[psutil.Process]) -> set[psutil.Process]:
    alive = set()
    for member in processes:
        with suppress(psutil.Error):
            if process.running(member.pid, member.create_time()):
                alive.add(member)
    return alive


def _end(processes: set[psutil.Process], *, grace: float = _GRACE_SECONDS) -> None:
    """Ask the processes to end, unless there is no `grace`, and kill those that outlast it."""
    if grace:
        process.send(_living(processes), signal.SIGTERM)
        _wait_for(processes, grace)
    process.kill(_living(processes))
    _wait_for(processes, _GRACE_SECONDS)


def _wait_for(processes: set[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while _living(processes) and time.monotonic() < deadline:
        time.sleep(0.05)
