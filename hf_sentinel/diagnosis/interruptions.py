"""Explains a run that was told to end while nothing in it had failed, and finds the checkpoint to resume from."""

from pathlib import Path
from typing import NamedTuple

from hf_sentinel.checkpoints import files
from hf_sentinel.diagnosis.first_crash import failure_of, first_crashes
from hf_sentinel.frameworks import as_launched
from hf_sentinel.messages import counted, listed
from hf_sentinel.recording import formats, slurm
from hf_sentinel.recording.record import Record
from hf_sentinel.report import Diagnosis, Report
from hf_sentinel.report.data import INTERRUPTIONS, Verdict
from hf_sentinel.report.fixes import Setting, resume_from, worded

_SAME_MOMENT = 60
"""An event in Slurm's account belongs to the signal if they are no more than this many seconds apart."""
_CLOCKS = 2
"""The clocks of the controller and of the disk may differ by this many seconds."""
_SHORT_WARNING, _LONGEST_WARNING = 180, 1200
"""Slurm does not tell what `--signal` has asked for. A warning is taken to come in the last quarter of a job's time,
or within the first of these numbers of seconds, and never earlier than the second."""
_SAVE_EARLIER = "start again, with a save_steps that is reached in time"


class _Sender(NamedTuple):
    verdict: Verdict
    cause: str


def report_on_interruption(records: list[Record], stored: Report | None = None) -> Report | None:
    """Return the report of a run that SIGTERM has ended, or None if it may have ended for a failure of its own.

    `stored` is the attempt's earlier report. Slurm may since have forgotten what it said then.
    """
    told = [record for record in records if record.told_to_end and not record.has_finished]
    if not told or not all(map(_only_obeyed, records)):
        return None
    first = min(told, key=lambda record: record.told_to_end or 0)
    absent = sorted(set(range(first.meta.ranks)) - {record.meta.rank for record in records})
    earlier = stored.diagnosis if stored else None
    sender = _Sender(earlier.verdict, earlier.cause) if earlier and earlier.verdict in INTERRUPTIONS else None
    if not sender or sender.verdict == "terminated":
        sender = _by_slurm(first, records[0]) or sender
    crashes = first_crashes(records)
    is_scheduled = sender and sender.verdict != "terminated" and len(told) == len(records)
    if any(crash.kind == "hang" for crash in crashes) and not is_scheduled:
        return None
    if not sender:
        # A launcher also sends SIGTERM, after a rank has failed or has given up waiting for another.
        may_have_failed = any(absent or not crash.failure.from_outside for crash in crashes)
        if may_have_failed or any(_broke_down_before(first, record) for record in records):
            return None
        sender = _unknown_sender(first, bool(absent))
    step, checkpoint, evidence = _last_whole_checkpoint(records)
    evidence += [f"the record of rank {listed(absent)} is not here, so its part was not checked"] * bool(absent)
    if checkpoint and (lost := max(record.status.step for record in records) - step) > 1:
        evidence.append(f"the {counted(lost - 1, 'step')} after it will be trained again")
    with as_launched(first.meta.launch):
        advice = resume_from(checkpoint) if checkpoint else Setting("save_strategy", "steps", note=_SAVE_EARLIER)
        next_step = worded(advice) if first.meta.optimizer_known else "resume from your loop's own last checkpoint"
    diagnosis = Diagnosis(
        verdict=sender.verdict,
        source_rows=[],
        step=first.status.step,
        rank=first.meta.rank if len(told) < len(records) or first.meta.ranks == 1 else None,
        host=first.meta.host if len(told) < len(records) else None,
        cause=sender.cause,
        evidence=["no recorded rank failed by itself", *evidence],
        next=next_step,
        checkpoint=checkpoint,
    )
    warnings = [finding for finding in stored.findings if finding.severity == "warning"] if stored else []
    return Report(diagnosis=diagnosis, status="interrupted", dataset=first.meta.dataset, findings=warnings)


