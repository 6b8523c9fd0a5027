"""A healthy run is untouched, and a bad batch stops it cleanly."""

import gc
import multiprocessing
import random
import shutil
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import transformers as hf
from datasets import Dataset

from hf_sentinel import InputError, Sentinel, SentinelError, diagnose, preflight
from tests.support import tiny
from tests.support.processes import in_child
from tests.support.runs import stopped, stream_of, with_bad_id

pytestmark = pytest.mark.trainer
BY_LENGTH = {"group_by_length": True} if hf.__version__ < "5" else {"train_sampling_strategy": "group_by_length"}
GLOBAL_GENERATOR = random.Random()


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"gradient_accumulation_steps": 5},
        {"remove_unused_columns": False},
        {"dataloader_num_workers": 2},
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
        {"bf16": True, "neftune_noise_alpha": 5.0, "label_smoothing_factor": 0.1},
        {"max_grad_norm": 0.0, "optim": "sgd"},
        BY_LENGTH,
    ],
    ids=lambda arguments: "+".join(arguments) or "plain",
)
def test_a_healthy_run_is_bit_identical(tmp_path, arguments, caplog):
    outcomes = []
    for callbacks in ([], [Sentinel()]):
        extra = {"eval_dataset": Dataset.from_list(tiny.causal_rows(8, seed=1))}
        trainer = tiny.trainer(
            tmp_path,
            tiny.gpt2(),
            tiny.causal_rows(),
            *callbacks,
            extra=extra,
            num_train_epochs=2,
            eval_strategy="epoch",
            **arguments,
        )
        trainer.train()
        outcomes.append(tiny.outcome(trainer))
    assert outcomes[0] == outcomes[1]
    start, learnt, saved, look = [r.getMessage() for r in caplog.records if r.name == "hf_sentinel"]
    assert (start, look) == ("no errors in 56 rows, checked against GPT2LMHeadModel (causal-lm)", "look at: nothing")
    assert learnt.startswith("learnt:") and saved.startswith("saved:")
    assert diagnose(tmp_path).status == "finished"
    assert not list(tmp_path.glob("_sentinel/*/*/ring.bin"))


