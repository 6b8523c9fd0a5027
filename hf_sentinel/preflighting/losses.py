"""Reports the rows of the data files that a framework has dropped or cut before its trainer saw them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise

import numpy as np

from hf_sentinel.checking.examples import Describer
from hf_sentinel.checking.observation import Observation
from hf_sentinel.checking.tally import EXAMPLES
from hf_sentinel.contract.limits import Prepared
from hf_sentinel.data.base import Split
from hf_sentinel.data.columns import holds_tokens
from hf_sentinel.hosts import throwaway
from hf_sentinel.messages import listed
from hf_sentinel.preflighting.plan import ScanPlan
from hf_sentinel.report import Example, Report
from hf_sentinel.report.data import MAX_LISTED_ROWS
from hf_sentinel.report.fixes import Fix, Steps, Words
from hf_sentinel.rows.accounting import FileRow, LostRows, StoredDocument, copies_in, is_full, losses_of
from hf_sentinel.rows.files import DataFile, data_files
from hf_sentinel.rules.chat.answer_truncated import AnswerTruncated
from hf_sentinel.rules.labels.no_supervised_token import NoSupervisedToken
from hf_sentinel.rules.setup.rows_dropped import RowsDropped
from hf_sentinel.rules.splits.duplicate_rows import DuplicateRows
from hf_sentinel.rules.tokens.truncated_rows import TruncatedRows

_DROPPED, _CUT, _ANSWER_CUT = RowsDropped().name, TruncatedRows().name, AnswerTruncated().name
_BYTES_PER_SECOND = 10 << 20
"""Files that are larger than the time allows at this rate are not begun."""
_ROUND = 64
_MEND = Words("compare the columns and the turns of these lines with those of the others, and mend them")


def with_losses(plan: ScanPlan, known: list[Observation], report: Report) -> list[Observation]:
    """Return the observations with what the files show: dropped rows, cut rows, and the length that would keep them."""
    known = [one for one in known if one.rule != DuplicateRows().name or _has_copies(plan, one.count)]
    if not (prepared := plan.contract.prepared) or not (_can_be_counted(plan) and (files := _files(plan))):
        return known
    longest = max((summary.longest for summary in report.splits), default=0)
    with suppress(throwaway.Unchecked):
        return throwaway.once(partial(_counted, plan, files, prepared, known, longest), plan.options.scan_seconds)
    return known


def _has_copies(plan: ScanPlan, count: int) -> bool:
    """Tell whether the files hold most of these copies. Otherwise the framework was asked to repeat rows."""
    with suppress(throwaway.Unchecked):
        return 2 * throwaway.once(partial(copies_in, _files(plan)), plan.options.scan_seconds) > count
    return False


def _files(plan: ScanPlan) -> list[DataFile]:
    """Return the data files, or none if they are too large for the time."""
    files = data_files()
    size = sum(os.path.getsize(path) for file in files for path in file.shards or [file.name])
    return files if size <= _BYTES_PER_SECOND * plan.options.scan_seconds else []


def _can_be_counted(plan: ScanPlan) -> bool:
    """Tell whether every row that the trainer has can be read as ids, in the time that there is."""
    looks = plan.looks.items()
    seconds = sum(
        look.first.seconds_per_row * (look.outline.length or 0) for _, look in looks if not look.outline.stored
    )
    has_ids = all(split.length and any(map(holds_tokens, split.columns)) for split in plan.splits.values())
    goes_on = any(look.outline.stream and not look.outline.stream.is_all for _, look in looks)
    return bool(plan.vocabulary) and has_ids and not goes_on and seconds < plan.options.scan_seconds


def _counted(
    plan: ScanPlan, files: list[DataFile], prepared: Prepared, known: list[Observation], longest: int
) -> list[Observation]:
    read = cache(lambda: [one for name, split in plan.splits.items() for one in _documents(name, split)])
    count = sum(split.length or 0 for split in plan.splits.values())
    if any("position_ids" in split.columns for split in plan.splits.values()):
        count, longest = len(read()), max((one.length for one in read()), default=0)
    assert plan.vocabulary
    limit = prepared.length
    losses = losses_of(files, count, read, plan.vocabulary, limit, reaches_limit=bool(is_full(longest, limit)))
    lengthen = _lengthening(losses, prepared)
    seen = [replace(one, fix=lengthen) if lengthen and one.rule in (_ANSWER_CUT, _CUT) else one for one in known]
    seen = [_against_the_files(one, losses) for one in seen if not (losses.cut and one.rule == _CUT)]
    told = {(one.split, row) for one in seen if one.rule in (_ANSWER_CUT, NoSupervisedToken().name) for row in one.rows}
    cut = {row: "" for row, document in losses.cut.items() if (document.split, document.row) not in told}
    found = [_observation(_CUT, cut, losses, f"lose some of their text in the cut to {limit:,} tokens", lengthen)]
    if not any(one.rule == _DROPPED for one in seen):
        reasons = dict.fromkeys(losses.too_long, f"it does not fit in {limit:,} tokens")
        reasons |= dict.fromkeys(losses.misshapen, "no row with its columns or its order of turns is kept")
        fixes = [fix for fix, rows in [(lengthen, losses.too_long), (_MEND, losses.misshapen)] if fix and rows]
        found.append(_observation(_DROPPED, reasons, losses, "never reach training", Steps(fixes)))
    return seen + [one for one in found if one and one.rule not in plan.options.ignore]


def _against_the_files(seen: Observation, losses: LostRows) -> Observation:
    """Count cut answers among the rows of the files, since the trainer's rows may be packs."""
    numbers = set(seen.rows) if seen.rule == _ANSWER_CUT else ()
    rows = [row for row, document in losses.cut.items() if document.split == seen.split and document.row in numbers]
    if not rows or len(rows) != seen.count:
        return seen
    problem = f'{"has" if len(rows) == 1 else "have"} an answer that is partly lost to truncation, in "{seen.split}"'
    return replace(seen, message=f"{_share(rows, losses)} {problem}")


