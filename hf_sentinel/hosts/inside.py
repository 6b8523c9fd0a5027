"""What a throwaway does inside, however it was started: it sends its results, or gives up and says why."""

import io
import os
import pickle
import pkgutil
import re
import sys
import tempfile
import threading
import traceback
import types
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

# How code fails that is refused a write, or has lost its connection, its threads or its GPU to the fork.
_HINDERED = re.compile(
    r"permission denied|operation not permitted|bad file descriptor|read-?only|non-socket|unable to open database|"
    r"disk i/o error|database is locked|\b(fork|forked|child process|another process|cuda|timed? ?out)\b|"
    r"^(Empty|StopIteration|TimeoutError|Broken\w+):",
    re.IGNORECASE,
)
_PATH = re.compile(r"\S*[/\\]\S{2,}|\S+\.\w{2,4}\b")
_NOT_THERE_YET = (LookupError, FileNotFoundError)
_NOT_COPIED = (NameError, ImportError, pickle.PickleError)
_users_threads_ran = _is_spawned = False
_send: Callable[[bytes], None] | None = None


class Unchecked(Exception):
    """The work could not be done ahead of the run. The message completes "it is unchecked, as ..."."""


class OutOfTime(Unchecked):
    @classmethod
    def after(cls, seconds: float) -> "OutOfTime":
        return cls(f"its code gave no answer in {seconds:.3g} s, in a process of its own")


def pickled(result: object) -> bytes:
    """Return the bytes in which a result leaves the throwaway."""
    _Pickler(content := io.BytesIO()).dump(result)
    return content.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Copy a slice of a tensor, since pickling it would take the whole tensor along.

        A spawned process has copies of the user's classes, and names the originals.
        """
        if _is_spawned and isinstance(value, type | types.FunctionType) and "<" not in value.__qualname__:
            is_a_copy = value.__module__ == "__main__" or value.__module__ not in sys.modules
            return (
                (pkgutil.resolve_name, (f"{value.__module__}:{value.__qualname__}",)) if is_a_copy else NotImplemented
            )
        torch = sys.modules.get("torch")
        is_view = torch and isinstance(value, torch.Tensor) and value._is_view()
        return value.clone().detach().__reduce_ex__(pickle.DEFAULT_PROTOCOL) if is_view else NotImplemented


def is_inside() -> bool:
    return _send is not None


def is_the_runs_own(error: BaseException) -> bool:
    """Tell whether the run would raise this too. A spawned process lacks what the run has registered with a library."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return not (_is_spawned and "-packages" in files[-1])


def give_up_if_hindered(error: BaseException | None) -> None:
    """End the throwaway as unchecked if being in one may have caused this exception of the user's code."""
    for _ in range(10):
        if error is None:
            return
        text = f"{type(error).__name__}: {str(error)[-1000:]}"
        awaited = _users_threads_ran and isinstance(error, _NOT_THERE_YET)
        awaited |= _is_spawned and isinstance(error, _NOT_COPIED)
        if awaited or tempfile.gettempdir() in text or _HINDERED.search(_PATH.sub("", text)):
            give_up(f"its code raised {type(error).__name__}, perhaps only because it ran in a process of its own")
        error = error.__cause__ or error.__context__


def threads_run_users_code() -> bool:
    """Return whether another thread runs the user's code. A fork lacks it, and whatever it was about to provide."""
    libraries = (os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)), "<frozen")
    others = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
    files = (frame.f_code.co_filename for top in others for frame, _ in traceback.walk_stack(top))
    return any(not file.startswith(libraries) and "-packages" not in file for file in files)


def enter(send: Callable[[bytes], None], users_threads_ran: bool, *, is_spawned: bool) -> None:
    """Make this process a throwaway, whose messages `send` takes to its parent."""
    global _send, _users_threads_ran, _is_spawned
    _send, _users_threads_ran, _is_spawned = send, users_threads_ran, is_spawned


def send_results(work: Callable[[], Iterable[object]]) -> None:
    assert _send
    try:
        for result in work():
            _send(pickled(("result", result)))
    except BaseException as error:
        give_up(str(error) if isinstance(error, Unchecked) else f"running its code ahead raised {type(error).__name__}")


def send_done() -> None:
    assert _send
    _send(pickle.dumps(("done", None)))


def give_up(reason: str) -> NoReturn:
    """Report the reason and exit. An exception would not do, since the user's code might catch it and go on."""
    try:
        assert _send
        _send(pickle.dumps(("unchecked", reason)))
    finally:
        os._exit(0)


def opened(message: bytes) -> tuple[str, Any]:
    """Return a message's kind and value, or raise the reason for which the throwaway has given up."""
    kind, value = pickle.loads(message)
    if kind == "unchecked":
        raise Unchecked(value)
    return kind, value
