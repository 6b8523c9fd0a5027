"""Changing what an unedited script's Trainer does: where it starts, where it stops, and what it writes."""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import INTEGRATION_TO_CALLBACK
from transformers.utils import PushToHubMixin

from hf_sentinel.patches import Patches
from hf_sentinel.trainers.hooks import HookedCall, TrainerListener

DEFAULT_OUTPUT = "trainer_output"
Train = Callable[[str | bool | None], object]
"""Trains from a checkpoint, from the beginning if given False, or from where the script said if given None."""


@functools.cache
def steer_training(steer: Callable[[Trainer, Train, object, bool], object]) -> None:
    """Send each `train()` through `steer`, which is also told the script's checkpoint and whether a search runs it.

    The base class is wrapped, so that `steer` has the last word whatever a subclass passes on.
    """
    original = Trainer.train

    @functools.wraps(original)
    def train(
        self: Trainer, resume_from_checkpoint: object = None, trial: object = None, *args: object, **kwargs: object
    ) -> object:
        def from_checkpoint(checkpoint: str | bool | None) -> object:
            return original(self, resume_from_checkpoint if checkpoint is None else checkpoint, trial, *args, **kwargs)

        return steer(self, from_checkpoint, resume_from_checkpoint, trial is not None)

    Trainer.train = train


class SetUpOnly(TrainerListener):
    """Lets `train()` set the run up, without the callbacks of one class, and calls `end` before it reads a batch.

    A loop of the user's own, which tells no callback, gets as far as its first update. `end` is given the error of a
    set-up that fails, as one may on a machine without the run's devices.
    """

    is_under_way = False
    """Whether this process is inside a `train()` that will be ended in this way."""

    def __init__(self, trainer: Trainer, end: Callable[[Exception | None], NoReturn], without: type) -> None:
        self._trainer, self._end, self._without = trainer, end, without
        self._hooks, self._removed = ExitStack(), list[TrainerCallback]()
        self.listen_to(trainer, self._hooks.enter_context(Patches()))

    def around_training(self, call: HookedCall) -> NoReturn:
        handler = self._trainer.callback_handler
        self._removed = [callback for callback in handler.callbacks if isinstance(callback, self._without)]
        handler.callbacks = [callback for callback in handler.callbacks if callback not in self._removed]
        self._trainer.args.eval_on_start, SetUpOnly.is_under_way = False, True
        self._hooks.enter_context(register_optimizer_step_pre_hook(lambda *_: self._finish()))
        try:
            call()
        except Exception as error:
            self._finish(error)
        self._finish()

    def on_epoch_begun(self, _: object) -> NoReturn:
        self._finish()

    def _finish(self, error: Exception | None = None) -> NoReturn:
        self._hooks.close()
        self._trainer.callback_handler.callbacks += self._removed
        self._end(error)


def publish_nothing(args: TrainingArguments) -> None:
    args.report_to, args.push_to_hub = [], False


def never_push() -> None:
    """Turn every push to the Hub into a no-op, whatever the script sets later or its callbacks call."""

    def nothing(*_: object, **__: object) -> None:
        """A class that is imported later copies this method, and formats its docstring."""

    Trainer.init_hf_repo = nothing
    for owner in (Trainer, PushToHubMixin, *PushToHubMixin.__subclasses__()):
        owner.push_to_hub = nothing


def remove_loggers(trainer: Trainer) -> None:
    """Remove the loggers that `report_to` can name, which a script may also pass as callbacks, or subclass."""
    handler, loggers = trainer.callback_handler, tuple(INTEGRATION_TO_CALLBACK.values())
    handler.callbacks = [callback for callback in handler.callbacks if not isinstance(callback, loggers)]


def accumulate(args: TrainingArguments) -> None:
    """Accumulate gradients over two batches or more, except under DeepSpeed, whose own setting must agree."""
    if not args.deepspeed and "ACCELERATE_USE_DEEPSPEED" not in os.environ:
        args.gradient_accumulation_steps = max(args.gradient_accumulation_steps, 2)


def write_to(args: TrainingArguments, folder: str) -> None:
    args.output_dir, args.save_total_limit = folder, None


def do_without_a_gpu(args: TrainingArguments) -> None:
    if not torch.cuda.is_available():  # A login node.
        args.use_cpu, args.fp16, args.tf32, args.deepspeed = True, False, None, None


def keep_to_max_steps(trainer: Trainer, patches: Patches) -> None:
    """Give no batch to a run that is resumed at its last step. Trainer looks at `max_steps` only after a step."""

    def fetch(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        if not 0 < trainer.state.max_steps <= trainer.state.global_step:
            return original(*args, **kwargs)
        trainer.control.should_training_stop = True
        return [], None

    patches.around(trainer, "get_batch_samples", fetch)


class OnBegin(TrainerCallback):
    """Tells `listener` how many steps are already done when training begins."""

    def __init__(self, listener: Callable[[int], None]) -> None:
        self._listener = listener
        self.begun = False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self.begun = True
        self._listener(state.global_step)


class UpToStep(TrainerCallback):
    """Saves the weights that a step starts from, and stops once that step is safely past."""

    def __init__(self, step: int) -> None:
        self._step = step

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_save |= state.global_step == self._step - 1
        control.should_training_stop |= state.global_step > self._step
