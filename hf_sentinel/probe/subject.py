"""A capsule unpacked in the child: the model, collators and loss, ready to run one step."""

import copy
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn

from hf_sentinel.failure import Failure
from hf_sentinel.messages import InputError
from hf_sentinel.probe.bounds import OutOfBounds
from hf_sentinel.probe.capsule import Capsule
from hf_sentinel.probe.hollow import HollowMode, Undecided, hollow_like

Fill = Callable[[torch.Tensor], torch.Tensor]


class Subject:
    def __init__(self, model: nn.Module, *, trainer: Any = None, loss: Callable[..., Any] | None = None) -> None:
        self.model, self.trainer, self.loss = model, trainer, loss
        self.collators: dict[str, Any] = {}
        self.tokenizer: Any = None
        self.device = torch.device("cpu")
        self.table_sizes: set[int] = set()
        """The sizes that hollow runs have indexed so far."""
        configs = {id(module.config): module.config for module in model.modules() if hasattr(module, "config")}
        self._configs = [config for config in configs.values() if hasattr(config, "to_dict")]

    @classmethod
    def unpack(cls, capsule: Capsule, fill: Fill = hollow_like, device: str = "cpu") -> "Subject":
        """`fill` makes a tensor for each weight that was left out."""
        if capsule.obstacle:
            raise InputError(capsule.obstacle)
        sys.path += [entry for entry in capsule.path if entry not in sys.path]
        with suppress(OSError):
            os.chdir(capsule.folder)
        shared = _bare_trainer(capsule, device) if "trainer" in capsule.parts else {}
        model = shared["model"] = fill_weights(capsule.load("model", shared), fill)
        _register_outputs(model)
        if "tokenizer" in capsule.parts:
            shared["tokenizer"] = capsule.load("tokenizer", shared)
        subject = cls(model, trainer=shared.get("trainer"))
        subject.tokenizer = shared.get("tokenizer")
        subject.device = torch.device(device)
        for name in capsule.parts:
            kind, _, key = name.partition(".")
            if kind == "collator":
                subject.collators[key] = capsule.load(name, shared)
            elif kind == "loss":
                subject.loss = capsule.load(name, shared)
            elif kind == "trainer" and key:
                value = capsule.load(name, shared)
                vars(subject.trainer)[key] = fill_weights(value, fill) if isinstance(value, nn.Module) else value
        if device == "cpu":
            subject._avoid_gpu_kernels()
        else:
            model.to(device)
        if subject.trainer is not None:
            subject._complete_trainer(capsule)
        return subject

    def _avoid_gpu_kernels(self) -> None:
        for config in self._configs:
            if getattr(config, "_attn_implementation", None) not in (None, "eager", "sdpa"):
                config._attn_implementation_internal = "sdpa"

    def _complete_trainer(self, capsule: Capsule) -> None:
        from transformers.trainer_callback import CallbackHandler

        trainer = self.trainer
        lost = [name.partition(".")[2] for name in capsule.problems if name.startswith("trainer.")]
        vars(trainer).update(dict.fromkeys([*lost, "optimizer", "lr_scheduler", "compute_metrics", "deepspeed"]))
        trainer.model = trainer.model_wrapped = self.model
        trainer.callback_handler = CallbackHandler([], self.model, None, None, None)
        trainer.data_collator = next(iter(self.collators.values()), None)
        trainer.is_deepspeed_enabled = trainer.is_fsdp_enabled = False
        trainer.current_gradient_accumulation_steps = 1
        if trainer.accelerator.native_amp:
            trainer.accelerator.prepare_model(self.model, device_placement=False, evaluation_mode=True)

    def new_optimizer(self, capsule: Capsule) -> Any:
        if "optimizer" in capsule.parts:
            kind, groups = capsule.load("optimizer", {})
            parameters = dict(self.model.named_parameters())
            return kind([group | {"params": [parameters[name] for name in group["params"]]} for group in groups])
        self.trainer.optimizer = None
        self.trainer.create_optimizer()
        return self.trainer.optimizer

    def forward(self, batch: Any, *, training: bool = True) -> Any:
        """The loss, computed as the user's run would."""
        self.model.train(training)
        batch = as_tensors(batch, self.device)
        if self.loss is not None:
            return self.loss(self.model, batch)
        if self.trainer is None:
            output = self.model(**batch)
            return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
        if not training:
            return self.trainer.prediction_step(self.model, batch, prediction_loss_only=True)[0]
        if not self.trainer.training_step.__module__.startswith(("transformers.", "trl.")):
            # The user's own step may edit the batch. Its backward pass is left out when there are no weights.
            with nullcontext() if torch.is_grad_enabled() else mock.patch.object(self.trainer.accelerator, "backward"):
                return self.trainer.training_step(self.model, batch, None)
        with self.trainer.compute_loss_context_manager():
            return self.trainer.compute_loss(self.model, self.trainer._prepare_inputs(batch))

    def run_hollow(self, batch: Any, *, training: bool = True, seconds: float = 30) -> BaseException | None:
        """What a forward pass raises: None if it passes, `Undecided` if a hollow model cannot tell."""
        batch = as_tensors(batch, self.device)
        values = batch.values() if isinstance(batch, Mapping) else batch
        largest = max((value.numel() for value in values if isinstance(value, torch.Tensor)), default=0)
        mode = HollowMode(largest_real=max(1 << 20, 4 * largest), seconds=seconds)
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        try:
            with self.configs_restored(), torch.no_grad(), mode:
                self.forward(batch, training=training)
        except Undecided as error:
            return error
        except Exception as error:
            guessed = mode.just_guessed and not isinstance(error, OutOfBounds)
            return Undecided(str(error)) if guessed or Failure.of(error).kind == "memory" else error
        finally:
            self.table_sizes |= mode.table_sizes
        return None

    @contextmanager
    def configs_restored(self) -> Iterator[None]:
        """A forward pass may write to the config: one float label turns a classifier multi-label for good."""
        saved = [dict(vars(config)) for config in self._configs]
        try:
            yield
        finally:
            for config, state in zip(self._configs, saved):
                vars(config).clear()
                vars(config).update(state)


