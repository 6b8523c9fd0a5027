"""Takes from a Python on Linux what a Python on Windows lacks. With this folder on its path, every child does so too.

Nobody can fork, and `multiprocessing` spawns. The other POSIX modules, functions and signals are hidden only from
Sentinel's code, since libraries that see Linux count on them. Nor may that code make a link, or rename or delete what
its process has open. The tests' own fork servers are left alone.
"""

import builtins
import os
import sys
import types

VARIABLE, FOLDER = "TESTS_WITHOUT_FORK", os.path.dirname(__file__)
_SERVERS = ("multiprocessing.forkserver", "warm_python")
_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "syslog", "termios", "tty"}
_OF_OS = """O_ACCMODE O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_PATH O_SYNC P_PID WEXITED WNOHANG WNOWAIT chown
fchmod fdatasync fork forkpty fstatvfs geteuid getgid getloadavg getpgid getpgrp getsid getuid killpg lockf memfd_create
mkfifo nice openpty pidfd_open pipe2 posix_fadvise posix_fallocate posix_spawn pread pwrite readv register_at_fork
sched_getaffinity sched_setaffinity sendfile set_blocking setpgid setsid statvfs sync sysconf tcgetpgrp uname wait
wait4 waitid writev"""
_SIGNALS = {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM", "SIG_DFL", "SIG_IGN"}
_IS_HIDDEN = {
    "os": set(_OF_OS.split()).__contains__,
    "signal": lambda name: name.startswith(("SIG", "pthread_", "alarm", "setitimer", "sig")) and name not in _KEPT,
    "faulthandler": {"register", "unregister"}.__contains__,
    "select": {"poll", "epoll"}.__contains__,
    "mmap": lambda name: name.startswith(("MAP_", "PROT_", "MADV_")),
    "socket": {"AF_UNIX", "send_fds", "recv_fds"}.__contains__,
}
_KEPT = {*_SIGNALS, "signal"}


class _Reduced(types.ModuleType):
    def __getattr__(self, name):
        if _IS_HIDDEN[self.__name__](name):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r} on Windows")
        return getattr(sys.modules[self.__name__], name)


def _is_sentinels(names):
    name = str((names or {}).get("__name__"))
    return name.startswith(("hf_sentinel", "_sentinel_")) or (name == "sitecustomize" and "_JOB" in names)


def _in_use():
    with open("/proc/self/maps") as maps:
        paths = {line.split(maxsplit=5)[-1].strip() for line in maps}
    return paths | {os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd") if entry.is_file()}


def _refuse_as_windows(event, args):
    if event not in ("os.remove", "os.rename", "os.symlink"):
        return
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "pathlib", "shutil", "tempfile"):
        frame = frame.f_back
    if not _is_sentinels(frame.f_globals):
        return
    if event == "os.symlink":
        raise OSError("[WinError 1314] A required privilege is not held by the client")
    folder = f"/proc/self/fd/{args[-1]}" if args[-1] >= 0 else ""
    paths = [os.path.realpath(os.path.join(folder, os.fsdecode(path))) for path in args[: len(args) // 2]]
    if any(f"{used}/".startswith(f"{path}/") for used in _in_use() for path in paths):
        raise PermissionError(13, "[WinError 32] The file is being used by a process", paths[0])


def take_away():
    import multiprocessing

    if not hasattr(os, "fork"):
        return
    del os.fork, os.forkpty
    multiprocessing.set_start_method("spawn", force=True)
    real, reduced = builtins.__import__, {name: _Reduced(name) for name in _IS_HIDDEN}

    def limited(name, globals=None, locals=None, fromlist=(), level=0):
        if name in _MODULES and _is_sentinels(globals):
            raise ModuleNotFoundError(f"No module named {name!r} on Windows", name=name)
        module = real(name, globals, locals, fromlist, level)
        return reduced[name] if name in reduced and _is_sentinels(globals) else module

    builtins.__import__ = limited
    sys.addaudithook(_refuse_as_windows)
    for name, module in list(sys.modules.items()):  # A child of a fork server has imported them already.
        if name.startswith("hf_sentinel"):
            held = [name for name in reduced if type(vars(module).get(name)) is types.ModuleType]
            vars(module).update({name: reduced[name] for name in held})


def take_away_if_asked():
    if os.environ.get(VARIABLE):
        take_away()


if __name__ == "sitecustomize" and not any(server in word for server in _SERVERS for word in sys.orig_argv):
    take_away_if_asked()
