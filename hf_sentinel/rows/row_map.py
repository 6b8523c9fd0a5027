"""The way from a trainer's row numbers to the user's rows, columns and lines."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from hf_sentinel import process
from hf_sentinel.data.numbering import view_indices
from hf_sentinel.data.objects import is_stream, whole_row
from hf_sentinel.messages import listed
from hf_sentinel.report.data import Rows
from hf_sentinel.report.fixes import RESIZE, DatasetKind, Fix, worded
from hf_sentinel.rows.files import DataFile, data_files, distinct, named_by_the_script
from hf_sentinel.rows.lines import LineFinder, Sought, sample_of
from hf_sentinel.rows.origin import Origin

_SECONDS_TO_FIND_FILES = 2
SECONDS_FOR_A_REMARK = 3
"""A search for lines may take this long where the run has no error."""


@dataclass(frozen=True, kw_only=True)
class RowMap:
    """Leads from one of a trainer's splits back to the dataset that the user gave for it."""

    given: object = None
    """This is the user's dataset, or None where that is out of reach."""
    origin: Origin | None = None
    """The origin is None where the trainer reads the user's dataset itself."""
    lost: str | None = None
    """If no row can be led back, this says why."""
    own_loader: bool = False
    """The rows are lost only because the loader reads a dataset of its own, so the columns are still known."""
    columns: Mapping[str, str | None] = field(default_factory=dict)
    """Each column that the trainer has made maps to the user's column that it came from, or to None for several."""
    resize: Fix = RESIZE
    """This fix resizes the embeddings of the trainer's model."""
    files: Sequence[DataFile] | None = None
    """The dataset may have been loaded from these files. They are None until they have been looked for."""
    kind: DatasetKind = "editable"
    """The kind follows from `given`, and is stored for a diagnosis that lacks the dataset."""

    def __post_init__(self) -> None:
        if self.given is not None and not all(hasattr(type(self.given), name) for name in ("filter", "map")):
            object.__setattr__(self, "kind", "stream" if is_stream(self.given) else "indexed")

    def behind_own_loader(self) -> "RowMap":
        return replace(self, lost="the loader reads a dataset of its own", own_loader=True)

    def owners(self, *rows: int) -> list[int] | None:
        """Return the user's rows that went into these rows of the trainer's, or None if the way back is lost."""
        if self.lost:
            return None
        return list(rows) if self.origin is None else [one for row in rows for one in self.origin.owners(row)]

    def members(self, row: int) -> list[int]:
        """Return the row's owners and the rows that have lent it a column."""
        owners = self.owners(row) or []
        return owners + self.origin.lenders(row) if owners and self.origin else owners

    def holding(self, source_rows: Rows) -> np.ndarray:
        """Return the trainer's rows that any of these rows of the user's went into."""
        return np.asarray(source_rows) if self.origin is None else self.origin.holding(source_rows)

    def worded(self, fix: Fix | str) -> str:
        """Return a fix as it is written for this trainer and dataset."""
        return worded(self.resize if fix == RESIZE else fix, self.kind)

    def with_files(self) -> "RowMap":
        """Return this map with `files` looked for, which only the process that loaded the dataset can do."""
        if self.files is not None:
            return self
        from hf_sentinel.hosts import throwaway  # A scan of files has no need of it, and is quicker without.

        files = data_files()
        if not process.can_fork():
            return replace(self, files=distinct(files + named_by_the_script(self.given, with_locals=False)))
        with suppress(throwaway.Unchecked):
            files += throwaway.once(lambda: named_by_the_script(self.given), _SECONDS_TO_FIND_FILES)
        return replace(self, files=distinct(files))

    def sought(self, source_rows: Iterable[int]) -> dict[int, Sought]:
        """Return those of the user's rows that can be read without running the user's code."""
        records = {row: record for row in source_rows if (record := whole_row(self.given, row))}
        indices = view_indices(self.given) if records else None
        return {
            row: Sought(one, stored_at=row if indices is None else int(indices[row])) for row, one in records.items()
        }

    def lines(self, source_rows: Collection[int]) -> dict[int, str]:
        """Return the `file:line` of as many of the user's rows as their stored columns lead to."""
        if not ((sought := self.sought(source_rows)) and (files := self.with_files().files)):
            return {}
        others = (one.record for one in self.sought(sample_of(len(self.given))).values())  # type: ignore[arg-type]
        found = LineFinder(files, None, others).find(sought.values(), SECONDS_FOR_A_REMARK)
        return {row: listed(map(str, found[one])) for row, one in sought.items() if one in found}
