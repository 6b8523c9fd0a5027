"""The rows of a batch, as they go into the record."""

from hf_sentinel.recording.codec import Encoder, lightened
from hf_sentinel.scan.loading import Row


class RowEncoder:
    """Once a batch's rows have gone over the budget, heavy floats are left to the collated batch."""

    def __init__(self, budget: int) -> None:
        self._budget, self._heavy, self._encoder = budget, False, Encoder()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return RowEncoder, (self._budget,)

    def encode(self, rows: list[Row]) -> bytes | None:
        """None where they do not fit. Without its rows a batch is still guarded and replayed."""
        encoder = self._encoder
        encoder.exact = True
        try:
            content = b"" if self._heavy else encoder.encode(rows)
            if self._heavy or len(content) > self._budget:
                self._heavy, content = True, encoder.encode([lightened(row) for row in rows])
        except Exception:
            return None
        return content if len(content) <= self._budget else None

    @property
    def exact(self) -> bool:
        """Whether the collator would make the same batch of the rows that were last encoded."""
        return self._encoder.exact
