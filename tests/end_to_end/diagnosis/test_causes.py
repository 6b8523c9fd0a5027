"""The verdict names the real cause and no sound row, and what it advises makes the run finish."""

import json
import math
import os
import pickle
import random
import socket
import time

import pytest
import torch
import transformers as hf
from datasets import Dataset, load_from_disk

from hf_sentinel import Sentinel, diagnose
from hf_sentinel.diagnosis.divergence import Curve
from hf_sentinel.failure import Failure
from hf_sentinel.recording import formats, trust
from hf_sentinel.recording.folder import attempt_at
from hf_sentinel.supervisor.output import Clues
from tests.support import faults, innocent, tiny
from tests.support.crashes import (
    ForgetsInitialWeights,
    blamed,
    failed,
    finishes,
    names_no_row,
    settings_in,
    trainer_of,
    unguarded,
)
from tests.support.fake_cuda import TEXTS, FakeCuda
from tests.support.processes import in_child

pytestmark = [pytest.mark.trainer, pytest.mark.usefixtures("each_host")]
MOMENTS = {"crash": unguarded, "guard": lambda: Sentinel(preflight=False), "preflight": Sentinel}


@pytest.mark.parametrize(("seed", "rate"), [(0, 1), (2, 30)])
def test_divergence_shows_its_climb_and_blames_no_row(tmp_path, seed, rate):
    report = failed(tmp_path, innocent.diverging(seed, rate), Sentinel())
    assert names_no_row(report) and "diverged" in report.diagnosis.cause
    plain = trainer_of(tmp_path / "plain", innocent.diverging(seed, rate) | {"max_steps": 1})
    first = plain.train().training_loss
    shown = [line for line in report.diagnosis.evidence if line.startswith(("the loss at", "the gradient norm at"))]
    assert len(shown) == 2 and f"was {first:.3g}" in shown[0]
    assert finishes(tmp_path, innocent.diverging(seed, rate) | settings_in(report.diagnosis))


def test_divergence_is_told_from_the_record_where_the_weights_are_gone(tmp_path):
    report = failed(tmp_path, innocent.diverging(), Sentinel(snapshot_steps=0), ForgetsInitialWeights())
    assert names_no_row(report) and "diverged" in report.diagnosis.cause


@pytest.mark.parametrize(("label", "verdict"), [(math.inf, "bad-sample"), (1e4, "bad-update"), (1e30, "bad-update")])
def test_one_poisonous_row_in_a_sound_run_is_still_named(tmp_path, label, verdict):
    run = innocent.diverging(rate=0.02)
    run["rows"][30]["labels"] = label
    report = failed(tmp_path, run | {"trainer_class": tiny.InOrder}, unguarded())
    assert blamed(report.diagnosis) == (verdict, [30])


@pytest.mark.parametrize(
    "history",
    [
        [(2.3, 1.0), (1e-4, 1e-3), (1e-5, 1e-4), (1e-5, 1e-4), (1e-3, 0.1), (0.1, 1.0), (3.0, 8.0)],
        [(1e-9, 0.5), (1e-9, 0.4), (1e-6, 0.6), (1e-3, 0.5), (0.1, 0.7)],
        [(2.0, 1.0), (1.9, 1.1), (1.8, 0.9), (1e9, 1e6)],
        [(2.0, 1.0), (1.9, 1.1), (1.8, 0.9), (1e8, 4e4), (4e10, 5e10), (4e27, math.inf)],
        [(2.0, math.inf), (2.0, math.inf), (1.9, 1.0), (1.8, math.inf)],
    ],
    ids=[
        "back to where it began",
        "a loss around zero",
        "one leap",
        "a leap and its wake",
        "steps that a scaler skipped",
    ],
)
def test_these_curves_are_no_divergence(history):
    record = type("Recorded", (), {"history": dict(enumerate(history, 1))})
    assert not Curve(record, len(history) + 1).climbs


@pytest.mark.parametrize("size", [4, 1])
def test_a_batch_of_one_under_batch_norm_is_told_by_its_size(tmp_path, size):
    change = {"per_device_train_batch_size": size}
    report = failed(tmp_path, innocent.last_batch_of_one() | change, Sentinel(preflight=False))
    assert names_no_row(report) and "any batch of 1 row" in report.diagnosis.cause
    assert finishes(tmp_path, innocent.last_batch_of_one() | change | settings_in(report.diagnosis))


