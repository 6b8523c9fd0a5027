"""One row, laid out for `show`."""

from collections.abc import Mapping, Sequence
from typing import Any

from hf_sentinel.contract import Contract
from hf_sentinel.contract.limits import IGNORED, holds_tokens
from hf_sentinel.contract.vocabulary import Vocabulary
from hf_sentinel.report.tokens import TokenGrid
from hf_sentinel.rules.token_out_of_vocab import token_range
from hf_sentinel.scan.columns import Roles
from hf_sentinel.scan.examples import plain

_SHORT_NAMES = {"input_ids": "id", "labels": "label", "attention_mask": "mask"}


def row_grids(
    record: Mapping[str, Any],
    roles: Roles,
    contract: Contract,
    vocabulary: Vocabulary | None,
    faults: Sequence[tuple[str, str, int | None]],
) -> list[TokenGrid]:
    """A grid for each sequence of tokens in the row. `faults` are (rule, column, position)."""
    values = {role: plain(record.get(name)) for role, name in roles.items()}
    lists = {role: v for role, v in values.items() if isinstance(v, list) and v and not isinstance(v[0], list | float)}
    leads = [role for role in lists if holds_tokens(role)]
    follows = "input_ids" in lists and (
        "labels" in contract.aligned or (not contract.task and len(lists.get("labels", ())) == len(lists["input_ids"]))
    )
    if "labels" in lists and not follows:
        leads.append("labels")
    grids = []
    for lead in leads or list(lists)[:1]:
        members = [
            lead,
            *(role for role in lists if role not in leads and role != "seq_lengths" and lead == "input_ids"),
        ]
        labels = lists["labels"] if "labels" in members else []
        readable = vocabulary and (lead != "labels" or contract.predicts_tokens or not contract.task)
        grid = TokenGrid(
            title=f'"{roles[lead]}", {len(lists[lead]):,} tokens',
            columns=members,
            tokens=["" if token == IGNORED else vocabulary.piece(token) for token in lists[lead]]
            if vocabulary and readable
            else None,
            lines={_SHORT_NAMES.get(role, role): [str(value) for value in lists[role]] for role in members},
            supervised={position for position, label in enumerate(labels) if label != IGNORED},
        )
        for rule, role, position in faults:
            if role in members:
                grid.faults |= _positions(rule, role, position, lists, lead, contract)
        grids.append(grid)
    return grids


def _positions(
    rule: str, role: str, first: int | None, lists: Mapping[str, list[Any]], lead: str, contract: Contract
) -> set[int]:
    """A rule gives the first faulty position; for the common faults the rest follow from it."""
    values = lists[role]
    if rule == "length-mismatch":
        return set(range(*sorted((len(values), len(lists[lead])))))
    if first is None:
        return set()
    if rule == "sequence-too-long":
        return set(range(first, len(values)))
    valid = token_range(role, contract) if holds_tokens(role) else contract.ranges.get(role)
    if valid and rule.endswith(("-range", "-vocab")):
        return {first} | {
            at for at, value in enumerate(values) if at > first and isinstance(value, int) and not valid.takes(value)
        }
    return {at for at in range(first, len(values)) if values[at] == values[first]} if rule != "step-fails" else {first}
