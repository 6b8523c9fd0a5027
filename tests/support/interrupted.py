"""A run that goes on until it is told to end. As a script it takes the output folder, and then `jit` or nothing."""

import sys
import time
from pathlib import Path

import transformers as hf

from hf_sentinel import Sentinel
from tests.support import tiny
from tests.support.kills import OFF

STEPS, WAITS_AFTER = 12, 9


class Waits(hf.TrainerCallback):
    """Calls `wait` between two steps, and leaves a file when it does."""

    def __init__(self, wait):
        self.wait = wait

    def on_log(self, args, state, control, **_):
        if state.global_step == WAITS_AFTER:
            Path(args.output_dir, f"waiting-{args.process_index}").touch()
            self.wait(control)


def trainer_that_waits(folder, wait, *callbacks, **arguments):
    arguments = {"max_steps": STEPS, "save_strategy": "steps", "save_steps": 4} | arguments
    sentinel = Sentinel(**OFF, snapshot_steps=0)
    return tiny.trainer(folder, tiny.gpt2(), tiny.causal_rows(), sentinel, Waits(wait), *callbacks, **arguments)


def jit_trainer(folder, first=lambda: None):
    """It calls `first`, and waits until `enable_jit_checkpoint` has heard of SIGTERM."""

    def wait(_):
        first()
        while not manager.is_checkpoint_requested:
            time.sleep(0.05)

    trainer = trainer_that_waits(folder, wait, enable_jit_checkpoint=True)
    (manager,) = (one.jit_manager for one in trainer.callback_handler.callbacks if hasattr(one, "jit_manager"))
    manager.kill_wait = 0.1
    return trainer


if __name__ == "__main__":
    folder, *jit = sys.argv[1:]
    (jit_trainer(folder) if jit else trainer_that_waits(folder, lambda _: time.sleep(1000))).train()
