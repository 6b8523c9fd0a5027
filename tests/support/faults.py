"""Models that fail in ways that no rule foresees."""

import ctypes
import os
import signal
from pathlib import Path

import torch
import transformers as hf
from torch import nn

from tests.support.tiny import CLASSES, VOCAB

POISON, PARTNER = VOCAB - 1, VOCAB - 2
"""Valid ids that ordinary rows never hold."""


def die(way):
    if way == "segfault":
        ctypes.string_at(0)
    elif way == "abort":
        os.abort()
    elif way == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif way == "exit":
        os._exit(0)
    elif way == "hang":
        signal.pause()
    raise {"memory": torch.OutOfMemoryError}.get(way, RuntimeError)(f"the custom kernel gave up ({way})")


def poisoned(row, token=POISON, position=2):
    row["input_ids"][position] = token
    return row


class Classifier(nn.Module):
    """Dies on a batch that holds every one of `triggers`; on any batch if there are none."""

    def __init__(self, way=None, triggers=(POISON,)):
        super().__init__()
        torch.manual_seed(0)
        self.way, self.triggers = way, triggers
        self.table, self.drop, self.head = nn.Embedding(VOCAB, 8), nn.Dropout(0.1), nn.Linear(8, CLASSES)

    def forward(self, input_ids, attention_mask=None, labels=None):
        hidden = self.drop(self.table(input_ids)).mean(1)
        if self.way == "nan":
            hidden = hidden / (input_ids != POISON).all(1, keepdim=True)
        elif self.way and all((input_ids == token).any() for token in self.triggers):
            die(self.way)
        logits = self.head(hidden)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


class Regressor(nn.Module):
    """With plain SGD, one huge target sends the weights so far that the next step overflows."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(2, 1)

    def forward(self, features, labels):
        predicted = self.layer(features).squeeze(-1)
        return {"loss": (predicted - labels).pow(2).mean() + 1e-3 * predicted.exp().mean()}


def regression_rows(count=48):
    return [{"features": [0.5 + index % 5 / 10, 1.0], "labels": index % 3 / 3} for index in range(count)]


class DiesOnce(hf.TrainerCallback):
    """A fault of the machine: it strikes in one backward pass, and only in the first process to get there."""

    def __init__(self, step, way, marker, rank=0):
        self.step, self.way, self.marker, self.rank = step, way, Path(marker), rank

    def on_step_begin(self, args, state, control, model=None, **kwargs):
        if state.global_step + 1 == self.step and args.process_index == self.rank and not self.marker.exists():
            self.marker.touch()
            next(p for p in model.parameters() if p.requires_grad).register_hook(lambda _: die(self.way))


class Misbehaves:
    """For a `Worker` to host."""

    def pid(self):
        return os.getpid()

    def hang(self):
        signal.pause()

    def swell(self):
        self.held = torch.ones(500 << 20)
        signal.pause()
