"""The run's own batches and its evaluation, tried before step 1. The oracle is the same run without Sentinel."""

import functools

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf

from benchmarks.public_reports.scoring import with_fix
from benchmarks.public_reports.staging import Run, padding, seq2seq_padding, table
from hf_sentinel import Sentinel, SentinelError, preflight
from hf_sentinel.contract import Contract
from hf_sentinel.replay.trial import Result, Runner
from hf_sentinel.rules.failed_batch import MODEL, FailedBatch
from hf_sentinel.rules.setup.batch_fails import BatchFails
from tests.support import faults, tiny

EACH_EPOCH = {"eval_strategy": "epoch"}


def findings(run, folder):
    return preflight(run.trainer(folder)).findings


def only(run, folder, rule, severity="error"):
    [finding] = findings(run, folder)
    assert (finding.rule, finding.severity) == (rule, severity), finding
    return finding


def crashes(run, folder):
    with pytest.raises(Exception):  # noqa: B017
        run.trainer(folder).train()


def is_healthy(run, folder):
    report = preflight(trainer := run.trainer(folder))
    assert (report.findings, report.gaps) == ([], [])
    trainer.train()


def classified(change=lambda row, index: {}, count=16, **config):
    rows = [row | change(row, index) for index, row in enumerate(tiny.class_rows(count))]
    return Run(tiny.bert(**config), table(rows), padding())


def renamed(run, name):
    run.dataset = run.dataset.rename_column("labels", name)
    return run


def hot(row):
    return [int(row["labels"] == one) for one in range(tiny.CLASSES)]


def without_end_tokens():
    rows = [row | {name: row[name][:-1] for name in ("input_ids", "attention_mask")} for row in tiny.class_rows(16)]
    return Run(tiny.bart(hf.BartForSequenceClassification), table(rows), padding())


