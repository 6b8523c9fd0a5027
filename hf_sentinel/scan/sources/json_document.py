"""One JSON document: an array of rows, objects one after another, or a table as pandas and `json.dump` write it."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from hf_sentinel.messages import InputError, listed
from hf_sentinel.scan.sources.base import Piece, Split, Wanted
from hf_sentinel.scan.sources.json_lines import JsonLinesSplit, not_an_object, numbered_lines, parse_row
from hf_sentinel.scan.sources.text import blocks, check_nesting, decoded

MAX_DOCUMENT_BYTES = 1 << 30
_ROWS_PER_PIECE = 512
_BETWEEN_VALUES = re.compile(r"[\s,\x1a]*")


def open_json(path: Path) -> Split:
    """The suffix is no guide: `Dataset.to_json` writes lines into a .json file."""
    is_lines_file = any(suffix.lower() in (".jsonl", ".ndjson") for suffix in path.suffixes)
    lines: list[bytes] = []
    for block in blocks(path, size=1 << 16, **({} if is_lines_file else {"longest_line": MAX_DOCUMENT_BYTES})):
        lines += [line for _, line in numbered_lines(block, 1)[:8]]
        if len(lines) > 3:
            break
    if not lines:
        raise InputError(f"{path} is empty")
    opens_document = re.match(rb"\s*(\[\s*(\{|\]|$)|\{\s*$)", lines[0])
    if is_lines_file and not opens_document:
        return JsonLinesSplit(path)
    if (
        len(lines) > 1
        and not opens_document
        and any(isinstance(parse_row(line, str(path)), dict) for line in lines[:-1])
    ):
        return JsonLinesSplit(path)
    return JsonDocumentSplit(path)


class JsonDocumentSplit(Split):
    text_only = True

    def __init__(self, path: Path) -> None:
        self.files = [path]
        content = bytearray()
        for block in blocks(path, longest_line=MAX_DOCUMENT_BYTES):
            content += block
            if len(content) > MAX_DOCUMENT_BYTES:
                raise InputError(
                    f"{path} is over {MAX_DOCUMENT_BYTES >> 30} GB, the limit for JSON. Save it as JSON Lines."
                )
        text = decoded(bytes(content))
        check_nesting(text, str(path))
        self.rows, self._lines = self._values(text)
        self.layout: tuple[str, Any] = ("rows", None)
        """How to write the same kind of document again."""
        if len(self.rows) == 1 and isinstance(self.rows[0], dict) and not text.lstrip().startswith("["):
            self._unwrap(self.rows[0], text)
        self.length = len(self.rows)
        self.columns = list({name: None for row in self.rows[:1000] if isinstance(row, dict) for name in row})
        if self.rows and not self.columns:
            raise InputError(f"{path} holds no rows: its first item is {not_an_object(self.rows[0])}")

    def _values(self, text: str, start: int = 0) -> tuple[list[Any], list[int]]:
        """Each item of the array at `start`, or each top-level value, with its line."""
        decoder = json.JSONDecoder()
        at = _skip(text, start)
        in_array = text[at : at + 1] == "["
        at = _skip(text, at + in_array)
        values, lines, line, counted = [], [], 1, 0
        try:
            while text[at : at + 1] != "]" if in_array else at < len(text):
                line, counted = line + text.count("\n", counted, at), at
                value, end = decoder.raw_decode(text, at)
                values.append(value)
                lines.append(line)
                at = _skip(text, end)
            if in_array and not start and _skip(text, at + 1) < len(text):
                raise json.JSONDecodeError("More follows the array", text, _skip(text, at + 1))
        except json.JSONDecodeError as error:
            cut = error.pos >= len(text.rstrip()) - 8 or error.msg.startswith("Unterminated")
            what = "truncated" if cut else "not valid JSON"
            raise InputError(
                f"{self.files[0]} is {what}: {error.msg} at line {error.lineno}. Mend or save it again."
            ) from None
        except (RecursionError, ValueError) as error:
            raise InputError(
                f"{self.files[0]}:{line} is nested too deeply, or holds too long a number ({error})"
            ) from None
        return values, lines

    def _unwrap(self, document: dict[str, Any], text: str) -> None:
        tables = [
            key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        values = list(document.values())
        if len(tables) > 1:
            raise InputError(
                f"{self.files[0]} holds several lists of rows ({listed(tables)}). Save each in its own file."
            )
        if tables and tables != ["messages"]:
            self.rows, self._lines, self.layout = document[tables[0]], [], ("field", (document, tables[0]))
            if found := re.search(re.escape(json.dumps(tables[0])) + r"\s*:\s*(?=\[\s*\{)", text):
                rows, lines = self._values(text, found.end())
                self._lines = lines if len(rows) == len(self.rows) else []
        elif isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
            self.rows = [
                dict(zip(map(str, document["columns"]), row)) if isinstance(row, list) else row
                for row in document["data"]
            ]
            self._lines = []
        elif values and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
            by_column = all(key.isdigit() for key in values[0])
            self.rows = [{name: document[name][key] for name in document} for key in values[0]] if by_column else values
            self._lines = []
        elif _are_columns(values):
            self.rows = [dict(zip(document, row)) for row in zip(*values)]
            self._lines, self.layout = [], ("columns", None)

    def pieces(self, wanted: Wanted) -> Iterator[Callable[[], Piece]]:
        for start in range(0, len(self.rows), _ROWS_PER_PIECE):
            yield partial(self._load, start, dict.fromkeys(wanted()))

    def _load(self, start: int, depths: dict[str, Any]) -> Piece:
        rows = self.rows[start : start + _ROWS_PER_PIECE]
        piece = Piece.of_records([row if isinstance(row, dict) else {} for row in rows], depths)
        piece.malformed = {index: not_an_object(row) for index, row in enumerate(rows) if not isinstance(row, dict)}
        piece.source = lambda index: (
            f"{self.files[0]}:{self._lines[start + index]}" if self._lines else str(self.files[0])
        )
        return piece


def _are_columns(values: list[Any]) -> bool:
    """As opposed to the lists of one row, which hold numbers."""
    lists = all(isinstance(value, list) and len(value) == len(values[0]) for value in values)
    return lists and any(isinstance(item, list | str) for value in values for item in value[:1])


def _skip(text: str, at: int) -> int:
    match = _BETWEEN_VALUES.match(text, at)
    return match.end() if match else at
