"""A hollow model from a Hub name or a folder, without its weights. This runs in the probe process."""

import inspect
import json
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from huggingface_hub import constants
from msgspec.structs import replace
from transformers.utils import cached_file

from hf_sentinel.contract import declared, tasks
from hf_sentinel.contract.baseline import ProbeBatch
from hf_sentinel.contract.limits import Contract
from hf_sentinel.contract.measuring import measure
from hf_sentinel.contract.named import Request
from hf_sentinel.contract.tokens import special_tokens
from hf_sentinel.data.vocabulary import ChatMarkup, serialised
from hf_sentinel.messages import InputError, first_line, listed
from hf_sentinel.probe.hollow import hollow_like
from hf_sentinel.probe.replica import Replica, fill_weights
from hf_sentinel.probe.step import ModelStep

_FILES = (
    "config.json",
    "adapter_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


def measure_checkpoint(
    request: Request, samples: Sequence[ProbeBatch]
) -> tuple[Contract, str | None, ChatMarkup | None, list[Path]]:
    """Return the contract, the serialised tokenizer, its chat markup, and the files that they were read from."""
    checkpoint = _Checkpoint(request)
    adapter = checkpoint.adapter()
    base = adapter["base_model_name_or_path"] if adapter else request.model
    contract = checkpoint.contract(base, adapter, samples) if base else Contract()
    tokenizer = checkpoint.tokenizer([request.tokenizer] if request.tokenizer else [request.model, base])
    files = [path for name in {request.model, request.tokenizer, base} if name for path in _sources(name)]
    if tokenizer is None:
        return contract, None, None, files
    contract.tokens = special_tokens(tokenizer)
    return contract, serialised(tokenizer), ChatMarkup.of(tokenizer), files


class _Checkpoint:
    """Reads the config, the adapter and the tokenizer that a request names."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._trust = {"trust_remote_code": request.trust_remote_code}

    def contract(self, base: str, adapter: dict[str, Any] | None, samples: Sequence[ProbeBatch]) -> Contract:
        request = self._request
        config = self._load(transformers.AutoConfig, "model", base)
        task = request.task or self._guess_task(config)
        labels = request.columns.get("labels")
        classes = labels.classes if labels else None
        own_head = self._has_head(config, task) and classes in (None, config.num_labels)
        if task in tasks.PREDICT_CLASSES:
            config.num_labels = max(request.num_labels or (config.num_labels if own_head else classes or 2), 2)
        elif task == "regression":
            config.num_labels = 1
        elif task == "multi-label-classification" and samples:
            config.num_labels, config.problem_type = np.shape(samples[0]["labels"])[-1], "multi_label_classification"
        config.use_cache = False
        model = self._build(config, task, adapter)
        taken = inspect.signature(declared.core(model).forward).parameters
        batches = [{name: value for name, value in sample.items() if name in taken} for sample in samples]
        contract = measure(Replica(ModelStep(model)), batches)
        contract.model, contract.task, contract.own_code = request.model, task, False
        contract.rejects = tuple(
            quirk for quirk in contract.rejects if quirk != "several-rows"
        )  # Scripts set a pad id.
        if not request.task:
            contract.notes += (f"the task was inferred as {task} from the columns and the model; --task overrides it",)
        if (found := contract.ranges.get("labels")) and not request.num_labels:
            if task in tasks.PREDICT_CLASSES and not own_head:
                source = (
                    f"the dataset's ClassLabel has {classes} names" if classes else "the checkpoint has no such head"
                )
                contract.ranges["labels"] = replace(found, high=classes, source=f"{source} (a guess)", certain=False)
            elif config.architectures and not self._has_head(config, task):
                contract.ranges["labels"] = replace(found, source="a new head for this task (a guess)", certain=False)
        if adapter and (found := contract.ranges.get("input_ids")):
            self._doubt_resized_tables(contract, found.high)
        return contract

    def _doubt_resized_tables(self, contract: Contract, rows: int | None) -> None:
        """An adapter saved with a larger tokenizer was trained on a resized base, which its config does not record."""
        tokenizer = self.tokenizer([self._request.model])
        if tokenizer is not None and rows and len(tokenizer) > rows:
            source = "the adapter's tokenizer, if the base model is resized to it (a guess)"
            for name, found in contract.ranges.items():
                if found.high == rows:
                    contract.ranges[name] = replace(found, high=len(tokenizer), source=source, certain=False)

    def _guess_task(self, config: transformers.PretrainedConfig) -> str:
        fitting = tasks.candidates(self._request.columns)
        if fitting == ["regression"] and self._has_head(config, "regression") and config.num_labels > 1:
            return "sequence-classification"
        if fitting == ["sequence-classification"] and self._has_head(config, "regression") and config.num_labels == 1:
            return "regression"
        possible = [task for task in fitting if self._model_class(config, task)]
        if "masked-lm" in possible and not getattr(config, "is_decoder", False) and "seq2seq" not in possible:
            possible.insert(0, "masked-lm")  # BERT can be built as a decoder, but seldom is.
        if not possible:
            raise InputError(
                f"the model {self._request.model!r} ({config.model_type}) has no head for these columns, which look "
                f"like {listed(fitting, 3)}. Check the model's name, or give --task."
            )
        return next((task for task in possible if self._has_head(config, task)), possible[0])

    def _model_class(self, config: transformers.PretrainedConfig, task: str) -> str | None:
        auto = f"AutoModelFor{tasks.AUTO_CLASSES[task].suffix}"
        if remote := (getattr(config, "auto_map", None) or {}).get(auto) if self._request.trust_remote_code else None:
            return remote.rpartition(".")[2]
        return next(iter(declared.model_classes(task).get(config.model_type, ())), None)

    def _has_head(self, config: transformers.PretrainedConfig, task: str) -> bool:
        return self._model_class(config, task) in (config.architectures or ())

    def _build(
        self, config: transformers.PretrainedConfig, task: str, adapter: dict[str, Any] | None
    ) -> torch.nn.Module:
        if not self._model_class(config, task):
            raise InputError(
                f"the model {self._request.model!r} ({config.model_type}) has no {task} head. Check --task."
            )
        auto = getattr(transformers, f"AutoModelFor{tasks.AUTO_CLASSES[task].suffix}")
        model = build_hollow(lambda: auto.from_config(config, **self._trust))
        if not adapter or not adapter.get("num_virtual_tokens"):
            return model  # Only adapters that add tokens move a limit.
        try:
            import peft
        except ImportError:
            raise InputError(f"{self._request.model!r} is a PEFT adapter; run `pip install peft`") from None
        return peft.get_peft_model(model, peft.PeftConfig.from_pretrained(self._request.model))

    def adapter(self) -> dict[str, Any] | None:
        with suppress(OSError, ValueError):
            if self._request.model and (path := cached_file(self._request.model, "adapter_config.json")):
                return json.loads(Path(path).read_bytes())
        return None

    def tokenizer(self, names: list[str | None]) -> transformers.PreTrainedTokenizerBase | None:
        if self._request.tokenizer:
            return self._load(transformers.AutoTokenizer, "tokenizer", self._request.tokenizer)
        for name in filter(None, names):
            # Given a bare config, transformers makes up an empty tokenizer.
            with suppress(Exception):
                tokenizer = transformers.AutoTokenizer.from_pretrained(name, **self._trust)
                if len(tokenizer) > len(tokenizer.all_special_ids) + 2:
                    return tokenizer
        return None

    def _load(self, auto: Any, kind: str, name: str) -> Any:
        try:
            return auto.from_pretrained(name, **self._trust)
        except Exception as error:
            raise InputError(f"cannot load the {kind} {name!r}: {_why_not(name, error)}") from None


def _why_not(name: str, error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it needs its own code to be run. Pass --trust-remote-code if you trust it."
    if os.path.isdir(name):
        return first_line(str(error), 200) if Path(name, "config.json").exists() else "the folder has no config.json."
    if not isinstance(error, OSError):
        return first_line(str(error), 200)
    if constants.HF_HUB_OFFLINE:
        return "it is no folder, it is not in the Hub cache, and HF_HUB_OFFLINE is set."
    return "it is no folder, and the Hub did not serve it. Check the name, your connection and your login."


def _sources(name: str) -> list[Path]:
    if os.path.isdir(name):
        folder = Path(name).absolute()
        return [*(folder / file for file in _FILES), *folder.glob("*.py"), *folder.glob("*/*.jinja")]
    return [Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")]


class _LargeOnMeta(torch.overrides.TorchFunctionMode):
    """Puts new tensors on the meta device at once, which `init_empty_weights` does only as they are registered."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: dict[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn) and args:
            size = args[0] if isinstance(args[0], list | tuple) else args
            if math.prod(size) > 1 << 24:
                kwargs = {**kwargs, "device": "meta"}
        return func(*args, **kwargs)


def build_hollow(construct: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    with init_empty_weights(include_buffers=False), _LargeOnMeta():
        model = construct()
    return fill_weights(model.float(), hollow_like)
