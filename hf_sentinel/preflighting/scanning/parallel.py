"""Spreads work over the cores, with threads anywhere and with forks, which do not share the GIL, where safe."""

import io
import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import IO, TypeVar

from hf_sentinel import process
from hf_sentinel.hosts.server import exit_with_parent

T = TypeVar("T")
_MOST_THREADS, _MOST_FORKS = 8, 4


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _own_cores(ranks: int) -> int:
    """Return this rank's part of the cores. The ranks are all taken to be on this machine, unless a launcher says."""
    here = os.environ.get("LOCAL_WORLD_SIZE", "")
    return -(-_cores() // (min(int(here) or ranks, ranks) if here.isdecimal() else ranks))


def in_threads(jobs: Iterable[Callable[[], T]], ranks: int = 1) -> Generator[T, None, None]:
    """Run the jobs in threads and yield their results in order, with only a few in memory at a time."""
    threads = min(_own_cores(ranks), _MOST_THREADS)
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[T]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) > threads + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def fork_count(ranks: int = 1) -> int:
    return min(_own_cores(ranks), _MOST_FORKS)


def safe_forks() -> int:
    """Return how many processes may share a scan. A fork would inherit other threads' locks, but not the threads."""
    safe = process.can_fork() and threading.active_count() == 1 and "torch" not in sys.modules
    return fork_count() if safe else 1


def in_forks(work: Callable[[int], T], count: int, inherited: object) -> list[T]:
    """`work(0)` runs here, and each other share in a fork. Results may refer to `inherited`, which is not copied.

    A share whose fork fails in any way is done again here, so that its error is raised as usual.
    """
    with ExitStack() as cleanup:
        pipes = {}
        with suppress(OSError):
            for share in range(1, count):
                pipes[share] = _fork(work, share, inherited, cleanup)
        results = [work(0)]
        for share in range(1, count):
            try:
                results.append(_Unpickler(pipes[share], inherited).load())
            except (KeyError, EOFError, pickle.UnpicklingError):
                results.append(work(share))
        return results


def _fork(work: Callable[[int], object], share: int, inherited: object, cleanup: ExitStack) -> io.BufferedReader:
    reading, writing = os.pipe()
    pipe = cleanup.enter_context(os.fdopen(reading, "rb"))
    with os.fdopen(writing, "wb") as answer:
        if not (child := os.fork()):
            try:
                exit_with_parent()
                pipe.close()
                _ResultPickler(answer, inherited).dump(work(share))
                answer.close()
            finally:
                os._exit(0)
    cleanup.callback(_end, child)
    return pipe


def _end(child: int) -> None:
    with suppress(OSError):  # Where SIGCHLD is ignored, it has reaped itself.
        if os.waitpid(child, os.WNOHANG)[0] == 0:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


class _ResultPickler(pickle.Pickler):
    def __init__(self, file: IO[bytes], inherited: object) -> None:
        super().__init__(file)
        self._inherited = inherited

    def persistent_id(self, obj: object) -> str | None:
        return "inherited" if obj is self._inherited else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], inherited: object) -> None:
        super().__init__(file)
        self._inherited = inherited

    def persistent_load(self, pid: object) -> object:
        return self._inherited
