"""From the records of an attempt to its first failure, and the batches that were in flight."""

import re
import socket
from dataclasses import replace

from hf_sentinel import process
from hf_sentinel.diagnosis.crash import Crash
from hf_sentinel.failure import Failure
from hf_sentinel.recording import formats
from hf_sentinel.recording.formats import RecordedBatch
from hf_sentinel.recording.record import Record

_SIGNALS = {
    "Segmentation fault": "SIGSEGV", "access violation": "SIGSEGV", "stack overflow": "SIGSEGV", "Aborted": "SIGABRT",
    "Bus error": "SIGBUS", "Illegal instruction": "SIGILL", "Floating": "SIGFPE",
}  # fmt: skip
_LATE_BATCHES = 8
_IN_A_STEP = ("forward", "backward", "optimizer", "evaluation", "step")


def first_crashes(records: list[Record]) -> list[Crash]:
    """Return the crashes of the ranks that failed by themselves, earliest first. The rest noticed, or were ended."""
    crashes = [
        Crash(record=record, failure=failure, step=record.status.step, in_flight=_in_flight(record, failure))
        for record in records
        if (failure := _failure_of(record))
    ]

    def weight(crash: Crash) -> int:
        if crash.failure.from_outside:
            return 3 if crash.failure.type == "SIGTERM" else 2
        return int(crash.kind == "killed")

    def moment(crash: Crash) -> float:
        return crash.record.ending.time if crash.record.ending else crash.record.last_sign_of_life

    lowest = min(map(weight, crashes), default=0)
    return sorted((crash for crash in crashes if weight(crash) == lowest), key=moment)


def _in_flight(record: Record, failure: Failure) -> list[RecordedBatch]:
    status = record.status
    recorded = [batch for number, batch in sorted(record.batches.items()) if number > 0]
    if recorded and recorded[-1].failed and failure.kind != "device":
        return recorded[-1:]
    begun = [batch for batch in recorded if batch.number <= status.batch]
    # Kernels run behind the host, and corrupted memory fails when it is next used.
    if failure.kind == "device" or (failure.kind in ("signal", "killed") and record.ending is None):
        late = [b for b in begun if (b.split == "train" and b.step >= status.step - 1) or b in begun[-_LATE_BATCHES:]]
        return late if failure.kind == "device" else late[::-1]
    if status.phase == "optimizer":
        return [batch for batch in begun if batch.step == status.step and batch.split == "train"]
    return [batch for batch in begun[-1:] if batch.number == status.batch and status.phase in _IN_A_STEP]


def _failure_of(record: Record) -> Failure | None:
    """Return the rank's failure. After a kernel's assert lines, whatever ended it was only how the assert surfaced."""
    failure = _ending_of(record)
    if failure and failure.type == "SIGABRT" and record.exit and record.exit.hardware:  # NCCL's watchdog has met it.
        return replace(failure, kind="device", hardware=record.exit.hardware)
    if failure and record.exit and record.exit.asserts and not failure.from_outside:
        return replace(failure, kind="device")
    return failure


def _ending_of(record: Record) -> Failure | None:
    seen, fault = record.exit, record.text(formats.FAULT)
    if seen and seen.hung:
        return Failure(kind="hang", type="hang", message=seen.description, stack=stack_in(record.text(formats.STACKS)))
    if record.ending:
        return record.ending.failure
    if header := re.search(r"(?:Fatal Python error|Windows fatal exception): (.*)", fault):
        name = next((name for text, name in _SIGNALS.items() if text in header[1]), "a fatal error")
        return Failure(kind="signal", type=name, message=header[1], stack=stack_in(fault))
    if record.told_to_end and (terminated := record.text(formats.TERMINATED)):
        return Failure(kind="killed", type="SIGTERM", message="the process was told to end", stack=stack_in(terminated))
    before, now = record.meta.oom_kills, process.oom_kills() if record.meta.host == socket.gethostname() else None
    if seen.oom_killed if seen else before is not None and now is not None and now > before:
        return Failure(kind="memory", type="SIGKILL", message="the host's OOM-kill counter rose since the run began")
    if seen and seen.description:
        return Failure(kind="killed", type=seen.signal or "silent exit", message=f"it ended with {seen.description}")
    return Failure(kind="killed", type="SIGKILL or a silent exit", message="the process left no exception and no stack")


def stack_in(dump: str) -> str:
    """Return the frames of the thread that crashed, outermost first like a traceback."""
    blocks = [block for block in re.split(r"\n(?=\S)", dump) if "File " in block]
    current = next((block for block in blocks if block.startswith("Current thread")), blocks[-1] if blocks else "")
    frames = [
        line
        for line in current.splitlines()
        if line.lstrip().startswith("File ") and "/torch/nn/modules/module.py" not in line
    ]
    return "\n".join(reversed(frames[:12]))
