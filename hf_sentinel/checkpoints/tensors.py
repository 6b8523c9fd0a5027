"""Lists the tensors that a run trains, and holds a checkpoint's index against them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from hf_sentinel.checkpoints.files import Dimensions, shapes_in, weight_files
from hf_sentinel.trainers.optimizers import weights_in

_ADDED_BY_WRAPPERS = {
    "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "modules_to_save", "base_layer", "token_adapter",
}  # fmt: skip
_SHARDED_COPIES = ("pytorch_model_fsdp", "global_step")


class NamedTensor(NamedTuple):
    names: list[str]
    """A tied tensor has several."""
    shape: Dimensions


def named_tensors(model: nn.Module) -> dict[int, NamedTensor]:
    """Return each parameter by its id, with its whole shape even if this rank holds a shard."""
    found: dict[int, NamedTensor] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        shape = tuple(getattr(weight, "ds_shape", weight.shape))
        found.setdefault(id(weight), NamedTensor([], shape)).names.append(name)
    return found


def trained_tensors(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> list[NamedTensor]:
    """Return the parameters that get updates. An optimizer that holds copies or shards does not tell which they are."""
    named, updated = named_tensors(model), weights_in(optimizer, model) or model.parameters()
    trained = (named[id(weight)] for weight in updated if weight.requires_grad)
    return [tensor for tensor in trained if math.prod(tensor.shape)]


class IndexMatch(NamedTuple):
    """Says what a checkpoint's index shows of the trained tensors."""

    unmatched: list[str]
    """The index has no tensor of the same name and shape for these."""
    is_short: bool
    """They cannot be there under other names either, since the rest of the checkpoint is too small."""


def match_index(
    checkpoint: Path, model: nn.Module, trained: Sequence[NamedTensor], written: Mapping[str, set[str]]
) -> IndexMatch | None:
    """Look for the trained tensors in a checkpoint's headers. Return None if its weights have another format.

    `written` has the names that a dry save gave them. A tensor is there if those are, since a saver may reshape it.
    """
    files = weight_files(checkpoint)
    files = [path for path in files if not path.relative_to(checkpoint).parts[0].startswith(_SHARDED_COPIES)]
    if not files or any(path.suffix != ".safetensors" for path in files):
        return None
    adapters = {name for layer in model.modules() for name in vars(layer).get("peft_config") or ()}
    stored: dict[tuple[str, ...], set[Dimensions]] = defaultdict(set)
    for path in files:
        for name, shape in shapes_in(path).items():
            stored[_plain(name, adapters)].add(shape)

    def matches(tensor: NamedTensor) -> Iterator[tuple[tuple[str, ...], Dimensions]]:
        for parts in (_plain(name, adapters) for name in tensor.names):
            endings = (parts[start:] for start in range(len(parts)))  # A saver may leave a wrapper's prefix out.
            yield from ((ending, tensor.shape) for ending in endings if tensor.shape in stored.get(ending, ()))

    def is_converted(tensor: NamedTensor) -> bool:
        names = [_plain(saved, adapters) for name in tensor.names for saved in written.get(name, ())]
        return bool(names) and all(name in stored for name in names)

    unmatched = [tensor for tensor in trained if not (any(matches(tensor)) or is_converted(tensor))]
    known = {match for tensor in named_tensors(model).values() for match in matches(tensor)} if unmatched else set()
    spare = sum(math.prod(shape) for name, shapes in stored.items() for shape in shapes if (name, shape) not in known)
    # A prompt encoder is saved as the prompt that it computes, which is smaller.
    needed = sum(math.prod(tensor.shape) for tensor in unmatched if "prompt_encoder." not in tensor.names[0])
    return IndexMatch([tensor.names[0] for tensor in unmatched], needed > spare)


def _plain(name: str, adapters: set[str]) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part not in _ADDED_BY_WRAPPERS and part not in adapters)
