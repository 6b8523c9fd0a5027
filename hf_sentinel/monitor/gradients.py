"""Noticing non-finite gradients before they reach the weights."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import nn


def running_statistics(model: nn.Module) -> list[torch.Tensor]:
    """Batch norm writes a NaN into these during the forward pass, before any gradient exists."""
    norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    return [buffer for module in norms for buffer in module.buffers(recurse=False)]


def gradients_of(parameters: Iterable[nn.Parameter]) -> list[torch.Tensor]:
    return [p.grad for p in parameters if p.grad is not None and not p.grad.is_sparse]


def read(value: torch.Tensor) -> float:
    """This waits for the device."""
    return float(value.full_tensor() if hasattr(value, "full_tensor") else value)


def updated_by(optimizer: torch.optim.Optimizer, model: nn.Module) -> Iterator[nn.Parameter]:
    """The model's weights that the optimizer holds. All of them, if it works on copies."""
    held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    weights = {id(weight): weight for weight in model.parameters()}
    yield from map(weights.__getitem__, held if held and held <= weights.keys() else weights)


def are_ruinous(norm: float, weights: Iterable[nn.Parameter], sharded: bool) -> bool:
    """Finite gradients can overflow in the sum of their squares, and clipping then zeroes them harmlessly."""
    if math.isfinite(norm):
        return False
    return sharded or not all(gradient.isfinite().all() for gradient in gradients_of(weights))
