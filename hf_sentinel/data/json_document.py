"""Reads one JSON document: an array of rows, objects one after another, or a table as pandas writes it."""

import json
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from hf_sentinel.data.base import RowFields, Split, SplitPiece, Wanted, is_usual_column, normalised
from hf_sentinel.data.chat.formats import shape_of
from hf_sentinel.data.columns import holds_tokens
from hf_sentinel.data.json_lines import JsonLinesSplit, not_an_object, numbered_lines, parse_row
from hf_sentinel.data.text import MAX_LINE_BYTES, MAX_NESTING, blocks, check_nesting, lines_of_file, too_long
from hf_sentinel.data.text_file import ByteEdit, TextFileSplit, json_bytes
from hf_sentinel.messages import InputError, listed

MAX_DOCUMENT_BYTES = 1 << 30
_ROWS_PER_PIECE = 512
_BETWEEN_VALUES = re.compile(r"[\s,\x1a\ufeff]*")
NumberedRows = Mapping[int, Any]
"""Each row's number maps to the row."""


def open_json(path: Path) -> Split:
    """Open a file as JSON Lines or as one document, by its content. `Dataset.to_json` writes lines into .json files."""
    is_lines_file = any(suffix.lower() in (".jsonl", ".ndjson") for suffix in path.suffixes)
    lines: list[bytes] = []
    for block in blocks(path, size=1 << 16, longest_line=MAX_LINE_BYTES if is_lines_file else MAX_DOCUMENT_BYTES):
        lines += [line for _, line in numbered_lines(block, 1)[:8]]
        if len(lines) > 3:
            break
    if not lines:
        raise InputError(f"{path} is empty")
    opens_document = re.match(rb"\s*(\[\s*(\{|\]|$)|\{\s*$)", lines[0])
    if is_lines_file and not opens_document:
        return JsonLinesSplit(path)
    # In one document, a line that is a whole object is neither the first of several, the last, nor beside another.
    whole = list(map(_is_row, lines)) if len(lines) > 1 else [False]
    if whole[0] or (len(whole) == 2 and whole[1]) or any(map(all, pairwise(whole))):
        return JsonLinesSplit(path)
    return JsonDocumentSplit(path)


def _is_row(line: bytes) -> bool:
    with suppress(InputError):  # If the line is nested too deeply, the reader reports it with its number.
        return isinstance(parse_row(line.decode(errors="replace"), ""), dict)
    return False


class TextPlace(NamedTuple):
    """Says where a row stands in the document's text."""

    line: int
    start: int
    end: int


