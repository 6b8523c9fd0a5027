"""What went wrong in a run, as a value."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from hf_sentinel.failure import Failure, Kind
from hf_sentinel.recording.formats import RecordedBatch
from hf_sentinel.recording.record import Record
from hf_sentinel.replay.trial import Result

_LATE_BATCHES = 8
_IN_A_STEP = ("forward", "backward", "optimizer", "evaluation", "step")


@dataclass(frozen=True, kw_only=True)
class Crash:
    record: Record
    failure: Failure
    known: Literal["rank", "host", "nothing"] = "rank"
    """This much is certain about where the job failed first: on this rank, on its machine, or perhaps elsewhere."""

    @property
    def step(self) -> int:
        return self.record.status.step

    @cached_property
    def in_flight(self) -> list[RecordedBatch]:
        """Return the batches that may have caused it, in the order in which to try them."""
        record, failure, status = self.record, self.failure, self.record.status
        recorded = [batch for number, batch in sorted(record.batches.items()) if number > 0]
        if recorded and recorded[-1].failed and failure.kind != "device":
            return recorded[-1:]
        begun = [batch for batch in recorded if batch.number <= status.batch]
        # Kernels run behind the host, and corrupted memory fails when it is next used.
        if failure.kind == "device" or (failure.kind in ("signal", "killed") and record.ending is None):
            late = [
                b for b in begun if (b.split == "train" and b.step >= status.step - 1) or b in begun[-_LATE_BATCHES:]
            ]
            return late if failure.kind == "device" else late[::-1]
        if status.phase == "optimizer":
            return [batch for batch in begun if batch.step == status.step and batch.split == "train"]
        return [batch for batch in begun[-1:] if batch.number == status.batch and status.phase in _IN_A_STEP]

    @property
    def kind(self) -> Kind:
        return self.failure.kind

    @property
    def raised(self) -> bool:
        return self.record.ending is not None and self.kind != "hang"

    @property
    def checkpoint(self) -> str | None:
        return self.record.checkpoints.get(max(self.record.checkpoints, default=0))

    @property
    def outside_the_step(self) -> bool:
        """Tell whether the user's own code raised while no batch was in the model."""
        in_metrics = self.record.status.phase == "metrics" and self.kind != "device"
        return self.raised and (in_metrics or not self.in_flight)

    @property
    def suspects(self) -> list[int]:
        status = self.record.status
        current = [batch for batch in self.in_flight if batch.split == status.split]
        if self.kind != "device":
            current = [batch for batch in current if batch.step == self.step]
        return sorted({row for batch in current for row in batch.ids or ()} | set(status.fetching or ()))

    def completed(self, split: str) -> list[RecordedBatch]:
        """Return the recorded batches that the run is known to have passed, oldest first."""
        first = min((batch.number for batch in self.in_flight), default=0)
        batches = [batch for number, batch in sorted(self.record.batches.items()) if 0 < number < first]
        return [batch for batch in batches if batch.split == split and not batch.failed]

    def recurs_in(self, result: Result, *, qualified: bool) -> bool:
        """Tell whether a trial shows the same again, allowing for how it looks on another device.

        A replay is `qualified` once it has passed a batch that the run completed. Until then it may be failing for a
        reason of its own, such as a missing GPU, so only a failure of the incident's own kind counts.
        """
        if (again := result.failure) is None:
            return False
        if self.kind == "device":
            return again.kind not in ("memory", "hang", "killed") if qualified else again.kind in ("index", "device")
        # An assert may end a process by a watchdog's abort or a library's exit, and an unchecked index segfaults.
        if self.kind in ("signal", "killed"):
            return again.kind in (self.kind, "signal", "index", "device")
        own = self.failure
        if qualified:
            return again.type == own.type or again.kind == own.kind != "other"
        same_place = again.kind == own.kind and (again.type, again.site) == (own.type, own.site)
        return same_place or again.kind == own.kind in ("index", "hang") or str(again) == str(own)
