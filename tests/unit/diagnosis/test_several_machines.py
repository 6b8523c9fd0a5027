"""What `diagnose` makes of the records of several machines, seen from one that ran no rank."""

import json
import os
import time

import pytest

from hf_sentinel import Report, diagnose, process
from hf_sentinel.diagnosis import liveness
from hf_sentinel.failure import NON_FINITE_GRADIENTS
from hf_sentinel.recording import formats, record
from hf_sentinel.supervisor.hangs import HangWatch
from hf_sentinel.supervisor.job import Job, Plan
from tests.support.jobs import (
    BACKWARD,
    BARRIER,
    FINISHED,
    NO_TRACE,
    OWN_CODE,
    READS_THE_LOSS,
    SEGFAULT,
    SIGTERM,
    raised,
    stood,
    watchdog,
    write_job,
    write_rank,
)

HOSTS = ["alpha", "bravo"]
DistBackendError = type("DistBackendError", (RuntimeError,), {})
PEER_GONE = raised(RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4242"))
GLOO_TIMEOUT = raised(
    RuntimeError("[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 600000ms for recv operation to complete")
)
BLOCKING_WAIT = raised(
    DistBackendError(
        "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1580, OpType=ALLREDUCE, NumelIn=1, "
        "NumelOut=1, Timeout(ms)=600000) ran for 600004 milliseconds before timing out."
    )
)
NCCL_TIMEOUT = stood("optimizer", 41, READS_THE_LOSS) | watchdog()
LATE = stood("forward", 40, OWN_CODE)
ENDED_FOR_A_HANG = {formats.EXIT: formats.Exit(description="no progress for 30 s", hung=True)}
NOT_FINITE = {formats.ENDING: formats.Ending(state="failed", time=0, failure=NON_FINITE_GRADIENTS)}
CASES = {  # What the rank that waited leaves, what the one that failed first leaves, and its failure.
    "crash, then SIGTERM": (SIGTERM, SEGFAULT, "SIGSEGV"),
    "crash, then SIGKILL": (NO_TRACE, SEGFAULT, "SIGSEGV"),
    "exception, then SIGKILL": (NO_TRACE, raised(KeyError("x")), "KeyError"),
    "crash, then NCCL's timeout": (NCCL_TIMEOUT, SEGFAULT, "SIGSEGV"),
    "crash, then --hang-timeout": (stood("optimizer", 41, READS_THE_LOSS) | ENDED_FOR_A_HANG, SEGFAULT, "SIGSEGV"),
    "a slow clock": (raised(DistBackendError("NCCL error: system error")), raised(KeyError(), 9e9), "KeyError"),
    "a data server hangs up": (PEER_GONE, raised(ConnectionResetError(104, "Connection reset by peer")), "Connection"),
    "assert, then SIGTERM": (SIGTERM | {formats.STATUS: (5, "data"), formats.PULSE: formats.Pulse(timeout=600)},
                             watchdog() | {formats.PULSE: formats.Pulse(timeout=600)}, "SIGABRT"),
    "vanished under gloo": (PEER_GONE, NO_TRACE, "SIGKILL"),
    "vanished under NCCL": (NCCL_TIMEOUT, NO_TRACE, "SIGKILL"),
    "killed while it saved": (SIGTERM | stood("optimizer", 41, BARRIER, seconds=40),
                              stood("forward", 40, OWN_CODE, seconds=40), "SIGKILL"),
    "NCCL's timeout": (NCCL_TIMEOUT, LATE | SIGTERM, "hang"),
    "NCCL's timeout, late rank left alone": (NCCL_TIMEOUT, LATE, "hang"),
    "NCCL's timeout, both aborted": (NCCL_TIMEOUT, LATE | watchdog(OWN_CODE), "hang"),
    "NCCL's timeout, the GIL held": (NCCL_TIMEOUT, SIGTERM, "hang"),
    "NCCL's timeout, sharded": (stood("forward", 41, OWN_CODE) | watchdog(OWN_CODE), LATE | SIGTERM, "hang"),
    "NCCL's timeout, older records": (watchdog(BARRIER), SIGTERM, "hang"),
    "NCCL's blocking wait": (stood("backward", 41, BACKWARD) | BLOCKING_WAIT, LATE | SIGTERM, "hang"),
    "gloo's timeout": (stood("backward", 41, BACKWARD) | GLOO_TIMEOUT, stood("backward", 40, BACKWARD), "hang"),
    "gloo's timeout, woken too late": (stood("backward", 41, BACKWARD) | GLOO_TIMEOUT,
                                       LATE | PEER_GONE | {formats.STATUS: (5, "backward")}, "hang"),
    "an unknown timeout": (stood("optimizer", None, BARRIER) | raised(RuntimeError("no")), LATE | SIGTERM, "hang"),
    "--hang-timeout": (stood("optimizer", 41, READS_THE_LOSS, seconds=30) | ENDED_FOR_A_HANG,
                       stood("forward", 40, OWN_CODE, seconds=30), "hang"),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("rank", [0, 1])
def test_the_first_rank_to_fail_is_named_with_its_host_and_rows(tmp_path, cli, case, rank):
    waited, first, failure = CASES[case]
    write_job(tmp_path, *([waited, first] if rank else [first, waited]))
    result = cli("diagnose", tmp_path, "--format", "json")
    found = json.loads(result.stdout)["diagnosis"]
    assert (result.exit_code, found["rank"], found["host"]) == (1, rank, HOSTS[rank])
    assert found["failure"].startswith(failure) and found["suspects"] == [10 * rank, 10 * rank + 1]
    report = Report.from_json(result.stdout)
    assert all(f"rank {rank} on {HOSTS[rank]})" in page for page in (str(report), report._repr_html_()))


def test_a_machine_that_vanished_with_several_ranks_is_named_but_none_of_them(tmp_path):
    write_job(tmp_path, PEER_GONE, SIGTERM, NO_TRACE, NO_TRACE, hosts=["alpha", "alpha", "bravo", "bravo"])
    found = diagnose(tmp_path).diagnosis
    assert (found.rank, found.host) == (None, "bravo")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([NCCL_TIMEOUT] * 2, "the network"),
        ([PEER_GONE] * 2, "the network"),
        ([SIGTERM | stood("optimizer", 41, BARRIER, seconds=40), SIGTERM | stood("forward", 40, OWN_CODE, seconds=40)],
         "SIGTERM"),
    ],
)  # fmt: skip
def test_no_rank_is_named_if_none_failed_by_itself(tmp_path, files, cause):
    write_job(tmp_path, *files)
    found = diagnose(tmp_path).diagnosis
    assert (found.rank, found.host, found.suspects, cause in found.cause) == (None, None, [], True)


