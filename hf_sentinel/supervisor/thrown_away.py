"""Starts of the command that must leave no trace, and the simplest of them, `run --preflight-only`."""

import re

from hf_sentinel.messages import InputError, printable
from hf_sentinel.rehearsal.progress import has_read_training_rows
from hf_sentinel.report import Report
from hf_sentinel.supervisor.child import Termination, run_once
from hf_sentinel.supervisor.job import Job, Plan

_IGNORES_PYTHONPATH = re.compile(r"(-[XW] \S+ |-[XW]\S+ |-[bBdOPqsuv]+ )*-[bBdOPqsuv]*[IES]")
"""A Python with these options does not run our start-up file, so nothing would steer it."""


def run_and_discard(
    job: Job, plan: Plan, done: str, *, hang_timeout: float | None = None, folder: str | None = None
) -> Termination:
    """Start the command once, and raise `InputError` unless it could be `done`, such as "checked" or "rehearsed"."""
    if _IGNORES_PYTHONPATH.match(" ".join(plan.command[1:])):
        raise InputError(f"Python started with -I, -E or -S cannot be {done}: it would train for real. Run it without.")
    outcome = run_once(job, plan, hang_timeout=hang_timeout, folder=folder, quiet=True)
    if outcome.interrupted:
        raise InputError(f"the command was told to end before it had been {done}")
    if reason := job.refusal():
        raise InputError(f"nothing was {done}: {printable(reason)}")
    return outcome


def preflight_only(command: list[str]) -> tuple[Report, bool]:
    """Return the report, and whether to print it. Of several supervisors, that of the first rank does."""
    with Job.new() as job:
        outcome = run_and_discard(job, Plan(command=command, preflight_only=True), "checked")
        first = job.preflight(of_first_rank=True)
        report = first or job.preflight(of_first_rank=False)
    if not report:
        ending = outcome.exit.description
        raise InputError(f"the command ended with {ending} before any Trainer began to train, so nothing was checked")
    if report.ok and not has_read_training_rows(report):
        why = "; ".join([*report.gaps, *report.notes]) or "the trainer has none that can be read ahead"
        raise InputError(
            f"no training row was checked: {why}. Use `hf-sentinel run --rehearse` to try the first batches, or "
            "`hf-sentinel preflight` on the data's files."
        )
    report.notes += outcome.notes
    return report, report is first


def refuse_if_partly_read(report: Report) -> None:
    if report.ok and any(one.name == "train" and (one.goes_on or one.checked < one.rows) for one in report.splits):
        raise InputError("not every training row was checked. Use `hf-sentinel preflight` on the data's files.")