def _register_outputs(model: nn.Module) -> None:
    """A transformers model tells a process-wide table how to collect its hidden states, in `__init__` only."""
    registry = getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", {})
    for module in model.modules():
        if hasattr(module, "_can_record_outputs"):
            registry[str(type(module)) if type(registry) is dict else module] = module._can_record_outputs


def _bare_trainer(capsule: Capsule, device: str) -> dict[str, Any]:
    """The user's Trainer class and arguments, set up for this one process."""
    from accelerate import Accelerator
    from transformers import TrainingArguments

    trainer_class, args_class = capsule.load("trainer", {})
    fresh = TrainingArguments(output_dir=os.devnull, use_cpu=device == "cpu", report_to=[])
    args = object.__new__(args_class)
    vars(args).update(vars(fresh))
    vars(args).update({name[5:]: capsule.load(name, {}) for name in capsule.parts if name.startswith("args.")})
    args.use_cpu, args._n_gpu, args.local_rank = fresh.use_cpu, min(fresh._n_gpu, 1), fresh.local_rank
    # A CPU has no fp16 training, and a replay there never counts as faithful to a GPU run anyway.
    precision = "bf16" if capsule.precision in ("fp16", "fp8") and device == "cpu" else capsule.precision
    trainer = object.__new__(trainer_class)
    trainer.args, trainer.accelerator = args, Accelerator(cpu=device == "cpu", mixed_precision=precision)
    trainer.maybe_activation_offload_context = nullcontext()
    return {"trainer": trainer, "args": args, "accelerator": trainer.accelerator}


def fill_weights(model: nn.Module, fill: Fill) -> nn.Module:
    """Replace each meta tensor, keeping tied weights tied."""
    made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for module in model.modules():
        for store in (module._parameters, module._buffers, vars(module)):
            for name, old in list(store.items()):
                if isinstance(old, torch.Tensor) and old.is_meta:
                    if id(old) not in made:
                        new = fill(old)
                        made[id(old)] = (
                            old,
                            nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new,
                        )
                    store[name] = made[id(old)][1]
    return model


def as_tensors(value: Any, device: torch.device) -> Any:
    """A private copy of a batch, since models and losses write into theirs."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.tensor(value, device=device)
    if isinstance(value, torch.Tensor):
        return value.to(device, copy=True)
    if isinstance(value, Mapping):
        return {key: as_tensors(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_tensors(item, device) for item in value]
    return copy.copy(value)
