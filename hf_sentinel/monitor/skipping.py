"""Leaving bad rows out of a batch, and the log of what was left out."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from hf_sentinel.data.base import RowFields
from hf_sentinel.data.columns import IGNORED
from hf_sentinel.files import append
from hf_sentinel.loading.loader import Collator, Row, copy_of
from hf_sentinel.messages import listed, log, survived
from hf_sentinel.monitor.note import BatchNote
from hf_sentinel.monitor.unwanted import BY_REQUEST
from hf_sentinel.rows.records import FilePlace

_FEWEST_ALLOWED = 10
_ALLOWED_SHARE = 0.01
_ANNOUNCED = 10


class Skip(NamedTuple):
    split: str
    row: int
    reason: str
    step: int
    epoch: int
    rank: int
    source_rows: list[int] | None = None
    sources: Sequence[str] = ()
    """These are the lines that were left out, as far as they were found."""
    unnumbered: bool = False
    """The user has never seen the dataset that `source_rows` index, so they are neither printed nor stored."""
    content: RowFields | None = None

    def at(self, places: Sequence[FilePlace]) -> "Skip":
        """Return this with its lines. Its numbers mean something after all if the rows have them in their file."""
        is_checked = [place.row for place in places] == self.source_rows
        return self._replace(sources=list(map(str, places)), unnumbered=self.unnumbered and not is_checked)

    def entry(self) -> dict[str, object]:
        entry = self._asdict() | ({"source_rows": None} if self.unnumbered else {})
        return {name: value for name, value in entry.items() if name not in ("unnumbered", "content")}

    def names(self, rows: Iterable[int]) -> list[str]:
        """Name these rows of the skip by number and line, or by whichever of the two means something to the user."""
        lines = listed(self.sources)
        if self.unnumbered or not self.source_rows:
            return [lines or f"{self.split}[?]"]
        return [f"{self.split}[{row}]" + f" ({lines})" * bool(lines and len(self.source_rows) == 1) for row in rows]


def without(
    note: BatchNote,
    rows: Sequence[Row],
    bad: set[int],
    collate: Collator,
    spare: Row | None,
    *,
    training: bool,
    keep_size: bool,
) -> list[Row] | None:
    """Collate the batch again without the rows at `bad`. Returns the rows now in it; None if that cannot be done."""
    good = [place for place in range(len(rows)) if place not in bad]
    stand_in = rows[good[0]] if good else spare
    if stand_in is None:
        return None
    # Ranks that gather or share a batch need its size kept. Training needs a batch on every rank.
    kept = (
        [stand_in if place in bad else row for place, row in enumerate(rows)]
        if keep_size
        else [rows[p] for p in good] or [stand_in]
    )
    try:
        batch = collate(list(map(copy_of, kept)))
    except Exception:
        return None
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    ignorable = labels is not None and torch.is_tensor(labels) and not labels.is_floating_point()
    if training and keep_size and labels is not None and ignorable and len(labels) == len(rows):
        labels[sorted(bad)] = IGNORED
    elif training and not good:
        note.weightless = True
        if labels is not None and ignorable:  # Until the step's tokens have been counted.
            note.true_labels, batch["labels"] = labels, torch.full_like(labels, IGNORED)
    note.batch, note.error, note.failed, note.readable = batch, None, "", None
    note.ids, note.indices = (
        [numbers[place] for place in good] if numbers and good and not keep_size else None
        for numbers in (note.ids, note.indices)
    )
    return kept


def _keys(skip: Skip) -> set[tuple[str, int]]:
    return {(skip.split, row) for row in skip.source_rows or [skip.row]}


class SkipLog:
    def __init__(self, path: Path, limit: int | None, dataset_rows: int | None) -> None:
        self.path, self._limit, self._dataset_rows = path, limit, dataset_rows
        self.rows_seen = 0
        self.rows: set[tuple[str, int]] = set()
        self._bad: set[tuple[str, int]] = set()
        self._in_updates: set[tuple[str, int]] = set()

    @property
    def limit(self) -> int:
        """The most bad rows that may be skipped. More than that mean a broken set-up."""
        share = int(_ALLOWED_SHARE * (self._dataset_rows or self.rows_seen))
        return max(_FEWEST_ALLOWED, share) if self._limit is None else self._limit

    def count_with(self, skips: Sequence[Skip]) -> int:
        return len(self._bad.union(*(_keys(skip) for skip in skips if skip.reason != BY_REQUEST)))

    def add(self, skips: Sequence[Skip], *, writes: bool) -> None:
        for skip in skips:
            fresh = sorted(row for _, row in _keys(skip) - self.rows)
            for name in skip.names(fresh) if fresh and writes and len(self.rows) < _ANNOUNCED else ():
                log.warning("skipped %s (%s); every skipped row is in %s", name, skip.reason, self.path)
            self.rows |= _keys(skip)
            self._bad |= set() if skip.reason == BY_REQUEST else _keys(skip)
        self._write(skips if writes else ())

    def has_room_for_update(self, skips: Sequence[Skip]) -> bool:
        return len(self._bad.union(self._in_updates, *map(_keys, skips))) <= self.limit

    def add_update(self, skips: Sequence[Skip], *, writes: bool) -> None:
        """Log the rows of a dropped update. Most are sound, so they never count towards stopping the run."""
        self._in_updates.update(*map(_keys, skips))
        self.rows |= self._in_updates
        self._write(skips if writes else ())

    def _write(self, skips: Sequence[Skip]) -> None:
        if skips:
            with survived(f"skipped rows {[skip.row for skip in skips]} could not be written to {self.path}"):
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                append(self.path, "".join(json.dumps(skip.entry()) + "\n" for skip in skips).encode())
