"""How a split's rows become batches. Each question is put to a new throwaway process, which reads a row only once."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from zlib import crc32

import numpy as np

from hf_sentinel.data.base import RowFields, Split
from hf_sentinel.data.numbering import renumbered, way_back
from hf_sentinel.data.objects import RowsSplit, UnreadableRow, is_stream, plain_row, stored_split, whole_row
from hf_sentinel.hosts import throwaway
from hf_sentinel.hosts.throwaway import Unchecked
from hf_sentinel.loading.first_look import FirstBatches, Outline, first_batches, outline_of
from hf_sentinel.loading.loader import Collator, Loading, Row, fetch, forgiving_text, inner_loader, only_row
from hf_sentinel.loading.passage import passes_batches_on
from hf_sentinel.loading.streams import StreamStart, start_of
from hf_sentinel.replay.fork_runner import ForkRunner
from hf_sentinel.replay.trial import Result, Runner, Trial
from hf_sentinel.report import secrets
from hf_sentinel.rows.row_map import RowMap

if TYPE_CHECKING:
    from hf_sentinel.probe.capsule import Capsule
    from hf_sentinel.trainers.protocol import Adapter

T = TypeVar("T")
_GRACE_SECONDS = 1.5
_SHORTEST_PATIENCE = 10
_PIECE_SECONDS, _PIECE_BYTES, _PIECE_ROWS = 0.1, 8 << 20, 1024
_TOKENIZED_ROWS = 128
_WITNESSES = 3
_LARGEST_COLLATOR = 48 << 20


class Look(NamedTuple):
    outline: Outline
    first: FirstBatches
    obstacle: str | None
    """Why the split's code cannot be run ahead."""
    seconds: float
    timed_out: bool


class Draws(NamedTuple):
    """What the sampler does with some rows."""

    drawable: np.ndarray
    """The given rows that the sampler yields in a whole pass."""
    batches: list[list[int]]
    """The first batches that hold one of the rows, and that the run will reach."""
    control: list[int] | None
    """A batch that holds none of the rows."""


