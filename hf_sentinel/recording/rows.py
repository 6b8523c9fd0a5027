"""Encodes the rows of a batch on their way from the loader to the record."""

from collections import UserDict
from collections.abc import Set

from hf_sentinel.loading.loader import Row
from hf_sentinel.recording.codec import BatchEncoder, ColumnKey, Marked, least_bytes, lightened


class RowEncoder:
    """Encodes rows within a budget. Once a batch has exceeded it, large float arrays are stored as their shapes.

    Rows with a column that is not known to be `read` are marked, and the recorder leaves out what nothing reads.
    The sets may grow. Columns that are known to be `unread` are encoded apart, which spares the recorder a search.
    """

    def __init__(self, budget: int, read: Set[ColumnKey] = frozenset(), unread: Set[ColumnKey] = frozenset()) -> None:
        self._budget, self._read, self._unread, self._heavy, self._encoder = budget, read, unread, False, BatchEncoder()

    def __reduce__(self) -> tuple[type, tuple[int, Set[ColumnKey], Set[ColumnKey]]]:
        return RowEncoder, (self._budget, self._read, self._unread)

    def encode(self, rows: list[Row]) -> bytes | None:
        """Encode the rows, or return None if they do not fit. Without them a batch is still guarded and replayed."""
        self._encoder.exact = True
        try:
            content = b"" if self._heavy else self._encoded(rows)
            if self._heavy or len(content) > self._budget:
                self._heavy, light = True, [lightened(row) for row in rows]
                if least_bytes(light) > self._budget:
                    return None
                content = self._encoded(light)
        except Exception:
            return None
        return content if len(content) <= self._budget else None

    def _encoded(self, rows: list[Row]) -> bytes:
        encode, read = self._encoder.encode, self._read
        for row in rows:
            if type(row) is not dict or not row.keys() <= read:
                break
        else:
            return encode(rows)
        cells = [row.data if isinstance(row, UserDict) else row for row in rows]
        if all(type(row) is dict for row in cells):
            names = list({name: None for row in cells for name in row})
            unread = {name for name in names if name not in read and any(row.get(name) is not None for row in cells)}
            if not unread:
                return encode(rows)
            if unread <= self._unread:
                kept = [{name: value for name, value in row.items() if name not in unread} for row in cells]
                apart = [{name: row[name] for name in unread if name in row} for row in cells]
                return Marked(names, encode(kept), encode(apart)).packed()
        else:
            names = list(range(max(map(len, rows)))) if all(type(row) in (tuple, list) for row in rows) else []
        return Marked(names, encode(rows)).packed()

    @property
    def exact(self) -> bool:
        """Tell whether the collator would make the same batch of the rows that were last encoded."""
        return self._encoder.exact
