"""The observations on a split whose collator is known."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from hf_sentinel.checking.observation import Observation
from hf_sentinel.checking.tally import EXAMPLES, Totals
from hf_sentinel.checking.wording import Wording
from hf_sentinel.guard.rereading import fails_by_chance
from hf_sentinel.hosts.throwaway import Unchecked
from hf_sentinel.loading.feed import Feed
from hf_sentinel.loading.loader import LOADER_MAY_MEND
from hf_sentinel.loading.passage import passage_of
from hf_sentinel.preflighting.confirming.confirmation import Confirmation, Confirmed
from hf_sentinel.preflighting.confirming.sampling import Sampling
from hf_sentinel.preflighting.plan import ScanPlan
from hf_sentinel.report import Example
from hf_sentinel.rules import row_rule_named, rule_named
from hf_sentinel.rules.row_rule import RowRule


def confirmed_observations(
    plan: ScanPlan, name: str, totals: Totals, wording: Wording, deadline: float
) -> list[Observation]:
    """Return what the collator and the sampler confirm, in the trainer's numbers. Every rank must call this."""
    feed, look, starts = plan.feeds[name], plan.looks[name], totals.starts()
    confirmation = Confirmation(feed, look, plan.guard, plan.ranks, deadline)
    seen = []
    # Errors come first, since they need the time more.
    for key, tally in sorted(totals.worth_reporting().items(), key=lambda item: not item[0].certain):
        rows = tally.rows(starts)
        unconfirmed = (
            [] if row_rule_named(key.rule).fails_together else [Confirmed(rows, "only the guard can confirm it")]
        )
        for confirmed in unconfirmed if look.obstacle else confirmation.confirm(key, rows):
            examples = [example for example in tally.numbered_examples(starts) if example.row in confirmed.rows]
            examples = examples or _other_examples(plan, name, key.column, confirmed.rows)
            one = wording.observation(key, tally, confirmed.rows, examples).doubted(confirmed.doubt)
            if confirmed.untried:
                one = replace(
                    one, message=f"at least {one.message}; there was no time to try {confirmed.untried:,} more"
                )
            seen.append(one)

    def with_sampled() -> list[Observation]:
        sampling = Sampling(feed, look, plan.roles(name), plan.guard, totals.extreme_rows())
        known = sampling.of_the_setup() + seen
        steady = [_if_steady(one, feed, plan) for one in known + sampling.beyond(known)]
        return [passed for one in steady if (passed := _past_the_loader(one, feed, plan))]

    return [_renumbered(one, feed) if look.outline.renumbers else one for one in plan.ranks.first(with_sampled)]


def _if_steady(seen: Observation, feed: Feed, plan: ScanPlan) -> Observation:
    errs = seen.is_error and len(seen.rows) and not plan.looks[feed.name].outline.stored
    together = isinstance(rule := rule_named(seen.rule), RowRule) and rule.fails_together
    if errs and not together and fails_by_chance(feed, plan.guard, int(seen.rows[0])):
        return seen.as_unsteady().doubted("the guard will decide")
    return seen


def _past_the_loader(seen: Observation, feed: Feed, plan: ScanPlan) -> Observation | None:
    """Settle by trial whether the loader's own code lets an error through. Return None if it mends the batches."""

    def fails(batch: object) -> bool:
        return plan.guard.result_of(batch, feed.training).failed

    can_try = feed.doubt == LOADER_MAY_MEND and plan.looks[feed.name].outline.own_code_runs
    if can_try and seen.is_error and len(rows := list(map(int, seen.rows))):
        with suppress(Unchecked):
            entered, left = feed.ahead(lambda loading: passage_of(loading, rows, fails, feed.reaches))
            if entered and left in (0, entered):
                return seen if left else None
    return seen.doubted(feed.doubt)


def _other_examples(plan: ScanPlan, name: str, column: str, rows: np.ndarray) -> list[Example]:
    """Describe some of these rows, since the collator has mended those that the scan described."""
    chosen, stored = rows[:EXAMPLES].tolist(), plan.roles(name).get(column)
    records: list[object] = [None] * len(chosen)
    with suppress(Unchecked):
        records = plan.feeds[name].taken_apart(chosen).rows
    return [plan.guard.describer.fill(Example(row=row), record, column, stored) for row, record in zip(chosen, records)]


def _renumbered(seen: Observation, feed: Feed) -> Observation:
    """Return the observation numbered by the trainer's dataset, and not by the loader's view of it."""
    drawn = [*map(int, seen.rows), *(example.row for example in seen.examples if example.row is not None)]
    numbers = dict(zip(drawn, feed.renumbered(drawn)))
    rows = sorted({numbers[row] for row in seen.rows})
    examples = [one if one.row is None else replace(one, row=numbers[one.row]) for one in seen.examples]
    return replace(seen, rows=rows, count=len(rows) or seen.count, examples=examples)
