"""The report of an attempt: whether it lives, finished or died, and if it died, why."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hf_sentinel import doctor
from hf_sentinel.checking.examples import Describer
from hf_sentinel.checking.observation import Observation
from hf_sentinel.checking.reporter import report_of
from hf_sentinel.data.objects import whole_row
from hf_sentinel.diagnosis import convictions, verdicts
from hf_sentinel.diagnosis.attribution import attributed, coverage
from hf_sentinel.diagnosis.blamed_rows import BlamedRows
from hf_sentinel.diagnosis.crash import Crash
from hf_sentinel.diagnosis.explainer import Explainer
from hf_sentinel.diagnosis.first_crash import first_crashes
from hf_sentinel.diagnosis.interruptions import report_on_interruption
from hf_sentinel.diagnosis.liveness import still_running
from hf_sentinel.diagnosis.other_rows import stored_datasets
from hf_sentinel.diagnosis.verdicts import InPlace
from hf_sentinel.frameworks import as_launched
from hf_sentinel.hosts.worker import kept_warm
from hf_sentinel.messages import survived
from hf_sentinel.recording import places
from hf_sentinel.recording.folder import RunFolder, records_of, stored_report
from hf_sentinel.recording.record import Record
from hf_sentinel.recording.sources import row_maps_of
from hf_sentinel.report import Example, Report
from hf_sentinel.report.data import INTERRUPTIONS
from hf_sentinel.rows.row_map import RowMap

AUTOMATIC_SECONDS = 55
"""Inside the crashed process, with room for the machine checks within a minute."""
MANUAL_SECONDS = 900
_NO_TIME = 0.001


def examine(attempt: Path, *copies: Path, trust: bool = False, seconds: float = MANUAL_SECONDS) -> Report:
    """Return an attempt's report from its files alone. A verdict that is already proven is not proven again.

    `copies` are the same attempt's folders from machines that share no disk.
    """
    reports = [report for one in (attempt, *copies) if (report := stored_report(one))]
    stored = min(reports, key=lambda report: not _is_proven(report), default=None)
    if stored and not any(places.matching(one, "rank-*") for one in (attempt, *copies)):
        return stored
    if stored and stored.diagnosis and stored.diagnosis.reproducer:
        stored.diagnosis = replace(stored.diagnosis, reproducer=str(places.found(Path(stored.diagnosis.reproducer))))
    records = records_of(attempt, *copies)
    if alive := still_running(records):
        meta, status = alive[0].meta, alive[0].status
        notes = [f"process {meta.pid} on {meta.host} is at step {status.step} ({status.phase})"]
        report = Report(status="running", notes=notes)
    elif stored and _is_proven(stored):
        report = stored
    elif interrupted := report_on_interruption(records, stored):
        report = _saved(interrupted, attempt, *copies)
    elif not first_crashes(records):
        report = stored or Report()
        report.status = records[0].ending.state if records[0].ending else None
    else:
        with as_launched(records[0].meta.launch):
            report = _saved(judge(records, seconds=seconds, trust=trust, thorough=True), attempt, *copies)
    report.notes += coverage(records)
    return report


def _saved(report: Report, *attempts: Path) -> Report:
    for attempt in attempts:
        folder = RunFolder(attempt.parent)
        with suppress(OSError):  # The folder may be someone else's.
            folder.save(report, attempt, latest=attempt == folder.attempts()[-1])
    return report


def _is_proven(report: Report) -> bool:
    return report.diagnosis is not None and report.diagnosis.verdict not in ("inconclusive", *INTERRUPTIONS)


def judge(
    records: list[Record],
    *,
    seconds: float,
    trust: bool = False,
    thorough: bool = False,
    datasets: Mapping[str, object] | None = None,
    row_maps: Mapping[str, RowMap] | None = None,
    in_place: Mapping[int, InPlace] = {},
) -> Report:
    """`thorough` allows the use of GPUs, which a crashed job may still be holding otherwise.

    `datasets` and `row_maps` are the run's own, where it is still alive. `in_place` is what each rank's live model
    has shown.
    """
    crashes, deadline = first_crashes(records), time.monotonic() + seconds
    explained = []

    def reach() -> Mapping[str, object]:
        return stored_datasets(crash.record, trusted=trust) if datasets is None else datasets

    def live(crash: Crash) -> InPlace:
        return in_place.get(crash.record.meta.rank) or InPlace()

    crashes.sort(key=lambda crash: (not crash.failure.hardware, not live(crash).is_final, not live(crash).recurred))
    with kept_warm():
        for crash in crashes:
            left = seconds and max(deadline - time.monotonic(), _NO_TIME)
            explainer = Explainer(crash, reach, seconds=left, trust_capsule=trust, gpu=thorough)
            explained.append((crash, explainer, found := explainer.conclude(live(crash))))
            if found.verdict != "inconclusive" or crash.failure.from_outside or 0 < left <= _NO_TIME:
                break
        if found.verdict == "inconclusive":
            crash, explainer, found = explained[0]
        suspect = seconds and verdicts.machine_is_suspect(found, crash, passed_again=live(crash).recurred is False)
        machine = doctor.after_a_crash(crash.record.meta, use_gpus=thorough) if suspect else []
    record = crash.record
    contents = BlamedRows(reach(), sorted(records, key=lambda one: one is not record))  # A rank numbers its own stream.
    row_maps, seen = row_maps or row_maps_of(record), found.observations
    with survived("the rows could not be quoted from your dataset"):
        seen = [_with_text(one, record, datasets or {}, row_maps.get(one.split, RowMap())) for one in seen]
    diagnosis = attributed(explainer.diagnosis(found, row_maps), crash, crashes, records)
    report = report_of(seen, row_maps, contents.read, explainer.contract, record.vocabulary, diagnosis=diagnosis)
    report.dataset, report.status, report.machine = record.meta.dataset, "failed", machine
    if earlier := stored_report(record.path.parent):  # The preflight's, or one that has taken it over.
        report.findings += [finding for finding in earlier.findings if finding.severity == "warning"]
    with survived("a later attempt will not know which rows to skip"):
        convictions.remember(report, record.path.parents[1], contents)
    if not record.meta.excerpts:
        report.hide_excerpts()
    return report


def _with_text(seen: Observation, record: Record, datasets: Mapping[str, object], row_map: RowMap) -> Observation:
    """Give each example the text, ids and paths that the live dataset has, and that the record lacks."""
    if row_map.columns or row_map.own_loader or not (seen.examples and seen.split in datasets):
        return seen
    describer = Describer(record.vocabulary, record.meta.id_column, False)

    def quoted(example: Example) -> Example:
        row = None if example.row is None else whole_row(datasets[seen.split], example.row)
        return describer.quote_trained_text(example, row, seen.column) if row else example

    return replace(seen, examples=list(map(quoted, seen.examples)))
