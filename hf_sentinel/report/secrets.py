"""Recognises a secret by its setting's name or by its form, so that it is never written."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

REDACTED = "<redacted>"
_WORD_ENDS = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]+")
_SURELY = re.compile(
    r"(^|_)(secrets?|password|passwd|pwd|passphrase|credentials?|creds|auth|authorization|bearer|cookies?|dsn|webhook"
    r"|(api|access|private|secret|license|account|subscription|signing)_?keys?"
    r"|(api|access|auth|hub|hf|refresh|session|bearer)_?token)(_(url|value|str|header|id|\d+))?$"
)
_PERHAPS = re.compile(r"(^|_)((token|key|pass|pat)$|(api_?key|password|secret)_(?!file|path|dir))")
_OF_A_TOKENIZER = re.compile(r"(^|_)(eos|bos|pad|unk|sep|cls|mask|per)_token$")
_ORDINARY = re.compile(r"[a-z_.]+\d?|[<\[].*[>\]]|.*\s.*|.{0,7}", re.DOTALL)
"""This matches a column's name, a special token or a phrase, as settings such as `text_key` hold them."""
_A_WORD = re.compile(r"[a-z_.]{1,15}")
_BY_ITS_FORM = re.compile(
    r"(?<![\w-])(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{30,}|xox[a-z]-[\w-]{20,}|A[KS]IA[A-Z0-9]{16})"
    r"|(?<=://)[^/@\s]+(?=@)|(?<=Bearer )[\w.~+/=-]{8,}"
)
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]{3,60})\\?["']?\s*[:=]\s*\\?["']?(?=([^\s"'&,;)}\\]{1,500}))""")
_SHORTEST_KNOWN = 8
"""A secret shorter than this may also be an ordinary word, so it is removed only under its own name."""
known: set[str] = set()
"""This process has come across these secrets. They are removed wherever else they occur."""


def is_secret(name: str, value: object) -> bool:
    surely, perhaps = _sounds_secret(name)
    if surely:
        return isinstance(value, str | bytes | list | tuple | dict) and bool(value)
    return perhaps and isinstance(value, str) and not _ORDINARY.fullmatch(value)


@lru_cache(4096)
def _sounds_secret(name: str) -> tuple[bool, bool]:
    """Tell whether a setting of this name surely holds a secret, and whether it perhaps does."""
    words = _WORD_ENDS.sub("_", name).lower()
    return bool(_SURELY.search(words)), bool(_PERHAPS.search(words)) and not _OF_A_TOKENIZER.search(words)


def note(settings: Mapping[object, object]) -> list[object]:
    """Return the names of the settings that are secrets, and add their values to `known`."""
    names = [name for name, value in settings.items() if isinstance(name, str) and is_secret(name, value)]
    for name in names:
        if isinstance(value := settings[name], str) and _is_distinct(value):
            known.add(value)
    return list(names)


def _is_distinct(value: str) -> bool:
    """Tell whether a secret can be removed everywhere. A word or a path may also be part of innocent text."""
    return len(value) >= _SHORTEST_KNOWN and not (
        _A_WORD.fullmatch(value) or value in REDACTED or os.path.exists(value)
    )


def note_the_environment() -> None:
    note({name: value for name, value in os.environ.items() if not _ORDINARY.fullmatch(value)})


def removed(text: str) -> str:
    if len(text) < _SHORTEST_KNOWN:
        return text
    for secret in known:
        text = text.replace(secret, REDACTED)
    for match in reversed(list(_ASSIGNMENT.finditer(text))):
        if is_secret(match[1], match[2]) and not _ORDINARY.fullmatch(match[2]):
            text = text[: match.start(2)] + REDACTED + text[match.end(2) :]
    return _BY_ITS_FORM.sub(REDACTED, text)


def removed_from_command(command: Sequence[str]) -> list[str]:
    """Redact a command's secrets. An option's name alone decides, since nothing but `--rerun` needs the value."""

    def secret(option: str, value: str) -> bool:
        return bool(note({option: value})) or _sounds_secret(option)[1]

    words = []
    for previous, word in zip(["", *command], command):
        option, equals, value = word.partition("=")
        if previous.startswith("-") and "=" not in previous and not word.startswith("--") and secret(previous, word):
            word = REDACTED
        elif equals and secret(option, value):
            word = f"{option}={REDACTED}"
        words.append(word)
    return [removed(word).encode(errors="replace").decode() for word in words]
