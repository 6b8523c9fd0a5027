"""What makes a row findable in its source: an excerpt to search for, and its id or path columns."""

import re
from collections.abc import Mapping
from typing import Any, TypeGuard

from hf_sentinel.data.base import Record
from hf_sentinel.data.columns import FEATURE_COLUMNS, holds_tokens
from hf_sentinel.data.vocabulary import Vocabulary
from hf_sentinel.report import Example

_ID_NAMES = ("id", "idx", "index", "uid", "guid", "key", "path", "file", "filename", "file_name", "url")
_TOKENS_AROUND = 10
_CHARACTERS = 160
_MOST_DECODED, _COMPARED = 2048, 40
_OF_TEXT = re.compile(
    r"text|sentence|prompt|completion|response|question|answer|instruction|messages|conversation|chosen|rejected"
    r"|transcript|caption|^(content|input|output|article|document|summary|dialogue|premise|hypothesis|query)$"
)


class Describer:
    def __init__(self, vocabulary: Vocabulary | None, id_column: str | None, labels_are_tokens: bool) -> None:
        self._vocabulary, self._id_column, self._labels_are_tokens = vocabulary, id_column, labels_are_tokens

    def fill(self, example: Example, record: object, column: str | None, stored: str | None) -> Example:
        if isinstance(record, Mapping):
            example.ids = self.ids(record)
            if not example.excerpt:
                example.excerpt, example.mark = self._excerpt(record, column or "", stored, example.position)
        return example

    def quote(self, example: Example, record: Record, column: str | None) -> None:
        """From the row as the user gave it. An excerpt that marks the fault stays."""
        example.ids = self.ids(record)
        if not example.mark and (text := self._excerpt({"": record[column]} if column else record, "", None, None)[0]):
            example.excerpt = text

    def ids(self, record: Record) -> dict[str, str]:
        flat = {name: value.get("path") if isinstance(value, dict) else value for name, value in record.items()}
        chosen = [self._id_column] if self._id_column in flat else [name for name in flat if _is_id(str(name))]
        values = {str(name): plain(flat[name]) for name in chosen if name}
        return {name: _safe(str(value)[:80]) for name, value in values.items() if isinstance(value, str | int)}

    def _excerpt(
        self, record: Record, column: str, stored: str | None, position: int | None
    ) -> tuple[str, tuple[int, int] | None]:
        values = plain(record.get(stored or column))
        tokens = holds_tokens(column) or (column == "labels" and self._labels_are_tokens)
        if tokens and self._vocabulary and position is not None and _is_flat(values) and position < len(values):
            return self._around(self._vocabulary, values, position)
        ids = next(
            (plain(value) for name, value in record.items() if holds_tokens(str(name))), values if tokens else None
        )
        texts = self._trained_texts(record, stored, ids)
        if texts:
            text = max(texts, key=len)
        elif self._vocabulary and _is_flat(ids):
            text = self._vocabulary.text(ids[: 4 * _TOKENS_AROUND + 1])
        else:
            shown = ids if _is_flat(ids) and ids else values
            text = "" if shown is None else str(shown[: 2 * _TOKENS_AROUND] if _is_flat(shown) else shown)
        return _safe(text[:_CHARACTERS]) + ("…" if len(text) > _CHARACTERS else ""), None

    def _trained_texts(self, record: Record, stored: str | None, ids: object) -> list[str]:
        """A row may have other text too, such as an address. That is quoted only if nothing else can be the input."""
        others = {
            str(name): _texts(value) for name, value in record.items() if not _is_id(str(name)) and name != stored
        }
        if usual := [text for name, texts in others.items() if holds_text(name) for text in texts]:
            return usual
        texts = [text for texts in others.values() for text in texts]
        if ids is None and not any(name in record for name in FEATURE_COLUMNS):
            return texts
        decoded = self._vocabulary.text(ids[:_MOST_DECODED]) if texts and self._vocabulary and _is_flat(ids) else ""
        return [text for text in texts if (start := _letters(text[:_COMPARED])) and start in _letters(decoded)]

    def _around(self, vocabulary: Vocabulary, ids: list[int], position: int) -> tuple[str, tuple[int, int]]:
        start, end = max(position - _TOKENS_AROUND, 0), position + _TOKENS_AROUND
        # Each part is cut from a decoding that starts at the same token, which keeps the spaces between them.
        before, through, whole = (vocabulary.text(ids[start:stop]) for stop in (position, position + 1, end))
        if through == before:  # The fault is a value that decoding leaves out.
            fault = f"<{ids[position]}>"
            through, whole = before + fault, before + fault + whole[len(before) :]
        lead = "… " if start else ""
        first = len(before) + (through[len(before) : len(before) + 1] == " " and len(through) > len(before) + 1)
        return lead + whole + (" …" if end < len(ids) else ""), (len(lead) + first, len(lead) + len(through))


def plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") and getattr(value, "ndim", 0) < 2 else value


def holds_text(column: str) -> bool:
    """Whether its name says that this is text to train on."""
    return bool(_OF_TEXT.search(column.lower()))


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))


def _texts(value: object) -> list[str]:
    """A string, or what the turns of a conversation say."""
    turns = value if isinstance(value, list) and value and isinstance(value[0], Mapping) else ()
    said = [turn.get("content", turn.get("value")) for turn in turns if isinstance(turn, Mapping)]
    return [text for text in [value, *said] if isinstance(text, str)]


def _is_flat(value: object) -> TypeGuard[list[int]]:
    return isinstance(value, list) and not any(isinstance(item, list) for item in value[:1])


def _is_id(name: str) -> bool:
    name = name.lower()
    return name in _ID_NAMES or name in ("audio", "image") or name.endswith(("_id", "_path", "_file"))


def _safe(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
