"""The scan of data that only the user's code can read, and what the callback's start costs in time and memory.

python -m benchmarks.start
"""

import logging
import os
import statistics
import tempfile
import threading
import time

import numpy as np
import polars as pl
import psutil
import pyarrow as pa
import torch
import transformers as hf
from datasets import Dataset

from hf_sentinel import Sentinel, preflight
from tests.support import tiny

SCAN_SECONDS = 3


class Rows(torch.utils.data.Dataset):
    def __init__(self, held, length, read):
        self.held, self.length, self.read = held, length, read

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(self.held, index)

    def collate(self, rows):
        return hf.default_data_collator(rows)


def row_of(ids):
    return {"input_ids": ids, "labels": ids}


def ids(*shape):
    return np.random.default_rng(0).integers(4, tiny.VOCAB, shape)


def scanned():
    stored = Dataset.from_dict({"ids": ids(20_000, 128)})
    return {
        "lists of 128": Rows(ids(20_000, 128).tolist(), 20_000, lambda held, index: row_of(held[index])),
        "tensors of 128": Rows(torch.tensor(ids(20_000, 128)), 20_000, lambda held, index: row_of(held[index])),
        "tensors made from lists": Rows(
            ids(20_000, 128).tolist(), 20_000, lambda held, index: row_of(torch.tensor(held[index]))
        ),
        "a transform": stored.with_transform(lambda some: row_of(some["ids"])),
    }


def read_into_arrow(dataset):
    rows = [dataset[index] for index in range(len(dataset))]
    if torch.is_tensor(rows[0]["input_ids"]):
        rows = [{name: value.numpy() for name, value in row.items()} for row in rows]
    pa.Table.from_pylist(rows)


def scan(dataset):
    assert preflight(dataset, vocab_size=tiny.VOCAB).splits[0].checked == len(dataset)


def timed(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def awkward():
    """Each is made when it is asked for, so that one's memory does not slow another's forks."""
    nested = [[{"id": 4 + number % 90} for number in range(500)] for _ in range(500)]
    yield "500 lists of 500 dicts", Rows(nested, 500, lambda held, i: row_of([one["id"] for one in held[i][:8]]))
    del nested
    yield "1,000 x 512 ids in lists", Rows(ids(1000, 512).tolist(), 1000, lambda held, i: row_of(held[i][:8]))
    frame = pl.DataFrame({"ids": ids(1_000_000, 30)})
    yield "a 240 MB polars frame", Rows(frame, len(frame), lambda held, i: row_of(held.row(i)[0]))
    del frame
    yield "0.2 s a row", Rows(None, 1000, lambda _, i: time.sleep(0.2) or row_of([5] * 8))
    lock = threading.Lock()
    with lock:
        yield "a row that waits for a lock", Rows(lock, 1000, lambda held, i: wait_in_forks(held) or row_of([5] * 8))


def wait_in_forks(lock, parent=psutil.Process().pid):  # noqa: B008
    if psutil.Process().pid != parent:
        lock.acquire()


class FirstStep(hf.TrainerCallback):
    def on_step_begin(self, *args, **kwargs):
        self.time = time.perf_counter()


def start(dataset, *callbacks):
    """Seconds from `train()` to step 1, and the most that this process grew meanwhile, in MB."""
    process, first, done = psutil.Process(), FirstStep(), threading.Event()
    with tempfile.TemporaryDirectory() as folder:
        trainer = tiny.trainer(folder, tiny.gpt2(), dataset, *callbacks, first, collator=dataset.collate, max_steps=1)
        sizes = [process.memory_info().rss]

        def follow():
            while not done.wait(0.005):
                sizes.append(process.memory_info().rss)

        threading.Thread(target=follow).start()
        started = time.perf_counter()
        trainer.train()
        done.set()
    return first.time - started, (max(sizes) - sizes[0]) / 1e6


def main():
    logging.getLogger("hf_sentinel").setLevel(logging.ERROR)
    for name, dataset in scanned().items():
        rounds = [(timed(read_into_arrow, dataset), timed(scan, dataset)) for _ in range(6)][1:]
        baseline, ours = map(statistics.median, zip(*rounds))
        print(f"20,000 rows, {name}: {ours:.2f} s, {ours / baseline:.2f}x reading them into pyarrow", flush=True)
    start(Rows(None, 8, lambda *_: row_of([5] * 8)), Sentinel())  # This does the imports.
    for name, dataset in awkward():
        plain, plain_size = start(dataset)
        watched, size = start(dataset, Sentinel(scan_seconds=SCAN_SECONDS))
        print(f"{name}, scan_seconds={SCAN_SECONDS}: {watched - plain:+.2f} s, {size - plain_size:+.0f} MB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["HF_SENTINEL_CACHE"]:
        main()
