"""Adding up the hits of a split, across its pieces and across processes."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hf_sentinel.checking.checker import Found
from hf_sentinel.contract import Contract
from hf_sentinel.data.census import Hashes, in_order
from hf_sentinel.data.chat.formats import Format
from hf_sentinel.data.columns import IGNORED, holds_tokens
from hf_sentinel.messages import Remark
from hf_sentinel.report import Example, SplitSummary
from hf_sentinel.rules import row_rule_named
from hf_sentinel.rules.chunk import Chunk

EXAMPLES = 3
_KEPT_VALUES = 16
_BINS = 40
_LONGEST_COUNTED = 1 << 21
NUMBERED = -1
"""This stands in for a piece's index, for rows that already have their numbers."""

Describe = Callable[[Example, int, str], Example]


class Key(NamedTuple):
    rule: str
    column: str
    certain: bool
    variant: str


class Tally:
    """Rows are kept per piece, since a file of lines tells where a piece starts only once all before it are read."""

    def __init__(self) -> None:
        self.parts: list[tuple[int, np.ndarray]] = []
        self.values: set[Any] = set()
        self.examples: list[tuple[tuple[int, int], Any]] = []
        self.depth = 1
        self.format: Format | None = None
        self.first = (sys.maxsize, 0)
        """The first piece with a hit, and the hit's place in it. This orders findings however the scan was shared."""

    def add(
        self, index: int, numbers: np.ndarray | None, found: Found, chunk: Chunk, contract: Contract, describe: Describe
    ) -> None:
        rows, positions = found.hit.rows, found.hit.positions
        labelled = rows if numbers is None else numbers[rows]
        piece = index if numbers is None else NUMBERED
        self.parts.append((piece, labelled.astype(np.int32) if numbers is None else labelled))
        self.format = chunk.chats.encoder.format if chunk.chats else None
        if column := chunk.columns.get(found.column):
            self.depth = column.depth
            if positions is not None:
                values = column.values.take(column.offsets[rows] + positions, mode="clip")
                self._note_values(values[values == values].tolist())
        for at in () if found.rule.is_only_counted(found.hit.variant) else np.argsort(labelled)[:EXAMPLES]:
            place, row = (piece, int(labelled[at])), int(rows[at])
            if len(self.examples) < EXAMPLES or place < self.examples[-1][0]:
                position = None if positions is None else int(positions[at])
                detail = Remark.of(found.rule.detail(found.column, row, position, chunk, contract))
                excerpt, mark = found.rule.quote(found.column, row, chunk, contract)
                position = position if self.depth else None
                example = Example(
                    row=None, position=position, detail=str(detail), quoted=detail.quoted, excerpt=excerpt, mark=mark
                )
                self._keep_examples([(place, partial(describe, example, row, found.column))])

    def _note_values(self, values: Iterable[float]) -> None:
        ordered = sorted(self.values.union(values))
        self.values = {*ordered[:_KEPT_VALUES], *ordered[-1:]}

    def _keep_examples(self, more: list[tuple[tuple[int, int], Any]]) -> None:
        self.examples = sorted(dict([*self.examples, *more]).items(), key=lambda item: item[0])[:EXAMPLES]

    def describe(self) -> None:
        """Read the rows of the examples. That is slow, so it waits until the examples are known."""
        self.examples = [(place, example() if callable(example) else example) for place, example in self.examples]

    def merge(self, other: "Tally") -> None:
        self.parts += other.parts
        self.first = min(self.first, other.first)
        self._note_values(other.values)
        self.depth, self.format = other.depth, other.format
        self._keep_examples(other.examples)

    @property
    def count(self) -> int:
        return sum(len(rows) for _, rows in self.parts)

    @property
    def is_numbered(self) -> bool:
        return all(piece == NUMBERED for piece, _ in self.parts)

    def numbered_examples(self, starts: dict[int, int]) -> list[Example]:
        self.describe()
        return [replace(example, row=starts.get(piece, 0) + row) for (piece, row), example in self.examples]

    def rows(self, starts: dict[int, int]) -> np.ndarray:
        return in_order(lambda: (rows.astype(np.int64) + starts.get(piece, 0) for piece, rows in self.parts))


