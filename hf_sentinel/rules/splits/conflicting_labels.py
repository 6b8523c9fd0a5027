"""Training rows with the same input have different classes, so the model cannot get them all right.

Most real data has a few, so this is reported only when at least 0.5% of the rows conflict.

Fix: give each input one label. If the inputs differ only beyond the length limit, raise the limit.
"""

from hf_sentinel.rules.kit import Census, Contract, Review, SplitRule, Words


class ConflictingLabels(SplitRule):
    """Translations, answers and scores may rightly differ, and are not compared."""

    hinders_learning = True

    def review(self, census: Census, train: Census | None, contract: Contract) -> Review | None:
        def rival(row: int) -> str:
            inputs, targets = census.hashes_of(row)
            other = census.first_with(inputs, lambda others: others != targets)
            return f"{census.split}[{other}] has the same input and another label"

        if not (census is train and census.one_answer) or len(rows := census.disputed()) < max(4, census.total / 200):
            return None
        fix = Words(
            "give each input one label; if several apply, merge its rows into one multi-label row; "
            "if truncation made the inputs equal, raise max_length"
        )
        return Review("share their input with a row that has another label", fix, rows, rival)
