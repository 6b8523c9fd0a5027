"""The first or the last batch of a split fails in the model, for a reason that no other rule covers.

Usual causes are labels that do not suit the head, an unexpected column, and the wrong PEFT `task_type`. The batch is
tried without the model's weights. If no cause is found and the real run might still pass, this is a warning.

Fix: the finding gives the change that made the batch pass, or else the error.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from hf_sentinel.contract import Contract, tasks
from hf_sentinel.data.batches import is_array, squeezed, twice
from hf_sentinel.data.columns import FEATURE_COLUMNS
from hf_sentinel.messages import counted, listed
from hf_sentinel.replay.trial import Trial
from hf_sentinel.report.fixes import DatasetEdit, Fix, MapColumn, Setting, Words, cell, quoted
from hf_sentinel.rules.kit import Advice, Change, Experiment, FailedBatch, SetupRule, with_columns, without_columns

_Cures = Iterator[tuple[Change, str, Fix]]
"""Each change to try comes with the cause that it would prove, and with the fix."""
DROP_LAST = Setting("dataloader_drop_last", True)
_TO_CLASSIFY = "load the model with the class for your task, such as AutoModelFor"


class BatchFails(SetupRule):
    """Changes one thing at a time until the batch passes on the model without its weights.

    Where nothing helps, `preflighting.trials.batches` names the rows that fail alone, or without which the batch
    passes.
    """

    severity = "error"
    explained_by = ("column-removed", "labels-missing")

    def experiments(self, failed: FailedBatch, contract: Contract) -> Iterator[Experiment[Advice]]:
        for cures in (_a_head, _other_labels, _other_columns, _other_settings) if failed.rows else ():
            for change, cause, fix in cures(failed, contract):
                problem = f'the first batch of "{failed.split}" fails: {cause} ({failed.error})'
                yield Experiment(change, Advice(problem, fix))

    def short_batch(self, error: str, split: str, rows: int) -> Advice:
        problem = f'the last batch of "{split}" has only {counted(rows, "row")}, and fails where a full one passes'
        return Advice(f"{problem} ({error})", DROP_LAST)

    def unexplained(self, error: str, split: str, named: int, alone: bool) -> Advice:
        """Word a failure that no experiment cures. `named` rows are to blame, `alone` or beside the others."""
        fix = "mend what the error names"
        if not named:
            how = "each of its rows fails alone too" if alone else "its rows pass alone, so look at the collator"
            return Advice(f'the first batch of "{split}" fails where a sound one passes ({error}); {how}', Words(fix))
        how = "alone, where the others pass" if alone else "beside the others, which pass together"
        problem = f'the first batch of "{split}" has {counted(named, "row")} on which the step fails {how} ({error})'
        return Advice(problem, Words(f"{fix}; later batches may hold more such rows"))


def _a_head(failed: FailedBatch, contract: Contract) -> _Cures:
    is_bare = not (contract.own_code or contract.task) and "labels" not in failed.arguments
    if is_bare and ("labels" in failed.batch or "labels" in failed.removed()):
        known = without_columns(failed.strangers)
        if failed.runner.run(Trial((), known)).failed:  # Otherwise it has a loss of its own, and a column is at fault.
            cause = f"{contract.model} takes no labels, and gives no loss"
            yield known._replace(model=_with_a_loss), cause, Words(f"{_TO_CLASSIFY}SequenceClassification")


def _with_a_loss(model: Any) -> Any:
    """Return a context in which the sum of the model's first output stands in for a loss."""
    return model.register_forward_hook(lambda _, __, output: {"loss": output[0].sum()})


