"""What the record shows without running anything."""

from contextlib import suppress
from functools import partial

import msgspec
import numpy as np
from msgspec.structs import replace

from hf_sentinel.checking.checker import Checker, Found, batch_chunk, host_arrays
from hf_sentinel.checking.examples import Describer
from hf_sentinel.checking.observation import Observation
from hf_sentinel.checking.roles import as_stored
from hf_sentinel.contract import Contract
from hf_sentinel.diagnosis.crash import Crash
from hf_sentinel.guard.judging import Guard
from hf_sentinel.guard.provenance import Fault, fault_of
from hf_sentinel.guard.tracing import trace
from hf_sentinel.messages import InputError
from hf_sentinel.recording.codec import decode
from hf_sentinel.recording.folder import RunFolder
from hf_sentinel.recording.formats import RecordedBatch
from hf_sentinel.recording.record import Record
from hf_sentinel.rules import select
from hf_sentinel.rules.base import Rule
from hf_sentinel.rules.chunk import Chunk

_LONGEST_SUSPECTS = 3
_EARLIER_BATCHES = 1000


def recorded_rows(batch: RecordedBatch) -> list[object]:
    with suppress(msgspec.DecodeError, ValueError, TypeError):
        return list(decode(batch.rows)) if batch.rows else []
    return []


def faults_in(batch: RecordedBatch, contract: Contract) -> list[Fault]:
    """Return the errors of the recorded tensors, each with where its values came from."""
    chunk, rows = _chunk_of(batch), recorded_rows(batch)
    return [fault_of(found, chunk, rows, contract) for found in _errors(batch, contract)]


def _chunk_of(batch: RecordedBatch) -> Chunk:
    return batch_chunk(host_arrays(decode(batch.collated) if batch.collated else {}), batch.split == "train")


def _errors(batch: RecordedBatch, contract: Contract) -> list[Found]:
    return Checker(select(), contract).errors(decode(batch.collated), batch.split == "train") if batch.collated else []


def by_the_rules(crash: Crash, contract: Contract | None) -> tuple[RecordedBatch, list[Observation]] | None:
    """Return the first batch in flight with an error that its stored rows show too."""
    if contract is None or crash.kind in ("killed", "hang") or (contract.own_code and crash.kind != "device"):
        return None
    rules = select()
    if crash.kind == "device":
        contract, rules = _after_an_assert(crash, contract)
    guard = Guard(rules, contract, Describer(None, crash.record.meta.id_column, contract.predicts_tokens))
    for batch in crash.in_flight:
        rows, training = recorded_rows(batch), batch.split == "train"
        if batch.collated and rows and guard.errors(tensors := decode(batch.collated), training):
            collate = partial(as_stored, extra=contract.depths)
            traced = trace(guard, tensors, rows, batch.ids, collate, split=batch.split)
            if traced.positions:
                return batch, traced.observations
    return None


def _after_an_assert(crash: Crash, contract: Contract) -> tuple[Contract, list[Rule]]:
    """An assert shows that some index was out of range, so the limits of the model's tables now hold for certain.

    The user's own code may still give a meaning to what they forbid. What it has let through before is no cause.
    """
    ranges = {name: replace(valid, certain=True) for name, valid in contract.ranges.items()}
    strict, rules = replace(contract, own_code=False, ranges=ranges), select()
    if not contract.own_code:
        return strict, rules
    earlier = [batch for batch in crash.record.batches.values() if 0 < batch.step < crash.step - 1]
    for batch in earlier[-_EARLIER_BATCHES:]:
        for found in _errors(batch, strict):
            if found.rule.judges_values and (valid := ranges.get(found.column)):
                ranges[found.column] = replace(valid, allowed=(*valid.allowed, *found.values(_chunk_of(batch))))
            else:
                rules = [rule for rule in rules if rule is not found.rule]
    return strict, rules


def longest_rows(crash: Crash) -> list[int]:
    sizes = {}
    for batch in crash.in_flight:
        for number, row in zip(batch.ids or (), recorded_rows(batch)):
            values = row.values() if isinstance(row, dict) else row if isinstance(row, list) else ()
            sizes[number] = sum(
                value.size if isinstance(value, np.ndarray) else len(value) if isinstance(value, list) else 0
                for value in values
            )
    return sorted(sizes, key=lambda number: -sizes[number])[:_LONGEST_SUSPECTS]


def another_attempt_passed(crash: Crash) -> str | None:
    """Return the name of an attempt that completed this step on the same batch."""
    record, step = crash.record, crash.record.status.step
    if record.status.split != "train" or step not in record.steps or not record.meta.identity:
        return None
    for attempt in RunFolder(record.path.parents[1]).attempts():
        with suppress(InputError):
            other = Record(attempt / record.path.name)
            same = attempt != record.path.parent and other.meta.identity == record.meta.identity
            # Two steps further, since an assert surfaces late.
            if same and other.steps.get(step) == record.steps[step] and (other.has_finished or step + 2 in other.steps):
                return attempt.name
    return None
