"""Stores where a rank is now. That changes several times a step, so it is one short write to one place.

The header is followed by the details in MessagePack: the split, and the rows that are being fetched. No details mean
the training split. The phase `optimizer` includes the callbacks' `on_step_end`.
"""

import struct
from contextlib import suppress
from pathlib import Path
from typing import get_args

import msgspec

from hf_sentinel.recording.formats import Phase, Status

HEADER = struct.Struct("<cQQH")  # It has the phase, the step, the batch, and the length of the details.
_PHASES = get_args(Phase)
CODES = {phase: bytes([code]) for code, phase in enumerate(_PHASES, 1)}
MOST_IDS = 256
"""With at most this many ids the write stays within one page, which a signal cannot tear."""


def read_status(path: Path) -> Status | None:
    with suppress(OSError, struct.error, msgspec.DecodeError, UnicodeError), path.open("rb") as file:
        content = file.read(1 << 16)
        code, step, batch, length = HEADER.unpack_from(content)
        details = content[HEADER.size : HEADER.size + length]
        rest = msgspec.msgpack.decode(details, type=tuple[str, list[int] | None]) if length else ()
        return Status(step, _PHASES[code[0] - 1], batch, *rest) if code in CODES.values() else None
    return None
