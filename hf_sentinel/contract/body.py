"""Spares a hollow model's body the passes in which only its head and its loss get anything new."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_flatten, tree_leaves

from hf_sentinel.contract.baseline import ProbeBatch
from hf_sentinel.contract.declared import core
from hf_sentinel.patches import Patches
from hf_sentinel.probe.hollow import Hollow, Spec
from hf_sentinel.probe.replica import Replica


class RememberedBody:
    """Within `remembering`, a call of the body that has passed before gets its earlier result.

    Most probes vary a label, which the body never sees. Only a library's model may be treated so, since code of the
    user's can reach a layer by other ways than its arguments.
    """

    def __init__(self, replica: Replica, *, is_stock: bool) -> None:
        model = core(replica.model)
        self._replica, self._body = replica, getattr(model, "base_model", model)
        self._may_remember = is_stock and self._body is not model
        self._results: list[tuple[object, object]] = []

    @contextmanager
    def remembering(self) -> Iterator[None]:
        with Patches() as patches:
            if self._may_remember:
                patches.around(self._body, "forward", self._forward)
            yield

    def qualify(self, passed: ProbeBatch) -> None:
        """Stop remembering unless a batch that has passed does so again. A head may need more than the result."""
        self._may_remember = self._may_remember and self._replica.run_hollow(passed) is None

    def _forward(self, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if not self._may_remember or (call := _described((self._body.training, args, kwargs))) is None:
            return forward(*args, **kwargs)
        for earlier, result in self._results:
            if earlier == call:
                return copy.copy(result)
        result = forward(*args, **kwargs)
        # A later pass could not tell which real tensors are only stand-ins for unknown values.
        if all(isinstance(leaf, Hollow) for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            self._results.append((call, copy.copy(result)))
        return result


def _described(arguments: object) -> object:
    """Return all that can be known of the arguments, or None if one is neither a tensor nor a plain value."""
    leaves, layout = tree_flatten(arguments)
    described: list[object] = [layout]
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            described.append((Spec.of(leaf), None if isinstance(leaf, Hollow) else leaf.tolist()))
        elif leaf is None or isinstance(leaf, int | float | str):
            described.append(leaf)
        else:
            return None
    return described
