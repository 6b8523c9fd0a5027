"""Seeing each batch on the host, with the rows that it came from, without changing what a DataLoader yields."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from hf_sentinel.recording.codec import Encoder, decode, lightened
from hf_sentinel.report import Finding


class Envelope:
    """A batch with its story. DataLoader passes it on unopened, since it is neither a mapping nor a sequence."""

    ids: list[int] | None = None
    size = 0
    rows: bytes | None = None
    """Encoded before collation, since collators change rows in place."""
    rows_exact = False
    error: Any = None
    failed: Any = ""
    unreadable: list[int] | None = None
    epoch = 0
    findings: list[Finding] | None = None
    skipped: dict[int, str] | None = None
    true_labels: Any = None
    weightless = False

    def __init__(self, batch: Any = None) -> None:
        self.batch = batch

    def pin_memory(self) -> "Envelope":
        self.batch = torch.utils.data._utils.pin_memory.pin_memory(self.batch)
        return self

    def fail(self, stage: str, error: Exception) -> "Envelope":
        worker = get_worker_info()
        self.failed, self.error = (
            stage,
            ExceptionWrapper(where=f"in DataLoader worker process {worker.id}") if worker else error,
        )
        return self

    def reraise(self) -> None:
        error, self.error = self.error, None
        if isinstance(error, ExceptionWrapper):
            error.reraise()
        raise error


class _Announcer:
    """Told of the rows about to be read, while the run's own pass reads them in this process."""

    listener: Callable[[list[int]], None] | None = None


class _NumberedDataset:
    def __init__(self, dataset: Any, announcer: _Announcer) -> None:
        vars(self).update(_dataset=dataset, _announcer=announcer)

    def __getitems__(self, indices: Any) -> Envelope:
        envelope, dataset, listener = Envelope(), self._dataset, self._announcer.listener
        try:
            envelope.ids = list(map(int, indices))
        except (TypeError, ValueError):  # A sampler may yield keys of its own.
            listener = None
        if listener and envelope.ids:
            listener(envelope.ids)
        try:
            fetch_all = getattr(dataset, "__getitems__", None)
            envelope.batch = fetch_all(indices) if fetch_all else [dataset[index] for index in indices]
        except Exception as error:
            envelope.fail("dataset", error).unreadable = self._unreadable(envelope.ids or [])
        return envelope

    def _unreadable(self, ids: list[int]) -> list[int]:
        """None are to blame unless another row can be read now: a lost mount fails them all."""
        failing = [index for index in ids if self._raises(index)]
        others = [*(index for index in ids if index not in failing), *range(3)]
        return failing if any(not self._raises(index) for index in others if index not in failing) else []

    def _raises(self, index: int) -> bool:
        try:
            self._dataset[index]
        except Exception:
            return True
        return False

    # A `worker_init_fn` reaches the dataset through `get_worker_info`, and must find its own.
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def __len__(self) -> int:
        return len(self._dataset)


class RowEncoder:
    """Once a batch's rows have gone over the budget, heavy floats are left to the collated batch."""

    def __init__(self, budget: int) -> None:
        self._budget, self._heavy = budget, False
        self._encoder = Encoder()

    def __reduce__(self) -> tuple[Any, ...]:
        return RowEncoder, (self._budget,)

    def fill(self, envelope: Envelope, rows: Any) -> None:
        try:
            envelope.size, self._encoder.exact = len(rows), True
            content = b"" if self._heavy else self._encoder.encode(rows)
            self._heavy = self._heavy or len(content) > self._budget
            if self._heavy:
                content = self._encoder.encode([lightened(row) for row in rows])
            if isinstance(rows, list) and len(content) <= self._budget:
                envelope.rows = content
                envelope.rows_exact = self._encoder.exact and type(rows[0]) in (dict, list, tuple)
        except Exception:  # Without its rows a batch is still guarded and replayed.
            return


class _SealingCollator:
    def __init__(self, collate: Callable[[Any], Any], budget: int) -> None:
        self._collate, self._encoder = collate, RowEncoder(budget)

    def __call__(self, rows: Any) -> Envelope:
        envelope = rows if type(rows) is Envelope else Envelope(rows)
        if envelope.failed:
            return envelope
        rows, envelope.batch = envelope.batch, None
        self._encoder.fill(envelope, rows)
        try:
            envelope.batch = self._collate(rows)
        except Exception as error:
            envelope.fail("collator", error)
        return envelope