@pytest.mark.parametrize("accumulation", [1, 8])
def test_a_rare_branch_follows_the_random_state(tmp_path, accumulation):
    run = innocent.rare_branch() | {"gradient_accumulation_steps": accumulation}
    report = failed(tmp_path, run, Sentinel())
    assert names_no_row(report) and "random state" in report.diagnosis.cause
    assert "innocent.py" in report.diagnosis.next
    run["model"].risk = 0
    assert finishes(tmp_path, run | {"max_steps": report.diagnosis.step + 1})


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_mask_token_without_a_resize_is_the_collators(tmp_path, moment):
    run = innocent.mask_token_added()
    report = failed(tmp_path, run, MOMENTS[moment]())
    assert names_no_row(report) and "collator" in str(report)
    advice = report.diagnosis.next if report.diagnosis else report.errors[0].fix
    exec(advice, {"model": run["model"], "tokenizer": run["collator"].tokenizer})
    assert finishes(tmp_path, run)


class MasksOnlyInCompany(hf.DataCollatorForLanguageModeling):
    """One draw of a random collator: the bad id is a label in the batch, and an input when its row is alone."""

    def __call__(self, rows):
        batch = super().__call__(rows)
        ids = self.tokenizer.pad(rows, return_tensors="pt")["input_ids"]
        masked = (ids > tiny.VOCAB) & (len(rows) > 1)
        batch["input_ids"] = ids.masked_fill(masked, tiny.VOCAB)
        batch["labels"] = ids.where(masked | (ids == tiny.EOS), -100)
        return batch


@pytest.mark.parametrize(("moment", "moved"), [("crash", False), ("guard", False), ("guard", True)])
def test_a_bad_id_behind_a_masking_collator_is_still_the_rows(tmp_path, moment, moved):
    run = innocent.mask_token_added()
    run["collator"] = MasksOnlyInCompany(run["collator"].tokenizer) if moved else run["collator"]
    run["model"].resize_token_embeddings(tiny.VOCAB + 1, mean_resizing=False)
    faults.poisoned(run["rows"][30], tiny.VOCAB + 5)
    assert blamed(failed(tmp_path, run, MOMENTS[moment]()).diagnosis) == ("bad-sample", [30])


@pytest.mark.parametrize("moment", ["crash", "guard"])
def test_a_value_that_the_collator_works_out_from_a_row_is_that_rows(tmp_path, moment):
    pad = hf.DataCollatorWithPadding(tiny.tokenizer())

    def counts_from_zero(rows):
        return pad([row | {"labels": row["labels"] - 1} for row in rows])

    rows = [row | {"labels": row["labels"] + 1} for row in tiny.class_rows()]
    rows[30]["labels"] = 0
    run = {"model": tiny.bert(), "rows": rows, "collator": counts_from_zero, "trainer_class": tiny.InOrder}
    assert blamed(failed(tmp_path, run, MOMENTS[moment]()).diagnosis) == ("bad-sample", [30])


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_collator_that_goes_wrong_after_some_calls_is_named(tmp_path, moment):
    run = innocent.collator_wears_out()
    report = failed(tmp_path, run, MOMENTS[moment]())
    assert names_no_row(report) and "mend the collator" in str(report)
    assert finishes(tmp_path, run | {"collator": run["collator"].pad})


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.sampled(one_in=2)
def test_an_index_that_does_not_identify_its_content_is_not_given(tmp_path, moment):
    rows = tiny.class_rows()
    faults.poisoned(rows[30], tiny.VOCAB + 7)
    run = {"model": tiny.bert(), "collator": hf.DataCollatorWithPadding(tiny.tokenizer()), "max_steps": 100}
    report = failed(tmp_path, run | {"rows": innocent.DrawsAtRandom(rows)}, MOMENTS[moment]())
    assert blamed(report.diagnosis) == ("bad-sample", []) and report.bad_rows("train") == []
    assert "no index identifies it" in report.diagnosis.cause
    assert "<107>" in report.errors[0].examples[0].excerpt
    sound = [row for row in rows if 107 not in row["input_ids"]]
    assert finishes(tmp_path, run | {"rows": innocent.DrawsAtRandom(sound), "max_steps": 20})


def test_an_augmented_row_keeps_its_index(tmp_path):
    class Augments(innocent.DrawsAtRandom):
        def __getitem__(self, index):
            return self.rows[index] | {"input_ids": [random.randrange(4, 50), *self.rows[index]["input_ids"][1:]]}

    rows = tiny.class_rows()
    faults.poisoned(rows[30]), faults.poisoned(rows[5])
    run = {"model": faults.Classifier("raise"), "collator": hf.DataCollatorWithPadding(tiny.tokenizer())}
    assert blamed(failed(tmp_path, run | {"rows": Augments(rows)}, Sentinel()).diagnosis) == ("bad-sample", [5, 30])


def with_four_holders(count):
    rows, holders = tiny.class_rows(count), [13, 90, 151, 199]
    for position, number in enumerate(holders):
        faults.poisoned(rows[number], position=position)
    return Dataset.from_list(rows), holders


