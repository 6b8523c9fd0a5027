"""Runs the stages of the preflight in order, and puts what they find into a report."""

import math
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import TypeVar

from hf_sentinel.checking.observation import Observation
from hf_sentinel.checking.reporter import report_of
from hf_sentinel.checking.tally import Totals
from hf_sentinel.data.base import RowFields
from hf_sentinel.messages import survived
from hf_sentinel.preflighting.coverage import note_plan, note_scan, note_stream, refuse_if_unread
from hf_sentinel.preflighting.one_split import observations_of, scan_split
from hf_sentinel.preflighting.plan import ScanPlan
from hf_sentinel.preflighting.reviews import reviewed, unreadable_splits
from hf_sentinel.preflighting.stated import surplus_classes
from hf_sentinel.preflighting.trainer_chats import observe_chats
from hf_sentinel.report import Report
from hf_sentinel.rows.row_map import RowMap

T = TypeVar("T")


def run_preflight(plan: ScanPlan, skip_rows: Collection[int] = ()) -> Report:
    """Return the preflight's report. The run will leave out the training rows in `skip_rows`, so they only warn."""
    contract, scans, seen = plan.contract, dict[str, Totals](), list[Observation]()
    report = Report(
        dataset=plan.name, model=contract.describe() if contract.model else None, notes=list(contract.notes)
    )
    for name, split in plan.splits.items():
        report.notes += split.notes
        if split.streamed:
            note_stream(name, report)
            continue
        scans[name], deadline = _scan_rows(plan, name, report)
        seen += observations_of(plan, name, scans[name], deadline)
        note_scan(plan, name, scans[name], report)
        seen += _check_chats(plan, name, deadline, report)
    whole = {name: scans[name] for name in scans if not (name in plan.looks and plan.looks[name].outline.stream)}
    seen += _on_first_rank(plan, partial(reviewed, plan, whole), "the rows could not be compared") or []
    seen += plan.ranks.first(partial(surplus_classes, plan)) + unreadable_splits(plan)
    if plan.collates:
        seen = _examine_batches(plan, scans, seen, report)
    if contract.prepared:
        from hf_sentinel.preflighting.losses import with_losses

        counted = _on_first_rank(plan, partial(with_losses, plan, seen, report), "lost rows were not counted")
        seen = seen if counted is None else counted
    note_plan(plan, bool(seen), report)
    _add_findings(plan, _without_repeats(seen), skip_rows, report)
    refuse_if_unread(plan, report)
    if not plan.options.excerpts:
        report.hide_excerpts()
    return report


def _scan_rows(plan: ScanPlan, name: str, report: Report) -> tuple[Totals, float]:
    """Run the rules on the split's rows and decode its files. Return the hits, and the deadline for confirming them."""
    options, look = plan.options, plan.looks.get(name)
    deadline = time.monotonic() + options.scan_seconds - (look.seconds if look else 0)
    if not options.decodes_media:
        return scan_split(plan, name, deadline), deadline
    totals, media = scan_split(plan, name, math.inf if plan.splits[name].runs_user_code else deadline), plan.media[name]
    if media.kinds:
        decoded = media.decode(name, plan.guard, totals, plan.ranks)
        totals.sizes = totals.sizes or {0: decoded}
        report.gaps += sorted(media.gaps - set(report.gaps))
    return totals, time.monotonic() + options.scan_seconds


def _check_chats(plan: ScanPlan, name: str, deadline: float, report: Report) -> list[Observation]:
    if not plan.in_run:
        return []
    with survived("the chat rules could not be run") if plan.ranks.leads else suppress(Exception):
        seen, notes = observe_chats(plan.feeds[name], plan.options, deadline, plan.ranks)
        report.notes += notes
        return seen
    return []


def _examine_batches(
    plan: ScanPlan, scans: dict[str, Totals], known: list[Observation], report: Report
) -> list[Observation]:
    """Return the observations, with the faults of the pipeline and of the first batches among them."""
    from hf_sentinel.preflighting.pipeline import with_causes, with_tried_collators

    caused = _on_first_rank(plan, partial(with_causes, plan, scans, known), "the pipeline could not be examined")
    known = known if caused is None else caused
    if plan.in_run:
        from hf_sentinel.preflighting.trials import tried

        answer = _on_first_rank(plan, partial(tried, plan, known), "the first batches could not be tried")
        seen, gaps = answer or ([], [])
        known, report.gaps = known + seen, report.gaps + gaps
    return _on_first_rank(plan, partial(with_tried_collators, plan, known), "a fix could not be tried") or known


def _add_findings(plan: ScanPlan, seen: list[Observation], skip_rows: Collection[int], report: Report) -> None:
    """Lead the observations back to the user's rows, and add them to the report."""

    def read(split: str, rows: Collection[int]) -> dict[int, RowFields]:
        return plan.feeds[split].read(rows)

    def lead_back() -> Report:
        row_maps = {name: plan.feeds[name].row_map if name in plan.feeds else RowMap(files=()) for name in plan.splits}
        return report_of(seen, row_maps, read, plan.contract, plan.guard.describer.vocabulary, skip_rows=skip_rows)

    led_back = plan.ranks.first(lead_back)  # A search of the files can run out of time, and the ranks must agree.
    report.findings, report.notes = led_back.findings, list(dict.fromkeys(report.notes + led_back.notes))


def _on_first_rank(plan: ScanPlan, stage: Callable[[], T], consequence: str) -> T | None:
    """Run a stage on the first rank, and return its result on every rank. If it raises, warn and return None."""

    def guarded() -> T | None:
        with survived(consequence):
            return stage()
        return None

    return plan.ranks.first(guarded)


def _without_repeats(seen: list[Observation]) -> list[Observation]:
    """Put errors first. A fault of the set-up is said once, and not at all where rows already call for the same fix."""
    for_rows = [one.fix for one in seen if one.count and one.is_error]
    unique: dict[object, Observation] = {}
    for one in sorted(seen, key=lambda one: not one.is_error):
        if one.count or one.fix not in for_rows:
            unique.setdefault(id(one) if one.count else one.rule, one)
    return list(unique.values())
