"""`hf-sentinel run`, on any program."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import transformers

from hf_sentinel import messages
from hf_sentinel.process import describe_exit, fatal_signal
from hf_sentinel.supervisor.output import Clues
from hf_sentinel.supervisor.repeats import FailureCounts
from tests.support.fake_cuda import LINES
from tests.support.processes import ROOT, free_port, run

SENTINEL = [sys.executable, "-m", "hf_sentinel"]
SCRIPT = """
import os, pathlib, sys, torch, transformers
from tests.support import faults, tiny

if transformers.__version__.startswith("4."):  # On CPU ranks it loads the optimizer to "cpu:0", which torch refuses.
    torch.serialization.register_package(0, lambda _: None, lambda storage, to: storage if to == "cpu:0" else None)
way, fault = sys.argv[1:]
rows = tiny.class_rows()
faults.poisoned(rows[21], tiny.VOCAB if way == "bad id" else faults.POISON)
model = faults.Classifier(None if way in ("none", "bad id") else way)
callbacks = [faults.DiesOnce(5, fault, "struck", rank=int(os.environ.get("WORLD_SIZE", 1)) - 1)] if fault else []
tiny.trainer("out", model, rows, *callbacks, trainer_class=tiny.InOrder, save_strategy="steps", save_steps=2).train()
pathlib.Path("pushed").touch()
"""


def supervised(*words, **options):
    return run(*SENTINEL, "run", *words, **options)


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return "train.py"


def two_ranks():
    config = ROOT / "examples/accelerate/two_cpus.yaml"
    return "accelerate", "launch", "--config_file", config, "--main_process_port", free_port()


def test_streams_pass_through_and_success_is_silent():
    result = supervised("--", "sh", "-c", "cat; echo problem >&2", input="typed")
    assert (result.returncode, result.stdout, result.stderr) == (0, "typed", "problem\n")


def test_a_terminal_stays_a_terminal():
    parent, child = pty.openpty()
    command = [*SENTINEL, "run", "--", "sh", "-c", "test -t 0 -a -t 1 -a -t 2"]
    assert subprocess.run(command, stdin=child, stdout=child, stderr=child, timeout=60).returncode == 0
    os.close(parent), os.close(child)


@pytest.mark.parametrize(
    ("shell", "told"), [("kill -SEGV $$", "SIGSEGV"), ("exit 137", "SIGKILL"), ("exit 3", "exit code 3")]
)
def test_the_exit_is_decoded(shell, told):
    result = supervised("--", "sh", "-c", shell)
    assert result.returncode == 1 and told in result.stdout


def test_windows_status_codes_are_decoded_signed_or_not():
    assert describe_exit(3221225477) == describe_exit(-1073741819) == "Windows status 0xC0000005 (access violation)"
    assert (fatal_signal(0xC0000374), describe_exit(0xC0000374)[-17:]) == ("SIGABRT", "(heap corruption)")
    assert fatal_signal(0xC000012D) is None and "paging file" in describe_exit(0xC000012D)
    assert (fatal_signal(0xC0001234), describe_exit(0xC0001234)) == (None, "Windows status 0xC0001234")


def test_a_plain_windows_exit_code_is_no_signal(monkeypatch):
    monkeypatch.delattr(signal, "SIGKILL")
    assert [describe_exit(code) for code in (130, 139)] == ["exit code 130", "exit code 139"]


def test_commands_are_quoted_for_windows(monkeypatch):
    monkeypatch.setattr(messages, "sys", SimpleNamespace(platform="win32"))
    words = ["show", r"C:\runs\out", "C:\\my runs\\", "a;b", '["x"]']
    assert messages.shell_line(words) == r'show C:\runs\out "C:\my runs\\" "a;b" "[""x""]"'


@pytest.mark.parametrize(
    ("form", "meaning"), [("linux", "embedding lookup"), ("windows", "a label"), ("triton", "< 32000")]
)
def test_assert_lines_are_read_behind_a_progress_bar_and_across_reads(form, meaning):
    clues, text = Clues(), (" 12%|#  | 3/25 [00:01]" + LINES[form] * 900).encode()
    for start in range(0, len(text), 1000):
        clues.feed(text[start : start + 1000])
    assert len(clues.asserts) == 1 and meaning in clues.asserts[0]


def test_an_unknown_program_is_one_line_and_exit_two():
    result = supervised("--", "no-such-program")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


def test_a_signal_is_passed_on_and_only_the_jobs_own_processes_are_ended(tmp_path):
    bystander = subprocess.Popen(["sleep", "60"])
    shell = "setsid sleep 60 & echo $! > pid; trap 'echo got it > signalled; exit 9' TERM; touch ready; wait"
    supervisor = subprocess.Popen([*SENTINEL, "run", "--restarts", "2", "--", "sh", "-c", shell], cwd=tmp_path)
    while not (tmp_path / "ready").exists():
        time.sleep(0.05)
    time.sleep(0.2)
    supervisor.send_signal(signal.SIGTERM)
    assert supervisor.wait(30) == 1 and (tmp_path / "signalled").exists()
    escaped = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(escaped) or psutil.Process(escaped).status() == psutil.STATUS_ZOMBIE
    assert bystander.poll() is None
    bystander.kill(), bystander.wait()


@pytest.mark.parametrize("code", [0, 3])
def test_a_job_that_the_command_leaves_running_goes_on_and_can_still_print(tmp_path, code):
    upload = "until test -e go; do sleep 0.05; done; echo sent; echo done >&2; touch uploaded"
    command = [*SENTINEL, "run", "--hang-timeout", "600", "--", "sh", "-c", f"({upload}) & exit {code}"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        assert job.wait(60) == bool(code)
        (tmp_path / "go").touch()
        printed, warned = job.communicate(timeout=60)
    assert printed.endswith("sent\n") and warned.endswith("done\n") and (tmp_path / "uploaded").exists()
    assert code or (printed, warned) == ("sent\n", "done\n")


def test_what_a_failed_start_left_running_is_named_and_ended_before_a_restart(tmp_path):
    shell = "test -e pid && exit; sleep 600 & echo $! > pid; exit 3"
    result = supervised("--restarts", 1, "--", "sh", "-c", shell, cwd=tmp_path)
    left = int((tmp_path / "pid").read_text())
    assert result.returncode == 0 and f"left running: sleep ({left})" in result.stderr
    assert not psutil.pid_exists(left) or psutil.Process(left).status() == psutil.STATUS_ZOMBIE


def test_repeats_are_counted_by_signature(tmp_path):
    shell = "echo >> runs; case $(wc -l < runs) in 2|4) kill -SEGV $$;; 5) exit 3;; esac"
    result = json.loads(supervised("--repeat", 6, "--format", "json", "--", "sh", "-c", shell, cwd=tmp_path).stdout)
    assert (result["runs"], result["failed"], sorted(map(len, result["failures"].values()))) == (6, 3, [1, 2])
    assert FailureCounts(runs=10).interval == pytest.approx((0, 0.2775), abs=1e-4)


def test_a_silent_program_is_ended_and_a_talking_one_is_not():
    assert "no output for 1 s" in supervised("--hang-timeout", 1, "--", "sleep", 60).stdout
    talking = "for i in 1 2 3 4 5 6 7 8; do echo; sleep 0.5; done"
    assert supervised("--hang-timeout", 3, "--", "sh", "-c", talking).returncode == 0


@pytest.mark.slow
def test_the_time_in_which_a_job_is_suspended_is_no_hang():
    suspends = "sleep 0.2; kill -STOP $PPID; sleep 11; kill -CONT $PPID; sleep 2"
    assert supervised("--hang-timeout", 8, "--", "sh", "-c", suspends).returncode == 0


@pytest.mark.slow
def test_an_unedited_script_is_checked_without_training(tmp_path, script):
    result = supervised("--preflight-only", "--format", "json", "--", "python", script, "bad id", "", cwd=tmp_path)
    assert (result.returncode, json.loads(result.stdout)["findings"][0]["rows"]) == (1, [21])
    assert os.listdir(tmp_path) == [script]


@pytest.mark.slow
def test_two_ranks_survive_a_row_that_segfaults_and_a_kill(tmp_path, script):
    environment = {"HF_SENTINEL_PREFLIGHT": "0", "HF_SENTINEL_GUARD": "0"}
    result = supervised("--restarts", 3, "--", *two_ranks(), script, "segfault", "kill", cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    assert "after a process died of SIGSEGV" in result.stderr and "finished without train[21]\n" in result.stderr
    assert [line.rsplit("/")[-1] for line in result.stderr.splitlines() if "resuming from" in line][::2] == [
        "checkpoint-2",
        "checkpoint-4",
    ]
    assert (tmp_path / "out/checkpoint-6").exists()


@pytest.mark.slow
def test_a_hang_names_the_rank_that_fell_behind(tmp_path, script):
    environment = {"HF_SENTINEL_PREFLIGHT": "0", "HF_SENTINEL_GUARD": "0"}
    result = supervised("--hang-timeout", 25, "--", *two_ranks(), script, "none", "hang", cwd=tmp_path, env=environment)
    assert result.returncode == 1 and f"rank 1 on {socket.gethostname()} fell behind" in result.stderr
    assert f"rank 0 on {socket.gethostname()} is at step 5" in result.stderr and "in die" in result.stderr


@pytest.mark.slow
def test_rerun_settles_what_a_replay_cannot_and_leaves_the_outputs_alone(tmp_path, script):
    environment = {"HF_SENTINEL_PREFLIGHT": "0", "HF_SENTINEL_GUARD": "0", "HF_SENTINEL_RECORD": "ids"}
    assert (
        "inconclusive" in supervised("--", "python", script, "none", "segfault", cwd=tmp_path, env=environment).stdout
    )
    result = run(*SENTINEL, "diagnose", tmp_path / "out", "--rerun", "--format", "json", env=environment)
    assert json.loads(result.stdout)["diagnosis"]["verdict"] == "not-reproduced"
    assert not (tmp_path / "pushed").exists() and not (tmp_path / "out/checkpoint-6").exists()


def test_a_bad_set_up_is_never_retried(monkeypatch):
    from hf_sentinel.report import Diagnosis, Report
    from hf_sentinel.supervisor import restarts

    for verdict, starts in (("bad-setup", 1), ("not-reproduced", 3)):
        shown = []
        monkeypatch.setattr(
            restarts, "report_on", lambda _, verdict=verdict: Report(diagnosis=Diagnosis(verdict=verdict, cause=""))
        )
        assert not restarts.supervise(["false"], restarts=2, hang_timeout=None, show=shown.append)
        assert len(shown) == starts


@pytest.mark.slow
@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="needs enable_jit_checkpoint")
def test_a_rank_that_outlives_its_launcher_gets_the_time_to_save_on_sigterm(tmp_path):
    slow_disk = "import time, torch; save = torch.save; torch.save = lambda *a, **k: (time.sleep(2), save(*a, **k))"
    script = f"{slow_disk}; from tests.support.interrupted import *; jit_trainer('out').train()"
    words = [
        *SENTINEL,
        "run",
        "--restarts=1",
        "--format=json",
        "--",
        "sh",
        "-c",
        '"$0" -c "$1"; true',
        sys.executable,
        script,
    ]
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE) as running:
        while not (tmp_path / "out/waiting-0").exists():
            assert running.poll() is None
            time.sleep(0.1)
        running.terminate()
        found = json.loads(running.communicate(timeout=120)[0])["diagnosis"]
    assert (running.returncode, found["verdict"]) == (1, "preempted")
    assert found["checkpoint"].endswith("checkpoint-9")
