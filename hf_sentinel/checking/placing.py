"""Gives the rows of findings their `file:line`, which is all that the user of a framework can go by."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain

from hf_sentinel.checking.guilty_parts import by_the_rule, by_the_value
from hf_sentinel.checking.observation import Observation
from hf_sentinel.contract import Contract
from hf_sentinel.data.base import RowFields
from hf_sentinel.data.numbering import is_hf_dataset
from hf_sentinel.data.objects import is_stream
from hf_sentinel.data.vocabulary import Vocabulary
from hf_sentinel.frameworks import current_launch
from hf_sentinel.messages import listed, survived
from hf_sentinel.report import Diagnosis, Example
from hf_sentinel.report.fixes import DatasetFix, DropLines, DropRows, Fix, KeepRows, Steps, Words
from hf_sentinel.rows.lines import LineFinder, Sought, sample_of
from hf_sentinel.rows.packs import documents_in
from hf_sentinel.rows.records import FilePlace
from hf_sentinel.rows.row_map import SECONDS_FOR_A_REMARK, RowMap
from hf_sentinel.rows.search import SECONDS
from hf_sentinel.rules import rule_named
from hf_sentinel.rules.row_rule import RowRule
from hf_sentinel.rules.rows.step_fails import StepFails
from hf_sentinel.rules.split_rule import SplitRule

RowKey = int | str
"""A row's number, which is the user's where the trainer's moves are known. An entry of a batch has its label."""
SoughtRows = dict[RowKey, dict[int, Sought]]
"""Holds the guilty parts of each row, by the position at which each begins."""
_MOST_ROWS = 200
_MOST_LISTED = 32


