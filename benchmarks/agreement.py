"""What the ranks' agreement costs in one step, beside one bare all-reduce of a number over the job's own gloo group.

A short run under Sentinel shows what the ranks ask each other in a step. Those calls are then timed by themselves.
Within a step they also wait for the slowest rank, as the gradients' own all-reduce would otherwise do.

python -m benchmarks.agreement [RANKS ...]
"""

import logging
import sys
import tempfile
import time
from functools import partial
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import transformers as hf

from hf_sentinel import Sentinel
from hf_sentinel.ranks import Ranks
from tests.support import tiny
from tests.support.processes import on_ranks

STEPS, TURNS, CALLS = 6, 15, 10


class LastStep(hf.TrainerCallback):
    """Notes the collectives of the last step. Every one of Sentinel's is an exchange of numbers, or begins with one."""

    def __init__(self, spy):
        self.spy = spy

    def on_step_end(self, *args, **kwargs):
        self.calls = [call.args for call in self.spy.call_args_list]
        self.spy.reset_mock()


def seconds(work):
    dist.barrier()
    started = time.perf_counter()
    for _ in range(CALLS):
        work()
    return (time.perf_counter() - started) / CALLS


def on_each_rank():
    hf.logging.set_verbosity_error()
    logging.getLogger("hf_sentinel").setLevel(logging.ERROR)
    spying = mock.patch.object(Ranks, "_exchanged", autospec=True, side_effect=Ranks._exchanged)
    with tempfile.TemporaryDirectory() as folder, spying as spy:
        last, arguments = LastStep(spy), {"max_steps": STEPS, "ddp_backend": "gloo"}
        arguments["ddp_find_unused_parameters"] = False
        tiny.trainer(folder, tiny.gpt2(), tiny.causal_rows(400), Sentinel(), last, **arguments).train()

    def agree():
        for ranks, numbers in last.calls:
            ranks._exchanged(numbers)

    bare, ours = np.transpose(
        [(seconds(partial(dist.all_reduce, torch.zeros(1))), seconds(agree)) for _ in range(TURNS)]
    )
    if dist.get_rank() == 0:
        print(
            f"{dist.get_world_size()} ranks: {len(last.calls)} collectives take {np.median(ours) * 1e3:.2f} ms, "
            f"{np.median(ours / bare):.1f}x one of {np.median(bare) * 1e3:.2f} ms",
            flush=True,
        )


def main():
    for count in map(int, sys.argv[1:] or (2, 4, 8)):
        assert not any(on_ranks(count, on_each_rank, OMP_NUM_THREADS="1"))


if __name__ == "__main__":
    main()
