"""Run, diagnose, set aside what is proven bad, and resume."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hf_sentinel.diagnosis.post_mortem import examine
from hf_sentinel.messages import InputError, listed, log
from hf_sentinel.recording.folder import records_of
from hf_sentinel.report import Diagnosis, Report
from hf_sentinel.supervisor.child import Outcome, run_once
from hf_sentinel.supervisor.job import Job, Plan

_REPLAY_SECONDS = 300


@contextmanager
def new_job() -> Iterator[Job]:
    with tempfile.TemporaryDirectory(prefix="hf-sentinel-job-") as folder:
        yield Job(Path(folder))


def report_on(outcome: Outcome, seconds: float = _REPLAY_SECONDS) -> Report | None:
    """None if the command succeeded. A run that vanished in mid-step has failed even with exit code 0."""
    with suppress(InputError, IndexError):
        attempt = outcome.attempts[-1][1]
        endings = [record.ending for record in records_of(attempt)]
        if (
            (outcome.failed or not all(endings))
            and not (report := examine(attempt, seconds=seconds)).ok
            and report.status != "finished"
        ):
            return report
    if not outcome.failed:
        return None
    seen = outcome.exit
    diagnosis = Diagnosis(
        verdict="out-of-memory" if seen.oom_killed else "inconclusive",
        cause=f"the command {'was ended: ' if seen.hung else 'ended with '}{seen.description}",
        evidence=[*seen.asserts, "it did not fail inside a Trainer or a watch() loop, so there is no batch to replay"],
        next="read its output above; hf-sentinel doctor checks the machine",
    )
    return Report(diagnosis=diagnosis, status="failed")


def preflight_only(command: list[str]) -> Report:
    with new_job() as job:
        outcome = run_once(job, Plan(command=command, preflight_only=True), quiet=True)
        if report := job.preflight():
            return report
    raise InputError(
        f"the command ended with {outcome.exit.description} before any Trainer began to train, so nothing was checked"
    )


def supervise(command: list[str], *, restarts: int, hang_timeout: float | None, show: Callable[[Report], None]) -> bool:
    """Whether the command succeeded in the end."""
    plan = Plan(command=command)
    with new_job() as job:
        for left in range(restarts, -1, -1):
            outcome = run_once(job, plan, hang_timeout=hang_timeout)
            if outcome.interrupted:
                log.warning("told to end; the command ended with %s", outcome.exit.description)
                return not outcome.failed
            report = report_on(outcome)
            if report is None:
                _summarise(plan)
                return True
            log.error("the command ended with %s", outcome.exit.description)
            show(report)
            if left and (reason := _futile(report, plan, outcome)):
                log.error("not restarting: %s", reason)
                return False
            if left:
                _update(plan, outcome, report)
                log.warning("restarting (%d of %d)", restarts - left + 1, restarts)
    return False


def _blamed(report: Report) -> dict[str, dict[int, str]]:
    diagnosis = report.diagnosis
    blamed: dict[str, dict[int, str]] = {}
    if diagnosis and diagnosis.verdict in ("bad-sample", "bad-update") and diagnosis.split:
        blamed[diagnosis.split] = dict.fromkeys(diagnosis.rows, diagnosis.verdict)
    for finding in [] if diagnosis else report.errors:
        blamed.setdefault(finding.split or "", {}).update(dict.fromkeys(finding.rows, finding.rule))
    return blamed


def _futile(report: Report, plan: Plan, outcome: Outcome) -> str | None:
    verdict = report.diagnosis.verdict if report.diagnosis else None
    if verdict in ("bad-setup", "bad-combination") or (
        not verdict and not all(finding.rows for finding in report.errors)
    ):
        return "the set-up is at fault, and would fail again"
    known = plan.set_aside.get(outcome.attempts[-1][0], {}) if outcome.attempts else {}
    blamed = _blamed(report)
    if blamed and all(rows.keys() <= known.get(split, {}).keys() for split, rows in blamed.items()):
        return "the bad rows cannot be skipped"
    return None


def _update(plan: Plan, outcome: Outcome, report: Report) -> None:
    diagnosis = report.diagnosis
    for run, attempt in outcome.attempts:
        with suppress(InputError):
            records = records_of(attempt)
            # A checkpoint is whole only once every rank has finished its part.
            steps = set.intersection(*(set(record.checkpoints) for record in records))
            if diagnosis and diagnosis.verdict == "bad-update" and attempt == outcome.attempts[-1][1]:
                steps = {step for step in steps if step < (diagnosis.step or 0)}
                plan.checkpoints.pop(run, None)
            if steps:
                plan.checkpoints[run] = records[0].checkpoints[max(steps)]
    for split, rows in _blamed(report).items():
        plan.set_aside.setdefault(outcome.attempts[-1][0], {}).setdefault(split, {}).update(rows)
        log.warning("setting aside %s", listed(f"{split}[{row}]" for row in rows))


def _summarise(plan: Plan) -> None:
    rows = [f"{split}[{row}]" for splits in plan.set_aside.values() for split, found in splits.items() for row in found]
    if rows:
        log.warning("finished without %s", listed(rows, 50))
