"""Checking ahead where nothing can fork. The work is copied into a new interpreter."""

import csv
import functools
import json
import os
import pickle
import sqlite3
import subprocess
import sys
import threading
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers as hf
from datasets import Dataset, load_from_disk
from PIL import Image, ImageFile

from hf_sentinel import Sentinel, preflight
from hf_sentinel.hosts import parcel, spawned, throwaway
from hf_sentinel.hosts.throwaway import Unchecked
from tests.support import tiny
from tests.support.customised import PAD, Rows, same_with_and_without
from tests.support.processes import run
from tests.support.runs import stopped

pytestmark = pytest.mark.trainer
slow = pytest.mark.slow
SHIFT, IGNORED = 0, -100


@pytest.fixture(autouse=True)
def cannot_fork(monkeypatch):
    monkeypatch.delattr(os, "fork", raising=False)
    yield
    while spawned._idle:
        spawned._idle.pop().stop()


def rows_with_a_bad_id():
    rows = tiny.class_rows()
    rows[17]["input_ids"][1] = tiny.VOCAB
    return rows


def named(report):
    return [(finding.rule, finding.severity, list(finding.rows)) for finding in report.findings]


def test_stored_ids_under_a_stock_collator_are_stopped_before_step_one(tmp_path):
    trainer = tiny.trainer(tmp_path, tiny.bert(), rows_with_a_bad_id(), Sentinel())
    report = stopped(trainer)
    assert (named(report), report.gaps, report.diagnosis) == ([("token-out-of-vocab", "error", [17])], [], None)
    assert trainer.state.global_step == 0


@slow
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_view_without_its_unused_columns_keeps_its_row_numbers(tmp_path, on_disk):
    dataset = Dataset.from_list([row | {"text": "unused"} for row in rows_with_a_bad_id()])
    if on_disk:
        dataset.save_to_disk(tmp_path / "rows")
        dataset = load_from_disk(tmp_path / "rows")
    report = preflight(tiny.trainer(tmp_path, tiny.bert(), dataset.select(range(10, 40))))
    assert (report.bad_rows(source=True), report.gaps) == ([7], [])


class Pair(NamedTuple):
    left: int
    right: int


class Options(dict):
    __getattr__ = dict.__getitem__


class ClosesWhenPickled(torch.utils.data.Dataset):
    """It holds much that plain pickling refuses, and is made ready for a loader's workers as many datasets are."""

    def __init__(self, folder):
        self.rows, self.lock, self.pair, self.options = rows_with_a_bad_id(), threading.Lock(), Pair(1, 2), Options(a=1)
        (folder / "offsets").write_bytes(bytes(range(48)))
        self.file, self.unused = (folder / "offsets").open("rb"), (number for number in range(3))
        self.map = np.memmap(folder / "offsets", mode="r")

    def __getstate__(self):
        self.file.close()
        return {}

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        with self.lock:
            self.file.seek(self.map[index] * self.pair.left * self.options.a)
            return self.rows[same(self.file.read(1)[0])]


@functools.cache
def same(number):
    return number


@slow
def test_own_code_is_checked_ahead_and_its_pickling_hooks_are_not_called(tmp_path):
    dataset = ClosesWhenPickled(tmp_path)
    report = preflight(tiny.trainer(tmp_path, tiny.bert(), dataset, collator=lambda rows: PAD(rows)))
    assert (named(report), report.gaps) == ([("token-out-of-vocab", "error", [17])], [])
    assert (dataset.file.tell(), next(dataset.unused), same.cache_info().currsize) == (0, 0, 0)


@slow
def test_code_that_cannot_be_copied_is_left_to_the_guard_and_the_headline_says_so(tmp_path, caplog):
    rows, database = rows_with_a_bad_id(), sqlite3.connect(":memory:")
    dataset = Rows(lambda index: rows[database.execute("select ?", [index]).fetchone()[0]], len(rows))
    report = stopped(tiny.trainer(tmp_path, tiny.bert(), dataset, Sentinel(), collator=PAD))
    assert (report.diagnosis.verdict, report.diagnosis.source_rows) == ("bad-sample", [17])
    assert '"train" is unchecked and left to the guard, as its code uses a Connection object' in caplog.text


