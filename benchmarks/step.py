"""What Sentinel adds to a Trainer step, beside the same run without it.

python -m benchmarks.step [CASE ...] [--turns 50] [--processor-time]
"""

import argparse
import queue
import random
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from datasets import Dataset

from hf_sentinel import Sentinel
from hf_sentinel.recording.folder import attempt_at, records_of
from tests.support import tiny

VOCAB = 50_257
"""GPT-2's. Small ids would take fewer bytes in the record than real ones do."""
FOUR_TOKENS = torch.tensor([[4, 5, 6, 7]])


class HostOnly(torch.nn.Module):
    """Twelve layers of negligible width on four tokens: the host's part of a step, which no GPU shortens.

    It also has a table for ids and one for labels, so that the guard has work on the whole batch.
    """

    def __init__(self):
        super().__init__()
        self.layers = tiny.gpt2(n_layer=12, n_embd=4, n_head=1)
        self.table = torch.nn.Embedding(VOCAB, 1).requires_grad_(False)

    def forward(self, input_ids=None, attention_mask=None, labels=None, input_features=None):
        if input_ids is not None and not torch.is_grad_enabled():  # Only while its contract is measured.
            scores = self.table(input_ids).view(-1, 1).expand(-1, VOCAB)
            return {"loss": torch.nn.functional.nll_loss(scores, labels.view(-1))}
        return {"loss": self.own_loss()}

    def own_loss(self):
        return self.layers(input_ids=FOUR_TOKENS, labels=FOUR_TOKENS).loss


class Turns(hf.TrainerCallback):
    """Waits after each turn of steps while the other run has its own, so that both meet the same machine."""

    def __init__(self, steps, clock):
        self.steps, self.clock, self.ticks = steps, clock, []
        self.go, self.means = queue.SimpleQueue(), queue.SimpleQueue()

    def on_step_end(self, *args, **kwargs):
        self.ticks.append(self.clock())
        if len(self.ticks) == self.steps:
            self.means.put(np.diff(self.ticks[1:]).mean())  # The first steps of a turn warm the caches again.
            self.go.get()
            self.ticks = []

    def take(self):
        self.go.put(None)
        return self.means.get(timeout=300)


def in_turns(rows, collator, steps, options, **settings):
    """The plain step and what Sentinel adds: the mean step of each turn, and then the median over the turns.

    The runs are threads of one process, since two processes that do the same differ by up to a tenth.
    """
    turns = options.turns
    arguments = {"per_device_train_batch_size": 8, "max_steps": steps * (turns + 1), "logging_steps": 10**6}
    runs = ("plain", "watched")
    clocks, threads, order, rounds = [Turns(steps, options.clock) for _ in runs], [], random.Random(0), []
    with tempfile.TemporaryDirectory() as folder:
        for run, clock in zip(runs, clocks):
            sentinels = [Sentinel(**settings)] if run == "watched" else []
            trainer = tiny.trainer(folder, HostOnly(), rows, *sentinels, clock, collator=collator, **arguments)
            threads.append(threading.Thread(target=trainer.train, daemon=True))
            threads[-1].start()
            clock.means.get(timeout=300)
        for _ in range(turns):
            means = {clock: clock.take() for clock in order.sample(clocks, len(clocks))}
            rounds.append([means[clock] for clock in clocks])
        for clock, thread in zip(clocks, threads):
            clock.go.put(None)
            thread.join()
        (record,) = records_of(attempt_at(Path(folder)))
        assert arguments["max_steps"] in record.steps, "the watched run was not recorded to its end"
    plain, watched = np.transpose(rounds)
    return np.median(plain), np.median(watched - plain)


def options_for(description, cases, turns):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(cases), help=", ".join(cases))
    parser.add_argument("--turns", type=int, default=turns)
    parser.add_argument(
        "--processor-time", dest="clock", action="store_const", const=time.thread_time, default=time.perf_counter,
        help="count only the training thread's own time, for a machine that has other work",
    )  # fmt: skip
    return parser.parse_args()


def own_collator(rows):
    return {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}


def token_rows(shortest, longest):
    rng = np.random.default_rng(0)
    ids = [rng.integers(4, VOCAB, length) for length in rng.integers(shortest, longest + 1, 4000)]
    return Dataset.from_dict({"input_ids": ids, "attention_mask": list(map(np.ones_like, ids)), "labels": ids})


CASES = {
    "default": lambda: (token_rows(128, 128), hf.default_data_collator),
    "own": lambda: (token_rows(128, 128), own_collator),
    "tensors": lambda: (token_rows(128, 128).with_format("torch"), hf.default_data_collator),
    "padded": lambda: (token_rows(64, 128), hf.DataCollatorForSeq2Seq(tiny.tokenizer())),
    "long": lambda: (token_rows(512, 512), hf.default_data_collator),
}


def main():
    options = options_for(__doc__, CASES, turns=50)
    torch.set_num_threads(1)
    for name in options.cases:
        plain, added = in_turns(*CASES[name](), 10, options)
        print(f"{name}: {added * 1e6:+.0f} us on a step of {plain * 1e3:.2f} ms, {added / plain:.1%}", flush=True)


if __name__ == "__main__":
    main()
