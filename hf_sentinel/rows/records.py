"""Reads the rows of a data file with their places, in flat memory. Given needles, it parses as few rows as it can."""

import codecs
import json
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hf_sentinel.data.arrow import TableSplit, reading
from hf_sentinel.data.base import RowFields, rows_of
from hf_sentinel.data.json_document import JsonDocumentSplit, open_json
from hf_sentinel.data.json_lines import numbered_lines
from hf_sentinel.data.paths import format_of
from hf_sentinel.data.text import MAX_LINE_BYTES, Decoder, blocks, content
from hf_sentinel.messages import InputError
from hf_sentinel.rows.files import DataFile

_BLOCK_BYTES = 1 << 18
"""A block of this size stays in the processor's cache between the passes over it."""
_BATCH_ROWS = 1024
_OPENS_AN_ARRAY = re.compile(rb"\s*\[\s*\{")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


class FilePlace(NamedTuple):
    """Says where a row stands. It prints as `file:line`, or as `file row 41` where the row has no line to itself."""

    file: str
    row: int
    """Rows are counted from 0, as `load_dataset` numbers those of this file."""
    line: int | None = None
    """This is the line on which the row begins, counted from 1."""

    def __str__(self) -> str:
        return f"{self.file} row {self.row}" if self.line is None else f"{self.file}:{self.line}"


class PastDeadline(Exception):
    """The deadline has passed before the end of the file."""


def rows_in(
    file: DataFile, needles: Sequence[bytes] | None = None, deadline: float = float("inf")
) -> Iterator[tuple[FilePlace, RowFields]]:
    """Yield the file's rows in order. With `needles`, rows whose stored bytes hold none of them may be left out.

    A row that cannot be parsed is empty. `InputError` is raised for a file that cannot be read, and `PastDeadline` once
    `time.monotonic()` is past the deadline.
    """
    for row, line, record in _Reader(needles, deadline).rows(file):
        yield FilePlace(file.name, row, line), record if isinstance(record, dict) else {}


_Numbered = tuple[int, int | None, object]


