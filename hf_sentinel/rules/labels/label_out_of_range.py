"""A label is not one of the model's classes or tokens, nor the value that the loss ignores.

On a GPU the crash reads `t >= 0 && t < n_classes`. Some losses silently train on a wrong class instead. The ignored
value is -100, or 255 in segmentation masks. A test set whose labels are all -1 is harmless unless a loss is computed on
it.

Fix: count labels from 0, write -100 for "no label", or load the model with the right `num_labels` (for CTC,
`vocab_size`).
"""

from collections.abc import Iterable

import numpy as np

from hf_sentinel.data.columns import IGNORED
from hf_sentinel.messages import counted, listed
from hf_sentinel.report.fixes import Code, DatasetEdit, KeepRows, MapColumn, Steps, Words, cell, quoted
from hf_sentinel.rules.kit import Advice, Chunk, Contract, Hit, Range, RowRule, Seen, tasks, values_where
from hf_sentinel.rules.remedies import keep_by_values, within
from hf_sentinel.rules.tokens.token_out_of_vocab import beyond_the_table

_MOST_CLASSES_ON_TRUST = 256
_MANY_ROWS = 16


class LabelOutOfRange(RowRule):
    """A stock loss that hides the fault still gives an error. A loss of the user's own gives one only if it fails.

    A bad CTC target does not assert, but corrupts memory.
    """

    severity = "error"
    bounds = "labels"
    judges_values = True
    explained_by = ("wrong-type",)

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        choices = (
            contract.task == "multiple-choice" and chunk.has("input_ids", depth=2) and chunk.has("labels", depth=0)
        )
        return ["labels"] if choices or (chunk.has("labels") and "labels" in contract.ranges) else []

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        labels = chunk[column]
        if column not in contract.ranges:
            shapes = chunk["input_ids"].shapes
            assert shapes is not None
            options = np.repeat(shapes[:, 0], labels.sizes)
            return values_where(labels, ((labels.values < 0) | (labels.values >= options)) & ~labels.equals(IGNORED))
        valid = contract.ranges[column]
        flags = labels.outside(valid.low, valid.high, valid.allowed)
        if flags is None:
            return ()
        if valid.skips_first:
            flags[labels.starts] = False
        self._leave_copies_of_bad_ids(flags, chunk, contract)
        return values_where(labels, flags, certain=valid.certain)

    def _leave_copies_of_bad_ids(self, flags: np.ndarray, chunk: Chunk, contract: Contract) -> None:
        ids, valid = chunk.columns.get("input_ids"), contract.ranges.get("input_ids")
        if not (ids and valid and ids.depth == chunk["labels"].depth):
            return
        same = ids.sizes == chunk["labels"].sizes
        ids, labels = chunk.lined_up("input_ids", "labels")
        if (bad_ids := ids.outside(valid.low, valid.high, valid.allowed)) is not None:
            flags[np.repeat(same, chunk["labels"].sizes)] &= ~(bad_ids & (ids.values == labels.values))

    def safe_range(self, column: str, chunk: Chunk, contract: Contract) -> Range | None:
        return contract.ranges.get(column)

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        if seen.column not in contract.ranges:
            return Advice(
                "a label that is not one of its options",
                KeepRows(f'0 <= {cell(seen.stored)} < len(row["input_ids"])', columns=[seen.stored, "input_ids"]),
            )
        valid, label = contract.ranges[seen.column], cell(seen.stored)
        problem = "a label that the model has no class for"
        fix, harmless = keep_by_values(seen, within(valid.low, valid.high, valid.allowed)), None
        lowest, highest = min(seen.classes, default=0), max(seen.classes, default=None)
        is_a_class = seen.values == {-1} and not seen.depth and _MANY_ROWS <= seen.total < 10 * seen.faulty
        if seen.values == {valid.high} and lowest and not contract.predicts_tokens and seen.depth < 2:
            problem += ": no label is 0, so they look counted from 1"
            fix = MapColumn(seen.stored, f"[v - 1 if v > 0 else v for v in {label}]" if seen.depth else f"{label} - 1")
        elif is_a_class and valid.high and (lowest, highest) in ((0, valid.high - 2), (1, valid.high - 1)):
            problem += f": no label is {0 if lowest else valid.high - 1}, so -1 looks like a class"
            fix = MapColumn(seen.stored, f"max({label}, 0)" if lowest else f"{label} + 1")
        elif seen.values == {-1}:
            problem += f': -1 often means "no label", but the loss ignores only {listed(valid.allowed) or "none"}'
            if seen.depth == 1 and IGNORED in valid.allowed:
                fix = MapColumn(seen.stored, f"[-100 if v == -1 else v for v in {label}]")
            elif seen.faulty == seen.total and not seen.depth:
                fix = DatasetEdit(
                    f"dataset.remove_columns({quoted(seen.stored)})",
                    columns=[seen.stored],
                    note="to predict; training needs labels",
                )
                harmless = "every label is -1: an unlabelled split, harmless unless a loss is computed on it"
        elif contract.task == "ctc":
            if symbols := _alphabet_needed(seen, contract, valid.high):
                problem += (
                    f": its head has {valid.high:,} outputs (vocab_size), and the alphabet has {symbols:,} symbols"
                )
                head = f"model.lm_head = torch.nn.Linear(model.lm_head.in_features, {symbols}).to(model.lm_head.weight)"
                note = f"or load the model with vocab_size={symbols}, ignore_mismatched_sizes=True"
                fix = Code(f"import torch; {head}; model.config.vocab_size = {symbols}", note=note)
        elif contract.task in tasks.ONE_CLASS_PER_ROW and _are_codes(seen, valid.high):
            problem += ": the classes are stored as codes, and the loss takes numbers from 0"
            preamble = f"codes = sorted(set(dataset[{quoted(seen.stored)}])); "
            note = "use the same codes for each split"
            fix = MapColumn(seen.stored, f"codes.index({label})", preamble=preamble, note=note)
        elif contract.predicts_tokens and (story := beyond_the_table(seen, contract, valid.high)):
            problem, fix = f"{problem}: {story[0]}", story[1]
        elif contract.task in tasks.PREDICT_CLASSES and valid.high and (classes := _classes_needed(seen, valid.high)):
            enlarge = f"load the model with num_labels={classes}, ignore_mismatched_sizes=True"
            # A real class has a fair share of the rows.
            if seen.faulty > 1 and 3 * seen.faulty * classes > seen.total:
                size = "the default of two classes" if valid.high == 2 else counted(valid.high, "class")
                problem, fix = f"{problem}: its head has {size}, and the data has {classes:,}", Words(enlarge)
            else:
                fix = Steps([Words(f"if {classes - 1} is a class, {enlarge}; otherwise"), fix])
        return Advice(problem, fix, f"labels {valid}; {valid.source}", only_with_a_loss=harmless)

    def too_many_names(self, split: str, names: int, classes: int) -> Advice:
        """Word the finding for labels that are names, of which a split has more than the stated number of classes."""
        problem = f'"{split}" has {names:,} names of classes, and the number of labels was given as {classes:,}'
        return Advice(
            problem, Words(f"mend the rarest names, which are shown, or load the model with num_labels={names}")
        )

    def missing(self, columns: Iterable[str], contract: Contract) -> str | None:
        valid = contract.ranges.get("labels")
        if "labels" in columns and (valid.high is None if valid else not contract.measured):
            return "no label limit is known (--model, --num-labels or --vocab-size)"
        return None


