"""Options: a value given in code wins, then HF_SENTINEL_<NAME>, then the default."""

import os
from collections.abc import Callable, Iterable
from typing import TypeVar

from hf_sentinel.messages import InputError

T = TypeVar("T")


def option(name: str, given: T | None, default: T, parse: Callable[[str], T]) -> T:
    if given is not None:
        return given
    variable = f"HF_SENTINEL_{name.upper()}"
    text = os.environ.get(variable, "").strip()
    try:
        return parse(text) if text else default
    except ValueError as error:
        raise InputError(f"{variable}={text!r} cannot be read: {error}") from None


def switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("use 1 or 0")
    return text.lower() in ("1", "true", "yes", "on")


def names(given: str | Iterable[str]) -> tuple[str, ...]:
    """Names as a list, as one string with commas, or both."""
    parts = [given] if isinstance(given, str) else given
    return tuple(name.strip() for part in parts for name in part.split(",") if name.strip())


def disabled() -> bool:
    return option("disable", None, False, switch)
