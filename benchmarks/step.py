"""What Sentinel adds to a Trainer step, beside the same run without it.

python -m benchmarks.step [--quick]
"""

import os
import queue
import random
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from datasets import Dataset

from hf_sentinel import Sentinel
from hf_sentinel.ranks import Ranks
from hf_sentinel.recording.folder import attempt_at, records_of
from tests.support import tiny
from tests.support.processes import on_two_ranks


class Free(torch.nn.Module):
    """Costs next to nothing, and still has a table for ids and one for labels, so that the guard has work."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(tiny.VOCAB, 1)

    def forward(self, input_ids=None, attention_mask=None, labels=None, input_features=None):
        if input_ids is not None and not torch.is_grad_enabled():  # Only while its contract is measured.
            scores = self.table(input_ids).view(-1, 1).expand(-1, tiny.VOCAB)
            return {"loss": torch.nn.functional.nll_loss(scores, labels.view(-1))}
        return {"loss": self.table.weight.sum()}


class Clock(hf.TrainerCallback):
    def __init__(self):
        self.ticks = []

    def on_step_end(self, *args, **kwargs):
        self.ticks.append(time.perf_counter())


class Turns(Clock):
    """Waits after each turn of steps while the other run has its own, so that both meet the same machine."""

    def __init__(self, steps):
        super().__init__()
        self.steps, self.go, self.means = steps, queue.SimpleQueue(), queue.SimpleQueue()

    def on_step_end(self, *args, **kwargs):
        super().on_step_end()
        if len(self.ticks) == self.steps:
            self.means.put(np.diff(self.ticks[1:]).mean())  # The first steps of a turn warm the caches again.
            self.go.get()
            self.ticks = []

    def take(self):
        self.go.put(None)
        return self.means.get(timeout=300)


def in_turns(rows, collator, steps, turns):
    """The plain step and what Sentinel adds: the mean step of each turn, and then the median over the turns.

    The runs are threads of one process, since two processes that do the same differ by up to a tenth.
    """
    arguments = {"per_device_train_batch_size": 8, "max_steps": steps * (turns + 1), "logging_steps": 10**6}
    clocks, threads, order, pairs = [Turns(steps), Turns(steps)], [], random.Random(0), []
    with tempfile.TemporaryDirectory() as folder:
        for watched, clock in enumerate(clocks):
            trainer = tiny.trainer(folder, Free(), rows, *[Sentinel()] * watched, clock, collator=collator, **arguments)
            threads.append(threading.Thread(target=trainer.train, daemon=True))
            threads[-1].start()
            clock.means.get(timeout=300)
        for _ in range(turns):
            means = {clock: clock.take() for clock in order.sample(clocks, 2)}
            pairs.append([means[clock] for clock in clocks])
        for clock, thread in zip(clocks, threads):
            clock.go.put(None)
            thread.join()
        (record,) = records_of(attempt_at(Path(folder)))
        assert arguments["max_steps"] in record.steps, "the watched run was not recorded to its end"
    return plain_and_added(pairs)


def plain_and_added(pairs):
    return statistics.median(plain for plain, _ in pairs), statistics.median(ours - plain for plain, ours in pairs)


def step_seconds(model, rows, watched, **arguments):
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        tiny.trainer(folder, model(), rows, *[Sentinel()] * watched, clock, logging_steps=10**6, **arguments).train()
    return float(np.median(np.diff(clock.ticks[5:])))


def compare(model, rows, rounds, **arguments):
    return plain_and_added(
        [[step_seconds(model, rows, watched, **arguments) for watched in (0, 1)] for _ in range(rounds)]
    )


def agreement():
    plain = step_seconds(tiny.gpt2, tiny.causal_rows(4000), 0, max_steps=300, ddp_backend="gloo")
    ranks, waits = Ranks.current(), []
    for _ in range(2000):
        started = time.perf_counter()
        ranks.any(False)
        waits.append(time.perf_counter() - started)
    whole = compare(tiny.gpt2, tiny.causal_rows(4000), rounds=3, max_steps=200, ddp_backend="gloo")
    if ranks.rank == 0:
        wait = statistics.median(waits)
        print(f"two ranks: agreeing takes {wait * 1e6:.0f} us, {wait / plain:.1%} of a {plain * 1e3:.1f} ms step")
        print(f"two ranks: all of Sentinel adds {whole[1] / whole[0]:.1%}", flush=True)


def own_collator(rows):
    """Sentinel cannot know that it gives the same batch again, so it records the batch beside the rows."""
    return hf.default_data_collator(rows)


def main():
    rng = np.random.default_rng(0)
    for length, name, collator in (
        (128, "default collator", hf.default_data_collator),
        (128, "DataCollatorForSeq2Seq", hf.DataCollatorForSeq2Seq(tiny.tokenizer())),
        (128, "a collator of one's own", own_collator),
        (512, "default collator", hf.default_data_collator),
    ):
        ids = rng.integers(4, tiny.VOCAB, (4000, length))
        text = Dataset.from_dict({"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids})
        plain, added = in_turns(text, collator, steps=10, turns=400)
        print(
            f"8 x {length} tokens, {name}: +{added * 1e6:.0f} us on a {plain * 1e3:.2f} ms step, {added / plain:.1%}",
            flush=True,
        )
    if "--quick" in sys.argv:
        return
    audio = Dataset.from_dict({"input_features": list(rng.standard_normal((32, 80, 3000), np.float32))}).with_format(
        "torch"
    )
    plain, added = in_turns(audio, hf.default_data_collator, steps=8, turns=10)
    print(
        f"8 Whisper clips: +{added * 1e3:.1f} ms on a {plain * 1e3:.0f} ms step, {added * 1e3 / 7.68:.2f} ms per MB",
        flush=True,
    )
    os.environ["OMP_NUM_THREADS"] = "1"
    on_two_ranks(agreement)


if __name__ == "__main__":
    main()
