"""`run --rehearse` meets at once what a run would meet late, and leaves nothing behind."""

import multiprocessing
import os
import re
import shutil
import signal
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from datasets import Dataset

from hf_sentinel import Sentinel, diagnose
from hf_sentinel.supervisor.shield import seccomp
from tests.support import faults, kinds, late, tiny
from tests.support.late import LONG_ROW, detail, note, notes, stages
from tests.support.processes import free_port, in_child
from tests.support.supervised import use_as_command

pytestmark = pytest.mark.trainer
slow = pytest.mark.slow
RANKS = [1, pytest.param(2, marks=slow)]
STAGES = [
    "preflight", "costliest-batch", "short-batch", "ordinary-steps", "evaluation", "save", "load", "disk", "time",
    "memory",
]  # fmt: skip
PASSED = dict.fromkeys(STAGES, "ok")
OLD = hf.__version__ < "5"


@pytest.fixture
def rehearse(tmp_path, monkeypatch, cli):
    return late.rehearser(tmp_path, monkeypatch, cli)


@pytest.fixture
def for_real(tmp_path):
    """The exit code of a script without Sentinel, in a folder of its own or the one given."""

    def launch(script, folder=tmp_path / "real"):
        folder.mkdir(exist_ok=True)
        return in_child(lambda: (os.chdir(folder), script()))

    return launch


def noting_batches(trainer):
    def forward(model, _, inputs):
        note("train" if model.training else "eval", list(inputs["input_ids"].shape))

    trainer.model.register_forward_pre_hook(
        lambda *call: forward(*call) if os.getpid() == pid else None, with_kwargs=True
    )
    pid = os.getpid()
    return trainer


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sound_script_passes_on_its_worst_batches_and_ends_in_train(tmp_path, rehearse, ranks):
    def script():
        evaluate = late.rows(long=29)
        try:
            noting_batches(late.trainer(train=late.rows(long=30), evaluate=evaluate, num_train_epochs=100)).train()
        finally:
            Path("after").touch()

    report = rehearse(script, ranks)
    cannot_resume = {"load": "unchecked"} if OLD and ranks > 1 else {}  # On several CPU ranks.
    assert report.ok and stages(report) == PASSED | cannot_resume and not (tmp_path / "after").exists()
    assert f"train[{LONG_ROW}]" in detail(report, "costliest-batch") and f"eval[{LONG_ROW}]" in detail(
        report, "evaluation"
    )
    assert f"for {5100 if ranks == 1 else 2600:,} steps" in detail(report, "time")
    for rank in range(ranks):
        trained, evaluated = notes(tmp_path / "train", rank), notes(tmp_path / "eval", rank)
        assert trained[:2] == [[4, 30]] * 2 and len(trained) == 5 and len(evaluated) == 6
        assert ranks > 1 or trained[2][0] == evaluated[-1][0] == 3
    assert any([4, 29] in notes(tmp_path / "eval", rank) for rank in range(ranks))


@pytest.mark.parametrize("ranks", RANKS)
def test_the_row_that_exhausts_memory_is_named_with_a_batch_size_that_fits(rehearse, for_real, ranks):
    report = rehearse(lambda: late.with_a_long_row().train(), ranks)
    found = report.diagnosis
    assert (found.verdict, found.suspects[0]) == ("out-of-memory", LONG_ROW) and f"train[{LONG_ROW}]" in found.cause
    assert stages(report) == {"preflight": "ok", "costliest-batch": "problem", "memory": "problem"}
    advised = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", found.next)}
    assert advised["per_device_train_batch_size"] * advised["gradient_accumulation_steps"] == 8
    assert for_real(lambda: late.with_a_long_row().train()) == 1
    assert for_real(lambda: late.with_a_long_row(**advised, **late.NOTHING_LATE).train()) == 0


@slow
def test_a_row_too_long_for_any_batch_gets_a_length_that_fits(rehearse, for_real):
    def cut():
        trainer = late.with_a_long_row(5000)
        exec(advice, scope := {"dataset": trainer.train_dataset})
        trainer.train_dataset = scope["dataset"]
        trainer.train()

    found = rehearse(lambda: late.with_a_long_row(5000).train()).diagnosis
    advice = found.next
    assert "tried on these rows, a batch of 1 does not fit" in found.evidence and for_real(cut) == 0