class Augmented(torch.utils.data.Dataset):
    """Draws from every kind of generator, and counts its calls."""

    def __init__(self):
        self.rows, self.own, self.calls = tiny.causal_rows(), np.random.default_rng(0), 0
        GLOBAL_GENERATOR.seed(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.calls += 1
        draws = int(self.own.integers(50)) + GLOBAL_GENERATOR.randrange(9) + random.randrange(9) + self.calls % 7
        return {"input_ids": [4 + draws, *self.rows[index]["input_ids"]]}


def test_random_datasets_and_collators_draw_the_same_numbers(tmp_path):
    outcomes = []
    for callbacks in ([], [Sentinel()]):
        collator = hf.DataCollatorForLanguageModeling(tiny.tokenizer(mask_token="<unk>"), seed=3)
        trainer = tiny.trainer(tmp_path, tiny.bert(hf.BertForMaskedLM), Augmented(), *callbacks, collator=collator)
        trainer.train()
        outcomes.append(tiny.outcome(trainer))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("as_stream", [False, True])
def test_a_resumed_run_is_bit_identical(tmp_path, as_stream):
    outcomes = []
    for name, callbacks in (("plain", []), ("watched", [Sentinel()])):
        for resume in (None, str(tmp_path / name / "checkpoint-5")):
            rows = stream_of(tiny.causal_rows()) if as_stream else tiny.causal_rows()
            trainer = tiny.trainer(
                tmp_path / name, tiny.gpt2(), rows, *callbacks, max_steps=16, save_strategy="steps", save_steps=5
            )
            trainer.train(resume)
        outcomes.append(tiny.outcome(trainer))
    assert outcomes[0] == outcomes[1]


def test_the_preflight_stops_before_step_one_and_names_every_row(tmp_path):
    trainer = tiny.trainer(tmp_path, tiny.gpt2(), with_bad_id(tiny.causal_rows(), 7, 30), Sentinel())
    report = stopped(trainer)
    assert (report.bad_rows(), report.diagnosis, trainer.state.global_step) == ([7, 30], None, 0)
    assert diagnose(tmp_path).to_dict() == report.to_dict() and not any(tmp_path.iterdir())
    assert diagnose(tmp_path).bad_rows() == [7, 30]


@pytest.mark.parametrize(
    "arguments",
    [{}, {"gradient_accumulation_steps": 3}, {"dataloader_num_workers": 2}, BY_LENGTH],
    ids=lambda arguments: "+".join(arguments) or "plain",
)
def test_the_guard_names_the_true_row_and_the_model_never_sees_it(tmp_path, arguments):
    rows = tiny.causal_rows()
    rows[30] = tiny.overlong(rows[30])
    report = stopped(tiny.trainer(tmp_path, tiny.gpt2(), rows, Sentinel(preflight=False), **arguments))
    assert (report.diagnosis.verdict, report.diagnosis.rows, report.findings[0].rule) == (
        "bad-sample",
        [30],
        "sequence-too-long",
    )


def test_a_stream_is_guarded_by_position(tmp_path):
    rows = stream_of(with_bad_id(tiny.causal_rows(), 21))
    diagnosis = stopped(tiny.trainer(tmp_path, tiny.gpt2(), rows, Sentinel(preflight=False), max_steps=12)).diagnosis
    assert (diagnosis.rows, diagnosis.step, diagnosis.epoch, diagnosis.position) == ([21], 6, 0, 2)


class BreaksOnce:
    """A collator that spoils its nth batch, so that the same data can be resumed on."""

    def __init__(self, nth):
        self.nth, self.calls, self.collate = nth, 0, hf.DataCollatorForSeq2Seq(tiny.tokenizer())

    def __call__(self, rows):
        batch, self.calls = self.collate(rows), self.calls + 1
        batch["input_ids"][0, 0] += tiny.VOCAB * (self.calls == self.nth)
        return batch


@pytest.mark.parametrize("step", [6, 13], ids=["mid-epoch", "first of an epoch"])
def test_the_checkpoint_of_a_stop_resumes_to_the_same_weights(tmp_path, step):
    settings = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 4, "save_total_limit": 1}
    straight = tiny.trainer(tmp_path / "straight", tiny.gpt2(), tiny.causal_rows(), **settings)
    straight.train()
    expected = tiny.outcome(straight)[0]
    settings["save_steps"] = 7 if step == 13 else 4
    broken = tiny.trainer(
        tmp_path, tiny.gpt2(), tiny.causal_rows(), Sentinel(preflight=False), collator=BreaksOnce(step), **settings
    )
    diagnosis = stopped(broken).diagnosis
    assert (diagnosis.verdict, diagnosis.rows, diagnosis.step) == ("bad-setup", [], step)
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {
        f"checkpoint-{settings['save_steps']}",
        f"checkpoint-{step - 1}",
    }
    resumed = tiny.trainer(tmp_path, tiny.gpt2(), tiny.causal_rows(), Sentinel(), **settings)
    resumed.train(resume_from_checkpoint=True)
    assert tiny.outcome(resumed)[0] == expected


def test_a_stop_never_overwrites_a_checkpoint(tmp_path):
    (tmp_path / "checkpoint-5").mkdir()
    rows = stream_of(with_bad_id(tiny.causal_rows(), 21))
    report = stopped(tiny.trainer(tmp_path, tiny.gpt2(), rows, Sentinel(preflight=False), max_steps=12))
    assert not list((tmp_path / "checkpoint-5").iterdir())
    assert "_sentinel" in report.diagnosis.checkpoint


def test_a_pad_token_added_without_a_resize_is_one_finding_whose_fix_works(tmp_path):
    tokenizer, model = tiny.tokenizer(), tiny.gpt2()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})

    def make(**arguments):
        return tiny.trainer(
            tmp_path, model, tiny.causal_rows(), Sentinel(), collator=hf.DataCollatorForSeq2Seq(tokenizer), **arguments
        )

    assert [(f.rule, f.severity) for f in preflight(make(per_device_train_batch_size=1)).findings] == [
        ("pad-token-out-of-vocab", "warning")
    ]
    (finding,) = stopped(make()).findings
    assert (finding.rule, finding.rows) == ("pad-token-out-of-vocab", [])
    exec(finding.fix, {"model": model, "tokenizer": tokenizer})
    assert make().train().global_step == 12


def test_evaluate_and_predict_are_guarded(tmp_path):
    trainer = tiny.trainer(tmp_path, tiny.gpt2(), tiny.causal_rows(), Sentinel())
    bad = Dataset.from_list(with_bad_id(tiny.causal_rows(12), 9))
    for call, split in (
        (trainer.evaluate, "eval"),
        (trainer.predict, "test"),
        (lambda d: trainer.evaluate({"news": d}), "eval_news"),
    ):
        with pytest.raises(SentinelError) as caught:
            call(bad)
        assert (caught.value.report.diagnosis.split, caught.value.report.diagnosis.rows) == (split, [9])


