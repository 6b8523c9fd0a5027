import os

from hf_sentinel import diagnose
from hf_sentinel.monitor.config import Config
from hf_sentinel.recording.formats import Exit
from hf_sentinel.supervisor.job import Job, Plan
from hf_sentinel.supervisor.output import Clues
from hf_sentinel.supervisor.peers import Peers
from tests.support.jobs import NO_TRACE, write_rank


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