@pytest.mark.parametrize("other", [NO_TRACE, FINISHED])
def test_a_job_that_lives_elsewhere_is_running(tmp_path, other):
    write_job(tmp_path, other, NO_TRACE)
    assert diagnose(tmp_path).status == "running"


def test_a_pulse_tells_whether_a_job_lives_whatever_the_clocks_say(tmp_path, monkeypatch):
    pulses = [path / formats.PULSE for path in write_job(tmp_path, LATE, LATE)]
    for path in pulses:
        os.utime(path, (time.time() - 3600,) * 2)
    monkeypatch.setattr(liveness, "_PATIENCE", 0.05)
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", lambda _: pulses[1].write_text(pulses[1].read_text() + " "))
        assert diagnose(tmp_path).status == "running"
    assert diagnose(tmp_path).status == "failed"


@pytest.mark.parametrize("files", [*(case[0] for case in CASES.values() if case[0]), watchdog(), NOT_FINITE])
def test_a_machine_that_only_waited_blames_nothing_of_its_own(tmp_path, monkeypatch, files):
    monkeypatch.setattr(liveness, "_PATIENCE", 0)
    monkeypatch.setattr("hf_sentinel.diagnosis.explainer.another_attempt_passed", lambda _: "an earlier attempt")
    write_rank(tmp_path, 0, HOSTS, files)
    report = diagnose(tmp_path)
    found = report.diagnosis
    assert (found.verdict, found.rank, found.host, found.suspects, report.machine) == (
        "inconclusive",
        None,
        None,
        [],
        [],
    )
    assert "on bravo" in found.cause and "on bravo" in found.next
    assert report.notes == ["these records are of rank 0 on alpha; there is none here of rank 1 on bravo"]


