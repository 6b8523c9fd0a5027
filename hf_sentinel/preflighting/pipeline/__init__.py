"""When all of the first rows fail alike, no row is to blame: the cause is sought in the way from rows to batches."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import msgspec

from hf_sentinel.checking.observation import Observation
from hf_sentinel.checking.roles import has_inputs
from hf_sentinel.checking.tally import Totals
from hf_sentinel.checking.wording import setup_observation
from hf_sentinel.contract import declared
from hf_sentinel.data.numbering import is_hf_dataset
from hf_sentinel.hosts import throwaway
from hf_sentinel.hosts.throwaway import Unchecked
from hf_sentinel.loading.feed import Feed
from hf_sentinel.loading.loader import Loading
from hf_sentinel.preflighting.pipeline.staging import first_pipeline
from hf_sentinel.preflighting.pipeline.targets import TargetSearch
from hf_sentinel.preflighting.plan import ScanPlan
from hf_sentinel.replay.trial import Trial
from hf_sentinel.report.fixes import Words
from hf_sentinel.rules import rule_named
from hf_sentinel.rules.base import Advice
from hf_sentinel.rules.labels.no_supervised_token import NoSupervisedToken
from hf_sentinel.rules.labels.no_targets import NoTargets
from hf_sentinel.rules.remedies import UseCollator
from hf_sentinel.rules.setup.labels_overwritten import LabelsOverwritten
from hf_sentinel.rules.setup.masking_mismatch import MaskingMismatch
from hf_sentinel.rules.setup.text_not_tokenized import TextNotTokenized

_SYMPTOMS = ("answer-truncated", "truncated-rows", "one-class-only", "class-ignored")
"""These rules also warn of a split without targets, although not about its column of labels."""


def with_causes(plan: ScanPlan, scans: Mapping[str, Totals], seen: list[Observation]) -> list[Observation]:
    """Return the observations, with each fault of a pipeline in place of the symptoms that it has in the rows."""
    for name in (name for name, feed in plan.feeds.items() if feed.collates and name in scans):
        own, seen = [one for one in seen if one.split == name], [one for one in seen if one.split != name]
        with suppress(Unchecked):
            own = _of_split(plan, name, scans[name], own)
        seen += own
    return [one for one in seen if rule_named(one.rule) in plan.options.rules]


def _of_split(plan: ScanPlan, name: str, totals: Totals, seen: list[Observation]) -> list[Observation]:
    feed, split, labels = plan.feeds[name], plan.splits[name], {"labels", plan.roles(name).get("labels", "labels")}
    if feed.adapter and feed.training and split.length == 0 and is_hf_dataset(feed.given):
        return [_empty(feed)]
    if untokenized := _untokenized(plan, name):
        return [untokenized, *(one for one in seen if one.count and one.column)]
    if overwritten := [one for one in seen if one.rule == LabelsOverwritten().name and one.certain]:
        return [*overwritten, *(one for one in seen if one.column not in labels and (one.count or not one.certain))]
    others = [one for one in seen if one.is_error or not (one.column in labels or one.rule in _SYMPTOMS)]
    if any(one.rule == MaskingMismatch().name for one in seen):
        return others
    lacking = sum(tally.count for key, tally in totals.tallies.items() if key.rule == NoSupervisedToken().name)
    stored = None if split.runs_user_code else split
    search = TargetSearch(feed, plan.contract, plan.live, plan.options.tokenizer, stored, lacking == split.length)
    batches = [sample.batch for sample in plan.looks[name].first.samples]
    found = search.observations() if search.is_called_for(batches) else None
    return seen if found is None else [*found, *others]


def _empty(feed: Feed) -> Observation:
    assert feed.adapter
    rule, given, traits = NoTargets(), feed.row_map.given, feed.adapter.traits
    rows, has_labels = (len(given), "labels" in given.column_names) if is_hf_dataset(given) else (0, False)
    advice = rule.without_rows(feed.name, rows, has_labels, traits.length_setting, traits.cut_length)
    is_unloadable = feed.look.outline.length in (0, None)  # An own loader may read another dataset.
    return setup_observation(rule, advice._replace(certain=is_unloadable), feed.name)


def _untokenized(plan: ScanPlan, name: str) -> Observation | None:
    feed, rule, samples = plan.feeds[name], TextNotTokenized(), plan.looks[name].first.samples
    batches = [sample.batch for sample in samples if not isinstance(sample.batch, Exception)]
    carry_more = any(not isinstance(batch, Mapping) or batch.keys() - {"labels", "label"} for batch in batches)
    if (
        carry_more
        or plan.looks[name].timed_out
        or has_inputs(plan.roles(name))
        or not (plan.live and "input_ids" in plan.live.arguments and feed.adapter)
    ):
        return None
    adapter, contract = feed.adapter, msgspec.structs.replace(plan.contract, task=declared.task_of(plan.live.model))

    def cause() -> Advice | None:
        try:
            loading = feed.open()
        except ValueError:  # Trainer refuses a dataset of which it would keep no column.
            adapter.keep_columns(list(adapter.removed_columns(name, feed.given)))
            loading = feed.open()
        return rule.cause(first_pipeline(feed, loading, plan.options.tokenizer), contract)

    advice = throwaway.once(cause, feed.patience)
    return advice and setup_observation(rule, advice, name).doubted(feed.doubt)


def with_tried_collators(plan: ScanPlan, seen: list[Observation]) -> list[Observation]:
    """Return the observations. One that advises a stock collator which fails on the first rows gets words instead."""

    def passes(one: Observation, loading: Loading) -> bool:
        assert one.fix
        pipeline = first_pipeline(plan.feeds[one.split], loading, plan.options.tokenizer)
        return pipeline.runner().run(Trial((), pipeline.change_for(one.fix))).passed

    def tried(one: Observation) -> Observation:
        tokenizer = plan.options.tokenizer
        if not (isinstance(one.fix, UseCollator) and one.split in plan.feeds and hasattr(tokenizer, "pad")):
            return one
        with suppress(Unchecked):
            if not plan.feeds[one.split].ahead(lambda loading: passes(one, loading)):
                words = f"use a collator like {one.fix.name}; that one itself fails on these rows or this tokenizer"
                return replace(one, fix=Words(words))
        return one

    return list(map(tried, seen))
