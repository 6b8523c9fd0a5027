"""Run, diagnose, set aside what is proven bad, and resume."""

import socket
from collections.abc import Callable
from contextlib import suppress

from hf_sentinel.diagnosis.interruptions import report_on_interruption
from hf_sentinel.diagnosis.post_mortem import examine
from hf_sentinel.messages import InputError, listed, log, printable
from hf_sentinel.recording import slurm
from hf_sentinel.recording.folder import records_of, stored_report
from hf_sentinel.report import Diagnosis, Report
from hf_sentinel.report.data import INTERRUPTIONS
from hf_sentinel.supervisor.child import Termination, end_what_was_left, run_once
from hf_sentinel.supervisor.job import Job, Plan
from hf_sentinel.supervisor.peers import Peers
from hf_sentinel.supervisor.resuming import CannotResume, JobCheckpoints, output_folders

_REPLAY_SECONDS = 300


def report_on(outcome: Termination) -> Report | None:
    """Diagnose a start, or return None if it succeeded.

    Even with code 0, a run has failed if it vanished in mid-step or ended early on SIGTERM. A supervisor that was
    told to end has no time for a replay. The last attempt's stop leaves `outcome.stops`.
    """
    last = outcome.attempts[-1].attempt.name if outcome.attempts else ""
    stop = outcome.stops.pop(last, None) if outcome.failed else None
    with suppress(InputError, IndexError):
        records = records_of(attempt := outcome.attempts[-1].attempt)
        # Once a rank has finished, the others may be at their last callbacks, or a network disk may show them late.
        is_cut_short = outcome.failed or not (
            all(one.ending for one in records) or any(one.has_finished for one in records)
        )
        if report_on_interruption(records) or (is_cut_short and not outcome.interrupted):
            report = (outcome.concluded_on and stored_report(attempt)) or examine(attempt, seconds=_REPLAY_SECONDS)
            if not report.ok and report.status != "finished":
                return report
    if stop or outcome.interrupted or not outcome.failed:
        return stop  # The stop may have had no room for a record.
    seen = outcome.exit
    diagnosis = Diagnosis(
        verdict="out-of-memory" if seen.oom_killed else "inconclusive",
        cause=f"the command {'was ended: ' if seen.hung else 'ended with '}{seen.description}",
        evidence=[*seen.asserts, "it did not fail inside a Trainer or a watch() loop, so there is no batch to replay"],
        next="read its output above; hf-sentinel doctor checks the machine",
    )
    return Report(diagnosis=diagnosis, status="failed")


def supervise(command: list[str], *, restarts: int, hang_timeout: float | None, show: Callable[[Report], None]) -> bool:
    """Run the command, restart it after failures, and return whether it succeeded in the end."""
    plan, left_out = Plan(command=command, may_restart=restarts > 0), list[str]()
    with Job.new() as job:
        checkpoints = JobCheckpoints(job.path.stat().st_mtime)
        for left in range(restarts, -1, -1):
            outcome = run_once(job, plan, hang_timeout=hang_timeout)
            peers, refusal = outcome.peers(job), None if outcome.interrupted else job.refusal()
            with peers.turn() as outcome.concluded_on:
                report = None if refusal else report_on(outcome)
                for earlier in outcome.stops.values() if peers.has_first_rank else ():
                    show(earlier)
                if refusal:
                    log.error("%s", _cannot_resume(refusal))
                    return False
                if outcome.interrupted:
                    log.warning("told to end; the command ended with %s", outcome.exit.description)
                elif report:
                    log.error("the command ended with %s", outcome.exit.description)
                elif left_out:
                    log.warning("finished without %s", listed(left_out, 50))
                if not report:
                    return not outcome.failed
                try:
                    may_go_on = left and not (outcome.interrupted or plan.objection)
                    if not (may_go_on and _prepare_restart(job, plan, outcome, report, checkpoints, peers)):
                        return False
                finally:  # If the job ends here, the report is the last thing on the screen.
                    if outcome.concluded_on:
                        log.error("the job's report is in the output of %s", printable(outcome.concluded_on))
                    elif peers.has_first_rank or not (peers.are_out_of_sight and peers.know_the_same):
                        show(report)
            if not plan.objection:
                if names := _names_of_blamed(report):
                    log.warning("setting aside %s", listed(names))
                    left_out += names
                log.warning("restarting (%d of %d)", restarts - left + 1, restarts)
    return False


