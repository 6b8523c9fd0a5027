"""Two real ranks whose supervisors have told them different things."""

import json
import os
import shutil
from datetime import timedelta

import pytest
import torch.distributed as dist

from hf_sentinel.supervisor import agreement
from hf_sentinel.supervisor.agreement import Beginning
from hf_sentinel.supervisor.job import Resume
from hf_sentinel.supervisor.resuming import CannotResume, make_way
from tests.support import tiny
from tests.support.processes import on_two_ranks


@pytest.fixture
def out(tmp_path):
    tiny.trainer(tmp_path, tiny.gpt2(), tiny.causal_rows(16), save_strategy="steps", save_steps=2).train()
    return tmp_path


def at(out, step):
    return Resume(str(out / f"checkpoint-{step}"), step, None)


def test_the_ranks_begin_alike_or_not_at_all(out):
    later = Beginning(resume=at(out, 4), set_aside={"train": {1: "bad-sample"}})
    earlier = Beginning(resume=at(out, 2), set_aside={"train": {7: "bad-sample"}})
    for host in "01":  # Each rank finds this relative path on a disk of its own.
        shutil.copytree(out / "checkpoint-2", out / host / "checkpoint-2")
    (out / "1/checkpoint-2/optimizer.pt").unlink()
    runs = [
        (later, earlier),
        (later, Beginning()),
        (later, Beginning(objection="on bravo, the set-up is at fault")),
        (Beginning(resume=Resume("checkpoint-2", 2, None)), Beginning()),
    ]

    def rank():
        dist.init_process_group("gloo")
        os.chdir(out / str(own := dist.get_rank()))
        agreement.announce(is_restart=not own)  # The second rank's supervisor is new.
        dist.barrier()
        answers = []
        for number, offers in enumerate(runs):
            try:
                agreed = agreement.settle(offers[own], number, is_restart=not own)
                answers.append([agreed.resume.step, sorted(agreed.set_aside["train"])])
            except CannotResume as error:
                answers.append(str(error))
        (out / f"answers-{own}").write_text(json.dumps(answers))
        dist.barrier()

    assert on_two_ranks(rank) == [0, 0]
    first, second = (json.loads((out / f"answers-{own}").read_text()) for own in (0, 1))
    assert first == second
    assert first[:3] == [[2, [1, 7]], [4, [1]], "on bravo, the set-up is at fault"]
    assert "checkpoint-2 is not whole on" in first[3]


@pytest.mark.slow
def test_a_rank_that_is_under_no_supervisor_is_never_waited_for_at_first_and_ends_a_restart(out):
    def rank():
        dist.init_process_group("gloo", timeout=timedelta(seconds=20))
        if dist.get_rank() == 0:
            assert agreement.settle(Beginning(), 1, is_restart=False) is None
            with pytest.raises(CannotResume, match="not every rank"):
                agreement.settle(Beginning(resume=at(out, 4)), 2, is_restart=True)
        dist.barrier()

    assert on_two_ranks(rank) == [0, 0]


def test_a_checkpoint_that_another_machine_lacks_is_moved_and_not_written_over(out):
    make_way(at(out, 2), at(out, 4))
    assert [path.name for path in out.glob("checkpoint-*")] == ["checkpoint-2"]
    assert len(list(out.glob("_before-restart-*/checkpoint-4/model.safetensors"))) == 1
