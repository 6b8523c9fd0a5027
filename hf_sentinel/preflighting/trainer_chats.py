"""The chat rules on the dataset that a user handed to a TRL trainer, before the trainer has made ids of it."""

import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING
from zlib import crc32

from hf_sentinel.checking.observation import Observation
from hf_sentinel.checking.tally import Totals
from hf_sentinel.data.arrow import TableSplit
from hf_sentinel.data.objects import stored_split, whole_row
from hf_sentinel.frameworks import length_setting
from hf_sentinel.preflighting.one_split import observations_of, scan_split
from hf_sentinel.preflighting.options import Options
from hf_sentinel.preflighting.plan import ScanPlan
from hf_sentinel.ranks import Ranks
from hf_sentinel.rules import all_rules, row_rule_named
from hf_sentinel.rules.row_rule import RowRule

if TYPE_CHECKING:
    from hf_sentinel.loading.feed import Feed


def chat_plan(dataset: object, name: str, options: Options) -> ScanPlan | None:
    """Return a scan by the rules on text, or None unless the rows are stored in a form that TRL prepares."""
    stored = stored_split(dataset)
    columns = set(stored.columns if stored and stored.length else ())
    if not stored or not columns & {"messages", "conversations", "prompt", "chosen", "text"} or "input_ids" in columns:
        return None
    if isinstance(stored, TableSplit):  # When time runs out, the ranks stop at different pieces.
        stored.number_rows()
    on_ids = [rule.name for rule in all_rules().values() if not (isinstance(rule, RowRule) and rule.judges_text)]
    options = replace(options, task="causal-lm", ignore=(*on_ids, *options.ignore), under_trl=True)
    return ScanPlan({name: stored}, options, name="the dataset")


def observe_chats(feed: "Feed", options: Options, deadline: float, ranks: Ranks) -> tuple[list[Observation], list[str]]:
    """Return observations and notes. Every rank must call this, and they share the rows if all have the same."""
    plan, mark = ranks.own(partial(_plan_of, feed, options, deadline))
    marks = ranks.gather(mark)
    if not marks[0]:
        return [], []
    if plan and len(set(marks)) == 1:
        plan.ranks = ranks
        totals = scan_split(plan, feed.name, deadline)
        return ranks.first(partial(_observed, feed, plan, totals, ranks.size))

    def alone() -> tuple[list[Observation], list[str]]:
        assert plan
        return _observed(feed, plan, scan_split(plan, feed.name, deadline), ranks.size)

    return ranks.first(alone)


def _plan_of(feed: "Feed", options: Options, deadline: float) -> tuple[ScanPlan | None, int]:
    """Return the scan, and a checksum of the dataset's length and first row. That is 0 if there is nothing to scan."""
    chat, tokenizer = feed.adapter and feed.adapter.chat_settings(), options.tokenizer
    if not (feed.adapter and chat) or tokenizer is None or isinstance(tokenizer, str) or feed.row_map.lost:
        return None, 0
    as_the_trainer = Options(
        tokenizer=tokenizer,
        chat_template=chat.template,
        max_length=chat.max_length,
        length_setting=length_setting(feed.adapter.traits.length_setting),
        ignore=options.ignore,
        scan_seconds=max(deadline - time.monotonic(), 0),
    )
    if (given := feed.row_map.given) is None or not (plan := chat_plan(given, feed.name, as_the_trainer)):
        return None, 0
    return plan, 1 + crc32(ascii((plan.splits[feed.name].length, whole_row(given, 0))).encode())


def _observed(feed: "Feed", plan: ScanPlan, totals: Totals, ranks: int) -> tuple[list[Observation], list[str]]:
    """Rows too broken to be read are left to the trainer, which has the last word."""
    name, outline = feed.name, feed.look.outline
    found = [one for one in observations_of(plan, name, totals, 0) if not row_rule_named(one.rule).explains_all]
    reached = feed.reaches((outline.length or 0) // (outline.batch_size or 1) // ranks - 1)
    doubt = feed.doubt or (None if reached else "this run may end before they are drawn")
    seen = [one.from_users_rows(feed.row_map) for one in found]
    seen = [one.doubted(doubt if len(one.rows) else "the trainer has dropped these rows") for one in seen]
    rows = plan.splits[name].length or 0
    note = f'the chat rules read {totals.rows:,} of {rows:,} rows in "{name}", as time ran out (scan_seconds)'
    return seen, [note] * (totals.rows < rows)
