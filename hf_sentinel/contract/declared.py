"""Reads from a model's class, config and tables the part of its contract that needs no run of the model."""

import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from torch import nn

from hf_sentinel.contract import tasks
from hf_sentinel.contract.limits import Contract, Ctc, Length, Range, Tokens
from hf_sentinel.data.columns import ALIGNED_COLUMNS, IGNORED
from hf_sentinel.probe.inspection import LIBRARIES, top_package
from hf_sentinel.probe.kernels import is_kernel_code, is_kernel_module
from hf_sentinel.probe.monkeypatches import foreign_code, is_recompiled
from hf_sentinel.probe.step import Step
from hf_sentinel.probe.wrappers import unwrapped

_FIND_OBJECTS = ("ForObjectDetection", "DetrForSegmentation", "ForInstanceSegmentation", "ForUniversalSegmentation")
_VOID = re.compile(r"unlabell?ed|unknown|undefined|void|ignore|no.?data|\bpad|^x$", re.IGNORECASE)
_SEES_IMAGES = ("visual", "vision", "multi_modal_projector", "connector")


def core(model: nn.Module) -> nn.Module:
    """Return the transformers model inside PEFT, compile and parallel wrappers."""
    model = unwrapped(model)
    return unwrapped(model.get_base_model()) if hasattr(model, "get_base_model") else model


def is_own(code: object) -> bool:
    """Tell whether the user wrote a class or function. Fused kernels, which act as stock layers do, do not count."""
    inner = getattr(code, "__wrapped__", None)
    if is_kernel_code(code) or is_kernel_code(inner):
        return False
    if is_recompiled(code):
        return True
    if inner is None:
        return top_package(getattr(code, "__module__", None)) not in LIBRARIES
    # `functools.wraps` forges `__module__`, so a wrapper is known by its globals.
    home = top_package(getattr(code, "__globals__", {}).get("__name__", type(code).__module__))
    return (home not in LIBRARIES and home not in sys.stdlib_module_names) or is_own(inner)


