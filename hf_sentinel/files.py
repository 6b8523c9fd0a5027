"""Where the cache lives, and writing a file so that no reader sees half of it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def cache_dir() -> Path:
    if chosen := os.environ.get("HF_SENTINEL_CACHE"):
        return Path(chosen).expanduser()
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "huggingface"
    return Path(os.environ.get("HF_HOME") or default).expanduser() / "sentinel"


def with_the_cache(folder: Path, make: Callable[..., T], *args: object) -> T:
    """For unpickling in a worker, which may have been started with other variables or in another folder."""
    if cache_dir() != folder:
        os.environ["HF_SENTINEL_CACHE"] = str(folder)
    return make(*args)


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
