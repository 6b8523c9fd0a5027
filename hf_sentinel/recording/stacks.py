"""Has `faulthandler` write Python's stacks when the process crashes, is terminated or is asked to."""

import faulthandler
import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO

from hf_sentinel.recording import formats

# A real-time signal is used, since schedulers announce pre-emption with SIGUSR1 and SIGUSR2.
DUMP_SIGNAL: int | None = getattr(signal, "SIGRTMAX", getattr(signal, "SIGINFO", None))
_open: list["StackDumps"] = []


class StackDumps:
    def __init__(self, folder: Path) -> None:
        self._files: list[IO[bytes]] = []
        self._signals: dict[int, object] = {}
        """For each signal that is listened for, this is the handler that Python had then."""
        self._was_enabled = faulthandler.is_enabled()
        if _open:  # An outer run in this process already holds the handlers.
            return
        self._files = [open(folder / name, "wb") for name in (formats.FAULT, formats.TERMINATED, formats.STACKS)]  # noqa: SIM115
        _open.append(self)
        faulthandler.enable(self._files[0])
        self.listen()

    def listen(self) -> None:
        """Listen for the signals, again if the script has installed a handler since. Its handler still runs."""
        if self not in _open or not hasattr(faulthandler, "register"):
            return
        if all(signal.getsignal(number) == earlier for number, earlier in self._signals.items()) and self._signals:
            return
        self._stop_listening()
        # A stack at SIGTERM tells a rank that was told to end from one that died.
        for number, file in ((signal.SIGTERM, self._files[1]), (DUMP_SIGNAL, self._files[2])):
            handler, passes_on = number and signal.getsignal(number), number == signal.SIGTERM
            if number and (handler == signal.SIG_DFL or (passes_on and callable(handler))):
                faulthandler.register(number, file, all_threads=False, chain=passes_on)
                self._signals[number] = handler
                if passes_on:
                    signal.siginterrupt(number, True)  # Python's handlers rely on this, and faulthandler undoes it.

    def _stop_listening(self) -> None:
        while self._signals:
            number, earlier = self._signals.popitem()
            handler = signal.getsignal(number)
            faulthandler.unregister(number)  # This puts back the earlier handler.
            if handler not in (earlier, None):
                with suppress(ValueError):
                    signal.signal(number, handler)

    def close(self) -> None:
        if self not in _open:
            return
        _open.clear()
        self._stop_listening()
        faulthandler.disable()
        if self._was_enabled and sys.__stderr__:
            with suppress(OSError, ValueError):
                faulthandler.enable(sys.__stderr__)
        for file in self._files:
            file.close()


def stack_in(dump: str, *, of_main_thread: bool = False) -> str:
    """Return the frames of the thread that crashed, or else of the main thread, which a dump lists last."""
    threads = _threads(dump) or [""]
    crashed = (thread for thread in threads if thread.startswith("Current thread") and not of_main_thread)
    return outermost_first([line for line in next(crashed, threads[-1]).splitlines() if _is_frame(line)])


def is_from_another_thread(dump: str) -> bool:
    """Tell whether the main thread was not the one that crashed."""
    return any(not thread.startswith("Current thread") for thread in _threads(dump)[-1:])


def outermost_first(frames: list[str]) -> str:
    """Return the innermost of a dump's frames in the order of a traceback."""
    return "\n".join(reversed([line for line in frames if "/torch/nn/modules/module.py" not in line][:12]))


def _threads(dump: str) -> list[str]:
    return [block for block in re.split(r"\n(?=\S)", dump) if any(map(_is_frame, block.splitlines()))]


def _is_frame(line: str) -> bool:
    return line.lstrip().startswith("File ")


def _leave_to_parent() -> None:
    """Close the dumps in a forked worker, whose crash is not the rank's."""
    for dumps in list(_open):
        dumps.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
