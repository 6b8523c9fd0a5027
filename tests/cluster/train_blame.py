"""A training script for two hosts. Row 21 is rank 1's at step 3, and fails in the way that is given.

Usage: train_blame.py OUTPUT_DIR WAY [TIMEOUT [watchdog]]
"""

import ctypes
import sys
import time
from datetime import timedelta

import torch.distributed as dist
import transformers as hf

from hf_sentinel import Sentinel
from tests.support import faults, tiny
from tests.support.ranks import DDP


class Watchdog(hf.TrainerCallback):
    """Imitates NCCL's watchdog: a thread that is not Python's aborts the rank that waits, and the late one lives on."""

    def __init__(self, seconds):
        self.seconds = seconds

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 2 and args.process_index == 0:
            libc, timer = ctypes.CDLL(None), ctypes.c_ulong()
            aborts = ctypes.cast(libc.abort, ctypes.c_void_p)
            event = (ctypes.c_long * 8)(0, 2 << 32, aborts.value)  # A sigevent that calls abort() in a new thread.
            assert libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
            assert libc.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 0, self.seconds, 0), None) == 0


def main(folder, way, timeout="1800", watchdog=""):
    dist.init_process_group("gloo", timeout=timedelta(seconds=int(timeout)))
    rows, is_guarded = tiny.class_rows(), way == "bad id"
    faults.poisoned(rows[21], tiny.VOCAB if is_guarded else faults.POISON)
    model = tiny.bert() if is_guarded else faults.Classifier(None if way == "stall" else way)
    callbacks = [Sentinel(preflight=False, guard=is_guarded), *([Watchdog(int(timeout) * 3 // 4)] if watchdog else [])]
    callbacks += [faults.DiesOnce(3, "hang", f"{folder}.struck", rank=1)] * (way == "stall")  # No row is at fault.
    tiny.trainer(folder, model, rows, *callbacks, trainer_class=tiny.InOrder, **DDP).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
