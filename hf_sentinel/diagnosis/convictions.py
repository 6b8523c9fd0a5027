"""The rows that a verdict has blamed, remembered in the run folder so that a later attempt can skip them."""

from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from hf_sentinel.data.base import RowFields as Content
from hf_sentinel.data.objects import portable
from hf_sentinel.diagnosis.blamed_rows import BlamedRows, by_column
from hf_sentinel.files import append
from hf_sentinel.messages import InputError
from hf_sentinel.report import Report

_FILE = "convicted.jsonl"


class Conviction(msgspec.Struct):
    verdict: str
    split: str
    rows: dict[int, dict[str, int]]
    """For each row, a checksum of each of its columns."""
    source_rows: list[int] | None

    def holds_for(self, row: int, content: object) -> bool:
        """Tell whether the row is unchanged. Only shared columns count, as the record lacks those that are removed."""
        then, now = self.rows.get(row, {}), _checksums(by_column(content))
        shared = then.keys() & now.keys()
        return bool(shared) and all(then[name] == now[name] for name in shared)


def remember(report: Report, folder: Path, contents: BlamedRows) -> None:
    found = report.diagnosis
    if not (found and found.split and found.rows and found.verdict in ("bad-sample", "bad-update")):
        return
    rows = {
        row: _checksums(content) for row, content in contents.read(found.split, report.bad_rows(found.split)).items()
    }
    sources = None
    with suppress(InputError):
        sources = report.bad_rows(found.split, source=True)
    with suppress(OSError):  # The folder may be someone else's.
        append(folder / _FILE, msgspec.json.encode(Conviction(found.verdict, found.split, rows, sources)) + b"\n")


def stored(folder: Path, split: str) -> list[Conviction]:
    found = []
    with suppress(OSError):
        for line in dict.fromkeys((folder / _FILE).read_bytes().splitlines()):
            with suppress(msgspec.DecodeError):
                found.append(msgspec.json.decode(line, type=Conviction))
    return [conviction for conviction in found if conviction.split == split]


def _checksums(content: Content) -> dict[str, int]:
    return {str(name): xxhash.xxh32_intdigest(_canonical(value)) for name, value in portable(content).items()}


def _canonical(value: object) -> bytes:
    """Return bytes that are the same for a list and for the tensor that a format makes of it."""
    with suppress(ValueError, TypeError):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array.astype(np.float32 if array.dtype.kind == "f" else np.int64).tobytes()
    return msgspec.msgpack.encode(value, enc_hook=lambda other: other.tobytes() if hasattr(other, "tobytes") else None)
