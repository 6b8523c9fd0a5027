"""A throwaway where there is no fork: a new interpreter that is sent a copy of the work.

Importing the libraries takes seconds, so one interpreter serves one question after another, each on a fresh copy. It
ends when it has been idle for a minute. Unlike a DataLoader's worker, it never imports the user's script.
"""

import csv
import functools
import gc
import importlib
import locale
import os
import pickle
import random
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any, NamedTuple, TypeVar

from hf_sentinel import process
from hf_sentinel.hosts import inside, libraries, parcel, server
from hf_sentinel.hosts.confinement import confine, use_scratch
from hf_sentinel.hosts.inside import OutOfTime, Unchecked
from hf_sentinel.hosts.worker import Interpreter, WorkerDied, environment_of_a_child
from hf_sentinel.messages import one_line
from hf_sentinel.patches import Patches
from hf_sentinel.report import secrets

T = TypeVar("T")
_IDLE_SECONDS, _START_SECONDS, _SECONDS_TO_STOP = 60, 180, 2
_PRELOADED = ("numpy", "torch", "datasets", "transformers.trainer")
_idle: list["_Spawned"] = []
seconds_of_starting = 0.0
"""The time that this process has spent on starting interpreters and sending them copies."""


class _Delivery(NamedTuple):
    """Where the work is, and as much of the asking process as no object holds."""

    parcel: str
    scratch: str
    folder: str
    path: list[str]
    environment: dict[str, str]
    preloaded: list[str]
    changes: dict[str, libraries.Changes]
    secrets: set[str]
    users_threads_run: bool


def results_of(works: Sequence[Callable[[], Iterable[T]]], seconds: float, each: bool) -> Generator[T, None, None]:
    """Run the works one after another. The time for starting each does not count."""
    left, spawned = seconds, None
    try:
        for work in works:
            spawned = spawned or _available()
            spawned.begin(work)
            deadline = time.monotonic() + left
            while (message := spawned.receive(deadline, seconds))[0] != "done":
                yield message[1]
                deadline = time.monotonic() + seconds if each else deadline
            left = deadline - time.monotonic()
    except OSError as error:
        raise Unchecked(f"no process could be started for it ({one_line(error)})") from None
    finally:
        if spawned:
            spawned.release()


def _available() -> "_Spawned":
    with suppress(IndexError):
        while not (spawned := _idle.pop()).is_usable:
            spawned.stop()
        return spawned
    return _Spawned()


class _Spawned:
    def __init__(self) -> None:
        self._interpreter = Interpreter(False, __name__)
        self._scratch = self._interpreter.scratch
        self._parcel = os.path.join(self._scratch, "parcel")
        self._is_busy, self._last_used = False, time.monotonic()
        self.stop = weakref.finalize(self, self._interpreter.stop)

    @property
    def is_usable(self) -> bool:
        return self._interpreter.alive and time.monotonic() - self._last_used < _IDLE_SECONDS / 2

    def begin(self, work: Callable[[], Iterable[object]]) -> None:
        global seconds_of_starting
        started = time.monotonic()
        try:
            self._pack(work)
            request = _Delivery(
                self._parcel, self._scratch, os.getcwd(), list(sys.path), environment_of_a_child(False),
                [name for name in _PRELOADED if name in sys.modules], libraries.changes_by_module(), secrets.known,
                inside.threads_run_users_code(),
            )  # fmt: skip
            self._is_busy = True
            self._interpreter.send(request)
            self.receive(time.monotonic() + _START_SECONDS, _START_SECONDS)
        finally:
            seconds_of_starting += time.monotonic() - started

    def _pack(self, work: object) -> None:
        try:
            parcel.pack((work, _global_state()), self._parcel)
        except Unchecked:
            raise
        except Exception as error:
            raise Unchecked(f"it cannot be copied into another process ({type(error).__name__})") from None

    def receive(self, deadline: float, seconds: float) -> tuple[str, Any]:
        try:
            kind, value = self._interpreter.receive(max(deadline - time.monotonic(), 0))
        except WorkerDied as error:
            self.stop()
            if error.failure.kind == "hang":
                raise OutOfTime.after(seconds) from None
            raise Unchecked("its code used up the free memory, in a process of its own") from None
        if kind == "died":
            raise Unchecked(f"its code ended a process of its own with {process.describe_exit(value)}")
        message = inside.opened(value)
        if message[0] == "done":
            self._is_busy, self._last_used = False, time.monotonic()
        return message

    def release(self) -> None:
        """Keep the interpreter for the next question if its work ends soon. Deleting the parcel asks it to."""
        with suppress(OSError):
            os.remove(self._parcel)
        deadline = time.monotonic() + _SECONDS_TO_STOP
        with suppress(Unchecked):
            while self._is_busy and self._interpreter.alive:
                self.receive(deadline, _SECONDS_TO_STOP)
        if self._is_busy or _idle:
            self.stop()
        else:
            _idle.append(self)


