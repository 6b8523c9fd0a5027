"""A token type, position, box coordinate or other index is beyond its embedding table, so the step crashes.

For example, RoBERTa has only one token type, and LayoutLM takes coordinates up to 1023.

Fix: bring the values into the range, or remove the column if the model does not need it.
"""

from collections.abc import Iterable

from hf_sentinel.data.columns import holds_tokens
from hf_sentinel.report.fixes import DatasetEdit, Words, quoted
from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, Range, RowRule, Seen, values_where
from hf_sentinel.rules.remedies import keep_by_values, within


class IndexOutOfRange(RowRule):
    """The integer columns of a user's own module are measured in the same way, whatever their names."""

    severity = "error"
    judges_values = True
    explained_by = ("wrong-type", "sequence-too-long")

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        return [
            name for name in chunk.columns if name in contract.ranges and name != "labels" and not holds_tokens(name)
        ]

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        valid = contract.ranges[column]
        return values_where(
            chunk[column], chunk[column].outside(valid.low, valid.high, valid.allowed), certain=valid.certain
        )

    def safe_range(self, column: str, chunk: Chunk, contract: Contract) -> Range | None:
        return contract.ranges.get(column)

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        valid = contract.ranges[seen.column]
        fix = keep_by_values(seen, within(valid.low, valid.high, valid.allowed))
        if seen.column == "token_type_ids" and valid.high == 1:
            fix = DatasetEdit(f"dataset.remove_columns({quoted(seen.stored)})", columns=[seen.stored])
        elif seen.column == "bbox":
            fix = Words("scale each box to 0..1000 by the page's width and height, and clip it")
        return Advice(
            f"a value in {quoted(seen.stored)} beyond the table that it indexes", fix, f"{valid}; {valid.source}"
        )
