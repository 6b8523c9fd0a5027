"""Cutting a throwaway off from files and the network, and a fork from its parent's descriptors and shared memory."""

import builtins
import ctypes
import io
import logging
import mmap
import os
import signal
import socket
import stat
import struct
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, NoReturn

import numpy as np

_LARGEST_COPIED_MAP = 32 << 20
_MAP_FIXED = 0x10
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CHANGES_A_FILE = {
    "os.remove", "os.rename", "os.mkdir", "os.rmdir", "os.link", "os.symlink", "os.truncate", "os.utime", "os.chmod",
}  # fmt: skip
_REACHES_OUT = {"socket.connect", "socket.sendto", "socket.sendmsg", "os.kill", "os.killpg"}
_STARTS_A_PROGRAM = {
    "subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn", "os.startfile", "_winapi.CreateProcess",
}  # fmt: skip
_NATIVE_WRITERS = [("torch.serialization", "_open_zipfile_writer", 0), ("safetensors.torch", "serialize_file", 1)]
"""Each has a module, a function that writes a file without an audit event, and the position of the file's name."""

# Landlock's system calls have these numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _CHANGE_FOLDER, _MOVE, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
_TCP = _SIGNALS_AND_SOCKETS = 3
_NO_NEW_PRIVILEGES = 38


def confine(scratch: str, kept: int | None, refuse: Callable[[str], NoReturn]) -> None:
    """Allow writes only to `scratch`. `refuse` is called on any other attempt.

    A fork keeps only the descriptor `kept`. It is None in a spawned process, which has inherited nothing.
    """
    sys.dont_write_bytecode = True
    use_scratch(scratch)
    _discard_output()
    if kept is not None:
        _detach_descriptors(kept)
        _detach_shared_memory(ctypes.CDLL(None))
    if not (hasattr(os, "O_PATH") and _forbid_writes(ctypes.CDLL(None), scratch)):
        _watch_native_code(refuse)
    sys.addaudithook(lambda event, args: _audit(event, args, scratch, refuse))


def use_scratch(scratch: str) -> None:
    tempfile.tempdir = os.environ["TMPDIR"] = scratch


def _discard_output() -> None:
    """Make printing, logging and appending to a file succeed and leave nothing, and keep changes to maps private."""
    real_open, real_memmap = io.open, np.memmap.__new__

    def open_unless_appending(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> IO[Any]:
        return real_open(os.devnull if "a" in mode and "+" not in mode else file, mode, *args, **kwargs)

    def private_memmap(
        kind: type, filename: Any, dtype: Any = np.uint8, mode: str = "r+", *args: Any, **kwargs: Any
    ) -> Any:
        return real_memmap(kind, filename, dtype, "c" if mode == "r+" else mode, *args, **kwargs)  # type: ignore[call-overload]

    vars(builtins)["open"] = vars(io)["open"] = open_unless_appending
    setattr(np.memmap, "__new__", staticmethod(private_memmap))  # noqa: B010
    sys.stdout = sys.stderr = real_open(os.devnull, "w")
    logging.disable()


def _detach_descriptors(kept: int) -> None:
    """Reopen an inherited file at its position, for reading only. Other descriptors swallow writes and fail reads.

    But a request over a pipe or socket ends the fork, since code that caught an error might make up an answer.
    """
    import fcntl

    inherited = [int(name) for name in os.listdir("/dev/fd") if int(name) != kept]
    null, (unread, broken) = os.open(os.devnull, os.O_WRONLY), (end.detach() for end in socket.socketpair())
    os.close(unread)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    for number in inherited:
        with suppress(OSError):
            mode, flags = os.fstat(number).st_mode, fcntl.fcntl(number, fcntl.F_GETFL)
            if stat.S_ISDIR(mode) or number in (null, broken):
                continue
            if number > 2 and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
                os.dup2(broken, number)
                continue
            position = os.lseek(number, 0, os.SEEK_CUR) if stat.S_ISREG(mode) and not flags & os.O_WRONLY else None
            try:
                own = null if position is None else os.open(_path_of(number), os.O_RDONLY)
            except OSError:
                own = null
            os.dup2(own, number)
            if own != null:
                os.close(own)
                os.lseek(number, position or 0, os.SEEK_SET)


def _path_of(descriptor: int) -> str | bytes:
    if sys.platform == "darwin":
        import fcntl

        return fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")
    return f"/proc/self/fd/{descriptor}"


def _detach_shared_memory(libc: ctypes.CDLL) -> None:
    """Replace shared memory with private copies. A large region becomes read-only, so a write ends this fork."""
    with open("/proc/self/maps", "rb") as maps:
        shared = [line.split() for line in maps if b" rw-s " in line]
    for (
        span,
        *_,
    ) in shared:
        start, end = (int(address, 16) for address in span.split(b"-"))
        address, size = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
        libc.mprotect(address, size, mmap.PROT_READ)
        if size.value <= _LARGEST_COPIED_MAP and (content := _read_memory(start, size.value)):
            private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, private, -1, ctypes.c_long(0))
            ctypes.memmove(address, content, len(content))


