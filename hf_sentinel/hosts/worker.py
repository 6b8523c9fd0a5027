"""A new interpreter that answers questions, and may crash, hang or swell without harm to the process that asks."""

import os
import pickle
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Self

import psutil

from hf_sentinel import process
from hf_sentinel.failure import Failure
from hf_sentinel.hosts import server
from hf_sentinel.hosts.confinement import confine
from hf_sentinel.hosts.inside import Unchecked
from hf_sentinel.hosts.libraries import users_modules_still_running
from hf_sentinel.messages import InputError

# With these the child would try to join the user's job, or attach to its supervisor.
JOB_VARIABLES = (
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_", "PMI_",
    "OMPI_", "MV2_", "MPI_", "ACCELERATE_", "FSDP_", "DEEPSPEED_", "PARALLELISM_CONFIG_", "HF_SENTINEL_JOB",
)  # fmt: skip
_MEMORY_SHARE = 0.8
_idle: list["Interpreter"] | None = None
_Reply = tuple[str, Any]
"""The kind of a reply, and its result, exit code or message."""
Function = Callable[..., object] | str
"""A module's function, or "module:function" for one that only the worker is to import."""


class WorkerDied(Unchecked):
    """The child crashed, or was ended for taking too much time or memory."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure))
        self.failure = failure


@contextmanager
def kept_warm() -> Iterator[None]:
    """Within this block workers share one interpreter, and so pay for importing torch and transformers once."""
    global _idle
    if _idle is not None:
        yield
        return
    _idle = []
    try:
        yield
    finally:
        servers, _idle = _idle, None
        for interpreter in servers:
            interpreter.stop()


class Worker:
    """Holds the object that `build(*arguments)` returns. After a death, the next question builds it afresh."""

    def __init__(
        self, build: Function | None = None, *arguments: object, gpu: bool = False, replaces_a_fork: bool = False
    ) -> None:
        """A worker that `replaces_a_fork` is confined as one is, and leaves its object to the next with its recipe."""
        self._recipe = (build, arguments)
        self._gpu, self._replaces_a_fork = gpu, replaces_a_fork
        self._server: Interpreter | None = None
        self._hosting = False

    def ask(self, question: Function, *arguments: object, seconds: float) -> Any:
        """Return `question(held, *arguments)`, or `question(*arguments)` if the worker holds nothing.

        An `InputError` is raised again here. Any other exception in the worker becomes `Unchecked`.
        """
        self.start(seconds)
        return self._exchange(("ask", question, arguments), seconds)

    def start(self, timeout: float) -> None:
        if self._hosting:
            return
        if not (self._server and self._server.alive):
            warm = _idle.pop() if _idle and not self._gpu else None
            if warm and warm.alive and warm.recipe:
                left, warm.recipe = warm.recipe, ()
                if list(map(id, left)) == list(map(id, self._ingredients)):
                    self._server, self._hosting = warm, True
                    return
                warm.stop()
            self._server = warm if warm and warm.alive else Interpreter(self._gpu)
        try:
            build, arguments = self._recipe
            if self._replaces_a_fork:
                build, arguments = _confined, (self._server.scratch, build, *arguments)
            self._exchange(("host", build, arguments), timeout)
        except (Unchecked, InputError) as error:
            if not isinstance(error, WorkerDied):
                self._end_session()
            raise
        self._hosting = True

    @property
    def _ingredients(self) -> tuple[object, ...]:
        return self._recipe[0], *self._recipe[1]

    def reset(self) -> None:
        """Forget the hosted object, and whatever it did to its process."""
        if self._hosting:
            self._end_session()

    def _end_session(self) -> None:
        with suppress(WorkerDied):
            self._exchange(("exit", None, ()), 10)

    def _exchange(self, request: tuple[str, Function | None, tuple[object, ...]], timeout: float) -> object:
        assert self._server
        try:
            self._server.send((os.getcwd(), *request))
            kind, value = self._server.receive(timeout)
        except BaseException:
            self._hosting = False
            self._server.stop()
            raise
        if kind == "died":
            self._hosting = False
            name = process.fatal_signal(value)
            crashed = name not in (None, "SIGKILL", "SIGTERM")
            raise WorkerDied(Failure(kind="signal" if crashed else "killed", type=name or f"exit code {value}"))
        if kind != "result":
            raise (InputError if kind == "refused" else Unchecked)(value)
        return value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._server and _idle is not None and not self._gpu:
            if self._replaces_a_fork and self._hosting:
                self._server.recipe = self._ingredients
            else:
                self.reset()
        if self._server and self._server.alive and _idle is not None and not self._gpu:
            _idle.append(self._server)
        elif self._server:
            self._server.stop()
        self._server, self._hosting = None, False


def _confined(scratch: str, build: Callable[..., object], *arguments: object) -> object:
    server.scratch_folders.add(scratch)
    confine(scratch, None, lambda _: os._exit(1))
    return build(*arguments)


def environment_of_a_child(gpu: bool) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not name.startswith(JOB_VARIABLES)}
    env |= {"TORCHDYNAMO_DISABLE": "1", "TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    env |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "HF_SENTINEL_DISABLE": "1"}
    none = "-1" if sys.platform == "win32" else ""  # Windows may take an empty variable for one that is not set.
    return env | ({"CUDA_LAUNCH_BLOCKING": "1"} if gpu else {"CUDA_VISIBLE_DEVICES": none, "HIP_VISIBLE_DEVICES": none})


class Interpreter:
    """A new Python that runs the `main` of one of our modules, which answers requests."""

    def __init__(self, gpu: bool, module: str = "hf_sentinel.hosts.server") -> None:
        self.recipe: tuple[object, ...] = ()
        """A worker has left the object of this recipe in it, for the next worker with the same one."""
        # -P keeps a user's file named like a library off the path. The last entry finds an uninstalled checkout.
        start = f"import sys; sys.path.append(sys.argv[1]); from {module} import main; main()"
        arguments = [str(Path(__file__).parents[2]), str(os.getpid()), *users_modules_still_running()]
        flags = ["-X", f"utf8={sys.flags.utf8_mode}", *["-O"] * sys.flags.optimize]
        debug = os.environ.get("HF_SENTINEL_VERBOSITY", "").lower() == "debug"
        self._process = subprocess.Popen(
            [sys.executable, *flags, "-P", "-c", start, *arguments],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=None if debug else subprocess.DEVNULL,
            env=environment_of_a_child(gpu),
        )  # fmt: skip
        self._replies: queue.SimpleQueue[_Reply] = queue.SimpleQueue()
        threading.Thread(target=self._read, args=(self._process.stdout,), daemon=True).start()

    @cached_property
    def scratch(self) -> str:
        """A folder that the interpreter may write to, and that is deleted when it is stopped."""
        return tempfile.mkdtemp(prefix="hf-sentinel-")

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe, suppress(Exception):
            while True:
                self._replies.put(pickle.load(pipe))
        self._replies.put(("died", self._process.wait()))

    def _write(self, message: bytes) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # The reader reports the death.
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def send(self, request: object) -> None:
        # A large request blocks until the child reads it, and the time limit must hold meanwhile.
        threading.Thread(target=self._write, args=(pickle.dumps(request),), daemon=True).start()
        self._allowance = self._resident() + _MEMORY_SHARE * process.available_memory()

    def receive(self, timeout: float) -> _Reply:
        deadline = time.monotonic() + timeout
        while True:
            with suppress(queue.Empty):
                return self._replies.get(timeout=0.1)
            if time.monotonic() > deadline:
                raise WorkerDied(Failure(kind="hang", type="timeout", message=f"no answer in {timeout:.0f} s"))
            if self._resident() > self._allowance:
                raise WorkerDied(Failure(kind="memory", type="MemoryError", message="the probe outgrew free memory"))

    def _resident(self) -> int:
        sizes = [0]
        for member in process.family(self._process.pid):
            with suppress(psutil.Error):
                sizes.append(member.memory_info().rss)
        return max(sizes)

    def stop(self) -> None:
        if self.alive:
            process.kill(process.family(self._process.pid))
        self._process.wait()
        if "scratch" in vars(self):
            shutil.rmtree(self.scratch, ignore_errors=True)
        with suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()
