"""Tracing the errors of a collated batch to the rows that it was made from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hf_sentinel.checking.checker import Found, batch_chunk, host_arrays
from hf_sentinel.checking.observation import Observation
from hf_sentinel.checking.roles import roles_of, rows_chunk
from hf_sentinel.checking.tally import Totals
from hf_sentinel.checking.wording import Wording, inspected, setup_observation
from hf_sentinel.data.base import RowFields
from hf_sentinel.data.objects import portable
from hf_sentinel.failure import Failure
from hf_sentinel.guard.judging import Guard
from hf_sentinel.guard.provenance import MEND_COLLATOR, fault_of
from hf_sentinel.messages import one_line
from hf_sentinel.replay.blame import Incident, blame_each
from hf_sentinel.replay.trial import Result, Runner, Trial
from hf_sentinel.report import Example
from hf_sentinel.report.fixes import DatasetFix, DropRows, Fix
from hf_sentinel.rules import rule_named, select
from hf_sentinel.rules.base import Advice
from hf_sentinel.rules.chunk import Chunk
from hf_sentinel.rules.setup.collator_fails import Collate, CollatorFails
from hf_sentinel.rules.setup_rule import Setup


class Traced(NamedTuple):
    observations: list[Observation]
    positions: list[int]
    """The places of the bad rows in the batch. It is empty when the set-up is at fault, or the rows are unknown."""


def trace(
    guard: Guard,
    batch: Any,
    rows: Sequence[Any] | None,
    numbers: Sequence[int] | None,
    collate: Collate,
    *,
    split: str,
    noun: str = "rows of the batch",
    whole: Callable[[int], Any] = lambda _: None,
) -> Traced:
    """Collate each row alone, since axis 0 need not be rows, and one row's length is every row's width.

    `batch` may be the collator's exception. `whole` returns a row by its number, with the columns that were removed.
    """
    refused = isinstance(batch, Exception)
    errors = [] if refused else guard.checker.errors(batch, split == "train")
    chunk = batch_chunk(host_arrays(batch) if errors else {}, split == "train")
    if rows is None or numbers is None:
        return Traced(_without_rows(guard, chunk, errors, split), [])
    runner = _RowsOfTheBatch(guard, rows, collate, chunk, errors)
    if errors and (overwriting := rule_named("labels-overwritten")) in guard.checker.rules:
        setup = Setup([(rows_chunk(rows, runner.roles, chunk.training), chunk)])
        if causes := [one for one in inspected([overwriting], setup, guard.checker.contract, split) if one.is_error]:
            return Traced(causes, [])
    suspects = blame_each(Incident([at for at, row in enumerate(rows) if row is not None]), runner).failing
    guilty, unexplained = runner.confirmed(suspects), [at for at in suspects if at not in runner.faults]
    roles, contract, totals = runner.roles, guard.checker.contract, Totals()

    def describe(example: Example, at: int, column: str) -> Example:
        record = {**(whole(numbers[at]) or {}), **rows[at]} if hasattr(rows[at], "keys") else rows[at]
        return guard.describer.fill(example, record, column, roles.get(column))

    def refusal(subject: str, together: Sequence[object]) -> Observation:
        advice = (rule := CollatorFails()).explain(one_line(batch), together, collate, contract)
        return setup_observation(rule, Advice(f"{subject} have {advice.problem}", advice.fix), split)

    for at in (at for at in guilty if numbers[at] not in [numbers[other] for other in guilty if other < at]):
        alone, hits = runner.in_own_columns(at)
        entries = np.full(max(found.hit.rows[0] for found in hits) + 1, numbers[at])
        totals.add(0, entries, list(map(_first, hits)), alone, contract, lambda e, _, c, at=at: describe(e, at, c))  # type: ignore[misc]
    if not (guilty or unexplained) and (not errors or any(found.rule.fails_together for found in errors)):
        stored = rows_chunk(rows, roles, chunk.training)  # Each row passes alone, but some may differ from the rest.
        odd = [found for found in guard.checker.check(stored) if found.rule.fails_together]
        odd = odd or (_misshapen(guard, stored, rows, collate) if refused else [])
        totals.add(0, np.array(numbers), odd, stored, contract, describe)
        totals.tallies = totals.worth_reporting()
        named = {row for tally in totals.tallies.values() for row in tally.rows({}).tolist()}
        guilty = [at for at, number in enumerate(numbers) if number in named]
    wording = Wording(split=split, roles=roles, contract=contract, total=len(rows), noun=noun)
    seen = [
        wording.observation(key, tally, tally.rows({}).tolist(), tally.numbered_examples({}))
        for key, tally in totals.tallies.items()
    ]
    if refused and 0 < len(unexplained) < len(rows):
        subject = f'{len(unexplained)} of {len(rows)} {noun} in "{split}"'
        named = {numbers[at] for at in unexplained}
        seen.append(replace(refusal(subject, ()), rows=sorted(named)))
        guilty += unexplained
    if not seen and refused:
        seen = [refusal(f'rows of "{split}" together', rows)]
    contents: dict[int | str, RowFields] = {
        n: portable(row) for n, row in zip(numbers, rows) if isinstance(row, Mapping)
    }
    made = set(chunk.columns).difference(*(row.keys() for row in rows if hasattr(row, "keys")))
    seen = [replace(one, contents=contents, fix=_runnable(one, made)) for one in seen]
    return Traced(seen or _made_by_the_collator(guard, chunk, errors, rows, split), sorted(guilty))


def _runnable(seen: Observation, made: set[str]) -> Fix | None:
    """Return the fix, with rows dropped by number where it would read a column that the collator has made."""

    def on_stored_columns(edit: DatasetFix) -> Fix:
        is_broken = len(seen.rows) and edit.uses_any(made)
        return DropRows(seen.rows, seen.split, as_settings=edit.as_settings) if is_broken else edit

    return seen.fix and seen.fix.with_edits(on_stored_columns)


def _misshapen(guard: Guard, stored: Chunk, rows: Sequence[Any], collate: Collate) -> list[Found]:
    """Return the errors in the shapes of a refused batch's rows, if the collator takes the other rows."""
    errors = [found for found in guard.checker.check(stored) if found.is_error and found.rule.shapes_only]
    errors = [found for found in errors if not found.rule.passes_in_company]
    named = {at for found in errors for at in found.hit.rows.tolist()}
    others = [row for at, row in enumerate(rows) if at not in named and row is not None]
    return errors if errors and others and not isinstance(collate(others), Exception) else []


