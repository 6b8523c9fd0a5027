"""Drawing, reading and collating rows as a DataLoader does. Only a throwaway process may do any of it."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

from hf_sentinel.data.media import why_unreadable
from hf_sentinel.data.objects import UnreadableRow, portable
from hf_sentinel.hosts import throwaway
from hf_sentinel.messages import InputError, one_line
from hf_sentinel.patches import is_written_in

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

Row = Any
"""A row is whatever a dataset returns."""
Collator = Callable[[list[Row]], Any]
Inputs = Callable[[Any], Any]
"""A function that turns a collated batch into what the model receives."""
USUAL_BATCH_SIZE = 8
FETCHERS, _LOADERS = "torch.utils.data._utils.fetch", "torch.utils.data.dataloader"
_WORKERS, _ACCELERATE = "torch.utils.data._utils.worker", "accelerate.data_loader"
_HANDLE_A_BATCH = ("__next__", "_next_data", "_process_data", "_get_data", "_try_get_data")
MAY_BE_MENDED = "your own code has the batch before its step and may mend it, so the guard will decide"
LOADER_MAY_MEND = "the loader's own code has the batch before its step and may mend it, so the guard will decide"


class CollatorError(InputError):
    """What the collator raised, as text that can leave the process."""


class Loading:
    def __init__(
        self, dataset: Any, collator: Collator | None, loader: "DataLoader | None" = None, inputs: Inputs | None = None
    ) -> None:
        """Without a loader, the rows are drawn in order."""
        assert throwaway.is_inside(), "the user's data code must not run in the user's process"
        self.dataset, self.collator, self._loader = dataset, collator, loader
        self._inputs, self._reading = inputs or (lambda batch: batch), False
        self.may_be_mended = False
        """Whether other code has each batch between this loader and the step."""
        self.outer: Any = loader
        """The loader that the run iterates."""
        self._in_order = loader is None

    @classmethod
    def of(cls, loader: "DataLoader", inputs: Inputs | None = None) -> "Loading":
        inner = inner_loader(loader)  # Accelerate's own would talk to the other ranks.
        if not (fetches_rows(inner) and (_iterates_as_torch(inner) or wraps_torchs_iterator(loader))):
            raise throwaway.Unchecked("its loader does not tell its rows")
        loading = cls(inner.dataset, inner.collate_fn, inner, inputs)
        loading.outer, loading.may_be_mended = loader, not yields_as_collated(loader)
        return loading

    def read_from(self, rows: object) -> None:
        """Draw and read these rows, in order, in the place of the loader's stream."""
        self.dataset, self._in_order = rows, True

    @property
    def ranks(self) -> int:
        distributed = sys.modules["torch"].distributed
        return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1

    @property
    def can_run_own_code(self) -> bool:
        """Whether the loader's own `__iter__` can be tried here. One around another loader may talk to other ranks."""
        return wraps_torchs_iterator(self.outer) and (self.outer is self._loader or self.ranks == 1)

    @property
    def batch_size(self) -> int | None:
        loader = self._loader
        return None if loader is None else loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)

    @property
    def users_collator(self) -> Any:
        """The collator that the user gave, without the wrapper that leaves columns out."""
        return getattr(self.collator, "data_collator", getattr(self.collator, "__wrapped__", self.collator))

    @property
    def has_own_collator(self) -> bool:
        """Whether the collator is the user's, and so may fail for being in this process and not for its rows."""
        return getattr(self.users_collator, "__module__", "").partition(".")[0] not in (
            "torch",
            "transformers",
            "trl",
            "sentence_transformers",
        )

    def draws(self) -> Iterator[list[int]]:
        """Yield the batches of the next pass. Call this before reading a row, which may move the random state."""
        if self._in_order or self._loader is None:
            rows, size = range(len(self.dataset)), self.batch_size or USUAL_BATCH_SIZE
            return (list(rows[start : start + size]) for start in rows[::size])
        batches: Iterable[Iterable[int]] = iter(self._loader.batch_sampler)
        torch = sys.modules["torch"]
        torch.empty((), dtype=torch.int64).random_(generator=self._loader.generator)  # A loader draws a seed here.
        return map(_row_numbers, batches)

    def rows(self, indices: Sequence[int]) -> list[Row] | UnreadableRow:
        self.begin_reading()
        try:
            return fetch(self.dataset, indices)
        except Exception as error:
            throwaway.give_up_if_hindered(error)
            row = UnreadableRow(why_unreadable(error))
            row.is_certain = throwaway.is_the_runs_own(error)
            return row

    def row(self, index: int) -> Row | UnreadableRow:
        rows = self.rows([index])
        if isinstance(rows, list | tuple):
            return rows[0]
        return rows if isinstance(rows, UnreadableRow) else self.dataset[index]  # `__getitems__` made a whole batch.

    def keeps_rows_in_place(self) -> bool:
        """Return false if reading several rows at once puts one in the place of another, as sorting them does."""
        first = list(range(min(len(self.dataset), USUAL_BATCH_SIZE)))
        alone = [throwaway.pickled(portable(self.row(index))) for index in first]
        for indices in (first, first[::-1]):
            rows = self.rows(list(indices))
            found = [throwaway.pickled(portable(row)) for row in rows] if isinstance(rows, list) else []
            if len(found) == len(first) and any(row != alone[at] and row in alone for at, row in zip(indices, found)):
                return False
        return True

    def collate(self, rows: list[Row] | UnreadableRow, instead: Collator | None = None) -> object:
        """Return the batch with arrays for its tensors, or an exception that says why there is none.

        `instead` takes the place of the user's collator.
        """
        if isinstance(rows, UnreadableRow) or self.collator is None:
            return rows
        self.begin_reading()
        try:
            return self.as_received(self._around(instead or self.users_collator)(rows))
        except Exception as error:
            throwaway.give_up_if_hindered(error)
            return CollatorError(one_line(error))

    def _around(self, collator: Collator) -> Any:
        """Return the collator inside the wrapper that the user's has."""
        if collator is self.users_collator:
            return self.collator
        if hasattr(self.collator, "signature_columns"):
            wrapper: Any = copy.copy(self.collator)
            wrapper.data_collator = collator
            return wrapper
        return collator if self._loader else forgiving_text(collator)

    def batch(self, indices: Sequence[int]) -> Any:
        """Return the batch as torch's fetcher does, or raise what it raises."""
        self.begin_reading()
        return (self.collator or list)(fetch(self.dataset, indices))

    def as_received(self, batch: object) -> object:
        """Return a collated batch as the model receives it, with arrays for its tensors."""
        return portable(self._inputs(batch))

    def collated_row(self, index: int) -> Row | UnreadableRow:
        """Return one row as the model receives it."""
        row = self.row(index)
        batch = self.collate_copies([row])
        if isinstance(batch, Exception):
            return batch if isinstance(batch, UnreadableRow) else UnreadableRow(f"tokenizing it raises {batch}")
        return only_row(batch)

    def collate_copies(self, rows: Sequence[Row]) -> object:
        """Collate copies of the rows, so that the rows can be used again."""
        unreadable = next((row for row in rows if isinstance(row, UnreadableRow)), None)
        return unreadable or self.collate(list(map(copy_of, rows)))

    def begin_reading(self) -> None:
        """Make this process act as the loader's first worker, if the run reads in workers."""
        if not self._reading:
            self.act_as_worker(0)

    def act_as_worker(self, number: int) -> None:
        loader, self._reading = self._loader, True
        if loader is None or not loader.num_workers:
            return
        worker, seed = sys.modules[_WORKERS], sys.modules["torch"].initial_seed()
        info = worker.WorkerInfo(id=number, num_workers=loader.num_workers, seed=seed, dataset=self.dataset)
        vars(worker)["_worker_info"] = info
        if loader.worker_init_fn:
            loader.worker_init_fn(number)


