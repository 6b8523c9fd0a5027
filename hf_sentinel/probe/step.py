"""A model with the way to its loss, which is all that measuring needs to know of a trainer."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Protocol

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from hf_sentinel.probe.capsule import Capsule
from hf_sentinel.probe.destination import gpu_attention
from hf_sentinel.probe.monkeypatches import Patch, pack_patches, patches_of

Batch = Any
"""Whatever a collator returns. Only mappings of tensors are checked, but any batch can be recorded and replayed."""
Loss = Callable[[nn.Module, Batch], torch.Tensor]


class Step(Protocol):
    model: nn.Module
    tokenizer: PreTrainedTokenizerBase | None
    turns_cache_off: bool
    """The loss passes `use_cache=False`, whatever the config says."""
    length_setting: str | None
    """The setting to which rows are cut, where the trainer has one."""
    packs_rows: bool

    @property
    def cut_length(self) -> int | None:
        """The length beyond which the trainer cuts off the end of a row."""

    @property
    def smooths_labels(self) -> bool:
        """The trainer then computes the loss in the model's place."""

    def loss(self, batch: Batch, *, training: bool) -> torch.Tensor:
        """As the run computes it. This is the user's code, so only a child process calls it."""

    def code(self) -> list[object]:
        """The functions that a batch passes through on its way to the loss, apart from the model's."""

    def patches(self) -> list[Patch]:
        """What this process has put in the place of library code that the model or the loss may run."""

    def awaits_layers(self) -> Literal["each batch", "each step", "sharded"] | None:
        """When other ranks wait for every layer to have run on this one. None if they do not."""

    def shared(self) -> dict[str, object]:
        """The objects that a capsule holds once, and that its other parts refer to by name."""

    def pack(self) -> Capsule: ...


def pack_model(model: nn.Module, shared: Mapping[str, object], precision: str = "no") -> Capsule:
    """A capsule with its first part."""
    devices = {parameter.device.type for parameter in model.parameters()} - {"cpu", "meta"}
    capsule = Capsule(precision=precision, device=min(devices, default="cpu"))
    capsule.add("model", model, shared)
    attentions = {gpu_attention(vars(module).get("config")) for module in model.modules()}
    capsule.differs(*sorted(f"the run's attention was {name}" for name in attentions if name))
    return capsule


def model_patches(model: nn.Module, functions: Iterable[object] = ()) -> list[Patch]:
    return patches_of(model.modules(), ("__call__", "forward"), functions)


class ModelStep:
    """A model without a trainer: `model(**batch).loss`, or a loss function of the user's."""

    turns_cache_off = packs_rows = smooths_labels = False
    length_setting: str | None = None
    cut_length: int | None = None

    def __init__(
        self, model: nn.Module, loss: Loss | None = None, tokenizer: PreTrainedTokenizerBase | None = None
    ) -> None:
        self.model, self.tokenizer, self._loss = model, tokenizer, loss

    def loss(self, batch: Batch, *, training: bool) -> torch.Tensor:
        if self._loss is not None:
            return self._loss(self.model, batch)
        output = self.model(**batch)
        return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)

    def code(self) -> list[object]:
        return [] if self._loss is None else [self._loss]

    def patches(self) -> list[Patch]:
        return model_patches(self.model, self.code())

    def awaits_layers(self) -> None:
        return None

    def shared(self) -> dict[str, object]:
        return {"model": self.model}

    def pack(self) -> Capsule:
        capsule = pack_model(self.model, {})
        if self._loss is not None:
            capsule.add("loss", self._loss, self.shared())
        pack_patches(capsule, self.patches(), self.shared())
        return capsule