def _global_state() -> list[tuple[Callable[[Any], object], object]]:
    """Return the random states and the interpreter's settings, each with the function that sets it."""
    found: list[tuple[Callable[[Any], object], object]] = [
        (_set_random, random.getstate()),
        (functools.partial(setattr, sys, "argv"), sys.argv),
        (functools.partial(locale.setlocale, locale.LC_ALL), locale.setlocale(locale.LC_ALL)),
        (sys.setrecursionlimit, sys.getrecursionlimit()),
        (csv.field_size_limit, csv.field_size_limit()),
    ]
    if numpy := sys.modules.get("numpy"):
        found += [(_set_numpy, numpy.random.get_state())]
    if torch := sys.modules.get("torch"):
        found += [(_set_torch, (torch.get_rng_state().numpy(), torch.get_default_dtype()))]
    return found


# What follows runs in the spawned interpreter.


def _set_random(state: Any) -> None:
    random.setstate(state)


def _set_numpy(state: object) -> None:
    sys.modules["numpy"].random.set_state(state)


def _set_torch(state: tuple[Any, object]) -> None:
    torch = sys.modules["torch"]
    torch.set_rng_state(torch.from_numpy(state[0].copy()))
    torch.set_default_dtype(state[1])
    torch.set_num_threads(1)
    vars(torch.utils.data._utils.worker)["_worker_info"] = None  # An earlier work may have acted as a worker.


def main() -> None:
    requests, replies = server.begin()
    imports, request, own_main = _Imports(), None, sys.modules["__main__"]
    sys.meta_path.insert(0, imports)
    while True:
        (idle := threading.Timer(_IDLE_SECONDS, os._exit, [0])).start()
        is_first, request = request is None, pickle.loads(server.receive(requests))
        idle.cancel()
        server.scratch_folders.add(request.scratch)
        inside.enter(functools.partial(server.reply, replies, "message"), request.users_threads_run, is_spawned=True)
        with Patches() as patches:
            inside.send_results(functools.partial(_results, request, is_first, imports, patches))
        imports.on_import, sys.modules["__main__"] = lambda _: None, own_main
        gc.collect()  # Windows cannot delete a file or folder that this process still uses.
        os.chdir(os.path.dirname(request.scratch))
        inside.send_done()


def _results(request: _Delivery, is_first: bool, imports: "_Imports", patches: Patches) -> Iterator[object]:
    """Yield None once the work is loaded, and then its results for as long as they are wanted."""
    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.environment)
    sys.path[:] = request.path
    secrets.known.update(request.secrets)
    for name in request.preloaded:
        importlib.import_module(name)
    if is_first:
        gc.freeze()
        confine(request.scratch, None, inside.give_up)
    use_scratch(request.scratch)
    _map_each_file_once(patches)
    with open(request.parcel, "rb") as file:
        (work, state), sys.modules["__main__"] = pickle.load(file)
    imports.on_import = lambda name: _match_the_run(name, request.changes, patches)
    for name in request.changes.keys() & sys.modules.keys():
        imports.on_import(name)
    for restore, value in state:
        restore(value)
    yield None
    for result in work():
        yield result
        if not os.path.exists(request.parcel):
            return


def _map_each_file_once(patches: Patches) -> None:
    """Have the views of an Arrow file share their memory as they do in the run, since their rows are matched by it."""
    name, tables = "_memory_mapped_arrow_table_from_file", sys.modules.get("datasets.table")
    if hasattr(tables, name):
        patches.set(tables, name, functools.cache(getattr(tables, name)))


def _match_the_run(name: str, changes: dict[str, libraries.Changes], patches: Patches) -> None:
    """Give a module the run's settings, and make each place that the run has patched end this process if it is used."""
    if name not in changes:
        return
    module, wanted = sys.modules[name], changes[name]
    own = libraries.changes_in(module)
    for setting, value in wanted.settings.items():
        if own.settings.get(setting, value) != value:
            patches.set(module, setting, value)
    for (kind, member), packages in wanted.strangers.items():
        owner = vars(module).get(kind) if kind else module
        if own.strangers.get((kind, member)) != packages and isinstance(owner, type | types.ModuleType):
            place = ".".join(filter(None, [kind or name, member]))
            with suppress(TypeError, AttributeError):
                patches.set(owner, member, parcel.Missing(f"the run has patched {place}, which another process lacks"))


class _Imports:
    """Refuses the user's own files, whose top level may train or write, and tells of each library that is imported."""

    on_import: Callable[[str], None] = staticmethod(lambda _: None)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        finders = (one for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and isinstance(spec.loader, SourceFileLoader):
            execute = spec.loader.exec_module

            def checked(module: types.ModuleType) -> None:
                if libraries.is_users_file(name, spec.origin):
                    inside.give_up(f"its code imports your module {name}, which would run that file a second time")
                execute(module)
                self.on_import(name)

            vars(spec.loader)["exec_module"] = checked
        return spec
