"""Every label of a row is ignored, so the row teaches nothing.

Usually truncation cut off the answer, or the response template was not found. It is an error only for a model that
crashes on such a row, as mBART does.

Fix: raise the length limit, check the template, or drop the rows.
"""

from collections.abc import Iterable

import numpy as np

from hf_sentinel.report.fixes import KeepRows, cell
from hf_sentinel.rules.kit import IGNORED, Advice, Chunk, Contract, Hit, RowRule, Seen, keep_by_values, rows_where


class NoSupervisedToken(RowRule):
    """A batch of only such rows has a NaN loss, but leaves the weights sound.

    If nearly every row is like this, the finding is `no-targets`.
    """

    severity = "error"
    explained_by = ("mask-all-zero", "length-mismatch", "image-token-mismatch")

    def may_fail(self, contract: Contract) -> bool:
        return "unsupervised-row" in contract.rejects

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        return ["labels"] if chunk.has("labels") and chunk["labels"].depth and contract.task != "masked-lm" else []

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        return rows_where(unsupervised_rows(column, chunk, contract), certain=self.may_fail(contract))

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        ignored, but_first = _unsupervised(seen.column, contract)
        fix = keep_by_values(seen, f"{{v}} == {ignored}", negated=True)
        if but_first:
            fix = KeepRows(f"any(v != {ignored} for v in {cell(seen.stored)}[1:])", columns=[seen.stored])
        return Advice("no label that counts toward the loss", fix)


def unsupervised_rows(column: str, chunk: Chunk, contract: Contract) -> np.ndarray:
    """Flag each row in which the loss ignores every label."""
    labels, (ignored, but_first) = chunk[column], _unsupervised(column, contract)
    flags = labels.sizes == 0
    flags[labels.rows_of_only(ignored, but_first=but_first)] = True
    return flags


def _unsupervised(column: str, contract: Contract) -> tuple[int, bool]:
    """Return the label that the loss ignores, and whether it also ignores the first of each row."""
    valid = contract.ranges.get(column)
    return valid.allowed[0] if valid and len(valid.allowed) == 1 else IGNORED, bool(valid and valid.skips_first)
