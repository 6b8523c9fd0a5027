"""A `Trainer` does not pickle, so it is packed an attribute at a time and put together again in the child."""

import os
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import nn
from transformers import Trainer, TrainingArguments
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback

from hf_sentinel.contract.declared import is_own
from hf_sentinel.hosts import throwaway
from hf_sentinel.patches import own_attributes
from hf_sentinel.probe import kernels
from hf_sentinel.probe.capsule import Capsule
from hf_sentinel.probe.held_data import held_by_trainer
from hf_sentinel.probe.packing import COMPILED, FUSED
from hf_sentinel.probe.step import pack_model
from hf_sentinel.probe.wrappers import unwrapped

# What a step does not need, or what belongs to the user's process.
_LEFT_BEHIND = {
    "accelerator", "args", "callback_handler", "compute_metrics", "data_collator", "deepspeed", "eval_dataset",
    "gather_function", "lr_scheduler", "model", "model_init", "model_wrapped", "neftune_hook_handle", "optimizer",
    "train", "train_dataset", "_eval_dataloaders", "_memory_tracker", "_tr_loss", "_trial",
}  # fmt: skip
_ARGS_LEFT_BEHIND = ("distributed_state", "deepspeed", "fsdp", "parallelism_config", "setup_devices", "token")
_packed: "weakref.WeakValueDictionary[int, Trainer]" = weakref.WeakValueDictionary()
"""The trainer of each capsule, by the capsule's id. A fork takes from it what could not be pickled."""


def own_wrapper(trainer: Trainer) -> nn.Module | None:
    """Return the user's own module that the trainer has put around its model, if there is one."""
    wrapper = trainer.model_wrapped
    if wrapper is trainer.model or trainer.is_deepspeed_enabled or not isinstance(wrapper, nn.Module):
        return None
    wrapper = unwrapped(wrapper)
    holds_the_model = any(module is trainer.model for module in wrapper.modules() if module is not wrapper)
    return wrapper if holds_the_model and is_own(type(wrapper)) else None


def pack_trainer(trainer: Trainer, shared: Mapping[str, object], methods: Collection[str]) -> Capsule:
    """Pack the trainer into a capsule. `methods` names the trainer's methods that a replay calls."""
    capsule = pack_model(trainer.model, {"trainer": trainer}, trainer.accelerator.mixed_precision)
    capsule.differs(*_differences(trainer))
    capsule.has_metrics = trainer.compute_metrics is not None

    def add(name: str, value: object, *known: str) -> None:
        capsule.add(name, value, {key: shared[key] for key in known})

    if trainer.processing_class is not None:
        add("tokenizer", trainer.processing_class, "trainer", "model")
    add("trainer", (type(trainer), type(trainer.args)))
    for name, value in vars(trainer.args).items():
        if not (name.endswith(_ARGS_LEFT_BEHIND) or name.startswith(_ARGS_LEFT_BEHIND)):
            add(f"args.{name}", value, "trainer", "model", "tokenizer")
    if trainer.optimizer is not None:
        add("optimizer", _optimizer_recipe(trainer.optimizer, trainer.model), *shared)
    if trainer.accelerator.scaler is not None:
        add("scaler", trainer.accelerator.scaler.state_dict())
    held = held_by_trainer(trainer, methods, [*shared.values(), *map(vars(trainer).get, _LEFT_BEHIND)])
    for name, value in own_attributes(trainer).items():
        if name not in _LEFT_BEHIND and not kernels.hides_stock_method(trainer, name):
            capsule.add(f"trainer.{name}", value, shared, left_out=held)
    if getattr(trainer.args, "predict_with_generate", False):
        add("trainer._gen_kwargs", _generation_options(trainer))
    if (wrapper := own_wrapper(trainer)) is not None:
        capsule.add("trainer.model_wrapped", wrapper, shared, left_out=held)
    _packed[id(capsule)] = trainer
    return capsule


def _differences(trainer: Trainer) -> Iterator[str]:
    """Yield the differences between the run and a replay that the model itself does not show."""
    if trainer.accelerator.state.dynamo_plugin.backend != DynamoBackend.NO:
        yield COMPILED
    if trainer.args.use_liger_kernel or kernels.is_kernel_code(type(trainer).compute_loss):
        yield FUSED
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        yield f"the run was under {'FSDP' if trainer.is_fsdp_enabled else 'DeepSpeed'}"
    packs = any(getattr(trainer.data_collator, name, False) for name in ("padding_free", "return_seq_idx"))
    if packs and any(map(kernels.is_recurrent, trainer.model.modules())):
        yield "only the run's kernels can keep packed rows apart in recurrent layers"


