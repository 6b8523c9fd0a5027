"""Runs that are told to end with SIGTERM, outside Slurm."""

import json
import os
import shutil
import signal
import sys
import time

import psutil
import pytest
import transformers as hf

from hf_sentinel import diagnose
from hf_sentinel.recording import slurm
from tests.support import faults
from tests.support.interrupted import STEPS, jit_trainer, trainer_that_waits
from tests.support.processes import in_child, on_two_ranks

with_jit = pytest.mark.skipif(not hasattr(hf.TrainingArguments, "enable_jit_checkpoint"), reason="needs transformers 5")


def terminate(_=None):
    os.kill(os.getpid(), signal.SIGTERM)


def answer(folder):
    report = diagnose(folder)
    found = report.diagnosis
    return report.status, found and found.verdict, found and found.checkpoint and os.path.basename(found.checkpoint)


@pytest.fixture(scope="module")
def terminated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("terminated")
    assert in_child(lambda: trainer_that_waits(folder, terminate).train()) == -signal.SIGTERM
    return folder


def test_sigterm_is_no_crash_and_the_advice_resumes_the_run(terminated, tmp_path, cli):
    assert answer(terminated) == ("interrupted", "terminated", "checkpoint-8")
    result = cli("diagnose", terminated)
    assert result.exit_code == 1
    assert "does not say who sent it" in " ".join(result.stdout.split())
    trainer = trainer_that_waits(tmp_path, lambda _: None)
    exec(diagnose(terminated).diagnosis.next, {"trainer": trainer})
    assert trainer.state.global_step == STEPS
    assert not (tmp_path / "checkpoint-4").exists()


@pytest.mark.parametrize("damage", ["checkpoint-is-incomplete.txt", "model.safetensors"])
def test_a_checkpoint_that_was_being_written_over_is_not_named(terminated, tmp_path, damage):
    moved = shutil.move(terminated / "checkpoint-8", tmp_path)
    try:
        shutil.copytree(moved, terminated / "checkpoint-8")
        (terminated / "checkpoint-8" / damage).write_text("half")
        assert answer(terminated)[2] == "checkpoint-4"
    finally:
        shutil.rmtree(terminated / "checkpoint-8")
        shutil.move(moved, terminated)


@pytest.mark.parametrize(
    ("left", "lines", "now", "verdict"),
    [
        (5000, [("JOB", 0, " DUE TO PREEMPTION")], None, "preempted"),
        (5000, [("STEP", 0, "")], ("RUNNING", "None", 0), "preempted"),
        (5000, [("STEP", 0, "")], None, "terminated"),
        (5000, [("JOB", -3600, " DUE TO PREEMPTION"), ("JOB", 0, "")], None, "terminated"),
        (5000, [("JOB", 0, " DUE TO NODE FAILURE, SEE SLURMCTLD LOG")], None, "terminated"),
        (5000, None, ("COMPLETING", "TimeLimit", None), "time-limit"),
        (-20, None, None, "time-limit"),
        (100, [("STEP", 0, "")], None, "time-limit"),
        (100, [("JOB", 0, "")], ("RUNNING", "None", None), "time-limit"),
        (100, [("JOB", 0, "")], ("COMPLETING", "None", None), "terminated"),
        (100, [], ("RUNNING", "None", None), "terminated"),
        (100, None, ("CANCELLED", "None", None), "terminated"),
        (100, None, None, "terminated"),
    ],
)
def test_under_slurm_only_its_own_word_gives_a_reason(terminated, tmp_path, monkeypatch, left, lines, now, verdict):
    """The signal came `left` seconds before the limit. `now` has the state, reason and time of pre-emption."""
    (rank,) = shutil.copytree(terminated / "_sentinel", tmp_path / "_sentinel").glob("attempt-*/rank-0")
    (rank.parent / "report.json").unlink(missing_ok=True)
    moment, meta = int((rank / "terminated.txt").stat().st_mtime), json.loads((rank / "meta.json").read_text())
    start, end = moment - 9000, moment + left
    meta |= {"slurm": {"job": 7, "start": start, "end": end}, "started": start, "host": "elsewhere"}
    (rank / "meta.json").write_text(json.dumps(meta))
    if lines is not None:
        (rank / "slurm.txt").write_text(f"7|RUNNING|None|{start}|{end}|N/A|{tmp_path}|%x-%j.out|\n")
        with open(tmp_path / "job-7.out", "w") as log:
            for what, later, why in lines:
                when = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(moment + later))
                print(f"slurmstepd: error: *** {what} 7 ON alpha CANCELLED AT {when}{why} ***", file=log)
    if now:
        state, reason, preempted = now
        ends = end if state == "RUNNING" else moment
        now = slurm.JobFacts(state, reason, start, ends, 0 if preempted is None else moment + preempted, "")
    monkeypatch.setattr(slurm, "ask", lambda _: now)
    assert answer(tmp_path)[:2] == ("interrupted", verdict)
    now = None  # The controller has forgotten the job.
    assert answer(tmp_path)[:2] == ("interrupted", verdict)


