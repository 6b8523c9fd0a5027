"""The vote of each step, among three real processes."""

import itertools
import os
import signal
import socket
import tempfile
import time

import pytest
import torch.distributed as dist

from hf_sentinel.failure import Failure
from hf_sentinel.ranks import Ranks
from tests.support.processes import on_ranks


def joined():
    dist.init_process_group("gloo")
    return Ranks.current()


def refuse(*_):
    raise ConnectionRefusedError


@pytest.mark.parametrize("case", ["one machine", "one rank elsewhere", "no such sockets", "a path too long"])
def test_every_rank_hears_whether_any_said_yes(case):
    def run():
        tempfile.tempdir = folder
        if case == "one rank elsewhere" and os.environ["RANK"] == "2":
            socket.socket.connect = refuse
        if case == "no such sockets":
            del socket.AF_UNIX
        ranks = joined()
        assert (ranks._ballot is not None) == (case == "one machine")
        for flags in itertools.product([False, True], repeat=3):
            assert ranks.any(flags[ranks.rank]) is any(flags)
        assert ranks.gather(ranks.rank) == [0, 1, 2] and not os.listdir(folder)
        dist.barrier()

    with tempfile.TemporaryDirectory("x" * 120 * (case == "a path too long")) as folder:
        assert on_ranks(3, run) == [0, 0, 0]


def test_a_slow_rank_is_waited_for_whatever_the_default_timeout():
    def run():
        socket.setdefaulttimeout(0.01)
        ranks = joined()
        for slow in (0, 2):
            time.sleep(1.2 * (ranks.rank == slow))
            assert ranks._ballot.any(ranks.rank == slow) is True
        dist.barrier()

    assert on_ranks(3, run) == [0, 0, 0]


@pytest.mark.parametrize("dead", [0, 2])
def test_the_ranks_that_are_left_fail_as_having_only_noticed(dead):
    def run():
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        ranks = joined()
        ranks.any(False)
        if ranks.rank == dead:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.2)
        with pytest.raises(RuntimeError) as caught:
            ranks.any(False)
        assert Failure.of(caught.value).kind == "peer"

    assert on_ranks(3, run) == [-signal.SIGKILL if rank == dead else 0 for rank in range(3)]


def test_an_interrupted_vote_does_not_count_in_the_next_run_and_no_socket_is_left_open():
    def run():
        ranks = joined()
        if ranks.rank == 1:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(KeyboardInterrupt):
                ranks.any(True)
        (line, *_), ranks = ranks._ballot._lines, Ranks.current()
        assert [ranks.any(ranks.rank == 2 and turn == 1) for turn in range(3)] == [False, True, False]
        assert line.fileno() == -1
        dist.barrier()

    assert on_ranks(3, run) == [0, 0, 0]
