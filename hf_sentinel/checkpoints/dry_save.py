"""Runs a trainer's own save without weights, in a throwaway process, to learn whether it passes and what it writes."""

import copy
import io
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import constants, try_to_load_from_cache
from torch import nn
from transformers import PreTrainedModel, Trainer

from hf_sentinel import process
from hf_sentinel.checkpoints.files import Dimensions
from hf_sentinel.checkpoints.tensors import named_tensors
from hf_sentinel.checkpoints.weightless import WeightlessSave
from hf_sentinel.contract.declared import core, is_own
from hf_sentinel.hosts import throwaway
from hf_sentinel.patches import is_written_in, unpatched
from hf_sentinel.trainers.stock import StockTrainer

_SECONDS, _LONGEST_ERROR = 20, 400
_WEIGHTS = "weights"
_PARTS = {
    "GenerationConfig": "generation config",
    "PretrainedConfig": "config",
    "PreTrainedTokenizerBase": "tokenizer",
    "ProcessorMixin": "processor",
}


class SaveFailure(NamedTuple):
    part: str
    error: str
    aliases: list[str]
    """These are the names of a tensor that has more than its model declares."""
    cure: str | None
    """The save has passed after this line of code."""


class DrySave(NamedTuple):
    failure: SaveFailure | None = None
    written: dict[str, set[str]] | None = None
    """For each of the model's tensors, the names that it is saved under. None if that is unknown."""
    rebuilt: dict[str, Dimensions] | None = None
    """The tensors that the model's class builds from its config. None if that is unknown, or beside the point."""


def innermost(model: nn.Module) -> nn.Module:
    """Return the model inside any number of PEFT, compile and parallel wrappers."""
    inner = core(model)
    return model if inner is model else innermost(inner)


def is_adapted(model: nn.Module) -> bool:
    """Tell whether saving the model writes only an adapter."""
    inner = innermost(model)
    layers = (model, *(layer for layer in model.children() if layer is not inner))
    return getattr(inner, "_hf_peft_config_loaded", False) or any(hasattr(type(x), "get_base_model") for x in layers)


def saves_as_stock(adapter: StockTrainer) -> bool:
    """Tell whether only Trainer's code and a library's `save_pretrained` decide what a checkpoint holds."""
    trainer = adapter.trainer
    savers = [getattr(one, "save_pretrained", None) for one in (trainer.model, innermost(trainer.model))]
    is_trainers = all(is_written_in(Trainer.__module__, getattr(trainer, name)) for name in ("save_model", "_save"))
    return is_trainers and not any(map(is_own, filter(None, [*savers, unpatched(trainer._save_checkpoint)])))


@contextmanager
def dry_save(adapter: StockTrainer) -> Iterator[Callable[[], DrySave]]:
    """Begin to try the save, and yield a function that waits for it. Nothing is known if its process is hindered."""

    def work() -> Iterator[DrySave]:
        yield DrySave()
        yield _try(adapter)

    def following() -> DrySave:
        with suppress(throwaway.Unchecked):
            return next(results, DrySave())
        return DrySave()

    works = [work] if process.can_fork() else []  # A spawned process would have no weights to stand in for.
    with closing(throwaway.results_of(works, _SECONDS, each=True)) as results:
        following()
        yield following


def _try(adapter: StockTrainer) -> DrySave:
    trainer, model = adapter.trainer, adapter.trainer.model
    unsure = _stay_offline(model)
    _skip_the_vocabulary(trainer)
    if adapter.is_sharded:  # Its weights cannot be saved without the other ranks.
        return DrySave(_failure_of(lambda: _save_settings(trainer), model))
    with WeightlessSave(model) as weightless:
        failure = _failure_of(lambda: _save(trainer), model)
    if failure:  # The stand-ins may be to blame for a failure on the weights, unless its cause is found.
        is_explained = weightless.is_exact and (failure.aliases or failure.cure)
        return DrySave(failure if is_explained or failure.part != _WEIGHTS else None)
    for name in unsure():
        weightless.written[name].add(name.rpartition(".")[2])
    return DrySave(None, dict(weightless.written), None if is_adapted(model) else _rebuilt(innermost(model)))


def _save(trainer: Trainer) -> None:
    trainer.save_model(tempfile.mkdtemp(), _internal_call=True)
    is_stock = is_written_in(Trainer.__module__, trainer._save_optimizer_and_scheduler)
    if is_stock and trainer.args.save_strategy != "no" and not trainer.args.save_only_model and trainer.lr_scheduler:
        _save_schedule(trainer.lr_scheduler)


def _save_schedule(scheduler: Any) -> None:
    torch.save(scheduler.state_dict(), io.BytesIO())


