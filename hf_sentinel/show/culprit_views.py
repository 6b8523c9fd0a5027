"""Lays out the rows that a run's report blames."""

from pathlib import Path

from hf_sentinel.checking.roles import roles_of
from hf_sentinel.contract import Contract
from hf_sentinel.data.base import RowFields
from hf_sentinel.diagnosis.blamed_rows import by_column
from hf_sentinel.diagnosis.post_mortem import examine
from hf_sentinel.diagnosis.spikes.answers import explain_spikes
from hf_sentinel.diagnosis.without_replay import recorded_rows
from hf_sentinel.messages import InputError, Remark, listed, log
from hf_sentinel.recording import places
from hf_sentinel.recording.folder import attempt_at, records_of
from hf_sentinel.recording.record import Record
from hf_sentinel.report import Example, Report
from hf_sentinel.report.tokens import RowFault, RowView
from hf_sentinel.show.row_view import lay_out
from hf_sentinel.show.steps import rows_behind_spikes

_MOST_CULPRITS = 5


def culprit_views(folder: Path) -> tuple[list[RowView], bool]:
    """Return the blamed rows, and whether the run allowed excerpts."""
    try:
        attempt = attempt_at(folder)
    except InputError as error:
        raise InputError(f"{error} For a dataset, add the number of a ROW.") from None
    report = examine(attempt)
    blamed = [(finding.split, row) for finding in report.errors for row in finding.rows]
    blamed += [(report.diagnosis.split, row) for row in report.diagnosis.rows] if report.diagnosis else []
    blamed = list(dict.fromkeys(blamed))
    if not blamed:
        explain_spikes(report, attempt)
        if spiked := rows_behind_spikes(attempt):
            return spiked, records_of(attempt)[0].meta.excerpts
        raise InputError(f"the run in {folder} has no culprit. `hf-sentinel diagnose` says how it ended.")
    records = records_of(attempt) if places.matching(attempt, "rank-*") else []
    found: dict[tuple[str, int], tuple[Record, object]] = {}
    first = report.diagnosis.rank if report.diagnosis else 0
    for record in sorted(records, key=lambda one: one.meta.rank != first):
        found = {
            (batch.split, row): (record, content)
            for batch in record.batches.values()
            if any((batch.split, row) in blamed for row in batch.ids or ())
            for row, content in zip(batch.ids or (), recorded_rows(batch))
        } | found
        if all(key in found for key in blamed[:_MOST_CULPRITS]):
            break
    views = [_view(report, *key, *found[key]) for key in [key for key in blamed if key in found][:_MOST_CULPRITS]]
    if not views:
        if unnumbered := next((one for one in report.errors if one.unnumbered and one.sources), None):
            raise InputError(f"the record does not hold the content of these rows. See {listed(unnumbered.sources)}.")
        row = report.bad_rows(blamed[0][0], source=True)[0]
        raise InputError(f"the record does not hold the content of these rows. Use: hf-sentinel show DATASET {row}")
    if len(views) < len(blamed):
        log.info("%d of the blamed rows are shown; `hf-sentinel diagnose` lists them all", len(views))
    return views, records[0].meta.excerpts


def _view(report: Report, split: str, row: int, record: Record, content: object) -> RowView:
    view, fields, contract = RowView(split=split, row=row), by_column(content), record.contract or Contract()
    for finding in report.errors:
        if finding.split == split and row in finding.rows:
            example = next((one for one in finding.examples if one.row == row), Example(row=row))
            if finding.unnumbered:
                view.unnumbered, view.source = True, example.source
            elif example.source_row not in (None, row):
                view.source = f"made from your row {example.source_row}"
            column, detail = (
                _stored_name(finding.column, fields),
                Remark.of(example.detail or finding.message, quoted=example.quoted),
            )
            view.faults.append(RowFault(finding.rule, finding.severity, column, example.position, detail))
    if not view.faults and (blame := report.diagnosis):
        column, view.unnumbered = _stored_name(blame.column, fields), blame.unnumbered
        view.faults.append(RowFault(blame.verdict, "error", column, blame.position, blame.cause))
    roles = roles_of(list(fields), chosen={}, extra=[*contract.depths, *(fault.column or "" for fault in view.faults)])
    role_of = {name: role for role, name in roles.items()}
    faults = [(fault.rule, role_of.get(fault.column or "", ""), fault.position) for fault in view.faults]
    lay_out(view, fields, roles, contract, record.vocabulary, faults)
    return view


def _stored_name(column: str | None, record: RowFields) -> str | None:
    """Return the recorded column for one that a report names, which may be the text that a trainer tokenized."""
    names = (column, f"{column}_ids", "input_ids") if column else ()
    return next((name for name in names if name in record), column)