def _only_obeyed(record: Record) -> bool:
    """Tell whether a rank has done no more than end on the signal, or lose the ranks that did."""
    if record.ending and not record.ending.failure:
        return record.has_finished or (record.ending.state == "interrupted" and bool(record.told_to_end))
    return record.alive or not (failure := failure_of(record)) or failure.from_outside


def _broke_down_before(first: Record, record: Record) -> bool:
    """Tell whether a rank lost its peers before the first signal, or the supervisor saw its launcher die."""
    traces = filter(None, map(record.written_at, (formats.ENDING, formats.FAULT)))
    died = record.exit is not None and record.exit.signal not in (None, "SIGTERM")
    return died or (not record.told_to_end and any(moment < (first.told_to_end or 0) for moment in traces))


def _by_slurm(told: Record, asker: Record) -> _Sender | None:
    """Return why Slurm has sent the signal, if that is known. `asker` has what the controller said at the start."""
    if not (run := told.meta.slurm) or not (moment := told.told_to_end):
        return None
    job, now, then = f"job {run.job}", slurm.ask(run.job), slurm.facts_in(asker.text(formats.SLURM), run.job)
    lines = slurm.cancellations(run.job, facts.log, moment - _SAME_MOMENT) if (facts := then or now) else None
    near = [line for line in lines or () if abs(line.time - moment) <= _SAME_MOMENT]
    reasons = {line.reason for line in near if line.reason}
    if "PREEMPTION" in reasons or (now and told.meta.started <= now.preempted <= moment + _CLOCKS):
        return _Sender("preempted", f"Slurm pre-empted {job}")
    if now and now.start > moment:  # The job has been requeued, and these facts are of a later run.
        now = None
    ended = now if now and now.state != "RUNNING" and abs(now.end - moment) <= _SAME_MOMENT else None
    limits = now if now and now.state == "RUNNING" else then or run
    left = limits.end - moment
    is_due = ended.reason == "TimeLimit" if ended else not near and -_SAME_MOMENT <= left <= _CLOCKS
    if "TIME LIMIT" in reasons or is_due:
        return _Sender("time-limit", f"Slurm ended {job} at its time limit")
    if reasons or (ended and ended.state == "CANCELLED"):
        why = f"due to {min(reasons).lower()}" if reasons else "at someone's request"
        return _Sender("terminated", f"Slurm cancelled {job} {why}")
    may_be_cancelled = now.state == "COMPLETING" if now else True
    is_a_warning = not may_be_cancelled if lines is None or any(line.whole_job for line in near) else bool(near)
    if is_a_warning and 0 < left <= min(max((limits.end - limits.start) / 4, _SHORT_WARNING), _LONGEST_WARNING):
        return _Sender("time-limit", f"SIGTERM came {left:.0f} s before the time limit of {job}, as under --signal")
    return None


def _unknown_sender(told: Record, ranks_are_absent: bool) -> _Sender:
    if ranks_are_absent:
        return _Sender("terminated", "SIGTERM came from outside, or because of a rank whose record is not here")
    if run := told.meta.slurm:
        return _Sender("terminated", f"SIGTERM came from outside, and Slurm gives no reason; try `sacct -j {run.job}`")
    if told.ending and told.ending.saved_when_told:
        return _Sender("preempted", "SIGTERM came from outside, and the script took it for pre-emption and saved")
    return _Sender("terminated", "SIGTERM came from outside, as on pre-emption; the record does not say who sent it")


def _last_whole_checkpoint(records: list[Record]) -> tuple[int, str | None, list[str]]:
    """Return the step and the path of the last checkpoint that every rank has finished, and the evidence for it."""
    first = records[0]
    for step in sorted(set.intersection(*(set(record.checkpoints) for record in records)), reverse=True):
        path = Path(first.checkpoints[step])
        flaws = files.flaws_of(path)
        if not flaws.unloadable or first.meta.rank:  # Only the first rank's disk is sure to have the weights.
            lacks = f", but it has {flaws}" if flaws and not first.meta.rank else ""
            return step, str(path), [f"{path.name} is the last checkpoint that was written to its end{lacks}"]
    return 0, None, ["no checkpoint was written to its end"] * first.meta.optimizer_known