def _save_settings(trainer: Trainer) -> None:
    inner, parts = innermost(trainer.model), [trainer.processing_class]
    if isinstance(inner, PreTrainedModel) and not is_adapted(trainer.model):
        parts += [inner.config, inner.generation_config if inner.can_generate() else None]
    for part in parts:
        if part is not None:
            part.save_pretrained(tempfile.mkdtemp())


def _failure_of(save: Callable[[], None], model: nn.Module) -> SaveFailure | None:
    try:
        save()
    except Exception as error:
        throwaway.give_up_if_hindered(error)
        if isinstance(error, OSError | MemoryError):
            raise
        part, text = _failing_part(error), " ".join(f"{type(error).__name__}: {error}".split())
        aliases = _aliases_in(text, innermost(model)) if part == _WEIGHTS else []
        text = text if len(text) <= _LONGEST_ERROR else text[:_LONGEST_ERROR] + "…"
        return SaveFailure(part, text, aliases, next(_cures(save, innermost(model)), None))
    return None


def _failing_part(error: Exception) -> str:
    """Name the innermost object that was being saved."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        owner = frame.f_locals.get("self")
        if frame.f_code is _save_schedule.__code__:
            return "learning-rate schedule"
        if isinstance(frame.f_locals.get("obj"), transformers.TrainingArguments):
            return "training arguments"
        if frame.f_code.co_name == "save_pretrained" and owner is not None and not isinstance(owner, nn.Module):
            known = (part for kind, part in _PARTS.items() if isinstance(owner, getattr(transformers, kind)))
            return next(known, type(owner).__name__)
    return _WEIGHTS


def _aliases_in(error: str, model: nn.Module) -> list[str]:
    """Return all names of a tensor that has several, if the error quotes one of them."""
    shared = (tensor.names for tensor in named_tensors(model).values() if len(tensor.names) > 1)
    return next((names for names in shared if any(f"{name}'" in error for name in names)), [])


def _cures(save: Callable[[], None], model: nn.Module) -> Iterator[str]:
    """Yield each of the usual mends, as the user would write it, after which the save passes."""
    mends = ["for weight in model.parameters(): weight.data = weight.data.contiguous()"]
    if not getattr(getattr(model, "generation_config", None), "do_sample", True):
        mends.append("model.generation_config.do_sample = True")
    for mend in mends:
        with suppress(Exception):
            exec(mend, {"model": model})
            save()
            yield mend


def _rebuilt(model: nn.Module) -> dict[str, Dimensions] | None:
    """Return what `from_pretrained` would build. A class of the user's may be given more than its config."""
    if isinstance(model, PreTrainedModel) and not is_own(type(model)):
        with suppress(Exception), torch.device("meta"):
            type(model).init_weights = lambda _: None
            fresh = type(model)(copy.deepcopy(model.config))
            return {name: tensor.shape for tensor in named_tensors(fresh).values() for name in tensor.names}
    return None


def _skip_the_vocabulary(trainer: Trainer) -> None:
    """Have each tokenizer write only its settings, since a large vocabulary is slow to write and cannot fail."""
    for holder in (trainer.processing_class, trainer.data_collator):
        for one in (holder, getattr(holder, "tokenizer", None)):
            if isinstance(one, transformers.PreTrainedTokenizerBase):
                vars(one)["_save_pretrained"] = lambda *_, **__: ()


def _stay_offline(model: nn.Module) -> Callable[[], list[str]]:
    """Have PEFT read the base model's config from the cache, where it would ask the Hub whether the table was resized.

    The returned function names the embedding tables if the cache could not tell, since they may then be saved or not.
    """
    unanswered: list[str] = []
    peft, inner = sys.modules.get("peft.utils.save_and_load"), innermost(model)

    def is_cached(repository: str, name: str) -> bool:
        with suppress(ValueError):  # It is no name of a repository.
            if isinstance(try_to_load_from_cache(repository, name), str):
                return True
            unanswered.append(repository)
        return False

    def tables() -> list[str]:
        layers = [inner.get_input_embeddings(), inner.get_output_embeddings()] if unanswered else []
        named = named_tensors(model)
        return [name for one in filter(None, layers) for weight in one.parameters() for name in named[id(weight)].names]

    if peft and isinstance(inner, PreTrainedModel) and not os.environ.get("HF_HUB_OFFLINE", "0").strip("0"):
        kind, vars(peft)["check_file_exists_on_hf_hub"] = type(inner.config), is_cached
        load = kind.from_pretrained
        kind.from_pretrained = lambda name, **given: load(name, **given | {"local_files_only": True})
    constants.HF_HUB_OFFLINE = True
    return tables