@with_jit
def test_a_jit_checkpoint_is_named_and_the_run_is_not_called_finished(tmp_path):
    def script():
        with open(tmp_path / "said", "w", buffering=1) as sys.stderr:
            jit_trainer(tmp_path, terminate).train()
        terminate()  # The default handler is back.
        time.sleep(5)

    assert in_child(script) == -signal.SIGTERM
    assert answer(tmp_path) == ("interrupted", "preempted", "checkpoint-9")
    said = (tmp_path / "said").read_text()
    assert "preempted: " in said and diagnose(tmp_path).diagnosis.next in said and "learnt:" not in said


class HandlesSigterm(hf.TrainerCallback):
    def __init__(self, handle):
        self.handle = handle

    def on_train_begin(self, args, state, control, **_):
        signal.signal(signal.SIGTERM, lambda *_: self.handle(control))


def save_and_stop(control):
    control.should_save = control.should_training_stop = True


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize(
    ("handle", "code", "expected"),
    [
        (lambda _: None, 0, ("finished", None, None)),
        (save_and_stop, 0, ("interrupted", "preempted", "checkpoint-9")),
        (lambda _: sys.exit(3), 3, ("interrupted", "terminated", "checkpoint-8")),
    ],
)
def test_the_scripts_own_handler_runs_and_decides_how_the_run_ends(tmp_path, handle, code, expected):
    assert in_child(lambda: trainer_that_waits(tmp_path, terminate, HandlesSigterm(handle)).train()) == code
    assert answer(tmp_path) == expected


@pytest.mark.slow
@with_jit
def test_loader_workers_that_die_of_the_same_signal_are_no_crash(tmp_path):
    def script():
        def end_all(_):
            terminate()
            os.system(f"kill {psutil.Process().children()[-1].pid}")  # A worker ignores the signal from its parent.
            time.sleep(20)

        trainer_that_waits(tmp_path, end_all, enable_jit_checkpoint=True, dataloader_num_workers=1).train()

    assert in_child(script) == 1
    assert answer(tmp_path) == ("interrupted", "terminated", "checkpoint-8")


@pytest.mark.slow
def test_one_rank_that_is_told_to_end_is_named_unless_the_other_record_is_absent(tmp_path):
    def wait(_):
        if os.environ["RANK"] == "1":
            terminate()

    assert on_two_ranks(lambda: trainer_that_waits(tmp_path, wait).train()) == [1, -signal.SIGTERM]
    elsewhere = shutil.copytree(tmp_path / "_sentinel", tmp_path / "copy" / "_sentinel")
    assert answer(tmp_path) == ("interrupted", "terminated", "checkpoint-8")
    assert diagnose(tmp_path).diagnosis.rank == 1
    shutil.rmtree(next(elsewhere.glob("attempt-*/rank-0")))
    assert answer(elsewhere)[:2] == ("failed", "inconclusive")


@pytest.mark.slow
def test_sigterm_after_another_ranks_death_is_no_preemption(tmp_path):
    def wait(_):
        if os.environ["RANK"] == "1":
            faults.die("kill")
        time.sleep(1)
        terminate()

    assert on_two_ranks(lambda: trainer_that_waits(tmp_path, wait).train()) == [-signal.SIGTERM, -signal.SIGKILL]
    report = diagnose(tmp_path)
    assert (report.status, report.diagnosis.rank) == ("failed", 1)
