"""The hooks on a live Trainer. This is the one place that knows which of its methods are wrapped, and how."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from msgspec import Struct
from transformers import EvalPrediction, Trainer

from hf_sentinel.patches import Patches, argument, is_written_in

F = TypeVar("F", bound=Callable[..., object])
_UNCHANGED = object()
_IN_NEWER_VERSIONS = {"_mixed_mesh_grad_norm"}
_SITES: list[tuple[str, Callable[[Trainer], object], str, Callable[..., object]]] = []
"""For each wrapped method: its hook in `TrainerListener`, how to find its owner, its name, and the wrapper."""


class HookedCall(Struct):
    """A call of a wrapped method. Calling this makes the call, with another `value` if one is given."""

    value: Any
    """The one argument that the hook is about."""
    original: Callable[..., Any]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    position: int
    keyword: str

    def __call__(self, value: object = _UNCHANGED) -> Any:
        args, kwargs = self.args, self.kwargs
        if value is not _UNCHANGED and self.position < len(args):
            args = (*args[: self.position], value, *args[self.position + 1 :])
        elif value is not _UNCHANGED and self.keyword in kwargs:
            kwargs = kwargs | {self.keyword: value}
        return self.original(*args, **kwargs)

    @property
    def is_stock(self) -> bool:
        """Whether the wrapped method is transformers' own, neither overridden nor patched."""
        return is_written_in(Trainer.__module__, self.original)


class EvaluationCall(HookedCall):
    @property
    def metric_prefix(self) -> str:
        return str(self.kwargs.get("metric_key_prefix", "eval"))

    @property
    def only_predicts(self) -> bool:
        return argument(self.args, self.kwargs, 1, "description") == "Prediction"


def _around(position: int = 0, keyword: str = "", kind: type[HookedCall] = HookedCall) -> Callable[..., object]:
    def wrapper(hook: Callable[..., object], original: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        value = args[position] if position < len(args) else kwargs.get(keyword)
        return hook(kind(value, original, args, kwargs, position, keyword))

    return wrapper


def _before(hook: Callable[[], None], original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    hook()
    return original(*args, **kwargs)


def _after(hook: Callable[..., None], original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    hook(result := original(*args, **kwargs))
    return result


def _hook(
    method: str, wrapper: Callable[..., object], of: Callable[[Trainer], object] = lambda trainer: trainer
) -> Callable[[F], F]:
    def register(hook: F) -> F:
        _SITES.append((hook.__name__, of, method, wrapper))
        return hook

    return register


_ACCELERATOR, _CALLBACKS = attrgetter("accelerator"), attrgetter("callback_handler")


class TrainerListener:
    """A subclass overrides the hooks that it needs, and only their methods are wrapped.

    An `around_` hook is called in the method's place, so it makes the call and returns the result.
    """

    def listen_to(self, trainer: Trainer, patches: Patches) -> None:
        """Listen until the patches are undone. A listener that begins later lies around those that began earlier."""
        for hook, owner, method, wrapper in _SITES:
            exists = method not in _IN_NEWER_VERSIONS or hasattr(owner(trainer), method)
            if exists and getattr(type(self), hook) is not getattr(TrainerListener, hook):
                patches.around(owner(trainer), method, partial(wrapper, getattr(self, hook)))

    @_hook("train", _around())
    def around_training(self, call: HookedCall) -> Any:
        """Stand around the whole of `train()`."""

    @_hook("get_train_dataloader", _around())
    def around_train_loader(self, call: HookedCall) -> Any:
        """The call builds the training loader."""

    @_hook("get_train_dataloader", _after)
    def on_train_loader(self, loader: object, /) -> None:
        """Receive the training loader, which Trainer builds again whenever it retries with a smaller batch."""

    @_hook("_load_optimizer_and_scheduler", _around(0, "checkpoint"))
    def around_optimizer_load(self, call: HookedCall) -> Any:
        """The call restores the optimizer and the schedule from the checkpoint in `call.value`, if there is one."""

    @_hook("on_train_begin", _after, _CALLBACKS)
    def on_training_begun(self, control: object, /) -> None:
        """Act once a checkpoint is loaded and the callbacks have begun, even if no step is left to train."""

    @_hook("on_epoch_begin", _after, _CALLBACKS)
    def on_epoch_begun(self, control: object, /) -> None:
        """Act after the callbacks have begun an epoch, and before its first batch is read."""

    @_hook("get_batch_samples", _around(0, "epoch_iterator"))
    def around_fetch(self, call: HookedCall) -> Any:
        """The call reads the batches of one optimizer step from the iterator in `call.value`."""

    @_hook("training_step", _around(1, "inputs"))
    def around_step(self, call: HookedCall) -> Any:
        """The call runs the forward and backward pass on the batch in `call.value`, and returns the loss."""

    @_hook("backward", _around(0, "loss"), _ACCELERATOR)
    def around_backward(self, call: HookedCall) -> Any:
        """The call runs the backward pass from the loss in `call.value`."""

    @_hook("_mixed_mesh_grad_norm", _after)  # Trainer clips by itself if only some gradients are sharded.
    @_hook("clip_grad_norm_", _after, _ACCELERATOR)
    def on_gradient_norm(self, norm: torch.Tensor, /) -> None:
        """Receive the norm that the gradients had before they were clipped."""

    @_hook("on_pre_optimizer_step", _after, _CALLBACKS)
    def before_update(self, control: object, /) -> None:
        """Act just before the optimizer's step, after every callback has had its turn at the gradients."""

    @_hook("_maybe_log_save_evaluate", _around())
    def around_milestones(self, call: HookedCall) -> Any:
        """The call logs, evaluates and saves, as far as each is due. It follows every step and every epoch."""

    @_hook("log", _around(0, "logs"))
    def around_log(self, call: HookedCall) -> Any:
        """The call hands the dict in `call.value` to the loggers."""

    @_hook("save_model", _before)
    def before_save(self) -> None:
        """Act before the model is written, by itself or as part of a checkpoint."""

    @_hook("_save_checkpoint", _after)
    def on_checkpoint_written(self, nothing: None, /) -> None:
        """Act after this rank has written its part of a checkpoint, even one of which no callback is told."""

    @_hook("on_save", _after, _CALLBACKS)
    def on_saved(self, control: object, /) -> None:
        """Act after a checkpoint is written, and every callback has added to it."""

    @_hook("on_train_end", _before, _CALLBACKS)
    def before_last_callbacks(self) -> None:
        """Act before the callbacks are told that training has ended."""

    @_hook("get_eval_dataloader", _around(0, "eval_dataset"))
    def around_eval_loader(self, call: HookedCall) -> Any:
        """The call builds the loader for `call.value`, which is a dataset, the name of one, or None."""

    @_hook("evaluation_loop", _around(0, "dataloader", EvaluationCall))
    def around_evaluation(self, call: EvaluationCall) -> Any:
        """The call evaluates or predicts on the loader in `call.value`."""

    @_hook("prediction_step", _around(1, "inputs"))
    def around_prediction(self, call: HookedCall) -> Any:
        """The call runs the model on the evaluation batch in `call.value`."""

    @_hook("__init__", _before, lambda _: EvalPrediction)
    def before_metrics(self) -> None:
        """Act as Trainer gathers the predictions for `compute_metrics`, which itself stays unwrapped."""

    @_hook("compute_metrics", _around())
    def around_metrics(self, call: HookedCall) -> Any:
        """The call computes the metrics of the `EvalPrediction` in `call.value`."""
