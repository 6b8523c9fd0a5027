"""Having Linux hold each system call that could change a file until this process has answered it.

This binds native code and subprocesses, needs no privileges, and works inside containers. Landlock could only refuse:
it cannot tell a new file from an existing one in the same folder, and it does not say what it has refused.
"""

import ctypes
import errno
import os
import re
import struct
import subprocess
from contextlib import suppress
from typing import Literal, NamedTuple

from hf_sentinel import process
from hf_sentinel.supervisor.shield.ownership import CHANGING

Action = Literal["open", "truncate", "make", "delete", "move", "alter"]


class Signature(NamedTuple):
    action: Action
    arguments: str
    """One letter per argument: descriptor (d), path (p), path with its last link followed (P), flags (f), other (-)."""
    numbers: tuple[int | None, int | None]
    """The call's numbers on x86-64 and on ARM64."""


_SIGNATURES = {
    "open": Signature("open", "Pf", (2, None)),
    "creat": Signature("open", "P", (85, None)),
    "openat": Signature("open", "dPf", (257, 56)),
    "truncate": Signature("truncate", "Pf", (76, 45)),
    "mkdir": Signature("make", "p", (83, None)),
    "mkdirat": Signature("make", "dp", (258, 34)),
    "link": Signature("make", "-p", (86, None)),
    "linkat": Signature("make", "--dp", (265, 37)),
    "symlink": Signature("make", "-p", (88, None)),
    "symlinkat": Signature("make", "-dp", (266, 36)),
    "rmdir": Signature("delete", "p", (84, None)),
    "unlink": Signature("delete", "p", (87, None)),
    "unlinkat": Signature("delete", "dp", (263, 35)),
    "rename": Signature("move", "pp", (82, None)),
    "renameat": Signature("move", "dpdp", (264, 38)),
    "renameat2": Signature("move", "dpdpf", (316, 276)),
    "chmod": Signature("alter", "P", (90, None)),
    "fchmod": Signature("alter", "d", (91, 52)),
    "fchmodat": Signature("alter", "dP", (268, 53)),
    "fchmodat2": Signature("alter", "dP", (452, 452)),
    "chown": Signature("alter", "P", (92, None)),
    "fchown": Signature("alter", "d", (93, 55)),
    "lchown": Signature("alter", "p", (94, None)),
    "fchownat": Signature("alter", "dP", (260, 54)),
    "utime": Signature("alter", "P", (132, None)),
    "utimes": Signature("alter", "P", (235, None)),
    "futimesat": Signature("alter", "dP", (261, None)),
    "utimensat": Signature("alter", "dP", (280, 88)),
    "setxattr": Signature("alter", "P", (188, 5)),
    "lsetxattr": Signature("alter", "p", (189, 6)),
    "fsetxattr": Signature("alter", "d", (190, 7)),
    "removexattr": Signature("alter", "P", (197, 14)),
    "lremovexattr": Signature("alter", "p", (198, 15)),
    "fremovexattr": Signature("alter", "d", (199, 16)),
}
# io_uring_setup, openat2, setxattrat and removexattrat. Programs do without them, as they must on older kernels.
_WITHHELD = (425, 437, 463, 466)


class _Machine(NamedTuple):
    column: int
    audit_code: int
    seccomp: int


_MACHINES = {"x86_64": _Machine(0, 0xC000003E, 317), "aarch64": _Machine(1, 0xC00000B7, 277)}
_OLDEST_KERNEL = (5, 9)
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER_AT, _MACHINE_AT, _ARGUMENTS_AT = 0, 4, 16
_ALLOW, _NOTIFY, _NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
_SET_FILTER, _NEW_LISTENER, _ONLY_KILL_INTERRUPTS, _NO_NEW_PRIVILEGES = 1, 1 << 3, 1 << 5, 38
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_REQUEST, _CONTINUE = struct.Struct("=QIIiIQ6Q"), 1
_CURRENT_FOLDER, _LONGEST_PATH, _MOST_LINKS = -100, 4096, 40


