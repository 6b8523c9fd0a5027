"""Where the hollow model runs before and during training: in a process that has the run's own code.

A fork has it, with every patch. A worker imports the libraries afresh, so it is a witness only if the run has put
nothing into them but fused kernels. It then gets rid of those most surely, or stands in for a fork that cannot run.
"""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import DistributedType
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from hf_sentinel import process
from hf_sentinel.data.objects import portable
from hf_sentinel.hosts import throwaway
from hf_sentinel.hosts.own_device import cuda_as_cpu
from hf_sentinel.hosts.throwaway import Unchecked
from hf_sentinel.hosts.worker import JOB_VARIABLES, Worker
from hf_sentinel.messages import InputError, first_line
from hf_sentinel.probe.capsule import Capsule
from hf_sentinel.probe.kernels import take_kernels_out
from hf_sentinel.probe.monkeypatches import is_patched
from hf_sentinel.probe.packing import FUSED
from hf_sentinel.probe.replica import Replica
from hf_sentinel.replay.trial import Change, Result

Restore = Callable[[Capsule], Replica]
Question = Callable[..., Any]
"""A function of a module, whose first argument is the replica."""

_FORK_SECONDS, _WORKER_SECONDS = 60, 180


class Witness:
    """Puts questions to the hollow model. Its process starts at the first one, and ends with the `with` block."""

    def __init__(self, restore: Restore, capsule: Capsule) -> None:
        self._restore, self.capsule = restore, capsule
        self._hosts = [self._fork] if is_patched(capsule) or FUSED not in capsule.differences else []
        self._hosts += [] if is_patched(capsule) else [self._worker]
        self._ask: Callable[..., Any] | None = None
        self._cleanup, self._obstacle = ExitStack(), capsule.obstacle

    def ask(self, question: Question, *arguments: object) -> Any:
        """Return `question(replica, *arguments)`. Raises `Unchecked` if no process with the run's code can answer."""
        while self._hosts and not self.capsule.obstacle:
            try:
                self._ask = self._ask or self._hosts[0]()
                return self._ask(question, *arguments)
            except (Unchecked, InputError) as error:
                self._obstacle, self._ask, self._hosts = first_line(str(error), 160), None, self._hosts[1:]
                self._cleanup.close()
        raise Unchecked(self._obstacle)

    def run(self, batch: object, training: bool, change: Change = Change()) -> Result:
        """Try a collated batch on the hollow model."""
        return self.ask(Replica.try_hollow, portable(change.batch(batch)), training, change.model)

    def _fork(self) -> Callable[..., Any]:
        def build() -> Replica:
            _leave_the_job()
            if FUSED in self.capsule.differences:
                take_kernels_out()
            return self._restore(self.capsule)

        return self._cleanup.enter_context(throwaway.hosting(build, _FORK_SECONDS))

    def _worker(self) -> Callable[..., Any]:
        worker = self._cleanup.enter_context(
            Worker(self._restore, self.capsule, replaces_a_fork=not process.can_fork())
        )
        return partial(worker.ask, seconds=_WORKER_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()


_kept_in_the_fork = ExitStack()


def _leave_the_job() -> None:
    """Make a fork into what a worker is from its start: a single process, with no GPU and no compiler."""
    for name in [name for name in os.environ if name.startswith(JOB_VARIABLES)]:
        del os.environ[name]
    if torch.distributed.is_available():
        # Torch's tables keep the groups alive. Destroying one would wait for threads that the fork lacks.
        torch.distributed.GroupMember.WORLD = None
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    PartialState._prepare_backend = lambda *_, **__: (None, DistributedType.NO)
    unset_hf_deepspeed_config()
    torch.cuda.is_available, torch.cuda.device_count = lambda: False, lambda: 0
    _kept_in_the_fork.enter_context(cuda_as_cpu())
    if "torch._dynamo" in sys.modules:
        torch.compiler.set_stance("force_eager")
