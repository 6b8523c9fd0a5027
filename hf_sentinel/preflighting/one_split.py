"""Scanning one split, and putting its hits into words."""

from functools import partial

from hf_sentinel.checking.observation import Observation
from hf_sentinel.checking.tally import Totals
from hf_sentinel.checking.wording import Wording, inspected
from hf_sentinel.preflighting.plan import ScanPlan
from hf_sentinel.preflighting.reviews import counting_for
from hf_sentinel.preflighting.scanning.scanner import Scanner
from hf_sentinel.ranks import Ranks
from hf_sentinel.rules import row_rule_named
from hf_sentinel.rules.setup_rule import Setup


def scan_split(plan: ScanPlan, name: str, deadline: float) -> Totals:
    if not plan.roles(name):
        return Totals()
    scanner = Scanner(
        name=name,
        split=plan.splits[name],
        roles=plan.roles(name),
        checker=plan.guard.checker,
        counting=counting_for(plan, name),
        describer=plan.guard.describer,
        training=name == "train",
        deadline=deadline,
    )
    run, ranks, feed = partial(scanner.run, may_fork=plan.options.may_fork), plan.ranks, plan.feeds.get(name)
    if feed and ranks.share[1] > 1 and len(set(ranks.each(partial(feed.checksum, plan.looks[name])))) > 1:
        return ranks.first(lambda: run(Ranks()).describe())  # Shares of different datasets would not add up to one.
    return run(ranks)


def observations_of(plan: ScanPlan, name: str, totals: Totals, deadline: float) -> list[Observation]:
    roles, contract = plan.roles(name), plan.contract
    wording = Wording(
        split=name,
        roles=roles,
        contract=contract,
        total=totals.rows,
        classes=totals.shape.classes,
        has_loss=plan.is_scheduled(name),
        origins=plan.splits[name].origins,
    )
    if plan.collates:
        from hf_sentinel.preflighting.confirming.observations import confirmed_observations

        return confirmed_observations(plan, name, totals, wording, deadline)
    seen, starts = inspected(plan.options.rules, Setup(), contract, name), totals.starts()
    for key, tally in totals.worth_reporting().items():
        doubt = "unless your collator evens that out" if row_rule_named(key.rule).fails_together else None
        seen.append(wording.observation(key, tally, tally.rows(starts), tally.numbered_examples(starts)).doubted(doubt))
    return seen
