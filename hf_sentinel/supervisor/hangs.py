"""Noticing that a job has stopped, and which rank the others are waiting for."""

import time
from contextlib import suppress

import psutil

from hf_sentinel import process
from hf_sentinel.diagnosis.attribution import ranks_of
from hf_sentinel.diagnosis.waiting import laggards, last_stall
from hf_sentinel.messages import InputError, listed, log
from hf_sentinel.recording import formats
from hf_sentinel.recording.folder import records_of
from hf_sentinel.recording.record import Record
from hf_sentinel.recording.stacks import DUMP_SIGNAL, stack_in
from hf_sentinel.supervisor.job import Job

_LOOKS, _MOST_STACKS = 20, 8


class HangWatch:
    """Times a job's progress on this machine's clock, wherever its ranks run."""

    def __init__(self, job: Job, timeout: float) -> None:
        self._job, self._timeout = job, timeout
        self._places: list[object] = []
        self._began = self._moved = self._looked = time.monotonic()

    def check(self, last_output: float) -> str | None:
        """Describe the hang, if there is one. Only steps count as progress in a recorded run, and else any output."""
        now, records = time.monotonic(), list[Record]()
        if now - self._looked < self._timeout / _LOOKS:
            return None
        with suppress(InputError, IndexError):
            records = list(filter(_may_be_there, records_of(self._job.attempts()[-1].attempt)))
        # A network disk may show a rank's status late, but not its pulse.
        places: list[object] = [(one.path, one.status, one.pulse and one.pulse.status) for one in records]
        self._looked, self._moved, self._places = now, self._moved if places == self._places else now, places
        if all(record.status.phase == "start" for record in records):
            is_silent = min(time.time() - last_output, now - self._began) >= self._timeout
            return f"no output for {self._timeout:g} s" if is_silent else None
        return self._hang_of(records) if now - self._moved >= self._timeout else None

    def _hang_of(self, records: list[Record]) -> str:
        _dump_stacks(records)
        found = laggards(records)
        late = [one.record for one in found.late]
        for record in list(dict.fromkeys([*late, *records]))[:_MOST_STACKS]:
            status, stall = record.status, last_stall(record)
            batch = None if status.fetching else record.batches.get(status.batch)
            rows = listed(status.fetching or (batch.ids if batch else None) or [], 32)
            stack = stall.stack if stall else stack_in(record.text(formats.STACKS)) or "  (no stack)"
            log.error("%s is at step %d (%s), rows %s\n%s", ranks_of([record]), status.step, status.phase, rows, stack)
        who = f"; {ranks_of(late)} fell behind" if found.is_sure and len(late) < records[0].meta.ranks else ""
        return f"no progress for {self._timeout:g} s{who}"


def _may_be_there(record: Record) -> bool:
    """Tell whether to count a rank. One on another machine counts however long it has been silent."""
    return record.alive if record.is_local else not record.left_a_trace


def _dump_stacks(records: list[Record]) -> None:
    """Ask this machine's ranks for their stacks. A process id means nothing on another machine."""
    for record in records:
        with suppress(psutil.Error):
            if DUMP_SIGNAL and record.is_local and record.file(formats.STACKS).exists():
                process.send([psutil.Process(record.meta.pid)], DUMP_SIGNAL)
    time.sleep(0.5)
