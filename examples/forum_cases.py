"""Five crashes that people have asked about on forums, each staged on a small model.

    python forum_cases.py CASE && hf-sentinel diagnose out/CASE

CASE             what happens, and the answer
whisper          It dies at a step that moves with the size of the dataset. The verdict is bad-sample: a transcript
                 has over 448 tokens, and the shuffle decides when it comes up.
two-gpus         "Index out of bounds" on two GPUs. The verdict is bad-sample, with the row and the id. On clean data
                 no row is blamed, and `doctor` tests the copies between the GPUs.
random-segfault  Flan-T5 segfaults thousands of steps in. The verdict is not-reproduced, with checks of the machine.
silent-exit      The run ends without a word in its first backward pass. The report has the step and the phase, and
                 no row. `run --repeat N` measures how often it happens.
first-step       It segfaults at once, with any data. The verdict is bad-setup, with a check of the libraries.
"""

import ctypes
import os
import sys

import numpy as np
import torch
import transformers as hf
from common import QUIET, passages, small

from hf_sentinel import Sentinel

CASE = sys.argv[1]
STEP = int(sys.argv[2]) if len(sys.argv) > 2 else 30


def train(model, dataset, collator, *callbacks, **arguments):
    arguments = hf.TrainingArguments(
        f"out/{CASE}", per_device_train_batch_size=2, **QUIET | {"logging_steps": 1000} | arguments
    )
    # With its checks on, Sentinel would stop the first two cases before step 1.
    sentinel = Sentinel(preflight=False, guard=False, snapshot_steps=500)
    hf.Trainer(model, arguments, collator, dataset, callbacks=[sentinel, *callbacks]).train()


def flan_t5():
    tokenizer = hf.AutoTokenizer.from_pretrained("google/flan-t5-small")
    dataset = passages(60, 30).map(
        lambda row: tokenizer(row["text"], text_target=row["text"][:9]), remove_columns=["text", "label"]
    )
    return small(hf.AutoModelForSeq2SeqLM, "google/flan-t5-small"), dataset, hf.DataCollatorForSeq2Seq(tokenizer)


class MachineFault(hf.TrainerCallback):
    """Stands for unstable hardware: it strikes in one backward pass, whatever the batch."""

    def __init__(self, step, fault):
        self.step, self.fault = step, fault

    def on_step_begin(self, args, state, control, model, **kwargs):
        if state.global_step + 1 == self.step:
            next(model.parameters()).register_hook(lambda _: self.fault())


def whisper():
    """Dies at a step that moves with the size of the dataset."""
    rows = [{"labels": [50] * (449 if row == 11 else 9)} for row in range(16)]

    def collate(some):
        labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["labels"]) for row in some], True, -100)
        return {"input_features": torch.tensor(np.zeros((len(some), 80, 3000), np.float32)), "labels": labels}

    train(small(hf.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny"), rows, collate)


def two_gpus():
    """Asserts "index out of bounds" on GPUs, and raises IndexError on a CPU."""
    model, dataset, collator = flan_t5()
    train(
        model,
        dataset.map(lambda row, i: {"input_ids": [40_000 if i == 11 else 5, *row["input_ids"][1:]]}, with_indices=True),
        collator,
    )


def random_segfault():
    """Segfaults at some step, far into the run."""
    train(*flan_t5(), MachineFault(STEP, lambda: ctypes.string_at(0)), max_steps=STEP + 10)


def silent_exit():
    """Ends without a word in its first backward pass."""
    train(*flan_t5(), MachineFault(1, lambda: os._exit(0)))


def first_step():
    """Segfaults at once, with any dataset and batch size."""
    model, dataset, collator = flan_t5()
    model.lm_head.register_forward_pre_hook(lambda *_: ctypes.string_at(0))  # Stands for a mismatched library.
    train(model, dataset, collator)


{case.__name__.replace("_", "-"): case for case in (whisper, two_gpus, random_segfault, silent_exit, first_step)}[
    CASE
]()
