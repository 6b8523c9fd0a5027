"""The child's side of `Worker`.

On Linux this process only imports the libraries and then forks one session at a time, so a session that
segfaults costs a fork and not another import. Elsewhere forking is unsafe, and it is the session itself.
"""

import gc
import os
import pickle
import pkgutil
import shutil
import signal
import sys
import threading
import time
import traceback
import warnings
from contextlib import ExitStack, suppress
from typing import IO, NoReturn

import psutil

from hf_sentinel import process
from hf_sentinel.messages import InputError, one_line

scratch_folders: set[str] = set()
"""These are deleted if the process that asks dies before it has done so, since they may hold its rows."""


def begin() -> tuple[IO[bytes], IO[bytes]]:
    """Return the streams of requests and replies, which nothing else in this process can then reach."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # The user's code may print.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    warnings.simplefilter("ignore")
    vars(sys)["modules"].update(dict.fromkeys(sys.argv[3:]))  # Importing one would run the user's training again.
    if process.can_fork():
        exit_with_parent()
    else:
        threading.Thread(target=_exit_after, args=[psutil.Process(int(sys.argv[2]))], daemon=True).start()
    return requests, replies


def main() -> None:
    requests, replies = begin()
    if not process.can_fork():
        _serve(requests, replies, receive(requests))
    _preload()
    while True:
        first = receive(requests)
        if not (session := os.fork()):
            exit_with_parent()
            _serve(requests, replies, first)
        reply(replies, "died", os.waitstatus_to_exitcode(os.waitpid(session, 0)[1]))


def _preload() -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Probes are meant to crash.
    gc.disable()
    with suppress(Exception):  # A broken library is reported by the session that needs it.
        import transformers.modeling_utils
        import transformers.trainer  # noqa: F401
    gc.freeze()
    gc.enable()


def exit_with_parent() -> None:
    import ctypes

    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG works even while native code spins.


def _exit_after(asker: psutil.Process) -> None:
    """Watch the process that asks. On Windows the parent may be a launcher, and its id outlives it."""
    while process.running(asker.pid, asker.create_time()):
        time.sleep(0.5)
    _leave(1)


def _leave(code: int) -> NoReturn:
    for folder in scratch_folders:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(code)


def receive(requests: IO[bytes]) -> bytes:
    try:
        return pickle.load(requests)
    except (EOFError, pickle.UnpicklingError):
        _leave(0)


def reply(replies: IO[bytes], kind: str, value: object) -> None:
    replies.write(pickle.dumps((kind, value)))
    replies.flush()


def _serve(requests: IO[bytes], replies: IO[bytes], message: bytes) -> None:
    held, surroundings = list[object](), ExitStack()
    while True:
        try:
            folder, action, function, arguments = pickle.loads(message)
            if action == "exit":
                os._exit(0)
            if action == "host":
                os.chdir(folder)
                if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
                    from hf_sentinel.hosts.own_device import cuda_as_cpu

                    surroundings.enter_context(cuda_as_cpu())
            function = pkgutil.resolve_name(function) if isinstance(function, str) else function
            if action == "host":
                held = [function(*arguments)] if function else []
            reply(replies, "result", function(*held, *arguments) if action == "ask" else None)
        except InputError as error:
            reply(replies, "refused", str(error))
        except BaseException as error:
            traceback.print_exc()
            reply(replies, "error", one_line(error))
        message = receive(requests)
