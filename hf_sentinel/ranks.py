"""The processes of one job. They talk over a gloo group of their own, so that no device is ever waited for."""

import itertools
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

from hf_sentinel.messages import InputError, log, one_line

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroupGloo, Store

T = TypeVar("T")
_LONGEST_ARRIVAL, _SHORTEST_ARRIVAL, _LONGEST_FORMING = 120, 2, 30
"""These waits are in seconds. None of them takes more than a quarter of the job's own timeout."""
_meetings = itertools.count()
_warned, _start = False, ""


class JobStore(NamedTuple):
    rank: int
    size: int
    store: "Store"
    timeout: float
    """This is the timeout of the job's own collectives, in seconds."""


def job_store(topic: str) -> JobStore | None:
    """Return a part of the store of the running torch.distributed job, or None if this process is alone."""
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    world, timeout = dist.group.WORLD, dist.default_pg_timeout
    with suppress(AttributeError, IndexError, RuntimeError):  # Not every backend tells.
        timeout = world._get_backend(world._device_types[0]).options._timeout
    rank, size, store = dist.get_rank(), dist.get_world_size(), dist.distributed_c10d._get_default_store()
    own = dist.PrefixStore(f"hf-sentinel/{_start_of_workers(store, rank, size)}/{topic}", store)
    return JobStore(rank, size, own, timeout.total_seconds())


def _start_of_workers(store: "Store", rank: int, size: int) -> str:
    """Name this start of the workers, since torchrun's store outlives their restart.

    torchrun counts a restart only on the machines where a worker has failed, so on several each rank counts its own.
    """
    global _start
    if os.environ.get("GROUP_WORLD_SIZE", "1") == "1":
        return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    _start = _start or f"{size}-{store.add(f'hf-sentinel/starts/{size}/{rank}', 1)}"
    return _start