def _row_numbers(keys: Iterable[int]) -> list[int]:
    if min(numbers := list(map(int, keys)), default=0) < 0:
        raise throwaway.Unchecked("its sampler draws keys that are not row numbers")
    return numbers


def inner_loader(loader: Any) -> Any:
    """Return the DataLoader inside one of Accelerate's, or inside a framework's that is modelled on those."""
    return getattr(loader, "__dict__", {}).get("base_dataloader", loader)


def fetches_rows(loader: object) -> bool:
    """Return whether this is a DataLoader that draws batches of rows, and has torch's own fetcher read them."""
    data = sys.modules["torch"].utils.data
    if not isinstance(loader, data.DataLoader) or loader.batch_sampler is None:
        return False
    kind = "_IterableDatasetFetcher" if isinstance(loader.dataset, data.IterableDataset) else "_MapDatasetFetcher"
    made_by_torch = is_written_in(_LOADERS, data._DatasetKind.create_fetcher)
    fetcher = getattr(sys.modules[FETCHERS], kind)
    return made_by_torch and all(is_written_in(FETCHERS, method) for method in (fetcher.__init__, fetcher.fetch))


def _iterates_as_torch(loader: "DataLoader") -> bool:
    return all(is_written_in(_LOADERS, method) for method in (type(loader).__iter__, loader._get_iterator))


