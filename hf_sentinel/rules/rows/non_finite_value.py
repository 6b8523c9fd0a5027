"""A feature or a float label is NaN or infinite.

One such value makes the weights NaN, while Trainer logs a loss of 0.0. Usual causes are normalised silence and missing
regression targets. It is a warning if your own code may use NaN for "missing".

Fix: drop the rows, or mend the preprocessing.
"""

from collections.abc import Iterable

import numpy as np

from hf_sentinel.data.columns import FEATURE_COLUMNS
from hf_sentinel.rules.kit import (
    FINITE,
    Advice,
    Chunk,
    Contract,
    Hit,
    KeepRows,
    Range,
    RowRule,
    Seen,
    cell,
    quoted,
    values_where,
)


class NonFiniteValue(RowRule):
    severity = "error"

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        # An additive attention mask is -inf by design.
        return [
            name for name, column in chunk.columns.items() if column.values.dtype.kind == "f" and "mask" not in name
        ]

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        values = chunk[column]
        if np.isfinite(values.max) and np.isfinite(values.min):
            return ()
        # Your own code, and models for time series, may use NaN for "missing".
        certain = not contract.own_code and (column == "labels" or column in FEATURE_COLUMNS)
        return values_where(values, ~np.isfinite(values.values), certain=certain)

    def safe_range(self, column: str, chunk: Chunk, contract: Contract) -> Range:
        return FINITE

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        fix = KeepRows(f"numpy.isfinite({cell(seen.stored)}).all()", columns=[seen.stored], preamble="import numpy; ")
        return Advice(f"NaN or infinity in {quoted(seen.stored)}", fix)
