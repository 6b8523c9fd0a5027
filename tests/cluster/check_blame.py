"""Two hosts train, and row 21 fails on the second. The report names the host, the rank and the row."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from tests.cluster.harness import finish, wait_for
from tests.support.processes import ROOT

SCRIPT = Path(__file__).with_name("train_blame.py")
CULPRIT = ("bad-sample", [21], 1, "bravo")


@pytest.fixture(autouse=True)
def importable_tests(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def train(cluster, *words, **options):
    outputs = [finish(one) for one in cluster.torchrun(SCRIPT, *words, **options)]
    assert all(one.returncode for one in outputs), outputs
    return [one.stdout for one in outputs]


def diagnosed(host, *folders):
    done = host.run("hf-sentinel", "diagnose", *folders, "--format", "json")
    assert done.returncode == 1, done.stdout
    return json.loads(done.stdout[done.stdout.index("{") :])


def blamed(report):
    return tuple(report["diagnosis"][name] for name in ("verdict", "rows", "rank", "host"))


def copies(cluster, folder):
    return [shutil.copytree(node.path(cluster.local / "out"), folder / node.name) for node in cluster.nodes]


def end_the_rank(host, launcher):
    next(one for one in host.processes() if str(SCRIPT) in one.cmdline()[:3]).terminate()
    finish(launcher)


def points_to_bravo(report):
    found = report["diagnosis"]
    assert (*blamed(report), found["suspects"], report["machine"]) == ("inconclusive", [], None, None, [], [])
    return "on bravo" in found["cause"] and "on bravo" in found["next"]


def test_a_segfault_under_accelerate_is_diagnosed_from_the_login_node(cluster, tmp_path):
    config = (ROOT / "examples/accelerate/two_cpus.yaml").read_text().replace("num_machines: 1", "num_machines: 2")
    (tmp_path / "two.yaml").write_text(config.replace("127.0.0.1", "alpha") + "main_process_port: 29500\n")
    launch = ["accelerate", "launch", "--config_file", tmp_path / "two.yaml", "--machine_rank"]
    starts = [node.start(*launch, at, SCRIPT, tmp_path / "out", "segfault") for at, node in enumerate(cluster.nodes)]
    outputs = [finish(one).stdout for one in starts]
    assert "SIGSEGV" in outputs[1], outputs
    assert blamed(diagnosed(cluster.head, tmp_path / "out")) == CULPRIT


def test_without_a_shared_disk_each_record_stands_alone_and_copies_can_be_joined(cluster, tmp_path):
    train(cluster, cluster.local / "out", "segfault")
    first, second = copies(cluster, tmp_path)
    assert points_to_bravo(diagnosed(cluster.alpha, cluster.local / "out"))
    alone = diagnosed(cluster.bravo, cluster.local / "out")
    assert blamed(alone) == CULPRIT and "none here of rank 0 on alpha" in alone["notes"][-1]
    assert blamed(diagnosed(cluster.head, second, first)) == CULPRIT


@pytest.mark.parametrize("way", ["bad id", "nan"])
def test_a_stop_leaves_its_report_on_every_disk(cluster, way):
    assert all("rank 1 on bravo" in output for output in train(cluster, cluster.local / "out", way))
    assert [blamed(diagnosed(node, cluster.local / "out")) for node in cluster.nodes] == [CULPRIT] * 2


def test_a_kill_that_leaves_no_trace_is_found(cluster, tmp_path):
    train(cluster, tmp_path / "out", "kill")
    assert blamed(diagnosed(cluster.head, tmp_path / "out")) == CULPRIT


def test_a_job_is_running_until_both_hosts_vanish(cluster, tmp_path):
    starts = cluster.torchrun(SCRIPT, tmp_path / "out", "stall")
    wait_for(lambda: any("in die" in path.read_text() for path in tmp_path.rglob("rank-1/pulse.json")), "the hang")
    done = cluster.head.run("hf-sentinel", "diagnose", tmp_path / "out")
    assert done.returncode == 0 and "still running" in done.stdout
    victims = [one for node in cluster.nodes for one in node.processes()]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for one in victims:
            one.send_signal(number)
    for start in starts:
        start.send_signal(signal.SIGCONT)  # nsenter stops when its child does.
        finish(start)
    assert diagnosed(cluster.head, tmp_path / "out")["status"] == "failed"


@pytest.mark.parametrize(("ending", "words"), [("Timed out waiting", []), ("SIGABRT", ["watchdog"])])
def test_a_timeout_is_blamed_on_the_rank_that_was_late(cluster, tmp_path, ending, words):
    waiting, late = cluster.torchrun(SCRIPT, cluster.local / "out", "hang", 20, *words)
    assert ending in finish(waiting).stdout
    end_the_rank(cluster.bravo, late)
    assert points_to_bravo(diagnosed(cluster.alpha, cluster.local / "out"))
    report = diagnosed(cluster.head, *copies(cluster, tmp_path))
    assert blamed(report) == CULPRIT and report["diagnosis"]["failure"].startswith("hang")


def test_a_hang_on_another_host_is_named_by_a_supervisor_that_runs_no_rank_of_it(cluster, tmp_path):
    launch = ["torchrun", "--nnodes", 2, "--master-addr", "alpha", "--node-rank"]
    late = cluster.bravo.start(*launch, 1, SCRIPT, tmp_path / "out", "hang")
    done = cluster.alpha.run(
        "hf-sentinel", "run", "--hang-timeout", 60, "--", *launch, 0, SCRIPT, tmp_path / "out", "hang"
    )
    end_the_rank(cluster.bravo, late)
    assert done.returncode == 1 and "rank 1 on bravo fell behind" in done.stdout and "in die" in done.stdout, (
        done.stdout
    )
    assert "verdict[bad-sample]: train[21]" in done.stdout and "rank 1 on bravo)" in done.stdout, done.stdout
