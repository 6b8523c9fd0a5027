"""Defines the rules that look at the values of rows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from hf_sentinel.contract import Contract, Range
from hf_sentinel.data.columns import RowFields
from hf_sentinel.data.ragged import Ragged
from hf_sentinel.rules.base import Advice, Rule
from hf_sentinel.rules.chunk import Chunk

if TYPE_CHECKING:
    from hf_sentinel.data.chat.formats import Format

ANY_VALUE = Range(low=None, high=None, source="")
FINITE = Range(low=None, high=None, source="finite")


class Hit(NamedTuple):
    """Names the rows of a chunk that have one variant of a fault."""

    rows: np.ndarray
    positions: np.ndarray | None = None
    """Each row has the position of its first faulty value here."""
    certain: bool = True
    """False turns an error into a warning."""
    variant: str = ""


class Seen(NamedTuple):
    """Sums up the hits of one rule in one column."""

    column: str
    stored: str
    """This is the user's name for the column, which a fix must use."""
    variant: str = ""
    values: frozenset[float] = frozenset()
    """These are some of the faulty values, with the lowest and the highest among them."""
    depth: int = 1
    siblings: Sequence[str] = ()
    """These stored columns have one entry for each token."""
    classes: frozenset[int] = frozenset()
    """These are some of the split's labels that are not negative, with the lowest and the highest among them."""
    format: "Format | None" = None
    """If the rows are conversations, this says how they are stored."""
    faulty: int = 1
    total: int = 1
    """Of `total` rows that were looked at, `faulty` have the fault."""


class RowRule(Rule):
    """Finds faulty rows, in a dataset and in each batch. A subclass defines `columns`, `check` and `advise`."""

    explains_all: ClassVar[bool] = False
    """A row with this error is too broken for any other rule to say something useful of it."""
    passes_in_company: ClassVar[bool] = False
    """A faulty row does no harm in a batch with sound rows, so only a batch of such rows is an error."""
    compares_rows: ClassVar[bool] = False
    """The rule finds rows that differ from the others, so a row that is collated alone cannot show the fault."""
    judges_values: ClassVar[bool] = False
    """A stored value is at fault whatever the collator does, even if random masking hides it once."""
    shapes_only: ClassVar[bool] = False
    """The result for a batch depends only on its shapes and types, so the guard may remember it."""
    judges_text: ClassVar[bool] = False
    """The rule also applies to rows that are not yet tokenized."""
    bounds: ClassVar[str] = ""
    """This names what the rule holds against a limit of the model, such as "labels"."""

    @property
    def fails_together(self) -> bool:
        """Tell whether the rule's rows pass alone, and fail in a batch with rows that differ from them."""
        return self.compares_rows and self.severity == "error"

    @property
    def repairs(self) -> bool:
        return type(self).repaired is not RowRule.repaired

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        """Return the columns to check. The choice may depend on names, depths and types, but not on values."""
        raise NotImplementedError

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        raise NotImplementedError

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        raise NotImplementedError

    def may_fail(self, contract: Contract) -> bool:
        """Tell whether the rule can give an error for this model. The guard runs only the rules that can."""
        return self.severity == "error"

    def safe_range(self, column: str, chunk: Chunk, contract: Contract) -> Range | None:
        """Return a range within which any batch of these shapes passes. The guard then tests only that range."""
        return ANY_VALUE if self.shapes_only else None

    def explains(self, found: Hit, other: "RowRule") -> bool:
        """Tell whether the rows of this hit are to be left out of what another rule finds."""
        is_error = self.severity == "error" and found.certain
        everything = self.explains_all and is_error and other.name not in self.explained_by
        return everything or self.name in other.explained_by

    def worth_reporting(self, counts: Mapping[str, int], rows: int) -> Iterable[str]:
        """Return the variants to report, given how many of a whole split's rows have each."""
        return counts

    def is_only_counted(self, variant: str) -> bool:
        """Tell whether a variant is never reported. It then gets no examples, each of which keeps a piece in memory."""
        return False

    def warning_if_hidden(self) -> str | None:
        """Return why rows still get a warning when the collator makes the fault vanish, or None if that mends them."""
        return None

    def detail(self, column: str, row: int, position: int | None, chunk: Chunk, contract: Contract) -> str:
        """Describe the fault of one example in a few words."""
        if position is None or position >= chunk[column].sizes[row]:
            return ""
        value = chunk[column].row(row)[position]
        return f"{value} at position {position}" if chunk[column].depth else f"{value}"

    def quote(self, column: str, row: int, chunk: Chunk, contract: Contract) -> tuple[str, tuple[int, int] | None]:
        """Return an excerpt of the row and its faulty span. Without one, the excerpt is decoded from the row's ids."""
        return "", None

    def marked(self, column: str, first: int | None, row: RowFields, contract: Contract) -> Iterable[int]:
        """Return every faulty position of one row, given the first. `row` has the column names of a chunk."""
        values, valid = row[column], contract.ranges.get(column, ANY_VALUE)
        if first is None or first >= len(values):
            return ()
        rest = enumerate(values[first:], first)
        return [
            at for at, value in rest if value == values[first] or (isinstance(value, int) and not valid.takes(value))
        ]

    def repaired(self, record: RowFields, roles: Mapping[str, str], contract: Contract) -> RowFields:
        """Return the new value of each stored column that a repair changes, or nothing if no repair is safe."""
        return {}

    def missing(self, columns: Iterable[str], contract: Contract) -> str | None:
        """Return why the rule cannot check these columns although it should, or None if it can."""
        return None


def rows_where(flags: np.ndarray, *, certain: bool = True, variant: str = "") -> list[Hit]:
    """Turn one flag for each row into hits."""
    return [Hit(np.flatnonzero(flags), None, certain, variant)] if flags.any() else []


def values_where(column: Ragged, flags: np.ndarray | None, *, certain: bool = True, variant: str = "") -> list[Hit]:
    """Turn one flag for each value of the column into hits."""
    return [Hit(*column.locate(flags), certain, variant)] if flags is not None and flags.any() else []
