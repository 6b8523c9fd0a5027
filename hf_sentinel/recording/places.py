"""Finds where the files of an attempt really are.

Code names a file by its path in the run folder, which is where it usually lies. An output folder gets published, so
a file with content may lie in one of two other places: in our cache, or in the shelter of the run folder.
"""

import os
import re
from itertools import chain
from pathlib import Path

import xxhash

from hf_sentinel.files import cache_dir

ATTEMPT = re.compile(r"attempt-\d{8}-\d{6}-\d{6}-[0-9a-f]{4}")
SHELTER = Path(".cache", "huggingface")
"""`upload_folder` leaves out a folder of this name, wherever it lies."""
NOTE = "private.txt"
"""An attempt that has this file in the run folder must get no more content there."""
CLAIM = "for-"
"""A file with this prefix says which run folder an attempt in the cache belongs to."""
_STAYS = f"{CLAIM}good"
"""An attempt that has this file in the cache is on a mount that can hold no record, and so stays where it is."""


def private_records() -> Path:
    return cache_dir().absolute() / "records"


def _divided(path: Path) -> tuple[Path, Path] | None:
    """Divide a path into the run folder and the rest from the attempt's name on. Return None outside an attempt."""
    for attempt in chain([path], path.parents):
        if ATTEMPT.fullmatch(attempt.name):
            return attempt.parent, path.relative_to(attempt.parent)
    return None


def cached(path: Path) -> Path:
    """Return a path's place in the cache. An attempt's name is unique, so this holds after the output folder moves."""
    return private_records() / parts[1] if (parts := _divided(path)) else path


def sheltered(path: Path) -> Path:
    return parts[0] / SHELTER / parts[1] if (parts := _divided(path)) else path


def candidates(path: Path) -> list[Path]:
    """Return the places where a file may lie. The run folder comes last, since its copy may lack the content."""
    if not (parts := _divided(path)):
        return [path] * 3
    return [private_records() / parts[1], parts[0] / SHELTER / parts[1], path]


def found(path: Path) -> Path:
    """Return where a file or folder really is, or the path itself if it is nowhere."""
    return next(filter(os.path.exists, candidates(path)), path)


def exists(path: Path) -> bool:
    return any(map(os.path.exists, candidates(path)))


def matching(attempt: Path, pattern: str) -> list[Path]:
    """Return the run folder's paths for the files that match, wherever they really lie."""
    homes = filter(os.path.isdir, candidates(attempt))
    return sorted({attempt / path.relative_to(home) for home in homes for path in home.glob(pattern)})


def home_of(attempt: Path) -> Path:
    """Return the folder that takes the attempt's content from now on."""
    elsewhere = next(filter(os.path.isdir, candidates(attempt)[:-1]), None)
    return elsewhere or (cached(attempt) if os.path.exists(attempt / NOTE) else attempt)


def for_content(attempt: Path, name: str | Path) -> Path:
    """Return where to write a file or folder that holds content, and make the folders above it."""
    path = home_of(attempt) / name
    make_private(path.parent)
    return path


def make_private(folder: Path) -> None:
    """Make a folder, and its parents up to the run folder or the records, so that only this user can read them."""
    if _divided(folder):
        make_private(folder.parent)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def claim(attempt: Path) -> None:
    """Have an attempt that lies only in the cache count as one of its run folder."""
    make_private(cached(attempt))
    (cached(attempt) / _claim_of(attempt.parent)).touch()


def keep_cached(attempt: Path) -> None:
    """Have all files of an attempt lie in the cache, also after it has ended."""
    make_private(cached(attempt))
    (cached(attempt) / _STAYS).touch()


def stays_cached(attempt: Path) -> bool:
    return os.path.exists(cached(attempt) / _STAYS)


def release(attempt: Path) -> None:
    """Undo `claim` once the run folder has the attempt, so that deleting that folder also forgets the attempt."""
    (cached(attempt) / _claim_of(attempt.parent)).unlink(missing_ok=True)


def claimed(run_folder: Path) -> list[str]:
    return [path.parent.name for path in private_records().glob(f"attempt-*/{_claim_of(run_folder)}")]


def _claim_of(run_folder: Path) -> str:
    return f"{CLAIM}{xxhash.xxh3_64_hexdigest(os.fsencode(os.path.realpath(run_folder)))}"
