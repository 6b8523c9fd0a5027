"""transformers' `Trainer`, and any subclass that has no file of its own."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks
from transformers import Trainer

from hf_sentinel.contract.declared import is_own
from hf_sentinel.data.numbering import is_hf_dataset
from hf_sentinel.data.objects import whole_row
from hf_sentinel.data.vocabulary import find_tokenizer
from hf_sentinel.patches import Patches, unpatched
from hf_sentinel.probe.capsule import Capsule
from hf_sentinel.probe.monkeypatches import Patch, pack_patches, patches_of
from hf_sentinel.probe.sharding import has_shards, is_only_fully_sharded
from hf_sentinel.probe.step import Batch, Traits, model_patches
from hf_sentinel.rows.row_map import RowMap
from hf_sentinel.trainers import handover
from hf_sentinel.trainers.evaluation import Evaluation
from hf_sentinel.trainers.optimizers import tensors_in
from hf_sentinel.trainers.protocol import Adapter, Replayable
from hf_sentinel.trainers.sharded import load_sharded
from hf_sentinel.trainers.stock_capsule import own_wrapper, pack_trainer

_STEP_METHODS = (
    "get_batch_samples",
    "_prepare_inputs",
    "training_step",
    "prediction_step",
    "compute_loss",
    "compute_loss_func",
)


class StockTrainer(Adapter, Replayable):
    """The same class stands around the user's trainer and around its replica in a child process."""

    kept_by_the_loop = ("_tr_loss", "current_flos", "training")
    """The attributes that Trainer itself sets during a step, and that stay as they are when it is made again."""
    adapts: tuple[str, ...] = ()
    """The trainer classes that a subclass in `kinds/` is for, as "library.Class", or "library" for all its others."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.model = trainer, trainer.model
        self.tokenizer = find_tokenizer(trainer.processing_class, trainer.data_collator)
        evaluates = getattr(trainer, "eval_dataset", None) is not None
        self.name = "trainer.train_dataset" + (" and trainer.eval_dataset" if evaluates else "")

    @cached_property
    def traits(self) -> Traits:
        return self.find_traits()

    def find_traits(self) -> Traits:
        smooths = bool(self.trainer.args.label_smoothing_factor) and not self._is_own("compute_loss")
        return Traits(smooths_labels=smooths)

    # From the user's rows to batches

    def datasets(self) -> dict[str, object]:
        splits = {"train": self.trainer.train_dataset} | self.evaluated(None)
        return {name: dataset for name, dataset in splits.items() if dataset is not None}

    def evaluated(self, given: object) -> dict[str, object]:
        """Return the splits that `evaluate(given)` reads, by name."""
        if isinstance(given, str):
            return {f"eval_{given}": (self.trainer.eval_dataset or {}).get(given)}
        given = self.trainer.eval_dataset if given is None else given
        return {f"eval_{key}": value for key, value in given.items()} if isinstance(given, Mapping) else {"eval": given}

    def loader(self, split: str, dataset: object) -> Iterable[Batch]:
        build = unpatched(getattr(self.trainer, _loader_method(split)))
        return build() if split == "train" else build(dataset)

    def columns(self, split: str, dataset: object) -> Collection[str] | None:
        if is_hf_dataset(dataset) and dataset.format["type"] == "custom":  # What a transform returns is all kept.
            return None
        return self._kept_columns(split)

    def _kept_columns(self, split: str) -> list[str] | None:
        trainer = self.trainer
        if not trainer.args.remove_unused_columns or self._overrides("_get_dataloader", _loader_method(split)):
            return None
        with Patches() as patches:  # Trainer would keep the answer, even for another model.
            patches.set(trainer, "_signature_columns", trainer._signature_columns)
            trainer._set_signature_columns_if_needed()
            return trainer._signature_columns

    def removed_columns(self, split: str, dataset: Any) -> dict[str, object]:
        kept = self._kept_columns(split)
        row = {} if kept is None else whole_row(dataset, 0) if is_hf_dataset(dataset) else dataset[0]
        return {name: value for name, value in row.items() if name not in (kept or ())} if type(row) is dict else {}

    def keep_columns(self, names: Sequence[str]) -> None:
        self.trainer._set_signature_columns_if_needed()
        self.trainer._signature_columns = [*self.trainer._signature_columns, *names]

    def row_map(self, dataset: object) -> RowMap:
        return handover.row_map(self.trainer, dataset, given=dataset)

    def is_scheduled(self, split: str) -> bool:
        args = self.trainer.args
        length = self.trainer.state.max_steps if args.eval_strategy == "steps" else args.num_train_epochs
        too_late = 0 < length < (args.eval_delay or 0)
        return split == "train" or bool(args.eval_on_start) or (args.eval_strategy != "no" and not too_late)

    def doubt(self, split: str) -> str | None:
        if split != "train" and self._is_own("evaluate", "evaluation_loop"):
            return "your own evaluate() may change the rows, so the guard will decide"
        return None

    def goes_on_after(self, read: Callable[[], Batch]) -> bool:
        if not self._is_own("get_batch_samples"):
            return False
        try:
            batches = (read() for _ in range(1))
            unpatched(self.trainer.get_batch_samples)(batches, 1, torch.device("cpu"))
        except Exception as error:
            return isinstance(error, StopIteration)  # It has asked for the next batch.
        return True

    def evaluation(self) -> Evaluation | None:
        return Evaluation.of(self.trainer)

    # One step

    @property
    def _called_model(self) -> torch.nn.Module:
        wrapper = own_wrapper(self.trainer)
        return self.model if wrapper is None else wrapper

    def loss(self, batch: Batch, *, training: bool) -> torch.Tensor:
        trainer, model = self.trainer, self._called_model
        if not training:
            return trainer.prediction_step(model, batch, prediction_loss_only=True)[0]
        if self._is_own("get_batch_samples"):
            batches, _ = trainer.get_batch_samples(iter([batch]), 1, trainer.args.device)
            if not batches:  # It has left the batch out.
                return torch.zeros(())
            batch = batches[0]
        if self._is_own("training_step"):
            # The user's own step may edit the batch. Its backward pass is left out when there are no weights.
            with nullcontext() if torch.is_grad_enabled() else mock.patch.object(trainer.accelerator, "backward"):
                return trainer.training_step(model, batch, None)
        with trainer.compute_loss_context_manager():
            return trainer.compute_loss(model, trainer._prepare_inputs(batch))

    def predict(self, batch: Batch) -> None:
        if getattr(self.trainer.args, "predict_with_generate", False):
            self.trainer.prediction_step(self._called_model, batch, self.trainer.args.prediction_loss_only)
        else:
            super().predict(batch)

    def accumulate(self, batches: Sequence[Batch], per_step: int, scaler: torch.amp.GradScaler | None = None) -> float:
        trainer = self.trainer
        trainer.accelerator.scaler = scaler
        batches, items = trainer.get_batch_samples(iter(batches), len(batches), trainer.args.device)
        trainer.current_gradient_accumulation_steps = per_step
        return sum(float(trainer.training_step(self._called_model, batch, items)) for batch in batches)

    def stateful_parts(self) -> list[object]:
        trainer = self.trainer
        helpers = trainer.state, trainer.control, trainer.accelerator, trainer.callback_handler
        return [*self.parts_of_the_loss(), *helpers]

    def parts_of_the_loss(self) -> list[object]:
        """Return the trainer, its loss function, and the layers of its model and of any other module that it holds."""
        trainer = self.trainer
        modules = [self._called_model, *(one for one in vars(trainer).values() if isinstance(one, torch.nn.Module))]
        layers = {id(layer): layer for module in modules for layer in module.modules()}
        return [trainer, trainer.compute_loss_func, *layers.values()]

    def can_replay_in_place(self) -> bool:
        updates_in_backward = getattr(self.trainer.accelerator, "has_lomo_optimizer", False)
        is_divided = getattr(self.trainer.accelerator, "parallelism_config", None) is not None
        return not (self.is_sharded or is_divided or updates_in_backward) and super().can_replay_in_place()

    def can_replay_in_step(self) -> bool:
        accelerator, ranks = self.trainer.accelerator, self.trainer.args.world_size
        hooked = any(weight._post_accumulate_grad_hooks for weight in self.model.parameters())
        if hooked or getattr(accelerator, "has_lomo_optimizer", False):
            return False
        is_divided = getattr(getattr(accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1
        return ranks > 1 and not is_divided and is_only_fully_sharded(self.model, ranks)

    @cached_property
    def can_remake_steps(self) -> bool:
        """Whether a step's passes may be run twice. An own `training_step` or a hook may act on each."""
        hooked = any(weight._post_accumulate_grad_hooks for weight in self.model.parameters())
        return not (hooked or self._is_own("training_step"))

    def passes(self, batches: Sequence[Batch]) -> list[Callable[[], torch.Tensor]]:
        """Return a call for each pass of a step on these batches, with their tokens counted afresh over all ranks."""
        trainer, model = self.trainer, self.trainer.model_wrapped
        batches, items = trainer.get_batch_samples(iter(batches), len(batches), trainer.args.device)
        trainer.current_gradient_accumulation_steps = len(batches)

        def run(batch: Batch) -> torch.Tensor:
            with nullcontext() if batch is batches[-1] else trainer.accelerator.no_sync(model):
                return trainer.training_step(model, batch, items)

        return [partial(run, batch) for batch in batches]

    def have_scaler_skip_the_update(self) -> None:
        """Give a step that has no batch left an overflow, since a scaler refuses a step without any gradient."""
        if scaler := self.trainer.accelerator.scaler:
            weight = next(weight for weight in tensors_in(self.trainer.optimizer) if weight.requires_grad)
            weight.grad = scaler.scale(torch.full_like(weight, math.nan))

    def prepare_update(self) -> torch.Tensor:
        """Do again what Trainer does between a step's last pass and its update, and return the gradient norm."""
        trainer = self.trainer
        if scaler := trainer.accelerator.scaler:
            scaler.update(scaler.get_scale())  # It keeps its scale, and forgets the overflow of the first attempt.
        norm = trainer.accelerator.clip_grad_norm_(self.model.parameters(), trainer.args.max_grad_norm or math.inf)
        trainer.control = trainer.callback_handler.on_pre_optimizer_step(trainer.args, trainer.state, trainer.control)
        return norm

    def note_logged_loss(self) -> Callable[[torch.Tensor], None]:
        """At a step's start, return a function that sets the loss which Trainer will log for that step."""
        total = getattr(self.trainer, "_tr_loss", torch.zeros(()))  # Older versions keep it in a local variable.
        before = total.clone()
        return lambda loss: total.copy_(before + loss.to(before.device))

    def clip_gradients(self) -> float:
        limit = self.trainer.args.max_grad_norm or math.inf
        return float(torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit))

    def new_optimizer(self, capsule: Capsule) -> torch.optim.Optimizer | None:
        if "optimizer" in capsule.parts:
            kind, groups = capsule.load("optimizer", {})
            parameters = dict(self.model.named_parameters())
            return kind([group | {"params": [parameters[name] for name in group["params"]]} for group in groups])
        self.trainer.optimizer = None
        self.trainer.create_optimizer()
        return self.trainer.optimizer

    def code(self) -> list[object]:
        methods = [code for name in _STEP_METHODS if (code := unpatched(getattr(self.trainer, name, None)))]
        return methods if (wrapper := own_wrapper(self.trainer)) is None else [*methods, type(wrapper)]

    def patches(self) -> list[Patch]:
        smoothers = [self.trainer.label_smoother] if self.trainer.label_smoother else []
        found = model_patches(self.model) + patches_of([self.trainer], _STEP_METHODS, [*self.code(), *smoothers])
        return list({(patch.owner, patch.name): patch for patch in found}.values())

    def awaits_layers(self) -> Literal["each batch", "each step", "sharded"] | None:
        args, wrapper = self.trainer.args, self.wrapper
        if args.world_size > 1 and self.is_sharded:
            return "sharded"
        if args.world_size == 1 or getattr(wrapper, "find_unused_parameters", True):
            return None
        return "each batch" if args.gradient_accumulation_steps == 1 else "each step"

    def shared(self) -> dict[str, object]:
        trainer = self.trainer
        return {"model": self.model, "trainer": trainer, "tokenizer": trainer.processing_class, "args": trainer.args}

    def pack(self) -> Capsule:
        capsule = pack_trainer(self.trainer, self.shared(), [*_STEP_METHODS, "create_optimizer"])
        pack_patches(capsule, self.patches(), self.shared())
        return capsule

    # The run and its checkpoints

    @cached_property
    def is_sharded(self) -> bool:
        """Whether the weights are spread over ranks already, or will be once FSDP or DeepSpeed has wrapped them."""
        return bool(self.trainer.is_fsdp_enabled or self.trainer.is_deepspeed_enabled or has_shards(self.model))

    @property
    def scales_loss(self) -> bool:
        """Whether a scaler multiplies the loss.

        Gradients that overflow are then routine, and their update is skipped.
        """
        trainer = self.trainer
        return bool(trainer.deepspeed.fp16_enabled() if trainer.is_deepspeed_enabled else trainer.accelerator.scaler)

    @property
    def update(self) -> Literal["pending", "applied", "skipped"]:
        """The update's state when the gradients can first be read. DeepSpeed updates inside the backward pass."""
        if not self.trainer.is_deepspeed_enabled:
            return "pending"
        return "applied" if self.trainer.deepspeed.was_step_applied() else "skipped"

    @property
    def has_own_step(self) -> bool:
        return self._is_own("training_step", "compute_loss")

    @property
    def has_the_models_loss(self) -> bool:
        """Whether a step's loss is the one that the model computes for its task, smoothed or not."""
        return not (self._overrides("training_step", "compute_loss") or self.trainer.compute_loss_func)

    @property
    def has_own_update(self) -> bool:
        """Whether the optimizer's step, or a hook before it, is code that no library we know wrote."""
        outer = self.trainer.optimizer
        inner = getattr(outer, "optimizer", outer)
        hooks = [*getattr(inner, "_optimizer_step_pre_hooks", {}).values(), *_global_optimizer_pre_hooks.values()]
        return not self.is_sharded and any(map(is_own, [outer.step, type(inner).step, inner.step, *hooks]))

    @property
    def wrapper(self) -> torch.nn.Module | None:
        """The model's wrapper, if making it was a collective that waited for every rank."""
        wrapped = self.trainer.model_wrapped
        waited = isinstance(wrapped, torch.nn.parallel.DistributedDataParallel) or hasattr(wrapped, "zero_optimization")
        return wrapped if waited else None

    def output_dir(self, trial: object) -> Path:
        return Path(self.trainer._get_output_dir(trial))

    def save_checkpoint(self, folder: Path, trial: object) -> None:
        """Save a resumable checkpoint, with no rotation and no push to the Hub. Every rank must call this."""
        trainer = self.trainer
        # Trainer cannot store the optimizer of a model that was sharded as it was loaded.
        only_model = getattr(trainer, "is_distributed_loading_by_transformers", False)
        with Patches() as patches:
            for name, value in {"save_total_limit": None, "push_to_hub": False, "save_only_model": only_model}.items():
                patches.set(trainer.args, name, value)
            patches.set(trainer, "_get_output_dir", lambda *_, **__: str(folder))
            trainer._save_checkpoint(trainer.model_wrapped, trial)

    def load_checkpoint(self, folder: Path) -> None:
        if not load_sharded(self.model, folder):
            self.trainer._load_from_checkpoint(str(folder))  # Not every subclass takes the model too.

    def _is_own(self, *methods: str) -> bool:
        return any(is_own(unpatched(getattr(self.trainer, name))) for name in methods)

    def _overrides(self, *methods: str) -> bool:
        found = [
            (inspect.unwrap(getattr(self.trainer, name, None) or len), getattr(Trainer, name, len)) for name in methods
        ]
        return any(getattr(own, "__func__", own) is not inspect.unwrap(stock) for own, stock in found)


def _loader_method(split: str) -> str:
    return f"get_{split.partition('_')[0]}_dataloader"
