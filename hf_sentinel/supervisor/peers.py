"""The other supervisors of one job, when each machine or task has its own. They meet only in the job's records."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hf_sentinel.diagnosis.first_crash import first_crashes
from hf_sentinel.files import write_atomically
from hf_sentinel.messages import InputError
from hf_sentinel.recording import formats
from hf_sentinel.recording.folder import records_of
from hf_sentinel.recording.record import Record

_LONGEST_ENDING, _LONGEST_VERDICT = 40, 400
"""These waits are in seconds. torchrun gives its ranks 30 to end."""


class Peers:
    """One supervisor diagnoses a failed attempt and prepares the restart, and the others then do as it did."""

    def __init__(self, supervisor: str, attempt: Path | None) -> None:
        self._supervisor, self._attempt = supervisor, attempt
        self._read()

    def _read(self) -> None:
        self._records: list[Record] = []
        with suppress(InputError):
            self._records = records_of(self._attempt) if self._attempt else []

    def _is_own(self, record: Record) -> bool:
        return record.meta.supervisor in (None, self._supervisor)

    @property
    def are_out_of_sight(self) -> bool:
        """Tell whether some ranks are recorded on disks that this machine does not have."""
        return bool(self._records) and len(self._records) < self._records[0].meta.ranks

    @property
    def has_first_rank(self) -> bool:
        return not self._records or (self._records[0].meta.rank == 0 and self._is_own(self._records[0]))

    @property
    def know_the_same(self) -> bool:
        """Tell whether the ranks were stopped together, so that each supervisor has the same report."""
        return not first_crashes(self._records)

    def note_exit(self, seen: formats.Exit, out_of_memory: Sequence[str]) -> None:
        """Write what this supervisor saw into the records of its ranks. `out_of_memory` names hosts."""
        hosts = {host.partition(".")[0] for host in out_of_memory}
        self._note(lambda record: replace(seen, oom_killed=record.meta.host.partition(".")[0] in hosts))

    def _note(self, exit_of: Callable[[Record], formats.Exit]) -> None:
        for record in filter(self._is_own, self._records):
            if not record.has_finished:
                with suppress(OSError):
                    note = record.file(formats.META).with_name(formats.EXIT)
                    write_atomically(note, msgspec.json.encode(exit_of(record)))

    @contextmanager
    def turn(self) -> Iterator[str | None]:
        """Yield the host of the supervisor that has concluded on the attempt, or None if that falls to this one."""
        if all(map(self._is_own, self._records)) or all(one.has_finished for one in self._records if self._is_own(one)):
            yield None
            return
        self._wait(lambda: all(record.exit or record.has_finished for record in self._records), _LONGEST_ENDING)
        # The machine that failed first has the key to its record. A machine that is gone has left no note.
        in_turn = [*(crash.record for crash in first_crashes(self._records)), *self._records]
        speaker = next((record for record in in_turn if record.exit), None)
        if speaker and not (self._concluded() or self._is_own(speaker)):
            self._wait(self._concluded, _LONGEST_VERDICT)
        host = self._concluded()
        try:
            yield host
        finally:
            self._note(lambda record: replace(record.exit or formats.Exit(), concluded=not host))

    def _concluded(self) -> str | None:
        return next((record.meta.host for record in self._records if record.exit and record.exit.concluded), None)

    def _wait(self, is_done: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_done() and time.monotonic() < deadline:
            time.sleep(0.5)
            self._read()
