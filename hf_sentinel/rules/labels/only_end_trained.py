"""The end token is the only label in every row, so the loss falls to 0 and the model learns to write nothing.

The answers are empty, or the step that masks the prompts masks the answers too.

Fix: decode the labels of one row, and mend the step that makes them.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from hf_sentinel.rules.kit import IGNORED, Advice, Chunk, Contract, Hit, RowRule, Seen, Words, rows_where, tasks

_FEWEST_ROWS = 8
_FIRST_LOOK = 8192


class OnlyEndTrained(RowRule):
    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        known = contract.task in tasks.GENERATE and contract.tokens.eos is not None and not contract.own_code
        return ["labels"] if known and chunk.training and chunk.has("labels", depth=1) else []

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        labels, tokens = chunk[column], contract.tokens
        empty = [one for one in (IGNORED, tokens.eos, tokens.bos, tokens.pad, *contract.stop_tokens) if one is not None]
        # One other target anywhere clears the split, and a sound one has it in its first rows.
        if not all(np.isin(part, empty).all() for part in (labels.values[:_FIRST_LOOK], labels.values)):
            return ()
        has_target = labels.count(~labels.equals(IGNORED)) > 0
        return [*rows_where(has_target), *rows_where(~has_target, variant="no target")]

    def worth_reporting(self, counts: Mapping[str, int], rows: int) -> Iterable[str]:
        return [""] if sum(counts.values()) == rows and counts.get("", 0) >= _FEWEST_ROWS else ()

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        fix = Words("see that the answers are read from the right column, and that masking the prompts leaves them")
        return Advice("no target but the end token, so the loss falls to 0 and the model learns to write nothing", fix)
