"""Holds a column as flat values and row offsets, which is the one shape that every rule reads."""

import math
from collections import Counter, UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

T = TypeVar("T")
NO_ROWS = np.empty(0, np.int64)
_BLOCK = 1 << 16
"""This many 64-bit values stay in a core's own cache from one pass to the next."""


class lazy(Generic[T]):
    """Caches a property without the class-wide lock that, on Python 3.11, would serialise the scan's threads."""

    def __init__(self, compute: Callable[["Ragged"], T]) -> None:
        self._compute = compute

    def __get__(self, instance: "Ragged", owner: type | None = None) -> T:
        value = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return value


class Ragged:
    """Holds one column, and caches its reductions so that the rules share them and read a clean column about once."""

    def __init__(
        self,
        values: np.ndarray,
        offsets: np.ndarray,
        depth: int,
        *,
        shapes: np.ndarray | None = None,
        nulls: np.ndarray = NO_ROWS,
        texts: np.ndarray = NO_ROWS,
        misnested: np.ndarray = NO_ROWS,
        floats: np.ndarray | None = None,
    ) -> None:
        self.values, self.offsets = values, offsets
        self.depth = depth
        """The depth is 0 for a number per row, 1 for a list, and 2 for a list of lists."""
        self.shapes = shapes
        """Where the rows are nested, each has its shape here."""
        self.nulls = nulls
        """These rows are, or contain, a null."""
        self.texts = texts
        """These rows hold text or objects. Like nulls, they have no values."""
        self.misnested = misnested
        """These rows are nested more or less deeply than the rest. They have no values either."""
        if floats is None:
            floats = np.flatnonzero(self.sizes) if values.dtype.kind == "f" else NO_ROWS
        self.floats = floats
        """These rows were written as floats."""
        self._equal: dict[int, np.ndarray] = {}
        self._occurrences: dict[int, int] = {}
        self._taken: dict[int, np.ndarray] = {}

    @classmethod
    def from_array(cls, array: np.ndarray) -> "Ragged":
        """Wrap a padded batch without a copy."""
        offsets = np.arange(len(array) + 1) * (array.size // max(len(array), 1))
        shapes = np.broadcast_to(np.array(array.shape[1:]), (len(array), array.ndim - 1)) if array.ndim > 2 else None
        return cls(array.reshape(-1), offsets, array.ndim - 1, shapes=shapes)

    @classmethod
    def from_rows(cls, rows: Sequence[object], depth: int | None = None) -> "Ragged":
        """Make a column of any mix of Python values. `depth` defaults to that of most rows."""
        cells = [_cell(row) for row in rows]
        arrays = {i: cell for i, cell in enumerate(cells) if isinstance(cell, tuple)}
        if depth is None:
            depths = Counter(len(shape) for flat, shape in arrays.values() if flat.size)
            depth = depths.most_common(1)[0][0] if depths else int(bool(arrays))
        kept = {i: cell for i, cell in arrays.items() if len(cell[1]) == depth or (depth and not cell[0].size)}
        filled = {i: flat for i, (flat, _) in kept.items() if flat.size}
        sizes = np.zeros(len(rows) + 1, np.int64)
        sizes[[i + 1 for i in filled]] = [flat.size for flat in filled.values()]
        shapes = None
        if depth > 1:
            shapes = np.zeros((len(rows), depth), np.int64)
            for i in filled:
                shapes[i] = kept[i][1]
        return cls(
            np.concatenate(list(filled.values())) if filled else NO_ROWS,
            sizes.cumsum(),
            depth,
            shapes=shapes,
            nulls=np.flatnonzero([cell is None for cell in cells]),
            texts=np.flatnonzero([cell is str for cell in cells]),
            misnested=np.array(sorted(arrays.keys() - kept.keys()), np.int64),
            floats=np.array([i for i, flat in filled.items() if flat.dtype.kind == "f"], np.int64),
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @lazy
    def sizes(self) -> np.ndarray:
        """Return the number of values in each row."""
        return self.offsets[1:] - self.offsets[:-1]

    @lazy
    def smallest(self) -> int:
        """Return the fewest values in a row. Knowing that no row is short saves several passes over the rows."""
        return self.sizes.item(self.sizes.argmin()) if len(self) else 0

    @lazy
    def starts(self) -> np.ndarray:
        """Return where the first value of each non-empty row is."""
        return self.offsets[:-1] if self.smallest else self.offsets[:-1][self.sizes > 0]

    @lazy
    def lengths(self) -> np.ndarray:
        """Return the innermost dimension of each row, which counts its tokens."""
        return self.sizes if self.shapes is None else self.shapes[:, -1]

    @lazy
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    @lazy
    def max(self) -> float:
        return np.maximum.reduce(self.values).item() if self.values.size else 0

    @lazy
    def min(self) -> float:
        return np.minimum.reduce(self.values).item() if self.values.size else 0

    @lazy
    def compact(self) -> np.ndarray:
        """Return the same values, in 32 bits if they are many and all fit. Each later pass then reads half as much."""
        values = self.values
        if values.dtype != np.int64 or values.size < _BLOCK:
            return values
        compact = np.empty(values.size, np.int32)
        for start in range(0, values.size, _BLOCK):
            block = values[start : start + _BLOCK]
            if np.maximum.reduce(block) >= 1 << 31 or np.minimum.reduce(block) < -(1 << 31):
                return values
            compact[start : start + _BLOCK] = block
        return compact

    @lazy
    def narrow(self) -> np.ndarray:
        """Return the values in 32 bits, however they are stored."""
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(self.compact, np.float32 if self.values.dtype.kind == "f" else np.int32)

    def equals(self, value: int) -> np.ndarray:
        if value not in self._equal:
            self._equal[value] = self.compact == value
        return self._equal[value]

    def outside(self, low: int | None, high: int | None, allowed: Sequence[int] = ()) -> np.ndarray | None:
        """Flag the values that are neither in `low <= v < high` nor allowed. Return None when there are none."""
        values = self.values
        if not values.size or self._surely_within(low, high, allowed):
            return None
        flags = np.zeros(values.size, bool) if low is None else values < low
        if high is not None:
            flags |= values >= high
        for value in allowed:
            flags &= ~self.equals(value)
        return flags if flags.any() else None

    def _surely_within(self, low: int | None, high: int | None, allowed: Sequence[int]) -> bool:
        values = self.compact
        exempt = [value for value in allowed if low is not None and value < low]
        if low == 0 and high and values.dtype.kind == "i" and high < 1 << (8 * values.itemsize - 1):
            unsigned = values.view(_UNSIGNED[values.itemsize])  # A negative is now huge, so one pass checks both ends.
            if not exempt:
                return bool(np.maximum.reduce(unsigned) < high)
            beyond = np.count_nonzero(unsigned > high - 1)  # numpy's `>=` is half as slow again on these.
            return beyond == sum([self.occurrences(value) for value in exempt])
        return (high is None or self.max < high) and (low is None or self.min >= low)

    def occurrences(self, value: int) -> int:
        if value not in self._occurrences:
            self._occurrences[value] = int(np.count_nonzero(self.equals(value)))
        return self._occurrences[value]

    def locate(self, flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows with a flagged value, and the position of the first in each."""
        flagged = np.flatnonzero(flags)
        before = np.searchsorted(flagged, self.offsets)
        rows = np.flatnonzero(before[1:] > before[:-1])
        return rows, flagged[before[rows]] - self.offsets[rows]

    def count(self, flags: np.ndarray) -> np.ndarray:
        """Return the number of flagged values in each row."""
        return np.diff(np.searchsorted(np.flatnonzero(flags), self.offsets))

    def largest(self) -> np.ndarray:
        """Return the largest value of each row, or 0 for an empty one."""
        largest = np.zeros(len(self), np.int64)
        if (filled := self.sizes > 0).any():
            largest[filled] = np.maximum.reduceat(self.values, self.starts)
        return largest

    def rows_of_only(self, value: int, *, but_first: bool = False) -> np.ndarray:
        """Return the non-empty rows whose every value is `value`, or every value after the first."""
        if not self.values.size:
            return NO_ROWS
        # One sample from the middle clears nearly every row without a pass over the values.
        middles = self.values.take(self.offsets[:-1] + self.sizes // 2, mode="clip")
        if value not in middles and (self.smallest > 1 or 1 not in self.sizes):
            return NO_ROWS
        flags = self.equals(value).copy()
        flags[self.starts] |= but_first
        return np.flatnonzero(self.sizes)[np.logical_and.reduceat(flags, self.starts)]

    def holds(self, position: int, value: int) -> np.ndarray:
        """Tell for each row whether `row[position] == value`. A negative position counts from the end."""
        if not self.values.size:
            return np.zeros(len(self), bool)
        if position not in self._taken:
            index = (self.offsets[:-1] if position >= 0 else self.offsets[1:]) + position
            self._taken[position] = self.values.take(index, mode="clip")
        equal, passed = self._taken[position] == value, position if position >= 0 else -position - 1
        return equal if self.smallest > passed else equal & (self.sizes > passed)

    def row(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def where(self, keep: np.ndarray) -> "Ragged":
        """Return the same rows, with those not in `keep` emptied."""
        offsets = np.concatenate([[0], np.cumsum(self.sizes * keep)])
        return Ragged(self.values[np.repeat(keep, self.sizes)], offsets, self.depth)


_UNSIGNED = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}


def as_numpy(value: Any) -> np.ndarray:
    """Return a host tensor or nested list as an array, sharing memory where it can."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    try:
        return value.numpy()
    except (TypeError, RuntimeError):  # The tensor is bfloat16, or requires a gradient.
        return value.detach().cpu().float().numpy() if value.is_floating_point() else value.cpu().numpy()


def entries_of(batch: object) -> dict[str, Any] | None:
    """Return a batch as a plain dict, which is quicker than a BatchEncoding, or None if it is no mapping."""
    if type(batch) is dict:
        return batch
    if isinstance(batch, UserDict):
        return batch.data
    return dict(batch) if isinstance(batch, Mapping) else None


def all_within(array: np.ndarray, low: int | None, high: int | None, allowed: Sequence[int]) -> bool:
    """Return True only if each value is in `low <= v < high` or allowed. On one batch `argmax` outruns `max`."""
    if high is not None and not array.item(array.argmax()) < high:
        return False
    if low is None or (least := array.item(array.argmin())) >= low:
        return True
    if low == 0 and array.dtype == np.int64:  # Read as unsigned, the greatest is the negative value nearest to zero.
        return least in allowed and array.item(array.view(np.uint64).argmax()) == least
    return least in allowed and np.count_nonzero(array < low) == np.count_nonzero(array == least)


def surely_finite(values: Any) -> bool:
    """Return True only if a host tensor or an array has no NaN and no infinity. A tensor is read once, as it is."""
    if isinstance(values, np.ndarray):
        return bool(np.isfinite(values).all())
    if not values.is_cpu:
        return False
    values, overflows = values.detach(), str(values.dtype) == "torch.float16"
    return all(map(math.isfinite, values.aminmax() if overflows else [values.sum()]))


def _cell(row: Any, depth: int = 0) -> tuple[np.ndarray, tuple[int, ...]] | type[str] | None:
    """Return a row's flat values and shape, None for a null, or `str` for anything that is not numbers."""
    if isinstance(row, np.ndarray) and row.dtype == object:  # pandas holds a list of lists like this.
        row = row.tolist()
    try:
        array = as_numpy(row)
        shape = array.shape
    except ValueError:  # The inner lists differ in length, so the shape is that of the padded row.
        if depth > 32:  # No tensor is this deep, and a list may even hold itself.
            return str
        parts = [_cell(part, depth + 1) for part in row]
        if not all(isinstance(part, tuple) for part in parts):
            return None if None in parts else str
        flats, shapes = zip(*parts)
        array, shape = np.concatenate([flat for flat in flats if flat.size] or flats), (len(row), *max(shapes))
    if array.dtype.kind == "O":
        leaves = array.ravel().tolist()
        if any(leaf is None for leaf in leaves):
            return None
        if not all(isinstance(leaf, int) for leaf in leaves):
            return str
        array = np.array([max(min(leaf, 2**63 - 1), -(2**63)) for leaf in leaves])
    if array.dtype == np.uint64:  # Joined with signed rows it would turn into floats.
        array = np.minimum(array, 2**63 - 1).astype(np.int64)
    return (array.reshape(-1), shape) if array.dtype.kind in "biuf" else str
