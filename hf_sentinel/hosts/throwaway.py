"""Running the user's code in a process that is thrown away, so that whatever it changes is changed only there.

That process is a fork. Where none can be made, `spawned.py` sends a copy of the work to a new interpreter.
"""

import gc
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn, TypeVar

from hf_sentinel import process
from hf_sentinel.hosts import spawned
from hf_sentinel.hosts.confinement import confine
from hf_sentinel.hosts.inside import (
    OutOfTime,
    Unchecked,
    enter,
    give_up,
    give_up_if_hindered,
    is_inside,
    is_the_runs_own,
    opened,
    pickled,
    send_done,
    send_results,
    threads_run_users_code,
)
from hf_sentinel.hosts.server import exit_with_parent
from hf_sentinel.messages import one_line

__all__ = [
    "OutOfTime", "Unchecked", "clock", "give_up_if_hindered", "hosting", "is_inside", "is_the_runs_own", "once",
    "pickled", "results_of",
]  # fmt: skip
T = TypeVar("T")
_to_parent: Connection | None = None


def once(work: Callable[[], T], seconds: float) -> T:
    with closing(results_of([lambda: [work()]], seconds)) as results:
        return next(results)


def results_of(
    works: Sequence[Callable[[], Iterable[T]]], seconds: float, *, each: bool = False
) -> Generator[T, None, None]:
    """Run each work on a copy of its own, and yield results as they arrive. With `each`, a result renews the time.

    Only a fork has the weights, and the global state of our own modules. Work that needs them asks `can_fork` first.
    """
    if not process.can_fork():
        yield from spawned.results_of(works, seconds, each)
        return
    deadline = time.monotonic() + seconds
    with ExitStack() as cleanup:
        running = _start(works, cleanup)
        while running:
            ready = _wait(running, deadline, seconds)
            for pipe in [pipe for pipe in running if pipe in ready]:
                kind, value = _receive(pipe, running[pipe])
                if kind == "done":
                    del running[pipe]
                else:
                    yield value
                    deadline = time.monotonic() + seconds if each else deadline


@contextmanager
def hosting(build: Callable[[], object], seconds: float) -> Iterator[Callable[..., Any]]:
    """Build an object in a fork, and yield a function that puts questions to it as `Worker.ask` does."""

    def serve() -> Iterator[object]:
        assert _to_parent
        held = build()
        yield None
        while True:
            question, arguments = _to_parent.recv()
            yield question(held, *arguments)

    def answer() -> Any:
        _wait([pipe], time.monotonic() + seconds, seconds)
        return _receive(pipe, child)[1]

    def ask(question: Callable[..., object], *arguments: object) -> Any:
        with suppress(OSError):  # Reading the answer reports a death. Writing to the dead could raise SIGPIPE.
            if not pipe.poll():
                pipe.send_bytes(pickled((question, arguments)))
        return answer()

    with ExitStack() as cleanup:
        [(pipe, child)] = _start([serve], cleanup).items()
        answer()
        yield ask


def clock() -> float:
    """Return the time, less what has been spent on starting throwaways. A fork starts at once."""
    return time.monotonic() - spawned.seconds_of_starting


def _start(works: Sequence[Callable[[], Iterable[T]]], cleanup: ExitStack) -> dict[Connection, int]:
    if not process.can_fork():
        raise Unchecked("this system cannot fork")
    try:
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        return dict(_fork(work, scratch, cleanup) for work in works)
    except OSError as error:
        raise Unchecked(f"no process could be started for it ({one_line(error)})") from None


def _wait(pipes: Iterable[Connection], deadline: float, seconds: float) -> Sequence[object]:
    if not (ready := wait(list(pipes), max(deadline - time.monotonic(), 0))):
        raise OutOfTime.after(seconds)
    return ready


def _fork(work: Callable[[], Iterable[T]], scratch: str, cleanup: ExitStack) -> tuple[Connection, int]:
    ours, theirs = Pipe()
    cleanup.enter_context(ours)
    state, threads = random.getstate(), threads_run_users_code()
    with theirs, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of forks beside threads. Here a deadlock is only a time-out.
        if not (child := os.fork()):
            random.setstate(state)  # A fork seeds it anew, and a sampler is to draw what it will draw in the run.
            _serve(work, scratch, theirs, threads)
    cleanup.callback(_end, child)
    return ours, child


def _serve(work: Callable[[], Iterable[T]], scratch: str, pipe: Connection, threads: bool) -> NoReturn:
    def results() -> Iterator[T]:
        gc.freeze()  # The finalisers of inherited garbage are the parent's to run.
        os.setsid()
        exit_with_parent()
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP's threads are gone, and would be waited for.
        with _without_the_gpu():
            confine(scratch, pipe.fileno(), give_up)
            yield from work()

    global _to_parent
    try:
        _to_parent = pipe
        enter(pipe.send_bytes, threads, is_spawned=False)
        send_results(results)
        send_done()
    finally:
        os._exit(0)


def _without_the_gpu() -> AbstractContextManager[None]:
    """Return a context in which "cuda" means the CPU, since a fork cannot use the run's GPU."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda._initialized):  # `is_initialized()` is false in any fork.
        return nullcontext()
    from hf_sentinel.hosts.own_device import cuda_as_cpu

    return cuda_as_cpu()


def _receive(pipe: Connection, child: int) -> tuple[str, Any]:
    try:
        return opened(pipe.recv_bytes())
    except (EOFError, OSError):
        raise Unchecked(f"its code ended a process of its own with {process.describe_exit(_end(child))}") from None


def _end(child: int) -> int:
    """Kill the fork and any process that it has started, and return its exit code."""
    with suppress(ChildProcessError):  # It has been ended before, or SIGCHLD is ignored.
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        for kill in (os.killpg, os.kill):
            with suppress(OSError):
                kill(child, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return 0
