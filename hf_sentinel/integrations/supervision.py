"""What changes for a run that `hf-sentinel run` or `diagnose --rerun` has started."""

import functools
import io
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType

import hf_sentinel
from hf_sentinel.messages import InputError, log, one_line
from hf_sentinel.monitor.attempt import Supervisor
from hf_sentinel.monitor.config import Config
from hf_sentinel.monitor.outcome.resuming import RESUME_RULES
from hf_sentinel.report import SentinelError
from hf_sentinel.supervisor.job import Job

_ExceptHook = Callable[[type[BaseException], BaseException, TracebackType | None], object]


def supervised(config: Config) -> tuple[Config, Supervisor | None]:
    job = Job.current()
    if job is None:
        return config, None
    plan = job.plan()
    if plan.rerun or plan.rehearsal:  # It is recorded in its scratch output folder, so that it replaces nothing.
        config = replace(config, run_dir=None)
    if plan.rerun or job.is_run_restarted():  # The supervisor has chosen where to start, and has judged that choice.
        config = replace(config, ignore=(*config.ignore, *(rule.name for rule in RESUME_RULES)))
    if fitting := plan.rehearsal and plan.rehearsal.fitting:  # It is meant to fail, and a cut row may break a rule.
        is_cut = any(size.length for size in fitting.sizes)
        config = replace(config, diagnose=False, record="ids", guard=config.guard and not is_cut)
    return config, Supervisor(job.name, plan.command, job.register, leave_the_report)


def leave_the_report(attempt: str) -> bool:
    """Leave it to the supervisor to print the report of an attempt that is failing, and return whether it will.

    The hook is set only now, so that it stands in front of any that a library has set while the run began.
    """
    job = Job.current()
    if not (job and job.plan().prints_reports):
        return False
    previous = sys.excepthook
    if isinstance(previous, functools.partial) and previous.func is _on_uncaught:
        previous = previous.args[-1]
    sys.excepthook = functools.partial(_on_uncaught, job, attempt, previous)
    return True


def _on_uncaught(
    job: Job,
    attempt: str,
    previous: _ExceptHook,
    kind: type[BaseException],
    error: BaseException,
    traceback: TracebackType | None,
) -> None:
    if isinstance(error, SentinelError) and _hand_over(job, attempt, error):
        with redirect_stderr(io.StringIO()):  # An experiment tracker learns from its hook that the run has failed.
            previous(kind, error, traceback)
    elif isinstance(error, InputError):
        log.error("error: %s", one_line(error))
    else:
        traceback = _without_our_frames(traceback)
        previous(kind, error.with_traceback(traceback), traceback)


def _hand_over(job: Job, attempt: str, error: SentinelError) -> bool:
    with suppress(OSError):  # A process may outlive its supervisor.
        job.save_stop(attempt, error.report)
        return True
    return False


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    """Leave out the wrappers through which the user's exception has passed. If we raised it, every frame stays."""
    entries, entry = [], traceback
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    if not entries or _is_ours(entries[-1]):
        return traceback
    shorter = None
    for entry in reversed(entries):
        if not _is_ours(entry):
            shorter = TracebackType(shorter, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return shorter


def _is_ours(entry: TracebackType) -> bool:
    return Path(entry.tb_frame.f_code.co_filename).is_relative_to(Path(hf_sentinel.__file__).parent)
