"""Reads options. A value given in code wins, then HF_SENTINEL_<NAME>, and then the default."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from hf_sentinel.messages import InputError

T = TypeVar("T")


def option(name: str, given: T | None, default: T, parse: Callable[[str], T]) -> T:
    """Return the option's value. A switch that is given as text is parsed, since Python takes "False" for true."""
    if isinstance(given, str) and isinstance(default, bool):
        source, text = name, str(given)
    elif given is None:
        text = os.environ.get(source := f"HF_SENTINEL_{name.upper()}", "").strip()
    else:
        return given
    try:
        return parse(text) if text else default
    except ValueError as error:
        raise InputError(f"{source}={text!r} cannot be read: {error}") from None


def switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("use 1 or 0")
    return text.lower() in ("1", "true", "yes", "on")


def names(given: str | Iterable[str]) -> tuple[str, ...]:
    """Return the names in a string with commas, or in a list of such strings."""
    parts = [given] if isinstance(given, str) else given
    return tuple(name.strip() for part in parts for name in part.split(",") if name.strip())


def excerpts(given: bool | None) -> bool:
    """Tell whether a report may quote data. Whoever keeps data out of the record does not want it in a report."""
    is_wanted = option("excerpts", given, True, switch)
    return is_wanted and (given is not None or option("record", None, "batches", str) != "ids")


@contextmanager
def excerpts_set_to(given: bool | None) -> Iterator[None]:
    """Set the option for a block. This uses the environment, so that it holds in child processes too."""
    before = os.environ.get(variable := "HF_SENTINEL_EXCERPTS")
    if given is not None:
        os.environ[variable] = str(int(given))
    try:
        yield
    finally:
        os.environ.pop(variable, None)
        os.environ.update({} if before is None else {variable: before})


def disabled() -> bool:
    return option("disable", None, False, switch)
