"""Defines the rules that look at what all the rows of a split add up to."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hf_sentinel.contract import Contract
from hf_sentinel.data.census import Census
from hf_sentinel.data.ragged import NO_ROWS
from hf_sentinel.report.fixes import Fix
from hf_sentinel.rules.base import Rule

HELD_OUT = ("eval", "val", "dev", "test")
"""The name of a split that is not meant for training begins with one of these."""


class Review(NamedTuple):
    """Holds a warning about a whole split."""

    problem: str
    """If there are rows, the problem completes the sentence "3 of 100 rows ..."."""
    fix: Fix | None
    """None stands for the fix that drops the rows."""
    rows: np.ndarray = NO_ROWS
    detail: Callable[[int], str] = lambda _: ""


class SplitRule(Rule):
    def review(self, census: Census, train: Census | None, contract: Contract) -> Review | None:
        """Return a warning about the split that `census` counts. It is called once every split has been scanned."""
        raise NotImplementedError
