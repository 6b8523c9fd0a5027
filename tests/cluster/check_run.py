"""`hf-sentinel run` around srun and inside it, with and without the disks that machines usually share."""

import json
import shlex
import shutil
import sys

import pytest

from tests.cluster import restartable
from tests.cluster.harness import finish, wait_for
from tests.support.processes import ROOT, run

ROW = f"train[{restartable.ROW}]"
CHECKS_OFF = {"HF_SENTINEL_PREFLIGHT": 0, "HF_SENTINEL_GUARD": 0}
LAUNCH = "torchrun --nnodes 2 --master-addr alpha --node-rank $SLURM_NODEID"
BOTH_WAYS = pytest.mark.parametrize("way", ["around", "inside"])


def command(way, *arguments, options=""):
    training = "sh -c " + shlex.quote(f"exec {LAUNCH} {restartable.__file__} {' '.join(map(str, arguments))}")
    ours = f"hf-sentinel run {options} --"
    return {"around": f"{ours} srun {training}", "inside": f"srun {ours} {training}", "plain": f"srun {training}"}[way]


def weights(folder):
    return [(folder / f"weights-{rank}").read_text() for rank in (0, 1)]


def reports(output):
    """Return the JSON reports in a job's output."""
    starts = [place + 1 for place in range(len(output)) if output.startswith("\n{\n", place)]
    return [json.JSONDecoder().raw_decode(output, start)[0] for start in starts]


def kill_training(node):
    """Kill the launcher and the rank, and leave any supervisor."""
    for one in node.processes():
        if one.name() != "hf-sentinel":
            one.kill()


@pytest.fixture(scope="module")
def undisturbed(running_cluster, tmp_path_factory):
    """The weights of the job without Sentinel."""
    job = running_cluster.submit(command("plain", "out"), folder := tmp_path_factory.mktemp("plain"))
    assert job.wait() == "COMPLETED", job.output
    return weights(folder)


@BOTH_WAYS
def test_a_bad_row_of_the_second_host_stops_the_job_before_step_1(cluster, tmp_path, way):
    job = cluster.submit(command(way, "out", "bad-id", options="--format json"), tmp_path)
    assert job.wait() == "FAILED", job.output
    (report,) = reports("\n" + job.output)
    assert [(one["rule"], one["rows"]) for one in report["findings"]] == [("token-out-of-vocab", [restartable.ROW])]
    assert report["diagnosis"] is None and not list(tmp_path.glob("out/checkpoint-*"))


@BOTH_WAYS
def test_with_the_checks_off_the_crash_is_bisected_to_that_row(cluster, tmp_path, way):
    job = cluster.submit(command(way, "out", "bad-id", options="--format json"), tmp_path, **CHECKS_OFF)
    assert job.wait() == "FAILED", job.output
    (report,) = reports(job.output)
    found = report["diagnosis"]
    assert (found["verdict"], found["rows"], found["rank"]) == ("bad-sample", [restartable.ROW], 1)
    assert found["host"] == "bravo"


@pytest.mark.parametrize("way", ["around", "around, with a cache on each host", "inside"])
def test_a_job_whose_second_host_is_killed_ends_with_the_same_weights(cluster, tmp_path, undisturbed, way):
    cache = {"HF_SENTINEL_CACHE": cluster.local / "cache"} if "cache" in way else {}
    job = cluster.submit(command(way[:6], "out", "pause", options="--restarts 1"), tmp_path, **cache)
    wait_for((tmp_path / "paused").exists, "the pause")
    kill_training(cluster.bravo) if way == "inside" else cluster.bravo.kill()
    assert job.wait() == "COMPLETED", job.output
    assert job.output.count(f"resuming from {tmp_path}/out/checkpoint-4") == 2
    assert weights(tmp_path) == undisturbed


def test_a_host_that_comes_back_with_a_new_supervisor_resumes_with_the_other(cluster, tmp_path, undisturbed):
    def start(node, rank):
        launch = LAUNCH.replace("$SLURM_NODEID", str(rank)).split()
        return node.start(
            "hf-sentinel", "run", "--restarts=1", "--", *launch, restartable.__file__, "out", "pause", cwd=tmp_path
        )

    first, second = start(cluster.alpha, 0), start(cluster.bravo, 1)
    wait_for((tmp_path / "paused").exists, "the pause")
    cluster.bravo.kill()
    finish(second)
    while "restarting" not in (line := first.stdout.readline()):
        assert line
    for done in map(finish, [start(cluster.bravo, 1), first]):
        assert done.returncode == 0 and "resuming from" in done.stdout, done.stdout
    assert weights(tmp_path) == undisturbed


def test_a_hang_on_another_host_is_ended_there_and_restarted(cluster, tmp_path, undisturbed):
    job = cluster.submit(command("around", "out", "pause", options="--restarts 1 --hang-timeout 60"), tmp_path)
    assert job.wait() == "COMPLETED", job.output
    assert weights(tmp_path) == undisturbed


def test_with_no_shared_disk_every_host_resumes_and_leaves_the_row_out(cluster, tmp_path):
    line = command("inside", cluster.local / "out", "segfault", "each-node", options="--restarts 1")
    job = cluster.submit(line, tmp_path, HF_SENTINEL_CACHE=cluster.local / "cache")
    assert job.wait() == "COMPLETED", job.output
    assert job.output.count("resuming from") == 2 and f"setting aside {ROW}" in job.output
    assert len(set(weights(tmp_path))) == 1