def _prepare_restart(
    job: Job, plan: Plan, outcome: Termination, report: Report, checkpoints: JobCheckpoints, peers: Peers
) -> bool:
    """Change the plan for the next start, or say why there is none and return False."""
    plan.is_restart = True
    if _is_meant_to_end(report, outcome):
        log.error("not restarting: the job was told to end")
        return False
    if reason := _futile(report, plan, outcome):
        log.error("not restarting: %s", reason)
    else:
        end_what_was_left(outcome)
        try:
            plan.resumes = checkpoints.resumes(outcome.attempts, output_folders(job, plan.command), _bad_step(report))
        except CannotResume as error:
            log.error("%s", _cannot_resume(reason := str(error)))
        else:
            _set_aside(plan, outcome, report)
            return True
    if peers.are_out_of_sight and not peers.know_the_same:  # Their supervisors would restart, and wait for us.
        log.warning("starting the command once more, only to tell the other machines")
        plan.objection = f"on {socket.gethostname()}, {reason}"
    return bool(plan.objection)


def _is_meant_to_end(report: Report, outcome: Termination) -> bool:
    """Tell whether Slurm wants its machines back, or the script has chosen to end. A stray SIGTERM is neither."""
    verdict = report.diagnosis.verdict if report.diagnosis else None
    run = records_of(outcome.attempts[-1].attempt)[0].meta.slurm if verdict in INTERRUPTIONS else None
    if verdict in INTERRUPTIONS and (not outcome.failed or (run and verdict != "terminated")):
        return True
    # A supervisor on a login node gets no signal when its job is cancelled, and a restart would submit another.
    job = run.job if run else outcome.slurm_job
    return bool(job and not outcome.exit.hung and slurm.has_taken_back(job))


def _cannot_resume(reason: str) -> str:
    return (
        f"cannot resume, so the job stops here: {printable(reason)}. To go on, pass a whole checkpoint as "
        "resume_from_checkpoint, or choose a new output_dir."
    )


def _bad_step(report: Report) -> int | None:
    return report.diagnosis.step if report.diagnosis and report.diagnosis.verdict == "bad-update" else None


def _blamed(report: Report) -> dict[str, dict[int, str]]:
    diagnosis = report.diagnosis
    blamed: dict[str, dict[int, str]] = {}
    if diagnosis and diagnosis.verdict in ("bad-sample", "bad-update") and diagnosis.split:
        blamed[diagnosis.split] = dict.fromkeys(diagnosis.rows, diagnosis.verdict)
    for finding in [] if diagnosis else report.errors:
        blamed.setdefault(finding.split or "", {}).update(dict.fromkeys(finding.rows, finding.rule))
    return blamed


def _futile(report: Report, plan: Plan, outcome: Termination) -> str | None:
    verdict = report.diagnosis.verdict if report.diagnosis else None
    if verdict in ("bad-setup", "bad-combination") or (
        not verdict and not all(finding.rows for finding in report.errors)
    ):
        return "the set-up is at fault, and would fail again"
    known = plan.set_aside.get(outcome.attempts[-1].run, {}) if outcome.attempts else {}
    blamed = _blamed(report)
    if blamed and all(rows.keys() <= known.get(split, {}).keys() for split, rows in blamed.items()):
        return "the bad rows cannot be skipped"
    return None


def _set_aside(plan: Plan, outcome: Termination, report: Report) -> None:
    for split, rows in _blamed(report).items():
        plan.set_aside.setdefault(outcome.attempts[-1].run, {}).setdefault(split, {}).update(rows)


def _names_of_blamed(report: Report) -> list[str]:
    """Name the blamed rows by the user's own numbers, although they are set aside by the trainer's."""
    names = []
    for found in [report.diagnosis] if report.diagnosis else report.errors:
        rows = ["?"] * len(found.rows) if found.unnumbered else found.source_rows or found.rows
        if found.split in _blamed(report):
            names += found.sources if found.unnumbered and found.sources else [f"{found.split}[{row}]" for row in rows]
    return names
