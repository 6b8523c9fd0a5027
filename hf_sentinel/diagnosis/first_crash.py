"""From the records of an attempt to its first failure."""

import re
from dataclasses import replace

from hf_sentinel import process
from hf_sentinel.diagnosis.crash import Crash
from hf_sentinel.diagnosis.waiting import Standing, laggards, last_stall, place
from hf_sentinel.failure import NON_FINITE_GRADIENTS, Failure
from hf_sentinel.recording import formats
from hf_sentinel.recording.record import Record
from hf_sentinel.recording.stacks import is_from_another_thread, stack_in

_SIGNALS = {
    "Segmentation fault": "SIGSEGV", "access violation": "SIGSEGV", "stack overflow": "SIGSEGV", "Aborted": "SIGABRT",
    "Bus error": "SIGBUS", "Illegal instruction": "SIGILL", "Floating": "SIGFPE",
}  # fmt: skip
_LONG_STALL = 300
"""This is half of NCCL's default timeout, which a group of some ranks may have whatever the job's own is."""
_ITSELF, _UNCLEAR, _TERMINATED, _NOTICED = range(4)


def first_crashes(records: list[Record]) -> list[Crash]:
    """Return the crashes that may have been the first, likeliest first. The other ranks waited, or were ended."""
    crashes = [Crash(record=record, failure=failure) for record in records if (failure := failure_of(record))]
    if not crashes or records[0].meta.ranks == 1:
        return crashes
    weights = list(map(_weight, crashes))
    lowest, is_whole = min(weights), len(records) == records[0].meta.ranks
    first = sorted(
        (one for one, weight in zip(crashes, weights) if weight == lowest), key=lambda one: place(one.record.status)
    )
    if lowest == _ITSELF:  # One rank's gradients that are not finite are soon those of all.
        is_shared = not is_whole and first[0].failure == NON_FINITE_GRADIENTS
        return [replace(one, known="nothing") for one in first] if is_shared else first
    return _after_a_hang(crashes, records, is_whole) or _among(first, is_sure=is_whole and lowest != _NOTICED)


def _weight(crash: Crash) -> int:
    """Return how likely it is that the rank's end only followed another's."""
    stall = last_stall(crash.record)
    if crash.failure.hardware:
        return _ITSELF
    if crash.kind == "peer" or (
        crash.raised and _stood_long(crash.record) and Standing(crash.record, stall, False).waits
    ):
        return _NOTICED
    if crash.failure.from_outside:
        return _TERMINATED
    saw_an_assert = crash.record.exit and crash.record.exit.asserts
    return _UNCLEAR if crash.kind == "killed" or (_by_its_backend(crash) and not saw_an_assert) else _ITSELF


def _by_its_backend(crash: Crash) -> bool:
    """Tell whether the backend ended the rank. NCCL's watchdog thread aborts for its own device, and for a peer."""
    is_abort = crash.failure.type == "SIGABRT" and is_from_another_thread(crash.record.fault)
    return is_abort or crash.failure.type == "DistBackendError"


def _stood_long(record: Record) -> bool:
    stall = last_stall(record)
    return bool(record.pulse and stall and stall.seconds >= min(record.pulse.timeout / 2, _LONG_STALL))


def _after_a_hang(crashes: list[Crash], records: list[Record], is_whole: bool) -> list[Crash]:
    """Return the crashes of the ranks that were late, if the job ended because it waited for them."""
    by_record = {one.record: one for one in crashes}
    aborted = [one for one in crashes if _by_its_backend(one)]
    gave_up = {one.record for one in crashes if _weight(one) == _NOTICED and one.raised} | {
        one.record for one in aborted
    }
    found = laggards(list(by_record), gave_up)
    if any((record.exit and record.exit.hung) or _stood_long(record) for record in records):
        if late := [_as_hang(by_record[one.record], one, outlasted=bool(one.stall)) for one in found.late]:
            return _among(late, is_sure=found.is_sure or is_whole)
        return [replace(one, failure=replace(one.failure, kind="peer"), known="nothing") for one in crashes]
    # After a shorter wait a watchdog may have aborted for its own device, so that rank is tried as well.
    waited = [Standing(one.record, last_stall(one.record), False) for one in aborted]
    waited = [one for one in waited if one.stall or not one.record.pulse]
    is_clear = any(one.waits for one in waited) or all(one.by_itself for one in found.late)
    if waited and found.late and is_clear and not any(one.gave_up for one in found.late):
        late = [_as_hang(by_record[one.record], one, outlasted=False) for one in found.late]
        return _among(late, is_sure=True) + [replace(one, known="nothing") for one in aborted]
    return []


def _as_hang(crash: Crash, standing: Standing, *, outlasted: bool) -> Crash:
    """Return a late rank's crash as a hang, unless it had died. `outlasted` says that it lived through the wait."""
    record, stall = crash.record, standing.stall
    if crash.kind == "killed" and not (record.exit or crash.failure.from_outside or outlasted):
        return crash
    message = f"it stood still for {stall.seconds:.0f} s or more" if stall else "the other ranks waited for it"
    record.status = standing.status  # It may have woken up after the others had given up.
    return replace(crash, failure=Failure(kind="hang", type="hang", message=message, stack=standing.stack))


def _among(crashes: list[Crash], *, is_sure: bool) -> list[Crash]:
    """Note on each crash how much is known. `is_sure` says that the first failure is one of these."""
    if not is_sure or len({one.record.meta.host for one in crashes}) > 1:
        return [replace(one, known="nothing") for one in crashes]
    return [replace(one, known="host") for one in crashes] if len(crashes) > 1 else crashes


def failure_of(record: Record) -> Failure | None:
    """Return the rank's failure. After a kernel's assert lines, whatever ended it was only how the assert surfaced."""
    failure = _ending_of(record)
    if failure and failure.type == "SIGABRT" and record.exit and record.exit.hardware:  # NCCL's watchdog has met it.
        return replace(failure, kind="device", hardware=record.exit.hardware)
    if failure and record.exit and record.exit.asserts and not failure.from_outside:
        return replace(failure, kind="device")
    return failure


def _ending_of(record: Record) -> Failure | None:
    seen, fault = record.exit, record.fault
    if seen and seen.hung and record.meta.ranks == 1:
        return Failure(kind="hang", type="hang", message=seen.description, stack=stack_in(record.text(formats.STACKS)))
    if record.ending:
        return record.ending.failure
    if header := re.search(r"(?:Fatal Python error|Windows fatal exception): (.*)", fault):
        name = next((name for text, name in _SIGNALS.items() if text in header[1]), "a fatal error")
        return Failure(kind="signal", type=name, message=header[1], stack=stack_in(fault))
    if record.told_to_end and (terminated := record.text(formats.TERMINATED)):
        return Failure(kind="killed", type="SIGTERM", message="the process was told to end", stack=stack_in(terminated))
    if record.is_local and record.alive and not seen:
        return Failure(kind="peer", type="no failure", message="the process is still there")
    before, now = record.meta.oom_kills, process.oom_kills() if record.is_local else None
    if seen.oom_killed if seen else before is not None and now is not None and now > before:
        return Failure(kind="memory", type="SIGKILL", message="the host's OOM-kill counter rose since the run began")
    if seen and seen.description:
        return Failure(kind="killed", type=seen.signal or "silent exit", message=f"it ended with {seen.description}")
    return Failure(kind="killed", type="SIGKILL or a silent exit", message="the process left no exception and no stack")
