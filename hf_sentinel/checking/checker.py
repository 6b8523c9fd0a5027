"""Running the rules on one chunk, so that one cause gives one hit."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from hf_sentinel.contract import Contract
from hf_sentinel.data.ragged import Ragged, all_within, as_numpy, entries_of, surely_finite
from hf_sentinel.data.targets import host_targets
from hf_sentinel.rules.base import Rule
from hf_sentinel.rules.chunk import Chunk
from hf_sentinel.rules.row_rule import ANY_VALUE, FINITE, Hit, RowRule

_REMEMBERED_SHAPES = 8192


class Found(NamedTuple):
    rule: RowRule
    column: str
    hit: Hit

    @property
    def is_error(self) -> bool:
        return self.rule.severity == "error" and self.hit.certain

    def values(self, chunk: Chunk) -> set[float]:
        """Return the first faulty value of each row, where the rule points at one."""
        if self.hit.positions is None:
            return set()
        column = chunk[self.column]
        return set(column.values.take(column.offsets[self.hit.rows] + self.hit.positions, mode="clip").tolist())


class _Shortcut(NamedTuple):
    """All that is left to check in a batch whose shapes have passed before."""

    ranges: list[tuple[str, int | None, int | None, Sequence[int]]]
    finite: list[str]
    rest: list[tuple[RowRule, str]]


class Checker:
    def __init__(self, rules: Sequence[Rule], contract: Contract) -> None:
        self.rules, self.contract = rules, contract
        self._plans: dict[Any, list[tuple[RowRule, str]]] = {}
        self._shortcuts: dict[Any, _Shortcut] = {}

    def check(self, chunk: Chunk) -> list[Found]:
        return _one_per_cause(self._run(self._plan(chunk), chunk))

    def clears(self, batch: Any, training: bool) -> bool:
        """Return true only if the batch has no error. This runs at every step, and knows only layouts that passed."""
        try:
            entries = batch if type(batch) is dict else batch.data
            ranges, finite, rest = self._shortcuts[_layout(entries, training)]
            for name, low, high, allowed in ranges:
                values = entries[name]
                if not all_within(values if type(values) is np.ndarray else values.numpy(), low, high, allowed):
                    return False
            if finite and not all(surely_finite(entries[name]) for name in finite):
                return False
            return not (rest and self._run(rest, batch_chunk(host_arrays(entries), training)))
        except Exception:
            return False

    def errors(self, batch: object, training: bool) -> list[Found]:
        return [found for found in self.faults(batch, training) if found.is_error]

    def faults(self, batch: object, training: bool) -> list[Found]:
        """Return the errors, and whatever is beyond a limit of the model that is only a guess."""
        entries = entries_of(batch) or {}
        if self.clears(entries, training):
            return []
        chunk = batch_chunk(host_arrays(entries), training)
        plan = [step for step in self._plan(chunk) if step[0].may_fail(self.contract)]
        faults = [found for found in _one_per_cause(self._run(plan, chunk)) if found.is_error or found.rule.bounds]
        if not faults and len(self._shortcuts) < _REMEMBERED_SHAPES:
            with suppress(Exception):  # The `shape` of an object of the user's own can be anything.
                self._shortcuts[_layout(entries, training)] = self._shortcut(plan, chunk)
        return faults

    def _shortcut(self, plan: list[tuple[RowRule, str]], chunk: Chunk) -> _Shortcut:
        shortcut = _Shortcut([], [], [])
        for rule, name in plan:
            valid = rule.safe_range(name, chunk, self.contract)
            if valid is None:
                shortcut.rest.append((rule, name))
            elif valid is FINITE:
                shortcut.finite.append(name)
            elif valid is not ANY_VALUE and chunk[name].values.size:
                shortcut.ranges.append((name, valid.low, valid.high, valid.allowed))
        return shortcut

    def _plan(self, chunk: Chunk) -> list[tuple[RowRule, str]]:
        layout = (
            chunk.collated,
            chunk.chats and chunk.chats.encoder,
            *chunk.others,
            *[(n, c.depth, c.values.dtype.kind) for n, c in chunk.columns.items()],
        )
        if layout not in self._plans:
            on_rows = [rule for rule in self.rules if isinstance(rule, RowRule)]
            self._plans[layout] = [(rule, name) for rule in on_rows for name in rule.columns(chunk, self.contract)]
        return self._plans[layout]

    def _run(self, plan: list[tuple[RowRule, str]], chunk: Chunk) -> list[Found]:
        contract = self.contract
        return [
            Found(rule, name, hit) for rule, name in plan for hit in rule.check(name, chunk, contract) if len(hit.rows)
        ]


def _layout(entries: dict[str, Any], training: bool) -> tuple[Any, ...]:
    layout: tuple[Any, ...] = (training,)
    for name, value in entries.items():
        try:
            layout += name, value.shape, value.dtype
        except AttributeError:  # No rule reads it.
            continue
    return layout


def _one_per_cause(found: list[Found]) -> list[Found]:
    kept = []
    for index, this in enumerate(found):
        hit = this.hit
        causes = [other.hit.rows for at, other in enumerate(found) if _explains(other, this, earlier=at < index)]
        if causes:
            explained = np.zeros(max(rows.max() for rows in (hit.rows, *causes)) + 1, bool)
            explained[np.concatenate(causes)] = True
            own = ~explained[hit.rows]
            hit = hit._replace(rows=hit.rows[own], positions=None if hit.positions is None else hit.positions[own])
        if len(hit.rows):
            kept.append(this._replace(hit=hit))
    return kept


def _explains(cause: Found, effect: Found, earlier: bool) -> bool:
    if effect.is_error and not cause.is_error:
        return False
    if cause.rule is effect.rule:  # A row that is null or misshapen in three columns is one broken row.
        return earlier and (cause.rule.explains_all or cause.rule.shapes_only)
    return cause.rule.explains(cause.hit, effect.rule)


def host_arrays(batch: Any) -> dict[str, np.ndarray]:
    """Return the batch's tensors that can be read without waiting for a device."""
    arrays, entries = {}, entries_of(batch) or {}
    for name, value in entries.items():
        if (getattr(value, "is_cpu", False) and not value.is_sparse) or isinstance(value, np.ndarray):
            array = as_numpy(value)
            if array.ndim and array.dtype.kind in "biuf":
                arrays[name] = array
    return arrays | host_targets(entries)


def batch_chunk(arrays: dict[str, np.ndarray], training: bool) -> Chunk:
    rows = len(arrays["input_ids"] if "input_ids" in arrays else next(iter(arrays.values()), ()))
    columns = {name: _column(array) for name, array in arrays.items() if len(array) == rows}
    others = {name: array for name, array in arrays.items() if name not in columns}
    return Chunk(columns, collated=True, training=training, others=others)


def _column(array: np.ndarray) -> Ragged:
    return Ragged.from_rows(list(array)) if array.dtype == object else Ragged.from_array(array)
