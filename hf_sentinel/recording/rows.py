"""The rows of a batch, on their way from the loader to the record."""

from collections import UserDict

from hf_sentinel.recording.codec import Column, Encoder, lightened, with_columns
from hf_sentinel.scan.loading import Row


class RowEncoder:
    """Once a batch's rows have gone over the budget, heavy floats are left to the collated batch.

    Rows with any column but the `usual` ones are marked, and the recorder then leaves out what nothing reads.
    """

    def __init__(self, budget: int, usual: frozenset[Column] = frozenset()) -> None:
        self._budget, self._usual, self._heavy, self._encoder = budget, usual, False, Encoder()

    def __reduce__(self) -> tuple[type, tuple[int, frozenset[Column]]]:
        return RowEncoder, (self._budget, self._usual)

    def encode(self, rows: list[Row]) -> bytes | None:
        """None where they do not fit. Without its rows a batch is still guarded and replayed."""
        encoder = self._encoder
        encoder.exact = True
        try:
            content = b"" if self._heavy else encoder.encode(rows)
            if self._heavy or len(content) > self._budget:
                self._heavy, content = True, encoder.encode([lightened(row) for row in rows])
            return self._marked(rows, content) if len(content) <= self._budget else None
        except Exception:
            return None

    def _marked(self, rows: list[Row], content: bytes) -> bytes:
        usual = self._usual
        for row in rows:
            if type(row) is not dict or not usual.issuperset(row):
                break
        else:
            return content
        if all(isinstance(row, dict | UserDict) for row in rows):  # A subclass's own `__iter__` is not to be called.
            names = (dict.keys(row if isinstance(row, dict) else row.data) for row in rows)
            return with_columns(set().union(*names), content)
        if all(type(row) in (tuple, list) for row in rows):
            return with_columns(range(max(map(len, rows))), content)
        return with_columns((), content)

    @property
    def exact(self) -> bool:
        """Whether the collator would make the same batch of the rows that were last encoded."""
        return self._encoder.exact