@slow
@pytest.mark.parametrize("patched", ["a class", "a module"])
def test_a_patch_that_mends_the_rows_never_stops_the_run(tmp_path, monkeypatch, patched):
    owner, name = hf.DataCollatorWithPadding, "__call__"
    if patched == "a module":
        owner, name = hf.data.data_collator, "pad_without_fast_tokenizer_warning"
    original = getattr(owner, name)

    @functools.wraps(original)
    def clamped(*args, **kwargs):
        batch = original(*args, **kwargs)
        batch["input_ids"].clamp_(max=tiny.VOCAB - 1)
        return batch

    monkeypatch.setattr(owner, name, clamped)
    report = same_with_and_without(
        tmp_path, lambda folder, callbacks: tiny.trainer(folder, tiny.bert(), rows_with_a_bad_id(), *callbacks)
    )
    assert [finding["severity"] for finding in report["findings"]] == ["warning"]
    assert f"{name}, which another process lacks" in str(report["gaps"])


@slow
def test_the_copy_has_the_runs_globals_settings_and_random_state(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "SHIFT", 7)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)

    def read():
        from PIL import ImageFile

        return SHIFT, ImageFile.LOAD_TRUNCATED_IMAGES, float(torch.rand(())), np.random.rand(), Pair(1, 2)

    assert throwaway.once(read, 30) == throwaway.once(read, 30) == read()
    assert type(throwaway.once(read, 30)[-1]) is Pair


@slow
def test_the_copy_has_the_interpreters_settings_and_a_module_shares_its_globals(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--classes", "3"])
    this, limit = sys.modules[__name__], csv.field_size_limit(1 << 20)

    def read():
        global SHIFT
        SHIFT = 5
        return sys.argv, csv.field_size_limit(), this.SHIFT

    try:
        assert throwaway.once(read, 30) == (sys.argv, 1 << 20, 5)
    finally:
        csv.field_size_limit(limit)


@slow
def test_a_new_interpreter_reads_text_as_the_run_does():
    script = "import sys; from hf_sentinel.hosts import spawned\n"
    script += "print(*spawned.results_of([lambda: [(sys.flags.utf8_mode, sys.flags.optimize)]], 30, False))"
    result = run(sys.executable, "-X", "utf8", "-O", "-c", script, env={"LC_ALL": "C.UTF-8"})
    assert result.stdout.strip() == "(1, 1)", result.stderr


@slow
@pytest.mark.parametrize("way", ["globals", "the script", "a pickle", "a patch"])
def test_what_only_the_run_has_is_never_blamed_on_a_row(monkeypatch, way):
    monkeypatch.setattr(sys.modules["__main__"], "Pair", Pair, raising=False)
    monkeypatch.setattr(json, "loads", lambda text: text)
    work = {
        "globals": lambda: globals()["SHIFT"] + 1,
        "the script": lambda: sys.modules["__main__"].Pair(1, 2),
        "a pickle": lambda: pickle.loads(b"c__main__\nPair\n(I1\nI2\ntR."),
        "a patch": lambda: json.loads("no JSON"),
    }[way]
    assert work()
    with pytest.raises(Unchecked, match="which another process lacks"):
        throwaway.once(work, 30)


@slow
def test_code_that_depends_on_the_hashes_of_this_process_is_left_unchecked():
    classes = {hash("good"): 0}
    with pytest.raises(Unchecked, match="other numbers in another process"):
        throwaway.once(lambda: classes[hash("good")], 30)


class Tagger(hf.BertForTokenClassification):
    def forward(self, input_ids, attention_mask, labels):
        logits = super().forward(input_ids, attention_mask).logits
        return {"loss": torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, ignore_index=IGNORED)}


@slow
def test_the_model_is_measured_with_what_the_script_has_set_in_its_module(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "IGNORED", 255)
    labels = [[0, 1, {17: 255, 20: 7}.get(number, 2)] for number in range(24)]
    rows = [{"input_ids": [5, 6, 7 + at], "attention_mask": [1] * 3, "labels": row} for at, row in enumerate(labels)]
    report = preflight(tiny.trainer(tmp_path, tiny.bert(Tagger), rows, collator=hf.default_data_collator))
    assert named(report) == [("label-out-of-range", "error", [20])]