@pytest.mark.parametrize("files", [SEGFAULT, stood("data", 40, OWN_CODE) | SIGTERM])
def test_a_machine_that_failed_by_itself_needs_no_other(tmp_path, files):
    write_rank(tmp_path, 1, HOSTS, files)
    found = diagnose(tmp_path).diagnosis
    assert (found.rank, found.host) == (1, "bravo")


@pytest.mark.parametrize("order", ["ab", "ba", "aba"])
def test_the_folders_of_all_machines_give_one_report_in_any_order(tmp_path, cli, order):
    write_rank(tmp_path / "a", 0, HOSTS, NCCL_TIMEOUT)
    write_rank(tmp_path / "b", 1, HOSTS, LATE | SIGTERM)
    assert diagnose(tmp_path / "a").diagnosis.host is None
    report = diagnose(*(tmp_path / name for name in order))
    assert (report.diagnosis.rank, report.diagnosis.host, report.diagnosis.suspects) == (1, "bravo", [10, 11])
    assert "rank 1 on bravo fell behind; rank 0 on alpha only waited" in report.diagnosis.evidence and not report.notes
    assert (
        json.loads(cli("diagnose", *(tmp_path / name for name in order), "--format", "json").stdout) == report.to_dict()
    )


def test_the_folders_of_different_runs_are_refused(tmp_path, cli):
    write_rank(tmp_path / "a", 0, HOSTS, SIGTERM)
    write_rank(tmp_path / "b", 1, HOSTS, SEGFAULT, attempt="attempt-20260102-000000-000000-0000")
    result = cli("diagnose", tmp_path / "a", tmp_path / "b")
    assert (result.exit_code, "different runs" in result.stderr, result.stderr.count("\n")) == (2, True, 1)


@pytest.mark.parametrize("last", [SEGFAULT, SIGTERM])
def test_the_batches_of_a_large_job_are_read_for_few_ranks(tmp_path, monkeypatch, last):
    write_job(tmp_path, *[SIGTERM] * 31, last, hosts=[f"node{rank // 8}" for rank in range(32)])
    read, read_ring = set(), record.read_ring
    monkeypatch.setattr(record, "read_ring", lambda path: read.add(path) or read_ring(path))
    assert diagnose(tmp_path).diagnosis.rank == (31 if last is SEGFAULT else None)
    assert 0 < sum(path.name == formats.RING for path in read) <= 9


def test_a_hang_on_other_machines_is_noticed_without_touching_a_process_here(tmp_path, monkeypatch):
    ranks = write_job(tmp_path, stood("optimizer", 41, READS_THE_LOSS), LATE)
    for name in ("running", "send"):
        monkeypatch.setattr(process, name, None)
    now = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with Job.new() as job:
        job.prepare(Plan(command=[]))
        job.register(ranks[0].parent)
        watch, answers = HangWatch(job, 30), []
        for path in ranks:
            (path / formats.STACKS).touch()
            os.utime(path / formats.STATUS, (0, 0))
        for _ in range(3):
            now[0] += 20
            answers.append(watch.check(0))
    assert answers == [None, None, "no progress for 30 s; rank 1 on bravo fell behind"]
