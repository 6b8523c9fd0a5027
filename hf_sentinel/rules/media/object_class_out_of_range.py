"""A value in `class_labels` is not one of the detector's classes.

Category ids often have gaps or start at 1, and the loss crashes on the highest. A class equal to `num_labels` is a
warning, since DETR trains it as "no object".

Fix: number the classes from 0 without gaps, or load the model with a larger `num_labels`.
"""

from collections.abc import Iterable

from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, RowRule, Seen, Words, values_where


class ObjectClassOutOfRange(RowRule):
    severity = "error"
    judges_values = True

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        return ["class_labels"] if contract.object_classes and chunk.has("class_labels", depth=1) else []

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        classes, count = chunk[column], contract.object_classes or 0
        beyond = values_where(classes, classes.outside(0, count + 1), certain=not contract.own_code)
        return beyond + values_where(classes, classes.equals(count), certain=False, variant="no object")

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        count, highest = contract.object_classes or 0, int(max(seen.values))
        problem = 'a class in "class_labels" that the model does not have'
        problem += ', and that at best stands for "no object"' if seen.variant else ""
        enlarge = f"load the model with num_labels={highest + 1}, ignore_mismatched_sizes=True, or " * (
            highest >= count
        )
        fix = Words(f"{enlarge}number the classes from 0 without gaps")
        return Advice(problem, fix, f"classes 0 to {count - 1}; the config's num_labels is {count}")
