"""A yes-or-no vote among the ranks of one machine, over Unix sockets to the first of them.

gloo hands each message through threads of its own, which takes milliseconds where no core is free for them.
"""

import os
import socket
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

_YES, _NO = b"1", b"0"
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Ballot:
    def __init__(self, lines: list[socket.socket], *, counts: bool) -> None:
        self._lines, self._counts = lines, counts
        for line in lines:
            line.setblocking(True)  # Whatever default timeout the script has set.
            weakref.finalize(self, line.close)

    @classmethod
    def among(cls, rank: int, gather: Callable[[Any], list[Any]]) -> "Ballot | None":
        """Every rank must call this. All get None if one cannot reach the first, as from another machine."""
        with ExitStack() as cleanup:
            end = address = None
            with suppress(OSError, AttributeError):  # Windows has no such sockets.
                end = cleanup.enter_context(socket.socket(socket.AF_UNIX))
                if rank == 0:
                    folder = cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                    end.bind(os.path.join(folder, "ballot"))
                    end.listen()
                    address = end.getsockname()
            address, ready = gather(address)[0], False
            with suppress(OSError):
                if end and address:
                    end.settimeout(1)  # Fail rather than wait, should the listener's queue be full.
                    if rank:
                        end.connect(address)
                    ready = True
            reached = gather(ready)
            if end is None or not all(reached):
                return None
            return cls([end.accept()[0] for _ in reached[1:]] if rank == 0 else [end.dup()], counts=rank == 0)

    def any(self, flag: bool) -> bool | None:
        """None, on every rank that is left and from then on, once one has gone."""
        if not self._counts:
            self._send(flag)
        try:
            heard = [line.recv(1) for line in self._lines]
        except OSError:
            heard = [b""]
        if b"" in heard:
            self._hang_up()
            return None
        outcome = flag or _YES in heard
        if self._counts:
            self._send(outcome)
        return outcome

    def _send(self, flag: bool) -> None:
        for line in self._lines:
            with suppress(OSError):  # The next read finds that it has gone.
                line.send(_YES if flag else _NO, _NO_SIGPIPE)

    def _hang_up(self) -> None:
        for line in self._lines:
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)  # Closing would not do, since loader workers hold copies.
            line.close()
