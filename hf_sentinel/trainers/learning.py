"""What a live Trainer's settings say about how it learns."""

from torch import nn

from hf_sentinel.trainers.callers import names_in_callbacks
from hf_sentinel.trainers.optimizers import tensors_in, weights_in
from hf_sentinel.trainers.stock import StockTrainer

_WAYS_TO_THE_WEIGHTS = ("model", "trainer", "optim", "requires_grad", "freez")


def held_weights(adapter: StockTrainer) -> list[nn.Parameter] | None:
    """Return the weights that the optimizer updates, or None if it works on copies, shards or other tensors."""
    held = weights_in(optimizer := adapter.trainer.optimizer, adapter.model)
    is_telling = held and not adapter.is_sharded  # ZeRO-3 empties the groups between its updates.
    return held if is_telling and len(held) == len(set(map(id, tensors_in(optimizer)))) else None


def updates_any_weight(adapter: StockTrainer) -> bool:
    held = held_weights(adapter) or [*tensors_in(adapter.trainer.optimizer), *adapter.model.parameters()]
    return any(weight.requires_grad for weight in held)


def shows_gradients(adapter: StockTrainer) -> bool:
    """Return whether whole gradients outlast the backward pass. A layerwise optimizer uses each one up in a hook."""
    return not (adapter.is_sharded or any(one._post_accumulate_grad_hooks for one in adapter.model.parameters()))


def may_choose_weights(adapter: StockTrainer) -> bool:
    """Return whether code of the user's may still change which weights train, or update them in its own way.

    A callback is taken to be able to if any of its methods has a name in it that leads to the weights.
    """
    is_reached = any(way in name for name in names_in_callbacks(adapter.trainer) for way in _WAYS_TO_THE_WEIGHTS)
    return is_reached or adapter.has_own_step or adapter.has_own_update


def means_in_a_loss(adapter: StockTrainer) -> int:
    """Return how many batch means a step's loss sums if the model takes the count of labels, and then ignores it."""
    args = adapter.trainer.args
    if not adapter.trainer.model_accepts_loss_kwargs:
        return 1
    devices = max(args.world_size, args.n_gpu) if args.average_tokens_across_devices else 1
    return args.gradient_accumulation_steps * devices
