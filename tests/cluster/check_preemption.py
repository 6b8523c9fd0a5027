"""Jobs that real Slurm tells to end."""

import json
import shutil
import sys
from pathlib import Path

from tests.cluster.harness import wait_for
from tests.support.processes import ROOT

ALONE = "srun --nodes=1 --ntasks=1 python -m tests.support.interrupted out"
ON_BOTH = (
    "srun sh -c 'RANK=$SLURM_PROCID LOCAL_RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 MASTER_ADDR=alpha MASTER_PORT=29500 "
    "exec python -m tests.support.interrupted out {}'"
)


def waiting(cluster, folder, script, *flags, ranks=1):
    job = cluster.submit(script, folder, "--exclusive", *flags, PYTHONPATH=ROOT)
    wait_for(lambda: len(list(folder.glob("out/waiting-*"))) == ranks or "Traceback" in job.output, "the run")
    assert "Traceback" not in job.output, job.output
    return job


def preempt(cluster, folder):
    cluster.submit("true", folder, "--exclusive", "--partition=urgent").wait()


def answers(cluster, folder):
    """Return the verdict and the checkpoint: from a copy of the record without the controller, and then with it."""
    found = []
    without_squeue = ["env", f"PATH={Path(sys.executable).parent}"]
    for before, out in ((without_squeue, shutil.copytree(folder / "out", folder / "copy")), ([], folder / "out")):
        done = cluster.head.run(*before, "hf-sentinel", "diagnose", out, "--format=json", PYTHONPATH=ROOT)
        report = json.loads(done.stdout)
        assert (done.returncode, report["status"]) == (1, "interrupted"), done.stdout
        found.append((report["diagnosis"]["verdict"], Path(report["diagnosis"]["checkpoint"]).name))
    return found


def test_the_time_limit(cluster, tmp_path):
    job = waiting(cluster, tmp_path, ALONE, "--time=10")
    cluster.head.shell(f"scontrol update job={job.number} TimeLimit=1")
    assert job.wait() == "TIMEOUT"
    assert answers(cluster, tmp_path) == [("time-limit", "checkpoint-8")] * 2


def test_a_warning_of_the_time_limit_with_a_jit_checkpoint_on_two_hosts(cluster, tmp_path):
    job = waiting(cluster, tmp_path, ON_BOTH.format("jit"), "--time=3", "--signal=TERM@30", ranks=2)
    assert job.wait() == "COMPLETED"
    assert job.output.count("time-limit: SIGTERM came") == 1, job.output
    assert answers(cluster, tmp_path) == [("time-limit", "checkpoint-9")] * 2


def test_preemption_of_torchrun_on_two_hosts_with_a_requeue(cluster, tmp_path):
    launch = "torchrun --nnodes 2 --master-addr alpha --node-rank $SLURM_NODEID -m tests.support.interrupted out"
    job = waiting(cluster, tmp_path, f"srun sh -c 'exec {launch}'", ranks=2)
    preempt(cluster, tmp_path)
    assert job.state == "PENDING"
    assert answers(cluster, tmp_path) == [("preempted", "checkpoint-8")] * 2


def test_only_the_controller_knows_of_preemption_with_a_grace_time(cluster, tmp_path):
    cluster.head.shell("scontrol create PartitionName=grace Nodes=ALL PriorityTier=1 GraceTime=60")
    waiting(cluster, tmp_path, ALONE, "--partition=grace")
    preempt(cluster, tmp_path)
    assert answers(cluster, tmp_path) == [("terminated", "checkpoint-8"), ("preempted", "checkpoint-8")]


def test_scancel_is_neither_even_near_the_time_limit(cluster, tmp_path):
    job = waiting(cluster, tmp_path, ALONE, "--time=3")
    cluster.head.shell(f"scancel {job.number}")
    assert job.wait() == "CANCELLED"
    assert answers(cluster, tmp_path) == [("terminated", "checkpoint-8")] * 2
