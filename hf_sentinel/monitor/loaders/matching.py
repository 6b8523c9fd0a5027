"""Recognising a batch by its content, after code that may have dropped, reordered or changed batches."""

from collections import deque
from contextlib import suppress

import torch
import xxhash

from hf_sentinel.data.ragged import entries_of
from hf_sentinel.monitor.note import BatchNote
from hf_sentinel.probe.step import Batch
from hf_sentinel.recording.codec import BatchEncoder

_NOT_WORTH_COPYING = 1 << 20
"""A tensor of more bytes is hashed where it lies."""
_Digests = dict[str, int]
"""A checksum of each entry of a batch, the largest entry first."""


class Matcher:
    def __init__(self, capacity: int) -> None:
        """At most `capacity` notes are kept, since some batches never reach a step in this process."""
        self._waiting: deque[tuple[_Digests, BatchNote]] = deque(maxlen=capacity)

    def add(self, note: BatchNote) -> None:
        if digests := _digests(on_host(note.batch)):
            self._waiting.append((digests, note))
        note.batch = None

    def note_for(self, batch: Batch) -> BatchNote:
        """The oldest note whose batch this still is, or else one without rows.

        It still is that batch if it has the largest entry, and if no entry that it has differs.
        """
        batch, note = on_host(batch), BatchNote()
        found = _digests(batch) if self._waiting else {}
        for place, (digests, waiting) in enumerate(self._waiting):
            if next(iter(digests)) in found and all(found.get(name, one) == one for name, one in digests.items()):
                note = waiting
                del self._waiting[place]
                break
        note.batch = batch
        return note


def on_host(batch: Batch) -> Batch:
    """Return the batch, or a copy on the host if it has tensors on a device. Copying waits for the device."""
    with suppress(Exception):
        entries = entries_of(batch) or {}
        if away := {name: one for name, one in entries.items() if isinstance(one, torch.Tensor) and not one.is_cpu}:
            return entries | {name: tensor.detach().cpu() for name, tensor in away.items()}
    return batch


def _digests(batch: Batch) -> _Digests:
    """Return a checksum of each entry of the batch that can be encoded whole."""
    encoder, found = BatchEncoder(), []
    with suppress(Exception):
        for name, value in (entries_of(batch) or {"": batch}).items():
            encoder.exact = True
            if isinstance(value, torch.Tensor) and value.nbytes > _NOT_WORTH_COPYING:
                content = value.detach().contiguous().view(-1).view(torch.uint8).numpy().data
            else:
                content = encoder.encode(value)
            found += [(-len(content), name != "input_ids", name, xxhash.xxh3_64_intdigest(content))] * encoder.exact
        return {name: digest for *_, name, digest in sorted(found, key=lambda entry: entry[:2])}
    return {}
