"""Reads the datasets that the user holds in Python."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from hf_sentinel.data.arrow import TableSplit
from hf_sentinel.data.base import Split, SplitPiece, Wanted, rows_of
from hf_sentinel.data.numbering import is_hf_dataset, view_indices
from hf_sentinel.data.ragged import as_numpy
from hf_sentinel.messages import InputError

_ROWS_PER_PIECE = 1024


class UnreadableRow(InputError):
    """Stands in for a row that the dataset raised on."""

    is_certain = True
    """False if the run's own process may be able to read the row."""


class StreamSplit(Split):
    streamed = True


def named_datasets(dataset: object) -> dict[str, object]:
    """Return by name the splits of whatever was given to `preflight`."""
    if not isinstance(dataset, Mapping):
        return {"train": _with_rows(dataset)}
    if not any(map(_is_column, dataset.values())):
        return {str(key): _with_rows(value) for key, value in dataset.items()}
    sizes = {key: len(value) if isinstance(value, Sized) else None for key, value in dataset.items()}
    if len(set(sizes.values())) > 1:
        raise InputError(f"the dataset's columns have different lengths: {sizes}")
    return {"train": [dict(zip(dataset, row)) for row in zip(*dataset.values())]}


def _is_column(value: object) -> bool:
    """Tell a column from a split. A tokenizer returns its columns as lists, arrays or tensors."""
    if isinstance(value, list | tuple):
        return bool(value) and not isinstance(value[0], Mapping)
    return hasattr(value, "dtype") and getattr(value, "ndim", 0) > 0


def _with_rows(dataset: Any) -> object:
    if (pandas := sys.modules.get("pandas")) and isinstance(dataset, pandas.DataFrame):
        return dataset.to_dict("records")
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not isinstance(dataset, str | bytes)
    if not (indexed or is_stream(dataset)):
        raise InputError(
            f"{type(dataset).__name__!r} is no type of dataset. Give one path, a Dataset or a list of dicts."
        )
    return dataset


def is_stream(dataset: object) -> bool:
    if isinstance(dataset, getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ())):
        return True
    return hasattr(dataset, "__iter__") and not hasattr(dataset, "__len__")


def stored_split(dataset: Any) -> Split | None:
    """Return a dataset as a split, or None if reading a row would run code of the user's."""
    if is_stream(dataset):
        return StreamSplit()
    if is_hf_dataset(dataset) and _is_stock(type(dataset)) and dataset.format["type"] != "custom":
        split = TableSplit(dataset.data.table, view_indices(dataset))
        if not dataset.format["output_all_columns"]:
            split.columns = [name for name in split.columns if name in dataset.format["columns"]]
        return split
    if isinstance(dataset, pa.Table | pa.RecordBatch):
        return TableSplit(pa.table(dataset))
    if type(dataset) in (list, tuple) and all(map(_is_stock, set(map(type, dataset)))):
        return RowsSplit(dataset.__getitem__, len(dataset), dataset[:1000], _ROWS_PER_PIECE)
    return None


def _is_stock(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("builtins", "collections", "datasets", "transformers")


class RowsSplit(Split):
    """Reads rows one at a time. `head` is a sample of the rows, which shows the columns."""

    def __init__(
        self,
        read: Callable[[int], object],
        length: int,
        head: Sequence[object],
        step: int,
        runs_user_code: bool = False,
    ) -> None:
        self._read, self._head, self._step, self._rows = read, head, step, range(length)
        self.length, self.runs_user_code = length, runs_user_code
        self.columns = list({name: None for row in head if isinstance(row, Mapping) for name in row})
        if head and not self.columns:
            self.notes = [f"its rows cannot be scanned: {_why_malformed(head[0])}"]

    def survey(self) -> None:
        if not self.runs_user_code:
            self._head = [*self._head, *self._add_columns(map(self._read, self._rows))]

    def peek(self, columns: Sequence[str]) -> SplitPiece | None:
        return self._piece(self._head, columns) if self._head else None

    def pieces(self, wanted: Wanted) -> Iterator[Callable[[], SplitPiece]]:
        for start in self._rows[:: self._step]:
            yield partial(self._load, self._rows[start : start + self._step], wanted())

    def find(self, row: int, columns: Sequence[str]) -> tuple[SplitPiece, int]:
        return (self._load(range(row, row + 1), columns), 0) if row in self._rows else super().find(row, columns)

    def _load(self, numbers: range, columns: Sequence[str]) -> SplitPiece:
        return self._piece(map(self._read, numbers), columns, np.array(numbers))

    def _piece(self, rows: Iterable[object], columns: Sequence[str], numbers: np.ndarray | None = None) -> SplitPiece:
        records = [row if isinstance(row, Mapping) else _why_malformed(row) for row in rows]
        return SplitPiece.of_records(records, dict.fromkeys(columns), known=self.columns, numbers=numbers)


def _why_malformed(row: object) -> str:
    return row.args[0] if isinstance(row, UnreadableRow) else f"a {type(row).__name__}, not a dict"


def whole_row(dataset: Any, row: int) -> dict[str, Any] | None:
    """Return a row as stored, with the columns that Trainer removes. No transform, decoder or device is involved."""
    if isinstance(dataset, list):
        return dataset[row] if row < len(dataset) and isinstance(dataset[row], dict) else None
    if hasattr(dataset, "_indices") and hasattr(dataset, "data") and row < len(dataset):
        stored = row if dataset._indices is None else dataset._indices.column(0)[row].as_py()
        return dict(rows_of(dataset.data.slice(stored, 1))[0])
    return None


def portable(value: Any) -> Any:
    """Convert a row or batch for another process: tensors become numpy arrays, and containers become plain ones."""
    if isinstance(value, Mapping):
        return {key: portable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(value) if value and type(value[0]) in (int, float, str) else [portable(item) for item in value]
    return as_numpy(value) if hasattr(value, "detach") else value


def plain_row(value: Any) -> Any:
    """Convert a row as `portable` does, and replace other objects, which may not pickle, by their types' names."""
    if isinstance(value, Mapping):
        return {key: plain_row(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not (value and type(value[0]) in (int, float, str)):
        return [plain_row(item) for item in value]
    known = int | float | str | bytes | list | tuple | np.ndarray | np.generic | UnreadableRow | None
    return portable(value) if isinstance(value, known) or hasattr(value, "detach") else f"<{type(value).__name__}>"
