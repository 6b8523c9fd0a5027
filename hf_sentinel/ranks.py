"""The processes of one job, talking over their own gloo group and a `Ballot`, so that no device is ever waited for."""

import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from hf_sentinel.ballot import Ballot
from hf_sentinel.messages import InputError, one_line

T = TypeVar("T")

# One rank may scan or save for a long time while the others wait. A dead peer is noticed at once regardless.
_PATIENCE = timedelta(hours=24)
_ARRIVAL_SECONDS = 120
_groups: dict[Any, Any] = {}


class Ranks:
    """With no group this is a single process, and nothing here imports torch."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1
        self._ballot = Ballot.among(self.rank, self.gather) if self.size > 1 else None

    @classmethod
    def current(cls) -> "Ranks":
        """The ranks of the running torch.distributed job. Every rank must call this, each time.

        The ballot is new, since Ctrl-C may have left half a vote in the last one.
        """
        dist = sys.modules.get("torch.distributed")
        if not (dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return cls()
        if dist.group.WORLD not in _groups:
            if not _all_arrive(dist):
                raise InputError("the other ranks did not join; add Sentinel on every rank, not only on rank 0")
            _groups.clear()
            _groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=_PATIENCE)
        return cls(_groups[dist.group.WORLD])

    @classmethod
    def launched(cls) -> "Ranks":
        """Join the other processes that a launcher started, if there are any."""
        if os.environ.get("WORLD_SIZE", "1") == "1" or not {"RANK", "MASTER_ADDR"} <= os.environ.keys():
            return cls()
        import atexit

        import torch.distributed as dist

        dist.init_process_group("gloo", timeout=_PATIENCE)
        atexit.register(dist.destroy_process_group)
        return cls(dist.group.WORLD)

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` everywhere. A failure on one rank is raised on all, so none is left waiting."""
        if self.size == 1:
            return [work()]
        outcome: Any
        try:
            outcome = work()
        except Exception as error:
            outcome = error if isinstance(error, InputError) else RuntimeError(f"rank {self.rank}: {one_line(error)}")
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 and hand its result to all."""
        results: list[Any] = self.each(lambda: work() if self.rank == 0 else None)
        return results[0]

    def any(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        # Where a rank has gone, gloo raises the error by which a diagnosis knows that this one only noticed.
        if self._ballot and (outcome := self._ballot.any(flag)) is not None:
            return outcome
        import torch

        votes = torch.tensor([flag], dtype=torch.int32, device="cpu")
        self._group.allreduce([votes]).wait()
        return bool(votes.item())


def _all_arrive(dist: Any) -> bool:
    """Creating a group would hang if some rank has no Sentinel. The first rank to decide, decides for all."""
    store, deadline = dist.distributed_c10d._get_default_store(), time.monotonic() + _ARRIVAL_SECONDS
    # torchrun's store outlives a restart of its workers.
    prefix = f"hf-sentinel/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    if not store.check([f"{prefix}/all"]):
        store.add(f"{prefix}/arrived", 1)
        while store.add(f"{prefix}/arrived", 0) < dist.get_world_size() and time.monotonic() < deadline:
            time.sleep(0.01)
    everyone = store.add(f"{prefix}/arrived", 0) >= dist.get_world_size()
    return store.compare_set(f"{prefix}/all", "", str(everyone)) == b"True"
