"""Processes as the operating system shows them: exit codes, liveness, OOM kills, and ending our own."""

import os
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

_WINDOWS_STATUS = {
    0x40000015: ("SIGABRT", "abort()"),
    0x40010004: ("SIGTERM", "ended by a log-off or a debugger"),
    0x80000003: ("SIGABRT", "breakpoint, as after a failed check in native code"),
    0xC0000005: ("SIGSEGV", "access violation"),
    0xC0000006: ("SIGBUS", "a mapped file could not be read"),
    0xC0000017: (None, "out of memory"),
    0xC000001D: ("SIGILL", "illegal instruction"),
    0xC000007B: (None, "a DLL is damaged or for another processor"),
    0xC000008E: ("SIGFPE", "floating-point division by zero"),
    0xC0000094: ("SIGFPE", "integer division by zero"),
    0xC00000FD: ("SIGSEGV", "stack overflow"),
    0xC00000FF: ("SIGSEGV", "bad function table"),
    0xC000012D: (None, "out of memory; the paging file is too small"),
    0xC0000135: (None, "a DLL was not found"),
    0xC0000139: (None, "a DLL lacks a function, so its version is wrong"),
    0xC000013A: ("SIGINT", "Ctrl-C"),
    0xC0000142: (None, "a DLL failed to start"),
    0xC0000374: ("SIGABRT", "heap corruption"),
    0xC0000409: ("SIGABRT", "stack buffer overrun or abort()"),
    0xC06D007E: (None, "a DLL was not found when it was first used"),
    0xC06D007F: (None, "a DLL lacked a function when it was first used"),
    0xE06D7363: ("SIGABRT", "uncaught C++ exception"),
}
"""Each status has the signal that the same fault raises elsewhere, and its meaning."""
_WINDOWS_ERRORS = range(0xC0000000, 0xF0000000)


def fatal_signal(code: int) -> str | None:
    """Return the name of the signal behind an exit code, as Python, a shell or Windows reports it."""
    if status := _WINDOWS_STATUS.get(code & 0xFFFFFFFF):
        return status[0]
    shells_add_128 = hasattr(signal, "SIGKILL")  # On Windows such a code is only a number.
    with suppress(ValueError):
        return signal.Signals(-code if code < 0 else code - 128).name if code < 0 or shells_add_128 else None
    return None


def describe_exit(code: int) -> str:
    status = _WINDOWS_STATUS.get(unsigned := code & 0xFFFFFFFF)
    if status or unsigned in _WINDOWS_ERRORS:
        return f"Windows status 0x{unsigned:08X}" + (f" ({status[1]})" if status else "")
    name = fatal_signal(code)
    return f"{name} ({signal.strsignal(signal.Signals[name])})" if name else f"exit code {code}"


def can_fork() -> bool:
    """Tell whether this process may be forked. On macOS the system's own libraries crash in a fork."""
    return sys.platform == "linux" and hasattr(os, "fork")


def running(pid: int, started: float) -> bool:
    """Whether this very process lives: the start time tells it from a later one with its id."""
    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - started) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError, OverflowError):
        return False


def family(pid: int) -> list[psutil.Process]:
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _cgroup_file(v2_name: str, v1_name: str) -> str | None:
    """Read a file of this process's memory cgroup, under either cgroup version."""
    root = Path("/sys/fs/cgroup")
    candidates = []
    with suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                candidates.append(root / group.lstrip("/") / v2_name)
            elif "memory" in controllers:
                candidates.append(root / "memory" / group.lstrip("/") / v1_name)
    for path in [*candidates, root / v2_name, root / "memory" / v1_name]:
        with suppress(OSError):
            return path.read_text()
    return None


def oom_kills() -> int | None:
    """How many processes the OOM killer has ended in this cgroup, or None where that cannot be read."""
    for line in (_cgroup_file("memory.events", "memory.oom_control") or "").splitlines():
        if line.startswith("oom_kill "):
            return int(line.split()[1])
    return None


def available_memory() -> int:
    free = psutil.virtual_memory().available
    limit = (_cgroup_file("memory.max", "memory.limit_in_bytes") or "").strip()
    if limit.isdigit():
        usage = dict(line.split() for line in (_cgroup_file("memory.stat", "memory.stat") or "").splitlines())
        free = min(free, int(limit) - int(usage.get("anon") or usage.get("total_rss") or 0))
    return free