class Ranks:
    """Until `connect` has succeeded each rank acts as if it were alone. One process does not import torch here."""

    def __init__(self, rank: int = 0, size: int = 1, store: "Store | None" = None, timeout: float = 0) -> None:
        self.rank, self.size, self._store = rank, size, store
        self.timeout = timeout
        """The timeout of the job's own collectives, in seconds."""
        self._group: ProcessGroupGloo | None = None
        self._tried = False
        self._meeting = next(_meetings) if store else 0
        if store:
            store.append(self._key("hosts"), f"{rank} {socket.gethostname()}\n")
        self._arrival = store.add(self._key("arrived"), 1) if store else 1

    @classmethod
    def announced(cls) -> "Ranks":
        """Tell the other ranks of the running torch.distributed job that this one has Sentinel, without waiting."""
        job = job_store("meetings")
        return cls(job.rank, job.size, job.store, job.timeout) if job else cls()

    @classmethod
    def launched(cls) -> "Ranks":
        """Join the other processes that a launcher started, if there are any."""
        if os.environ.get("WORLD_SIZE", "1") == "1" or not {"RANK", "MASTER_ADDR"} <= os.environ.keys():
            return cls()
        import atexit

        import torch.distributed as dist

        dist.init_process_group("gloo")
        atexit.register(dist.destroy_process_group)
        ranks = cls.announced()
        ranks.connect(have_met=False)
        return ranks

    @property
    def connected(self) -> bool:
        """Whether every rank of the job takes part in what follows."""
        return self.size == 1 or self._group is not None

    @property
    def leads(self) -> bool:
        """Whether this rank speaks and writes for those that it is connected to."""
        return self.rank == 0 or not self.connected

    @property
    def share(self) -> tuple[int, int]:
        """This rank's place among those that it is connected to, and their number."""
        return (self.rank, self.size) if self.connected else (0, 1)

    def hosts(self) -> dict[int, str]:
        """Return the machine of each rank that has announced itself. This never waits for another rank."""
        with suppress(RuntimeError):  # The store has gone with its machine.
            lines = self._store.get(self._key("hosts")).decode().splitlines() if self._store else ()
            return {int(rank): host for rank, _, host in (line.partition(" ") for line in lines)}
        return {}

    def collectives(self) -> int | None:
        """Return how many collectives this rank has begun among all ranks, or None if the backend does not tell."""
        with suppress(AttributeError, RuntimeError):
            ours, world = self._group, sys.modules["torch.distributed"].group.WORLD
            return world._get_sequence_number_for_group() + (ours._get_sequence_number_for_group() if ours else 0)
        return None

    def agree(self, key: str, proposal: str) -> str:
        """Return the proposal of the first rank that asked under this key. This never waits for another rank."""
        return self._store.compare_set(self._key(key), "", proposal).decode() if self._store else proposal

    def connect(self, *, have_met: bool) -> None:
        """Form the group, once, on all ranks or on none.

        `have_met`: since their announcement the ranks have passed a collective of the job's own, which waited for
        any that was late. One that is still missing then has no Sentinel, and need not be waited for.
        """
        global _warned
        if self._store is None or self._tried:
            return
        self._tried = True
        missing_before = self._meeting and self._store.add(f"{self._meeting - 1}/arrived", 0) < self.size
        if not self._all_reach("arrived", _SHORTEST_ARRIVAL if have_met or missing_before else _LONGEST_ARRIVAL):
            problem = "Sentinel is not on every rank"
        elif not (self._form("can form", alone=True) and self._form("can meet") and self._form("formed", stays=True)):
            self._group, problem = None, "gloo does not start on every rank (see GLOO_SOCKET_IFNAME)"
        else:
            return
        if self._arrival == 1 and not _warned:
            log.warning("%s, so each rank is watched by itself, and a stop saves no checkpoint", problem)
        _warned = True

    def _form(self, stage: str, *, alone: bool = False, stays: bool = False) -> bool:
        """Form a gloo group, and return whether all ranks could. Each tries `alone` first, so none waits in vain.

        A group has one timeout, for forming and for its collectives. So the group that `stays`, and has the job's
        timeout, is formed only once another has formed in a short time.
        """
        import torch.distributed as dist

        assert self._store
        patience = min(_LONGEST_FORMING, self.timeout / 4)
        shared = dist.PrefixStore(self._key(f"{stage}/"), self._store)
        members = (dist.HashStore(), 0, 1) if alone else (shared, self.rank, self.size)
        try:
            self._group = dist.ProcessGroupGloo(*members, timedelta(seconds=self.timeout if stays else patience))
            self._store.add(self._key(stage), 1)
        except (RuntimeError, AttributeError):
            self.agree(f"{stage} by all", "no")
        return self._all_reach(stage, patience)

    def _all_reach(self, stage: str, seconds: float) -> bool:
        """Return whether every rank reaches the stage in time. The first rank to decide, decides for all."""
        assert self._store
        deadline, verdict = time.monotonic() + min(seconds, self.timeout / 4), f"{stage} by all"
        while not (everyone := self._store.add(self._key(stage), 0) >= self.size):
            if time.monotonic() > deadline or self._store.check([self._key(verdict)]):
                break
            time.sleep(0.01)
        return self.agree(verdict, "yes" if everyone else "no") == "yes"

    def _key(self, name: str) -> str:
        return f"{self._meeting}/{name}"

    def any(self, flag: bool) -> bool:
        return flag if self._group is None else bool(self._summed([flag])[0])

    def means(self, numbers: Sequence[float]) -> Sequence[float]:
        """Return the mean of each number over the ranks. Every rank gets the same bits."""
        if self._group is None:
            return numbers
        return [total / self.size for total in self._summed(numbers)]

    def disband(self) -> None:
        """Make this rank act alone from now on, because it must stop while the others cannot be reached."""
        self._group = None

    def gather(self, value: T, *, to_all: bool = True) -> list[T]:
        """Return the value of each rank. Without `to_all` only the first rank gets them, and the others get none."""
        if self._group is None:
            return [value]
        content = pickle.dumps(value)
        sizes = [int(size) for (size,) in self._exchanged([len(content)])]
        own = _tensor_of(content, max(sizes))
        parts = [own.new_empty(len(own)) for _ in sizes] if to_all or self.leads else []
        (self._group.allgather if to_all else self._group.gather)([parts] if parts else [], [own]).wait()
        return [pickle.loads(part.numpy()) for part in parts]

    def _summed(self, numbers: Sequence[float]) -> list[float]:
        return [sum(column) for column in zip(*self._exchanged(numbers))]

    def _exchanged(self, numbers: Sequence[float]) -> list[list[float]]:
        """Return each rank's numbers. They are sent to all at once, where an all-reduce would go twice round a ring."""
        import torch

        assert self._group
        sent = torch.tensor([numbers] * self.size, dtype=torch.float64, device="cpu")
        self._group.alltoall_base(received := torch.empty_like(sent), sent, [], []).wait()
        return received.tolist()

    def own(self, work: Callable[[], T]) -> T:
        """Run `work` everywhere, and return this rank's result. A failure on one rank is raised on all."""
        if self._group is None:
            return work()
        failure: Exception | None = None
        with self.busy():
            try:
                result = work()
            except InputError as error:
                failure = error
            except Exception as error:
                failure = RuntimeError(f"rank {self.rank}: {one_line(error)}")
        if self.any(failure is not None):
            raise next(one for one in self.gather(failure) if one is not None)
        return result

    def each(self, work: Callable[[], T], *, to_all: bool = True) -> list[T]:
        """Run `work` everywhere, and `gather` the results."""
        return self.gather(self.own(work), to_all=to_all)

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Wait at the block's end until every rank has ended its own. The block must not talk to the other ranks."""
        done = threading.Event()
        heartbeat = threading.Thread(target=self._beat_until, args=(done,), daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            done.set()
        heartbeat.join()

    def _beat_until(self, done: threading.Event) -> None:
        """Tell the other ranks that this one is still working, since our work may outlast the job's timeout."""
        with suppress(RuntimeError):  # The next collective finds that a rank has gone.
            while self.any(not done.wait(min(1, self.timeout / 4))):
                pass

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on the leading rank and hand its result to all."""
        result = cast(T, self.own(lambda: work() if self.leads else None))
        if self._group is None:
            return result
        content = pickle.dumps(result) if self.leads else b""
        sent = _tensor_of(content, int(self._summed([len(content)])[0]))
        self._group.broadcast([sent]).wait()
        return result if self.leads else pickle.loads(sent.numpy())


def _tensor_of(content: bytes, size: int) -> "Tensor":
    import torch

    return torch.frombuffer(bytearray(content).ljust(size), dtype=torch.uint8)
