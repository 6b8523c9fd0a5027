"""At least 1% of an evaluation split is also in the training split, so its scores overrate the model.

If you intend that, put "train" in the evaluation split's name.

Fix: hold those rows out of training, or drop them from the evaluation split.
"""

from hf_sentinel.rules.kit import HELD_OUT, Census, Contract, Review, SplitRule, Words

_SMOKE_TEST = 16
_SPLIT = Words(
    "hold rows out: parts = dataset.train_test_split(test_size=0.1); train on one part and evaluate on the other"
)


class EvalRowsInTrain(SplitRule):
    """Inputs are compared exactly, apart from padding."""

    def review(self, census: Census, train: Census | None, contract: Contract) -> Review | None:
        name = census.split
        if train is None or "train" in name or not name.startswith(HELD_OUT):
            return None

        def trained(row: int) -> int:
            return train.first_with(census.hashes_of(row)[0])

        if len(rows := census.also_in(train)) < max(2, census.total / 100):
            return None
        everything = len(rows) == census.total
        if everything and len(rows) <= min(_SMOKE_TEST, train.total - 1) and all(trained(row) <= row for row in rows):
            return None
        problem = 'are also in "train", so the scores on them measure memory'
        return Review(
            problem, _SPLIT if everything else None, rows, lambda row: f"the same input as train[{trained(row)}]"
        )