@pytest.mark.parametrize("scheduled", [False, True])
def test_an_unlabelled_split_stops_only_a_run_that_evaluates_it(tmp_path, scheduled):
    unlabelled = Dataset.from_list([row | {"labels": -1} for row in tiny.class_rows(8)])
    strategy = "epoch" if scheduled else "no"
    trainer = tiny.trainer(
        tmp_path, tiny.bert(), tiny.class_rows(), Sentinel(), extra={"eval_dataset": unlabelled}, eval_strategy=strategy
    )
    assert preflight(trainer).ok != scheduled
    assert stopped(trainer).bad_rows("eval") == list(range(8)) if scheduled else trainer.train().global_step == 12


def test_a_callback_added_late_works_and_every_patch_is_undone(tmp_path):
    trainer = tiny.trainer(
        tmp_path,
        tiny.gpt2(),
        with_bad_id(tiny.causal_rows(), 3),
        dataloader_num_workers=1,
        dataloader_persistent_workers=True,
    )
    trainer.add_callback(Sentinel(preflight=False))
    rows = None
    try:  # `pytest.raises` would keep the trainer in a cycle with the traceback.
        trainer.train()
    except SentinelError as error:
        rows = error.report.diagnosis.rows
    assert rows == [3]
    assert not [
        name
        for owner in (trainer, trainer.accelerator)
        for name, value in vars(owner).items()
        if hasattr(value, "sentinel_original")
    ]
    del trainer
    gc.collect()
    assert not multiprocessing.active_children()


class OwnLoader(hf.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, 4, shuffle=True, collate_fn=self.data_collator)


def test_a_subclass_with_its_own_loader_still_gets_true_rows(tmp_path):
    trainer = tiny.trainer(
        tmp_path, tiny.gpt2(), with_bad_id(tiny.causal_rows(), 17), Sentinel(preflight=False), trainer_class=OwnLoader
    )
    assert stopped(trainer).diagnosis.rows == [17]


