"""Every training label is the same, so the model learns to give that answer whatever the input.

Usually only the first rows of sorted data were taken, or the mapping from names to classes fell back on its default.

Fix: shuffle before taking a part of the data, and check how the labels are made.
"""

from hf_sentinel.rules.kit import Census, Contract, Review, SplitRule, Words
from hf_sentinel.rules.splits.class_ignored import hidden_class, ignore_values

_FEWEST_ROWS = 8


class OneClassOnly(SplitRule):
    """A split is judged only if all of its rows were read."""

    hinders_learning = True

    def review(self, census: Census, train: Census | None, contract: Contract) -> Review | None:
        if contract.task == "question-answering":
            return _without_answers(census)
        found = census.classes.keys() - ignore_values(contract)
        if len(found) != 1 or census.total < _FEWEST_ROWS or hidden_class(census, contract):
            return None
        (label,), valid = found, contract.ranges.get("labels")
        if (valid and label < 0) or (contract.own_code and not (valid and contract.measured)):
            return None  # Unlabelled rows, and placeholders that no loss reads as classes.
        which = "the same" if census.named else f"{label:g}"
        problem = (
            f'every label in the {census.total:,} rows of "{census.split}" is {which}, so there is nothing to learn'
        )
        fix = Words(
            "check how the labels are made; if this is a part of sorted data, call dataset.shuffle() before select()"
        )
        return Review(problem, fix)


def _without_answers(census: Census) -> Review | None:
    if census.classes.keys() != {0} or census.total < _FEWEST_ROWS:
        return None
    problem = (
        f'the answer span is at position 0, which means "no answer", in all {census.total:,} rows of "{census.split}", '
        "so the loss falls to 0 and there is nothing to learn"
    )
    return Review(problem, Words("check the step that turns character offsets into start_positions and end_positions"))
