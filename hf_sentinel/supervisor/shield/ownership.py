"""Which files are the user's, and which a start that is thrown away may change.

The supervisor copies this file into the job's folder for the command's Python, which may be older than ours and may
lack our package. So it uses the standard library alone.
"""

from __future__ import annotations

import json
import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from socket import gethostname
from typing import Literal

PlaceKind = Literal["cache", "mixed", "work", "made"]
CHANGING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_JOURNAL = "ownership"
_CACHE_VARIABLES = (
    "HF_SENTINEL_CACHE", "HF_MODULES_CACHE", "HF_XET_CACHE", "MODELSCOPE_CACHE", "CUDA_CACHE_PATH",
    "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "UV_CACHE_DIR",
)  # fmt: skip
# These variables are often set to a whole disk, so only the libraries' own folders in it count.
_CACHES_WITHIN = {
    "HF_HOME": ("hub", "modules", "xet", "sentinel"),
    "TORCH_HOME": ("hub",),
    "XDG_CACHE_HOME": ("huggingface", "torch", "torch_extensions", "modelscope", "uv"),
}
# People keep their own files in these too, so only what `datasets` and `evaluate` have named counts.
_MIXED_WITHIN = {"HF_DATASETS_CACHE": ("",), "HF_HOME": ("datasets", "metrics")}
_NAMED_BY_A_LIBRARY = re.compile(r"[0-9a-f]{16}|default_experiment-")
_CACHE_NAMES = ("__pycache__", ".triton", ".nv", ".locks", "models--", "datasets--", "kernels--", "torchinductor_")


class Ownership:
    """Every process of the job has its own instance. They agree through a journal in the job's folder."""

    def __init__(self, job: str) -> None:
        self._job = os.path.realpath(job)
        self._journal, self._read = os.path.join(self._job, _JOURNAL), 0
        self._places: dict[str, PlaceKind] = {}
        self._made: set[str] = set()
        self._made_here: set[str] = set()
        self._streams: list[os.stat_result] = []
        for stream in (1, 2):
            with suppress(OSError):
                self._streams.append(os.fstat(stream))

    def note_surroundings(self) -> None:
        """Note the caches that this process's environment names. A script may change it before its imports."""
        variables = {"XDG_CACHE_HOME": "~/.cache", **os.environ}
        caches = [variables[name] for name in _CACHE_VARIABLES if variables.get(name)]

        def within(table: Mapping[str, tuple[str, ...]]) -> list[str]:
            return [os.path.join(variables[name], one) for name in table if variables.get(name) for one in table[name]]

        for folder in (".", "~"):
            self.note("work", folder)
        for folder in caches + within(_CACHES_WITHIN):
            self.note("cache", folder)
        for folder in within(_MIXED_WITHIN):
            self.note("mixed", folder)

    def note(self, kind: PlaceKind, folder: str) -> None:
        """Anything in a "cache" may change and is kept. A "work" folder is the user's even if it lies in a cache."""
        path = os.path.realpath(os.path.expanduser(folder))
        self._catch_up()
        if path not in self._places:
            self._write(kind, path)

    def is_users(self, path: str) -> bool:
        """Whether this name, whose folders are already resolved, is that of a file, folder or link of the user's."""
        try:
            found = os.lstat(path)
        except OSError:
            return False
        is_stored = stat.S_IFMT(found.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
        is_lock = path.endswith(".lock") and not found.st_size  # It holds nothing, and other jobs must see it taken.
        return is_stored and not is_lock and not self._is_exempt(path) and not self._is_made(path)

    def holds_users_content(self, path: str) -> bool:
        """Whether writing to this resolved path would change a file of the user's, perhaps through a hard link."""
        try:
            found = os.stat(path)
        except OSError:
            return False
        if not stat.S_ISREG(found.st_mode) or any(os.path.samestat(found, stream) for stream in self._streams):
            return False
        return found.st_nlink > 1 or self.is_users(path)

    def will_make(self, path: str, source: str | None = None) -> None:
        """Note a name that is about to be made, and what will be in it if a folder is moved there from `source`."""
        if os.path.lexists(path) or not os.path.isdir(os.path.dirname(path)) or self._is_exempt(path):
            return
        self._write("made", path)
        for folder, folders, files in os.walk(source) if source and not os.path.islink(source) else ():
            for name in folders + files:
                self._write("made", os.path.join(path, os.path.relpath(os.path.join(folder, name), source)))

    def remove_what_was_made(self) -> None:
        """Delete the files and folders that the job made. A folder stays if another program has put something in it."""
        self._catch_up()
        for path in sorted(self._made, reverse=True):
            folder = os.path.dirname(path)
            # A link may have taken the folder's place.
            if os.path.realpath(folder) == folder and not self._is_exempt(path) and self._is_made(path):
                with suppress(OSError):
                    (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)

    def _is_exempt(self, path: str) -> bool:
        self._catch_up()
        for place in _upwards(path):
            if self._places.get(place) == "work" or place == "/dev/shm":
                return place.startswith(self._job)
            if place in (self._job, "/dev", "/proc", "/sys") or self._places.get(place) == "cache":
                return True
            if self._places.get(place) == "mixed" and _NAMED_BY_A_LIBRARY.search(path, len(place)):
                return True
            if os.path.basename(place).startswith(_CACHE_NAMES):
                return True
        return False

    def _is_made(self, path: str) -> bool:
        """A name that another machine has made may be that of an older file on a disk of this machine's own."""
        if not self._made_here.isdisjoint(_upwards(path)):
            return True
        with suppress(OSError):
            began = os.path.getmtime(os.path.join(self._job, "sitecustomize.py"))
            return not self._made.isdisjoint(_upwards(path)) and os.lstat(path).st_ctime >= began
        return False

    def _catch_up(self) -> None:
        with suppress(FileNotFoundError):
            if os.path.getsize(self._journal) > self._read:
                with open(self._journal, "rb") as journal:
                    position = journal.seek(self._read)
                    for line in journal:
                        if line.endswith(b"\n"):
                            self._learn(*json.loads(line))
                            position += len(line)
                self._read = position

    def _learn(self, kind: PlaceKind, path: str, host: str) -> None:
        if kind == "made":
            self._made.add(path)
            if host == gethostname():
                self._made_here.add(path)
        else:
            self._places[path] = kind

    def _write(self, kind: PlaceKind, path: str) -> None:
        self._learn(kind, path, gethostname())
        with open(self._journal, "ab") as journal:
            journal.write(json.dumps([kind, path, gethostname()]).encode() + b"\n")


def refusal(verb: str, path: str) -> str:
    return (
        f"the command was ended as it was about to {verb} {path}, which was there before it started. Move that away, "
        "or have the script take the path from its training arguments' output_dir"
    )


def _upwards(path: str) -> Iterator[str]:
    yield path
    while os.path.dirname(path) != path:
        path = os.path.dirname(path)
        yield path