class _RowsOfTheBatch(Runner[int]):
    """Collates single rows of a faulty batch, by their places in it, and runs the rules on each."""

    def __init__(self, guard: Guard, rows: Sequence[Any], collate: Collate, batch: Chunk, errors: list[Found]) -> None:
        self._guard, self._rows, self._collate, self._errors = guard, rows, collate, errors
        self._checker, self._training = guard.checker, batch.training
        self._values = {value for found in errors if found.rule.judges_values for value in found.values(batch)}
        stored = list({name: None for row in rows if hasattr(row, "keys") for name in row})
        self.roles = roles_of(stored, chosen={}, extra=guard.checker.contract.depths)
        self.faults: dict[int, tuple[Chunk, list[Found]]] = {}
        """The errors of each row that a rule can explain, with the chunk in which they were found."""

    def run(self, trial: Trial[int]) -> Result:
        [at] = trial.rows
        alone = self._collate([self._rows[at]])
        chunk, hits = self._own_errors(at, alone)
        if not hits:
            return Result.of(alone)
        self.faults[at] = chunk, hits
        return Result(Failure(kind="other", type=hits[0].rule.name))

    def _own_errors(self, at: int, alone: object) -> tuple[Chunk, list[Found]]:
        rules = {found.rule for found in self._errors}
        if not isinstance(alone, Exception):
            arrays = host_arrays(alone)
            if hits := [found for found in self._checker.errors(arrays, self._training) if found.rule in rules]:
                return batch_chunk(arrays, self._training), hits
        # A random collator may hide a bad value this time, and one that is given a null may drop the column.
        chunk = self._as_stored(at)
        stored = [found for found in self._checker.check(chunk) if found.is_error]
        if not self._errors:
            return chunk, [found for found in stored if found.rule.explains_all and not found.rule.passes_in_company]
        # Masking may have moved a bad id into the batch's labels, where another rule has found it.
        hits = [found for found in stored if found.rule.judges_values]
        return chunk, [found for found in hits if found.rule in rules or self._values & found.values(chunk)]

    def _as_stored(self, at: int) -> Chunk:
        return rows_chunk([self._rows[at]], self.roles, self._training)

    def in_own_columns(self, at: int) -> tuple[Chunk, list[Found]]:
        """Return the row's errors, as stored if the collator has only moved their values to a column of its making.

        Masking moves a bad id to the labels, and a fix that reads those would not run on the dataset.
        """
        (chunk, hits), stored = self.faults[at], self._as_stored(at)
        if not (moved := [found for found in hits if found.column not in stored.columns]):
            return chunk, hits
        own = [found for found in self._checker.check(stored) if found.is_error]
        values = {value for found in own if found.rule.judges_values for value in found.values(stored)}
        are_copies = all(found.rule.judges_values and found.values(chunk) & values for found in moved)
        rules = {found.rule for found in hits}
        own = [found for found in own if found.rule.judges_values or found.rule in rules]
        return (stored, own) if are_copies else (chunk, hits)

    def confirmed(self, suspects: list[int]) -> list[int]:
        """Return the suspects whose errors are their own, and not the collator's work or harmless to the model."""
        in_the_batch = {at for found in self._errors for at in found.hit.rows.tolist()}
        explained = [at for at in suspects if at in self.faults]
        collated = [at for at in explained if self.faults[at][0].collated]
        follow_rows = len(collated) < len(self._rows) and set(collated) == in_the_batch
        own = [at for at in collated if not self._is_the_collators(at, follow_rows)]
        # Where these explain the batch, a value that is wrong only as stored is one that the collator mends.
        only_stored = [] if own and len(own) >= len(in_the_batch) else [at for at in explained if at not in collated]
        if len(own) > 1 and self._checker.contract.own_code:
            proven = self._guard.proven([self._collate([self._rows[at]]) for at in own], self._training)
            own = [at for at, is_proven in zip(own, proven) if is_proven]
        return sorted(own + only_stored)

    def _is_the_collators(self, at: int, follow_rows: bool) -> bool:
        """Return whether the row fails alone only on values that the collator made.

        The collator may have worked such a value out from the row, as by shifting a label. The errors then
        `follow_rows`: the very rows that fail in the batch fail alone, and the others pass.
        """
        (chunk, hits), contract = self.faults[at], self._checker.contract
        faults = [fault_of(found, chunk, [self._rows[at]], contract) for found in hits]
        if not all(fault.made and not fault.held for fault in faults):
            return False
        stored = {found.rule for found in self._checker.check(self._as_stored(at))}
        masked = any(contract.tokens.mask in fault.made for fault in faults)
        return stored.isdisjoint(found.rule for found in hits) and (masked or not follow_rows)