def _generation_options(trainer: Trainer) -> dict[str, object]:
    """Return what `Seq2SeqTrainer.evaluate` passes to `generate`. It works that out only once it is called."""
    if not trainer.is_in_train and hasattr(trainer, "_gen_kwargs"):
        return trainer._gen_kwargs
    return {name: getattr(trainer.args, f"generation_{name}", None) for name in ("max_length", "num_beams")}


def _optimizer_recipe(optimizer: torch.optim.Optimizer, model: nn.Module) -> tuple[type, list[dict[str, object]]]:
    """Return the optimizer's class, and its groups with each parameter replaced by its name."""
    optimizer = getattr(optimizer, "optimizer", optimizer)
    names = {id(parameter): name for name, parameter in unwrapped(model).named_parameters()}
    groups = getattr(optimizer, "param_groups", [])
    return type(optimizer), [
        group | {"params": [names.get(id(parameter)) for parameter in group["params"]]} for group in groups
    ]


def bare_trainer(capsule: Capsule, device: str) -> dict[str, object]:
    """Make an empty trainer of the user's class, with its arguments, for the capsule's other parts to refer to."""
    trainer_class, args_class = capsule.load("trainer", {})
    fresh = TrainingArguments(output_dir=os.devnull, use_cpu=device == "cpu", report_to=[])
    args = object.__new__(args_class)
    vars(args).update(vars(fresh) | capsule.load_all("args", {}))
    args.use_cpu, args._n_gpu, args.local_rank = fresh.use_cpu, min(fresh._n_gpu, 1), fresh.local_rank
    args.use_liger_kernel = False  # TRL would look for its outputs in those of the stock model.
    # A CPU has no fp16 training, and a replay there never counts as faithful to a GPU run anyway.
    precision = "bf16" if capsule.precision in ("fp16", "fp8") and device == "cpu" else capsule.precision
    trainer = object.__new__(trainer_class)
    trainer.args, trainer.accelerator = args, Accelerator(cpu=device == "cpu", mixed_precision=precision)
    trainer.accelerator.scaler = None  # Whoever repeats the updates brings the run's own.
    trainer.maybe_activation_offload_context = nullcontext()
    return {"trainer": trainer, "args": args, "accelerator": trainer.accelerator}


def _live_trainer(capsule: Capsule) -> Trainer | None:
    """Return the trainer that was packed, if this process is a fork that has it."""
    return _packed.get(id(capsule)) if throwaway.is_inside() else None


def tokenizer_of(capsule: Capsule, shared: Mapping[str, object]) -> object:
    """Return the capsule's tokenizer. A fork has it already, and building one takes longer than building the model."""
    return live.processing_class if (live := _live_trainer(capsule)) else capsule.load("tokenizer", shared)


def complete_trainer(trainer: Trainer, model: nn.Module, attributes: Mapping[str, object], capsule: Capsule) -> Trainer:
    lost = [name.partition(".")[2] for name in capsule.problems if name.startswith("trainer.")]
    vars(trainer).update(attributes)
    vars(trainer).update(dict.fromkeys([*lost, "optimizer", "lr_scheduler", "compute_metrics", "deepspeed"]))
    trainer.model, trainer.model_wrapped = model, attributes.get("model_wrapped", model)
    trainer.callback_handler = handler = CallbackHandler([DefaultFlowCallback], model, None, None, None)
    handler.callbacks = []  # It was there only because the constructor warns without it.
    if live := _live_trainer(capsule):
        # One that stands in for a method would run the live trainer, with its real weights.
        taken = [name for name in lost if not callable(getattr(type(live), name, None))]
        vars(trainer).update({name: value for name, value in own_attributes(live).items() if name in taken})
        handler.callbacks = live.callback_handler.callbacks  # A loss may read their state. They get no events.
        handler.call_event = lambda event, args, state, control, **_: control
    trainer.is_deepspeed_enabled = trainer.is_fsdp_enabled = trainer.is_distributed_loading_by_transformers = False
    trainer.current_gradient_accumulation_steps = 1
    if trainer.accelerator.native_amp:
        trainer.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
    return trainer
