"""Scans a split once, a piece at a time, on every core."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from hf_sentinel.checking.checker import Checker, Found
from hf_sentinel.checking.examples import Describer
from hf_sentinel.checking.roles import Roles, stored_chunk
from hf_sentinel.checking.tally import NUMBERED, Shape, Totals, keys_worth_reporting
from hf_sentinel.data.base import RowFields, Split, SplitPiece
from hf_sentinel.data.census import Hashes
from hf_sentinel.preflighting.scanning.counting import Counting
from hf_sentinel.preflighting.scanning.parallel import fork_count, in_forks, in_threads, safe_forks
from hf_sentinel.preflighting.scanning.progress import ProgressBar
from hf_sentinel.ranks import Ranks
from hf_sentinel.report import Example
from hf_sentinel.rules.chunk import Chunk

_HEAVY_VALUES_PER_ROW = 4096
BYTES_WORTH_A_FORK = 128 << 20
_LAST_PIECE_SECONDS = 0.7
_LONGEST_SILENCE = 120


class _Checked(NamedTuple):
    place: int
    piece: SplitPiece
    chunk: Chunk
    hits: list[Found]
    shape: Shape
    hashes: Hashes | None
    classes: Counter[float]


@dataclass(kw_only=True)
class Scanner:
    name: str
    split: Split
    roles: Roles
    checker: Checker
    counting: Counting
    describer: Describer
    training: bool
    deadline: float
    """The deadline limits only the time for heavy float columns and for the user's own code."""

    def run(self, ranks: Ranks, may_fork: bool) -> Totals:
        """Return the totals of all ranks. Only the first gets the hashes, since it alone compares rows."""
        own = ranks.own(partial(self._of_rank, *ranks.share, may_fork))
        if ranks.share == (0, 1):
            return own
        # Describing an example may load the tokenizer, which hits that are never reported are not worth.
        counts, rows = zip(*ranks.gather((own.counts(), own.rows)))
        wanted = keys_worth_reporting(sum(counts, Counter()), sum(rows))
        shares = ranks.each(partial(own.describe, wanted), to_all=False)
        totals = ranks.first(lambda: Totals.merged(shares).without_hashes())
        totals.hashes = shares[0].hashes if shares else {}
        return totals

    def _of_rank(self, share: int, shares: int, may_fork: bool) -> Totals:
        if self.split.runs_user_code:
            return self._in_throwaways(share, shares)
        if shares > 1:
            shares = shares if self._can_be_shared() else 1
            return self._share(share, shares) if share < shares else Totals()
        forks = safe_forks() if may_fork and self.split.mapped else 1
        if forks > 1 and sum(map(os.path.getsize, self.split.files)) >= BYTES_WORTH_A_FORK and self._can_be_shared():
            return Totals.merged(in_forks(partial(self._share, shares=forks, forked=True), forks, self))
        return self._share(0, 1)

    def _can_be_shared(self) -> bool:
        """Tell whether processes will cut the same pieces. Dropping a heavy column changes how files are cut."""
        first = self.split.peek(list(self.roles.values())) if self.split.files else None
        inputs = [first.columns[name] for role, name in self.roles.items() if role != "labels"] if first else []
        return not any(column.depth and column.values.dtype.kind == "f" for column in inputs)

    def _in_throwaways(self, share: int, shares: int) -> Totals:
        """Scan in throwaways. Each sends its totals a piece at a time, so a row that kills one costs only the rest."""
        from hf_sentinel.hosts import throwaway

        def pieces(first: int, step: int) -> Iterator[Totals]:
            for index, load in islice(
                enumerate(self.split.pieces(lambda: tuple(self.roles.values()))), first, None, step
            ):
                self._add(totals := Totals(), self._check(index, load), forked=False)
                yield totals.describe()
                if time.monotonic() > self.deadline:
                    return

        forks, totals = fork_count(shares), Totals()
        # A rank's pieces do not depend on its number of forks, since machines may differ in cores.
        works = [partial(pieces, share + shares * fork, shares * forks) for fork in range(forks)]
        seconds, endless = max(self.deadline - time.monotonic(), 0) + _LAST_PIECE_SECONDS, math.isinf(self.deadline)
        with closing(ProgressBar(self.name, self.split.length, share == 0)) as progress:
            try:
                for part in throwaway.results_of(works, _LONGEST_SILENCE if endless else seconds, each=endless):
                    totals.merge(part)
                    progress.advance(part.rows * shares)
            except throwaway.OutOfTime:
                pass  # The report says how far the scan came.
            except throwaway.Unchecked as error:
                totals.obstacle = str(error)
        return totals

    def _share(self, share: int, shares: int, forked: bool = False) -> Totals:
        split, totals, wanted = self.split, Totals(), list(self.roles.values())
        pieces = islice(enumerate(split.pieces(lambda: tuple(wanted))), share, None, shares)
        jobs = (partial(self._check, index, load) for index, load in pieces)
        results = (job() for job in jobs) if forked else in_threads(jobs, shares)
        with closing(results), closing(ProgressBar(self.name, split.length, share == 0)) as progress:
            for checked in results:
                self._add(totals, checked, forked)
                progress.advance(checked.piece.size * shares)
                if time.monotonic() <= self.deadline or (shares > 1 and split.files):  # See `_can_be_shared`.
                    continue
                for heavy in _heavy_columns(checked.piece):
                    totals.heavy_rows[heavy] = totals.rows
                    wanted = [column for column in wanted if column != heavy] or wanted
        return totals

    def _add(self, totals: Totals, checked: _Checked, forked: bool) -> None:
        index, piece, chunk, hits, shape, hashes, classes = checked
        totals.sizes[index] = piece.size
        totals.classes.update(classes)
        if hashes:
            totals.hashes[index] = hashes if piece.numbers is None else hashes._replace(numbers=piece.numbers)
        for late, row in piece.late_columns.items():
            if late not in totals.late_columns:
                totals.late_columns[late] = index, piece.source(row) or f"row {_place(piece, index, row)[1]}"
        # A fork's examples are read by its parent, so they hold the piece's place instead of the piece.
        describe = partial(self._describe_in, index) if forked else partial(self._describe, piece.record, piece.source)
        totals.add(index, piece.numbers, hits, chunk, self.checker.contract, describe)
        shape.extremes = [(length, *_place(piece, index, row)) for length, _, row in shape.extremes]
        totals.shape.merge(shape)

    def _check(self, index: int, load: Callable[[], SplitPiece]) -> _Checked:
        piece = load()
        chunk = stored_chunk(piece, self.roles, self.training)
        hits, shape = self.checker.check(chunk), Shape(chunk, self.checker.contract)
        return _Checked(
            index, piece, chunk, hits, shape, self.counting.hashes(chunk, hits), self.counting.classes(chunk)
        )

    def _describe(
        self,
        record: Callable[[int], RowFields],
        source: Callable[[int], str | None],
        example: Example,
        row: int,
        column: str,
    ) -> Example:
        return self.describer.fill(replace(example, source=source(row)), record(row), column, self.roles.get(column))

    def _describe_in(self, index: int, example: Example, row: int, column: str) -> Example:
        piece = next(islice(self.split.pieces(lambda: tuple(self.roles.values())), index, None))()
        return self._describe(piece.record, piece.source, example, row, column)


def _place(piece: SplitPiece, index: int, row: int) -> tuple[int, int]:
    return (index, row) if piece.numbers is None else (NUMBERED, int(piece.numbers[row]))


def _heavy_columns(piece: SplitPiece) -> list[str]:
    return [
        name
        for name, column in piece.columns.items()
        if column.values.dtype.kind == "f" and column.values.size > _HEAVY_VALUES_PER_ROW * piece.size
    ]
