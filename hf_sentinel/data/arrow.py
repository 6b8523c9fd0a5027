"""Reads Arrow tables, in memory or mapped from a file, without a copy."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from hf_sentinel.data.base import RowFields, Split, SplitPiece, Wanted, rows_of
from hf_sentinel.data.ragged import NO_ROWS, Ragged
from hf_sentinel.messages import InputError, first_line

PIECE_BYTES = 8 << 20
_END_OF_STREAM = b"\0\0\0\0"
_FLOATS = {"halffloat": "float16", "float": "float32", "double": "float64"}
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


@contextmanager
def reading(path: object) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"cannot read {path}: {'it is missing' if not Path(str(path)).exists() else error}") from None
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(
            f"{path} is truncated or damaged ({first_line(str(error), 120)}). Save or copy it again."
        ) from None


def ragged_from_arrow(array: pa.Array) -> Ragged:
    """Convert a column by reading its buffers. `to_numpy` would import pandas, which takes longer than most scans."""
    level = _plain(array)
    bounds: np.ndarray | None = None  # These are the rows' offsets among the elements of this level.
    dims = []
    while isinstance(level.type, _LISTS) and not level.null_count:
        offsets = _offsets(level)
        lengths = offsets[1:] - offsets[:-1]
        if lengths.min(initial=0) < 0 or offsets[0] < 0 or offsets[-1] > len(level.values):
            raise pa.ArrowInvalid("a list column has impossible offsets")
        dims.append(lengths if bounds is None else Ragged(lengths, bounds, 1).largest())
        level = _plain(level.values.slice(offsets[0], offsets[-1] - offsets[0]))
        bounds = offsets if bounds is None else offsets[bounds]
        bounds = bounds - offsets[0] if offsets[0] else bounds
    kind = level.type
    if level.null_count or pa.types.is_null(kind):
        return Ragged.from_rows(array.to_pylist(), _depth(array.type))
    if pa.types.is_boolean(kind):
        bits = np.unpackbits(np.frombuffer(level.buffers()[1] or b"", np.uint8), bitorder="little")
        values = bits[level.offset : level.offset + len(level)].view(bool)
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
        values = _view(level, 1, _FLOATS.get(str(kind), str(kind)), len(level)) if len(level) else NO_ROWS
    else:
        return Ragged(NO_ROWS, np.zeros(len(array) + 1, np.int64), min(len(dims), 1), texts=np.arange(len(array)))
    shapes = np.stack(dims, axis=1) if len(dims) > 1 else None
    return Ragged(values, np.arange(len(array) + 1) if bounds is None else bounds, len(dims), shapes=shapes)


def _plain(array: pa.Array) -> pa.Array:
    if isinstance(array.type, pa.BaseExtensionType):
        return array.storage
    if "list_view" in str(array.type)[:15]:
        return pa.array(array.to_pylist(), pa.large_list(array.type.value_type))
    return array.dictionary_decode() if isinstance(array.type, pa.DictionaryType) else array


def _view(array: pa.Array, buffer: int, dtype: str, count: int) -> np.ndarray:
    return np.frombuffer(array.buffers()[buffer], dtype, count, array.offset * np.dtype(dtype).itemsize)


def _offsets(lists: pa.Array) -> np.ndarray:
    if not len(lists):
        return np.zeros(1, np.int64)
    if isinstance(lists.type, pa.FixedSizeListType):
        return np.arange(lists.offset, lists.offset + len(lists) + 1) * lists.type.list_size
    return _view(lists, 1, "int32" if isinstance(lists.type, pa.ListType) else "int64", len(lists) + 1).astype(np.int64)


def _depth(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return 1 + _depth(kind.value_type) if isinstance(kind, _LISTS) else 0


def media_kinds(schema: pa.Schema) -> dict[str, str]:
    """Return "Image" or "Audio" for each column that has such a feature."""
    kinds = {name: feature.get("_type") for name, feature in _features(schema).items()}
    return {name: kind for name, kind in kinds.items() if kind in ("Image", "Audio")}


def class_names(schema: pa.Schema) -> dict[str, list[str]]:
    features = _features(schema).items()
    return {name: list(one["names"]) for name, one in features if one.get("_type") == "ClassLabel" and one.get("names")}


def _features(schema: pa.Schema) -> dict[str, RowFields]:
    """Return the `datasets` feature of each column from the schema. A list has the feature of its items."""
    features: dict[str, RowFields] = {}
    with suppress(TypeError, LookupError, ValueError, AttributeError):
        for name, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            features[name] = dict(feature[0] if isinstance(feature, list) else feature.get("feature", feature))
    return features


def piece_of(
    batches: Sequence[pa.RecordBatch], columns: Sequence[str], record: Callable[[int], RowFields]
) -> SplitPiece:
    parts = {name: [batch.column(name) for batch in batches] for name in columns}
    arrays = {name: found[0] if len(found) == 1 else pa.concat_arrays(found) for name, found in parts.items()}
    loaded = {name: ragged_from_arrow(array) for name, array in arrays.items()}
    return SplitPiece(sum(map(len, batches)), loaded, record, batches=batches)


class TableSplit(Split):
    def __init__(self, table: pa.Table, indices: np.ndarray | None = None, *, file: Path | None = None) -> None:
        """With `indices` the split is a view of the table, as after `filter`, `select` or `shuffle`."""
        self.table, self._indices = table, indices
        self.columns, self.classes = table.column_names, class_names(table.schema)
        self.media = media_kinds(table.schema)
        self.length = len(table if indices is None else indices)
        self.files, self.mapped = [file] if file else [], file is not None

    @classmethod
    def of_file(cls, path: Path) -> "TableSplit":
        with reading(path):
            content = pa.memory_map(str(path)).read_buffer()
            if content[:6].to_pybytes() == b"ARROW1":
                table = pa.ipc.open_file(content).read_all()
            elif content[-4:].to_pybytes() == _END_OF_STREAM:
                table = pa.ipc.open_stream(content).read_all()
            else:
                raise pa.ArrowInvalid("it does not end as an Arrow stream does")
            table.validate()
            return cls(table, file=path)

    def number_rows(self) -> None:
        """Make each piece tell the numbers of its rows, for a scan that may leave out some of the pieces."""
        self._indices = np.arange(len(self.table)) if self._indices is None else self._indices

    def pieces(self, wanted: Wanted) -> Iterator[Callable[[], SplitPiece]]:
        table = self.table.select(wanted())
        step = max(1, min(PIECE_BYTES * len(table) // max(table.get_total_buffer_size(), 1), 1 << 16))
        # A view is read in storage order, which is far faster than gathering it row by row.
        order = NO_ROWS if self._indices is None else np.argsort(self._indices, kind="stable")
        stored = NO_ROWS if self._indices is None else self._indices[order]
        for start, batches in _groups(table.to_batches(step), step):
            if self._indices is None:
                yield partial(self._load, batches, wanted(), start)
                continue
            low, high = np.searchsorted(stored, [start, start + sum(map(len, batches))])
            for first in range(low, high, step):
                yield partial(self._load_view, batches, wanted(), start, order[first : min(first + step, high)])

    def _load(self, batches: Sequence[pa.RecordBatch], columns: Sequence[str], start: int) -> SplitPiece:
        with reading(self.files[0] if self.files else "the dataset"):
            return piece_of(batches, columns, lambda index: self._record(start + index))

    def _load_view(
        self, batches: Sequence[pa.RecordBatch], columns: Sequence[str], start: int, numbers: np.ndarray
    ) -> SplitPiece:
        assert self._indices is not None
        stored = self._indices[numbers]
        chosen = pa.Table.from_batches(batches).select(columns).take(stored - start).combine_chunks().to_batches()
        return replace(piece_of(chosen, columns, lambda index: self._record(stored[index])), numbers=numbers)

    def _record(self, row: int) -> RowFields:
        with reading(self.files[0] if self.files else "the dataset"):
            one = self.table.slice(row, 1)
            one.validate(full=True)
            return rows_of(one)[0]


def _groups(batches: Sequence[pa.RecordBatch], rows: int) -> Iterator[tuple[int, list[pa.RecordBatch]]]:
    """Yield groups of batches, each with its first row. Small batches are joined, since a piece has a fixed cost."""
    start, size, group = 0, 0, []
    for index, batch in enumerate(batches):
        group.append(batch)
        size += len(batch)
        if size and (4 * size >= rows or index == len(batches) - 1):
            yield start, group
            start, size, group = start + size, 0, []