class Weighted(hf.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return inputs.pop("weight").mean() * super().compute_loss(model, inputs, *args, **kwargs)


def weighted():
    run = classified(lambda row, _: {"weight": 0.5, "note": "unused"})
    run.trainer_class = Weighted
    return run


def tokenized_by_the_collator():
    tokenizer = tiny.tokenizer()

    def collate(rows):
        batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        return {**batch, "labels": torch.tensor([row["label"] for row in rows])}

    return Run(tiny.bert(), table({"text": f"w{10 + at} w5", "label": at % 3} for at in range(16)), collate)


def unlabelled_text():
    return Run(tiny.gpt2(), table(tiny.causal_rows(16)).remove_columns("labels"), padding())


def batch_norm(rows, **arguments):
    stages = {"embedding_size": 4, "hidden_sizes": [4, 4], "depths": [1, 1], "layer_type": "basic"}
    model = tiny.build(hf.ResNetForImageClassification, hf.ResNetConfig(**stages, num_labels=tiny.CLASSES))
    pictures = np.random.default_rng(0).normal(size=(rows, 3, 8, 8)).astype(np.float32)
    return Run(model, [{"pixel_values": one, "labels": at % 3} for at, one in enumerate(pictures)], None, arguments)


def evaluated(metrics=None, **arguments):
    run = classified()
    run.arguments = EACH_EPOCH | arguments
    run.extra = {"eval_dataset": table(tiny.class_rows(8, seed=7)), "compute_metrics": metrics}
    return run


def two_evaluation_splits():
    run = evaluated(metric_for_best_model="loss")
    run.extra["eval_dataset"] = {"a": run.extra["eval_dataset"]}
    return run


SEVERAL = {"problem_type": "multi_label_classification"}
MENDED_BY_CODE = {
    "integer multi-hot": (lambda: classified(lambda row, _: {"labels": hot(row)}, **SEVERAL), "batch-fails", "floats"),
    "one-hot": (lambda: classified(lambda row, _: {"labels": hot(row)}), "batch-fails", "one-hot"),
    "one class for a multi-label model": (lambda: classified(**SEVERAL), "batch-fails", "one class"),
    "no end token": (without_end_tokens, "end-token-missing", "16 of 16 rows"),
    "labels under another name": (lambda: renamed(classified(), "category"), "labels-missing", '"category"'),
    "no labels for a language model": (unlabelled_text, "labels-missing", "no labels"),
    "a column for the loss": (weighted, "column-removed", '"weight"'),
    "a column for the collator": (tokenized_by_the_collator, "column-removed", '"text"'),
    "a last batch of one": (lambda: batch_norm(9), "batch-fails", "last batch"),
    "batches of one": (lambda: batch_norm(8, per_device_train_batch_size=1), "batch-fails", "batch of 1 row"),
    "the loss of a named split": (two_evaluation_splits, "metric-missing", "eval_a_loss"),
}


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("name", MENDED_BY_CODE)
def test_a_run_that_would_crash_is_told_why_and_the_fix_works(tmp_path, name):
    stage, rule, words = MENDED_BY_CODE[name]
    crashes(stage(), tmp_path)
    finding = only(stage(), tmp_path, rule)
    assert words in finding.message
    is_healthy(with_fix(stage(), finding.fix), tmp_path)


def as_tuples():
    return Run(tiny.bert(), torch.utils.data.TensorDataset(torch.arange(4, 68).view(16, 4), torch.arange(16) % 3), None)


MENDED_IN_WORDS = {
    "num_labels=1": lambda: classified(lambda _, index: {"labels": index / 13}),
    "tokenize the text": lambda: Run(tiny.bert(), tokenized_by_the_collator().dataset, padding()),
    "make each row a dict": as_tuples,
    "AutoModelForSequenceClassification": lambda: Run(tiny.bert(hf.BertModel), classified().dataset, padding()),
}


@pytest.mark.parametrize("advice", MENDED_IN_WORDS)
def test_a_beginners_mistake_is_named(tmp_path, advice):
    crashes(MENDED_IN_WORDS[advice](), tmp_path)
    (error,) = preflight(MENDED_IN_WORDS[advice]().trainer(tmp_path)).errors
    assert advice in error.fix


def test_a_column_of_text_is_named_if_the_collator_passes_without_it(tmp_path):
    def stage():
        rows = [{"input_ids": [5, 6 + at, 7], "labels": at % 3, "note": "w5"} for at in range(16)]
        return Run(tiny.bert(), table(rows), padding(), {"remove_unused_columns": False})

    crashes(stage(), tmp_path)
    with pytest.raises(SentinelError) as stopped:
        stage().trainer(tmp_path, Sentinel()).train()
    (error,) = stopped.value.report.errors
    assert error.fix == 'dataset = dataset.remove_columns(["note"])'
    is_healthy(with_fix(stage(), error.fix), tmp_path)


@pytest.mark.parametrize("mistaken", [lambda rows: datasets.DatasetDict(train=rows), datasets.Dataset.to_pandas])
def test_what_is_no_sequence_of_rows_is_named_by_its_type(tmp_path, mistaken):
    run = classified()
    run.dataset = mistaken(run.dataset)
    crashes(run, tmp_path)
    assert f"the {type(run.dataset).__name__} is indexed by name" in preflight(run.trainer(tmp_path)).gaps[0]
    with pytest.raises(SentinelError, match=f"the {type(run.dataset).__name__} is indexed by name"):
        run.trainer(tmp_path, Sentinel()).train()


class OfAFrame(hf.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset.to_dict("records"), 4, collate_fn=self.data_collator)


def test_a_frame_that_an_own_loader_reads_is_left_to_train(tmp_path):
    frame = pd.DataFrame(tiny.class_rows(8))
    trainer = tiny.trainer(tmp_path, tiny.bert(), frame, Sentinel(), collator=padding(), trainer_class=OfAFrame)
    assert trainer.train().global_step == 2


def test_a_model_with_a_loss_of_its_own_is_not_said_to_lack_one():
    class Passing(Runner):
        """The batch passes once its labels are left out."""

        def run(self, trial):
            return Result()

    failed = FailedBatch(split="train", stage=MODEL, error="", runner=Passing(), batch={"labels": np.zeros(4)}, rows=4)
    causes = [one.conclusion.problem for one in BatchFails().experiments(failed, Contract(model="Own"))]
    assert 'does not take "labels"' in causes[0] and not any("no loss" in cause for cause in causes)


def test_a_forward_that_is_patched_with_wraps_has_limits_of_its_own(tmp_path):
    run = classified(lambda row, _: {"labels": row["labels"] + 1})
    stock = run.model.forward
    run.model.forward = functools.wraps(stock)(lambda labels=None, **inputs: stock(labels=labels - 1, **inputs))
    assert run.trainer(tmp_path, Sentinel()).train().global_step == 4


def test_a_short_batch_that_the_run_never_meets_is_no_finding(tmp_path):
    is_healthy(batch_norm(9, dataloader_drop_last=True), tmp_path)
    is_healthy(batch_norm(10), tmp_path)


def test_a_failure_that_no_rule_knows_names_its_row_and_under_own_code_only_warns(tmp_path):
    rows = tiny.class_rows(4)
    faults.poisoned(rows[2])
    report = preflight(Run(faults.Classifier("raise"), table(rows), padding()).trainer(tmp_path))
    assert [(one.rule, one.severity, one.rows) for one in report.findings] == [("batch-fails", "warning", [2])]
    assert "first batch" in report.gaps[0]


def accuracy(output):
    return {"accuracy": (output.predictions.argmax(-1) == output.label_ids).mean()}


def test_a_best_metric_that_compute_metrics_does_not_return(tmp_path):
    crashes(evaluated(accuracy, metric_for_best_model="acuracy"), tmp_path)
    finding = only(evaluated(accuracy, metric_for_best_model="acuracy"), tmp_path, "metric-missing", "warning")
    is_healthy(with_fix(evaluated(accuracy, metric_for_best_model="acuracy"), finding.fix), tmp_path)
    only(evaluated(metric_for_best_model="f1"), tmp_path, "metric-missing")


@pytest.mark.parametrize(
    "metrics",
    [
        lambda found: {"score_2": 0.5} if len(found.label_ids) > 150 else {},
        lambda found: {f"score_{label}": 0.5 for label in set(found.label_ids.tolist())},
    ],
)
def test_a_best_metric_that_only_the_whole_split_gives_is_no_finding(tmp_path, metrics):
    run, rows = evaluated(metrics, metric_for_best_model="score_2"), tiny.class_rows(200, seed=7)
    run.extra["eval_dataset"] = table(row | {"labels": at // 90} for at, row in enumerate(rows))
    is_healthy(run, tmp_path)


def test_a_best_metric_that_a_callback_adds_is_no_finding(tmp_path):
    class Adds(hf.TrainerCallback):
        def on_evaluate(self, *_, metrics, **__):
            metrics["eval_f1"] = 1.0

    trainer = evaluated(metric_for_best_model="f1").trainer(tmp_path, Adds())
    assert not preflight(trainer).findings
    trainer.train()


def test_an_evaluation_without_labels_runs_and_so_only_warns(tmp_path):
    run = evaluated(accuracy)
    run.extra["eval_dataset"] = run.extra["eval_dataset"].remove_columns("labels")
    assert "eval_loss" in only(run, tmp_path, "labels-missing", "warning").message
    assert "eval_loss" not in run.trainer(tmp_path).evaluate()


def translated(metrics, **arguments):
    extra = {"eval_dataset": table(tiny.seq2seq_rows(8, seed=7)), "compute_metrics": metrics}
    rows, classes = table(tiny.seq2seq_rows(8)), (hf.Seq2SeqTrainer, hf.Seq2SeqTrainingArguments)
    return Run(tiny.t5(), rows, seq2seq_padding(), EACH_EPOCH | arguments, extra, *classes)


def decoding(*restored):
    tokenizer = tiny.tokenizer()

    def metrics(output):
        given = {"predictions": output.predictions, "labels": output.label_ids}
        given |= {name: np.where(given[name] == -100, tiny.PAD, given[name]) for name in restored}
        return {name: len(tokenizer.batch_decode(ids)) for name, ids in given.items()}

    return metrics


def test_generated_predictions_are_padded_only_where_their_lengths_can_differ(tmp_path):
    generates = {"predict_with_generate": True}
    careless = translated(decoding(), **generates)
    assert "labels that are padded" in only(careless, tmp_path, "ignore-index-decoded", "warning").message
    crashes(careless, tmp_path)
    is_healthy(translated(decoding("labels"), **generates, generation_max_length=16), tmp_path)
    longer = translated(decoding("labels"), **generates)
    assert "on predictions" in only(longer, tmp_path, "ignore-index-decoded", "warning").message
    is_healthy(translated(decoding("labels", "predictions"), **generates), tmp_path)


def test_metrics_that_take_a_tuple_for_the_logits(tmp_path):
    finding = only(translated(accuracy), tmp_path, "predictions-are-a-tuple", "warning")
    crashes(translated(accuracy), tmp_path)
    exec(finding.fix, {"trainer": (trainer := translated(accuracy).trainer(tmp_path))})
    trainer.train()


def test_the_trial_of_metrics_leaves_no_trace_and_says_nothing_of_a_failure_that_padding_does_not_explain(
    tmp_path, capfd
):
    calls = []

    def noisy(output):
        print("from the metrics")
        calls.append(output)
        (tmp_path / "predictions.txt").write_text("")

    def picky(output):
        raise ValueError("too few rows")

    assert not findings(evaluated(noisy), tmp_path) and not findings(evaluated(picky), tmp_path)
    assert not calls and not (tmp_path / "predictions.txt").exists()
    assert "from the metrics" not in "".join(capfd.readouterr())


def test_a_metric_of_the_evaluate_library_can_be_tried(tmp_path):
    import evaluate

    class Same(evaluate.Metric):
        def _info(self):
            features = datasets.Features(dict.fromkeys(["predictions", "references"], datasets.Value("int64")))
            return evaluate.MetricInfo(description="", citation="", features=features)

        def _compute(self, predictions, references):
            return {"same": np.equal(predictions, references).mean()}

    metric = Same(cache_dir=str(tmp_path))

    def metrics(output):
        return metric.compute(predictions=output.predictions.argmax(-1), references=output.label_ids)

    finding = only(evaluated(metrics, metric_for_best_model="f1"), tmp_path, "metric-missing", "warning")
    assert "eval_same" in finding.message


def choices(odd=()):
    rows = [
        {"input_ids": [[5 + at, 6 + option, 7] for option in range(5 if at in odd else 4)], "labels": at % 4}
        for at in range(80)
    ]
    return Run(tiny.bert(hf.BertForMultipleChoice), table(rows))


def test_the_row_with_another_number_of_choices_is_named(tmp_path):
    finding = only(choices(odd=[11, 70]), tmp_path, "odd-row-out")
    assert finding.rows == [11, 70] and "5 choices" in finding.message


def test_an_odd_row_is_sound_in_a_batch_of_its_own(tmp_path):
    run = choices(odd=[11])
    run.arguments = {"per_device_train_batch_size": 1}
    is_healthy(run, tmp_path)


def test_the_guard_names_the_odd_row_of_a_stream(tmp_path):
    rows = tiny.class_rows(16)
    rows[9]["input_ids"][1] = tiny.EOS
    run = Run(tiny.bart(hf.BartForSequenceClassification), table(rows).to_iterable_dataset(), padding())
    run.arguments = {"max_steps": 4}
    with pytest.raises(SentinelError) as stopped:
        run.trainer(tmp_path, Sentinel(preflight=False)).train()
    assert [(one.rule, one.rows) for one in stopped.value.report.errors] == [("odd-row-out", [9])]
