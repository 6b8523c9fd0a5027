"""A column holds text, floats or narrow integers where the model needs 64-bit integers.

Class names fail in the collator, and a float label can silently switch a classifier to multi-label. Integer labels with
`num_labels=1` train as a regression, which is a warning.

Fix: encode class names with `dataset.class_encode_column(...)`, and cast ids to integers.
"""

from collections.abc import Iterable

import numpy as np

from hf_sentinel.data.columns import TOKEN_COLUMNS
from hf_sentinel.rules.kit import Advice, Chunk, Contract, DatasetEdit, Fix, Hit, RowRule, Seen, Words, quoted


class WrongType(RowRule):
    severity = "error"
    shapes_only = True
    explains_all = True
    explained_by = ("malformed-row", "null-value", "non-finite-value")

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        return chunk.columns

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        values = chunk[column]
        hits = [Hit(values.texts, variant="text")]
        if column in contract.integers or column in TOKEN_COLUMNS:
            scores = column == "labels" and values.depth == 0 and len(values.floats) and (values.values % 1 > 0).any()
            hits.append(Hit(values.floats, variant="score" if scores else "float"))
        if column == "labels" and values.values.dtype.kind == "i":
            if chunk.collated and values.values.itemsize < 8 and "narrow-labels" in contract.rejects:
                hits.append(Hit(np.arange(len(values)), variant="narrow"))
            elif contract.task == "regression" and not contract.own_code and values.depth == 0:
                hits.append(Hit(np.flatnonzero(values.sizes), certain=False, variant="class"))
        return hits

    def explains(self, found: Hit, other: RowRule) -> bool:
        """Leave a float label to the rule on its range too, since a label of 7.0 is still 7 once it is cast."""
        return not (found.variant == "float" and other.bounds == "labels") and super().explains(found, other)

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        name = quoted(seen.stored)
        if seen.variant == "class":
            fix: Fix = Words("for classes, load the model with their number as num_labels; for scores, store floats")
            return Advice("integer labels, which a model with one output trains as a regression", fix)
        if seen.variant == "score":
            fix = Words("to predict a score, load the model with num_labels=1; for classes, store their numbers")
            return Advice(f"floats in {name}, some with fractions, where the model needs classes", fix)
        if seen.variant == "narrow":
            return Advice(
                f"{name} in fewer than 64 bits, which the loss refuses", Words("make the labels a torch.long tensor")
            )
        if seen.variant == "text":
            encode = seen.column == "labels" and seen.depth == 0
            fix = (
                DatasetEdit(f"dataset.class_encode_column({name})", columns=[seen.stored])
                if encode
                else Words("store numbers, not their text")
            )
            return Advice(f"text in {name}, where the model needs numbers", fix)
        feature = 'datasets.Sequence(datasets.Value("int64"))' if seen.depth else 'datasets.Value("int64")'
        fix = DatasetEdit(
            f"dataset.cast_column({name}, {feature})", columns=[seen.stored], preamble="import datasets; "
        )
        return Advice(f"floats in {name}, where the model needs integers", fix)
