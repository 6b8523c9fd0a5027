"""What `diagnose` makes of the records of several machines, seen from one that ran no rank."""

import pytest

from hf_sentinel import diagnose
from tests.support.jobs import FINISHED, NO_TRACE, SEGFAULT, SIGTERM, raised, write_rank

HOSTS = ["alpha", "bravo"]
PEER_GONE = raised(RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4242"))


@pytest.mark.parametrize(
    ("other", "first"),
    [(SIGTERM, SEGFAULT), (NO_TRACE, SEGFAULT), (NO_TRACE, raised(KeyError("x"))), (PEER_GONE, NO_TRACE)],
    ids=["terminated", "killed", "exception", "vanished"],
)
def test_a_job_has_failed_once_one_of_its_ranks_has(tmp_path, cli, other, first):
    write_rank(tmp_path, 0, HOSTS, other)
    write_rank(tmp_path, 1, HOSTS, first)
    result = cli("diagnose", tmp_path)
    assert result.exit_code == 1 and "rank 1" in result.stdout and "still running" not in result.stdout


@pytest.mark.parametrize("other", [NO_TRACE, FINISHED])
def test_a_job_that_lives_elsewhere_is_running(tmp_path, other):
    write_rank(tmp_path, 0, HOSTS, other)
    write_rank(tmp_path, 1, HOSTS, NO_TRACE)
    assert diagnose(tmp_path).status == "running"
