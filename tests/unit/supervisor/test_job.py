import errno
import os
import shutil
import sys
import time

import pytest

from hf_sentinel import diagnose
from hf_sentinel.monitor.config import Config
from hf_sentinel.recording import formats, slurm
from hf_sentinel.recording.folder import RunFolder
from hf_sentinel.recording.formats import Exit, SlurmRun
from hf_sentinel.supervisor import child, repeats, restarts
from hf_sentinel.supervisor.job import Job, Plan, Registered
from hf_sentinel.supervisor.output import Clues
from hf_sentinel.supervisor.peers import Peers
from hf_sentinel.supervisor.resuming import CannotResume, after_a_requeue
from hf_sentinel.supervisor.shield import ownership
from tests.support.jobs import ATTEMPT, FINISHED, NO_TRACE, SEGFAULT, SIGTERM, write_job, write_rank
from tests.support.processes import run


def test_no_variable_of_the_supervisors_is_taken_for_a_mistyped_option(caplog):
    with Job.new() as job:
        os.environ |= job.prepare(Plan(command=["train"]))
        Config.resolve({})
    assert not caplog.text
    os.environ["HF_SENTINEL_JOBS"] = "1"
    Config.resolve({})
    assert "HF_SENTINEL_JOBS is not an option" in caplog.text


def test_a_missing_folder_means_another_machine_or_a_job_that_has_ended(monkeypatch):
    with Job.new() as job:
        os.environ |= job.prepare(Plan(command=["train"], is_restart=True))
    assert Job.current() is None
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    assert Job.current().plan().is_restart


def test_memory_has_run_out_only_on_the_host_that_srun_names(tmp_path):
    hosts = ["alpha.site", "bravo.site"]
    for rank in (0, 1):
        attempt = write_rank(tmp_path, rank, hosts, NO_TRACE).parent
    clues = Clues()
    clues.feed(b"srun: error: bravo: task 1: Out Of Memory\nsrun: error: alpha: task 0: Killed\n")
    Peers("ours", attempt).note_exit(Exit(description="exit code 1"), clues.out_of_memory)
    found = diagnose(tmp_path).diagnosis
    assert (found.verdict, found.host) == ("out-of-memory", "bravo.site")


@pytest.mark.parametrize("flaw", [None, "over its quota", "a file", "named with a:colon"])
def test_with_srun_the_jobs_folder_is_in_the_cache_unless_that_cannot_hold_it(tmp_path, monkeypatch, flaw):
    cache, copy = tmp_path / str(flaw), shutil.copyfile

    def within_the_quota(source, target):
        if flaw == "over its quota" and target.is_relative_to(cache):
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        copy(source, target)

    cache.touch() if flaw == "a file" else cache.mkdir()
    monkeypatch.setenv("HF_SENTINEL_CACHE", str(cache))
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(shutil, "copyfile", within_the_quota)
    with Job.new() as job:
        assert job.path.is_relative_to(cache) == (flaw is None)
    assert not job.path.exists() and not list(cache.glob("jobs/*"))


def test_a_process_that_cannot_write_to_the_jobs_folder_goes_on():
    code = "import sitecustomize as ours; ours._note('no folder/outputs', 'out')"
    with Job.new() as job:
        assert run(sys.executable, "-c", code, env=job.prepare(Plan(command=[]))).returncode == 0


def test_a_name_that_another_machine_has_made_does_not_cover_this_machines_files(tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    (out / "old").touch()
    time.sleep(0.05)
    with Job.new() as job:
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(ownership, "gethostname", lambda: "bravo")
            elsewhere.setattr(os.path, "lexists", lambda _: False)
            for path in (out, out / "old", out / "new"):
                ownership.Ownership(str(job.path)).will_make(str(path))
        (out / "new").touch()
        here = ownership.Ownership(str(job.path))
        assert here.is_users(str(out / "old")) and not here.is_users(str(out / "new"))
    assert os.listdir(out) == ["old"]


def test_a_run_has_finished_although_another_machines_ending_cannot_be_seen_yet(tmp_path, monkeypatch):
    attempt = write_job(tmp_path, FINISHED, NO_TRACE)[0].parent
    os.utime(attempt / "rank-1" / formats.STATUS, (0, 0))
    outcome = child.Termination(code=0, exit=Exit(), attempts=[Registered(1, attempt, str(tmp_path))])
    assert restarts.report_on(outcome) is None
    monkeypatch.setattr(repeats, "run_once", lambda *_, **__: outcome)
    assert not repeats.repeat([], 1, None).failed


@pytest.mark.parametrize("second_has_saved", [False, True])
def test_a_requeue_is_refused_only_if_two_runs_in_one_folder_have_checkpoints_to_lose(tmp_path, second_has_saved):
    for part in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        (checkpoint := tmp_path / "checkpoint-4").mkdir(exist_ok=True)
        (checkpoint / part).touch()
    saved = {formats.EVENTS: {4: str(checkpoint)}}
    meta = formats.Meta(format=formats.FORMAT, rank=0, ranks=1, pid=1, host="alpha", started=0, slurm=SlurmRun(7, 0, 0))
    for number, files in enumerate([FINISHED | saved, saved if second_has_saved else {}]):
        write_rank(tmp_path, 0, ["alpha"], files | {formats.META: meta}, attempt=f"{ATTEMPT[:-1]}{number}")
    requeued = (SlurmRun(7, 0, 0, requeues=1), RunFolder(tmp_path / "_sentinel"), str(tmp_path))
    if second_has_saved:
        with pytest.raises(CannotResume, match="several training runs"):
            after_a_requeue(*requeued)
    else:
        assert after_a_requeue(*requeued).step == 4


@pytest.mark.parametrize(("state", "starts"), [("CANCELLED", 1), ("FAILED", 2)])
def test_a_job_that_was_cancelled_is_not_submitted_again(monkeypatch, state, starts):
    monkeypatch.setattr(slurm, "ask", {7: slurm.JobFacts(state, "None", 0, 0, 0, "")}.get)
    command, shown = ["sh", "-c", "echo 'srun: job 7 queued and waiting for resources' >&2; exit 1"], []
    assert not restarts.supervise(command, restarts=1, hang_timeout=None, show=shown.append)
    assert len(shown) == starts


def test_every_supervisor_is_sent_to_the_host_that_has_the_report(tmp_path):
    hosts = ["alpha", "bravo", "charlie"]
    for rank, host in enumerate(hosts):
        meta = formats.Meta(format=formats.FORMAT, rank=rank, ranks=3, pid=1, host=host, started=0, supervisor=host)
        ending = SEGFAULT if host == "charlie" else SIGTERM
        attempt = write_rank(tmp_path, rank, hosts, ending | {formats.META: meta, formats.EXIT: Exit()}).parent
    told = []
    for host in ("charlie", "alpha", "bravo"):
        with Peers(host, attempt).turn() as concluded_on:
            told.append(concluded_on)
    assert told == [None, "charlie", "charlie"]
