"""One file per kind of trainer, with all that is known of its private parts. `protocol.py` says what each provides."""

import os
import sys
from contextlib import suppress

import torch
from transformers import Trainer

from hf_sentinel.messages import InputError
from hf_sentinel.probe.capsule import Capsule
from hf_sentinel.probe.destination import Destination, Fill
from hf_sentinel.probe.hollow import hollow_like
from hf_sentinel.probe.monkeypatches import apply_patches
from hf_sentinel.probe.replica import Replica
from hf_sentinel.trainers.dpo import DpoTrainer
from hf_sentinel.trainers.grpo import GrpoTrainer
from hf_sentinel.trainers.kto import KtoTrainer
from hf_sentinel.trainers.lineage import name_of
from hf_sentinel.trainers.loop import PlainLoop
from hf_sentinel.trainers.protocol import Adapter
from hf_sentinel.trainers.reward import RewardTrainer
from hf_sentinel.trainers.rloo import RlooTrainer
from hf_sentinel.trainers.sentence import SentenceTrainer
from hf_sentinel.trainers.sft import SftTrainer
from hf_sentinel.trainers.stock import StockTrainer
from hf_sentinel.trainers.stock_capsule import bare_trainer, complete_trainer
from hf_sentinel.trainers.trl_base import OtherTrlTrainer

_ADAPTERS: dict[str, type[StockTrainer]] = {
    "trl.SFTTrainer": SftTrainer,
    "trl.DPOTrainer": DpoTrainer,
    "trl.KTOTrainer": KtoTrainer,
    "trl.RewardTrainer": RewardTrainer,
    "trl.GRPOTrainer": GrpoTrainer,
    "trl.RLOOTrainer": RlooTrainer,
    "sentence_transformers.SentenceTransformerTrainer": SentenceTrainer,
}


def adapter_for(trainer: Trainer) -> StockTrainer:
    names = list(map(name_of, type(trainer).__mro__))
    other = OtherTrlTrainer if any(name.startswith("trl.") for name in names) else StockTrainer
    return next((_ADAPTERS[name] for name in names if name in _ADAPTERS), other)(trainer)


def restore(capsule: Capsule, fill: Fill = hollow_like, device: str = "cpu") -> Replica[Adapter]:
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
        shared["tokenizer"] = capsule.load("tokenizer", shared)
    apply_patches(capsule, shared, to)
    collators = capsule.load_all("collator", shared, Destination(fill, torch.device("cpu")))
    if "trainer" not in shared:
        loss = capsule.load("loss", shared, to) if "loss" in capsule.parts else None
        return Replica(PlainLoop(model, loss=loss), collators, to.device)
    attributes = capsule.load_all("trainer", shared, to) | {"data_collator": next(iter(collators.values()), None)}
    trainer = complete_trainer(shared["trainer"], model, attributes, capsule)
    return Replica(adapter_for(trainer), collators, to.device)
