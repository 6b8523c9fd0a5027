"""A restart goes on from the job's checkpoints, or stops. It never writes over them."""

import hashlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import transformers as hf

from hf_sentinel import watch
from hf_sentinel.report import Diagnosis, Report
from hf_sentinel.supervisor import restarts
from tests.support import faults, tiny
from tests.support.processes import run
from tests.support.supervised import use_as_command

pytestmark = pytest.mark.trainer
RUN = [sys.executable, "-m", "hf_sentinel", "run"]


class Witness(hf.TrainerCallback):
    """Lists the steps trained and the checkpoints saved, and kills the first process that completes step `fatal`."""

    def __init__(self, fatal=5, last_act=lambda: None):
        self.fatal, self.last_act = fatal, last_act

    def on_step_end(self, args, state, control, **_):
        with open("steps", "a") as file:
            file.write(f"{state.global_step} ")
        if state.global_step == self.fatal and not Path("died").exists():
            self.last_act()
            Path("died").write_text(json.dumps(stamps(Path(args.output_dir))))
            faults.die("kill")


def stamps(folder):
    return {str(path.relative_to(folder)): path.stat().st_mtime_ns for path in folder.glob("checkpoint-*/*")}


def trainer(*callbacks, folder="out", **options):
    options = {"save_strategy": "steps", "save_steps": 2} | options
    return tiny.trainer(folder, faults.Classifier(), tiny.class_rows(28), *callbacks or [Witness()], **options)


@pytest.fixture
def supervise(monkeypatch, tmp_path):
    """Gives whether the job succeeded, and the steps that it trained."""
    for check in ("PREFLIGHT", "GUARD", "DIAGNOSE"):  # These would start an interpreter to measure the model.
        monkeypatch.setenv(f"HF_SENTINEL_{check}", "0")

    def supervised(script, **diagnosis):
        report = Report(diagnosis=Diagnosis(**{"verdict": "not-reproduced", "cause": ""} | diagnosis))
        monkeypatch.setattr(restarts, "report_on", lambda outcome: report if outcome.failed else None)
        use_as_command(monkeypatch, script, tmp_path)
        succeeded = restarts.supervise(["script"], restarts=2, hang_timeout=None, show=lambda _: None)
        return succeeded, [int(step) for step in (tmp_path / "steps").read_text().split()]

    return supervised


class DropsTheArgument(hf.Trainer):
    def train(self):
        return super().train(resume_from_checkpoint=False)


class OwnLoop(hf.Trainer):
    def train(self):
        self._hp_search_setup(None)
        return self._inner_training_loop(self._train_batch_size, self.args)


class AlwaysFromTheStart(hf.Trainer):
    def _inner_training_loop(self, batch_size=None, **options):
        return super()._inner_training_loop(batch_size, **options | {"resume_from_checkpoint": None})


def hide_attach():
    sys.modules["hf_sentinel.integrations.attach"] = None


def train_a_trial():
    with mock.patch("transformers.integrations.hp_params", dict):  # No library for searches is installed.
        trainer().train(trial={})


def unfinished_save(step):
    Path(f"out/checkpoint-{step}").mkdir()
    Path(f"out/checkpoint-{step}/model.safetensors").write_text("half")


RESUMED = {
    "a subclass that drops the argument": lambda: trainer(trainer_class=DropsTheArgument).train(),
    "a folder with a new name each time": lambda: trainer(folder=f"out-{os.getpid()}").train(),
}
STOPPED = {
    "cannot attach": (lambda: (hide_attach(), trainer().train()), "no record"),
    "cannot attach again": (lambda: (Path("died").exists() and hide_attach(), trainer().train()), "could not attach"),
    "disabled": (lambda: (os.environ.update(HF_SENTINEL_DISABLE="1"), trainer().train()), "no record"),
    "nothing recorded": (
        lambda: (os.environ.update(HF_SENTINEL_RUN_DIR="/dev/null/x"), trainer().train()),
        "no record",
    ),
    "own loop": (lambda: trainer(trainer_class=OwnLoop).train(), "out of reach"),
    "own loop after a stock one": (
        lambda: (trainer(Witness(None), max_steps=2).train(), trainer(trainer_class=OwnLoop).train()),
        "out of reach",
    ),
    "ignores the checkpoint": (lambda: trainer(trainer_class=AlwaysFromTheStart).train(), "began at step 0"),
    "weights only": (lambda: trainer(save_only_model=True).train(), "has no optimizer state"),
    "truncated": (
        lambda: trainer(Witness(5, lambda: os.truncate("out/checkpoint-4/optimizer.pt", 99))).train(),
        "could not resume from",
    ),
    "first save cut short": (lambda: trainer(Witness(2, lambda: unfinished_save(2))).train(), "no record"),
    "a trial of a search": (train_a_trial, "a search chooses"),
    "two runs in one folder": (lambda: (trainer(Witness(None)).train(), trainer().train()), "2 training runs share"),
}


@pytest.mark.parametrize("case", RESUMED)
def test_a_restart_resumes(supervise, case):
    assert supervise(RESUMED[case]) == (True, [1, 2, 3, 4, 5, 5, 6, 7])


