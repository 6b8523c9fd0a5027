"""What Sentinel adds to a Trainer step, beside the same run without it.

python -m benchmarks.step
"""

import multiprocessing
import os
import statistics
import tempfile
import time

import numpy as np
import torch
import transformers as hf
from datasets import Dataset

from hf_sentinel import Sentinel
from hf_sentinel.ranks import Ranks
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

    def __init__(self, pipe, steps):
        super().__init__()
        self.pipe, self.steps = pipe, steps

    def on_step_end(self, *args, **kwargs):
        super().on_step_end()
        if len(self.ticks) == self.steps:
            self.pipe.send(np.diff(self.ticks[2:]).mean())  # The first steps of a turn warm the caches again.
            self.pipe.recv()
            self.ticks = []


def train(pipe, rows, watched, collator, steps, turns):
    callbacks = [*[Sentinel()] * watched, Turns(pipe, steps)]
    arguments = {"per_device_train_batch_size": 8, "max_steps": steps * turns, "logging_steps": 10**6}
    with tempfile.TemporaryDirectory() as folder:
        tiny.trainer(folder, Free(), rows, *callbacks, collator=collator, **arguments).train()


def in_turns(rows, collator, steps, turns):
    """The plain step and what Sentinel adds: the mean step of each turn, and then the median over the turns."""
    runs, context = [], multiprocessing.get_context("spawn")
    for watched in (0, 1):
        ours, theirs = context.Pipe()
        process = context.Process(target=train, args=(theirs, rows, watched, collator, steps, turns))
        process.start()
        theirs.close()
        ours.recv()
        runs.append((process, ours))
    pairs = [[pipe.send(None) or pipe.recv() for _, pipe in runs] for _ in range(turns - 1)]
    for process, pipe in runs:
        pipe.send(None)
        process.join()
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


def main():
    rng = np.random.default_rng(0)
    ids = rng.integers(4, tiny.VOCAB, (4000, 128))
    text = Dataset.from_dict({"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids})
    for name, collator in (
        ("DataCollatorForSeq2Seq", hf.DataCollatorForSeq2Seq(tiny.tokenizer())),
        ("default collator", hf.default_data_collator),
    ):
        plain, added = in_turns(text, collator, steps=50, turns=60)
        print(
            f"8 x 128 tokens, {name}: +{added * 1e6:.0f} us on a {plain * 1e3:.2f} ms step, {added / plain:.1%}",
            flush=True,
        )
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
