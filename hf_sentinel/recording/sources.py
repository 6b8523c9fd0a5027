"""Stores the way back to the user's rows, for a diagnosis after the process has gone."""

import pickle
from collections.abc import Mapping
from contextlib import suppress

import msgspec
import numpy as np

from hf_sentinel.data.numbering import is_mapped
from hf_sentinel.recording import formats, trust
from hf_sentinel.recording.record import Record
from hf_sentinel.report.fixes import RESIZE, DatasetKind, Resize
from hf_sentinel.rows.files import DataFile
from hf_sentinel.rows.origin import Loan, Origin
from hf_sentinel.rows.row_map import RowMap

_NUMBER = np.dtype("<u4")


class _DatasetOrigin(msgspec.Struct):
    total: int
    sources: bytes
    offsets: bytes | None
    lengths: bytes | None
    loans: dict[str, tuple[str, bytes]]


class _DatasetSource(msgspec.Struct):
    origin: _DatasetOrigin | None
    lost: str | None
    columns: dict[str, str | None]
    fixes: dict[str, str]
    """This maps the usual line that resizes the embeddings to the trainer's own."""
    files: list[DataFile | str]
    """Older records have only the names."""
    given: bytes | None
    """This is a signed pickle of the dataset, which holds only the paths of its Arrow files."""
    own_loader: bool = False
    kind: DatasetKind = "editable"


def encoded(row_maps: Mapping[str, RowMap]) -> bytes:
    return msgspec.msgpack.encode({split: _stored(row_map) for split, row_map in row_maps.items()})


def without_datasets(stored: bytes) -> bytes:
    """Return the stored sources with only their row numbers and the names of their files."""
    sources = msgspec.msgpack.decode(stored, type=dict[str, _DatasetSource])
    return msgspec.msgpack.encode({split: msgspec.structs.replace(one, given=None) for split, one in sources.items()})


def _stored(row_map: RowMap) -> _DatasetSource:
    given = trust.signed(pickle.dumps(row_map.given)) if is_mapped(row_map.given) else None
    origin = None if row_map.origin is None else _stored_origin(row_map.origin)
    fixes, files = {str(RESIZE): str(row_map.resize)}, list[DataFile | str](row_map.files or ())
    columns = dict(row_map.columns)
    return _DatasetSource(origin, row_map.lost, columns, fixes, files, given, row_map.own_loader, row_map.kind)


def _stored_origin(origin: Origin) -> _DatasetOrigin:
    offsets, lengths = (None, None) if origin.lengths is None else (_bytes(origin.offsets), _bytes(origin.lengths))
    loans = {name: (loan.column, _bytes(loan.lenders)) for name, loan in origin.loans.items()}
    return _DatasetOrigin(origin.total, _bytes(origin.sources), offsets, lengths, loans)


def row_maps_of(record: Record) -> dict[str, RowMap]:
    """Return each split's map. A record that did not store them gives an empty dict."""
    with suppress(OSError, ValueError):
        stored = msgspec.msgpack.decode(record.shared(formats.SOURCES).read_bytes(), type=dict[str, _DatasetSource])
        return {
            split: RowMap(
                given=_given(one.given),
                origin=_origin(one.origin),
                lost=one.lost,
                columns=one.columns,
                own_loader=one.own_loader,
                kind=one.kind,
                resize=next(map(Resize, one.fixes.values()), RESIZE),
                files=[DataFile(file) if isinstance(file, str) else file for file in one.files],
            )
            for split, one in stored.items()
        }
    return {}


def _origin(stored: _DatasetOrigin | None) -> Origin | None:
    if stored is None:
        return None
    sources = _numbers(stored.sources)
    offsets = np.arange(len(sources) + 1) if stored.offsets is None else _numbers(stored.offsets)
    loans = {name: Loan(column, _numbers(lenders)) for name, (column, lenders) in stored.loans.items()}
    return Origin(stored.total, sources, offsets, None if stored.lengths is None else _numbers(stored.lengths), loans)


def _given(stored: bytes | None) -> object:
    with suppress(Exception):  # The files may be gone, or the library changed.
        content, own = trust.opened(stored or b"")
        return pickle.loads(content) if own else None
    return None


def _bytes(numbers: np.ndarray) -> bytes:
    return numbers.astype(_NUMBER).tobytes()


def _numbers(stored: bytes) -> np.ndarray:
    return np.frombuffer(stored, _NUMBER).astype(np.int64)
