"""The `sitecustomize` of a supervised command. The package never imports it.

The supervisor copies this file into the job's folder. A machine that does not have that folder finds it here.

While Transformers is being imported, any other module may be half imported too, ours included. So the hooks are
placed with the standard library alone, and hf_sentinel is imported only when the script first calls one.
"""

from __future__ import annotations  # The command's Python may be older than ours.

import functools
import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

_JOB = os.environ.get("HF_SENTINEL_JOB", "")
_PLAN = "sentinel-plan.json"
_SHIELD, _STOP = "_sentinel_shield", "stop-"
_CHILD_FAILED = ("CalledProcessError", "ChildFailedError")
_ownership: Any = None


def _host() -> str:
    return importlib.import_module("_socket").gethostname()  # `socket` takes longer, and every process comes here.


def _note(name: str, text: str) -> None:
    """Tell the supervisor, unless it has ended or its folder cannot be written to from this machine."""
    path = os.path.join(_JOB, f"{name}@{_host()}")  # NFS loses appends from two machines.
    with suppress(OSError), open(path, "a") as file:
        file.write(json.dumps(text) + "\n")


def _is_thrown_away() -> bool:
    return bool(_plan["preflight_only"] or _plan["rerun"] or _plan["rehearsal"])


def _attach(action: Callable[[ModuleType], object]) -> None:
    try:
        action(importlib.import_module("hf_sentinel.integrations.attach"))
    except Exception as error:
        problem = f"could not attach to {sys.executable}: {error!r}"
        if _is_thrown_away() or any(_plan["resumes"].values()):
            _note("refusals", problem)  # Left alone, the script would train from its beginning.
            raise SystemExit(1) from None
        print(f"hf-sentinel: {problem}", file=sys.stderr)


def _hook_trainer(module: ModuleType) -> None:
    original = module.Trainer.__init__

    @functools.wraps(original)
    def construct(self, *args, **kwargs):  # type: ignore[no-untyped-def]
        original(self, *args, **kwargs)
        _note("outputs", os.path.realpath(self.args.output_dir))
        _attach(lambda attach: attach.to_trainer(self))

    @functools.wraps(original)
    def new(cls, *args, **kwargs):  # type: ignore[no-untyped-def]
        trainer = object.__new__(cls)
        _attach(lambda attach: attach.to_new(trainer, [*args, *kwargs.values()]))
        return trainer

    module.Trainer.__init__, module.Trainer.__new__ = construct, staticmethod(new)


def _hook_arguments(module: ModuleType) -> None:
    original = module.TrainingArguments.__post_init__

    @functools.wraps(original)
    def complete(self):  # type: ignore[no-untyped-def]
        if _ownership and self.output_dir:
            _ownership.note("work", self.output_dir)
        if _is_thrown_away():
            _attach(lambda attach: attach.to_arguments(self))
        original(self)
        if os.environ.get("WORLD_SIZE", "1") != "1":
            _attach(lambda attach: attach.to_process_group())

    module.TrainingArguments.__post_init__ = complete


def _hook_optimizers(module: ModuleType) -> None:
    if _plan["rehearsal"] or _plan["preflight_only"]:
        module.register_optimizer_step_pre_hook(lambda *_: _attach(lambda attach: attach.to_update()))


_HOOKS: dict[str, Callable[[ModuleType], None]] = {
    "transformers.trainer": _hook_trainer,
    "transformers.training_args": _hook_arguments,
    "torch.optim.optimizer": _hook_optimizers,
}


class _AfterImport:
    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _HOOKS else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_hook(module: ModuleType) -> None:
                execute(module)
                _HOOKS[name](module)

            vars(spec.loader)["exec_module"] = execute_and_hook
        return spec


def _refuse(reason: str) -> NoReturn:
    _note("refusals", reason)
    os._exit(1)


def _shield_files() -> None:
    """The kernel holds the calls of the supervisor's descendants where it can. Any other process watches itself."""
    global _ownership
    _ownership = importlib.import_module(f"{_SHIELD}.ownership").Ownership(_JOB)
    _ownership.note_surroundings()
    _HOOKS["huggingface_hub.constants"] = lambda _: _ownership.note_surroundings()
    try:
        os.rmdir(os.path.join(_JOB, "is-shielded"))
    except OSError:
        _note("unshielded", sys.executable)
        shield = importlib.import_module(f"{_SHIELD}.in_python").PythonShield(_ownership, _refuse)
        _HOOKS.update({"safetensors": shield.watch_safetensors, "torch.serialization": shield.watch_torch})
        sys.addaudithook(shield.audit)


def _quieten_launchers() -> None:
    """Keep a launcher from printing a traceback for a child that Sentinel has stopped."""
    previous = sys.excepthook

    def hook(kind, error, traceback):  # type: ignore[no-untyped-def]
        is_about_a_child = kind.__name__ in _CHILD_FAILED and os.path.isdir(_JOB)
        if not (is_about_a_child and any(name.startswith(_STOP) for name in os.listdir(_JOB))):
            previous(kind, error, traceback)

    sys.excepthook = hook


def _is_ours(folder: str) -> bool:
    in_the_package = folder.endswith(os.path.join("hf_sentinel", "trainers", "startup"))
    return in_the_package or os.path.exists(os.path.join(folder, _PLAN))


def _run_shadowed_sitecustomize() -> None:
    others = [entry for entry in sys.path if not _is_ours(entry)]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _plan_beside_the_supervisor() -> Any:
    with open(os.path.join(_JOB, _PLAN), "rb") as file:
        return json.load(file)


def _plan_on_another_machine() -> Any:
    """Return None on the supervisor's own machine, where the job's folder is missing only once the job has ended."""
    host, plan = json.loads(os.environ.get("HF_SENTINEL_JOB_ELSEWHERE", "[null, null]"))
    if plan and host != _host() and plan["preflight_only"]:
        print(
            f"hf-sentinel: {_host()} does not have {_JOB}, so the command would train for real there. Set "
            "HF_SENTINEL_CACHE to a folder that the machines share.",
            file=sys.stderr,
        )
        os._exit(1)
    return plan if host != _host() else None


if __name__ == "sitecustomize":
    _has_folder = bool(_JOB) and os.path.exists(os.path.join(_JOB, _PLAN))
    if _plan := _plan_beside_the_supervisor() if _has_folder else _plan_on_another_machine():
        if _is_thrown_away():
            _shield_files()
        if _has_folder:
            _noting = importlib.import_module("_sentinel_noting")
            _noting.watch_opening()
            _HOOKS["datasets.builder"] = _noting.watch_builders
        sys.meta_path.insert(0, _AfterImport())
        _quieten_launchers()
    _run_shadowed_sitecustomize()
