"""Moves the content of attempts out of an output folder, into the private and capped records of our cache."""

import os
import shutil
import time
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from hf_sentinel.files import PROBE, delete, replacing, size_on_disk, write_atomically
from hf_sentinel.recording import formats, places, publishable
from hf_sentinel.recording.folder import RunFolder, living

MOST_BYTES, MOST_ATTEMPTS = 4 << 30, 1000
"""These limits apply to all the records in the cache together."""
_SEARCH_SECONDS = 10
_NOT_UPLOADED = (".git", places.SHELTER.parts[0])
_NOTE = "What this attempt recorded of the data is not here. It is in hf-sentinel's cache on the machine that ran it.\n"


class ContentMove:
    """Takes the content of attempts out of their run folder. Content that the cache refuses is deleted."""

    def __init__(self, output: Path, *, to_shelter: bool = False) -> None:
        """With `to_shelter`, files are only renamed within the run folder, so they can still be written to."""
        self.destinations: set[Path] = set()
        """These folders have received rows or excerpts."""
        self.problem: OSError | None = None
        """This error says why some content had to be deleted."""
        cache_is_published = places.private_records().resolve().is_relative_to(output.resolve())
        self._private = places.sheltered if to_shelter or cache_is_published else places.cached

    def take(self, attempt: Path, *, but: Collection[Path] = (), leaving_nothing: bool = False) -> None:
        """Move an attempt's content, except from the rank folders in `but`. `leaving_nothing` moves every file."""
        if leaving_nothing:
            self._private = places.cached
            with suppress(OSError):
                places.claim(attempt)
        files = [
            (size_on_disk(path), path, attempt / path.relative_to(home))
            for home in (attempt, places.sheltered(attempt))
            for path in _entries(home)
        ]
        for size, path, named in sorted(files):  # The small ones matter most, if not all fit.
            if named.parent not in but:
                self._take_file(attempt, path, named, size, leaving_nothing)
        if not leaving_nothing:
            publish(attempt)
        for home in (places.sheltered(attempt), places.cached(attempt)):
            if home.exists():
                remove_empty(home, up_to=attempt.parent)

    def _take_file(self, attempt: Path, path: Path, named: Path, size: int, leaving_nothing: bool) -> None:
        """Move one file from `path`. `named` is the path that it has, or would have, in the run folder."""
        destination, public, holds_content = self._private(named), None, path.name not in publishable.WITHOUT_CONTENT
        if publishable.is_reducible(path.name):
            with suppress(OSError):
                public = publishable.reduced(path.name, stored := path.read_bytes())
                holds_content = public != stored
        if path.name == formats.GITIGNORE or destination == path or not (holds_content or leaving_nothing):
            return
        # The destination has the whole file, of which this is a reduced copy.
        if not holds_content and destination.exists():
            delete(path)
            return
        try:
            self._move(path, destination, size)
        except OSError as error:
            self.problem = error if os.path.lexists(path) else self.problem  # Another rank may have taken it.
            delete(path)
        else:
            if holds_content and path.name != formats.SOURCES:  # That file only points to the data.
                self.destinations.add(self._private(attempt))
        if public is not None and path == named and not leaving_nothing:
            with suppress(OSError):
                write_atomically(named, public)

    def _move(self, path: Path, destination: Path, size: int) -> None:
        places.make_private(destination.parent)
        if size > MOST_BYTES // 2 and self._private is places.cached:
            raise OSError(f"{path.name} is larger than half of the {MOST_BYTES >> 30} GB that the cache keeps")
        copied = path.stat().st_dev != destination.parent.stat().st_dev
        if copied and shutil.disk_usage(destination.parent).free < 2 * size:
            raise OSError("the disk of the cache is nearly full")
        with replacing(destination) as partial:
            shutil.move(path, partial)
            if partial.is_dir():
                delete(destination)


def publish(attempt: Path) -> None:
    """Give the run folder those files of an attempt that hold no content, from wherever they lie."""
    if places.stays_cached(attempt):
        return
    with suppress(OSError):
        RunFolder(attempt.parent).create(attempt)
        (attempt / places.NOTE).write_text(_NOTE)
        places.release(attempt)
    for home in (places.cached(attempt), places.sheltered(attempt)):
        for path in _entries(home):
            with suppress(OSError):
                _publish_file(path, attempt / path.relative_to(home), may_go=home == places.sheltered(attempt))


