"""Defines the logger, the error for bad input, and small helpers for wording messages."""

import logging
import os
import re
import shlex
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """The job cannot be done with this input. The message names the cause and the next step."""


class Remark(str):
    """A sentence of ours about a row. The facts that code needs from it are fields, so that no code reads the words."""

    kind = ""
    """This tells one reason for an unreadable row from another."""
    quoted = ""
    """This part of the sentence is the user's data."""

    @classmethod
    def of(cls, text: str, **facts: str) -> "Remark":
        """Return the text with these facts, and with any that it has already."""
        vars(remark := cls(text)).update(getattr(text, "__dict__", {}), **facts)
        return remark

    @classmethod
    def quoting(cls, template: str, data: object) -> "Remark":
        return cls.of(template.format(repr(data)), quoted=repr(data))

    def between(self, before: str, after: str = "") -> "Remark":
        return Remark.of(f"{before}{self}{after}", **vars(self))


class _StderrHandler(logging.Handler):
    """Looks stderr up on each message, since notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(f"hf-sentinel: {record.getMessage()}", file=sys.stderr, flush=True)
            if record.exc_info:
                print(logging.Formatter().formatException(record.exc_info), file=sys.stderr)
        except (OSError, ValueError):
            pass  # A closed or full stderr must not end a training run.

    def filter(self, record: logging.LogRecord) -> bool:
        # An application that has set up logging for the console gets each message once, its own way.
        return not (log.propagate and any(type(one) is logging.StreamHandler for one in logging.root.handlers))


log = logging.getLogger("hf_sentinel")
log.addHandler(_StderrHandler())
log.setLevel(logging.getLevelNamesMapping().get(os.environ.get("HF_SENTINEL_VERBOSITY", "").upper(), logging.INFO))


def bypass_log_filters() -> None:
    """Print our messages ourselves if a filter would drop the news that all is well, as Axolotl's does."""
    news = logging.LogRecord(log.name, logging.INFO, "", 0, "", None, None)
    if not all(one.filter(news) for one in (log, *logging.root.handlers)):
        log.filters, log.propagate = [], False


def warn_of_fault(consequence: str, error: BaseException) -> None:
    log.warning("%s (%s)", consequence, one_line(error), exc_info=error if log.isEnabledFor(logging.DEBUG) else None)


@contextmanager
def survived(consequence: str) -> Iterator[None]:
    """Turn a fault of our own into one warning, so that the user's run goes on. Too slow for every step."""
    try:
        yield
    except Exception as error:
        warn_of_fault(consequence, error)


def shell_line(words: Iterable[str]) -> str:
    """Join the words of a command, quoted for this system's shell. On Windows only double quotes are quotes."""
    if sys.platform != "win32":
        return shlex.join(words)

    def quoted(word: str) -> str:
        doubled = re.sub(r'(\\+)(?="|\Z)', r"\1\1", word)  # A backslash is special only before a quote.
        return word if re.fullmatch(r"[\w+=:./\\-]+", word) else '"' + doubled.replace('"', '""') + '"'

    return " ".join(map(quoted, words))


def one_line(error: BaseException) -> str:
    text = first_line(str(error))
    return text if isinstance(error, InputError) else f"{type(error).__name__}: {text}".rstrip(": ")


def first_line(text: str, limit: int = 400) -> str:
    line = next(iter(text.strip().splitlines()), "")
    return printable(line if len(line) <= limit else line[:limit] + "…")


def printable(text: str) -> str:
    """Spell out control and direction characters, which a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(
        char.encode("unicode_escape").decode()
        if unicodedata.category(char) in _OBEYED and char not in _JOINERS
        else char
        for char in text
    )


_OBEYED = {"Cc", "Cf", "Cs", "Zl", "Zp"}
_JOINERS = "\u200c\u200d"  # Persian, Indic scripts and emoji need the zero-width joiners.


def counted(number: int, noun: str) -> str:
    plural = "es" if noun.endswith(("ch", "ss")) else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def listed(items: Iterable[object], most: int = 10) -> str:
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (", …" if len(words) > most else "")


def unknown(kind: str, given: str, choices: Iterable[str]) -> InputError:
    """Return the error for a mistyped name, with the nearest right one."""
    import difflib

    names = sorted(choices)
    close = difflib.get_close_matches(given, names, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {listed(names, 20)}."
    return InputError(f"unknown {kind} {given!r}. {hint}")