class Shape:
    """The lengths of a split, and its shares of padding and of supervised tokens."""

    def __init__(self, chunk: Chunk | None = None, contract: Contract | None = None) -> None:
        self.column: str | None = None
        self.counts = np.zeros(1, np.int64)
        self.sums = np.zeros(4, np.int64)  # padded, masked, ignored, labelled
        self.classes: frozenset[int] = frozenset()
        self.extremes: list[tuple[int, int, int]] = []
        """The length, the piece, and the place in that piece of a shortest and a longest row."""
        if chunk and contract:
            self._measure(chunk, contract)

    def _measure(self, chunk: Chunk, contract: Contract) -> None:
        lists = [name for name, column in chunk.columns.items() if column.depth]
        self.column = next(
            (name for name in lists if holds_tokens(name)), "labels" if chunk.has("labels", depth=1) else None
        )
        if self.column and len(lengths := chunk[self.column].lengths):
            self.counts = np.bincount(np.minimum(lengths, _LONGEST_COUNTED))
            self.extremes = [(int(lengths[row]), 0, int(row)) for row in (lengths.argmin(), lengths.argmax())]
        if "attention_mask" in lists and "input_ids" in lists:
            mask = chunk["attention_mask"]
            self.sums[:2] = mask.occurrences(0), mask.values.size
        if labels := chunk.columns.get("labels"):
            if labels.depth == 1 and labels.values.dtype.kind == "i":
                self.sums[2:] = labels.occurrences(IGNORED), labels.values.size
            valid = contract.ranges.get("labels")
            if (
                valid
                and (valid.high or 0) < 2048
                and labels.depth < 2
                and (classes := labels.values[labels.values >= 0]).size
            ):
                self.classes = frozenset((int(classes.min()), int(classes.max())))

    def merge(self, other: "Shape") -> None:
        self.column = self.column or other.column
        short, long = sorted((self.counts, other.counts), key=len)
        long[: len(short)] += short
        self.counts = long
        self.sums += other.sums
        self.classes |= other.classes
        both = sorted(self.extremes + other.extremes)
        self.extremes = both[:1] + both[-1:]

    def summary(self, name: str, rows: int, checked: int, stored: str | None, limit: int | None) -> SplitSummary:
        counted = len(self.counts) - 1
        longest = max([counted, *(length for length, *_ in self.extremes)])
        padded, masked, ignored, labelled = self.sums.tolist()
        span = max(longest, limit if limit and limit <= 4 * longest else 0, 1)
        width = -(-span // _BINS)
        if limit:  # No bin should straddle the limit.
            width = next((size for size in range(width, 2 * width + 1) if limit % size == 0), width)
        lengths = np.append(np.arange(counted), longest)  # The last count is of all rows from that length on.
        bins = np.bincount(np.maximum(lengths - 1, 0) // width, self.counts, -(-span // width))
        return SplitSummary(
            name=name, rows=rows, checked=checked, column=stored, longest=longest, limit=limit,
            bin_width=width, histogram=bins.astype(int).tolist() if stored else [],
            padding=padded / masked if masked else None, supervised=1 - ignored / labelled if labelled else None,
        )  # fmt: skip


class Totals:
    """Everything that a scan of one split found."""

    def __init__(self) -> None:
        self.tallies: dict[Key, Tally] = defaultdict(Tally)
        self.sizes: dict[int, int] = {}
        self.shape = Shape()
        self.hashes: dict[int, Hashes] = {}
        self.classes: Counter[float] = Counter()
        self.heavy_rows: dict[str, int] = {}
        """For heavy columns that time ran out on, how many rows were checked."""
        self.late_columns: dict[str, tuple[int, str]] = {}
        """Unchecked columns that the first rows lack, each with the first piece and the row in which it appears."""
        self.obstacle: str | None = None
        """Why the user's code could not be run to the end."""

    @property
    def rows(self) -> int:
        return sum(self.sizes.values())

    def add(
        self,
        index: int,
        numbers: np.ndarray | None,
        hits: list[Found],
        chunk: Chunk,
        contract: Contract,
        describe: Describe,
    ) -> None:
        for place, found in enumerate(hits):
            key = Key(found.rule.name, found.column, found.is_error, found.hit.variant)
            tally = self.tallies[key]
            tally.add(index, numbers, found, chunk, contract, describe)
            tally.first = min(tally.first, (index, place))

    @staticmethod
    def merged(shares: Sequence["Totals"]) -> "Totals":
        for other in shares[1:]:
            shares[0].merge(other)
        return shares[0]

    def merge(self, other: "Totals") -> None:
        for name in self.heavy_rows.keys() | other.heavy_rows.keys():
            self.heavy_rows[name] = self.heavy_rows.get(name, self.rows) + other.heavy_rows.get(name, other.rows)
        for key, tally in other.tallies.items():
            self.tallies[key].merge(tally)
        self.sizes |= other.sizes
        self.hashes |= other.hashes
        self.classes.update(other.classes)
        self.obstacle = self.obstacle or other.obstacle
        self.shape.merge(other.shape)
        for name, place in other.late_columns.items():
            self.late_columns[name] = min(place, self.late_columns.get(name, place))

    def without_hashes(self) -> "Totals":
        bare = copy(self)
        bare.hashes = {}
        return bare

    def describe(self, wanted: Collection[Key] | None = None) -> "Totals":
        """Read the examples' rows, before these totals go to a process that cannot. Those not `wanted` are dropped."""
        for key, tally in self.tallies.items():
            tally.examples = tally.examples if wanted is None or key in wanted else []
            tally.describe()
        return self

    def counts(self) -> Counter[Key]:
        return Counter({key: tally.count for key, tally in self.tallies.items()})

    def starts(self) -> dict[int, int]:
        order = sorted(self.sizes)
        return dict(zip(order, np.cumsum([0, *(self.sizes[index] for index in order)]).tolist()))

    def extreme_rows(self) -> list[int]:
        """Return a shortest and a longest row, if their lengths differ."""
        starts, extremes = self.starts(), self.shape.extremes
        differ = len({length for length, *_ in extremes}) > 1
        return [starts.get(piece, 0) + row for _, piece, row in extremes] if differ else []

    def worth_reporting(self) -> dict[Key, Tally]:
        kept = keys_worth_reporting(self.counts(), self.rows)
        return {
            key: tally for key, tally in sorted(self.tallies.items(), key=lambda item: item[1].first) if key in kept
        }


def keys_worth_reporting(counts: Counter[Key], rows: int) -> set[Key]:
    variants: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for key, count in counts.items():
        variants[key.rule, key.column][key.variant] += count
    kept = {
        group: set(row_rule_named(group[0]).worth_reporting(dict(found), rows)) for group, found in variants.items()
    }
    return {key for key in counts if key.variant in kept[key.rule, key.column]}
