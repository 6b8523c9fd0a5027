"""`OUTPUT_DIR/_sentinel/`: one subfolder per attempt, and in it one per rank."""

import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from hf_sentinel.files import write_atomically
from hf_sentinel.messages import InputError
from hf_sentinel.recording.record import Record
from hf_sentinel.report import Report

NAME = "_sentinel"
KEPT_ATTEMPTS = 5
_ATTEMPT = re.compile(r"attempt-\d{8}-\d{6}-\d{6}-[0-9a-f]{4}")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    @property
    def output_dir(self) -> Path:
        """What the user gives to `diagnose` and `show`."""
        return self.path.parent if self.path.name == NAME else self.path

    @staticmethod
    def new_attempt_name() -> str:
        now = time.time()
        return (
            f"attempt-{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{int(now % 1 * 1e6):06d}-{os.urandom(2).hex()}"
        )

    def create(self, attempt: str, rank: int) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds training data.
        if not any(self.path.iterdir()):  # A `run_dir` that holds other files is not ours to hide from git.
            (self.path / ".gitignore").write_text("*\n")
        (self.path / attempt).mkdir(mode=0o700, exist_ok=True)
        (self.path / attempt / ".gitignore").write_text("*\n")
        (self.path / attempt / f"rank-{rank}").mkdir(mode=0o700)

    def attempts(self) -> list[Path]:
        """Oldest first."""
        try:
            return sorted(path for path in self.path.iterdir() if _ATTEMPT.fullmatch(path.name))
        except OSError:
            return []

    def prune(self) -> None:
        for attempt in self.attempts()[:-KEPT_ATTEMPTS]:
            with suppress(InputError):
                if any(record.alive for record in records_of(attempt)):
                    continue
            shutil.rmtree(attempt, ignore_errors=True)

    def save(self, report: Report, attempt: Path | None, *, latest: bool = True) -> None:
        """The attempt keeps its own report; the folder's is that of the latest."""
        content = report.to_json().encode()
        if attempt:
            write_atomically(attempt / "report.json", content)
        if latest:
            write_atomically(self.path / "report.json", content)


def attempt_at(path: Path) -> Path:
    """The latest attempt of an output folder or run folder, or the attempt that is named."""
    path = path.expanduser().absolute()
    if _ATTEMPT.fullmatch(path.name) and path.is_dir():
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


def records_of(attempt: Path) -> list[Record]:
    """The ranks that can be read. Raises only if none can."""
    records, problem = [], InputError(f"{attempt} is empty: the run died before it recorded anything. Run it again.")
    for path in attempt.glob("rank-*"):
        try:
            records.append(Record(path))
        except InputError as error:
            problem = error
    if not records:
        raise problem
    return sorted(records, key=lambda record: record.meta.rank)


def stored_report(folder: Path) -> Report | None:
    try:
        return Report.from_json((folder / "report.json").read_bytes())
    except (OSError, InputError):
        return None