def test_one_crash_finds_every_row_with_the_value(tmp_path):
    dataset, holders = with_four_holders(200)
    run = {"model": faults.Classifier("raise"), "collator": hf.DataCollatorWithPadding(tiny.tokenizer())}
    report = failed(tmp_path, run | {"rows": dataset}, Sentinel())
    assert blamed(report.diagnosis) == ("bad-sample", holders)
    exec(report.errors[0].fix, scope := {"dataset": dataset})
    assert finishes(tmp_path, run | {"rows": scope["dataset"]})


def test_diagnose_finds_them_all_in_a_dataset_on_disk(tmp_path):
    dataset, holders = with_four_holders(200)
    dataset.save_to_disk(tmp_path / "data")
    backwards = load_from_disk(tmp_path / "data").select(range(199, -1, -1))
    run = {"model": faults.Classifier("raise"), "collator": hf.DataCollatorWithPadding(tiny.tokenizer())}
    with pytest.raises(RuntimeError):
        trainer_of(tmp_path, run | {"rows": backwards}, unguarded(diagnose=False)).train()
    assert blamed(diagnose(tmp_path).diagnosis) == ("bad-sample", sorted(199 - number for number in holders))


def test_rows_that_hold_the_value_and_pass_are_not_named(tmp_path):
    class FailsOnThird(faults.Classifier):
        def forward(self, input_ids, attention_mask=None, labels=None):
            if (input_ids[:, 2] == faults.POISON).any():
                raise RuntimeError("not in the third place")
            return super().forward(input_ids, attention_mask, labels)

    run = {"model": FailsOnThird(), "collator": hf.DataCollatorWithPadding(tiny.tokenizer())}
    report = failed(tmp_path, run | {"rows": with_four_holders(200)[0]}, Sentinel())
    assert blamed(report.diagnosis) == ("bad-sample", [151])


def only_in_this_process(after=lambda inputs: inputs):
    """A trainer whose loss needs something that no other process has, as it might need a GPU."""
    home = os.getpid()

    class AtHome(hf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            if os.getpid() != home:
                raise RuntimeError("mat1 and mat2 must have the same dtype")
            return super().compute_loss(model, after(inputs), **kwargs)

        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    return AtHome


def asserting(folder, rows, trainer_class=tiny.InOrder, **fault):
    trainer = tiny.trainer(folder, tiny.bert(), rows, unguarded(), trainer_class=trainer_class)
    with FakeCuda(trainer.model, **fault), pytest.raises(RuntimeError):
        trainer.train()
    return diagnose(folder).diagnosis


@pytest.mark.parametrize("step", [1, 11])
def test_a_replay_that_cannot_run_decides_nothing(tmp_path, step):
    diagnosis = asserting(tmp_path, tiny.class_rows(), only_in_this_process(), corrupt_at=step)
    assert blamed(diagnosis) == ("inconclusive", [])
    assert any("decides nothing" in line and "same dtype" in line for line in diagnosis.evidence)


@pytest.mark.parametrize("number", [2, 42])
def test_without_a_replay_a_broken_rule_names_its_row_after_an_assert(tmp_path, number):
    rows = tiny.class_rows()
    rows[number]["labels"] = 7
    assert blamed(asserting(tmp_path, rows, only_in_this_process())) == ("bad-sample", [number])


def test_a_value_that_own_code_has_let_through_is_no_cause_of_an_assert(tmp_path):
    rows = tiny.class_rows()
    rows[5]["labels"] = rows[41]["labels"] = 9
    rows[42]["labels"] = 7

    def remapped(inputs):
        return {**inputs, "labels": inputs["labels"].masked_fill(inputs["labels"] == 9, 0)}

    assert blamed(asserting(tmp_path, rows, only_in_this_process(remapped))) == ("bad-sample", [42])


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: misaligned address",
        "CUDA error: an illegal instruction was encountered",
        "CUDA error: uncorrectable ECC error encountered",
        "GET was unable to find an engine to execute this computation",
        "NCCL error in: ProcessGroupNCCL.cpp:1970, unhandled cuda error\nncclUnhandledCudaError: Call to CUDA failed.",
        *TEXTS.values(),
    ],
)
def test_every_face_of_an_assert_is_known(text):
    assert Failure.of(RuntimeError(text)).kind == "device"


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize(
    "text", ["CUDA error: uncorrectable ECC error encountered", "CUDA error: uncorrectable NVLink error detected"]
)
def test_an_uncorrectable_error_is_the_machines_even_beside_a_bad_row(tmp_path, text):
    rows = tiny.class_rows()
    rows[9]["labels"] = 7
    diagnosis = asserting(tmp_path, rows, text=text)
    assert (*blamed(diagnosis), diagnosis.suspects, diagnosis.probes) == ("bad-machine", [], [], 0)
    assert socket.gethostname() in diagnosis.cause


