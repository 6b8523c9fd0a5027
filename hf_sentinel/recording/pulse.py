"""Has each rank of a job write down that it lives, and where it has stood still.

A rank on another machine cannot be asked for that, and its clock cannot be compared with ours. So a thread of the rank
measures each stall with the rank's own clock. It touches no tensor and no device.
"""

import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from hf_sentinel.ranks import Ranks
from hf_sentinel.recording import formats
from hf_sentinel.recording.formats import Pulse, Stall
from hf_sentinel.recording.stacks import outermost_first
from hf_sentinel.recording.status import read_status

SECONDS = 5
"""A rank writes its pulse at least this often."""
_TICK, _SHORTEST_STALL, _GROWTH = 0.25, 1, 1.5


class PulseWriter:
    def __init__(self, folder: Path, ranks: Ranks, place: Callable[[], object]) -> None:
        """Watch the calling thread. `place` returns something else whenever that thread has moved on."""
        self._folder, self._ranks, self._place = folder, ranks, place
        self._watched, self._stopped = threading.get_ident(), threading.Event()
        self._pulse = Pulse(timeout=ranks.timeout)
        (folder / formats.PULSE).write_bytes(msgspec.json.encode(self._pulse))
        threading.Thread(target=self._run, name="hf-sentinel-pulse", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        last, since, written = None, time.monotonic(), time.monotonic()
        while not self._stopped.wait(_TICK):
            now, place = time.monotonic(), (self._place(), self._ranks.collectives())
            if place != last:
                last, since = place, now
            kept = self._pulse.stall
            if now - since >= (kept.seconds * _GROWTH if kept else _SHORTEST_STALL) or now - written >= SECONDS:
                written = now
                with suppress(OSError):
                    self._write(now - since, place[1])

    def _write(self, seconds: float, collectives: int | None) -> None:
        pulse = self._pulse
        pulse.beats, pulse.status = pulse.beats + 1, read_status(self._folder / formats.STATUS)
        if pulse.stall and pulse.status and pulse.status.step > pulse.stall.status.step + 1:
            pulse.stall = None
        if pulse.status and seconds >= (pulse.stall.seconds if pulse.stall else _SHORTEST_STALL):
            pulse.stall = Stall(seconds=seconds, status=pulse.status, collectives=collectives, stack=self._stack())
        # On NFS, closing a file is what shows it to other machines. A file that has been moved away is not made again.
        with open(self._folder / formats.PULSE, "r+b") as file:
            file.write(msgspec.json.encode(pulse))
            file.truncate()

    def _stack(self) -> str:
        frame = sys._current_frames().get(self._watched)
        frames = [(one.f_code, line) for one, line in traceback.walk_stack(frame)] if frame else []
        lines = [f'  File "{code.co_filename}", line {line} in {code.co_name}' for code, line in frames]
        return outermost_first(lines).encode(errors="replace").decode()