@dataclass(kw_only=True)
class Feed:
    name: str
    given: object
    """The dataset that the user handed over. The loader may read another."""
    open: Callable[[], Loading]
    seconds: float
    adapter: "Adapter | None" = None
    """The trainer's adapter. It is None outside a run, where the order of the rows is not known."""
    collates: bool = True
    doubt: str | None = None
    """Why the run may never meet these rows as they are, so that their errors only warn."""
    planned_batches: int | None = None
    """How many batches the run will still draw, if that is known."""
    encode: Callable[[list[Row]], bytes | None] = lambda _: None
    _spent: float = field(default=0, init=False)
    _stream: StreamStart | None = field(default=None, init=False)

    @property
    def training(self) -> bool:
        return self.name == "train"

    @cached_property
    def row_map(self) -> RowMap:
        found = self.adapter.row_map(self.given) if self.adapter else RowMap(given=self.given)
        return found.behind_own_loader() if self.look.outline.numbers_lost else found

    @cached_property
    def look(self) -> Look:
        started, obstacle, timed_out = throwaway.clock(), None, False
        outline, first = Outline(), FirstBatches()
        try:
            for result in throwaway.results_of([self._look], max(self.seconds - self._spent, 0) + _GRACE_SECONDS):
                outline, first = (result, first) if isinstance(result, Outline) else (outline, result)
        except Unchecked as error:
            obstacle, timed_out = str(error), isinstance(error, throwaway.OutOfTime)
        return Look(outline, first, obstacle or first.unreadable, self._spent + throwaway.clock() - started, timed_out)

    def _look(self) -> Iterator[Outline | FirstBatches]:
        loading, given = self._loading, self.given
        reads_ahead = self.adapter and is_stream(loading.dataset)
        if reads_ahead and (start := start_of(loading, given, self.planned_batches, self.seconds / 3)):
            loading.read_from(start)
        outline = outline_of(loading, given)
        yield outline
        if outline.length is not None:
            first = first_batches(loading, given, self.encode, max(self.seconds, _GRACE_SECONDS))
            is_subclass = outline.own_code_runs and loading.outer is inner_loader(loading.outer)
            if is_subclass and not passes_batches_on(loading):
                yield Outline()
                raise Unchecked("its loader does not yield its batches as they are collated")
            yield first

    def packed_collator(self, shared: Mapping[str, object]) -> "Capsule":
        """Pickle the collator in a throwaway process, since pickling runs its code and may take in a whole dataset."""
        from hf_sentinel.probe.capsule import Capsule
        from hf_sentinel.probe.held_data import merely_held

        name, started = f"collator.{self.name}", throwaway.clock()

        def pack() -> tuple[Capsule, set[str]]:
            capsule, collator = Capsule(), self.collator()
            capsule.add(name, collator, shared, _LARGEST_COLLATOR, merely_held(collator, shared.values()))
            return capsule, secrets.known

        try:
            capsule, found = throwaway.once(pack, _GRACE_SECONDS + self.seconds / 4)
            secrets.known.update(found)  # An exception of the collator's may quote them.
            return capsule
        except Unchecked as error:
            return Capsule(problems={name: str(error)})
        finally:
            self._spent += throwaway.clock() - started

    def collator(self) -> Collator | None:
        """Return the loader's collator. Only a throwaway process may call this."""
        return self._loading.collator

    @cached_property
    def _loading(self) -> Loading:
        loading = self.open()
        if self._stream:
            loading.read_from(self._stream)
        return loading

    def split(self, look: Look) -> Split:
        """Return what to scan: the rows as stored if the loader reads those, and otherwise whatever it reads."""
        outline, first, self._stream = look.outline, look.first, look.outline.stream
        if self.adapter and self.adapter.traits.tokenizes_late and first.trials and outline.length:
            head, step = [only_row(batch) for batch in first.trials], max(min(_TOKENIZED_ROWS, outline.length // 8), 1)
            return RowsSplit(lambda index: self._loading.collated_row(index), outline.length, head, step, True)
        stored = stored_split(self.given) if outline.stored or look.obstacle or outline.length is None else None
        if stored is not None:
            return stored
        length = outline.length or 0
        affordable = min(_PIECE_SECONDS / (first.seconds_per_row or 1e-9), _PIECE_BYTES / (first.bytes_per_row or 1))
        step = max(int(min(affordable, _PIECE_ROWS, length / 8)), 1)
        return RowsSplit(lambda index: self._loading.row(index), length, first.head, step, runs_user_code=True)

    def ahead(self, work: Callable[[Loading], T]) -> T:
        """Return what `work` makes of the split's loader, in a throwaway process."""
        return throwaway.once(lambda: work(self._loading), self.patience)

    def runner(self, run: Callable[[Loading, Trial[int]], Result]) -> Runner[int]:
        """Return a runner that calls `run` in a throwaway process. The trials of one call share that process."""
        return self.timed_runner(lambda loading, trials: (run(loading, one) for one in trials), self.patience)

    def timed_runner(
        self, run_each: Callable[[Loading, Iterable[Trial[int]]], Iterable[Result]], seconds: float
    ) -> Runner[int]:
        return ForkRunner(lambda trials: run_each(self._loading, trials), seconds)

    @property
    def patience(self) -> float:
        """The time for a question about rows that are already suspected, which is more than the scan has."""
        return max(self.seconds, _SHORTEST_PATIENCE)

    def batches(self, groups: Sequence[Sequence[int]]) -> list[object]:
        return self.ahead(lambda loading: [loading.collate(loading.rows(group)) for group in groups])

    def draws(self, rows: np.ndarray) -> Draws:
        deadline = time.monotonic() + _GRACE_SECONDS / 2

        def follow(loading: Loading) -> Draws:
            wanted, drawable, batches, control = set(rows.tolist()), set[int](), list[list[int]](), None
            for position, batch in enumerate(loading.draws()):
                held = wanted.intersection(batch)
                drawable |= held
                control = control if held else batch
                if held and len(batches) < _WITNESSES and self.reaches(position):
                    batches.append(batch)
                past_the_run = not self.reaches(position) and time.monotonic() > deadline
                if past_the_run or (control and len(drawable) == len(wanted)):
                    drawable = wanted  # What is not yet seen may still be drawn in this pass.
                    break
            return Draws(np.array(sorted(drawable), np.int64), batches, control)

        return self.ahead(follow)

    def read(self, rows: Collection[int]) -> dict[int, RowFields]:
        """Return rows by the numbers that a finding has. A row that cannot be read is left out."""
        is_the_loaders = self.row_map.own_loader or is_stream(self.given)
        stored: dict[int, RowFields] = {row: one for row in rows if (one := whole_row(self.given, row))}
        if stored and not is_the_loaders:
            return stored

        def read(loading: Loading) -> dict[int, RowFields]:
            found = {}
            for row in rows:
                with suppress(Exception):
                    found[row] = plain_row(loading.row(row) if is_the_loaders else fetch(self.given, [row])[0])
            return {row: one for row, one in found.items() if isinstance(one, Mapping)}

        with suppress(Unchecked):
            return self.ahead(read) if rows else {}
        return {}

    def checksum(self, look: Look) -> int:
        """Return a checksum of the length and of three rows, by which ranks tell whether they have the same dataset."""

        def of(dataset: Any, read: Callable[[int], object]) -> int:
            rows = [plain_row(read(at)) for at in (0, size // 2, size - 1)] if (size := len(dataset)) else []
            return crc32(ascii((size, rows)).encode())

        if whole_row(self.given, 0):
            return of(self.given, partial(whole_row, self.given))
        with suppress(Unchecked):
            if not (look.obstacle or look.outline.stream) and look.outline.length:
                return self.ahead(lambda loading: of(loading.dataset, loading.row))
        return 0

    def renumbered(self, rows: list[int]) -> list[int]:
        """From the loader's numbers to the user's."""
        return self.ahead(lambda loading: renumbered(rows, way_back(loading.dataset, self.given) or []))

    def reaches(self, position: int) -> bool:
        return self.planned_batches is None or position < self.planned_batches

    def taken_apart(self, indices: Sequence[int], rows: Sequence[Row] | None = None) -> "RowsAlone":
        """Collate each row of a batch by itself. The rows are read again unless `rows` has them."""

        def take_apart(loading: Loading) -> RowsAlone:
            read = [loading.row(index) for index in indices] if rows is None else rows
            return RowsAlone(list(map(plain_row, read)), [loading.collate_copies([row]) for row in read])

        def collate(others: Sequence[Row]) -> object:
            try:
                return self.ahead(lambda loading: loading.collate_copies(others))
            except throwaway.Unchecked as error:
                return error

        return self.ahead(take_apart)._replace(collate_others=collate)


class RowsAlone(NamedTuple):
    rows: list[Row]
    batches: list[object]
    collate_others: Callable[[Sequence[Row]], object] | None = None

    @property
    def readable(self) -> list[Row | None]:
        return [None if isinstance(row, UnreadableRow) else row for row in self.rows]

    def collate(self, rows: Sequence[Row]) -> object:
        """Return the batch of these rows, or an exception. A single row of `self.rows` is not collated anew."""
        for row, batch in zip(self.rows, self.batches):
            if len(rows) == 1 and row is rows[0]:
                return batch
        return self.collate_others(rows) if self.collate_others else throwaway.Unchecked("the collator cannot be run")


def feed_of(
    adapter: "Adapter",
    name: str,
    dataset: object,
    seconds: float,
    *,
    loader: object = None,
    planned_batches: int | None = None,
    encode: Callable[[list[Row]], bytes | None] = lambda _: None,
    in_training: bool = False,
) -> Feed:
    """Return the feed of a trainer's split. `loader` is the run's own, where it has already built one."""

    def open_loader() -> Loading:
        adapter.model.train(name == "train")  # A collator may ask.
        return Loading.of(adapter.loader(name, dataset) if loader is None else loader, adapter.model_inputs)

    unused = in_training and not adapter.is_scheduled(name)
    return Feed(
        name=name,
        given=dataset,
        open=open_loader,
        seconds=seconds,
        adapter=adapter,
        doubt="no evaluation is scheduled; evaluate() would stop on it" if unused else adapter.doubt(name),
        planned_batches=planned_batches,
        encode=encode,
    )


def source_of(name: str, dataset: object, collator: Collator | None, seconds: float) -> Split | Feed:
    """Return what to scan for a dataset that is given without a trainer."""
    if collator is None and (stored := stored_split(dataset)) is not None:
        return stored
    return Feed(
        name=name,
        given=dataset,
        open=lambda: Loading(dataset, collator and forgiving_text(collator)),
        seconds=seconds,
        collates=collator is not None,
    )
