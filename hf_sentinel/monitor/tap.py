"""Seeing each batch on the host, with the rows that it came from, without changing what a DataLoader yields."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from hf_sentinel.data.numbering import way_back
from hf_sentinel.monitor.envelope import Envelope
from hf_sentinel.monitor.loader_copy import Fetcher, PersistentWorkers, envelopes_of, undecodable
from hf_sentinel.probe.step import Batch
from hf_sentinel.recording.rows import RowEncoder
from hf_sentinel.scan.loading import tells_its_rows


class Hooks(NamedTuple):
    admit: Callable[["Tap", Envelope], bool]
    """False leaves the batch out."""
    on_fetch: Callable[[list[int] | None], None]
    skips: bool


class Tap:
    """Each envelope is admitted, and then waits in `pending` for its batch's step."""

    def __init__(self, loader: DataLoader, split: str, given: object, hooks: Hooks, ranks: int) -> None:
        """`loader` may be any iterable, or one of Accelerate's. `given` is the dataset that the user handed over."""
        self.split, self.hooks, self._given, self.epoch = split, hooks, given, 0
        self.loader = inner = loader.base_dataloader if is_prepared(loader) else loader
        dispatches = is_prepared(loader) and hasattr(loader, "_fetch_batches") and not loader.split_batches
        self.per_step = ranks if dispatches else 1
        """Batches that make up one yielded batch: a dispatcher reads one for each rank."""
        self.passed_over = loader.skip_batches * self.per_step if is_prepared(loader) else 0
        """Batches that a resumed stream reads and throws away."""
        dataset = getattr(inner, "dataset", None)
        self.streamed = isinstance(dataset, IterableDataset)
        # Workers that were started without us cannot be tapped.
        self.sees_rows = tells_its_rows(inner) and isinstance(inner._iterator, PersistentWorkers | None)
        self.numbers_lost = self.sees_rows and not self.streamed and way_back(dataset, given) is None
        """Rows are numbered as in a dataset that the loader's builder made."""
        self.announces_fetches = self.sees_rows and not self.streamed and not inner.num_workers
        self.pending: list[Envelope] = []
        self.encoder = RowEncoder(0)
        """Set once the attempt knows what the record may hold of this split."""
        self._armed = False

    @property
    def why_unnumbered(self) -> str | None:
        """Why a row of the user's dataset cannot be recognised when it is drawn."""
        if self.streamed:
            return "the rows of a stream have no lasting numbers"
        return None if self.sees_rows else "this loader does not tell its rows"

    def arm(self, epoch: int = 0) -> None:
        """The next pass to be read is the run's own. Any other, such as a callback's look at a batch, is passed on."""
        self._armed, self.epoch = True, epoch

    def claim(self) -> bool:
        armed, self._armed = self._armed, False
        if armed:
            self.pending.clear()
        return armed

    def __iter__(self) -> "Pass":
        loader, hooks = self.loader, self.hooks
        if not (self.sees_rows and isinstance(loader._iterator, PersistentWorkers | None)):
            return Pass(self, iter(loader), None)
        fetcher = Fetcher(loader, way_back(loader.dataset, self._given) or [], self.encoder, reads_on=hooks.skips)
        return Pass(self, envelopes_of(loader, fetcher), fetcher if self.announces_fetches else None)

    def take(self, batches: int) -> list[Envelope]:
        taken = self.pending[: batches * self.per_step]
        del self.pending[: len(taken)]
        return taken


class Pass:
    """Not a generator, since a loader's iterator goes on after an exception."""

    def __init__(self, tap: Tap, items: Iterator[Batch], fetcher: Fetcher | None) -> None:
        self.tap, self._items, self._fetcher = tap, items, fetcher
        self._watched: bool | None = None
        self._batches = self._rows = 0

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Batch:
        tap = self.tap
        if self._watched is None:
            self._watched = tap.claim()
            if self._watched and self._fetcher:
                self._fetcher.listener = tap.hooks.on_fetch
        while True:
            item = self._next_item()
            envelope = item if isinstance(item, Envelope) else Envelope(item)
            if not self._watched:
                return envelope.opened()
            if tap.streamed and envelope.size:
                envelope.ids = list(range(self._rows, self._rows + envelope.size))
            envelope.epoch, self._rows, self._batches = tap.epoch, self._rows + envelope.size, self._batches + 1
            if self._batches <= tap.passed_over:
                return envelope.opened()
            if tap.hooks.admit(tap, envelope):
                tap.pending.append(envelope)
                return envelope.batch

    def _next_item(self) -> Batch:
        try:
            return next(self._items)
        except Exception as error:
            if self.tap.streamed and (envelope := undecodable(error)):
                return envelope
            raise


class TappedLoader:
    """Stands in for the loader. Accelerate's loaders take their class, length and attributes from the one inside."""

    sentinel_tap: Tap

    def __init__(self, tap: Tap) -> None:
        vars(self)["sentinel_tap"] = tap

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.sentinel_tap)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.sentinel_tap.loader.__class__

    def __len__(self) -> int:
        return len(self.sentinel_tap.loader)

    def __getattr__(self, name: str) -> object:
        if name == "sentinel_tap":
            raise AttributeError(name)
        return getattr(self.sentinel_tap.loader, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.sentinel_tap.loader, name, value)


def is_prepared(loader: object) -> bool:
    """Whether this is an Accelerate loader, which moves batches to the device as it yields them."""
    return "base_dataloader" in getattr(loader, "__dict__", ())
