"""Passing a child's output through, and reading what it says about a death."""

import os
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress

from hf_sentinel import process
from hf_sentinel.failure import device_assert, failed_hardware

_LONGEST_LINE = 1 << 14
_MOST_ASSERTS = 3
_LAUNCHER_CODE = re.compile(r"failed \(exitcode: (-?\d{1,10})\)|returned non-zero exit status (\d{1,10})")
_LAUNCHER_SIGNAL = re.compile(r"(?:died with <Signals\.|terminated with signal )(SIG[A-Z]{2,8})")
_SLURM_OUT_OF_MEMORY = re.compile(r"srun: error: ([\w.-]{1,255}): tasks? [\d,-]+: Out Of Memory")
_SLURM_JOB = re.compile(r"(?:(?:srun|salloc): job|\*\*\* STEP) (\d{1,10})\b")
_SLURM_WAITS = re.compile(r"(?:srun|salloc): (?:job \d+ queued|Waiting for )")
_PASS_ON = """
import contextlib, os
with contextlib.suppress(OSError):
    while data := os.read(0, 1 << 16):
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(1, data) :]
"""


class Clues:
    """What stderr says of a death. A launcher exits with 1 whatever happened, and no exception has an assert's line."""

    def __init__(self) -> None:
        self.asserts: list[str] = []
        self.signal: str | None = None
        self.last_error = self.hardware = ""
        self.out_of_memory: list[str] = []
        """srun has named these hosts."""
        self.slurm_job: int | None = None
        self.is_queued = False
        """The last line says that the command waits for Slurm to give it machines."""
        self._pending = b""

    def feed(self, data: bytes) -> None:
        *lines, rest = re.split(rb"[\r\n]", self._pending + data)
        self._pending = rest[-_LONGEST_LINE:]
        for line in lines:
            self._read(line[-_LONGEST_LINE:].decode(errors="replace"))

    def _read(self, line: str) -> None:
        self.hardware = self.hardware or failed_hardware(line)
        self.is_queued = bool(_SLURM_WAITS.match(line)) if line else self.is_queued
        if job := _SLURM_JOB.search(line):
            self.slurm_job = int(job[1])
        if (meaning := device_assert(line)) and meaning not in self.asserts and len(self.asserts) < _MOST_ASSERTS:
            self.asserts.append(meaning)
        elif exhausted := _SLURM_OUT_OF_MEMORY.search(line):
            self.out_of_memory.append(exhausted[1])
        elif code := _LAUNCHER_CODE.search(line):
            self.signal = self.signal or process.fatal_signal(int(code[1] or code[2]))
        elif named := _LAUNCHER_SIGNAL.search(line):
            self.signal = self.signal or named[1]
        elif not self.last_error and (error := re.match(r"(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception))\b", line)):
            self.last_error = error[1]


class Relay:
    """One of the child's streams. If ours is a terminal so is the child's, and its progress bars stay as they are."""

    def __init__(self, target: int, clues: Clues | None) -> None:
        self._target, self._clues = target, clues
        self.last_output, self._is_handed_over = time.time(), False
        self.environment: dict[str, str] = {}
        """What the child needs to write to this stream as it would to ours."""
        if os.isatty(target) and hasattr(os, "openpty"):
            import termios
            import tty

            self._source, self.child_end = os.openpty()
            tty.setraw(self.child_end)
            termios.tcsetwinsize(self.child_end, termios.tcgetwinsize(target))
        else:
            self._source, self.child_end = os.pipe()
            if os.isatty(target):  # Python on Windows writes UTF-8 to a console, but a code page to a pipe.
                self.environment = {"PYTHONIOENCODING": os.environ.get("PYTHONIOENCODING", "utf-8")}
        # Windows makes the closing of a descriptor wait for a read of it, so the thread has its own.
        self._thread = threading.Thread(target=self._pump, args=[os.dup(self._source)], daemon=True)

    def start(self) -> None:
        os.close(self.child_end)
        self._thread.start()

    def _pump(self, descriptor: int) -> None:
        ends_a_line = True
        with suppress(OSError), open(descriptor, "rb", 0) as source:  # A terminal signals its end with an error.
            while not self._is_handed_over and (data := source.read(1 << 16)):
                self.last_output, ends_a_line = time.time(), data.endswith(b"\n")
                if self._clues:
                    self._clues.feed(data)
                # Keep draining if our reader has gone, or the child would block. Only `open` knows a Windows console.
                with suppress(OSError), open(self._target, "wb", closefd=False) as target:
                    target.write(data)
        if self._clues:
            self._clues.feed(b"\n")
            if not (ends_a_line or self._is_handed_over):  # A report would begin on the line of a progress bar.
                with suppress(OSError):
                    os.write(self._target, b"\n")

    def finish(self, *, is_held: bool) -> None:
        """`is_held` says that a process which may write to the stream lives on.

        Such a process would die of a broken pipe once we exit, so a small one of ours stays as long as it does.
        """
        self._thread.join(0.5 if is_held else 5)
        if self._thread.is_alive():
            self._is_handed_over = True
            subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _PASS_ON],
                stdin=self._source, stdout=self._target, stderr=subprocess.DEVNULL, start_new_session=True,
            )  # fmt: skip
        os.close(self._source)
