"""Tells in the report what the preflight has covered, and what it has left unchecked."""

from hf_sentinel.checking.tally import Totals
from hf_sentinel.messages import InputError, counted, listed
from hf_sentinel.preflighting.plan import ScanPlan
from hf_sentinel.report import Report, SkippedRule
from hf_sentinel.rules.row_rule import RowRule


def note_stream(name: str, report: Report) -> None:
    report.notes.append(f'"{name}" is a stream that may not be safe to read twice; the guard checks its batches')
    report.gaps.append(f'no row of the stream "{name}" was read ahead')


def note_scan(plan: ScanPlan, name: str, totals: Totals, report: Report) -> None:
    """Add the summary of a scanned split, and say which of its rows and columns the scan did not reach."""
    rows, roles, column = plan.splits[name].length or totals.rows, plan.roles(name), totals.shape.column or ""
    length, look = plan.contract.lengths.get(column), plan.looks.get(name)
    report.splits.append(
        totals.shape.summary(name, rows, totals.rows, roles.get(column), length.limit if length else None)
    )
    rest = "; the guard checks the rest" if plan.in_run else ""
    if obstacle := (look and look.obstacle) or totals.obstacle:
        what = "the collation of " if totals.rows >= rows > 0 else "the rest of " if totals.rows else ""
        report.gaps.append(f'{what}"{name}" is unchecked{" and left to the guard" * plan.in_run}, as {obstacle}')
    elif totals.rows < rows and not roles:
        report.gaps.append(f'"{name}" was not scanned, as it has no column that the model reads as stored{rest}')
    elif totals.rows < rows:
        why = "time ran out (scan_seconds)"
        report.notes.append(f'{totals.rows:,} of {rows:,} rows in "{name}" were scanned, as {why}{rest}')
    if look and look.outline.stream and not look.outline.stream.is_all:
        report.splits[-1].goes_on = True
        report.gaps.append(f'only the first {counted(totals.rows, "row")} of the stream "{name}" could be read ahead')
    for late, (_, where) in sorted(totals.late_columns.items()):
        report.gaps.append(f'"{late}" was not checked, as the first rows of "{name}" lack it and {where} has it')
    for heavy, checked in totals.heavy_rows.items():
        if checked < rows:
            report.notes.append(
                f'"{heavy}" was scanned in {checked:,} of {rows:,} rows of "{name}" (scan_seconds){rest}'
            )


def note_plan(plan: ScanPlan, found_any: bool, report: Report) -> None:
    """Add the rules that were skipped, and what the way of reading the dataset leaves unchecked."""
    present = {role for name in plan.splits for role in plan.roles(name)}
    rules = [rule for rule in plan.options.rules if isinstance(rule, RowRule)]
    unable = {rule: reason for rule in rules if (reason := rule.missing(present, plan.contract))}
    report.skipped_rules = [SkippedRule(rule=name, reason="it is ignored") for name in plan.options.ignore]
    report.skipped_rules += [SkippedRule(rule=rule.name, reason=reason) for rule, reason in unable.items()]
    if not plan.contract.model and (unbounded := [rule.bounds for rule in unable if rule.bounds]):
        report.gaps.append(f"not checked without a model (--model): {listed(unbounded)}")
    report.gaps += plan.gaps + [guess for split in plan.splits.values() for guess in split.guesses()]
    report.gaps += dict.fromkeys(
        gap for feed in plan.feeds.values() if feed.adapter for gap in feed.adapter.traits.gaps
    )
    if plan.labels_are_names:
        report.notes.append("the labels are names, to be encoded with the text")
    if found_any and not plan.collates:
        report.notes.append("rows were judged as stored; a collator that truncates or masks may mend some")


def refuse_if_unread(plan: ScanPlan, report: Report) -> None:
    """Raise if no row was checked, unless a guard will follow or a collator's first batches were tried."""
    if plan.in_run or plan.options.under_trl or report.errors or any(split.checked for split in report.splits):
        return
    if all(split.streamed for split in plan.splits.values()):
        raise InputError(f"no row of {plan.name} was checked: reading a stream would use it up. Give a list of rows.")
    if not plan.collates:
        reason = next(iter(report.gaps or report.notes), "it has none")
        raise InputError(f"no row of {plan.name} was checked: {reason}")
