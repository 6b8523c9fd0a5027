"""Tells the ranks that are late from those that wait for them, by where each stood. No two clocks are compared."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, get_args

from hf_sentinel.recording import formats
from hf_sentinel.recording.formats import Stall, Status
from hf_sentinel.recording.record import Record
from hf_sentinel.recording.stacks import stack_in

_COLLECTIVES = ("torch/distributed/distributed_c10d.py", "torch/nn/parallel/distributed.py", "hf_sentinel/ranks.py")
_PHASES = get_args(formats.Phase)


@dataclass(frozen=True)
class Standing:
    """Says where one rank stood when its job stopped."""

    record: Record
    stall: Stall | None
    gave_up: bool
    """Its backend ended it, as a backend does with a rank that has waited too long."""

    @property
    def status(self) -> Status:
        return self.stall.status if self.stall else self.record.status

    @property
    def stack(self) -> str:
        dumps = map(self.record.text, (formats.FAULT, formats.TERMINATED, formats.STACKS))
        return self.stall.stack if self.stall else stack_in(next(filter(None, dumps), ""), of_main_thread=True)

    @property
    def _innermost(self) -> str:
        return self.stack.rpartition("\n")[2].replace("\\", "/")

    @property
    def in_collective(self) -> bool:
        return any(name in self._innermost for name in _COLLECTIVES)

    @property
    def by_itself(self) -> bool:
        """Tell whether it cannot have been waiting. A GPU's collective is waited for at any line that reads a value."""
        in_own_code = self.record.meta.device == "cpu" and "/torch/" not in self._innermost
        return bool(self.stack) and not self.in_collective and (in_own_code or self.status.phase == "data")

    @property
    def waits(self) -> bool:
        return self.in_collective or (self.gave_up and not self.by_itself)


class Laggards(NamedTuple):
    late: list[Standing]
    """This is empty if every rank was waiting."""
    is_sure: bool
    """They are behind other ranks, or are known not to be waiting themselves."""


def last_stall(record: Record) -> Stall | None:
    """Return the stall in which the rank ended or still stands."""
    stall, status = record.pulse and record.pulse.stall, record.status
    return stall if stall and (stall.status.step, stall.status.batch) == (status.step, status.batch) else None


def place(status: Status) -> tuple[int, bool, int, int]:
    return status.step, status.split != "train", status.batch, _PHASES.index(status.phase)


def laggards(records: list[Record], gave_up: Collection[Record] = ()) -> Laggards:
    """Return the ranks that a stopped job is waiting for. A rank that woke up too late counts where it had stood."""
    longest = max((stall.seconds for record in gave_up or records if (stall := last_stall(record))), default=0)

    def standing(record: Record) -> Standing:
        stall = record.pulse and record.pulse.stall
        return Standing(record, stall if stall and stall.seconds >= longest / 3 else None, record in gave_up)

    late = list(map(standing, records))
    step = min(one.status.step for one in late)
    late = [one for one in late if one.status.step == step]
    # A waiting rank has begun a collective that a late one has not.
    counts = [one.stall.collectives if one.stall else None for one in late]
    fewest = min((count for count in counts if count is not None), default=None)
    late = [one for one, count in zip(late, counts) if count in (None, fewest)]
    if working := [one for one in late if not one.waits]:
        earliest = min(place(one.status) for one in working)
        late = [one for one in working if place(one.status) == earliest]
    elif not len(late) < len(records) == records[0].meta.ranks:
        return Laggards([], False)
    return Laggards(late, len(late) < len(records) or all(one.by_itself for one in late))
