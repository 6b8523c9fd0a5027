"""Runs whose output folder is on a mount with an object store's limits. As a script, this file makes those runs."""

import hashlib
import json
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.cluster.harness import wait_for
from tests.support.processes import ROOT

ALL = ("rename", "map", "overwrite", "read-open")
OF_OURS = {".gitignore", "private.txt", "skipped.jsonl", "convicted.jsonl"}


@pytest.fixture
def mounted(cluster, tmp_path):
    """Return a function that mounts one store on both nodes, and returns the store's folder and the mount point."""

    def mount(name, *limits):
        store, point = tmp_path / f"{name}-store", tmp_path / name
        store.mkdir(), point.mkdir()
        for node in cluster.nodes:
            server = node.start("/usr/bin/python3", Path(__file__).with_name("object_store.py"), store, point, *limits)
            wait_for(lambda: str(point) in node.shell("cat /proc/mounts") or server.poll() is not None, "the mount")  # noqa: B023
            assert server.poll() is None, server.stdout.read()
            stack.callback(server.communicate)
            stack.callback(node.shell, f"umount --lazy {point}")
        return store, point

    with ExitStack() as stack:
        yield mount


def python(cluster, node, *words):
    return node.run("python", "-m", *words, PYTHONPATH=ROOT, HF_SENTINEL_CACHE=cluster.local / "cache")


def files_in(store):
    return {path.name for path in store.rglob("*") if path.is_file() and "_sentinel" in path.parts}


def test_each_limit_alone_is_noticed_and_leaves_no_file(cluster, mounted):
    mounts = [mounted("plain"), *(mounted(limit, limit) for limit in ALL)]
    ask = (
        "import sys, pathlib, hf_sentinel.files as f; print(*(f.is_like_a_disk(pathlib.Path(p)) for p in sys.argv[1:]))"
    )
    done = cluster.alpha.run("python", "-c", ask, *(point for _, point in mounts), PYTHONPATH=ROOT)
    assert done.stdout.split() == ["True", *["False"] * len(ALL)]
    assert [path for store, _ in mounts for path in store.iterdir()] == []


def test_runs_are_recorded_on_their_machine_and_diagnosed_there(cluster, mounted):
    (store, point), (undeletable, other) = mounted("s3", *ALL), mounted("kept", *ALL, "delete")
    done = python(cluster, cluster.alpha, "tests.cluster.check_mounts", point, other)
    assert done.returncode == -11, done.stdout
    weights = [line for line in done.stdout.splitlines() if line.startswith("weights")]
    assert len(weights) == 3 and len(set(weights)) == 1, done.stdout
    assert done.stdout.count("so the record is in") == 6, done.stdout
    assert not [words for words in ("could not", "recording is off", "holds rows") if words in done.stdout], done.stdout

    assert files_in(store) <= OF_OURS
    assert {name for name in files_in(undeletable) if not name.startswith(".probe")} <= OF_OURS
    assert list((store / "stopped").iterdir()) == []
    assert len((store / "skipping/_sentinel/skipped.jsonl").read_text().splitlines()) == 2

    def diagnosed(name):
        said = python(cluster, cluster.alpha, "hf_sentinel", "diagnose", point / name, "--format=json").stdout
        report = json.JSONDecoder().raw_decode(said[said.index("{") :])[0]
        return report["status"], report["diagnosis"] and report["diagnosis"]["rows"]

    assert diagnosed("healthy") == ("finished", None)
    assert diagnosed("raises") == diagnosed("segfaults") == ("failed", [30])
    assert diagnosed("stopped")[0] == "stopped"
    elsewhere = python(cluster, cluster.bravo, "hf_sentinel", "diagnose", point / "segfaults")
    assert (elsewhere.returncode, "cache on alpha" in elsewhere.stdout) == (2, True), elsewhere.stdout


def make_runs(point, other):
    from hf_sentinel import Sentinel, SentinelError
    from tests.support import faults, tiny
    from tests.support.kills import OFF
    from tests.support.runs import with_bad_id

    def trainer(folder, bad_rows, *sentinel):
        return tiny.trainer(folder, tiny.bert(), with_bad_id(tiny.class_rows(), *bad_rows), *sentinel)

    for folder, sentinel in ((point / "plain", []), (point / "healthy", [Sentinel()]), (other, [Sentinel(**OFF)])):
        (healthy := trainer(folder, [], *sentinel)).train()
        print("weights", hashlib.sha256(tiny.outcome(healthy)[0]).hexdigest(), flush=True)
    trainer(point / "skipping", [3, 30], Sentinel(on_bad_row="skip", preflight=False)).train()
    with suppress(SentinelError):
        trainer(point / "stopped", [30], Sentinel()).train()
    with suppress(IndexError):
        trainer(point / "raises", [30], Sentinel(**OFF)).train()
    faults.poisoned((rows := tiny.class_rows())[30])
    tiny.trainer(point / "segfaults", faults.Classifier("segfault", (faults.POISON,)), rows, Sentinel(**OFF)).train()


if __name__ == "__main__":
    make_runs(*map(Path, sys.argv[1:]))
