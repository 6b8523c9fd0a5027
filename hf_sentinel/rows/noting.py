"""Notes which files a supervised command reads before it trains.

The supervisor copies this file beside its `sitecustomize`, so it uses the standard library alone. It keeps only names,
and touches no file. `files.py` later decides which of them hold data.
"""

from __future__ import annotations  # The command's Python may be older than ours.

import functools
import operator
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType, ModuleType
from typing import Any

COPY = "_sentinel_noting"
"""A supervised command imports the copy under this name."""
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".parquet", ".gz", ".bz2", ".xz", ".zst")
_MOST_OPENED = 4096
_LIBRARIES = ("site-packages", "dist-packages")

opened: dict[str, None] = {}
"""These files were opened for reading, in this order."""
loaded: list[tuple[str | None, str, list[str]]] = []
"""Each call to `load_dataset` leaves its Hub name, its cache folder and its data files, even on a warm cache."""


def _note_opened(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and len(opened) < _MOST_OPENED:
        with suppress(Exception):  # An exception here would make the user's `open` fail.
            path, _, flags = arguments
            name = os.fsdecode(path)
            is_data = name.lower().endswith(_SUFFIXES) and not any(folder in name for folder in _LIBRARIES)
            if is_data and not flags & (os.O_WRONLY | os.O_RDWR) and not _is_importing_a_library():
                opened[os.path.abspath(name)] = None


def _is_importing_a_library() -> bool:
    """Return whether a library is being imported. What it reads then is its own, as matplotlib's list of fonts is."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if not frame or frame.f_globals.get("__name__") == "__main__":
        return False
    return any(folder in frame.f_code.co_filename for folder in _LIBRARIES)


_hook = functools.partial(_note_opened)


def watch_opening() -> None:
    sys.addaudithook(_hook)


@contextmanager
def paused() -> Iterator[None]:
    """Run no Python code for audit events in this block. A hook cannot be removed, so its `partial` is redirected."""
    before = _hook.func
    _hook.__setstate__((operator.is_, (), None, None))  # type: ignore[attr-defined]
    try:
        yield
    finally:
        _hook.__setstate__((before, (), None, None))  # type: ignore[attr-defined]


def watch_builders(module: ModuleType) -> None:
    """Given `datasets.builder`, note what each builder is made from."""
    original = module.DatasetBuilder.__init__

    @functools.wraps(original)
    def construct(self: Any, *args: object, **kwargs: object) -> None:
        original(self, *args, **kwargs)
        with suppress(Exception):
            files = [str(file) for split in (self.config.data_files or {}).values() for file in split]
            loaded.append((self.repo_id, str(self.cache_dir), files))

    module.DatasetBuilder.__init__ = construct
