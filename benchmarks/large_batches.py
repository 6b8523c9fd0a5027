"""What Sentinel adds to a step whose batch is large, beside one copy of that batch into memory that is already mapped.

python -m benchmarks.large_batches [CASE ...] [--turns 10] [--processor-time]
"""

import statistics
from functools import partial

import numpy as np
import torch
from PIL import Image

from benchmarks.step import in_turns, options_for

ROWS = 8


def features(shape, dtype=torch.float32):
    return [(100 * torch.rand(shape)).to(dtype) for _ in range(2 * ROWS)]


def pictures():
    """The collator gets decoded images, as it does in most vision-language fine-tunes."""
    return [Image.fromarray(one.numpy()) for one in features((816, 816, 3), torch.uint8)]


CASES = {
    "images": partial(features, (3, 816, 816)),
    "audio": partial(features, (2_000_000,)),
    "bfloat16": partial(features, (3, 1155, 1155), torch.bfloat16),
    "uint8": partial(features, (3, 1633, 1633), torch.uint8),
    "pil": pictures,
    "whisper": partial(features, (80, 3000)),
}
"""Each batch has 64 MB, but for Whisper's, which has 7.7 MB and so is recorded whole."""


class Rows(torch.utils.data.Dataset):
    def __init__(self, values):
        first = values[0] if torch.is_tensor(values[0]) else torch.empty(np.shape(values[0]))
        self.values, self.buffers = values, [first.new_zeros((ROWS, *first.shape)) for _ in range(3)]

    def __len__(self):
        return 4000

    def __getitem__(self, index):
        return {"input_features": self.values[index % len(self.values)]}

    def collate(self, rows):
        """The buffers are used in turn, since the time to map new memory varies by more than Sentinel adds."""
        self.buffers.append(batch := self.buffers.pop(0))
        for place, value in zip(batch, (row["input_features"] for row in rows)):
            place.copy_(value if torch.is_tensor(value) else torch.from_numpy(np.array(value)))
        return {"input_features": batch}

    def copy_seconds(self, clock):
        source, target = (one.view(torch.uint8).numpy() for one in self.buffers[:2])
        started = clock()
        np.copyto(target, source)
        return clock() - started


def main():
    options = options_for(__doc__, CASES, turns=10)
    torch.set_num_threads(1)
    for name in options.cases:
        rows = Rows(CASES[name]())
        copies = [rows.copy_seconds(options.clock) for _ in range(10)]
        plain, added = in_turns(rows, rows.collate, 6, options, scan_seconds=0.2, ignore=["duplicate-rows"])
        copy = statistics.median(copies + [rows.copy_seconds(options.clock) for _ in range(10)])
        print(
            f"{name}, {rows.buffers[0].nbytes / 1e6:.1f} MB: {added * 1e3:+.1f} ms on a step of {plain * 1e3:.0f} ms, "
            f"{added / copy:.2f}x a copy of {copy * 1e3:.1f} ms",
            flush=True,
        )


if __name__ == "__main__":
    main()