@slow
def test_a_row_that_only_a_registered_plugin_can_read_is_no_error(tmp_path, monkeypatch):
    rows = tiny.class_rows()
    Image.init()
    monkeypatch.setitem(Image.EXTENSION, ".mine", "PNG")

    def read(index):
        if index == 17:
            Image.new("L", (1, 1)).save(SimpleFile())
        return rows[index]

    class SimpleFile:
        name, write = "image.mine", staticmethod(len)

    report = preflight(tiny.trainer(tmp_path, tiny.bert(), Rows(read, len(rows)), collator=PAD))
    assert read(17) and named(report) == [("malformed-row", "warning", [17])]


@slow
def test_a_row_that_the_users_own_code_refuses_is_an_error(tmp_path):
    rows = {index: row for index, row in enumerate(tiny.class_rows()) if index != 17}
    report = preflight(tiny.trainer(tmp_path, tiny.bert(), Rows(lambda index: rows[index], 48), collator=PAD))
    assert named(report) == [("malformed-row", "error", [17])]


WRITES = {
    "open": lambda path: open(path, "w").close(),
    "delete": os.remove,
    "torch": lambda path: torch.save(0, path),
    "sqlite": lambda path: sqlite3.connect(path).execute("create table mine (n)"),
    "a program": lambda path: subprocess.run(["rm", path], check=True),
}


@slow
@pytest.mark.parametrize("way", WRITES)
def test_the_users_files_are_out_of_reach(tmp_path, way):
    (path := tmp_path / "kept").touch()
    with pytest.raises(Unchecked):
        throwaway.once(functools.partial(WRITES[way], str(path)), 30)
    assert path.read_bytes() == b""


@slow
def test_a_file_of_the_users_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "unguarded.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Unchecked, match="imports your module unguarded"):
        throwaway.once(lambda: __import__("unguarded"), 30)


@slow
def test_a_module_that_torch_writes_as_it_is_imported_is_not_the_users():
    script = "from hf_sentinel.hosts import spawned\n"
    script += "print(*spawned.results_of([lambda: [__import__('torch.distributed.nn').__name__]], 30, False))"
    result = run(sys.executable, "-c", script)
    assert result.stdout.strip() == "torch", result.stderr


TRAINS_WHEN_IMPORTED = """
import pathlib, transformers
from hf_sentinel import Sentinel
from tests.support import tiny

class OwnTrainer(transformers.Trainer):
    pass

(folder := pathlib.Path(__file__).parent).joinpath("starts").open("a").write("x")
trainer = tiny.trainer(folder, tiny.bert(), tiny.class_rows(8), Sentinel(), trainer_class=OwnTrainer)
trainer.train()
"""


@slow
def test_a_module_that_trains_as_it_is_imported_runs_once(tmp_path, monkeypatch):
    (tmp_path / "trains.py").write_text(TRAINS_WHEN_IMPORTED)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("hf_sentinel.hosts.worker._idle", None)
    assert __import__("trains").trainer.state.global_step == 2
    del sys.modules["trains"]
    assert (tmp_path / "starts").read_text() == "x"


@slow
def test_a_model_that_writes_a_file_does_so_only_in_training(tmp_path):
    class Writes(hf.BertForSequenceClassification):
        def forward(self, input_ids, attention_mask, labels):
            (tmp_path / "written").touch()
            return super().forward(input_ids, attention_mask, labels=labels)

    assert preflight(tiny.trainer(tmp_path, tiny.bert(Writes), tiny.class_rows(8))).ok
    assert not (tmp_path / "written").exists()


@slow
def test_a_copy_is_capped_and_a_large_array_matters_only_if_it_is_used(monkeypatch):
    monkeypatch.setattr(parcel, "_MOST_BYTES", 1 << 20)
    held, rows = [np.zeros(1 << 20), 3], [bytes([number]) * 100_000 for number in range(20)]
    assert throwaway.once(lambda: held[1], 30) == 3
    for work in (lambda: len(held[0]), lambda: len(rows)):
        with pytest.raises(Unchecked, match="too large to copy"):
            throwaway.once(work, 30)


@slow
def test_a_hang_or_a_crash_costs_only_its_own_question():
    with pytest.raises(throwaway.OutOfTime):
        throwaway.once(lambda: threading.Event().wait(), 0.3)
    with pytest.raises(Unchecked, match="exit code 3"):
        throwaway.once(lambda: os._exit(3), 30)
    first = throwaway.once(os.getpid, 30)
    assert first != os.getpid() and throwaway.once(os.getpid, 30) == first
