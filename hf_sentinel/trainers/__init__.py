"""All that is known of the private parts of trainers. `protocol.py` says what an adapter in `kinds/` provides.

An adapter stands around the user's trainer, and the same class stands around its replica in a child process.
`entry_points.py` wraps `train`, `evaluate` and `predict`. Within such a call, `hooks.py` wraps the trainer's methods
for its listeners, which are the monitor and the rehearsal.
"""

import os
import pkgutil
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module

import torch
from transformers import Trainer

from hf_sentinel.messages import InputError
from hf_sentinel.probe.capsule import Capsule
from hf_sentinel.probe.destination import Destination, Fill
from hf_sentinel.probe.hollow import hollow_like
from hf_sentinel.probe.monkeypatches import apply_patches
from hf_sentinel.probe.replica import Replica
from hf_sentinel.trainers import kinds
from hf_sentinel.trainers.lineage import name_of
from hf_sentinel.trainers.loop import PlainLoop
from hf_sentinel.trainers.stock import StockTrainer
from hf_sentinel.trainers.stock_capsule import bare_trainer, complete_trainer, tokenizer_of


@cache
def all_adapters() -> dict[str, type[StockTrainer]]:
    """Return the adapters in `kinds/`, under each name in their `adapts`."""
    modules = [import_module(found.name) for found in pkgutil.iter_modules(kinds.__path__, f"{kinds.__name__}.")]
    return {
        name: value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, StockTrainer)
        for name in vars(value).get("adapts", ())
    }


def adapter_for(trainer: Trainer) -> StockTrainer:
    """Return the adapter for the trainer's nearest class that has one, or else for its library, or else the stock."""
    adapters, classes = all_adapters(), list(map(name_of, type(trainer).__mro__))
    names = [*classes, *(name.partition(".")[0] for name in classes)]
    return next((adapters[name] for name in names if name in adapters), StockTrainer)(trainer)


def restore(capsule: Capsule, fill: Fill = hollow_like, device: str = "cpu") -> Replica[StockTrainer | PlainLoop]:
    """Unpack a capsule in a child process. `fill` makes a tensor for each weight that was left out."""
    if capsule.obstacle:
        raise InputError(capsule.obstacle)
    sys.path += [entry for entry in capsule.path if entry not in sys.path]
    with suppress(OSError):
        os.chdir(capsule.folder)
    to = Destination(fill, torch.device(device))
    shared = bare_trainer(capsule, device) if "trainer" in capsule.parts else {}
    model = shared["model"] = capsule.load("model", shared, to)
    if device != "cpu":
        model.to(device)  # Under a device map, parts of it were on the host.
    if "tokenizer" in capsule.parts:
        shared["tokenizer"] = tokenizer_of(capsule, shared)
    apply_patches(capsule, shared, to)
    collators = capsule.load_all("collator", shared, Destination(fill, torch.device("cpu")))
    if "trainer" not in shared:
        loss = capsule.load("loss", shared, to) if "loss" in capsule.parts else None
        return Replica(PlainLoop(model, loss=loss), collators, to.device)
    attributes = capsule.load_all("trainer", shared, to) | {"data_collator": next(iter(collators.values()), None)}
    trainer = complete_trainer(shared["trainer"], model, attributes, capsule)
    return Replica(adapter_for(trainer), collators, to.device)
