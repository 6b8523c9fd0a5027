"""The content of the rows that a report blames, from the dataset where it can be reached and else from the record."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from hf_sentinel.data.base import RowFields as Content
from hf_sentinel.data.objects import is_stream, portable, stored_split, whole_row
from hf_sentinel.diagnosis.without_replay import recorded_rows
from hf_sentinel.hosts import throwaway
from hf_sentinel.loading.loader import fetch
from hf_sentinel.recording.record import Record

_SECONDS = 10


class BlamedRows:
    def __init__(self, datasets: Mapping[str, object], records: Sequence[Record] = ()) -> None:
        self._datasets, self._records = datasets, records

    def read(self, split: str, rows: Collection[int]) -> dict[int, Content]:
        """Return the rows as the trainer stores them. A row that cannot be reached is left out."""
        found = self._from_dataset(self._datasets.get(split), rows) if rows else {}
        for record in self._records:
            if not (missing := set(rows).difference(found)):
                break
            for batch in record.batches.values():
                if batch.split == split and missing.intersection(batch.ids or ()):
                    found |= {row: one for row, one in zip(batch.ids or (), recorded_rows(batch)) if row in missing}
        return {row: by_column(content) for row, content in found.items() if content is not None}

    def _from_dataset(self, dataset: object, rows: Collection[int]) -> dict[int, object]:
        if dataset is None or is_stream(dataset):
            return {}
        if stored_split(dataset) is not None:
            return {row: content for row in rows if (content := whole_row(dataset, row))}

        def one(row: int) -> object:
            with suppress(Exception):
                return portable(fetch(dataset, [row])[0])
            return None

        with suppress(throwaway.Unchecked):
            return throwaway.once(lambda: {row: one(row) for row in rows}, _SECONDS)
        return {}


def by_column(content: object) -> Content:
    if isinstance(content, Mapping):
        return content
    return {str(place): item for place, item in enumerate(content if isinstance(content, list | tuple) else [content])}
