"""A tenth or more of the training rows are exact copies of earlier ones.

Usually a file was loaded twice, or truncation left only a shared prompt. If you repeat rows on purpose, ignore this
rule.

Fix: keep the first of each. If the rows differ only beyond the length limit, raise the limit.
"""

from hf_sentinel.rules.kit import Census, Contract, Review, SplitRule, Words, counted

_FEWEST_KEPT = 8


class DuplicateRows(SplitRule):
    """Rows are compared by inputs and labels, without padding. Blank rows and rows with errors do not count."""

    def review(self, census: Census, train: Census | None, contract: Contract) -> Review | None:
        def original(row: int) -> str:
            inputs, targets = census.hashes_of(row)
            return f"a copy of {census.split}[{census.first_with(inputs, lambda others: others == targets)}]"

        if census is not train or len(rows := census.copies()) < max(10, census.total / 10):
            return None
        if (kept := census.total - len(rows)) == 1 or (kept < _FEWEST_KEPT and kept <= census.total / 10):
            fix = Words(
                "check that preprocessing reads each row's own text, and that max_length leaves more than the prompt"
            )
            seen = counted(kept, "example")
            return Review(f'the {census.total:,} rows of "{census.split}" are all copies of {seen}', fix)
        return Review("are exact copies of earlier rows, as the model sees them", None, rows, original)
