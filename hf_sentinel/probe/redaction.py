"""Keeps secrets, and data that is held but never read, out of a pickle."""

import io
import pickle
import types
from collections.abc import Mapping
from typing import Any

from hf_sentinel.probe.inspection import closure_of
from hf_sentinel.probe.left_out import LeftOut
from hf_sentinel.report import secrets

_LONGEST_SEARCHED = 1 << 16
"""A longer string is a tokenizer or a template."""


class Redaction:
    """Chooses what a pickler stores in place of an object. `persistent_id` is asked about each, even a string."""

    def __init__(self, left_out: Mapping[int, str]) -> None:
        self._replaced: dict[int, tuple[object, object]] = {}
        """Each id maps to the original, which must stay alive for its id to hold, and to what is stored for it."""
        self._left_out, self._harmless = left_out, set[str]()

    def pass_over_vocabulary(self, tokenizer: object) -> None:
        """Have a tokenizer's tables stored unsearched. They have most of a capsule's strings, and no settings."""
        for table in map(vars(tokenizer).get, ("_vocab", "_merges")):
            if type(table) in (dict, list):
                self._replaced[id(table)] = table, _Pickled(table)

    def replacement(self, value: Any) -> object:
        """Return what to store in place of a value, or None to store it as it is."""
        kind, place = type(value), id(value)
        if place in self._left_out:
            return LeftOut(f"its attribute {self._left_out[place]}")
        if kind is str and value in self._harmless:  # Every layer repeats the names of its attributes.
            return None
        if kind is str or kind is bytes:
            if (cleaned := _without_secrets(value)) is None and kind is str:
                self._harmless.add(value)
            return cleaned
        if place in self._replaced:
            return self._replaced[place][1]
        if kind is types.FunctionType:
            _note_variables(value)
        elif issubclass(kind, tuple) and hasattr(kind, "_fields"):  # A pickle lacks the names of the fields.
            secrets.note(dict(zip(kind._fields, value)))
        elif issubclass(kind, dict) and value:
            return self._without_secret_settings(value)
        return None

    def _without_secret_settings(self, settings: dict[object, object]) -> object:
        """Return a plain dict, such as an object's attributes, with its secrets redacted, or None to keep it."""
        names = [name for name in secrets.note(settings) if settings[name] != secrets.REDACTED]
        if not names or type(settings) is not dict:
            return None
        self._replaced[id(settings)] = settings, settings | dict.fromkeys(names, secrets.REDACTED)
        return self._replaced[id(settings)][1]


class _Pickled:
    """Is unpickled as the value that it is given, which only the plain pickler gets to see."""

    def __init__(self, value: object) -> None:
        pickler = pickle.Pickler(content := io.BytesIO())
        pickler.fast = True  # Most of the time would go into remembering each string.
        pickler.dump(value)
        self._content = content.getvalue()

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        return pickle.loads, (self._content,)


def _without_secrets(value: str | bytes) -> str | bytes | None:
    if len(value) > _LONGEST_SEARCHED:
        return None
    if isinstance(value, bytes):  # It may be code or a tensor, so it is replaced only if it is a secret as a whole.
        return secrets.REDACTED.encode() if value.decode(errors="replace") in secrets.known else None
    return None if (cleaned := secrets.removed(value)) == value else cleaned


def _note_variables(function: types.FunctionType) -> None:
    """Note the secrets among a function's closure and defaults, whose names a pickle does not have."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    secrets.note(closure_of(function) | dict(zip(reversed(names), reversed(function.__defaults__ or ()))))