class SystemCall:
    """A system call that waits for its answer."""

    def __init__(self, listener: int) -> None:
        import fcntl

        fcntl.ioctl(listener, _RECEIVE, request := bytearray(_REQUEST.size))
        self._listener = listener
        self._id, self.thread, _, number, _, _, *values = _REQUEST.unpack(request)
        signature = _by_number()[number]
        self.action, self._arguments = signature.action, list(zip(signature.arguments, values))
        implied = os.O_WRONLY | os.O_CREAT | os.O_TRUNC if self.action == "open" else 0
        self.flags: int = next((value for letter, value in self._arguments if letter == "f"), implied)
        """For "truncate", the length."""

    @property
    def is_exclusive(self) -> bool:
        """Whether it opens only a file that is not there yet."""
        return self.action == "open" and bool(self.flags & os.O_CREAT and self.flags & os.O_EXCL)

    def paths(self) -> list[str]:
        """Return the paths that the call names, absolute and with links resolved as the kernel will resolve them."""
        paths, descriptor = [], _CURRENT_FOLDER
        keeps_link = self.is_exclusive or (self.action == "open" and self.flags & os.O_NOFOLLOW)
        for letter, value in self._arguments:
            if letter == "d":
                descriptor = ctypes.c_int(value).value
            elif letter in "pP":
                paths.append(self._resolved(descriptor, self._text(value), follows=letter == "P" and not keeps_link))
        return paths or [self._resolved(descriptor, "", follows=True)]

    def _text(self, address: int) -> str:
        if not address:
            return ""
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.fsdecode(os.pread(memory.fileno(), _LONGEST_PATH, address).partition(b"\0")[0])

    def _resolved(self, descriptor: int, name: str, *, follows: bool) -> str:
        """Resolve a path as the caller sees it. `os.path.realpath` would take /proc/self for this process."""
        base = "/proc/self/" + ("cwd" if descriptor == _CURRENT_FOLDER else f"fd/{descriptor}")
        waiting, path, links = os.path.join(base, name).rstrip("/").split("/"), "/", 0
        while waiting and links <= _MOST_LINKS:
            folder, path = path, os.path.normpath(os.path.join(path, waiting.pop(0)))
            if path in ("/proc/self", "/proc/thread-self"):
                path = f"/proc/{self.thread}"
            elif (waiting or follows) and os.path.islink(path):
                target = os.readlink(path)
                path, waiting, links = "/" if target.startswith("/") else folder, target.split("/") + waiting, links + 1
        return path

    def let_through(self) -> None:
        self._answer(0, 0, _CONTINUE)

    def skip(self) -> None:
        """Make the call return success without doing anything."""
        self._answer(0, 0, 0)

    def fail(self, code: int) -> None:
        self._answer(0, -code, 0)

    def open_instead(self, path: str) -> None:
        """Make the call return a descriptor of this other file."""
        import fcntl

        own = os.open(path, self.flags & (os.O_ACCMODE | os.O_APPEND | os.O_TRUNC))
        try:
            request = bytearray(struct.pack("=QIIII", self._id, 0, own, 0, self.flags & os.O_CLOEXEC))
            self._answer(fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, request), 0, 0)
        finally:
            os.close(own)

    def _answer(self, value: int, error: int, flags: int) -> None:
        import fcntl

        with suppress(FileNotFoundError):  # The caller has died meanwhile.
            fcntl.ioctl(self._listener, _SEND, bytearray(struct.pack("=QqiI", self._id, value, error, flags)))


def listen() -> int | None:
    """Bind the calling thread for good, with all that it starts. Returns the listener, or None if it cannot."""
    if not is_supported():
        return None
    libc, program = ctypes.CDLL(None), _program()
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    for flags in (_NEW_LISTENER | _ONLY_KILL_INTERRUPTS, _NEW_LISTENER):  # The first needs Linux 5.19.
        header = struct.pack("HP", len(program), ctypes.addressof(code))
        if (listener := libc.syscall(_MACHINES[os.uname().machine].seccomp, _SET_FILTER, flags, header)) >= 0:
            return int(listener)
    return None


def is_supported() -> bool:
    if not process.can_fork() or os.uname().machine not in _MACHINES:
        return False
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < _OLDEST_KERNEL:
        return False
    try:  # A hardened system lets no process read another's memory, where the paths are.
        with subprocess.Popen(["/bin/sh"], stdin=subprocess.PIPE) as child, open(f"/proc/{child.pid}/mem", "rb"):
            return True
    except OSError:
        return False


def _by_number() -> dict[int, Signature]:
    column = _MACHINES[os.uname().machine].column
    return {number: one for one in _SIGNATURES.values() if (number := one.numbers[column]) is not None}


def _program() -> list[tuple[int, int, int, int]]:
    """Classic BPF: each instruction is a code, how many to skip if true, how many if false, and a value."""
    allow, notify, withhold = ((_RETURN, 0, 0, result) for result in (_ALLOW, _NOTIFY, _NO_SUCH_CALL))
    program = [(_LOAD, 0, 0, _MACHINE_AT), (_IF_EQUAL, 1, 0, _MACHINES[os.uname().machine].audit_code), withhold]
    program.append((_LOAD, 0, 0, _NUMBER_AT))
    for number in _WITHHELD:
        program += [(_IF_EQUAL, 0, 1, number), withhold]
    for number, signature in _by_number().items():
        answer = [notify]
        if signature.action == "open" and "f" in signature.arguments:  # Reading is not held up.
            flags_at = _ARGUMENTS_AT + 8 * signature.arguments.index("f")
            answer = [(_LOAD, 0, 0, flags_at), (_IF_ANY_BIT, 0, 1, CHANGING | os.O_CREAT), notify, allow]
        program += [(_IF_EQUAL, 0, len(answer), number), *answer]
    return [*program, allow]