class _Reader:
    def __init__(self, needles: Sequence[bytes] | None, deadline: float) -> None:
        self._needles, self._deadline = needles, deadline

    def rows(self, file: DataFile) -> Iterator[_Numbered]:
        path = Path(file.name)
        kind = format_of(path)
        if file.shards or kind in (".arrow", ".feather"):
            tables = (TableSplit.of_file(Path(shard)).table for shard in file.shards or [file.name])
            return self._of_batches(batch for table in tables for batch in table.to_batches(_BATCH_ROWS))
        if kind == ".parquet":
            return self._of_parquet(path)
        if kind in (".csv", ".tsv"):
            return self._of_csv(path)
        if kind != ".txt" and _OPENS_AN_ARRAY.match(next(content(path, 1 << 12), b"")):
            return self._of_array(path)
        if kind != ".txt" and isinstance(split := open_json(path), JsonDocumentSplit):
            lines = [place.line for place in split.places]
            own = len(set(lines)) == len(split.rows)
            return ((row, lines[row] if own else None, record) for row, record in enumerate(split.rows))
        return self._of_lines(path, is_json=kind != ".txt")

    def _wants(self, stored: bytes) -> bool:
        if time.monotonic() > self._deadline:
            raise PastDeadline
        return self._needles is None or any(needle in stored for needle in self._needles)

    def _of_lines(self, path: Path, *, is_json: bool) -> Iterator[_Numbered]:
        decoded, first_line, first_row = Decoder(path), 1, 0
        for block in blocks(path, size=_BLOCK_BYTES):
            if not is_json and b"\r" in block:  # In plain text a carriage return ends a line wherever it stands.
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
            count = len(ends)
            if self._wants(block):
                lines = numbered_lines(block, first_line) if is_json else enumerate(block.splitlines(), first_line)
                for count, (number, line) in enumerate(lines, 1):
                    if self._wants(line):
                        yield first_row + count - 1, number, _parsed(decoded(line)) if is_json else _text(decoded(line))
            elif is_json and count:  # A line that is too short for an object is blank.
                count -= np.count_nonzero(ends[1:] - ends[:-1] < 3) + (ends[0] < 2)
            first_line, first_row = first_line + len(ends), first_row + int(count)

    def _of_array(self, path: Path) -> Iterator[_Numbered]:
        """A row is held back until the next has begun, since only then is it known to have its line to itself."""
        held: _Numbered | None = None
        before = 0
        for row, (line, record) in enumerate(self._items(path)):
            if held:
                yield held if line != before else (held[0], None, held[2])
            held, before = None if record is None else (row, line if line != before else None, record), line
        if held:
            yield held

    def _items(self, path: Path) -> Iterator[tuple[int, object]]:
        """Yield the line of each item of an array, and the item unless it is left out."""
        decode, utf8 = json.JSONDecoder().raw_decode, codecs.getincrementaldecoder("utf-8")("replace")
        text, line, opened = "", 1, False
        for block in chain(content(path, _BLOCK_BYTES), [b""]):
            text += utf8.decode(block)
            wanted, done = self._wants(text.encode()), 0
            at = 0 if opened else text.index("[") + 1
            with suppress(json.JSONDecodeError):  # The item goes on in the next block.
                while not text.startswith("]", at := _BETWEEN_ITEMS.match(text, at).end()):  # type: ignore[union-attr]
                    item, end = decode(text, at)
                    line += text.count("\n", done, at)
                    yield line, (item or {}) if wanted and self._wants(text[at:end].encode()) else None
                    line, done, at, opened = line + text.count("\n", at, end), end, end, True
                return
            if len(text := text[done:]) > MAX_LINE_BYTES:
                break
        raise InputError(f"{path} is truncated or not valid JSON after line {line}. Mend or save it again.")

    def _of_csv(self, path: Path) -> Iterator[_Numbered]:
        from hf_sentinel.data.delimited import DelimitedSplit

        if not any(map(self._wants, blocks(path, size=_BLOCK_BYTES))):
            return
        split = DelimitedSplit(path)
        for row, line in enumerate(split.rows()):
            if self._wants(line.stored):
                record: RowFields = {}
                with suppress(ValueError):
                    record = split.record(line)
                yield row, line.number, record

    def _of_parquet(self, path: Path) -> Iterator[_Numbered]:
        import pyarrow.parquet as pq

        with reading(path):
            file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
            groups = range(file.num_row_groups)
            yield from self._of_batches(batch for group in groups for batch in file.iter_batches(_BATCH_ROWS, [group]))

    def _of_batches(self, batches: Iterable[pa.RecordBatch]) -> Iterator[_Numbered]:
        first = 0
        for batch in batches:
            if self._wants(b"".join(chain.from_iterable(map(_stored_texts, batch.columns)))):
                yield from ((first + index, None, record) for index, record in enumerate(rows_of(batch)))
            first += len(batch)


def _stored_texts(array: pa.Array) -> Iterator[pa.Buffer]:
    """Yield the bytes of the strings in a column, at any depth."""
    if isinstance(array, pa.ExtensionArray | pa.DictionaryArray):
        yield from _stored_texts(array.storage if isinstance(array, pa.ExtensionArray) else array.dictionary)
    elif isinstance(array, pa.StructArray):
        yield from chain.from_iterable(map(_stored_texts, array.flatten()))
    elif hasattr(array, "flatten"):
        yield from _stored_texts(array.flatten())
    elif isinstance(array, pa.StringArray | pa.LargeStringArray) and len(array):
        _, offsets, values = array.buffers()
        bounds = np.frombuffer(offsets, np.int32 if isinstance(array, pa.StringArray) else np.int64)
        yield values[int(bounds[array.offset]) : int(bounds[array.offset + len(array)])] if values else b""


def _parsed(line: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(line.removeprefix("\ufeff"))
    return None


def _text(line: str) -> RowFields:
    return {"text": line}
