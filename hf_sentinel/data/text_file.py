"""Defines what the text formats share. Each row has its place in the file, so a copy is made by cutting rows out."""

import codecs
import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from hf_sentinel.data.base import RowFields, Split
from hf_sentinel.data.text import Decoder, blocks, lines_of_file

_AS_JSON_ESCAPES = "hf_sentinel.json_escapes"


class Span(NamedTuple):
    """Says where a row stands in the file's `content`, in bytes, with its line ending."""

    start: int
    end: int
    lines: int = 1


class ByteEdit(NamedTuple):
    """Replaces a range of the file's `content`."""

    start: int
    end: int
    replacement: bytes = b""


class TextFileSplit(Split):
    text_only = True

    def __init__(self, path: Path) -> None:
        self.files, self.decoded = [path], Decoder(path)

    def guesses(self) -> list[str]:
        page = self.decoded.code_page
        return [f"{self.files[0]} is not UTF-8, and was read as {page}"] if page else []

    def edits(self, dropped: Collection[int], repaired: Mapping[int, RowFields]) -> Iterator[ByteEdit]:
        """Yield, in order, the edits that drop and repair rows. Rows are counted from this file's first."""
        raise NotImplementedError


class LinesSplit(TextFileSplit):
    """Reads a file in which each row takes up whole lines."""

    def stored_rows(self) -> Iterator[tuple[Span, bytes]]:
        """Yield the place and the bytes of each row. Unless a format says otherwise, every line is a row."""
        start = 0
        for line in lines_of_file(self.files[0]):
            yield Span(start, start := start + len(line)), line

    def line_count(self) -> int:
        return sum(len(block.splitlines()) for block in blocks(self.files[0]))

    def rewritten(self, row: bytes, values: RowFields) -> bytes:
        """Return a stored row, without its line ending, with new values in some columns."""
        raise NotImplementedError

    def edits(self, dropped: Collection[int], repaired: Mapping[int, RowFields]) -> Iterator[ByteEdit]:
        for index, (span, stored) in enumerate(self.stored_rows()):
            if index in dropped:
                yield ByteEdit(span.start, span.end)
            elif index in repaired:
                row = stored.rstrip(b"\r\n")
                yield ByteEdit(span.start, span.start + len(row), self.rewritten(row, repaired[index]))


def json_bytes(value: object, codec: str, indent: str | None = None) -> bytes:
    return json.dumps(value, ensure_ascii=False, indent=indent).encode(codec, _AS_JSON_ESCAPES)


def _escaped(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end


codecs.register_error(_AS_JSON_ESCAPES, _escaped)
