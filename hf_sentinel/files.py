"""Locates the cache, and writes and deletes files so that no reader sees half of one."""

import errno
import mmap
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
_TRIES_ON_WINDOWS = 25
PROBE = ".probe-"
_FULL = (errno.ENOSPC, errno.EDQUOT)


def cache_dir() -> Path:
    if chosen := os.environ.get("HF_SENTINEL_CACHE"):
        return Path(chosen).expanduser()
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "huggingface"
    return Path(os.environ.get("HF_HOME") or default).expanduser() / "sentinel"


def with_the_cache(folder: Path, make: Callable[..., T], *args: object) -> T:
    """Call `make` with `folder` as the cache. A worker unpickles through this, as its environment may differ."""
    if cache_dir() != folder:
        os.environ["HF_SENTINEL_CACHE"] = str(folder)
    return make(*args)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write to, which becomes `path` only if the block ends without an exception."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        yield partial
        for _ in range(_TRIES_ON_WINDOWS if sys.platform == "win32" else 0):
            with suppress(PermissionError):  # Another process is reading the file.
                partial.replace(path)
                return
            time.sleep(0.02)
        partial.replace(path)
    finally:
        delete(partial)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def append(path: Path, content: bytes) -> None:
    """Add to a file. An object store cannot do that, so there the file is written anew."""
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError as error:
        if error.errno in _FULL or (path.exists() and not os.access(path, os.W_OK)):
            raise
        content = path.read_bytes() + content if path.exists() else content
        with suppress(OSError):  # Some refuse to overwrite, and others to delete.
            path.unlink()
        path.write_bytes(content)


def is_like_a_disk(folder: Path) -> bool:
    """Tell whether a file here can be overwritten in place, read while it is open, mapped and renamed."""
    first = folder / f"{PROBE}{os.urandom(4).hex()}"
    second = first.with_suffix(".renamed")
    try:
        with first.open("xb", buffering=0) as file:
            file.write(b"old")
            file.seek(0)
            file.write(b"new")
            is_seen = first.read_bytes() == b"new"
        with first.open("rb") as stored:
            mmap.mmap(stored.fileno(), 0, access=mmap.ACCESS_READ).close()
        first.replace(second)
        return is_seen
    except (OSError, ValueError) as error:
        return getattr(error, "errno", None) in _FULL
    finally:
        delete(first)
        delete(second)


def delete(path: Path) -> None:
    """Delete a file or a folder, as far as that is possible. This never raises."""
    try:
        path.unlink(missing_ok=True)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)


def size_on_disk(path: Path) -> int:
    total = 0
    for file in path.rglob("*") if os.path.isdir(path) else [path]:
        with suppress(OSError):
            total += file.lstat().st_size
    return total