class Placer:
    """Looks for the rows of one split in the data files. It reads nothing until it is asked about a row."""

    def __init__(
        self,
        row_map: RowMap,
        read: Callable[[Collection[int]], Mapping[int, RowFields]],
        vocabulary: Vocabulary | None,
        contract: Contract | None = None,
    ) -> None:
        """`read` returns rows as the trainer has them."""
        self._map, self._read, self._vocabulary, self._contract = row_map, read, vocabulary, contract or Contract()
        self._by_source = row_map.origin is not None and not row_map.lost
        self._at_hand: dict[RowKey, RowFields] = {}
        self._found: dict[Sought, list[FilePlace]] = {}

    @cached_property
    def is_converted(self) -> bool:
        """A framework has made the dataset from the user's files, so its numbers may mean nothing to the user."""
        return current_launch() is not None

    def observations(self, pairs: Sequence[tuple[Observation, Observation]]) -> list[Observation]:
        """Given each observation before and after it was led back, return the latter with its lines."""
        wanted: list[SoughtRows] = [{} for _ in pairs]
        with survived("the rows could not be looked for in your files"):
            wanted = [self._wanted(before, led) for before, led in pairs]
            keys = ((rows, self._key(one)) for rows, (_, led) in zip(wanted, pairs) for one in led.examples)
            shown = [one for rows, key in keys if key in rows for one in rows[key].values()]
            rest = (one for rows in wanted for parts in rows.values() for one in parts.values())
            is_grave = any(led.is_error for (_, led), rows in zip(pairs, wanted) if rows)
            self._search([shown, [one for one in rest if one not in shown]], SECONDS if is_grave else None)
        return [self._placed(before, led, rows) for (before, led), rows in zip(pairs, wanted)]

    def diagnosis(self, diagnosis: Diagnosis, errors: Sequence[Observation]) -> Diagnosis:
        """Return a diagnosis that has been led back, with the lines of the placed errors or else of its own rows."""
        blamed = [one for one in errors if set(diagnosis.rows).intersection(one.rows) or not len(one.rows)]
        sources, evidence = [source for one in blamed for source in one.sources], list(diagnosis.evidence)
        has_no_number = diagnosis.unnumbered or (self.is_converted and bool(diagnosis.rows or diagnosis.suspects))
        if has_no_number and not sources:
            with survived("the rows could not be looked for in your files"):
                rows = (diagnosis.rows or diagnosis.suspects)[:_MOST_LISTED]
                places = _names(chain(*self.whole_rows(dict.fromkeys(rows)).values()))
                evidence += [f"the rows in question include {listed(places, _MOST_LISTED)}"] if places else []
        diagnosis = replace(diagnosis, sources=list(dict.fromkeys(sources)), evidence=evidence)
        is_checked = diagnosis.rows and blamed and not diagnosis.suspects and not any(one.unnumbered for one in blamed)
        if not (self.is_converted and has_no_number) or is_checked:
            return diagnosis
        return replace(diagnosis, unnumbered=True, source_rows=None if diagnosis.rows else [])

    def whole_rows(
        self, rows: Mapping[int, Sequence[int] | None], contents: Mapping[int, RowFields] = {}
    ) -> dict[int, list[FilePlace]]:
        """Return the lines of all that is in each of the trainer's rows, or only of the source rows given for it."""
        if not (rows and self._map_with_files.files):
            return {}
        self._at_hand.update(contents.items())
        if self._by_source:
            owners = {row: theirs or self._map.owners(row) or () for row, theirs in rows.items()}
            parts = {row: list(self._given(theirs).values()) for row, theirs in owners.items()}
        else:
            records = self._records(rows)
            parts = {row: [Sought(one.record) for one in documents_in(records[row])] for row in rows if row in records}
        self._search([list(chain(*parts.values()))], None)
        return {row: self._places(sought) for row, sought in parts.items()}

    @cached_property
    def _map_with_files(self) -> RowMap:
        return self._map.with_files()

    def _key(self, example: Example) -> RowKey | None:
        if self._by_source:
            return example.source_row
        return example.source if example.row is None else example.row

    def _all_rows(self, led: Observation) -> Sequence[int]:
        rows = led.source_rows if self._by_source else led.rows
        return () if rows is None else rows  # type: ignore[return-value]

    def _needs_lines(self, led: Observation) -> bool:
        return self.is_converted or led.source_rows is None

    def _wanted(self, before: Observation, led: Observation) -> SoughtRows:
        """Return the rows of the examples, and all others too where no number can stand for them."""
        self._at_hand.update(before.contents)  # Another rank's batch may have had other rows under these keys.
        keys = [self._key(one) for one in led.examples if not one.source or one.source in before.contents]
        if self._needs_lines(led) and len(rows := self._all_rows(led)) <= _MOST_ROWS:
            keys += map(int, rows)
        known = [key for key in dict.fromkeys(keys) if key is not None]
        if not (known and self._map_with_files.files):
            return {}
        if self._by_source:
            return {row: {0: one} for row, one in self._given(key for key in known if isinstance(key, int)).items()}
        given = {} if self._map.lost else self._given(key for key in known if isinstance(key, int))
        self._at_hand.update((row, one.record) for row, one in given.items())
        guilty = {key: self._guilty(before, key, record) for key, record in self._records(known).items()}
        for row, one in given.items():
            guilty[row] = {start: replace(part, stored_at=one.stored_at) for start, part in guilty[row].items()}
        return {key: parts for key, parts in guilty.items() if parts}

    def _guilty(self, seen: Observation, key: RowKey, record: RowFields) -> dict[int, Sought]:
        """Return the documents of a row that are at fault. There are none if the fault cannot be narrowed."""
        rule, parts = rule_named(seen.rule), documents_in(record)
        if len(parts) == 1:
            is_at_a_token = rule.judges_values if isinstance(rule, RowRule) else isinstance(rule, StepFails)
            position = next((one.position for one in seen.examples if self._key(one) == key), None)
            fault = position - parts[0].start if is_at_a_token and position is not None else None
            return {0: Sought(parts[0].record, fault)}
        guilty = []
        if isinstance(rule, RowRule):
            guilty = by_the_rule(seen, {0: parts}, self._contract).get(0, [])
        elif isinstance(rule, StepFails) and isinstance(key, int):
            rows = {key, *(one.row for one in seen.examples if one.row is not None)}
            records = {row: self._at_hand[row] for row in rows if row in self._at_hand}
            guilty = by_the_value(seen, {row: documents_in(records[row]) for row in records}, records).get(key, [])
        return {one.part.start: Sought(one.part.record) for one in guilty}

    def _given(self, source_rows: Iterable[int]) -> dict[int, Sought]:
        sought = self._map.sought(source_rows)
        return {row: replace(one, stored_at=None) for row, one in sought.items()} if self.is_converted else sought

    def _records(self, keys: Collection[RowKey]) -> dict[RowKey, RowFields]:
        missing = [key for key in keys if isinstance(key, int) and key not in self._at_hand]
        self._at_hand.update(self._read(missing).items() if missing else ())
        return {key: self._at_hand[key] for key in keys if key in self._at_hand}

    @property
    def _length(self) -> int | None:
        given = self._map.given
        return len(given) if isinstance(given, Sized) and not (is_stream(given) or self._map.own_loader) else None

    @cached_property
    def _finder(self) -> LineFinder:
        rows = sample_of(self._length, next((key for key in self._at_hand if isinstance(key, int)), 0))
        others = [] if self._map.lost else [one.record for one in self._map.sought(rows).values()]
        records = others or [*self._read(rows).values(), *self._at_hand.values()]
        documents = (part.record for record in records for part in documents_in(record))
        return LineFinder(self._map_with_files.files or (), self._vocabulary, documents)

    def _search(self, groups: Sequence[Sequence[Sought]], seconds: float | None) -> None:
        """Look for one group after another, since each further row makes a search slower."""
        deadline = time.monotonic() + (seconds or SECONDS_FOR_A_REMARK)
        for group in filter(None, groups):
            self._found |= self._finder.find(group, deadline - time.monotonic())

    def _places(self, sought: Iterable[Sought]) -> list[FilePlace]:
        return list(dict.fromkeys(place for one in sought for place in self._found.get(one, ())))

    def _placed(self, before: Observation, led: Observation, wanted: SoughtRows) -> Observation:
        if led.sources:  # It was seen in the files themselves.
            return led
        examples = [self._example(one, wanted) for one in led.examples]
        rows = self._all_rows(led)
        if not (self._needs_lines(led) and (len(rows) or examples or led.suspects)):
            return replace(led, examples=examples, sources=_names(self._places(_all_in(wanted))))
        places = sorted(self._places(_all_in(wanted)))
        is_whole = len(wanted) == (len(rows) or led.count) and all(one in self._found for one in _all_in(wanted))
        led = replace(led, examples=examples, sources=_names(places))
        if led.is_error and (stale := self._stale_cache(places)):
            led = replace(led, fix=Steps([stale, led.fix]) if led.fix else stale)
        elif is_whole and before.fix and (drop := self._drop(led, places)):
            fix = before.fix.with_edits(lambda edit: self._instead_of(edit, drop))
            if fix == before.fix and self.is_converted and led.is_error and 2 * len(rows) <= (self._length or 0):
                fix = Steps([fix, Words("or else drop the rows:"), drop])
            led = replace(led, fix=drop if led.rule == StepFails().name else fix)
        numbers = ((row, [place.row for place in self._places(parts.values())]) for row, parts in wanted.items())
        # A framework's number is shown only if the row has that very number in its file.
        if not self.is_converted or (is_whole and places and all(row in its for row, its in numbers)):
            return led
        examples = [replace(one, source_row=None) for one in examples]
        return replace(led, examples=examples, source_rows=None, unnumbered=True)

    def _stale_cache(self, places: Sequence[FilePlace]) -> Words | None:
        """Return advice if the rows come from a cache that is older than their file, which may be mended by now."""
        given, named = self._map.given, {place.file for place in places}
        if not (self.is_converted and is_hf_dataset(given) and given.cache_files):
            return None
        unread = [file.name for file in self._map_with_files.files or () if not (file.was_read or file.shards)]
        with suppress(OSError):
            cache = max((one["filename"] for one in given.cache_files), key=os.path.getmtime)
            files = [name for name in unread if name in named or not named]
            if changed := [name for name in files if os.path.getmtime(name) > os.path.getmtime(cache)]:
                since = f"{listed(changed)} changed after these rows were cached in {os.path.dirname(cache)}"
                return Words(f"{since}\nfirst have the framework prepare them again, without that cache")
        return None

    def _example(self, example: Example, wanted: SoughtRows) -> Example:
        parts = wanted.get(key, {}) if (key := self._key(example)) is not None else {}
        start = max((start for start in parts if start <= (example.position or 0)), default=min(parts, default=None))
        places = self._places([] if start is None else [parts[start]])
        return replace(example, source=listed(_names(places), _MOST_LISTED)) if places else example

    def _drop(self, seen: Observation, places: Sequence[FilePlace]) -> DropLines | None:
        """Return the fix that drops these lines, unless that would take sound rows too, or most of the data."""
        local, rows = {file.name for file in self._map_with_files.files or () if not file.shards}, len(seen.rows)
        has_twins = isinstance(rule_named(seen.rule), SplitRule) and len(places) != len(self._all_rows(seen))
        is_most = not seen.is_error and 2 * rows > (self._length or 2 * rows)
        if not places or has_twins or is_most or any(place.file not in local for place in places):
            return None
        return DropLines(places, [file.name for file in self._map_with_files.files or () if file.by_folder])

    def _instead_of(self, edit: DatasetFix, drop: DropLines) -> Fix:
        if self._map.own_loader and not (self.is_converted or isinstance(edit, DropRows)):
            return edit
        return drop if isinstance(edit, DropRows | KeepRows) else Steps([Words("mend these lines, or drop them"), drop])


def with_shared_copies(observations: Sequence[Observation]) -> list[Observation]:
    """Let a rule's findings all drop the same lines, since one file may feed several splits and gets only one copy."""
    places: dict[str, set[tuple[str, int, int | None]]] = defaultdict(set)

    def shared(fix: Fix, rule: str) -> Fix:
        if isinstance(fix, Steps):
            return replace(fix, steps=[shared(step, rule) for step in fix.steps])
        if isinstance(fix, DropLines):
            places[rule].update(fix.places)
            files = {file for file, _, _ in fix.places}
            return replace(fix, places=sorted(place for place in places[rule] if place[0] in files))
        return fix

    for _ in range(2):  # The first round gathers the places.
        observations = [replace(one, fix=shared(one.fix, one.rule)) if one.fix else one for one in observations]
    return list(observations)


def _all_in(wanted: SoughtRows) -> list[Sought]:
    return [one for parts in wanted.values() for one in parts.values()]


def _names(places: Iterable[FilePlace]) -> list[str]:
    return list(dict.fromkeys(map(str, places)))