@slow
def test_an_evaluation_that_exhausts_memory_gets_its_own_batch_size(rehearse, for_real):
    def script(per_device_eval_batch_size=24):
        late.limit_memory()
        parts = {"model": late.wide_model(), "evaluate": late.rows(long=late.LONG), "metrics": None}
        late.trainer(**parts, per_device_eval_batch_size=per_device_eval_batch_size).train()

    found = rehearse(script).diagnosis
    assert (found.verdict, found.split, found.suspects[0]) == ("out-of-memory", "eval", LONG_ROW)
    size = int(re.fullmatch(r"set per_device_eval_batch_size=(\d+)", found.next)[1])
    assert for_real(script) == 1 and for_real(lambda: script(size)) == 0


@slow
def test_a_trainer_that_finds_its_own_batch_size_passes(rehearse):
    assert rehearse(lambda: late.with_a_long_row(auto_find_batch_size=True).train()).ok


@pytest.mark.parametrize("ranks", [1, 2])
@slow
def test_metrics_that_raise(rehearse, for_real, ranks):
    report = rehearse(lambda: late.with_broken_metrics().train(), ranks)
    found = report.diagnosis
    assert found.verdict == "bad-setup" and "compute_metrics" in found.cause and "broadcast" in found.failure
    assert stages(report)["evaluation"] == "problem" and "late.py" in found.stack
    assert for_real(lambda: late.with_broken_metrics().train()) == 1


@pytest.mark.parametrize("ranks", RANKS)
def test_a_save_that_fails(rehearse, for_real, ranks):
    report = rehearse(lambda: late.that_cannot_save().train(), ranks, HF_SENTINEL_IGNORE="save-fails")
    found = report.diagnosis
    assert found.verdict == "bad-setup" and found.cause.startswith("saving fails") and "temperature" in found.failure
    assert (stages(report)["evaluation"], stages(report)["save"]) == ("ok", "problem")
    assert for_real(lambda: late.that_cannot_save().train()) == 1


@slow
def test_an_unscheduled_save_is_tried_only_if_the_script_has_one(rehearse):
    def saves():
        (trainer := late.that_cannot_save(save_strategy="no")).train()
        trainer.save_model()

    assert stages(rehearse(saves))["save"] == "problem"
    report = rehearse(lambda: late.that_cannot_save(save_strategy="no").train())
    assert report.ok and stages(report)["save"] == "unchecked"


@slow
def test_a_best_metric_that_is_not_computed(rehearse):
    found = rehearse(lambda: late.trainer(load_best_model_at_end=True, metric_for_best_model="f1").train()).diagnosis
    assert found.verdict == "bad-setup" and "eval_f1" in found.cause


@pytest.mark.parametrize("need", ["every row", "a rare row"])
@slow
def test_metrics_that_need_the_whole_split_are_no_failure(rehearse, need):
    def metrics(output):
        if need == "every row":
            return {"match": float((output.label_ids[:, 0] == np.arange(2000)).mean())}
        return {"rare": 1 / int((output.label_ids[:, 0] == tiny.UNK).sum())}

    def script():
        evaluate = late.rows(2000)
        evaluate[1234] = {"input_ids": [tiny.UNK, 5], "attention_mask": [1, 1], "labels": [tiny.UNK, 5]}
        late.trainer(evaluate=evaluate, metrics=metrics, per_device_eval_batch_size=8).train()

    assert rehearse(script).ok


@slow
def test_predictions_that_would_outgrow_memory_are_a_warning_whose_fix_works(rehearse, for_real):
    def script(**extra):
        late.limit_memory()
        parts = {"model": late.wide_model(), "evaluate": late.rows(500), "metrics": lambda output: {}}
        late.trainer(**parts, extra=extra, max_steps=20).train()

    report = rehearse(script)
    (finding,) = [one for one in report.findings if one.rule == "predictions-outgrow-memory"]
    assert report.ok and finding.split == "eval" and for_real(script) == 1

    def mended():
        script(**eval(finding.fix, {"Trainer": lambda _, **given: given}))

    assert finding.rule not in {one.rule for one in rehearse(mended).findings} and for_real(mended) == 0


