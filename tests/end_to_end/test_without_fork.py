"""Real commands in new interpreters, which lack what Python lacks on Windows."""

import json
import os
import sys
import time

import pytest

from tests.support import tiny
from tests.support.processes import ROOT, run
from tests.support.without_fork import sitecustomize as without_fork

pytestmark = [pytest.mark.trainer, pytest.mark.slow]
SENTINEL = [sys.executable, "-m", "hf_sentinel"]
UNGUARDED = """
import pathlib, sys, torch
from tests.support import faults, tiny
import helpers

with open("starts", "a") as starts:
    starts.write("script ")
helpers.PADDING = tiny.PAD

class Rows(torch.utils.data.Dataset):
    rows = tiny.class_rows(24)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] | {"labels": 7 if index == 17 and "bad" in WORDS else index % 3}

class Collator:
    def __call__(self, rows):
        return {"input_ids": helpers.padded(rows), "labels": torch.tensor([row["labels"] for row in rows])}

WORDS = sys.argv
deaths = [faults.DiesOnce(int(word[-1]), word[:-1], word) for word in sys.argv[1:] if word != "bad"]
options = {"collator": Collator(), "save_strategy": "steps", "save_steps": 2}
trainer = tiny.trainer("out", tiny.bert(), Rows(), *deaths, **options)
trainer.train()
pathlib.Path("weights").write_bytes(tiny.outcome(trainer)[0])
"""
HELPERS = """
import torch

with open("starts", "a") as starts:
    starts.write("helpers ")
PADDING = None

def padded(rows):
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=PADDING)
"""


@pytest.fixture
def command(tmp_path):
    (tmp_path / "train.py").write_text(UNGUARDED)
    (tmp_path / "helpers.py").write_text(HELPERS)
    environment = {without_fork.VARIABLE: "1", "PYTHONPATH": f"{ROOT}{os.pathsep}{without_fork.FOLDER}"}
    return lambda *words, **more: run(*words, cwd=tmp_path, env=environment | more, timeout=900)


def test_the_children_of_these_tests_lack_what_windows_lacks(command):
    tries = "import os; assert not hasattr(os, 'fork'); __name__ = 'hf_sentinel.x'; import signal as s; "
    assert command(sys.executable, "-c", tries + "assert not hasattr(s, 'SIGKILL')").returncode == 0
    assert "No module named 'fcntl' on Windows" in command(sys.executable, "-c", tries + "import fcntl").stderr


def test_classes_in_an_unguarded_script_are_checked_and_no_file_runs_twice(command, tmp_path):
    result = command(*SENTINEL, "run", "--", sys.executable, "train.py", "bad")
    told = result.stdout + result.stderr
    assert result.returncode == 1 and "error[label-out-of-range]" in told and "train[17]" in told, told
    assert "unchecked" not in told and "1 of 24 rows" in told, told
    assert (tmp_path / "starts").read_text() == "helpers script " and not (tmp_path / "weights").exists()


def test_a_silent_exit_and_a_hang_are_resumed_to_the_weights_of_a_plain_run(command, tmp_path):
    assert command(sys.executable, "train.py").returncode == 0
    plain = (tmp_path / "weights").read_bytes()
    command("rm", "-r", "out", "weights", "starts")
    options = ["--restarts", 2, "--hang-timeout", 60]
    unchecked = {"HF_SENTINEL_PREFLIGHT": "0", "HF_SENTINEL_GUARD": "0", "HF_SENTINEL_RECORD": "ids"}
    result = command(*SENTINEL, "run", *options, "--", sys.executable, "train.py", "exit3", "hang5", **unchecked)
    told = result.stdout + result.stderr
    assert result.returncode == 0, told
    assert all(words in told for words in ("exit code 0", "no progress for 60 s", "checkpoint-2", "checkpoint-4")), told
    assert (tmp_path / "weights").read_bytes() == plain
    assert (tmp_path / "starts").read_text() == "helpers script " * 3


def test_a_rehearsal_chooses_its_batches_and_leaves_nothing(command, tmp_path):
    result = command(*SENTINEL, "run", "--rehearse", "--", sys.executable, "train.py")
    assert result.returncode == 0 and "unchecked" not in result.stdout, result.stdout + result.stderr
    assert "longest" in result.stdout and not list(tmp_path.glob("out/checkpoint-*"))


def test_a_killed_run_leaves_no_copy_of_its_rows(command, tmp_path):
    script = """
import os, time
from hf_sentinel.hosts import throwaway
for _ in throwaway.results_of([lambda: (time.sleep(seconds) for seconds in (0, 60))], 60):
    os._exit(len(os.listdir(os.environ["TMPDIR"])))
"""
    (folder := tmp_path / "temporary").mkdir()
    assert command(sys.executable, "-c", script, TMPDIR=str(folder)).returncode == 1
    deadline = time.monotonic() + 30
    while any(folder.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(folder.iterdir())


def test_a_file_is_checked_shown_and_cleaned(command, tmp_path):
    rows = tiny.causal_rows()
    rows[17]["input_ids"][1] = tiny.VOCAB
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    limit = ["--vocab-size", tiny.VOCAB]
    result = command(*SENTINEL, "preflight", "rows.jsonl", *limit)
    assert result.returncode == 1 and "rows.jsonl:18" in result.stdout
    assert str(tiny.VOCAB) in command(*SENTINEL, "show", "rows.jsonl", 17, *limit).stdout
    assert command(*SENTINEL, "clean", "rows.jsonl", "--output", "clean.jsonl", *limit).returncode == 0
    assert len((tmp_path / "clean.jsonl").read_text().splitlines()) == len(rows) - 1