@BOTH_WAYS
def test_no_host_resumes_from_a_checkpoint_that_one_of_them_lacks(cluster, tmp_path, way):
    job = cluster.submit(command(way, cluster.local / "out", "pause", options="--restarts 1"), tmp_path)
    wait_for((tmp_path / "paused").exists, "the pause")
    saved = cluster.alpha.path(cluster.local / "out/checkpoint-2/model.safetensors")
    before = saved.stat().st_mtime_ns
    kill_training(cluster.bravo)
    assert job.wait() == "FAILED", job.output
    assert "cannot resume" in job.output and "resuming from" not in job.output
    assert "shared disk" in job.output
    assert saved.stat().st_mtime_ns == before


@BOTH_WAYS
def test_preflight_only_gives_one_report_and_trains_nowhere(cluster, tmp_path, way):
    job = cluster.submit(command(way, "out", options="--preflight-only --format json"), tmp_path)
    assert job.wait() == "COMPLETED", job.output
    assert len(reports("\n" + job.output)) == 1
    assert not (tmp_path / "out").exists() and not list(tmp_path.glob("weights-*"))


def test_a_rehearsal_around_srun_passes_and_leaves_nothing(cluster, tmp_path):
    job = cluster.submit(command("around", "out", options="--rehearse"), tmp_path)
    assert job.wait() == "COMPLETED", job.output
    assert "ok[load]" in job.output and not (tmp_path / "out").exists()


def test_a_host_that_cannot_be_steered_does_not_train_for_real(cluster, tmp_path):
    words = shlex.split(command("around", "out", options="--rehearse").replace("srun", "srun -N2"))
    done = cluster.head.run(*words, cwd=tmp_path, HF_SENTINEL_CACHE=cluster.local / "cache")
    assert done.returncode == 2 and "Set HF_SENTINEL_CACHE" in done.stdout, done.stdout
    assert not (tmp_path / "out").exists()


@BOTH_WAYS
def test_a_preempted_job_says_so_and_resumes_when_it_is_requeued(cluster, tmp_path, undisturbed, way):
    job = cluster.submit("exec " + command(way, "out", "pause", options="--restarts 1"), tmp_path, "--exclusive")
    wait_for((tmp_path / "paused").exists, "the pause")
    cluster.submit("true", tmp_path, "--exclusive", "--partition=urgent").wait()
    assert job.output.count("verdict[preempted]") == 1 and "restarting (" not in job.output, job.output
    cluster.head.shell(f"scontrol update job={job.number} StartTime=now")
    assert job.wait() == "COMPLETED", job.output
    assert job.output.count(f"resuming from {tmp_path}/out/checkpoint-4") == 2
    assert weights(tmp_path) == undisturbed


def test_from_the_login_node_the_queue_is_no_hang_and_scancel_is_final(cluster, tmp_path):
    cluster.submit("sleep 8", tmp_path, "--exclusive")
    ours = ["hf-sentinel", "run", "--restarts=1", "--hang-timeout=4", "--", "srun", "--nodes=2"]
    running = cluster.head.start(*ours, "sh", "-c", "touch began; while echo; do sleep 0.5; done", cwd=tmp_path)
    wait_for(lambda: (tmp_path / "began").exists() or running.poll() is not None, "the job")
    cluster.head.shell("scancel --user=root")
    output = finish(running).stdout
    assert output.count("queued and waiting") == 1 and "not restarting: the job was told to end" in output, output


def test_the_ranks_meet_again_when_torchrun_has_counted_a_restart_on_one_host_only(cluster, tmp_path):
    script = """if True:
        import os, pathlib, time, torch.distributed as dist
        from hf_sentinel.ranks import Ranks

        is_first, is_second_rank = not os.path.exists("died"), os.environ["RANK"] == "1"
        time.sleep(0 if is_first else 5 * is_second_rank)  # Or gloo would read the last start's address from the store.
        ranks = Ranks.launched()
        print("restarts:", os.environ["TORCHELASTIC_RESTART_COUNT"], "connected:", ranks.connected, flush=True)
        dist.barrier()
        if is_first and is_second_rank:
            pathlib.Path("died").touch()
            os._exit(1)
        time.sleep(600 * is_first)
    """
    launch = [
        "torchrun",
        "--nnodes=2",
        "--max-restarts=1",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=alpha:29500",
        "--no-python",
    ]
    starts = [node.start(*launch, "python", "-c", script, cwd=tmp_path) for node in cluster.nodes]
    output = "".join(finish(one).stdout for one in starts)
    assert output.count("connected: True") == 4 and output.count("restarts: 1") == 1, output


def test_the_guides_sbatch_file(cluster, tmp_path):
    folder = shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("out"))
    assert (folder / "train.sbatch").read_text() in (ROOT / "docs/guides/gpus.md").read_text()
    for words in (["--make-data"], []):  # The hosts have no way to the Hub, so this also fills the cache.
        run(sys.executable, "train.py", "data", *words, cwd=folder)
    shutil.rmtree(folder / "out")
    job = cluster.submit(folder / "train.sbatch", folder)
    assert job.wait() == "COMPLETED", job.output
    assert job.output.count("skipped train[57]") == 1
    assert len(list(folder.glob("out/train/checkpoint-2/rng_state_*"))) == 2
