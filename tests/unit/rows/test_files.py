"""Which data files a process has read or names."""

import json
import os
import subprocess
import sys

import datasets
import pytest
import yaml

from hf_sentinel.rows import noting
from hf_sentinel.rows.files import DataFile, data_files
from hf_sentinel.rows.records import rows_in
from hf_sentinel.supervisor.job import Job, Plan
from tests.support.data_files import noted  # noqa: F401

ROWS = '{"text": "one"}\n{"text": "two"}\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train"])
    for name in ("data/a.jsonl", "data/b.json", "data/unused.jsonl", "out/predictions.jsonl", "c.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(ROWS)


def names():
    return {os.path.relpath(file.name): file.was_read for file in data_files()}


@pytest.mark.parametrize(
    "settings",
    [
        {"datasets": [{"path": "data/a.jsonl"}, {"path": "json", "data_files": ["data/b.*"]}]},
        {"dataset": "first, second", "dataset_dir": "data"},
        ["--dataset", "data/a.jsonl#500", "data/b.json"],
    ],
)
def test_a_config_or_command_names_only_the_files_that_it_uses(tmp_path, settings):
    registry = {"first": "a.jsonl", "second": "b.json", "third": "unused.jsonl"}
    (tmp_path / "data/dataset_info.json").write_text(json.dumps({k: {"file_name": v} for k, v in registry.items()}))
    if isinstance(settings, dict):
        (tmp_path / "x.yaml").write_text(yaml.safe_dump(settings | {"output_dir": "out"}))
    sys.argv += ["x.yaml"] if isinstance(settings, dict) else [*settings, "--output_dir", "out"]
    assert names() == {"data/a.jsonl": False, "data/b.json": False}


def test_load_dataset_is_noted_on_a_warm_cache_too(tmp_path, noted):  # noqa: F811
    for _ in range(2):
        noting.loaded.clear()
        datasets.load_dataset("json", data_files="c.jsonl", cache_dir=str(tmp_path / "cache"))
        assert names() == {"c.jsonl": True}


def test_a_download_is_read_from_the_cache_under_its_name(tmp_path, noted, monkeypatch):  # noqa: F811
    datasets.load_dataset("json", data_files="c.jsonl", cache_dir=str(tmp_path / "cache"))
    (tmp_path / "cache/json").rename(tmp_path / "cache/org___my_rows")
    cache = noting.loaded.pop()[1].replace("/json/", "/org___my_rows/")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    sys.argv += ["--dataset", "org/MyRows"]
    (named,) = data_files()
    noting.loaded.append(("org/MyRows", cache, ["hf://datasets/org/MyRows@main/train.parquet"]))
    assert data_files() == [DataFile("org/MyRows (train)", True, named.shards)]
    assert [(str(place), row) for place, row in rows_in(named)][1] == ("org/MyRows (train) row 1", {"text": "two"})


SCRIPT = """
import json, pathlib, sys
from hf_sentinel.rows.files import data_files, nothing_noted
pathlib.Path("config.json").write_text("{}"), open("written.jsonl", "w"), open("config.json"), open(0)
pathlib.Path("data/b.json").read_text()
with nothing_noted():
    open("data/unused.jsonl")
sys.path.append("site-packages")
import plots
plots.load(b"c.jsonl")
print(json.dumps([file.name for file in data_files()]))
"""


def test_a_supervised_command_notes_the_data_that_it_opens_and_not_a_librarys_own(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/plots.py").write_text("open('fontlist.json')\ndef load(name): open(name)")
    (tmp_path / "fontlist.json").write_text(
        '{"_version": 390, "afmlist": [{"fname": "a"}], "ttflist": [{"fname": "b"}]}'
    )
    with Job.new() as job:
        variables = job.prepare(Plan(command=[]))
        done = subprocess.run([sys.executable, "-c", SCRIPT], env=variables, capture_output=True, check=True, input=b"")
    assert list(map(os.path.relpath, json.loads(done.stdout))) == ["data/b.json", "c.jsonl"]
