"""Reads which tensors an optimizer holds."""

import torch
from torch import nn


def tensors_in(optimizer: torch.optim.Optimizer | None) -> list[nn.Parameter]:
    """Return the tensors of all groups. They may be copies or shards of a model's weights, or belong to no model."""
    return [tensor for group in getattr(optimizer, "param_groups", ()) for tensor in group["params"]]


def weights_in(optimizer: torch.optim.Optimizer | None, model: nn.Module) -> list[nn.Parameter]:
    """Return those of the model's own weights that the optimizer holds, in the model's order."""
    held = set(map(id, tensors_in(optimizer)))
    return [weight for weight in model.parameters() if id(weight) in held]
