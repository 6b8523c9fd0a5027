"""No labels reach the model, so there is no loss.

Usually Trainer has removed their column, because it is not named `label` or `labels`. In an evaluation this is a
warning, and `compute_metrics` is never called.

Fix: rename the column to `labels`, or use a collator that makes labels from the inputs.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from hf_sentinel.data.batches import is_array
from hf_sentinel.data.columns import SPAN_COLUMNS
from hf_sentinel.messages import listed
from hf_sentinel.report.fixes import DatasetEdit, Setting, Words, quoted
from hf_sentinel.rules.kit import Advice, Change, Contract, Experiment, FailedBatch, SetupRule, tasks, with_columns
from hf_sentinel.rules.remedies import use_collator

_TELLING = ("label", "target", "class", "categor", "tag", "sentiment", "intent", "score", "rating")


class LabelsMissing(SetupRule):
    severity = "error"
    explained_by = ("column-removed",)

    def experiments(self, failed: FailedBatch, contract: Contract) -> Iterator[Experiment[Advice]]:
        batch = failed.batch
        if not failed.rows or "labels" in batch:
            return
        for name in failed.strangers:
            problem = f'the batches of "{failed.split}" have their labels in {quoted(name)}, so the model has no loss'
            advice = Advice(problem, Words(f'have the collator return "labels" in place of {quoted(name)}'))
            yield Experiment(Change(batch=partial(_as_labels, name)), advice)
        if rows := next((len(value) for value in batch.values() if is_array(value)), 0):
            zeros, advice = np.zeros(rows, np.int64), _where_they_are(failed.split, failed.removed(), contract)
            per_token = np.ones(np.shape(batch.get("input_ids", zeros[:, None])), int)
            for labels in (zeros, np.zeros((rows, failed.classes), np.float32), per_token):
                yield Experiment(with_columns(labels=labels), advice)
            yield Experiment(with_columns(**{name: batch.get(name, zeros) for name in SPAN_COLUMNS}), advice)

    def in_evaluation(self, split: str, expected: Sequence[str], given: Sequence[str]) -> Advice:
        """Word an evaluation without labels. Trainer takes `expected` for the labels, and a batch has `given`."""
        effect = f"it will have no {split}_loss, and compute_metrics will not be called"
        if "labels" in given and list(expected) != ["labels"]:
            looks_for = listed(map(quoted, expected)) or "none"
            problem = f'Trainer does not know that "labels" are the labels of "{split}" (it looks for {looks_for})'
            return Advice(f"{problem}, so {effect}", Setting("label_names", ["labels"]), certain=False)
        lacking = listed(quoted(name) for name in expected if name not in given) or "labels"
        fix = Words(f'prepare "{split}" as you do the training split, with its labels')
        return Advice(f'"{split}" has no {lacking}, so {effect}', fix, certain=False)


def _as_labels(column: str, batch: Mapping[str, object]) -> dict[str, object]:
    return {"labels" if name == column else name: value for name, value in batch.items()}


def _where_they_are(split: str, removed: Mapping[str, object], contract: Contract) -> Advice:
    """Guess where the labels are. `removed` has a row's values in the columns that Trainer removes."""
    problem, task = f'no labels reach the model in "{split}", so it has no loss', contract.task
    if task == "question-answering":
        return Advice(problem, Words(f"give each row {' and '.join(SPAN_COLUMNS)}, in tokens"))
    if column := _holder(removed, task):
        encode = f".class_encode_column({quoted(column)})" * isinstance(removed[column], str)
        fix = DatasetEdit(f'dataset{encode}.rename_column({quoted(column)}, "labels")', columns=[column])
        return Advice(f"{problem}: Trainer removes {quoted(column)}, which seems to hold them", fix)
    if task in ("causal-lm", "masked-lm"):
        return Advice(problem, use_collator("DataCollatorForLanguageModeling", f"mlm={task == 'masked-lm'}"))
    problem += f"; Trainer removes {listed(map(quoted, removed))}" if removed else ""
    if task == "seq2seq":
        return Advice(problem, Words("tokenize the targets too, with tokenizer(text, text_target=target)"))
    return Advice(problem, Words('store the targets in a column named "labels"'))


def _holder(removed: Mapping[str, object], task: str | None) -> str | None:
    """Return the column whose name and form fit the task's labels, if exactly one does."""
    per_row = task in (*tasks.ONE_CLASS_PER_ROW, "regression", "multiple-choice")
    fitting = [
        name for name, value in removed.items() if (isinstance(value, int | float | str) if per_row else _ids(value))
    ]
    telling = [name for name in fitting if name == "y" or any(word in name.lower() for word in _TELLING)]
    numbers = [name for name in telling if not isinstance(removed[name], str)]
    return next((found[0] for found in (numbers, telling) if len(found) == 1), None)


def _ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float)