def test_a_trainer_with_other_internals_gets_one_warning_and_the_preflight(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("hf_sentinel.trainers.entry_points._NEEDED", ("a_method_that_was_renamed",))
    sentinel = Sentinel()
    assert tiny.trainer(tmp_path, tiny.gpt2(), tiny.causal_rows(), sentinel).train().global_step == 12
    assert stopped(tiny.trainer(tmp_path, tiny.gpt2(), with_bad_id(tiny.causal_rows(), 5), sentinel)).bad_rows() == [5]
    assert caplog.text.count("the guard and the diagnosis are off") == 1


class DeletesTheRunFolder(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        shutil.rmtree(f"{args.output_dir}/_sentinel", ignore_errors=True)


@pytest.mark.parametrize("fault", ["full disk", "unwritable", "deleted", "broken rule"])
def test_a_fault_in_sentinels_own_world_is_one_warning(tmp_path, monkeypatch, caplog, fault):
    plain = tiny.trainer(tmp_path, tiny.gpt2(), tiny.causal_rows())
    plain.train()
    expected, callbacks = tiny.outcome(plain), [Sentinel(preflight=fault != "broken rule")]
    if fault == "full disk":
        monkeypatch.setattr(
            "hf_sentinel.recording.ring.write_at", lambda file, content, offset: len(content) * (offset < 20_000)
        )
    elif fault == "unwritable":
        (tmp_path / "_sentinel").write_text("a file, where the folder should go")
    elif fault == "deleted":
        callbacks.append(DeletesTheRunFolder())
    else:
        monkeypatch.setattr("hf_sentinel.rules.tokens.token_out_of_vocab.TokenOutOfVocab.check", lambda *_: 1 / 0)
    watched = tiny.trainer(tmp_path, tiny.gpt2(), tiny.causal_rows(), *callbacks)
    watched.train()
    assert tiny.outcome(watched) == expected
    assert len([r for r in caplog.records if r.name == "hf_sentinel" and r.levelname == "WARNING"]) == 1


def test_ctrl_c_passes_through_undiagnosed(tmp_path):
    class Interrupts(hf.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tiny.trainer(tmp_path, tiny.gpt2(), tiny.causal_rows(), Sentinel(), Interrupts()).train()
    assert diagnose(tmp_path).status == "interrupted"


class NeedsSmallBatches(hf.Trainer):
    def training_step(self, model, inputs, *args):
        if len(inputs["input_ids"]) > 6:
            raise RuntimeError("CUDA out of memory.")
        return super().training_step(model, inputs, *args)


def test_it_coexists_with_other_features_of_trainer(tmp_path):
    def make():
        return tiny.trainer(
            tmp_path,
            None,
            tiny.class_rows(),
            Sentinel(),
            hf.EarlyStoppingCallback(1, 100.0),
            trainer_class=NeedsSmallBatches,
            extra={"model_init": lambda: tiny.bert(), "eval_dataset": Dataset.from_list(tiny.class_rows(8))},
            auto_find_batch_size=True,
            per_device_train_batch_size=8,
            num_train_epochs=9,
            eval_strategy="epoch",
            save_strategy="epoch",
            load_best_model_at_end=True,
            restore_callback_states_from_checkpoint=True,
        )

    trainer = make()
    trainer.train()
    trainer.train()
    assert trainer.state.epoch == 2
    assert trainer.state.log_history[-1]["sentinel/skipped_rows"] == 0
    make().train(resume_from_checkpoint=True)
    assert diagnose(tmp_path).status == "finished"
    assert len(list(tmp_path.glob("_sentinel/attempt-*"))) == 5


def test_a_compiled_model_is_measured_and_guarded(tmp_path):
    rows = with_bad_id(tiny.causal_rows(8), 5)
    trainer = tiny.trainer(
        tmp_path, torch.compile(tiny.gpt2(), backend="eager"), rows, Sentinel(), remove_unused_columns=False
    )
    assert stopped(trainer).bad_rows() == [5]


def test_options_come_from_the_environment_and_typos_get_a_suggestion(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="Did you mean 'on_bad_row'"):
        Sentinel(on_bad_rows="skip")
    with pytest.raises(InputError, match="Did you mean 'sequence-too-long'"):
        Sentinel(ignore=["sequence-to-long"])
    monkeypatch.setenv("HF_SENTINEL_ON_BAD_ROW", "skip")
    assert (
        tiny.trainer(tmp_path / "a", tiny.gpt2(), with_bad_id(tiny.causal_rows(), 5), Sentinel()).train().global_step
        == 12
    )
    monkeypatch.setenv("HF_SENTINEL_DISABLE", "1")
    with pytest.raises(IndexError) as caught:
        tiny.trainer(tmp_path / "b", tiny.gpt2(), with_bad_id(tiny.causal_rows(), 5), Sentinel()).train()
    assert not hasattr(caught.value, "__notes__")
    assert not (tmp_path / "b/_sentinel").exists()


def test_with_ids_only_no_training_data_reaches_the_disk(tmp_path):
    rows = [row | {"text": "a private sentence"} for row in with_bad_id(tiny.causal_rows(), 30)]
    report = stopped(
        tiny.trainer(tmp_path, tiny.gpt2(), rows, Sentinel(preflight=False, record="ids"), remove_unused_columns=True)
    )
    assert report.diagnosis.rows == [30]
    assert (tmp_path / "_sentinel").stat().st_mode & 0o777 == 0o700
    stored = b"".join(path.read_bytes() for path in (tmp_path / "_sentinel").rglob("*") if path.is_file())
    assert b"private" not in stored and bytes(rows[30]["labels"]) not in stored


def test_a_hyperparameter_search_gives_each_trial_its_own_record(tmp_path):
    pytest.importorskip("optuna")
    extra = {"model_init": lambda: tiny.bert(), "eval_dataset": Dataset.from_list(tiny.class_rows(8))}
    trainer = tiny.trainer(tmp_path, None, tiny.class_rows(8), Sentinel(), extra=extra, eval_strategy="epoch")
    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-3)}, n_trials=2
    )
    assert [diagnose(tmp_path / f"run-{number}").status for number in (0, 1)] == ["finished"] * 2


@pytest.mark.parametrize("stage", ["measuring", "scanning", "diagnosing"])
@pytest.mark.usefixtures("only_the_worker")
def test_ctrl_c_at_any_stage_leaves_no_process_behind(tmp_path, stage):
    def interrupted():
        def interrupt(*_, **__):
            raise KeyboardInterrupt

        where = {
            "measuring": "hf_sentinel.hosts.throwaway._wait",
            "scanning": "hf_sentinel.checking.checker.Checker.check",
            "diagnosing": "hf_sentinel.hosts.worker.Interpreter.receive",
        }[stage]
        rows, checks = with_bad_id(tiny.causal_rows(), 30), stage != "diagnosing"
        with mock.patch(where, interrupt), pytest.raises(KeyboardInterrupt):
            tiny.trainer(tmp_path, tiny.gpt2(), rows, Sentinel(preflight=checks, guard=checks)).train()
        assert not psutil.Process().children()

    assert in_child(interrupted) == 0