def test_a_collator_that_fails_on_the_last_short_batch(rehearse):
    class Pairs(faults.Classifier):
        def forward(self, input_ids, attention_mask=None, labels=None):
            input_ids.view(2, len(input_ids) // 2, input_ids.shape[1])
            return super().forward(input_ids, labels=labels)

    report = rehearse(lambda: tiny.trainer("out", Pairs(), tiny.class_rows(203)).train(), HF_SENTINEL_PREFLIGHT="0")
    assert not report.ok and stages(report)["short-batch"] == "problem"


@pytest.mark.parametrize("ranks", RANKS)
def test_a_crash_on_the_longest_row_gets_the_usual_diagnosis(rehearse, ranks):
    def script():
        rows = tiny.class_rows(203)
        rows[LONG_ROW] |= {"input_ids": [5] * 19 + [faults.POISON], "attention_mask": [1] * 20}
        (model := faults.Classifier()).table.weight.data[faults.POISON] = torch.nan
        tiny.trainer("out", model, rows).train()

    found = rehearse(script, ranks).diagnosis
    assert (found.verdict, found.rows) == ("bad-sample", [LONG_ROW])
    assert "_rehearsal" not in str(found) and "hf-sentinel" not in str(found)


@slow
def test_a_disk_too_small_for_the_checkpoints_and_a_limit_that_fits(rehearse):
    def script(**arguments):
        shutil.disk_usage = lambda _: types.SimpleNamespace(free=500_000, total=1 << 30, used=0)
        late.trainer(num_train_epochs=100, **arguments).train()

    report = rehearse(script)
    assert stages(report)["disk"] == "problem" and "255 saves" in report.diagnosis.cause
    limit = int(re.search(r"save_total_limit=(\d+)", report.diagnosis.next)[1])
    assert rehearse(lambda: script(save_total_limit=limit)).ok


def test_a_checkpoint_that_cannot_be_resumed_is_a_warning(rehearse, for_real):
    def script(resume=None):
        trainer = late.trainer()
        optimizer = trainer.optimizer = torch.optim.AdamW(trainer.model.parameters())
        optimizer.param_groups[0]["owner"] = types.SimpleNamespace()  # `torch.load` refuses it.
        trainer.train(resume)

    report = rehearse(script)
    assert report.ok and "checkpoint-unloadable" in {finding.rule for finding in report.findings}
    assert for_real(script) == 0 and for_real(lambda: script(True)) == 1


@pytest.mark.parametrize("way", ["true", *(pytest.param(way, marks=slow) for way in ("looked up", "literal"))])
def test_a_script_that_resumes_reads_its_real_checkpoint_and_harms_none(tmp_path, rehearse, for_real, way):
    class Begins(hf.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            note("began", [state.global_step, model.lm_head.weight.sum().item()])

    def first():
        (trainer := late.trainer(max_steps=40)).train()
        note("trained", [40, trainer.model.lm_head.weight.sum().item()])

    def script():
        trainer = late.trainer(Begins(), max_steps=400, save_total_limit=1, load_best_model_at_end=True)
        output = Path(trainer.args.output_dir)
        (output / "notes.txt").write_text((output / "notes.txt").read_text() + " and more")
        (output / "checkpoint-20/trainer_state.json").write_text("{}")
        shutil.rmtree(output / "checkpoint-20")
        found = hf.trainer_utils.get_last_checkpoint(output)
        trainer.train({"true": True, "looked up": found, "literal": "out/checkpoint-40"}[way])

    assert for_real(first, tmp_path) == 0
    (tmp_path / "out/notes.txt").write_text("mine")
    report = rehearse(script)
    assert stages(report) == PASSED and "for 360 steps" in detail(report, "time")
    assert notes(tmp_path / "began") == notes(tmp_path / "trained")


def test_a_script_finds_its_large_and_deep_files_and_changes_none(tmp_path, rehearse):
    files = [tmp_path / "out" / name for name in ("cache/train/rows", "model.bin", "checkpoint-1/optimizer.pt")]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(40 << 20))

    def script():
        trainer = late.trainer()
        for copy in (Path(trainer.args.output_dir, file.relative_to(tmp_path / "out")) for file in files):
            assert copy.stat().st_size == 40 << 20
            copy.write_bytes(b"changed")
        trainer.train()

    assert rehearse(script).ok and {file.stat().st_size for file in files} == {40 << 20}


def test_a_script_finds_its_folder_empty_and_may_catch_the_lack_of_a_checkpoint(rehearse):
    def script():
        trainer = late.trainer()
        assert not os.listdir("out")
        try:
            trainer.train(resume_from_checkpoint=True)
        except ValueError:
            trainer.train()

    assert stages(rehearse(script)) == PASSED


@slow
def test_a_script_may_add_to_the_name_of_its_folder(tmp_path, rehearse, for_real):
    def script(steps, resume):
        trainer = tiny.trainer("o", tiny.llama(), late.rows(), max_steps=steps, save_strategy="steps", save_steps=20)
        trainer.args.output_dir += "ut"
        trainer.train(resume)

    assert for_real(lambda: script(40, False), tmp_path) == 0
    assert "for 360 steps" in detail(rehearse(lambda: script(400, True)), "time")


def test_loggers_and_pushes_are_off_and_the_scripts_callbacks_run(tmp_path, rehearse):
    class Logger(hf.integrations.TensorBoardCallback):
        def __init__(self):
            pass

        def on_train_begin(self, *_, **__):
            note("called", "logger")

    class Own(hf.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            model.push_to_hub("someone/model")
            Path(args.output_dir, f"checkpoint-{state.global_step}", "own.txt").touch()
            note("called", "own")

    def without_a_network(event, details):
        if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(details[1], tuple)):
            note("called", event)
            os._exit(1)

    def script():
        sys.addaudithook(without_a_network)
        trainer = late.trainer(Logger(), Own(), report_to=["wandb", "tensorboard"], push_to_hub=True)
        trainer.args.push_to_hub = True
        tiny.tokenizer().push_to_hub("someone/model")
        trainer.train()

    assert rehearse(script).ok and notes(tmp_path / "called") == ["own"]


@pytest.mark.parametrize("packing", [False, True])
@slow
def test_sft_with_lora_names_the_users_row_and_its_own_setting(rehearse, packing):
    def script(long, **arguments):
        import peft
        import trl

        texts = [{"text": " ".join(f"w{token}" for token in row["input_ids"][:-1])} for row in late.rows(long=long)]
        settings = tiny.ARGUMENTS | late.SCHEDULE | {"bf16": False, "max_length": 8000, "packing": packing}
        settings |= {"loss_type": "nll", "gradient_accumulation_steps": 2} | arguments
        trainer = trl.SFTTrainer(
            late.wide_model(),
            trl.SFTConfig("out", **settings),
            train_dataset=Dataset.from_list(texts),
            eval_dataset=Dataset.from_list(texts[:10]),
            processing_class=tiny.tokenizer(),
            peft_config=peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"),
        )
        late.limit_memory()
        trainer.train()

    assert stages(rehearse(lambda: script(40, max_length=48, load_best_model_at_end=True))) == PASSED
    found = rehearse(lambda: script(5000)).diagnosis
    assert found.verdict == "out-of-memory" and f"train[{LONG_ROW}]" in found.cause
    advised = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", found.next)}
    assert "max_length" in advised and rehearse(lambda: script(5000, **advised)).ok


@pytest.mark.parametrize("ranks", [1, 2])
@slow
def test_generation_and_its_metrics_run_as_configured(tmp_path, rehearse, ranks):
    def script(replaces):
        def metrics(output):
            note("predicted", [output.predictions.dtype.kind, output.predictions.shape[1]])
            tokenizer.batch_decode(np.maximum(output.label_ids, 0) if replaces else output.label_ids)
            return {}

        tokenizer, model = tiny.tokenizer(), tiny.t5()
        settings = tiny.ARGUMENTS | late.SCHEDULE | {"predict_with_generate": True, "generation_max_length": 25}
        hf.Seq2SeqTrainer(
            model,
            hf.Seq2SeqTrainingArguments("out", **settings),
            hf.DataCollatorForSeq2Seq(tokenizer, model),
            *[Dataset.from_list(tiny.seq2seq_rows(203))] * 2,
            compute_metrics=metrics,
        ).train()

    assert rehearse(lambda: script(True), ranks).ok and notes(tmp_path / "predicted") == [["i", 25]]
    assert "-100" in rehearse(lambda: script(False), ranks).diagnosis.cause


class Indexed(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = late.rows(long=30)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return dict(self.rows[index])


def with_a_persistent_worker():
    multiprocessing.set_start_method("fork", force=True)  # Only a worker that is the script's child ends with it.
    return {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}


BY_LENGTH = {"group_by_length": True} if OLD else {"train_sampling_strategy": "group_by_length"}
LOADINGS = {
    "in order": lambda: {"trainer_class": tiny.InOrder},
    "by length": lambda: BY_LENGTH,
    "own dataset": lambda: {"train": Indexed()},
    "workers": with_a_persistent_worker,
    "accumulation": lambda: {"gradient_accumulation_steps": 20, "num_train_epochs": 3},
    "two splits": lambda: {"extra": {"eval_dataset": dict.fromkeys("ab", Dataset.from_list(late.rows()))}},
}


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("name", LOADINGS)
@pytest.mark.sampled(one_in=3)
def test_the_longest_row_is_run_twice_however_rows_are_loaded(tmp_path, rehearse, name, ranks):
    report = rehearse(
        lambda: noting_batches(late.trainer(**{"train": late.rows(long=30)} | LOADINGS[name]())).train(), ranks
    )
    widths = [[width for _, width in notes(tmp_path / "train", rank)] for rank in range(ranks)]
    assert report.ok and max(seen.count(30) for seen in widths) >= 2 and stages(report)["ordinary-steps"] == "ok"
    assert f"train[{LONG_ROW}]" in detail(report, "costliest-batch")


@pytest.mark.parametrize("ranks", RANKS)
def test_a_stream_is_rehearsed_on_its_first_rows_and_the_headline_says_so(rehearse, ranks):
    def script():
        stream = Dataset.from_list([tiny.causal_rows(1)[0]] * 400).to_iterable_dataset()
        late.trainer(train=stream, extra={"eval_dataset": stream}, max_steps=1000).train()

    report = rehearse(script, ranks)
    assert report.ok and stages(report)["costliest-batch"] == "unchecked" and "first 6" in detail(report, "evaluation")
    assert 'the longest rows of "train" were not sought, as it is a stream' in report.gaps


def test_a_row_that_the_run_skips_is_not_rehearsed(rehearse):
    def script():
        (trainer := late.with_a_long_row()).add_callback(Sentinel(skip_rows=[LONG_ROW], run_dir="out/own"))
        trainer.train()

    assert rehearse(script).ok


@pytest.mark.parametrize(("mode", "stage"), [("skip", "ok"), pytest.param("warn", "problem", marks=slow)])
def test_the_exit_code_follows_the_stages_when_the_run_goes_on_after_an_error(rehearse, mode, stage):
    def script():
        rows = tiny.causal_rows(200)
        faults.poisoned(rows[150], tiny.VOCAB)
        tiny.trainer("out", tiny.gpt2(), rows, Sentinel(on_bad_row=mode)).train()

    report = rehearse(script)
    assert (report.ok, stages(report)["preflight"], report.findings[0].rows) == (mode == "skip", stage, [150])


def test_a_run_shorter_than_the_rehearsal_still_gets_its_late_things(rehearse):
    report = rehearse(lambda: late.trainer(max_steps=2).train())
    assert stages(report) == PASSED | {"short-batch": "unchecked", "ordinary-steps": "unchecked"}


@pytest.mark.parametrize("kind", [kind for kind in kinds.KINDS if kind not in (kinds.stock, kinds.loop)])
@slow
@pytest.mark.sampled(one_in=3)
def test_every_kind_of_trainer_can_be_rehearsed(tmp_path, rehearse, kind):
    def script():
        tiny.ARGUMENTS |= {"save_strategy": "epoch", "num_train_epochs": 10}
        trainer = kind(tmp_path / "kind", kinds.model_for(kind), kinds.tokens({}), None).adapter.trainer
        trainer.args.output_dir = "out"
        trainer.train()

    assert stages(rehearse(script)) == PASSED | {"evaluation": "unchecked"}


@slow
def test_a_checkpoint_that_the_script_fetches_into_its_folder_is_resumed(tmp_path, rehearse, for_real):
    def script():
        trainer = late.trainer(max_steps=100)
        shutil.copytree("real/out/checkpoint-20", Path(trainer.args.output_dir, "checkpoint-20"))
        trainer.train(resume_from_checkpoint=True)

    assert for_real(lambda: late.trainer(max_steps=20).train()) == 0
    assert "for 80 steps" in detail(rehearse(script), "time")


def test_a_missing_checkpoint_fails_as_it_would(rehearse):
    assert "No valid checkpoint" in rehearse(lambda: late.trainer().train(resume_from_checkpoint=True)).diagnosis.cause


def test_a_rank_that_is_killed_while_saving(rehearse):
    class Dies(hf.TrainerCallback):
        def on_save(self, args, *_, **__):
            if args.process_index == 1:
                os.kill(os.getpid(), signal.SIGKILL)

    report = rehearse(lambda: late.trainer(Dies()).train(), 2)
    assert stages(report)["save"] == "problem" and report.diagnosis.rank == 1 and "saving" in report.diagnosis.cause


def test_an_output_folder_that_cannot_be_made_fails_the_save(tmp_path, monkeypatch, cli):
    (tmp_path / "out").write_text("a file")
    use_as_command(monkeypatch, lambda: late.trainer().train(), tmp_path)
    result = cli("run", "--rehearse", "--", "script")
    assert result.exit_code == 1 and "saving fails: FileExistsError" in result.stdout
    assert (tmp_path / "out").read_text() == "a file"


def own_loop():
    model = torch.nn.Linear(1, 1)
    torch.optim.SGD(model.parameters()).step()
    Path("trained").touch()


@pytest.mark.parametrize(
    ("script", "told"),
    [(print, "no Trainer"), (own_loop, "no Trainer"), (lambda: sys.exit(3), "exit code 3 before any Trainer")],
)
def test_without_a_trainer_it_exits_2_and_says_so(tmp_path, monkeypatch, cli, script, told):
    use_as_command(monkeypatch, lambda: (hf.TrainingArguments("out/deep", use_cpu=True), script()), tmp_path)
    result = cli("run", "--rehearse", "--", "script")
    assert result.exit_code == 2 and told in result.stderr and not os.listdir(tmp_path)


def test_a_python_that_would_not_be_steered_is_not_started(tmp_path, cli):
    result = cli("run", "--rehearse", "--", sys.executable, "-I", "-c", f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert result.exit_code == 2 and "train for real" in result.stderr and not os.listdir(tmp_path)


@pytest.mark.parametrize(("made", "ranks"), [(False, 1), (True, 2)])
def test_a_script_that_insists_on_an_empty_folder_runs_after_a_failed_rehearsal(
    tmp_path, rehearse, for_real, made, ranks
):
    def script(token):
        assert not os.path.exists("out") or not os.listdir("out")
        faults.poisoned((rows := late.rows())[77], token)
        late.trainer(train=rows).train()

    if made:
        (tmp_path / "out").mkdir()
    report = rehearse(lambda: script(tiny.VOCAB), ranks)
    assert report.bad_rows("train") == diagnose(tmp_path / "out").bad_rows("train") == [77]
    assert stages(report) == {"preflight": "problem"}
    assert for_real(lambda: script(5), tmp_path) == 0


@slow
def test_diagnose_still_tells_of_the_real_run_after_a_rehearsal(tmp_path, rehearse, for_real):
    assert for_real(lambda: late.trainer(Sentinel(preflight=False), max_steps=1).train(), tmp_path) == 0
    assert rehearse(lambda: late.trainer().train()).ok and diagnose(tmp_path / "out").status == "finished"


KEEPS_ITS_BEST = """
import json, torch, transformers
from tests.support import late

class Best(transformers.TrainerCallback):
    def on_evaluate(self, args, state, control, model, metrics, **_):
        if state.is_world_process_zero:
            model.save_pretrained("out/best")
            torch.save(model.state_dict(), "out/best.pt")
            json.dump(metrics, open("out/metrics.json", "w"))

late.trainer(Best()).train()
"""


@pytest.mark.parametrize("launcher", ["python", "torchrun"])
@slow
def test_a_real_command_that_writes_through_constants_changes_no_file(tmp_path, cli, monkeypatch, launcher):
    (tmp_path / "train.py").write_text(KEEPS_ITS_BEST)
    (tmp_path / "out/best").mkdir(parents=True)
    for name in (trained := ["best/model.safetensors", "best.pt", "metrics.json"]):
        (tmp_path / "out" / name).write_text("trained")
    monkeypatch.chdir(tmp_path), monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    before, ranks = late.contents(tmp_path), f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    words = ["-m", "torch.distributed.run", *ranks.split()] if launcher == "torchrun" else []
    result = cli("run", "--rehearse", "--", sys.executable, *words, "train.py")
    assert late.contents(tmp_path) == before
    if seccomp.is_supported():
        assert result.exit_code == 0 and all(f"out/{name}" in result.stdout for name in trained), result.output
    else:
        assert result.exit_code == 2 and "about to replace" in result.stderr
