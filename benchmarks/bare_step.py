"""A baseline for the step: only the library and system calls of guarding and recording, in a straight line.

It keeps no row ids, random state or learning rates, looks at no shapes, and nothing can read what it writes.
"""

import os

import msgspec
import xxhash

from hf_sentinel.recording.ring import _GROWTH


def make_bare(trainer, files, *, stores_batches):
    """`files` are two descriptors, for the ring and the status."""
    ring, status = files
    encode = msgspec.msgpack.Encoder(enc_hook=lambda tensor: tensor.numpy().tobytes()).encode
    collator, backward, clip = trainer.data_collator, trainer.accelerator.backward, trainer.accelerator.clip_grad_norm_
    offset = size = 0

    def collate(rows):
        nonlocal offset, size
        os.pwrite(status, b"d", 0)
        parts, batch = [encode(rows)], collator(rows)
        for name in batch if stores_batches else ("input_ids", "labels"):
            array = batch[name].numpy()
            _, most = array.item(array.argmin()), array.item(array.argmax())
            if stores_batches:
                parts.append(array.astype("u2" if most > 255 else "u1"))
        frame = b"".join(parts)
        xxhash.xxh3_64_intdigest(frame)
        if offset + len(frame) > size:
            size += os.pwrite(ring, bytes(_GROWTH), size)
        offset += os.pwrite(ring, frame, offset)
        os.pwrite(status, b"f", 0)
        return batch

    def marked_backward(loss, **options):
        os.pwrite(status, b"b", 0)
        backward(loss, **options)
        os.pwrite(status, b"o", 0)

    def read_norm(*arguments):
        norm = clip(*arguments)
        float(norm)
        return norm

    trainer.data_collator = collate
    trainer.accelerator.backward, trainer.accelerator.clip_grad_norm_ = marked_backward, read_norm
