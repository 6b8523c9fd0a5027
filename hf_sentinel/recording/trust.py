"""A capsule holds code, so it is signed with a key that only this user has. Commands are stored without secrets."""

import hmac
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from hf_sentinel.files import cache_dir

REDACTED = "<redacted>"
_SIGNATURE_BYTES = 32
_SECRET_OPTION = re.compile(
    r"(^|[-_.])(hub_token|hf_token|token|secret|password|passwd|api[-_]?key|key|credentials?)$", re.I
)
_NOT_SECRET = re.compile(r"(eos|bos|pad|unk|sep|cls|mask|per)[-_]token$", re.I)
_SECRET_VALUE = re.compile(r"hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|(?<=://)[^/@\s]+(?=@)")


@cache
def _key(folder: Path) -> bytes:
    path, fresh = folder / "key", os.urandom(32)
    with suppress(OSError):
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            partial = folder / f".key.{os.urandom(4).hex()}"
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(fresh)
            try:
                os.link(partial, path)  # Ranks race to create it, and the first must win.
            except FileExistsError:
                pass
            except OSError:
                partial.replace(path)
            partial.unlink(missing_ok=True)
        if len(stored := path.read_bytes()) == len(fresh):
            return stored
    return fresh  # Without a cache folder only this process can vouch for its capsule.


def signed(content: bytes) -> bytes:
    return hmac.digest(_key(cache_dir()), content, "sha256") + content


def opened(stored: bytes) -> tuple[bytes, bool]:
    """The content, and whether this user signed it."""
    content = stored[_SIGNATURE_BYTES:]
    return content, hmac.compare_digest(stored[:_SIGNATURE_BYTES], signed(content)[:_SIGNATURE_BYTES])


def redacted(command: Sequence[str]) -> list[str]:
    def secret(option: str) -> bool:
        return bool(_SECRET_OPTION.search(option)) and not _NOT_SECRET.search(option)

    words = []
    for previous, word in zip(["", *command], command):
        option, equals, _ = word.partition("=")
        if previous.startswith("-") and "=" not in previous and secret(previous) and not word.startswith("--"):
            word = REDACTED
        elif equals and secret(option):
            word = f"{option}={REDACTED}"
        words.append(_SECRET_VALUE.sub(REDACTED, word).encode(errors="replace").decode())
    return words
