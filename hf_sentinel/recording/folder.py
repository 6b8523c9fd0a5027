"""Manages `OUTPUT_DIR/_sentinel/`, which has a folder for each attempt, and in that a folder for each rank."""

import copy
import os
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hf_sentinel.files import write_atomically
from hf_sentinel.messages import InputError, first_line, printable
from hf_sentinel.recording import formats, places
from hf_sentinel.recording.record import Record
from hf_sentinel.report import Report, secrets

NAME = "_sentinel"
KEPT_ATTEMPTS = 5
_OUR_REPORT = re.compile(rb'\{\s*"schema":\s*\d+,\s*"ok":')


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    @property
    def output_dir(self) -> Path:
        """Return the folder that the user gives to `diagnose` and `show`."""
        return self.path.parent if self.path.name == NAME else self.path

    @staticmethod
    def new_attempt_name() -> str:
        now = time.time()
        return (
            f"attempt-{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{int(now % 1 * 1e6):06d}-{os.urandom(2).hex()}"
        )

    @property
    def may_hold_a_report(self) -> bool:
        """Tell whether `report.json` is ours to write. A `run_dir` may have one of the user's, which must stay."""
        with suppress(OSError), (self.path / formats.REPORT).open("rb") as file:
            return self.path.name == NAME or _OUR_REPORT.match(file.read(64)) is not None
        return True

    def create(self, home: Path, *, hidden: bool = False) -> None:
        """Make the run folder, and in it the `home` of an attempt. With `hidden`, git ignores a new run folder."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds training data.
        if (hidden or self.path.name == NAME) and not any(self.path.iterdir()):
            _hide_from_git(self.path)
        places.make_private(home)
        _hide_from_git(home)

    def attempts(self) -> list[Path]:
        """Return the attempts, oldest first, by their paths in this folder. `places` tells where each really lies."""
        names: set[str] = set()
        for folder in (self.path, self.path / places.SHELTER):
            with suppress(OSError):
                names.update(filter(places.ATTEMPT.fullmatch, os.listdir(folder)))
        with suppress(OSError):
            names.update(places.claimed(self.path))
        return [self.path / name for name in sorted(names)]

    def prune(self) -> None:
        """Delete old attempts, except those that still run or hold a checkpoint, which is the user's."""
        for attempt in self.attempts()[:-KEPT_ATTEMPTS]:
            if not (living(attempt) or any(attempt.glob("checkpoint-*"))):
                for home in places.candidates(attempt):
                    shutil.rmtree(home, ignore_errors=True)

    def save(self, report: Report, attempt: Path, *, latest: bool = True) -> Path:
        """Save a report as the attempt's and, if `latest`, as the folder's. Return where it can be read whole."""
        report = copy.copy(report)
        report.rewrite(secrets.removed)
        whole = places.for_content(attempt, formats.REPORT)
        write_atomically(whole, report.to_json().encode())
        copies = [self.path / formats.REPORT] * (latest and self.may_hold_a_report)
        if whole.parent != attempt:
            report = report.without_content()
            copies = (
                [attempt / formats.REPORT, *copies] if attempt.is_dir() and not places.stays_cached(attempt) else []
            )
        for path in copies:
            write_atomically(path, report.to_json().encode())
        return copies[-1] if copies and whole.parent == attempt else whole

    def save_aside(self, report: Report) -> Path:
        """Keep a report in the cache, as the latest attempt of this folder. The folder is neither made nor changed."""
        places.claim(attempt := self.path / self.new_attempt_name())
        return self.save(report, attempt)


def _hide_from_git(folder: Path) -> None:
    with suppress(FileExistsError, PermissionError), (folder / formats.GITIGNORE).open("x") as file:
        file.write("*\n")  # An object store may refuse this while another rank does the same.


def attempt_at(path: Path) -> Path:
    """Return the latest attempt of an output folder or run folder, or the attempt that is named."""
    path = path.expanduser().absolute()
    if places.ATTEMPT.fullmatch(path.name) and places.exists(path):
        return path
    for folder in (path / NAME, path):
        if attempts := RunFolder(folder).attempts():
            return attempts[-1]
    if not os.path.exists(path):
        raise InputError(f"{path} does not exist. Give the run's output_dir.")
    raise InputError(
        f"{path} holds no record of a run that can be read. Train with callbacks=[Sentinel()], then give that "
        "output_dir."
    )


def attempts_at(paths: Sequence[Path]) -> list[Path]:
    """Return the attempt of each folder, given that they are the folders of one run from several machines."""
    attempts = list(dict.fromkeys(map(attempt_at, paths)))
    if other := next((one for one in attempts if one.name != attempts[0].name), None):
        raise InputError(
            f"{attempts[0]} and {other} are of different runs. Give the folders that the machines of one run wrote, or "
            "the attempt of the same name in each."
        )
    return attempts


def records_of(attempt: Path, *copies: Path) -> list[Record]:
    """Return the records of the ranks that can be read, and raise only if none can. `copies` are other machines'."""
    records: dict[str, Record] = {}
    problem = InputError(f"{attempt} is empty: the run died before it recorded anything. Run it again.")
    for path in (path for one in (attempt, *copies) for path in places.matching(one, "rank-*")):
        try:
            records[path.name] = records.get(path.name) or Record(path)
        except InputError as error:
            problem = error
    if not records:
        with suppress(OSError):
            where = printable(first_line((attempt / places.NOTE).read_text(errors="replace")))
            problem = InputError(f"{attempt} has no record on this machine. {where} Run this command there.")
        raise problem
    return sorted(records.values(), key=lambda record: record.meta.rank)


def living(attempt: Path) -> list[Record]:
    with suppress(InputError):
        return [record for record in records_of(attempt) if record.alive]
    return []


def stored_report(attempt: Path) -> Report | None:
    try:
        return Report.from_json(places.found(attempt / formats.REPORT).read_bytes())
    except (OSError, InputError):
        return None