@pytest.mark.parametrize("case", STOPPED)
@pytest.mark.sampled(one_in=2)
def test_a_restart_that_cannot_resume_stops_and_touches_nothing(supervise, tmp_path, caplog, case):
    script, reason = STOPPED[case]
    assert not supervise(script)[0]
    assert "cannot resume" in caplog.text and reason in caplog.text
    assert stamps(tmp_path / "out") == json.loads((tmp_path / "died").read_text()) != {}


def test_a_run_that_saved_nothing_starts_over(supervise):
    assert supervise(lambda: trainer(Witness(1), max_steps=2).train()) == (True, [1, 1, 2])


def test_the_jobs_checkpoint_wins_over_the_scripts_own(supervise, tmp_path):
    trainer(hf.TrainerCallback(), folder=tmp_path / "earlier", max_steps=2).train()
    assert supervise(lambda: trainer().train("earlier/checkpoint-2")) == (True, [3, 4, 5, 5, 6, 7])


def test_a_script_that_skips_its_finished_stage_resumes_the_right_one(supervise):
    def script():
        if not Path("first").exists():
            trainer(Witness(None), folder="first", max_steps=2).train()
        trainer().train()

    assert supervise(script) == (True, [1, 2, 1, 2, 3, 4, 5, 5, 6, 7])


@pytest.mark.parametrize("saves", ["steps", "epoch"])
def test_a_stage_that_has_finished_in_mid_epoch_takes_no_further_step(supervise, tmp_path, saves):
    def script():
        (first := trainer(Witness(None), folder="first", max_steps=3, save_strategy=saves)).train()
        with open("weights", "a") as file:
            print(hashlib.sha256(tiny.outcome(first)[0]).hexdigest(), file=file)
        trainer().train()

    assert supervise(script) == (True, [1, 2, 3, 1, 2, 3, 4, 5, 5, 6, 7])
    before, after = (tmp_path / "weights").read_text().split()
    assert before == after


def test_a_save_that_was_cut_short_is_moved_and_the_one_before_is_used(supervise, tmp_path):
    outcome = supervise(lambda: trainer(Witness(6, lambda: unfinished_save(6))).train())
    assert outcome == (True, [1, 2, 3, 4, 5, 6, 5, 6, 7])
    assert next(tmp_path.glob("out/_before-restart-*/checkpoint-6/model.safetensors")).read_text() == "half"


@pytest.mark.parametrize(("limit", "again"), [(None, 3), (2, 1)])
def test_checkpoints_after_a_bad_update_are_kept(supervise, tmp_path, caplog, limit, again):
    outcome = supervise(lambda: trainer(Witness(7), save_total_limit=limit).train(), verdict="bad-update", step=3)
    assert outcome == (True, [*range(1, 8), *range(again, 8)])
    (shelter,) = tmp_path.glob("out/_before-restart-*")
    before = json.loads((tmp_path / "died").read_text())
    assert stamps(shelter) == {name: stamp for name, stamp in before.items() if "checkpoint-2" not in name}
    assert f"moved checkpoint-4, checkpoint-6 to {shelter}" in caplog.text


def test_a_plain_loop_starts_over(supervise):
    def script():
        with watch(faults.Classifier(), [{}] * 3) as batches:
            witness = Witness(2)
            for step, _ in enumerate(batches, 1):
                witness.on_step_end(type("Arguments", (), {"output_dir": "."}), hf.TrainerState(global_step=step), None)

    assert supervise(script) == (True, [1, 2, 1, 2, 3])


@pytest.mark.parametrize(("saves", "starts"), [(True, 1), (False, 2)])
def test_a_program_out_of_reach_is_restarted_unless_it_wrote_a_checkpoint(tmp_path, saves, starts):
    old = tmp_path / "older/checkpoint-9"
    old.mkdir(parents=True), (old / "trainer_state.json").touch()
    save = "mkdir -p a/b/checkpoint-2; touch a/b/checkpoint-2/trainer_state.json;" * saves
    result = run(*RUN, "--restarts", 1, "--", "sh", "-c", f"echo >> starts; {save} exit 3", cwd=tmp_path)
    assert len((tmp_path / "starts").read_text()) == starts and ("cannot resume" in result.stderr) == saves


@pytest.mark.slow
def test_a_script_that_imports_sentinel_first_is_resumed(tmp_path):
    script = "from hf_sentinel import Sentinel\nfrom transformers import Trainer\n"
    script += "from tests.end_to_end.supervisor.test_restarts import Witness, trainer\n"
    script += "trainer(Witness(), Sentinel()).train()"
    options = {
        "cwd": tmp_path,
        "env": {"HF_SENTINEL_RECORD": "ids", "HF_SENTINEL_PREFLIGHT": "0", "HF_SENTINEL_GUARD": "0"},
    }
    result = run(*RUN, "--restarts", 1, "--", "python", "-c", script, **options)
    assert result.returncode == 0 and "could not attach" not in result.stderr, result.stderr
    assert (tmp_path / "steps").read_text() == "1 2 3 4 5 5 6 7 "


@pytest.mark.parametrize(("known", "name"), [({"source_rows": [19]}, "train[19]"), ({"unnumbered": True}, "train[?]")])
def test_a_row_that_is_set_aside_is_named_as_the_user_numbers_it(supervise, caplog, known, name):
    assert supervise(lambda: trainer().train(), verdict="bad-sample", split="train", rows=[11], **known)[0]
    assert f"setting aside {name}" in caplog.text and f"finished without {name}" in caplog.text
