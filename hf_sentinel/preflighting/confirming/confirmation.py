"""A stored value counts only once the real collator has kept it, and is an error only if a batch of the run fails."""

import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from hf_sentinel.checking.checker import batch_chunk, host_arrays
from hf_sentinel.checking.tally import Key
from hf_sentinel.data.objects import UnreadableRow
from hf_sentinel.failure import Failure
from hf_sentinel.guard.judging import Guard
from hf_sentinel.hosts.throwaway import OutOfTime, Unchecked
from hf_sentinel.loading.feed import Draws, Feed, Look
from hf_sentinel.loading.loader import Loading, Row, fetch
from hf_sentinel.ranks import Ranks
from hf_sentinel.replay.blame import Incident, blame_each
from hf_sentinel.replay.trial import Result, Trial
from hf_sentinel.rules import row_rule_named

NOT_REJECTED = "your own model or loss is not shown to reject it"
CAUGHT = "your own get_batch_samples catches the error and goes on"
_TRIED_FOR_A_WARNING = 8
_SECONDS_WITHOUT_A_SURVIVOR = 1.0
_MOST_PROBED = 100


class Confirmed(NamedTuple):
    rows: np.ndarray
    doubt: str | None = None
    """Why an error has become a warning."""
    untried: int = 0
    """Further rows that have the fault as stored, and for which there was no time."""


def is_caught(feed: Feed, group: Sequence[int]) -> bool:
    """Tell whether the run goes on after the error that reading or collating these rows raises."""

    def goes_on(loading: Loading) -> bool:
        assert feed.adapter
        return feed.adapter.goes_on_after(lambda: (loading.collator or list)(fetch(loading.dataset, group)))

    return bool(feed.adapter and feed.training) and feed.ahead(goes_on)


