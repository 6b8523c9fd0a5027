"""Real child processes. They are forked from a server that has imported the libraries, which saves seconds each."""

import multiprocessing
import os
import socket
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import cloudpickle

from tests.support import hosts, warm_python
from tests.support.without_fork.sitecustomize import take_away_if_asked

ROOT = Path(__file__).parents[2]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preloaded", "tests.support.faults"])


def _run(pickled, environment):
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ.clear()  # The server has the variables of whichever test started it.
    os.environ.update(environment)
    take_away_if_asked()
    warm_python.use_for_workers()
    with hosts.only_the_worker() if hosts.VARIABLE in environment else nullcontext():
        cloudpickle.loads(pickled)()


def start(function, **environment):
    process = _context.Process(target=_run, args=(cloudpickle.dumps(function), {**os.environ, **environment}))
    process.start()
    return process


def finish(process, timeout=120):
    process.join(timeout)
    if process.is_alive():
        process.kill()
        raise TimeoutError("the child process hung")
    return process.exitcode


def in_child(function, **environment):
    """The exit code."""
    return finish(start(function, **environment))


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def on_two_ranks(function):
    return on_ranks(2, function)


def on_ranks(count, function, **environment):
    """Processes joined over gloo on loopback. Returns their exit codes."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    job |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    ranks = [start(function, RANK=str(rank), LOCAL_RANK=str(rank), **environment | job) for rank in range(count)]
    try:
        return [finish(rank) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def run(*command, timeout=300, **options):
    """With this environment's programs first on the path."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path} | options.pop("env", {})
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, env=env, **options)