def _read_memory(start: int, size: int) -> bytes:
    """Copy memory through the kernel, which refuses a region where a direct read would crash."""
    with suppress(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, start)
    return b""


def _forbid_writes(libc: ctypes.CDLL, scratch: str) -> bool:
    """Forbid writes with Landlock (Linux 5.13), which also binds native code and subprocesses. Tell whether it does."""
    version = libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)
    if version < 1:
        return False
    files = _WRITE_FILE | _CHANGE_FOLDER | _MOVE * (version >= 2) | _TRUNCATE * (version >= 3)
    handled = struct.pack("QQQ", files, _TCP * (version >= 4), _SIGNALS_AND_SOCKETS * (version >= 6))
    ruleset = libc.syscall(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0)
    for path, allowed in ((scratch, files), (os.devnull, _WRITE_FILE)):
        libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, os.open(path, os.O_PATH)), 0)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    return libc.syscall(_RESTRICT_SELF, ruleset, 0) == 0


def _watch_native_code(refuse: Callable[[str], NoReturn]) -> None:
    """Where the system binds nothing, start no other program, and watch the usual native ways to write a file."""

    def audit(event: str, _: object) -> None:
        if event in _STARTS_A_PROGRAM:
            callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
            if not any(file.startswith("<frozen importlib") for file in callers):  # A library may, as it is imported.
                refuse("its code starts another program")

    def announced(write: Callable[..., object], position: int) -> Callable[..., object]:
        def call(*args: object, **kwargs: object) -> object:
            sys.audit("open", args[position], "w", os.O_WRONLY)
            return write(*args, **kwargs)

        return call

    sys.addaudithook(audit)
    for module, name, position in _NATIVE_WRITERS:
        if hasattr(sys.modules.get(module), name):
            setattr(sys.modules[module], name, announced(getattr(sys.modules[module], name), position))
    with suppress(ImportError):
        import sqlite3

        def connect_to_read(database: Any, *args: Any, connect: Any = sqlite3.connect, **kwargs: Any) -> Any:
            if not (kwargs.get("uri") or database in ("", ":memory:") or os.path.exists(database)):
                sys.audit("open", database, "w", os.O_CREAT)
            connection = connect(database, *args, **kwargs)
            connection.execute("PRAGMA query_only = ON")
            return connection

        vars(sqlite3)["connect"] = vars(sqlite3.dbapi2)["connect"] = connect_to_read


def _audit(event: str, args: tuple[object, ...], scratch: str, refuse: Callable[[str], NoReturn]) -> None:
    if event in _REACHES_OUT:
        refuse("its code talks to another process or machine")
    writes = event in _CHANGES_A_FILE or (event == "open" and isinstance(args[2], int) and args[2] & _WRITING)
    if writes and isinstance(args[0], str | bytes | os.PathLike):
        within = args[1] if event in ("os.remove", "os.rmdir") and isinstance(args[1], int) else -1
        folder = os.fsdecode(_path_of(within)) if within >= 0 else ""
        path = os.path.realpath(os.path.join(folder, os.fsdecode(args[0])))
        harmless = args[0] == os.devnull or path == os.devnull or (event == "os.mkdir" and os.path.isdir(path))
        if not (harmless or path.startswith(os.path.realpath(scratch))):
            refuse("its code writes to files")