def _classes_needed(seen: Seen, high: int) -> int | None:
    """Return the data's number of classes if the faulty labels count on from the head's, and None if they are stray."""
    values = sorted(seen.values)
    if not values or values[0] < high:
        return None
    # Only the lowest values and the highest are known, and rows that are sampled may lack some.
    span = values[min(len(values), 16) - 1] - high + 1
    dense, classes = span == 1 or (len(values) > 1 and span <= 2 * len(values)), int(values[-1]) + 1
    if classes > _MOST_CLASSES_ON_TRUST:  # So large a head needs rows enough to fill it. Tags are never so many.
        return classes if dense and not seen.depth and classes - high <= seen.faulty else None
    return classes if dense or (high == 2 and len(values) > 2) else None


def _are_codes(seen: Seen, high: int | None) -> bool:
    """Tell whether no row has a class of the head, although the head has room for all the labels that occur."""
    return seen.faulty == seen.total >= _MANY_ROWS and not seen.depth and 1 < len(seen.values) <= min(high or 0, 16)


def _alphabet_needed(seen: Seen, contract: Contract, high: int | None) -> int | None:
    """Return the size of a CTC alphabet that has the faulty labels, and None if they are stray."""
    if high is None or not seen.values or min(seen.values) < high:
        return None
    size, needed = contract.tokens.size or 0, int(max(seen.values)) + 1
    return size if needed <= size else needed if needed <= 2 * high and seen.faulty > 1 else _classes_needed(seen, high)