def _twin_of(loader: Any, budget: int, announcer: _Announcer) -> Any:
    """A shallow copy that yields envelopes; the loader itself where its rows cannot be reached safely."""
    if "sentinel_twin" in getattr(loader, "__dict__", ()):
        return loader.sentinel_twin
    plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    if not plain or loader.batch_sampler is None or loader._iterator is not None:
        return loader
    twin = copy.copy(loader)
    vars(twin)["collate_fn"] = _SealingCollator(loader.collate_fn, budget)
    if not isinstance(loader.dataset, IterableDataset):
        vars(twin)["dataset"] = _NumberedDataset(loader.dataset, announcer)
    if loader.persistent_workers:  # Starting them a second time would draw a seed that the plain run does not.
        loader.sentinel_twin = twin
    return twin


class Tap:
    """Stands in for a loader. Each envelope goes through `admit`, then waits in `pending` for its batch's step."""

    def __init__(
        self, loader: Any, admit: Callable[["Tap", Envelope], bool], budget: int, on_fetch: Callable[[list[int]], None]
    ) -> None:
        self.loader, self._admit, self._announcer = loader, admit, _Announcer()
        self._twin = _twin_of(loader, budget, self._announcer)
        self.pending: deque[Envelope] = deque()
        self.streamed = isinstance(getattr(loader, "dataset", None), IterableDataset)
        self.announces_fetches = self._twin is not loader and not self.streamed and not loader.num_workers
        self._on_fetch = on_fetch if self.announces_fetches else None
        self.split, self.epoch = "train", 0
        self.armed = False
        """The next pass is the run's own. Any other, such as a callback's look at a batch, is only passed on."""
        self.passed_over = 0
        """Batches that a resumed stream reads and throws away."""
        self.per_step = 1
        """Batches that make up one yielded batch: a dispatcher reads one for each rank."""

    def __iter__(self) -> Iterator[Any]:
        return self._opened(iter(self._twin))

    def _opened(self, items: Iterator[Any]) -> Iterator[Any]:
        watched, self.armed = self.armed, False
        if not watched:
            for item in items:
                if isinstance(item, Envelope) and item.failed:
                    item.reraise()
                yield item.batch if isinstance(item, Envelope) else item
            return
        self.pending.clear()
        position = count = 0
        while True:
            self._announcer.listener = self._on_fetch
            try:
                item = next(items)
            except StopIteration:
                return
            finally:
                self._announcer.listener = None
            envelope = item if isinstance(item, Envelope) else Envelope(item)
            if self.streamed and envelope.size:
                envelope.ids, position = list(range(position, position + envelope.size)), position + envelope.size
            envelope.epoch, count = self.epoch, count + 1
            if count <= self.passed_over and not envelope.failed:
                yield envelope.batch
            elif self._admit(self, envelope):
                if count > self.passed_over:
                    self.pending.append(envelope)
                yield envelope.batch

    def release(self) -> None:
        """Let go of persistent workers now, as the loader would have when training ended."""
        if self._twin is not self.loader:
            vars(self.loader).pop("sentinel_twin", None)
        self._twin = self.loader
        self.pending.clear()

    def take(self, batches: int) -> list[Envelope]:
        return [self.pending.popleft() for _ in range(min(batches * self.per_step, len(self.pending)))]

    def rows_of(self, envelope: Envelope) -> list[Any] | None:
        """As the collator was given them. A row that the dataset raises on is None."""
        if envelope.rows and envelope.rows_exact:
            return decode(envelope.rows, tensors=True)
        if self.streamed or not envelope.ids:
            return None
        return [None if index in (envelope.unreadable or ()) else self.loader.dataset[index] for index in envelope.ids]

    # Accelerate's loaders take their class, length and attributes from the loader inside them.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.loader.__class__

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        if name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)


def is_prepared(loader: Any) -> bool:
    """Whether this is an Accelerate loader, which moves batches to the device as it yields them."""
    return "base_dataloader" in getattr(loader, "__dict__", ())
