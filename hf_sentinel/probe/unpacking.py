"""Unpickles one part of a capsule. Stored capsules name the functions here, so those keep their names and arguments."""

import functools
import io
import pickle
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import nn

from hf_sentinel.probe.destination import Destination
from hf_sentinel.probe.quantized import Dequantized

_MOVED = {"hf_sentinel.integrations.config": "hf_sentinel.monitor.config"}
"""Each module that earlier releases named in their pickles maps to the module that has its classes now."""

T = TypeVar("T")


class Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, shared: Mapping[str, object], to: Destination) -> None:
        super().__init__(file)
        self._shared, self._to = shared, to

    def persistent_load(self, replacement: object) -> object:
        return replacement

    def find_class(self, module: str, name: str) -> object:
        found = super().find_class(_MOVED.get(module, module), name)
        if found is shared_object:
            return self._shared.get
        if any(found is one for one in (weightless, kept, dense_linear, device_of)):
            return functools.partial(found, self._to)
        return found


def shared_object(name: str) -> object:
    raise pickle.UnpicklingError(f"{name} is supplied by Capsule.load")


def member(model: nn.Module, path: str) -> nn.Module | nn.Parameter:
    return functools.reduce(getattr, filter(None, path.split(".")), model)


def device_of(to: Destination, is_the_runs: bool) -> torch.device:
    return to.device if is_the_runs else torch.device("cpu")


def weightless(
    to: Destination, shape: tuple[int, ...], dtype: torch.dtype, is_parameter: bool, requires_grad: bool
) -> torch.Tensor:
    tensor = to.weight(shape, dtype)
    return nn.Parameter(tensor, requires_grad) if is_parameter else tensor


def kept(
    to: Destination, raw: bytes, shape: tuple[int, ...], dtype: torch.dtype, on_the_runs_device: bool = True
) -> torch.Tensor:
    tensor = torch.frombuffer(bytearray(raw), dtype=dtype).reshape(shape) if raw else torch.empty(shape, dtype=dtype)
    return tensor.to(device_of(to, on_the_runs_device))


def dense_linear(
    to: Destination, inputs: int, outputs: int, bias: bool, dtype: torch.dtype = torch.float32
) -> nn.Module:
    layer = Dequantized(inputs, outputs, bias, device="meta")
    for name, empty in list(layer.named_parameters()):
        setattr(layer, name, weightless(to, empty.shape, dtype, True, False))
    return layer


def blank(kind: type[nn.Module]) -> nn.Module:
    return kind.__new__(kind)  # type: ignore[call-overload]


def same(value: T) -> T:
    return value
