"""Writes and reads a bounded file of checksummed frames that survives its writer being killed at any moment.

A frame is a header and a MessagePack list of the entries in `formats.py`. Bytes between frames mean nothing.

Plain writes only: a mapped file would kill a healthy run with SIGBUS on a full disk.
"""

import errno
import os
import struct
from collections.abc import Iterator
from pathlib import Path

import xxhash

_MAGIC = b"\xf0SNT"
_HEADER = struct.Struct("<4sIQQ")  # It has the magic, a length, a sequence number, and a checksum seeded with that.
_pack, _checksum = _HEADER.pack, xxhash.xxh3_64_intdigest
_GROWTH = 1 << 17
"""Linux caches one write as one folio, and each later write into a folio walks all of its blocks."""


def create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600)


class RingWriter:
    def __init__(self, path: Path, capacity: int) -> None:
        self._file = create(path)
        self._capacity = capacity
        self._offset = self._number = self._size = self.written = 0

    def write(self, content: bytes) -> None:
        self._number = number = self._number + 1
        header, length = _pack(_MAGIC, len(content), number, _checksum(content, number)), _HEADER.size + len(content)
        if self._offset + length > self._size:
            self._make_room(length)
        for part in (header + content,) if length < _GROWTH else (header, content):  # Joining them copies the content.
            if write_at(self._file, part, self._offset) != len(part):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._offset += len(part)
        self.written += length

    def _make_room(self, length: int) -> None:
        """Wrap around or grow the file. Growing costs far more than overwriting, so it grows ahead of small frames."""
        if self._offset + length > self._capacity:
            self._offset = 0
        end = self._offset + length
        if end > self._size and length < _GROWTH // 2:
            end = max(end, min((end // _GROWTH + 1) * _GROWTH, self._capacity))
            write_at(self._file, bytes(end - self._size), self._size)
        self._size = max(self._size, end)

    def close(self) -> None:
        try:
            if self.written == self._offset:
                os.ftruncate(self._file, self._offset)
        finally:
            os.close(self._file)


def _seek_and_write(file: int, content: bytes, offset: int) -> int:
    os.lseek(file, offset, os.SEEK_SET)
    return os.write(file, content)


write_at = getattr(os, "pwrite", _seek_and_write)  # Windows has no pwrite.


def read_ring(path: Path) -> list[memoryview]:
    """Return every whole frame, oldest first. Torn and overwritten ones are passed over."""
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
        whole = end <= len(content) and _checksum(view[at + _HEADER.size : end], number) == checksum
        if whole:
            yield number, view[at + _HEADER.size : end]
        at = content.find(_MAGIC, end if whole else at + 1)
