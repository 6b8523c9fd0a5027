"""A shallow copy of a DataLoader that yields envelopes, and draws the same rows in the same order."""

import copy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from hf_sentinel.data.media import file_behind
from hf_sentinel.data.numbering import WayBack, renumbered
from hf_sentinel.monitor.envelope import Envelope, Stage
from hf_sentinel.probe.step import Batch
from hf_sentinel.recording.rows import RowEncoder
from hf_sentinel.scan.loading import Row


class Fetcher:
    """Reads and collates as the loader would, and puts what it sees into an envelope."""

    def __init__(self, loader: DataLoader, way_back: WayBack, encoder: RowEncoder, *, reads_on: bool) -> None:
        """`reads_on`: after a row that raises, read the rest of its batch, since that is to be trained on."""
        self._dataset, self._collate, self._start_worker = loader.dataset, loader.collate_fn, loader.worker_init_fn
        self._way_back, self._encoder, self._reads_on = way_back, encoder, reads_on
        self.listener: Callable[[list[int] | None], None] | None = None
        """Told of the rows about to be read, while the run's own pass reads them in this process."""

    def start_worker(self, number: int) -> None:
        """The user's code finds its dataset through `get_worker_info`, and must find the real one."""
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._start_worker:
            self._start_worker(number)

    def start_stream_worker(self, number: int) -> None:
        """An exception leaves a worker as text, without the frames that know which file it was about."""
        if kind := getattr(sys.modules["torch.utils.data._utils.fetch"], "_IterableDatasetFetcher", None):
            fetch = kind.fetch
            kind.fetch = lambda fetcher, keys: self._fetch_from_stream(fetcher, fetch, keys)
        if self._start_worker:
            self._start_worker(number)

    def _fetch_from_stream(self, fetcher: object, fetch: Callable[..., Envelope], keys: object) -> Envelope:
        try:
            return fetch(fetcher, keys)
        except Exception as error:
            if envelope := undecodable(error):
                return envelope
            raise

    def fetch(self, keys: Sequence[int]) -> Envelope:
        envelope = Envelope()
        try:
            envelope.indices = list(map(int, keys))
            envelope.ids = renumbered(envelope.indices, self._way_back)
        except (TypeError, ValueError, LookupError):  # A sampler may yield keys of its own.
            envelope.indices = None
        if self.listener:
            self.listener(envelope.ids)
        if fetch_all := getattr(self._dataset, "__getitems__", None):
            envelope.batch = _attempt(envelope, "dataset", fetch_all, keys)
            return envelope
        envelope.batch = rows = []
        for key in keys:
            rows.append(_attempt(envelope, "dataset", self._dataset.__getitem__, key))
            if envelope.failed and not self._reads_on:
                envelope.batch = None
                break
        return envelope

    def collate(self, rows: Envelope | list[Row]) -> Envelope:
        envelope = rows if isinstance(rows, Envelope) else Envelope(rows)
        if not envelope.failed:
            envelope.note_rows(envelope.batch, self._encoder)
            envelope.batch = _attempt(envelope, "collator", self._collate, envelope.batch)
        return envelope


def undecodable(error: Exception) -> Envelope | None:
    """For a stream that has failed on a file. Its size counts the rows up to that one, where the stream is in order."""
    if file_behind(error) is None:
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    read = [frame.f_locals.get("data") for frame in frames if frame.f_code.co_filename.endswith("fetch.py")]
    stages = [getattr(frame.f_locals.get("self"), "__dict__", {}) for frame in frames]
    reads_ahead = any("buffer_size" in one or (one.get("batched") and one.get("batch_size") != 1) for one in stages)
    envelope = Envelope(size=len(read[0]) + 1 if read and isinstance(read[0], list) and not reads_ahead else 0)
    envelope.fail("dataset", error)
    return envelope


def _attempt(envelope: Envelope, stage: Stage, call: Callable[[Row], Row], argument: object) -> Row | None:
    try:
        return call(argument)
    except StopIteration:  # It ends the pass.
        raise
    except Exception as error:
        if not envelope.failed:
            envelope.fail(stage, error)
        return None


def envelopes_of(loader: DataLoader, fetcher: Fetcher) -> Iterator[Envelope]:
    """One pass over the loader as it is now."""
    if isinstance(kept := loader._iterator, PersistentWorkers):
        kept._reset(loader)
        return kept.envelopes
    own = copy.copy(loader)
    vars(own)["collate_fn"] = fetcher.collate
    if not isinstance(loader.dataset, IterableDataset):
        vars(own).update(dataset=_NumberedDataset(loader.dataset, fetcher), worker_init_fn=fetcher.start_worker)
    elif loader.num_workers:
        vars(own)["worker_init_fn"] = fetcher.start_stream_worker
    envelopes = iter(own)
    if loader.persistent_workers and loader.num_workers:
        loader._iterator = PersistentWorkers(envelopes)
    return envelopes


class PersistentWorkers:
    """What the real loader keeps between passes, so that it has the same workers whoever iterates it."""

    def __init__(self, envelopes: Iterator[Envelope]) -> None:
        self.envelopes = envelopes

    def __iter__(self) -> "PersistentWorkers":
        return self

    def __next__(self) -> Batch:
        return next(self.envelopes).opened()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("envelopes"), name)


class _NumberedDataset:
    """Only the loader's own fetcher sees this."""

    def __init__(self, dataset: Sequence[Row], fetcher: Fetcher) -> None:
        self._dataset, self.__getitems__ = dataset, fetcher.fetch

    def __len__(self) -> int:
        return len(self._dataset)
