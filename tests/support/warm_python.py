"""Probe workers that start in milliseconds, as forks of one process that has imported the libraries.

Sentinel starts a small stand-in in place of the worker's interpreter. The stand-in hands its streams, environment and
arguments to the server, which runs them in a fork. Each of the two ends when the other does. This file is both
programs, and it imports only the standard library at the top so that the stand-in starts quickly.
"""

import os
import pickle
import socket
import sys

VARIABLE = "TESTS_WARM_PYTHON"
"""The server's socket. Where it is empty, workers are new interpreters."""
_READ_ON_IMPORT = {"TORCHDYNAMO_DISABLE": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def start_server(folder):
    """Returns its process. It imports nothing until the first worker is asked for."""
    import subprocess

    os.environ[VARIABLE] = os.path.join(folder, "warm-python")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(os.environ[VARIABLE])
        listener.listen()
        start = f"from {__name__} import _serve; _serve({listener.fileno()})"
        return subprocess.Popen(
            [sys.executable, "-P", "-c", start], env=os.environ | _READ_ON_IMPORT, pass_fds=[listener.fileno()]
        )


def use_for_workers():
    import subprocess
    from types import SimpleNamespace

    from hf_sentinel.hosts import worker

    def start(command, *, env, **options):
        if env.get(VARIABLE) and env.get("CUDA_VISIBLE_DEVICES") == "":
            command = [sys.executable, "-I", "-S", __file__, *command[command.index("-c") + 1 :]]
        return subprocess.Popen(command, env=env, **options)

    worker.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": start})


def _stand_in():
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ[VARIABLE])
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(pickle.dumps((sys.argv[1:], dict(os.environ), os.getcwd())))
        code = int(server.recv(16) or 1)
    if code < 0:
        os.kill(os.getpid(), -code)
    os._exit(code)


def _serve(descriptor):
    import signal

    from hf_sentinel.hosts.server import exit_with_parent

    exit_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    listener = socket.socket(fileno=descriptor)
    client, _ = listener.accept()
    import tests.support.preloaded  # noqa: F401

    forks = []
    while True:
        if not (fork := os.fork()):
            listener.close()
            _attend(client)
        client.close()
        forks = [one for one in [*forks, fork] if not os.waitpid(one, os.WNOHANG)[0]]
        client, _ = listener.accept()


def _attend(client):
    """Run the client's program in a fork, and tell the client how it ended. A worker dies with its parent."""
    import threading

    from tests.support.without_fork.sitecustomize import take_away_if_asked

    try:
        _, streams, _, _ = socket.recv_fds(client, 1, 3)
        (code, *arguments), environment, folder = pickle.load(client.makefile("rb"))
        if program := os.fork():
            threading.Thread(target=lambda: (client.recv(1), os._exit(0))).start()
            client.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]))
            return
        client.close()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
        take_away_if_asked()
        sys.argv = ["-c", *arguments]
        exec(code, vars(sys.modules["__main__"]))
    finally:
        os._exit(1)


if __name__ == "__main__":
    _stand_in()
