"""A temporary folder through which the supervisor and the processes that it starts talk."""

import json
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import msgspec

from hf_sentinel.files import cache_dir, delete, is_like_a_disk, write_atomically
from hf_sentinel.messages import log, printable
from hf_sentinel.recording import slurm
from hf_sentinel.recording.formats import SlurmRun
from hf_sentinel.recording.places import exists
from hf_sentinel.rehearsal.progress import Rehearsal
from hf_sentinel.report import Report
from hf_sentinel.rows import noting
from hf_sentinel.supervisor.shield.ownership import Ownership

VARIABLE = "HF_SENTINEL_JOB"
_ELSEWHERE = "HF_SENTINEL_JOB_ELSEWHERE"
"""This variable has the supervisor's host, and the plan for a machine that does not have the job's folder."""
_STARTUP = Path(__file__).parents[1] / "trainers" / "startup" / "sitecustomize.py"
_SHIELD = Path(__file__).with_name("shield")
# The start-up file uses these names too.
_PLAN, _OUTPUTS, _REFUSALS, _UNSHIELDED = "sentinel-plan.json", "outputs", "refusals", "unshielded"
_SHIELD_COPY, _STOP = "_sentinel_shield", "stop-"
_PREFLIGHT = "preflight-{}.json"
_runs_begun = 0
_output: str | None = None
_agreed: dict[str, dict[int, str]] | None = None


class Rerun(msgspec.Struct):
    output_dir: str
    step: int
    checkpoint: str | None


class Resume(msgspec.Struct):
    checkpoint: str
    step: int
    run: int | None
    """The failed run's place in the script, which identifies it if its output folder is named for the time."""


class Plan(msgspec.Struct, kw_only=True):
    command: list[str]
    environment: dict[str, str] = {}
    preflight_only: bool = False
    rerun: Rerun | None = None
    rehearsal: Rehearsal | None = None
    may_restart: bool = False
    is_restart: bool = False
    objection: str | None = None
    """The command is started only to tell the ranks of other supervisors why the job ends."""
    resumes: dict[str, Resume | None] = {}
    """Where each run resumes, by output folder. None lets the run begin as its script says."""
    set_aside: dict[int, dict[str, dict[int, str]]] = {}
    """The rows to leave out with their reasons, by the run's place in the script and by split."""
    prints_reports: bool = True
    """The supervisor prints the report of a failure once the command has ended, so the command does not."""

    @property
    def is_thrown_away(self) -> bool:
        return bool(self.preflight_only or self.rerun or self.rehearsal)

    @property
    def requeued(self) -> SlurmRun | None:
        """Return the Slurm job of this process if it has been requeued, which counts as a restart."""
        run = slurm.this_run() if self.may_restart else None
        return run if run and run.requeues else None

    @property
    def begins_again(self) -> bool:
        return self.is_restart or self.requeued is not None


class Registered(NamedTuple):
    run: int
    attempt: Path
    output: str | None
    """The output folder, if the run is one that a restart can resume."""


