"""Drawing, reading and collating rows as a DataLoader does. Only a throwaway process may do any of it."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

from hf_sentinel.data.media import why_unreadable
from hf_sentinel.data.objects import Unreadable, portable
from hf_sentinel.messages import InputError, one_line
from hf_sentinel.patches import is_written_in
from hf_sentinel.probe import throwaway

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

Row = Any
"""Whatever a dataset returns."""
Collator = Callable[[list[Row]], Any]
Inputs = Callable[[Any], Any]
"""From a collated batch to what the model meets."""
USUAL_BATCH_SIZE = 8
FETCHERS, _LOADERS = "torch.utils.data._utils.fetch", "torch.utils.data.dataloader"


class Refused(InputError):
    """What the collator raised, as text that can leave the process."""


class Loading:
    def __init__(
        self, dataset: Any, collator: Collator | None, loader: "DataLoader | None" = None, inputs: Inputs | None = None
    ) -> None:
        """Without a loader the rows are drawn in order."""
        assert throwaway.is_inside(), "the user's data code must not run in the user's process"
        self.dataset, self.collator, self._loader = dataset, collator, loader
        self._inputs, self._reading = inputs or (lambda batch: batch), False

    @classmethod
    def of(cls, loader: "DataLoader", inputs: Inputs | None = None) -> "Loading":
        loader = inner_loader(loader)  # Accelerate's own would talk to the other ranks.
        if not (fetches_rows(loader) and iterates_as_torch(loader)):
            raise throwaway.Unchecked("its loader does not tell its rows")
        return cls(loader.dataset, loader.collate_fn, loader, inputs)

    @property
    def batch_size(self) -> int | None:
        loader = self._loader
        return None if loader is None else loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)

    @property
    def has_own_collator(self) -> bool:
        """A library's fails for what is in the rows. The user's may also fail for being in this process."""
        collator = getattr(self.collator, "data_collator", getattr(self.collator, "__wrapped__", self.collator))
        return getattr(collator, "__module__", "").partition(".")[0] not in (
            "torch",
            "transformers",
            "trl",
            "sentence_transformers",
        )

    def draws(self) -> Iterator[list[int]]:
        """The batches of the next pass. Call this before any row is read, since reading may move the random state."""
        if self._loader is None:
            rows = range(len(self.dataset))
            return (list(rows[start : start + USUAL_BATCH_SIZE]) for start in rows[::USUAL_BATCH_SIZE])
        batches: Iterable[Iterable[int]] = iter(self._loader.batch_sampler)
        torch = sys.modules["torch"]
        torch.empty((), dtype=torch.int64).random_(generator=self._loader.generator)  # A loader draws a seed here.
        return (list(map(int, batch)) for batch in batches)

    def rows(self, indices: Sequence[int]) -> list[Row] | Unreadable:
        self._begin_reading()
        try:
            return fetch(self.dataset, indices)
        except Exception as error:
            throwaway.give_up_if_hindered(error)
            return Unreadable(why_unreadable(error))

    def row(self, index: int) -> Row | Unreadable:
        rows = self.rows([index])
        if isinstance(rows, list | tuple):
            return rows[0]
        return rows if isinstance(rows, Unreadable) else self.dataset[index]  # `__getitems__` made a whole batch.

    def collate(self, rows: list[Row] | Unreadable) -> object:
        """The batch with arrays for its tensors, or why there is none."""
        if isinstance(rows, Unreadable) or self.collator is None:
            return rows
        self._begin_reading()
        try:
            return portable(self._inputs(self.collator(rows)))
        except Exception as error:
            throwaway.give_up_if_hindered(error)
            return Refused(one_line(error))

    def collated_row(self, index: int) -> Row | Unreadable:
        """As the model meets it."""
        row = self.row(index)
        batch = self.collate_copies([row])
        if isinstance(batch, Exception):
            return batch if isinstance(batch, Unreadable) else Unreadable(f"tokenizing it raises {batch}")
        return only_row(batch)

    def collate_copies(self, rows: Sequence[Row]) -> object:
        """The rows can be used again afterwards."""
        unreadable = next((row for row in rows if isinstance(row, Unreadable)), None)
        return unreadable or self.collate(list(map(copy_of, rows)))

    def _begin_reading(self) -> None:
        """Where the run reads in workers, this process takes the place of the first."""
        loader, began, self._reading = self._loader, self._reading, True
        if began or loader is None or not loader.num_workers:
            return
        worker, seed = sys.modules["torch.utils.data._utils.worker"], sys.modules["torch"].initial_seed()
        info = worker.WorkerInfo(id=0, num_workers=loader.num_workers, seed=seed, dataset=self.dataset)
        vars(worker)["_worker_info"] = info
        if loader.worker_init_fn:
            loader.worker_init_fn(0)


def inner_loader(loader: Any) -> Any:
    """The DataLoader inside one of Accelerate's, or inside a framework's that is modelled on those."""
    return getattr(loader, "__dict__", {}).get("base_dataloader", loader)


def fetches_rows(loader: object) -> bool:
    """Whether this is a DataLoader that draws batches of rows, and has torch's own fetcher read them."""
    data = sys.modules["torch"].utils.data
    if not isinstance(loader, data.DataLoader) or loader.batch_sampler is None:
        return False
    kind = "_IterableDatasetFetcher" if isinstance(loader.dataset, data.IterableDataset) else "_MapDatasetFetcher"
    made_by_torch = is_written_in(_LOADERS, data._DatasetKind.create_fetcher)
    return made_by_torch and is_written_in(FETCHERS, getattr(sys.modules[FETCHERS], kind).fetch)


def iterates_as_torch(loader: "DataLoader") -> bool:
    """Whether iterating the loader runs only torch's own code, which yields each batch as it is collated."""
    module = sys.modules[_LOADERS]
    iterators = (module._SingleProcessDataLoaderIter, module._MultiProcessingDataLoaderIter)
    methods = [type(loader).__iter__, loader._get_iterator, *(kind.__next__ for kind in iterators)]
    return all(is_written_in(_LOADERS, method) for method in methods)


def only_row(batch: Any) -> Row:
    return {name: value[0] for name, value in batch.items() if getattr(value, "shape", ())[:1] == (1,)}


def fetch(dataset: Any, indices: Sequence[int]) -> list[Row]:
    fetch_all = getattr(dataset, "__getitems__", None)
    return fetch_all(indices) if fetch_all else [dataset[index] for index in indices]


def copy_of(row: Row) -> Row:
    """Collators pop keys and extend lists in place."""
    own = copy.copy(row)
    for name, value in list(own.items()) if isinstance(own, MutableMapping) else ():
        own[name] = value.clone() if hasattr(value, "clone") else copy.copy(value)
    return own


def forgiving_text(collator: Collator) -> Collator:
    """Outside a Trainer nothing says which columns the collator gets, so text is left out if it refuses that."""

    def without_text(row: Mapping[str, object]) -> dict[str, object]:
        return {name: value for name, value in row.items() if not isinstance(value, str) or "label" in name}

    def collate(rows: list[Row]) -> object:
        try:
            return collator(list(map(copy_of, rows)))
        except Exception:
            return collator(list(map(without_text, rows)))

    vars(collate)["__wrapped__"] = collator
    return collate