def _share(rows: Sequence[FileRow], losses: LostRows) -> str:
    files = list(dict.fromkeys(row.place.file for row in rows))
    total = sum(losses.rows[file] for file in files)
    return f"{len(rows):,} of {total:,} rows ({len(rows) / total:.1%}) in {listed(map(os.path.basename, files))}"


def _documents(name: str, split: Split) -> Iterator[StoredDocument]:
    """Yield the documents of each row. In a pack the positions start again for each, and padding has position 0."""
    # Any other ids beside `input_ids` may be another row's, as under KTO.
    sides = ["input_ids"] if "input_ids" in split.columns else list(filter(holds_tokens, split.columns))
    is_packed = sides == ["input_ids"] and "position_ids" in split.columns
    for piece, numbers in split.numbered([*sides, *["position_ids"] * is_packed]):
        for index, row in enumerate(numbers.tolist()):
            ids = [piece.columns[side].row(index) for side in sides]
            starts = np.flatnonzero(piece.columns["position_ids"].row(index) == 0).tolist() if is_packed else []
            parts = [[ids[0][start:end]] for start, end in pairwise([*starts, len(ids[0])]) if end - start > 1]
            yield from (StoredDocument(name, row, part) for part in parts or [ids])


def _lengthening(losses: LostRows, prepared: Prepared) -> Fix | None:
    """Return the length that holds the longest row, as far as the model has positions."""
    if losses.longest <= prepared.length and not (losses.too_long or losses.cut):
        return None
    needed = (max(losses.longest, prepared.length) // _ROUND + 1) * _ROUND
    length = min(needed, prepared.positions or needed)
    setting = Words(f"raise the length to {length}", as_settings={"data.length": length})
    if length >= losses.longest and length > prepared.length:
        return setting
    shorten = Words(f"shorten or split the rows that exceed the model's {length:,} positions")
    return Steps([setting, shorten]) if length > prepared.length else shorten


def _observation(
    rule: str, details: dict[FileRow, str], losses: LostRows, what: str, fix: Fix | None
) -> Observation | None:
    if not (rows := sorted(details, key=lambda row: row.place)):
        return None
    quote = Describer(None, None, False).quote
    examples = [
        quote(Example(row=None, source=str(row.place), detail=details[row]), row.record, None)
        for row in rows[:EXAMPLES]
    ]
    return Observation(
        rule=rule,
        split="train",
        message=f"{_share(rows, losses)} {what}",
        fix=fix,
        count=len(rows),
        examples=examples,
        sources=[str(row.place) for row in rows[:MAX_LISTED_ROWS]],
        unnumbered=True,
    )
