"""Decides where an attempt is recorded, and what is taken out of its output folder when it ends."""

import os
import socket
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hf_sentinel.files import delete, is_like_a_disk
from hf_sentinel.recording import formats, moving, places
from hf_sentinel.recording.folder import RunFolder, living
from hf_sentinel.recording.moving import ContentMove


@dataclass(frozen=True)
class Site:
    folder: RunFolder
    output: Path | None = None
    """The user may publish this folder. It is None if it is not known."""
    passing: bool = False
    """The attempt is a lone evaluate() or predict(). Its output folder may hold a model, so the cache records it."""
    pushes: bool = False
    """Trainer uploads the output folder during the run."""
    checkpoint_bytes: int = 0
    model_bytes: int = 0
    """The script is likely to save this many bytes once the run has finished."""

    def open(self, attempt: Path) -> Path:
        """Make the folder that the attempt is written to."""
        if self.passing:
            with suppress(OSError):
                places.claim(attempt)
                return places.cached(attempt)
        home = places.sheltered(attempt) if self.passing or (self.pushes and self._is_pushed) else attempt
        # Git and the Hub would ignore the model too, if the run folder is the output folder or lies above it.
        holds_output = self.output and self.output.resolve().is_relative_to(self.folder.path.resolve())
        self.folder.create(home, hidden=not holds_output)
        if is_like_a_disk(home):
            return home
        places.keep_cached(attempt)
        with suppress(OSError):  # Another rank may have been first.
            places.make_private(attempt)
            with (attempt / places.NOTE).open("x") as note:
                note.write(f"It is in hf-sentinel's cache on {socket.gethostname()}, as this mount cannot hold it.\n")
        return places.cached(attempt)

    @property
    def _within_output(self) -> Path | None:
        """Return the run folder's path relative to the output folder, or None if it lies outside."""
        with suppress(ValueError):
            return self.output and self.folder.path.resolve().relative_to(self.output.resolve())
        return None

    @property
    def _is_pushed(self) -> bool:
        """Tell whether Trainer uploads the run folder. It leaves out only top-level names that begin with "_"."""
        return self._within_output is not None and not str(self._within_output).startswith("_")

    def clear(self, attempt: Path, at_work: Collection[Path], began: float, *, to_shelter: bool = False) -> ContentMove:
        """Take the content of every attempt that has ended out of the output folder, after a run has finished.

        `at_work` are those ranks of the attempt that have not finished, and `began` is when it started.
        """
        move = ContentMove(self.output or self.folder.path, to_shelter=to_shelter)
        found = moving.run_folders_in(self.output) if self.output else ()
        for folder in {one.path.resolve(): one for one in [*found, self.folder]}.values():
            for one in folder.attempts():
                if one == attempt:
                    move.take(one, but=at_work)
                elif _is_exposed(one) and not self._goes_on(one, began):
                    move.take(one)
            moving.publish_report(folder)
        if not to_shelter:
            moving.keep_the_cap()
        return move

    def _goes_on(self, attempt: Path, began: float) -> bool:
        """Tell whether an attempt still runs. One on another machine that has been silent since `began` does not."""
        followed = attempt.parent == self.folder.path
        return any(record.is_local or not followed or record.last_sign_of_life > began for record in living(attempt))

    def withdraw(self, attempt: Path, at_work: Collection[Path]) -> ContentMove:
        """Take the attempt's content out after a stop before step 1, and all of its files if it is alone there."""
        move, alone = ContentMove(self.output or self.folder.path), self._is_alone(attempt)
        if alone:
            delete(attempt / places.NOTE)
        move.take(attempt, but=at_work, leaving_nothing=alone)
        if alone:
            (self.folder.path / formats.REPORT).unlink(missing_ok=True)
            self.remove_if_empty()
        else:
            moving.publish_report(self.folder)
        moving.keep_the_cap()
        return move

    def remove_if_empty(self) -> None:
        top = self.output if self.output and self._within_output is not None else self.folder.path.parent
        moving.remove_empty(self.folder.path.resolve(), up_to=top.resolve())

    def _is_alone(self, attempt: Path) -> bool:
        """Tell whether the output folder would be empty without this attempt."""
        if (way := self._within_output) is None:
            return False
        above = self.folder.path.resolve().parents
        ours = {attempt.name, formats.REPORT, formats.GITIGNORE, places.SHELTER.parts[0]}
        with suppress(OSError):
            return (
                all(len(os.listdir(above[level])) == 1 for level in range(len(way.parts)))
                and self.folder.may_hold_a_report
                and set(os.listdir(self.folder.path)) <= ours
                and not any(_is_exposed(one) for one in self.folder.attempts() if one != attempt)
            )
        return False


def _is_exposed(attempt: Path) -> bool:
    return attempt.is_dir() or places.sheltered(attempt).is_dir()
