"""Deciding what becomes of each bad row: dropped, or repaired where that is safe."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hf_sentinel.contract import Contract
from hf_sentinel.contract.limits import IGNORED
from hf_sentinel.messages import InputError
from hf_sentinel.report import Report
from hf_sentinel.scan.checker import Checker
from hf_sentinel.scan.columns import Roles, rows_chunk
from hf_sentinel.scan.inspection import Inspection
from hf_sentinel.scan.sources import Split


@dataclass
class Changes:
    """For one split, by row."""

    reasons: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    dropped: set[int] = field(default_factory=set)
    repaired: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The new value of each column that changes."""
    sources: dict[int, str | None] = field(default_factory=dict)


def plan_changes(inspection: Inspection, report: Report, *, repair: bool, strict: bool) -> dict[str, Changes]:
    """`strict` also drops rows that only have a warning."""
    for finding in report.errors:
        if not finding.count:
            raise InputError(f"removing rows cannot mend this: {finding.message}. Fix: {finding.fix}")
    return {name: _plan_split(inspection, report, name, repair, strict) for name in inspection.splits}


def _plan_split(inspection: Inspection, report: Report, name: str, repair: bool, strict: bool) -> Changes:
    changes, split, roles = Changes(), inspection.splits[name], inspection.roles(name)
    mendable = ("sequence-too-long", "padding-in-labels") if repair and not hasattr(split, "tokenizes") else ()
    for finding in report.findings:
        to_drop = finding.severity == "error" or strict
        if finding.split == name and (to_drop or finding.rule in mendable):
            for row in map(int, finding.all_rows):
                changes.reasons[row].append(finding.rule)
                changes.dropped.update([row] if to_drop else [])
    if changes.reasons and (mendable or split.text_only):
        _revisit(split, roles, inspection.guard.checker, changes, mendable)
    total = next(summary.rows for summary in report.splits if summary.name == name)
    if total and len(changes.dropped) == total:
        worst = next(finding for finding in report.findings if finding.split == name)
        raise InputError(f'every row of "{name}" would be dropped: {worst.message}. Fix: {worst.fix}')
    return changes


def _revisit(split: Split, roles: Roles, checker: Checker, changes: Changes, mendable: tuple[str, ...]) -> None:
    start = 0
    for load in split.pieces(lambda: list(roles.values())):
        piece = load()
        numbers = range(start, start + piece.size) if piece.numbers is None else piece.numbers.tolist()
        for index, row in enumerate(numbers):
            if row not in changes.reasons:
                continue
            changes.sources[row] = piece.source(index)
            if set(changes.reasons[row]) & set(mendable):
                record = piece.record(index)
                mended = _repaired(record, roles, checker.contract, changes.reasons[row])
                if mended and not any(
                    found.is_error for found in checker.check(rows_chunk([{**record, **mended}], roles))
                ):
                    changes.repaired[row] = mended
                    changes.dropped.discard(row)
        start += piece.size


def _repaired(record: Mapping[str, Any], roles: Roles, contract: Contract, reasons: list[str]) -> dict[str, Any]:
    """Labels of their own length are never cut: a shortened transcript no longer matches its audio."""
    mended: dict[str, Any] = {}
    ids, length = record.get(roles.get("input_ids", "")), contract.lengths.get("input_ids")
    cuttable = contract.task != "question-answering" and contract.image_token is None and "seq_lengths" not in roles
    if "sequence-too-long" in reasons and cuttable and ids and length and length.limit and len(ids) > length.limit:
        mask = record.get(roles.get("attention_mask", "")) or [1]
        start = min(mask.index(1), len(ids) - length.limit) if 1 in mask else 0  # Left padding goes first.
        kept = list(range(start, start + length.limit))
        if ids[-1] == contract.tokens.eos and contract.task != "causal-lm":
            kept[-1] = len(ids) - 1  # An encoder expects its closing token; a cut text has not really ended.
        own_length = None if "labels" in contract.aligned else roles.get("labels")
        per_token = [
            name
            for name, value in record.items()
            if isinstance(value, list) and len(value) == len(ids) and name != own_length
        ]
        mended = {name: [record[name][index] for index in kept] for name in per_token}
    if "padding-in-labels" in reasons:
        current = {**record, **mended}
        labels, pad = current[roles["labels"]], contract.tokens.pad
        if "labels" in contract.aligned and "attention_mask" in roles:
            mended[roles["labels"]] = [
                label if seen else IGNORED for label, seen in zip(labels, current[roles["attention_mask"]])
            ]
        else:
            end = max((index + 1 for index, label in enumerate(labels) if label != pad), default=0) + (
                pad == contract.tokens.eos
            )
            mended[roles["labels"]] = labels[:end] + [IGNORED] * len(labels[end:])
    return mended
