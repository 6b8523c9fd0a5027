"""The first batches of a split, drawn, read and collated just as the run is about to. This runs in a throwaway."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

from hf_sentinel.checking.roles import roles_of, rows_chunk
from hf_sentinel.data.base import RowFields
from hf_sentinel.data.numbering import renumbered, way_back
from hf_sentinel.data.objects import UnreadableRow, is_stream, plain_row, stored_split
from hf_sentinel.hosts.throwaway import Unchecked, pickled
from hf_sentinel.loading.loader import Loading, Row, copy_of
from hf_sentinel.loading.streams import StreamStart
from hf_sentinel.rules.chunk import Chunk

_ROWS, _FEWEST_BATCHES, _SECONDS = 64, 3, 0.25
_MOST_BYTES = 16 << 20
"""The most bytes of batches, and as many again of rows, that are sent to the training process."""


class Outline(NamedTuple):
    """What a loader shows without reading a row."""

    length: int | None = None
    batch_size: int | None = None
    stored: bool = False
    """The loader reads the rows that were given, as they are stored."""
    renumbers: bool = False
    """The user's numbers for the rows differ from the loader's."""
    numbers_lost: bool = False
    may_be_mended: bool = False
    own_code_runs: bool = False
    """The code that may mend a batch is the loader's own `__iter__`, which a throwaway can run."""
    stream: StreamStart | None = None
    """These rows of a stream were read ahead, and stand for it."""


class Sample(NamedTuple):
    rows: list[int]
    ids: list[int]
    """The user's numbers for them."""
    stored: Chunk
    """The ids and labels of the rows before collation."""
    batch: object
    encoded: bytes | None
    """The rows as the record stores them."""


@dataclass
class FirstBatches:
    samples: list[Sample] = field(default_factory=list)
    head: list[object] = field(default_factory=list)
    """Enough rows to show every column that the samples have."""
    trials: list[RowFields] = field(default_factory=list)
    """Small batches to measure the model with: single rows first, since rows may fail together."""
    seconds_per_row: float = 0
    bytes_per_row: float = 0
    unreadable: str | None = None
    """If none of the first rows could be read, this says why."""


def outline_of(loading: Loading, given: object) -> Outline:
    dataset = loading.dataset
    if is_stream(dataset):
        return Outline()
    outline = Outline(len(dataset), loading.batch_size, may_be_mended=loading.may_be_mended)
    outline = outline._replace(own_code_runs=loading.may_be_mended and loading.can_run_own_code)
    if isinstance(dataset, StreamStart):
        return outline._replace(numbers_lost=not dataset.in_place, stream=dataset)
    tables = way_back(dataset, given)
    stored = tables == [] and stored_split(dataset) is not None and stored_split(given) is not None
    return outline._replace(stored=stored, renumbers=bool(tables), numbers_lost=tables is None)


def first_batches(
    loading: Loading, given: object, encode: Callable[[list[Row]], bytes | None], seconds: float
) -> FirstBatches:
    found, drawn, started = FirstBatches(), list(islice(loading.draws(), _ROWS)), time.monotonic()
    copies, tables = list[Row](), way_back(loading.dataset, given) or []
    size, reading = 0, 0.0
    for indices in drawn:
        began = time.monotonic()
        rows = loading.rows(indices)
        reading += time.monotonic() - began
        # `__getitems__` may return a whole batch.
        readable = (
            rows
            if isinstance(rows, list)
            else []
            if isinstance(rows, UnreadableRow)
            else list(map(loading.row, indices))
        )
        copies += map(copy_of, readable)
        stored, encoded = _ids_and_labels(readable), encode(readable) if readable else None
        found.samples.append(Sample(indices, renumbered(indices, tables), stored, loading.collate(rows), encoded))
        size, taken = size + len(pickled(found.samples[-1])), time.monotonic() - started
        enough = len(found.samples) >= _FEWEST_BATCHES and (len(copies) >= _ROWS or taken > _SECONDS)
        if enough or size > _MOST_BYTES or taken > seconds / 4:
            break
    read = [index for sample in found.samples for index in sample.rows]
    if read and not copies:  # Each batch may hold a bad row.
        copies = [row for row in map(loading.row, read[:_ROWS]) if not isinstance(row, UnreadableRow)]
        if not copies:
            return FirstBatches(unreadable=_why_unreadable(given))
    found.trials = _trials(loading, copies, found.samples) if loading.collator and copies else []
    found.head = list(_head(copies))
    found.seconds_per_row = reading / max(len(read), 1)
    found.bytes_per_row = len(pickled(found.head)) / max(len(found.head), 1)
    return found


def _why_unreadable(given: object) -> str:
    if not hasattr(given, "keys"):  # A DatasetDict, a data frame and a slice of a Dataset have keys.
        return "none of its first rows could be read ahead"
    return f"the {type(given).__name__} is indexed by name and not by row; give the trainer one datasets.Dataset"


def _ids_and_labels(rows: Sequence[Row]) -> Chunk:
    roles = roles_of([name for row in rows if isinstance(row, Mapping) for name in row], chosen={})
    return rows_chunk(rows, {role: name for role, name in roles.items() if role in ("input_ids", "labels")})


def _trials(loading: Loading, rows: Sequence[Row], samples: Sequence[Sample]) -> list[RowFields]:
    batches = map(loading.collate_copies, [*([row] for row in rows[:3]), rows[:2], *([row] for row in rows[3:])])
    candidates = chain(batches, (sample.batch for sample in samples))
    passed = list(islice((batch for batch in candidates if not isinstance(batch, Exception)), 4))
    if not passed and loading.has_own_collator:
        raise Unchecked("its collator failed on each of the first rows when it ran ahead")
    # A null may have cost the first one a column.
    return sorted((batch for batch in passed if isinstance(batch, Mapping)), key=len, reverse=True)


def _head(rows: Sequence[Row]) -> Iterator[object]:
    size, columns = 0, set[object]()
    for row in map(plain_row, rows):
        names = set(row) if isinstance(row, Mapping) else set()
        if size < _MOST_BYTES // 16 or not names <= columns:
            size, columns = size + len(pickled(row)), columns | names
            yield row
