"""A temporary folder through which the supervisor and the processes that it starts talk."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from hf_sentinel.files import write_atomically
from hf_sentinel.report import Report

VARIABLE = "HF_SENTINEL_JOB"
_runs_begun = 0

# Python imports sitecustomize in every process. This one does nothing until transformers' Trainer is imported.
_SITECUSTOMIZE = """
import importlib.machinery, importlib.util, os, sys


class AfterTrainer:
    def find_spec(self, name, path=None, target=None):
        if name != "transformers.trainer":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_attach(module):
            execute(module)
            try:
                from hf_sentinel.integrations.attach import install

                install()
            except Exception as error:
                print(f"hf-sentinel: could not attach to {sys.executable}: {error!r}", file=sys.stderr)

        spec.loader.exec_module = execute_and_attach
        return spec


if os.environ.get("HF_SENTINEL_JOB"):
    sys.meta_path.insert(0, AfterTrainer())
others = [entry for entry in sys.path if not os.path.exists(os.path.join(entry, "sentinel-plan.json"))]
if shadowed := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
    shadowed.loader.exec_module(importlib.util.module_from_spec(shadowed))
"""


class Rerun(msgspec.Struct):
    output_dir: str
    step: int
    checkpoint: str | None


class Plan(msgspec.Struct, kw_only=True):
    """A script's runs are told apart by their order, since an output folder may be named for the time."""

    command: list[str]
    preflight_only: bool = False
    rerun: Rerun | None = None
    checkpoints: dict[int, str] = {}
    set_aside: dict[int, dict[str, dict[int, str]]] = {}
    """By run and split: each row with the reason."""


class Job:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def current(cls) -> "Job | None":
        path = os.environ.get(VARIABLE)
        return cls(Path(path)) if path and Path(path, "sentinel-plan.json").exists() else None

    def prepare(self, plan: Plan) -> dict[str, str]:
        """Get ready for one start of the command. Returns its environment."""
        write_atomically(self.path / "sentinel-plan.json", msgspec.json.encode(plan))
        (self.path / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        for note in self.path.glob("attempt-*"):
            note.unlink()
        search_path = os.pathsep.join(filter(None, [str(self.path), os.environ.get("PYTHONPATH")]))
        return os.environ | {VARIABLE: str(self.path), "PYTHONPATH": search_path}

    def plan(self) -> Plan:
        return msgspec.json.decode((self.path / "sentinel-plan.json").read_bytes(), type=Plan)

    @staticmethod
    def begin_run() -> int:
        global _runs_begun
        _runs_begun += 1
        return _runs_begun

    def register(self, attempt: Path) -> dict[str, dict[int, str]]:
        """Tell the supervisor where this run is recorded. Returns the rows that it has set aside."""
        write_atomically(self.path / attempt.name, msgspec.json.encode((_runs_begun, str(attempt))))
        return self.plan().set_aside.get(_runs_begun, {})

    def attempts(self) -> list[tuple[int, Path]]:
        """Those of the command's latest start, oldest first, each with its run's place in the script."""
        notes = [
            msgspec.json.decode(note.read_bytes(), type=tuple[int, str]) for note in sorted(self.path.glob("attempt-*"))
        ]
        return [(run, Path(attempt)) for run, attempt in notes if os.path.isdir(attempt)]

    def save_preflight(self, report: Report) -> None:
        write_atomically(self.path / "preflight.json", report.to_json().encode())

    def preflight(self) -> Report | None:
        with suppress(OSError):
            return Report.from_json((self.path / "preflight.json").read_bytes())
        return None
