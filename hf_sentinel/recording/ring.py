"""A bounded file of checksummed frames that survives its writer being killed at any moment.

Plain writes only: a mapped file would kill a healthy run with SIGBUS on a full disk.
"""

import errno
import os
import struct
from collections.abc import Iterator
from pathlib import Path

import xxhash

_MAGIC = b"\xf0SNT"
_HEADER = struct.Struct("<4sIQQ")  # magic, length, sequence number, checksum seeded with that number


class RingWriter:
    def __init__(self, path: Path, capacity: int) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600)
        self._capacity = capacity
        self._offset = self._number = 0

    def write(self, content: bytes) -> None:
        self._number += 1
        frame = (
            _HEADER.pack(_MAGIC, len(content), self._number, xxhash.xxh3_64_intdigest(content, self._number)) + content
        )
        if self._offset + len(frame) > self._capacity:
            self._offset = 0
        if _write_at(self._file, frame, self._offset) != len(frame):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._offset += len(frame)

    def close(self) -> None:
        os.close(self._file)


def _seek_and_write(file: int, content: bytes, offset: int) -> int:
    os.lseek(file, offset, os.SEEK_SET)
    return os.write(file, content)


_write_at = getattr(os, "pwrite", _seek_and_write)  # Windows has no pwrite.


def read_ring(path: Path) -> list[memoryview]:
    """Every whole frame, oldest first. Torn and overwritten ones are passed over."""
    try:
        return frames_in(path.read_bytes())
    except OSError:
        return []


def frames_in(content: bytes) -> list[memoryview]:
    return [frame for _, frame in sorted(_frames(content), key=lambda found: found[0])]


def _frames(content: bytes) -> Iterator[tuple[int, memoryview]]:
    view, at = memoryview(content), content.find(_MAGIC)
    while 0 <= at <= len(content) - _HEADER.size:
        _, length, number, checksum = _HEADER.unpack_from(content, at)
        end = at + _HEADER.size + length
        whole = end <= len(content) and xxhash.xxh3_64_intdigest(view[at + _HEADER.size : end], number) == checksum
        if whole:
            yield number, view[at + _HEADER.size : end]
        at = content.find(_MAGIC, end if whole else at + 1)