class Job:
    def __init__(self, path: Path, plan_elsewhere: Plan | None = None) -> None:
        self.path, self._plan_elsewhere = path, plan_elsewhere

    @classmethod
    @contextmanager
    def new(cls) -> Iterator["Job"]:
        try:
            folder = _new_folder(_shared_place())
        except OSError:  # A home on a cluster is often read-only, or over its quota.
            folder = _new_folder(None)
        try:
            yield cls(folder)
        finally:
            Ownership(str(folder)).remove_what_was_made()
            delete(folder)

    @classmethod
    def current(cls) -> "Job | None":
        if not (path := os.environ.get(VARIABLE)):
            return None
        if Path(path, _PLAN).exists():
            return cls(Path(path))
        host, plan = msgspec.json.decode(os.environ.get(_ELSEWHERE, '["", null]'), type=tuple[str, Plan | None])
        return cls(Path(path), plan) if plan and host != socket.gethostname() else None

    @property
    def name(self) -> str:
        return self.path.name

    def prepare(self, plan: Plan) -> dict[str, str]:
        """Get ready for one start of the command. Returns its environment."""
        write_atomically(self.path / _PLAN, msgspec.json.encode(plan))
        for note in [*self.path.glob("attempt-*"), *self.path.glob("taken-*"), *self.path.glob(f"{_STOP}*")]:
            note.unlink()
        search_path = os.pathsep.join(filter(None, [str(self.path), str(_STARTUP.parent), os.getenv("PYTHONPATH")]))
        short = Plan(
            command=[], preflight_only=plan.is_thrown_away, may_restart=plan.may_restart, is_restart=plan.is_restart,
            prints_reports=False,
        )  # fmt: skip
        elsewhere = msgspec.json.encode((socket.gethostname(), short)).decode()
        ours = {VARIABLE: str(self.path), _ELSEWHERE: elsewhere, "PYTHONPATH": search_path}
        return os.environ | plan.environment | ours

    def plan(self) -> Plan:
        return self._plan_elsewhere or msgspec.json.decode((self.path / _PLAN).read_bytes(), type=Plan)

    @staticmethod
    def begin_run(output: str | None = None) -> int:
        global _runs_begun, _output
        _runs_begun, _output = _runs_begun + 1, output
        return _runs_begun

    @staticmethod
    def restart_run(set_aside: dict[str, dict[int, str]]) -> None:
        """Note that the ranks have settled where this run begins, and which rows it leaves out."""
        global _agreed
        _agreed = set_aside

    @staticmethod
    def is_run_restarted() -> bool:
        return _agreed is not None

    @staticmethod
    def end_run() -> None:
        """Note that `train()` has returned, so that nothing recorded later counts as the run that can be resumed."""
        global _output, _agreed
        _output = _agreed = None

    def take_resume(self, run: int, output: str, rank: int) -> Resume | None:
        """Return where this run resumes. A rank gets each answer once, as a later run may share its folder or place."""
        resumes = self.plan().resumes
        for number, (folder, resume) in enumerate(resumes.items()):
            if resume and (folder == output or (output not in resumes and resume.run == run)):
                with suppress(FileExistsError):
                    (self.path / f"taken-{number}-{rank}").touch(exist_ok=False)
                    return resume
        return None

    def register(self, attempt: Path) -> dict[str, dict[int, str]]:
        """Tell the supervisor where this run is recorded. Returns the rows that it has set aside."""
        if not self._plan_elsewhere:
            write_atomically(self.path / attempt.name, msgspec.json.encode((_runs_begun, str(attempt), _output)))
        return _agreed or self.plan().set_aside.get(_runs_begun, {})

    def attempts(self) -> list[Registered]:
        """Return the attempts of the command's latest start, oldest first."""
        notes = [json.loads(note.read_bytes()) for note in sorted(self.path.glob("attempt-*"))]
        return [Registered(run, Path(attempt), output) for run, attempt, output in notes if exists(Path(attempt))]

    def outputs(self) -> list[str]:
        """Return the output folder of every Trainer that the command has made, even if Sentinel could not attach."""
        return self._lines(_OUTPUTS)

    def refuse(self, reason: str) -> NoReturn:
        """End this process, which cannot do what the plan asks, and the job with it."""
        self.note_refusal(reason)
        raise SystemExit(1)

    def note_refusal(self, reason: str) -> None:
        if self._plan_elsewhere:
            log.error("%s", printable(reason))
            return
        with open(self.path / f"{_REFUSALS}@{socket.gethostname()}", "a") as file:
            file.write(json.dumps(reason) + "\n")

    def refusal(self) -> str | None:
        return next(iter(self._lines(_REFUSALS)), None)

    @property
    def was_unshielded(self) -> bool:
        """Whether a Python process had to watch its own writes, since the kernel did not hold them."""
        return bool(self._lines(_UNSHIELDED))

    def _lines(self, name: str) -> list[str]:
        notes = sorted(self.path.glob(f"{name}@*"))
        return [json.loads(line) for note in notes for line in note.read_text().splitlines()]

    def save_stop(self, attempt: str, report: Report) -> None:
        write_atomically(self.path / f"{_STOP}{attempt}.json", report.to_json().encode())

    def stops(self) -> dict[str, Report]:
        """Return the reports with which processes have ended, by the name of the attempt or "" for none."""
        paths = sorted(self.path.glob(f"{_STOP}*.json"))
        return {path.stem.removeprefix(_STOP): Report.from_json(path.read_bytes()) for path in paths}

    def save_preflight(self, report: Report, *, is_first_rank: bool) -> None:
        write_atomically(self.path / _PREFLIGHT.format(is_first_rank), report.to_json().encode())

    def preflight(self, *, of_first_rank: bool) -> Report | None:
        with suppress(OSError):
            return Report.from_json((self.path / _PREFLIGHT.format(of_first_rank)).read_bytes())
        return None


def _new_folder(place: Path | None) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="hf-sentinel-job-", dir=place))
    try:
        shutil.copyfile(_STARTUP, folder / _STARTUP.name)  # Python imports it in every process.
        shutil.copyfile(noting.__file__, folder / f"{noting.COPY}.py")
        (folder / _SHIELD_COPY).mkdir()
        for name in ("__init__.py", "ownership.py", "in_python.py"):
            shutil.copyfile(_SHIELD / name, folder / _SHIELD_COPY / name)
    except OSError:
        delete(folder)
        raise
    return folder


def _shared_place() -> Path | None:
    """Return a folder that the machines of a cluster are likely to share, or None for the temporary folder."""
    if not shutil.which("srun") or os.pathsep in str(place := cache_dir().absolute() / "jobs"):
        return None
    place.mkdir(mode=0o700, parents=True, exist_ok=True)
    return place if is_like_a_disk(place) else None
