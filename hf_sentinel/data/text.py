"""Reads text files, as people save them, in blocks of whole lines, and writes them back as the same bytes."""

import codecs
import importlib
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from hf_sentinel.messages import InputError, first_line

MAX_LINE_BYTES = 16 << 20
MAX_NESTING = 32
MAX_EXPANSION = 500
"""A compressed file may grow this many times, once it is past `FREE_EXPANSION_BYTES`."""
FREE_EXPANSION_BYTES = 128 << 20
BLOCK_BYTES = 2 << 20
COMPRESSED_SUFFIXES = {".gz": b"\x1f\x8b", ".bz2": b"BZh", ".xz": b"\xfd7zXZ", ".zst": b"\x28\xb5\x2f\xfd"}
_CODE_PAGES = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "cp949", "gb18030", "big5"]
"""Windows saves text in these code pages. The first wins wherever it reads about as well as any."""
_FEWEST_TELLING_BYTES = 8
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
# The closing quote is optional, or a string that is cut short would be tried again from each quote inside it.
_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')


def compressed(file: IO[bytes], suffix: str | None, mode: str) -> IO[bytes]:
    if suffix == ".zst":
        import pyarrow as pa

        return (pa.CompressedInputStream if mode == "rb" else pa.CompressedOutputStream)(file, "zstd")
    if suffix in COMPRESSED_SUFFIXES:
        return importlib.import_module({".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}[suffix]).open(file, mode)
    return file


def blocks(path: Path, *, size: int = BLOCK_BYTES, longest_line: int = MAX_LINE_BYTES) -> Iterator[bytes]:
    """Yield a file's content in blocks. Each ends with a newline, except the last of a file that has none."""
    pending: list[bytes] = []
    carried = 0
    for index, block in enumerate(_with_newlines(path, size)):
        end = block.rfind(b"\n") + 1
        if carried + (block.find(b"\n") if end else len(block)) > longest_line:
            number = 1 + sum(earlier.count(b"\n") for earlier in islice(_with_newlines(path, size), index))
            raise too_long(f"{path}:{number}", longest_line)
        if end:
            yield b"".join([*pending, memoryview(block)[:end]])
            pending, carried = [], 0
        pending.append(block[end:])
        carried += len(block) - end
    if carried:
        yield b"".join(pending)


def lines_of_file(path: Path, longest_line: int = MAX_LINE_BYTES) -> Iterator[bytes]:
    """Yield each line with its ending."""
    for block in blocks(path, size=1 << 18, longest_line=longest_line):
        yield from block.splitlines(keepends=True)


def too_long(where: str, limit: int = MAX_LINE_BYTES) -> InputError:
    return beyond_the_limit(f"{where} is longer than {limit >> 20:,} MB")


def beyond_the_limit(excess: str) -> InputError:
    return InputError(f"{excess}, the limit for one row. Split or remove that row.")


def _with_newlines(path: Path, size: int) -> Iterator[bytes]:
    """Yield a file's content, with a newline for each carriage return if those end its lines. No byte moves."""
    stream = content(path, size)
    start = next(stream, b"")
    if start.count(b"\0", 0, 64) > 1 or start.startswith(b"PK\3\4"):
        raise InputError(f"{path} is not a text file. If it is a spreadsheet or an archive, export or unpack it.")
    old_mac = ends_lines_with_returns(start)
    for block in chain([start], stream):
        yield block.replace(b"\r", b"\n") if old_mac else block


def ends_lines_with_returns(start: bytes) -> bool:
    head = start[: 1 << 16]
    return head.count(b"\r") > 2 * head.count(b"\n") and b"\r\n" not in head


class Form(NamedTuple):
    """Says how a file stores its content."""

    mark: bytes
    """This is the byte-order mark, or empty if the file has none."""
    wide: str | None
    """This is the codec of a file in UTF-16 or UTF-32, and None for any other."""

    @classmethod
    def of(cls, path: Path) -> "Form":
        start = next(_decompressed(path, 4), b"")
        codec = json.detect_encoding(start).removesuffix("-sig")
        if codec in ("utf-16", "utf-32"):
            codec += "-le" if start.startswith(codecs.BOM_UTF16_LE) else "-be"
        mark = "\ufeff".encode(codec)
        return cls(mark if start.startswith(mark) else b"", None if codec == "utf-8" else codec)

    def stored(self, parts: Iterable[bytes]) -> Iterator[bytes]:
        """Turn the parts that `content` yields back into the file's own encoding, with its mark."""
        yield self.mark
        yield from _recoded(parts, "utf-8", self.wide) if self.wide else parts


def content(path: Path, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    """Yield a file's bytes, decompressed and without a byte-order mark, with UTF-16 and UTF-32 turned into UTF-8."""
    form, stream = Form.of(path), _decompressed(path, size)
    parts = chain([next(stream, b"").removeprefix(form.mark)], stream)
    try:
        yield from _recoded(parts, form.wide, "utf-8") if form.wide else parts
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is truncated, or is not a text file ({form.wide}: {error.reason}).") from None


def _recoded(parts: Iterable[bytes], source: str, target: str) -> Iterator[bytes]:
    return (text.encode(target, "surrogatepass") for text in codecs.iterdecode(parts, source, "surrogatepass"))


class Decoder:
    """Turns a file's content into text. Each line is decoded on its own, so that a stray byte affects no other."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.code_page: str | None = None
        """This is the guess for the lines that are not UTF-8, once such a line has been met."""

    def __call__(self, lines: bytes) -> str:
        with suppress(UnicodeDecodeError):
            return lines.decode(errors="surrogatepass")
        return "".join(line.decode(self.codec(line), "surrogatepass") for line in lines.splitlines(keepends=True))

    def codec(self, line: bytes) -> str:
        if _fits(line, "utf-8"):
            return "utf-8"
        self.code_page = self.code_page or self._guess()
        return self.code_page if _fits(line, self.code_page) else "latin-1"

    def _guess(self) -> str:
        from charset_normalizer import from_bytes

        parts = (part for part in content(self._path) if not part.isascii())
        lines = (line[:4096] for part in parts for line in part.splitlines(keepends=True) if not _fits(line, "utf-8"))
        sample = b"".join(islice(lines, 200))
        matches = from_bytes(sample, cp_isolation=_CODE_PAGES, preemptive_behaviour=False)
        tidiest = (match for match in matches if match.chaos < matches[0].chaos + 0.05)
        plausible = [name for match in tidiest for name in match.could_be_from_charset]
        telling = plausible and sum(byte > 127 for byte in sample) >= _FEWEST_TELLING_BYTES
        return plausible[0] if telling and _CODE_PAGES[0] not in plausible else _CODE_PAGES[0]


def _fits(line: bytes, codec: str) -> bool:
    with suppress(UnicodeDecodeError):
        line.decode(codec, "surrogatepass")
        return True
    return False


def _decompressed(path: Path, size: int) -> Iterator[bytes]:
    try:
        file = io.BufferedReader(io.FileIO(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    with file:
        start = file.peek(8)
        stream = compressed(
            file, next((s for s, magic in COMPRESSED_SUFFIXES.items() if start.startswith(magic)), None), "rb"
        )
        total = 0
        while True:
            try:
                block = stream.read(size)
            except Exception as error:  # Each decompressor has its own exceptions.
                raise InputError(
                    f"{path} is truncated or damaged ({first_line(str(error), 120)}). Copy it again."
                ) from None
            if not block:
                return
            total += len(block)
            if total > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * file.tell()):
                raise InputError(
                    f"{path} expands to over {MAX_EXPANSION} times its size, the limit. Decompress it first."
                )
            yield block


def check_nesting(text: str, where: str) -> None:
    """Raise if JSON text is nested beyond the limit, before a parser recurses into it or after one has given up."""
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return
    brackets = _STRING.sub("", text).encode(errors="replace").translate(None, _NOT_BRACKETS)
    marks = np.frombuffer(brackets, np.uint8) | 32  # This turns [ into {, and ] into }.
    depths = np.cumsum((marks == ord("{")).astype(np.int8) - (marks == ord("}")), dtype=np.int32)
    if depths.max(initial=0) > MAX_NESTING:
        raise InputError(f"{where} is nested more than {MAX_NESTING} levels deep, the limit")
