"""A script that knows nothing of Sentinel: `restartable.py OUTPUT [FAULT...]`. It leaves a hash of its weights.

With sequential rows in batches of four, the second of two ranks draws row 45 at step 6.
"""

import hashlib
import os
import socket
import sys
import time
from pathlib import Path

import transformers as hf

from tests.support import tiny

ROW, STEP = 45, 6


class PausesOnce(hf.TrainerCallback):
    """Gives the test the time to end a host, or to notice a hang."""

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == STEP - 1 and socket.gethostname() == "bravo" and not Path("paused").exists():
            Path("paused").touch()
            time.sleep(600)


def crashes_on_the_row(model, rows):
    def check(_, __, inputs):
        if any(ids[: len(rows[ROW]["input_ids"])] == rows[ROW]["input_ids"] for ids in inputs["input_ids"].tolist()):
            os.kill(os.getpid(), 11)

    model.register_forward_pre_hook(check, with_kwargs=True)


def main(output, *faults):
    rows, model = tiny.causal_rows(80), tiny.gpt2()
    if "bad-id" in faults:
        rows[ROW]["input_ids"][1] = tiny.VOCAB
    if "segfault" in faults:
        crashes_on_the_row(model, rows)
    if "each-node" in faults:  # Transformers 5.27 writes the weights on rank 0 alone, whatever the arguments say.
        model.should_save_on_this_rank = lambda is_main_process: is_main_process
    trainer = tiny.trainer(
        output, model, rows, *[PausesOnce()] * ("pause" in faults), trainer_class=tiny.InOrder, save_strategy="steps",
        save_steps=2, save_on_each_node="each-node" in faults, ddp_backend="gloo",
    )  # fmt: skip
    trainer.train()
    Path(f"weights-{trainer.args.process_index}").write_text(hashlib.sha256(tiny.outcome(trainer)[0]).hexdigest())


if __name__ == "__main__":
    main(*sys.argv[1:])