def _made_by_the_collator(
    guard: Guard, batch: Chunk, errors: list[Found], rows: Sequence[object], split: str
) -> list[Observation]:
    contract = guard.checker.contract
    if causes := [one for one in inspected(select(), Setup([(batch, batch)]), contract, split) if one.is_error]:
        return [one for one in causes if rule_named(one.rule) in guard.checker.rules]
    setting = next(filter(None, (fault_of(found, batch, rows, contract).setting for found in errors)), None)
    return [
        replace(
            one,
            message=f"{one.message}; the collator makes it, not the rows",
            count=0,
            fix=setting or MEND_COLLATOR,
            contents={},
        )
        for one in _without_rows(guard, batch, errors, split)
    ]


def _without_rows(guard: Guard, batch: Chunk, errors: list[Found], split: str) -> list[Observation]:
    """Word the errors by their positions in the batch."""
    contract, totals, contents = guard.checker.contract, Totals(), dict[int | str, RowFields]()

    def describe(example: Example, row: int, column: str) -> Example:
        record = {name: values.row(row) for name, values in batch.columns.items() if values.depth < 2}
        contents[source := f"position {row} in the batch"] = record
        return guard.describer.fill(replace(example, source=source), record, column, column)

    totals.add(0, None, errors, batch, contract, describe)
    total, roles = max(map(len, batch.columns.values()), default=0), {name: name for name in batch.columns}
    wording = Wording(split=split, roles=roles, contract=contract, total=total, noun="entries of a batch")
    seen = [
        wording.observation(key, tally, [], [example for _, example in tally.examples], count=tally.count)
        for key, tally in totals.describe().tallies.items()
    ]
    return [replace(one, contents=contents) for one in seen]


def _first(found: Found) -> Found:
    """Keep the first hit, since one stored row may become several entries of a batch."""
    rows, positions = found.hit.rows[:1], found.hit.positions
    return found._replace(hit=found.hit._replace(rows=rows, positions=None if positions is None else positions[:1]))