class JsonDocumentSplit(TextFileSplit):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        text = self.text()
        self.rows, self.places = self._values(text)
        self._laid_out: Callable[[NumberedRows], object] = lambda rows: list(rows.values())
        """Makes the document again from some of its rows, where those have no places."""
        if len(self.rows) == 1 and isinstance(self.rows[0], dict) and not text.lstrip().startswith("["):
            self._unwrap(self.rows[0], text)
        if large := next((place for place in self.places if place.end - place.start > MAX_LINE_BYTES), None):
            raise too_long(f"{path}:{large.line}")
        self.length = len(self.rows)
        self._firsts = self._add_columns(self.rows)
        if self.rows and not self.columns:
            raise InputError(f"{path} holds no rows: its first item is {not_an_object(self.rows[0])}")

    def text(self) -> str:
        from hf_sentinel.process import available_memory  # A scan of other formats starts sooner without psutil.

        path, parts, size, room = self.files[0], [], 0, available_memory()
        for block in blocks(path, longest_line=MAX_DOCUMENT_BYTES):
            parts.append(self.decoded(block))
            if (size := size + len(block)) > MAX_DOCUMENT_BYTES:
                raise InputError(
                    f"{path} is over {MAX_DOCUMENT_BYTES >> 30} GB, the limit for JSON. Save it as JSON Lines."
                )
            if (room := room - _memory_for(parts[-1])) < 0:
                raise InputError(
                    f"{path} is one JSON document, and too large for the free memory. Save it as JSON Lines."
                )
        return "".join(parts)

    def _values(self, text: str, start: int = 0) -> tuple[list[Any], list[TextPlace]]:
        """Return each item of the array at `start`, or each top-level value, with its place.

        An inner array has been parsed already, so only the first of its items is kept again.
        """
        decoder = json.JSONDecoder()
        at = _skip(text, start)
        in_array = text[at : at + 1] == "["
        at = _skip(text, at + in_array)
        values: list[Any] = []
        places, line, counted = [], 1, 0
        try:
            while text[at : at + 1] != "]" if in_array else at < len(text):
                line, counted = line + text.count("\n", counted, at), at
                value, end = decoder.raw_decode(text, at)
                if text.count("[", at, end) + text.count("{", at, end) > MAX_NESTING:
                    check_nesting(text[at:end], f"{self.files[0]}:{line}")
                values.append(None if start and values else value)
                places.append(TextPlace(line, at, end))
                at = _skip(text, end)
            if in_array and not start and _skip(text, at + 1) < len(text):
                raise json.JSONDecodeError("More follows the array", text, _skip(text, at + 1))
        except json.JSONDecodeError as error:
            cut = error.pos >= len(text.rstrip()) - 8 or error.msg.startswith("Unterminated")
            what = "truncated" if cut else "not valid JSON"
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}"
            raise InputError(f"{self.files[0]} is {what}: {cause}. Mend or save it again.") from None
        except InputError:
            raise
        except (RecursionError, ValueError):
            check_nesting(text[at : at + (1 << 20)], f"{self.files[0]}:{line}")
            raise InputError(f"{self.files[0]}:{line} is nested too deeply, or holds too long a number") from None
        return values, places

    def _unwrap(self, document: dict[str, Any], text: str) -> None:
        if any(holds_tokens(normalised(key)) and _are_ids(value) for key, value in document.items()):
            return  # It is one row, whatever its other columns hold.
        if any(shape_of(value) in ("turns", "sharegpt") for value in document.values()):
            return  # The document is one conversation.
        tables = [
            key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        values = list(document.values())
        if len(tables) > 1:
            raise InputError(
                f"{self.files[0]} holds several lists of rows ({listed(tables)}). Save each in its own file."
            )
        if tables:
            self.rows, self.places = document[tables[0]], []
            self._laid_out = lambda rows: document | {tables[0]: list(rows.values())}
            keys = "|".join(re.escape(json.dumps(tables[0], ensure_ascii=escaped)) for escaped in (True, False))
            for found in re.finditer(rf"(?:{keys})\s*:\s*(?=\[\s*\{{)", text):  # An inner key may have the same name.
                rows, places = self._values(text, found.end())
                if len(rows) == len(self.rows) and json.dumps(rows[0]) == json.dumps(self.rows[0]):
                    self.places = places
                    break
        elif isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
            self.rows = [
                dict(zip(map(str, document["columns"]), row)) if isinstance(row, list) else row
                for row in document["data"]
            ]
            self.places, self._laid_out = [], partial(_as_split_table, document)
        elif values and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
            by_column = all(key.isdigit() for key in values[0]) or any(map(is_usual_column, document))
            self.rows = [{name: document[name][key] for name in document} for key in values[0]] if by_column else values
            self.places, self._laid_out = [], partial(_by_column if by_column else _by_key, document)
        elif _are_columns(values):
            self.rows = [dict(zip(document, row)) for row in zip(*values)]
            self.places, self._laid_out = [], partial(_by_column, document)
        elif any(holds_tokens(normalised(key)) and _are_columns([value]) for key, value in document.items()):
            sizes = {
                key: len(value) for key, value in document.items() if is_usual_column(key) and isinstance(value, list)
            }
            if len(set(sizes.values())) > 1:
                raise InputError(f"{self.files[0]} has columns of different lengths: {sizes}. Save it again.")

    def pieces(self, wanted: Wanted) -> Iterator[Callable[[], SplitPiece]]:
        for start in range(0, len(self.rows), _ROWS_PER_PIECE):
            yield partial(self._load, start, dict.fromkeys(wanted()))

    def _load(self, start: int, depths: dict[str, None]) -> SplitPiece:
        def source(index: int) -> str:
            return f"{self.files[0]}:{self.places[start + index].line}" if self.places else str(self.files[0])

        return SplitPiece.of_records(self._piece_at(start), depths, source=source)

    def _piece_at(self, start: int) -> list[RowFields | str]:
        items = self.rows[start : start + _ROWS_PER_PIECE]
        return [item if isinstance(item, dict) else not_an_object(item) for item in items]

    def peek(self, columns: Sequence[str]) -> SplitPiece | None:
        head = self._piece_at(0)
        late = [row for row in self._firsts if not any(row is other for other in head)]
        return SplitPiece.of_records([*head, *late], dict.fromkeys(columns)) if head else None

    def edits(self, dropped: Collection[int], repaired: Mapping[int, RowFields]) -> Iterator[ByteEdit]:
        if not (dropped or repaired):
            return
        codec, places = self.decoded.code_page or "utf-8", self.places
        rows = {at: row | repaired[at] if at in repaired else row for at, row in enumerate(self.rows)}
        if not places:
            kept = {index: row for index, row in rows.items() if index not in dropped}
            stored = b"".join(blocks(self.files[0], longest_line=MAX_DOCUMENT_BYTES))
            start, end = len(stored) - len(stored.lstrip()), len(stored.rstrip())
            yield ByteEdit(start, end, _written_like(stored[start : start + 256], self._laid_out(kept), codec))
            return
        # A dropped row goes with the comma before it, or with the one after it while no row has been kept.
        first_kept = next((index for index in rows if index not in dropped), len(places) - 1)
        edits = []
        for index in sorted({*dropped, *repaired}):
            _, start, end = places[index]
            if index not in dropped:
                edits.append((start, end, json_bytes(rows[index], codec)))
            elif index > first_kept:
                edits.append((places[index - 1].end, end, b""))
            else:
                edits.append((start, places[index + 1].start if index < first_kept else end, b""))
        offsets = self._in_bytes(at for start, end, _ in edits for at in (start, end))
        yield from (ByteEdit(next(offsets), next(offsets), replacement) for *_, replacement in edits)

    def _in_bytes(self, positions: Iterable[int]) -> Iterator[int]:
        """Convert offsets in the decoded text, given in rising order, to offsets in the file's bytes."""
        lines = lines_of_file(self.files[0], MAX_DOCUMENT_BYTES)
        text, codec, text_start, passed, size = "", "utf-8", 0, 0, 0
        for position in positions:
            while position > text_start + len(text):
                size += len(text[passed:].encode(codec, "surrogatepass"))
                line, text_start, passed = next(lines), text_start + len(text), 0
                text, codec = self.decoded(line), self.decoded.codec(line)
            size += len(text[passed : position - text_start].encode(codec, "surrogatepass"))
            passed = position - text_start
            yield size


def _written_like(start: bytes, document: object, codec: str) -> bytes:
    """Write a document with the line ending and the indent that follow the first bracket of the old one."""
    if not (layout := re.match(rb". *(\r?\n)([ \t]*)", start)):
        return json_bytes(document, codec)
    return json_bytes(document, codec, layout[2].decode()).replace(b"\n", layout[1])


def _memory_for(text: str) -> int:
    """Estimate the bytes that the text, a copy of it, and the Python objects that it is parsed into will take."""
    return 3 * sys.getsizeof(text) + 40 * text.count(",") + 100 * text.count("[") + 500 * text.count("{")


def _by_column(document: RowFields, rows: NumberedRows) -> object:
    """Lay the rows out as the document did: each column is a list, or an object that is keyed by row."""
    first = next(iter(document.values()))
    if isinstance(first, list):
        return {name: [row[name] for row in rows.values()] for name in document}
    keys = list(first)
    return {name: {keys[index]: row[name] for index, row in rows.items()} for name in document}


def _by_key(document: RowFields, rows: NumberedRows) -> object:
    return {key: rows[index] for index, key in enumerate(document) if index in rows}


def _as_split_table(document: RowFields, rows: NumberedRows) -> object:
    """Lay the rows out as pandas does with `orient="split"`."""
    table = {**document, "data": [list(row.values()) if isinstance(row, dict) else row for row in rows.values()]}
    if isinstance(document.get("index"), list):
        table["index"] = [key for index, key in enumerate(document["index"]) if index in rows]
    return table


def _are_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, int) for item in value)


def _are_columns(values: list[Any]) -> bool:
    """Tell whether the values are the columns of a table, and not the lists of numbers of one row."""
    lists = all(isinstance(value, list) and len(value) == len(values[0]) for value in values)
    return lists and any(isinstance(item, list | str) for value in values for item in value[:1])


def _skip(text: str, at: int) -> int:
    match = _BETWEEN_VALUES.match(text, at)
    return match.end() if match else at
