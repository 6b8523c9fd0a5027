import os

from hf_sentinel.monitor.config import Config
from hf_sentinel.supervisor.job import Job, Plan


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