def _other_labels(failed: FailedBatch, _: Contract) -> _Cures:
    labels, tokens, task = failed.batch.get("labels"), np.shape(failed.batch.get("input_ids", ())), failed.task
    if labels is None or not is_array(labels, "iufb"):
        return
    rows, several, label = len(labels), task == "multi-label-classification", cell(failed.labels)
    one_each = with_columns(labels=np.zeros(rows, np.int64))
    flags = with_columns(labels=np.zeros(shape := (rows, failed.classes), np.float32))

    def as_floats(values: str) -> Fix:
        mapped = f'dataset.map(lambda row: {{"hot": [{values}]}}, remove_columns={quoted(failed.labels)})'
        return DatasetEdit(f'{mapped}.rename_column("hot", "labels")', columns=[failed.labels])

    if task in (*tasks.PREDICT_TOKENS, "token-classification") and labels.ndim == 1:
        cause = "each row has one label, and this head takes one for each token"
        fix = Words("to classify rows, load the model with AutoModelForSequenceClassification")
        yield with_columns(labels=np.ones(tokens or (rows, 1), np.int64)), cause, fix
    elif several and labels.ndim == 1:
        cause = "each row has one class, and the model is set up for several"
        yield flags, cause, Setting("problem_type", "single_label_classification", "model.config")
    elif (several or task in (*tasks.ONE_CLASS_PER_ROW, "regression")) and labels.ndim == 2:
        are_flags, width = bool(np.isin(labels, (0, 1)).all()), labels.shape[1]
        if labels.shape == tokens and labels.shape != shape:
            cause = "each token has a label, and this head takes one for each row"
            yield flags if several else one_each, cause, Words(f"{_TO_CLASSIFY}TokenClassification")
        elif labels.shape != shape and (labels.dtype.kind == "f" or (are_flags and width > 2)):
            fix = Words(f"load the model with num_labels={width}, ignore_mismatched_sizes=True, and store floats")
            yield flags, f"each row has {width} labels, and the head has another number of outputs", fix
        elif labels.shape != shape or not are_flags:
            cause = f"the labels list class numbers, and the loss takes a multi-hot vector of {failed.classes} floats"
            yield flags, cause, as_floats(f"float(k in {label}) for k in range({failed.classes})")
        else:
            if not several and (labels.sum(1) == 1).all():
                cause = "the labels are one-hot, and the loss takes the number of the class"
                yield one_each, cause, MapColumn(failed.labels, f"list({label}).index(1)")
            cause = "the multi-hot labels are integers, and the loss takes floats"
            yield flags, cause, as_floats(f"float(v) for v in {label}")


def _other_columns(failed: FailedBatch, _: Contract) -> _Cures:
    batch, strangers = dict(failed.batch), failed.strangers if failed.faithful else []
    for columns in [*([name] for name in strangers), *[strangers] * (len(strangers) > 1)]:
        names = listed(map(quoted, columns))
        fix = Words(f"leave {names} out of the batch: remove that from the dataset, or from what the collator returns")
        yield without_columns(columns), f"the model does not take {names}", fix
    if names := listed(quoted(name) for name, value in squeezed(batch).items() if value is not batch[name]):
        cause = f'{names} have an extra dimension, as return_tensors="pt" gives to a single text'
        yield Change(batch=squeezed), cause, Words(f"leave out return_tensors, or take [0] of {names} in each row")
    for name in FEATURE_COLUMNS:
        if is_array(batch.get(name)) and batch[name].dtype != np.float32:
            change = with_columns(**{name: batch[name].astype(np.float32)})
            yield change, f"{quoted(name)} is not float32", Words(f"make {quoted(name)} a torch.float32 tensor")


def _other_settings(failed: FailedBatch, _: Contract) -> _Cures:
    if failed.peft_class:
        cause = f"PEFT's task_type has wrapped the model in {failed.peft_class}, whose arguments it does not take"
        fix = Words("leave task_type out of the PEFT config, and give TrainingArguments label_names=['labels']")
        yield Change(model=_without_a_task_type), cause, fix
    size = f"per_device_{failed.split.partition('_')[0]}_batch_size"
    cause = f"the model fails on a batch of {counted(failed.rows, 'row')}, and passes on more"
    yield Change(batch=twice), cause, Setting(size, 2 * failed.rows, also=DROP_LAST)


@contextmanager
def _without_a_task_type(model: Any) -> Iterator[None]:
    wrapper, model.__class__ = type(model), sys.modules["peft"].PeftModel
    try:
        yield
    finally:
        model.__class__ = wrapper