@pytest.mark.slow
def test_a_watchdog_that_aborts_for_an_uncorrectable_error_is_read_from_stderr(tmp_path):
    def train():
        fault = faults.DiesOnce(3, "abort", tmp_path / "struck")
        tiny.trainer(tmp_path, tiny.bert(), tiny.class_rows(), unguarded(), fault).train()

    in_child(train)
    clues = Clues()
    clues.feed(b"watchdog thread terminated with exception: CUDA error: uncorrectable ECC error encountered\n")
    (attempt_at(tmp_path) / "rank-0" / formats.EXIT).write_text(json.dumps({"hardware": clues.hardware}))
    assert blamed(diagnose(tmp_path).diagnosis) == ("bad-machine", [])


def test_an_allocation_that_fails_on_clean_data_is_lack_of_memory(tmp_path):
    diagnosis = asserting(tmp_path, tiny.class_rows(), corrupt_at=3, text="allocation")
    assert blamed(diagnosis) == ("out-of-memory", []) and diagnosis.probes


@pytest.mark.parametrize("supervised", [False, True])
@pytest.mark.slow
def test_an_assert_that_ends_in_a_librarys_exit_is_found(tmp_path, supervised):
    def train():
        rows = tiny.causal_rows()
        faults.poisoned(rows[30], tiny.VOCAB)
        trainer = tiny.trainer(tmp_path, tiny.gpt2(), rows, unguarded())
        with FakeCuda(trainer.model, late=1, abort="exit"):
            trainer.train()

    assert in_child(train) == 1
    if supervised:  # It has read the assert's lines.
        seen = {"description": "exit code 1", "asserts": ["device assert `srcIndex < srcSelectDimSize`"]}
        (attempt_at(tmp_path) / "rank-0" / formats.EXIT).write_text(json.dumps(seen))
    diagnosis = diagnose(tmp_path).diagnosis
    assert (*blamed(diagnosis), diagnosis.device_lost) == ("bad-sample", [30], supervised)


@pytest.mark.slow
def test_a_slow_step_is_not_taken_for_a_hang(tmp_path, monkeypatch):
    class Slow(faults.Classifier):
        def forward(self, input_ids, attention_mask=None, labels=None):
            time.sleep(0.25)
            return super().forward(input_ids, attention_mask, labels)

    stalls = faults.DiesOnce(2, "kill", tmp_path / "struck")
    in_child(lambda: tiny.trainer(tmp_path, Slow(), tiny.class_rows(), unguarded(), stalls).train())
    (attempt_at(tmp_path) / "rank-0" / formats.EXIT).write_text(json.dumps({"hung": True}))
    monkeypatch.setattr("hf_sentinel.runners.recorded.replay._SLACK_SECONDS", 0.1)
    assert blamed(diagnose(tmp_path).diagnosis) == ("not-reproduced", [])


@pytest.mark.parametrize(("differences", "verdict"), [([], "not-reproduced"), (["it was compiled"], "inconclusive")])
def test_what_a_replay_could_not_match_counts_against_an_acquittal(tmp_path, differences, verdict):
    trainer = tiny.trainer(tmp_path, tiny.bert(), tiny.class_rows(), unguarded(diagnose=False))
    with FakeCuda(trainer.model, corrupt_at=2), pytest.raises(RuntimeError):
        trainer.train()
    path = next(tmp_path.rglob(formats.CAPSULE))
    capsule = pickle.loads(trust.opened(path.read_bytes())[0])
    capsule.differences = differences
    path.write_bytes(trust.signed(pickle.dumps(capsule)))
    diagnosis = diagnose(tmp_path).diagnosis
    assert diagnosis.verdict == verdict and all(text in diagnosis.evidence[-1] for text in differences)


def test_a_defect_of_every_row_is_the_datas(tmp_path):
    rows = [tiny.overlong(row) for row in tiny.causal_rows(16)]
    report = failed(tmp_path, {"model": tiny.gpt2(), "rows": rows}, unguarded())
    assert names_no_row(report) and report.diagnosis.cause.startswith("every row that was tried")


def test_the_report_quotes_the_whole_error_and_keeps_the_preflights_warnings(tmp_path):
    class Explodes(hf.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            raise TypeError("Decoder(\n  (layers): List()\n) got multiple values for keyword argument 'input_ids'")

    rows = tiny.causal_rows()
    rows[3]["labels"] = [-100] * len(rows[3]["labels"])
    trainer = tiny.trainer(tmp_path, tiny.gpt2(), rows, Sentinel(), Explodes())
    with pytest.raises(TypeError):
        trainer.train()
    report = diagnose(tmp_path)
    assert report.diagnosis.failure.endswith("got multiple values for keyword argument 'input_ids'")
    assert [(finding.rule, finding.rows) for finding in report.findings] == [("no-supervised-token", [3])]
