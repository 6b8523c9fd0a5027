"""The folder that stands in for the script's output folder.

It is made in the job's folder, where a script that lists the real one does not see it. When training begins it moves
into the real one, so that checkpoints are tried on their own disk.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash
from filelock import FileLock

from hf_sentinel.recording.folder import NAME as RUN_FOLDER

_NOTES = "scratch-folders"
_MOST_FILES, _SMALL, _MOST_COPIED = 5000, 1 << 20, 1 << 30


class StandIn(NamedTuple):
    path: str
    real: str
    missing: list[str]
    """The folders that had to be made for the real one."""
    left_out: list[str]
    """The real one's files that were too large to copy."""


class Scratch:
    def __init__(self, job: Path, name: str) -> None:
        self._job, self._name = job, name

    def _stand_ins(self) -> list[StandIn]:
        with suppress(FileNotFoundError):
            return [StandIn(*json.loads(line)) for line in (self._job / _NOTES).read_text().splitlines()]
        return []

    def real(self, path: str) -> Path:
        """Return the real path for a path in a stand-in. Any other path is only made absolute."""
        whole = os.path.abspath(os.path.expanduser(path))
        for known in self._stand_ins():
            for place in (known.path, os.path.join(known.real, self._name)):
                if whole.startswith(place):
                    return Path(known.real + whole.removeprefix(place))
        return Path(whole)

    def left_out(self) -> list[str]:
        return [file for known in self._stand_ins() for file in known.left_out]

    def in_place_of(self, output: str) -> str:
        """Return the stand-in for an output folder, which holds copies of its files. Every rank gets the same one."""
        real = self.real(output)
        stand_in = self._job / xxhash.xxh64_hexdigest(os.fsencode(real))
        with FileLock(self._job / f"{_NOTES}.lock"):
            if stand_in.exists():
                return str(stand_in)
            missing = [str(folder) for folder in (real, *real.parents) if not os.path.lexists(folder)]
            left_out = list(map(str, _mirror(real, stand_in)))
            with open(self._job / _NOTES, "a") as notes:
                notes.write(json.dumps(StandIn(str(stand_in), str(real), missing, left_out)) + "\n")
            with suppress(OSError):  # As Trainer does, which a script may rely on. If it fails, so will the save.
                real.mkdir(parents=True, exist_ok=True)
        return str(stand_in)

    def move_in(self, stand_in: str) -> None:
        """Move the stand-in into the real folder, and leave a link. One rank calls this while the others wait."""
        real = self.real(stand_in)
        for mirrored in checkpoints_in(real):  # A resume reads the real ones.
            shutil.rmtree(Path(stand_in, mirrored.name), ignore_errors=True)
        with suppress(OSError):  # Windows lets few users make a link, and the stand-in then stays where it is.
            os.symlink(inside := real / self._name, link := f"{stand_in}.link", target_is_directory=True)
            shutil.copytree(stand_in, inside, symlinks=True)
            shutil.rmtree(stand_in)
            os.rename(link, stand_in)

    def remove(self) -> None:
        known = self._stand_ins()
        for one in known:
            shutil.rmtree(Path(one.real, self._name), ignore_errors=True)
        for folder in sorted({folder for one in known for folder in one.missing}, key=len, reverse=True):
            with suppress(OSError):
                os.rmdir(folder)


def checkpoints_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("checkpoint-*") if path.is_dir()]


def _mirror(real: Path, copy: Path) -> list[Path]:
    """Copy the real folder's files, as a script could write through a link. Return those that found no room."""
    copy.mkdir()
    sizes = {}
    for path in _contents(real):
        with suppress(OSError):
            if path.is_dir():
                (copy / path.relative_to(real)).mkdir(parents=True, exist_ok=True)
            elif path.is_file():
                sizes[path] = path.stat().st_size
    room, left_out = _MOST_COPIED, []
    for file in sorted(sizes, key=lambda file: sizes[file] > _SMALL):
        if sizes[file] > room:
            left_out.append(file)
            continue
        room -= sizes[file]
        with suppress(OSError), _as_written(file) as source, open(copy / file.relative_to(real), "wb") as target:
            shutil.copyfileobj(source, target)
    return left_out


def _as_written(file: Path) -> BinaryIO:
    """Open a file with the script's own writes in it. For O_CREAT, the shield gives the copy that took them."""
    return open(file, "rb", opener=lambda name, flags: os.open(name, flags | os.O_CREAT))


def _contents(real: Path) -> Iterator[Path]:
    """Yield the paths to copy, the likeliest to be read first, and without the records of earlier runs."""
    tops, checkpoints = list(real.glob("*")), sorted(checkpoints_in(real), key=os.path.getmtime, reverse=True)
    others = (top for top in tops if top not in checkpoints and top.name != RUN_FOLDER)
    yield from chain(tops, real.glob(f"{RUN_FOLDER}/*"), *(checkpoint.rglob("*") for checkpoint in checkpoints))
    yield from islice((path for top in others for path in top.rglob("*")), _MOST_FILES)