def _publish_file(path: Path, named: Path, *, may_go: bool) -> None:
    if path.name in publishable.WITHOUT_CONTENT:
        stored = public = path.read_bytes()
    elif publishable.is_reducible(path.name):
        public = publishable.reduced(path.name, stored := path.read_bytes()) or b""
    else:
        return
    places.make_private(named.parent)
    if may_go and public == stored:
        path.replace(named)
    elif not named.exists():
        write_atomically(named, public)


def publish_report(folder: RunFolder) -> None:
    """Write the folder's own report again, as a copy of its latest attempt's without the content."""
    for partial in folder.path.glob(f".{formats.REPORT}.{'[0-9a-f]' * 8}"):  # A run was killed as it wrote one.
        delete(partial)
    if not folder.may_hold_a_report:
        return
    own = folder.path / formats.REPORT
    reports = [own, *(attempt / formats.REPORT for attempt in folder.attempts())]
    with suppress(OSError, IndexError):
        content = publishable.reduced(formats.REPORT, [path for path in reports if path.exists()][-1].read_bytes())
        own.unlink(missing_ok=True)  # This comes first, as the disk may be full.
        if content is not None:
            write_atomically(own, content)


def run_folders_in(output: Path) -> Iterator[RunFolder]:
    """Yield the run folders below `output`, such as those of other trials, nearest first and until time runs out."""
    waiting, deadline = deque([output]), time.monotonic() + _SEARCH_SECONDS
    while waiting and time.monotonic() < deadline:
        folder, names = waiting.popleft(), []
        with suppress(OSError), os.scandir(folder) as entries:
            names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
        if folder.resolve() == places.private_records().resolve():
            continue
        if any(map(places.ATTEMPT.fullmatch, names)):
            yield RunFolder(folder)
        waiting += [folder / name for name in names if not places.ATTEMPT.fullmatch(name) and name not in _NOT_UPLOADED]


def keep_the_cap() -> None:
    """Delete the records that were used longest ago."""
    sizes = {}
    with suppress(OSError):
        sizes = {
            path: size_on_disk(path) for path in sorted(places.private_records().glob("attempt-*"), key=_last_change)
        }
    total, count = sum(sizes.values()), len(sizes)
    for attempt, size in sizes.items():
        if (total > MOST_BYTES or count > MOST_ATTEMPTS) and not living(attempt):
            delete(attempt)
            total, count = total - size, count - 1


def remove_empty(folder: Path, *, up_to: Path) -> None:
    """Remove the folders within this one and above it that hold no more than our `.gitignore`. `up_to` stays."""
    within = [Path(path) for path, _, _ in os.walk(folder, topdown=False)]
    for path in [*within, *(parent for parent in folder.parents if up_to in parent.parents)]:
        with suppress(OSError):
            if os.listdir(path) == [formats.GITIGNORE] and (path / formats.GITIGNORE).read_text() == "*\n":
                (path / formats.GITIGNORE).unlink()
            if path != up_to:
                path.rmdir()


def content_of(attempt: Path) -> list[Path]:
    """Return the files of an attempt that hold nothing but content, wherever they lie."""
    paths = [path for home in dict.fromkeys(places.candidates(attempt)) for path in _entries(home)]
    kept = {formats.GITIGNORE, *publishable.WITHOUT_CONTENT}
    return [path for path in paths if not (path.name in kept or publishable.is_reducible(path.name))]


def _entries(home: Path) -> Iterator[Path]:
    """Yield the files of an attempt and of its ranks, but no checkpoint, which is the user's."""
    with suppress(OSError):
        for path in list(home.iterdir()):
            if path.name.startswith("rank-") and path.is_dir():
                with suppress(OSError):
                    yield from list(path.iterdir())
            elif path.name != places.NOTE and not path.name.startswith(("checkpoint-", places.CLAIM, PROBE)):
                yield path


def _last_change(path: Path) -> tuple[float, str]:
    with suppress(OSError):
        return path.stat().st_mtime, path.name
    return 0, path.name