def _has_torchs_iterator(loader: "DataLoader") -> bool:
    module = sys.modules[_LOADERS]
    kind = module._MultiProcessingDataLoaderIter if loader.num_workers else module._SingleProcessDataLoaderIter
    code = [(_LOADERS, getattr(kind, name)) for name in _HANDLE_A_BATCH if hasattr(kind, name)]
    code += [(_WORKERS, sys.modules[_WORKERS]._worker_loop)] if loader.num_workers else []
    code += [(_LOADERS, loader._get_iterator), (_LOADERS, module.DataLoader.__iter__)]
    return all(is_written_in(home, function) for home, function in code)


def wraps_torchs_iterator(loader: Any) -> bool:
    """Return whether a generator of the loader's own is the only code that follows torch's iterator.

    A generator has not begun when the preflight does, so a throwaway can run it as the run is about to.
    """
    is_accelerates = any(base.__module__ == _ACCELERATE for base in type(loader).__mro__)
    is_generator = inspect.isgeneratorfunction(getattr(type(loader), "__iter__", None))
    return is_generator and not is_accelerates and _has_torchs_iterator(inner_loader(loader))


def yields_as_collated(loader: Any) -> bool:
    """Return whether only torch's and Accelerate's own code, which keeps batches in order, follows the collator."""
    inner, code = inner_loader(loader), []
    if loader is not inner:
        sending = getattr(sys.modules.get(_ACCELERATE), "send_to_device", None)
        code += [(_ACCELERATE, type(loader).__iter__), ("accelerate.utils.operations", sending)]
    is_stock = _iterates_as_torch(inner) and _has_torchs_iterator(inner)
    return is_stock and all(is_written_in(home, function) for home, function in code)


def only_row(batch: Any) -> Row:
    return {name: value[0] for name, value in batch.items() if getattr(value, "shape", ())[:1] == (1,)}


def fetch(dataset: Any, indices: Sequence[int]) -> list[Row]:
    fetch_all = getattr(dataset, "__getitems__", None)
    return fetch_all(indices) if fetch_all else [dataset[index] for index in indices]


def copy_of(row: Row) -> Row:
    """Return a copy of the row and its values, since collators pop keys and extend lists in place."""
    own = copy.copy(row)
    for name, value in list(own.items()) if isinstance(own, MutableMapping) else ():
        own[name] = value.clone() if hasattr(value, "clone") else copy.copy(value)
    return own


def forgiving_text(collator: Collator) -> Collator:
    """Return a collator that leaves text columns out if it refuses them, as a Trainer would have removed them."""

    def without_text(row: Mapping[str, object]) -> dict[str, object]:
        return {name: value for name, value in row.items() if not isinstance(value, str) or "label" in name}

    def collate(rows: list[Row]) -> object:
        try:
            return collator(list(map(copy_of, rows)))
        except Exception:
            return collator(list(map(without_text, rows)))

    vars(collate)["__wrapped__"] = collator
    return collate