class Confirmation:
    def __init__(self, feed: Feed, look: Look, guard: Guard, ranks: Ranks, deadline: float) -> None:
        self._feed, self._look, self._guard, self._ranks = feed, look, guard, ranks
        self._deadline = max(deadline, time.monotonic() + _SECONDS_WITHOUT_A_SURVIVOR)

    def confirm(self, key: Key, rows: np.ndarray) -> list[Confirmed]:
        """Return the rows whose fault is confirmed. Every rank must call this, since each has a sampler of its own."""
        rule = row_rule_named(key.rule)
        if rule.compares_rows and not rule.fails_together:
            return [Confirmed(rows)]
        if rule.fails_together and not self._feed.adapter:
            return []  # Which rows will share a batch is not known. A sampled batch may still show it.
        kept = Confirmed(rows) if rule.fails_together else self._ranks.first(partial(self._surviving, key, rows))
        if rule.passes_in_company and self._ranks.size > 1 and len(kept.rows) < (self._look.outline.batch_size or 0):
            return []  # Ranks get whole batches, and these rows are too few to fill one.
        if not len(kept.rows):
            return [Confirmed(rows, doubt)] if (doubt := rule.warning_if_hidden()) else []
        if kept.doubt or not key.certain:
            return [kept]
        draws = self._ranks.each(partial(self._draws, kept.rows), to_all=False)
        judged = self._ranks.first(partial(self._judged, key, kept, draws))
        return [one for one in judged if not (one.doubt and rule.fails_together)]  # To differ is no fault by itself.

    def _surviving(self, key: Key, rows: np.ndarray) -> Confirmed:
        """Return the rows that still have the fault when each is collated."""
        order = np.random.default_rng(0).permutation(rows)[: None if key.certain else _TRIED_FOR_A_WARNING]
        seconds = max(self._deadline - time.monotonic(), 0) + 0.5 + 2 * self._look.first.seconds_per_row
        runner = self._feed.timed_runner(partial(self._try_rows, key, self._sound_row), seconds)
        failing, tried, _, obstacle = blame_each(Incident(order.tolist()), runner)
        if obstacle and not (tried and isinstance(obstacle, OutOfTime)):
            return Confirmed(rows, f"it could not be tried with the collator, as {obstacle}")
        if not key.certain:
            return Confirmed(rows if failing else rows[:0])
        return Confirmed(np.sort(np.array(failing, rows.dtype)), None, len(rows) - tried)

    def _try_rows(
        self, key: Key, sound: int | None, loading: Loading, trials: Iterable[Trial[int]]
    ) -> Iterator[Result]:
        """Collate each row in the throwaway process. It gives up early if the collator mends them all."""
        company = None if sound is None else loading.row(sound)
        deadline = min(self._deadline, time.monotonic() + _SECONDS_WITHOUT_A_SURVIVOR)
        for row in (loading.row(*trial.rows) for trial in trials):
            # Masking at random may hide a bad id, but seldom three times.
            survives = any(self._survives(key, row, company, loading) for _ in range(3 if key.certain else 1))
            yield Result(Failure(kind="other", type=key.rule) if survives else None)
            deadline = self._deadline if survives else deadline
            if time.monotonic() > deadline:
                return

    def _survives(self, key: Key, row: Row, company: Row | None, loading: Loading) -> bool:
        batch = loading.collate_copies([row])
        if isinstance(batch, Exception) and company is not None and loading.batch_size != 1:
            batch = loading.collate_copies([row, company])  # A collator that drops the row had nothing left.
        if key.certain or isinstance(batch, Exception):
            return key.certain and self._fails(batch, key)
        chunk = batch_chunk(host_arrays(batch), self._feed.training)
        return any(found.rule.name == key.rule for found in self._guard.checker.check(chunk))

    def _fails(self, batch: object, key: Key | None = None) -> bool:
        if isinstance(batch, Exception):
            return True
        # The default collator drops the labels if the first is a null.
        needs_labels = key and key.column == "labels" and "labels" in self._guard.checker.contract.depths
        lacks_labels = needs_labels and "labels" not in host_arrays(batch)
        return bool(lacks_labels or self._guard.checker.errors(batch, self._feed.training))

    @cached_property
    def _sound_row(self) -> int | None:
        return next((sample.rows[0] for sample in self._look.first.samples if not self._fails(sample.batch)), None)

    def _draws(self, rows: np.ndarray) -> Draws | str:
        try:
            return self._feed.draws(rows)
        except Unchecked as error:
            return str(error)

    def _judged(self, key: Key, kept: Confirmed, of_ranks: list[Draws | str]) -> list[Confirmed]:
        draws = [found for found in of_ranks if isinstance(found, Draws)]
        if len(draws) < len(of_ranks):
            return [kept._replace(doubt="the sampler could not be followed, so the guard will decide")]
        drawable = np.unique(np.concatenate([found.drawable for found in draws]))
        undrawn = Confirmed(np.setdiff1d(kept.rows, drawable), "the sampler does not draw it in this epoch")
        try:
            drawn = self._witnessed(key, kept._replace(rows=drawable), draws)
        except Unchecked as error:
            drawn = kept._replace(rows=drawable, doubt=f"its batch could not be tried, as {error}")
        return [confirmed for confirmed in (drawn, undrawn) if len(confirmed.rows)]

    def _witnessed(self, key: Key, kept: Confirmed, draws: list[Draws]) -> Confirmed:
        """Keep the rows only if a batch that the run will draw fails, in a process that has read nothing else."""
        groups = [group for found in draws for group in found.batches][:3]
        if not groups:
            return kept._replace(doubt="this run ends before it is drawn")
        known = {tuple(sample.rows): sample.batch for sample in self._look.first.samples}
        for group in groups:
            batch = known[tuple(group)] if tuple(group) in known else self._feed.batches([group])[0]
            if not self._fails(batch, key):
                if row_rule_named(key.rule).fails_together and self._loses_choices(group, batch):
                    return kept
                continue
            if isinstance(batch, Exception) and tuple(group) not in known and not self._reads_elsewhere(draws):
                raise Unchecked("other rows fail too when they are read out of turn")
            if isinstance(batch, UnreadableRow) and not batch.is_certain:
                return kept._replace(doubt="a library refused it in another process, so the guard will decide")
            if isinstance(batch, Exception) and is_caught(self._feed, group):
                return kept._replace(doubt=CAUGHT)
            if row_rule_named(key.rule).fails_together:
                rejected = isinstance(batch, Exception) or self._guard.proven([batch], self._feed.training)[0]
                return kept if rejected else kept._replace(rows=kept.rows[:0])
            proven = self._proven(kept.rows)
            return kept._replace(rows=proven) if len(proven) else kept._replace(doubt=NOT_REJECTED)
        if row_rule_named(key.rule).passes_in_company:
            return kept._replace(doubt="it is padded beside other rows, and fails only in a batch of such rows")
        return kept._replace(rows=kept.rows[:0])  # Only reading many rows at once made it fail.

    def _loses_choices(self, group: list[int], batch: object) -> bool:
        """Tell whether a stock collator has left out choices of these rows. An own one may mean to sample them."""
        shape = np.shape(host_arrays(batch).get("input_ids", ()))

        def loses(loading: Loading) -> bool:
            rows = None if loading.has_own_collator else loading.rows(group)
            return isinstance(rows, list) and any(len(row["input_ids"]) > shape[1] for row in rows)

        return len(shape) == 3 and self._feed.ahead(loses)

    def _reads_elsewhere(self, draws: list[Draws]) -> bool:
        controls = [found.control for found in draws if found.control][:1]
        return any(not isinstance(batch, Exception) for batch in self._feed.batches(controls))

    def _proven(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows that a probe fails on under the user's own model or loss, and otherwise all of them."""
        if not self._guard.checker.contract.own_code:
            return rows
        tried = rows[:: -(-len(rows) // _MOST_PROBED)]
        batches = zip(tried, self._feed.batches([[row] for row in tried.tolist()]))
        collated = {row: batch for row, batch in batches if not isinstance(batch, Exception)}
        verdicts = self._guard.proven(list(collated.values()), self._feed.training) if collated else []
        passed = [row for row, proven in zip(collated, verdicts) if not proven]
        return np.setdiff1d(tried, passed) if passed else rows