def caller_is_own() -> bool:
    """Tell whether the nearest code on the stack that is not ours is the user's, or an edited copy of a library's."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frame = next(frame for frame in frames if top_package(frame.f_globals.get("__name__")) != top_package(__name__))
    name, file = str(frame.f_globals.get("__name__")), str(frame.f_globals.get("__file__"))
    is_stock = top_package(name) in LIBRARIES and os.path.basename(frame.f_code.co_filename) == os.path.basename(file)
    return not (is_stock or is_kernel_module(name, file))


def own_code(step: Step) -> list[object]:
    """Return the classes and functions of a step that no library we know wrote."""
    found = step.code()
    for module in step.model.modules():
        found += [type(module), vars(module).get("forward"), *module._forward_pre_hooks.values()]
    distinct = {id(code): code for code in found if code is not None}
    own = [*filter(is_own, distinct.values()), *foreign_code(step.model, step.patches())]
    return list({id(code): code for code in own}.values())


def config_numbers(model: nn.Module) -> Iterator[tuple[str, int]]:
    """Yield each integer in the config and its sub-configs, with its name."""
    config = getattr(core(model), "config", None)
    pending = [config.to_dict()] if config is not None and hasattr(config, "to_dict") else []
    while pending:
        for name, value in pending.pop(0).items():
            if isinstance(value, dict):
                pending.append(value)
            elif type(value) is int:
                yield str(name), value


def named_numbers(model: nn.Module) -> dict[str, int]:
    """Return the integers of the config and its sub-configs by name. Where names repeat, the outermost config wins."""
    return dict(reversed(list(config_numbers(model))))


def model_classes(task: str) -> dict[str, tuple[str, ...]]:
    """Return, for each model type, the classes that transformers lists for a task."""
    from transformers.models.auto import modeling_auto

    table = getattr(modeling_auto, f"MODEL_FOR_{tasks.AUTO_CLASSES[task].table}_MAPPING_NAMES")
    return {kind: (names,) if isinstance(names, str) else names for kind, names in table.items()}


def task_of(model: nn.Module) -> str | None:
    model = core(model)
    config = getattr(model, "config", None)
    names = [base.__name__ for base in type(model).__mro__ if not is_own(base)]
    for task, head in tasks.AUTO_CLASSES.items():
        listed = set().union(*model_classes(task).values())
        if not any(name in listed or name.endswith(f"For{head.suffix}") for name in names):
            continue
        if task in ("causal-lm", "masked-lm") and getattr(config, "is_encoder_decoder", False):
            continue
        if task in tasks.ONE_CLASS_PER_ROW:
            problem = getattr(config, "problem_type", None)
            if problem == "regression" or getattr(config, "num_labels", None) == 1:
                return "regression"
            if problem == "multi_label_classification":
                return "multi-label-classification"
        return task
    return None


def outline(step: Step) -> Contract:
    """Return a contract with only the facts that need no measuring."""
    model = step.model
    config = getattr(core(model), "config", None)
    numbers = named_numbers(model)
    task, class_names = task_of(model), getattr(config, "id2label", None) or {}
    contract = Contract(
        model=type(core(model)).__name__,
        task=task,
        own_code=bool(own_code(step)),
        image_token=numbers.get("image_token_id", numbers.get("image_token_index")),
        stop_tokens=stop_tokens(model),
        void_classes=tuple(int(label) for label, name in class_names.items() if _VOID.search(str(name))),
        decoder_start=numbers.get("decoder_start_token_id") if task in tasks.SEPARATE_LABELS else None,
        tokens=Tokens(
            pad=numbers.get("pad_token_id"), eos=numbers.get("eos_token_id"), bos=numbers.get("bos_token_id")
        ),
    )
    if "spatial_merge_size" in numbers and not is_own(type(core(model))):
        contract.patches_per_token = numbers["spatial_merge_size"] ** 2
    heads = [base.__name__ for base in type(core(model)).__mro__ if not is_own(base)]
    if any(name.endswith(_FIND_OBJECTS) for name in heads) and not hasattr(config, "text_config"):
        contract.object_classes = getattr(config, "num_labels", None)
    if task == "ctc" and config is not None and hasattr(config, "conv_stride") and "sew" not in config.model_type:
        contract.ctc = Ctc(
            kernels=tuple(config.conv_kernel),
            strides=tuple(config.conv_stride),
            blank=config.pad_token_id,
            zero_infinity=bool(config.ctc_zero_infinity),
        )
    return contract


def stop_tokens(model: nn.Module) -> tuple[int, ...]:
    ends = getattr(getattr(core(model), "generation_config", None), "eos_token_id", None)
    return (ends,) if isinstance(ends, int) else tuple(ends or ())


def image_layers(step: Step) -> str | None:
    """Return how other ranks wait for the layers that only an image reaches, or None if they do not wait for them."""
    if not (awaited := step.awaits_layers()):
        return None
    weights = [one for name, one in step.model.named_parameters() if any(word in name for word in _SEES_IMAGES)]
    return awaited if any(awaited == "sharded" or weight.requires_grad for weight in weights) else None


def table_name(model: nn.Module, rows: int, column: str) -> str | None:
    """Name the embedding table or head that has `rows` entries, as the source of a limit. Return None if none has."""
    head = column == "labels"
    modules = list(core(model).named_modules())
    for name, module in reversed(modules) if head else modules:
        if getattr(module, "out_features" if head else "num_embeddings", None) == rows:
            return f"{name} has {rows:,} {'outputs' if head else 'rows'}"
    return None


def head_range(model: nn.Module, contract: Contract) -> Range | None:
    """Return the labels that the output layer has room for."""
    inner = core(model)
    if contract.task in tasks.PREDICT_CLASSES:
        size = inner.config.num_labels
    elif contract.predicts_tokens:
        size = _rows(inner, "output") or getattr(inner.config, "vocab_size", None)
    else:
        return None
    prompted = any(getattr(c, "is_prompt_learning", False) for c in getattr(model, "peft_config", {}).values())
    ignored = getattr(inner.config, "semantic_loss_ignore_index", IGNORED)
    return size and Range(
        high=size,
        allowed=(ignored,),
        skips_first=contract.task in ("causal-lm", "image-text-to-text") and not prompted,
        source=f"{table_name(model, size, 'labels') or f'the head has {size:,} outputs'} (from its size)",
        certain=not contract.own_code,
    )


def from_tables(model: nn.Module, contract: Contract, reason: str) -> Contract:
    """Complete the contract of a model that will not run hollow. Its tables are certain, and its config is a guess."""
    inner = core(model)
    numbers = named_numbers(model)
    if size := _rows(inner, "input"):
        special = tuple(
            sorted({v for name, v in numbers.items() if name.endswith(("_id", "_index")) and not 0 <= v < size})
        )
        source = f"the input table has {size:,} rows (from its size)"
        contract.ranges["input_ids"] = Range(high=size, allowed=special, source=source, certain=not contract.own_code)
    if labels := head_range(model, contract):
        contract.ranges["labels"] = labels
    guesses = {"input_ids": ("max_position_embeddings", "n_positions"), "labels": ("max_target_positions",)}
    for column, names in guesses.items():
        for name in names:
            if numbers.get(name, 0) > 0:
                source = f"the config's {name} (a guess)"
                contract.lengths[column] = Length(
                    limit=numbers[name], lifted_by_positions=True, source=source, certain=False
                )
    if contract.task in ("causal-lm", "masked-lm", "token-classification") and not contract.own_code:
        contract.aligned = (*ALIGNED_COLUMNS, "labels")
    contract.notes += (f"the model did not run without weights ({reason}); limits come from its tables and config",)
    return contract


def embedding_table(model: nn.Module, end: Literal["input", "output"]) -> nn.Module | None:
    with suppress(AttributeError, NotImplementedError):
        return table if isinstance(table := getattr(model, f"get_{end}_embeddings")(), nn.Module) else None
    return None


def _rows(model: nn.Module, end: Literal["input", "output"]) -> int | None:
    table = embedding_table(model, end)
    table = getattr(table, "original_module", getattr(table, "base_layer", table))
    return getattr(table, "num_embeddings" if end == "input" else "out_features", None)
