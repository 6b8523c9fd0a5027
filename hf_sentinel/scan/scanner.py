"""One pass over a split, a piece at a time, on every core."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

from hf_sentinel.ranks import Ranks
from hf_sentinel.report import Example
from hf_sentinel.rules.base import Chunk
from hf_sentinel.scan.checker import Checker, Found
from hf_sentinel.scan.columns import Roles, stored_chunk
from hf_sentinel.scan.examples import Describer
from hf_sentinel.scan.sources import Piece, Split
from hf_sentinel.scan.tally import Shape, Totals

T = TypeVar("T")
_MOST_THREADS = 8
_HEAVY_VALUES_PER_ROW = 4096


def scan(
    name: str,
    split: Split,
    roles: Roles,
    checker: Checker,
    describer: Describer,
    *,
    training: bool,
    seconds: float,
    ranks: Ranks,
) -> Totals:
    """This rank's share of the split. `seconds` bounds heavy float columns and the user's own code, nothing else."""
    totals, wanted = Totals(), list(roles.values())
    deadline = time.monotonic() + seconds

    def check(index: int, load: Callable[[], Piece]) -> tuple[int, Piece, Chunk, list[Found], Shape]:
        piece = load()
        chunk = stored_chunk(piece, roles, training)
        return index, piece, chunk, checker.check(chunk), Shape(chunk, checker.contract)

    def describe(record: Any, source: Any, example: Example, row: int, column: str) -> Example:
        example.source = source(row)
        return describer.fill(example, record(row), column, roles.get(column))

    pieces = enumerate(split.pieces(lambda: tuple(wanted)))
    jobs = (partial(check, index, load) for index, load in pieces if index % ranks.size == ranks.rank)
    results = (job() for job in jobs) if split.runs_user_code else _in_threads(jobs)
    with (
        closing(results),
        closing(_Progress(name, split.length and split.length // ranks.size, ranks.rank == 0)) as progress,
    ):
        for index, piece, chunk, hits, shape in results:
            totals.sizes[index] = piece.size
            for late, row in piece.late_columns.items():
                if late not in totals.late_columns:
                    totals.late_columns[late] = piece.source(row) or f"row {_number(piece, row, progress.done)}"
            totals.add(
                index, piece.numbers, hits, chunk, checker.contract, partial(describe, piece.record, piece.source)
            )
            shape.extremes = [(length, _number(piece, row, progress.done)) for length, row in shape.extremes]
            totals.shape.merge(shape)
            progress.advance(piece.size)
            if time.monotonic() > deadline:
                if split.runs_user_code:
                    break
                for heavy in _heavy_columns(piece):
                    totals.heavy_rows[heavy] = totals.rows
                    wanted = [column for column in wanted if column != heavy] or wanted
    for tally in totals.tallies.values() if ranks.size > 1 else ():
        tally.describe()  # Only this rank can read them. Otherwise it waits until they are known to be reported.
    return totals


def _number(piece: Piece, row: int, rows_before: int) -> int:
    return rows_before + row if piece.numbers is None else int(piece.numbers[row])


def _heavy_columns(piece: Piece) -> list[str]:
    return [
        name
        for name, column in piece.columns.items()
        if column.values.dtype.kind == "f" and column.values.size > _HEAVY_VALUES_PER_ROW * piece.size
    ]


def _in_threads(jobs: Iterable[Callable[[], T]]) -> Generator[T, None, None]:
    """Results in order, with only a few pieces in memory at a time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, _MOST_THREADS)
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[T]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) > threads + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class _Progress:
    """A bar that appears once a scan has taken a second, so that a short one never imports tqdm."""

    def __init__(self, name: str, total: int | None, shown: bool) -> None:
        self._name, self._total = name, total
        self._due = time.monotonic() + 1 if shown and _bars_wanted() else float("inf")
        self._bar: Any = None
        self.done = 0

    def advance(self, rows: int) -> None:
        self.done += rows
        if self._bar is not None:
            self._bar.update(rows)
        elif time.monotonic() > self._due:
            from tqdm.auto import tqdm

            self._bar = tqdm(
                desc=f"Checking {self._name}", total=self._total, initial=self.done, unit=" rows", leave=False
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _bars_wanted() -> bool:
    switches = ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS")
    if any(os.environ.get(name, "").upper() in ("1", "ON", "YES", "TRUE") for name in switches):
        return False
    loaded = [sys.modules[name] for name in ("datasets.utils", "huggingface_hub.utils") if name in sys.modules]
    return not any(module.are_progress_bars_disabled() for module in loaded) and (
        sys.stderr.isatty() or "ipykernel" in sys.modules
    )
