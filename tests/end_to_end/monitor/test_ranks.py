"""Two real processes over gloo."""

import itertools
import json
import logging
import os
import signal
import socket
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import transformers as hf
from datasets import Dataset

from hf_sentinel import Sentinel, SentinelError, diagnose, ranks, watch
from tests.support import faults, tiny
from tests.support.processes import on_ranks, on_two_ranks
from tests.support.ranks import DDP, rank, results
from tests.support.runs import NO_DROPOUT, ONE_SGD_STEP, skipped, stream_of, with_bad_id

pytestmark = pytest.mark.trainer


def stop_of(trainer):
    try:
        trainer.train()
    except SentinelError as error:
        return error.report, trainer.state.global_step


def fixed_width(rows):
    return [{name: (value * 3)[:8] for name, value in row.items()} for row in rows]


@pytest.mark.parametrize("as_stream", [False, True], ids=["sharded", "dispatched"])
def test_a_healthy_run_is_bit_identical(tmp_path, as_stream):
    def both():
        outcomes = []
        for callbacks in ([], [Sentinel()]):
            rows = fixed_width(tiny.causal_rows(45))
            extra = {"eval_dataset": Dataset.from_list(rows[:9])}
            trainer = tiny.trainer(
                tmp_path,
                tiny.gpt2(),
                stream_of(rows) if as_stream else rows,
                *callbacks,
                extra=extra,
                max_steps=8,
                eval_strategy="steps",
                eval_steps=4,
                **DDP,
            )
            trainer.train()
            outcomes.append(tiny.outcome(trainer))
        return outcomes[0] == outcomes[1]

    assert results(tmp_path, both) == [True, True]


def test_the_preflight_is_shared_and_merged(tmp_path):
    def run():
        rows = torch.utils.data.Subset(with_bad_id(tiny.causal_rows(64), 3, 20, 63), range(64))
        return stop_of(tiny.trainer(tmp_path, tiny.gpt2(), rows, Sentinel(), **DDP))[0].to_dict()

    first, second = results(tmp_path, run)
    assert first == second and first["findings"][0]["rows"] == [3, 20, 63] and first["splits"][0]["checked"] == 64


@pytest.mark.parametrize("dispatched", [False, True])
def test_a_bad_batch_on_one_rank_stops_all_with_one_checkpoint(tmp_path, dispatched):
    def run():
        rows = with_bad_id(fixed_width(tiny.causal_rows()), 21)
        sampler = {} if dispatched else {"trainer_class": tiny.InOrder}
        return stop_of(
            tiny.trainer(
                tmp_path,
                tiny.gpt2(),
                stream_of(rows) if dispatched else rows,
                Sentinel(preflight=False),
                max_steps=6,
                **DDP | sampler,
            )
        )

    for report, steps in results(tmp_path, run):
        assert (report.diagnosis.rows, report.diagnosis.rank, report.diagnosis.step, steps) == ([21], 1, 3, 2)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    assert {path.name for path in (tmp_path / "checkpoint-2").glob("rng_state*")} == {
        "rng_state_0.pth",
        "rng_state_1.pth",
    }
    assert json.loads((tmp_path / "_sentinel/report.json").read_text())["diagnosis"]["rank"] == 1


@pytest.mark.parametrize(("size", "dispatched"), [(4, False), (1, False), (4, True)])
def test_skipping_on_one_rank_gives_the_update_of_the_other_rows(tmp_path, size, dispatched):
    rows = fixed_width(tiny.causal_rows(2 * size))

    def run():
        bad = with_bad_id(fixed_width(rows), len(rows) - 1)
        trainer = tiny.trainer(
            tmp_path, tiny.gpt2(**NO_DROPOUT), stream_of(bad) if dispatched else bad, Sentinel(on_bad_row="skip"),
            per_device_train_batch_size=size, average_tokens_across_devices=True, **ONE_SGD_STEP | DDP,
        )  # fmt: skip
        trainer.train()
        return trainer.model.state_dict()

    expected = tiny.trainer(
        tmp_path / "one", tiny.gpt2(**NO_DROPOUT), rows[:-1], per_device_train_batch_size=8, **ONE_SGD_STEP
    )
    expected.train()
    for weights in results(tmp_path, run):
        torch.testing.assert_close(weights, expected.model.state_dict())
    assert skipped(tmp_path) == [len(rows) - 1]


def test_nan_gradients_from_one_rank_are_traced_to_its_row(tmp_path):
    def run():
        rows = tiny.class_rows()
        faults.poisoned(rows[21])
        return stop_of(
            tiny.trainer(
                tmp_path,
                faults.Classifier("nan"),
                rows,
                Sentinel(preflight=False, guard=False),
                trainer_class=tiny.InOrder,
                **DDP,
            )
        )[0]

    assert [(report.diagnosis.rows, report.diagnosis.rank) for report in results(tmp_path, run)] == [([21], 1)] * 2


@pytest.mark.parametrize("way", ["segfault", "raise"])
def test_the_rank_that_failed_first_is_told_from_the_one_that_noticed(tmp_path, way):
    def run():
        rows = tiny.class_rows()
        faults.poisoned(rows[21])
        tiny.trainer(
            tmp_path,
            faults.Classifier(way),
            rows,
            Sentinel(preflight=False, guard=False),
            trainer_class=tiny.InOrder,
            **DDP,
        ).train()

    assert on_two_ranks(run)[1] == (-signal.SIGSEGV if way == "segfault" else 1)
    diagnosis = diagnose(tmp_path).diagnosis
    assert (diagnosis.verdict, diagnosis.rows, diagnosis.rank) == ("bad-sample", [21], 1)


def test_the_command_line_preflight_is_shared_by_launched_ranks(tmp_path, cli):
    rows = with_bad_id(tiny.causal_rows(60), 3, 25, 59)
    Dataset.from_list(rows).save_to_disk(tmp_path / "data", num_shards=3)
    words = ["preflight", str(tmp_path / "data"), "--vocab-size", "100", "--format", "json"]

    def run():
        from click.testing import CliRunner

        from hf_sentinel.cli import main

        return CliRunner().invoke(main, words).stdout

    assert results(tmp_path, run) == [cli(*words).stdout, ""]


def warnings_and_outcome(folder, *callbacks, before_train=lambda: None, **arguments):
    trainer = tiny.trainer(folder, tiny.gpt2(), tiny.causal_rows(), *callbacks, **DDP | arguments)
    before_train()
    with mock.patch.object(logging.getLogger("hf_sentinel"), "warning") as warn:
        trainer.train()
    return [call.args[0] % call.args[1:] for call in warn.call_args_list], tiny.outcome(trainer)


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("case", ["on rank 0 only", "on rank 1 only", "gloo cannot start"])
def test_without_a_group_of_our_own_the_job_trains_the_same_with_one_warning(tmp_path, case):
    def run():
        _, plain = warnings_and_outcome(tmp_path)
        if case == "gloo cannot start" and rank() == 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "no-such-device"
        callbacks = [Sentinel()] * (case in ("gloo cannot start", f"on rank {rank()} only"))
        warnings, watched = warnings_and_outcome(tmp_path, *callbacks)
        return warnings, watched == plain

    (first, same), (second, also_same) = results(tmp_path, run)
    [warning] = first + second
    assert same and also_same and "each rank is watched by itself" in warning


def test_a_rank_that_is_late_is_waited_for_however_short_our_patience(tmp_path):
    def run():
        ranks._LONGEST_ARRIVAL = ranks._SHORTEST_ARRIVAL = 0.2
        return warnings_and_outcome(tmp_path, Sentinel(), before_train=lambda: time.sleep(2 * (rank() == 0)))[0]

    assert results(tmp_path, run) == [[], []]


@pytest.mark.slow
def test_a_rank_that_stalls_in_its_loader_fails_the_job_at_its_own_timeout(tmp_path):
    def run():
        torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=8))
        pad, calls = hf.DataCollatorForSeq2Seq(tiny.tokenizer()), itertools.count()
        process = os.getpid()

        def stalls(rows):
            while rank() == 1 and os.getpid() == process and next(calls) >= 3 and not (tmp_path / "failed").exists():
                time.sleep(0.1)
            return pad(rows)

        trainer = tiny.trainer(tmp_path, tiny.gpt2(), tiny.causal_rows(), Sentinel(), collator=stalls, **DDP)
        with pytest.raises(RuntimeError, match="Timed out" if rank() == 0 else None):
            trainer.train()
        (tmp_path / "failed").touch()

    assert on_two_ranks(run) == [0, 0]
    found = diagnose(tmp_path).diagnosis
    assert (found.rank, found.host, found.phase) == (1, socket.gethostname(), "data") and "in stalls" in found.stack


def test_our_own_work_may_take_longer_than_the_jobs_timeout():
    def run():
        torch.distributed.init_process_group("gloo")
        joined = ranks.Ranks.announced()
        joined.connect(have_met=False)
        joined.timeout = 1.5
        joined._group._set_default_timeout(timedelta(seconds=1.5))
        assert joined.first(lambda: time.sleep(4) or "done") == "done"
        for flags in itertools.product([False, True], repeat=3):
            assert joined.any(flags[joined.rank]) is any(flags)
        assert joined.gather("x" * joined.rank) == ["", "x", "xx"]
        torch.distributed.barrier()

    assert on_ranks(3, run) == [0, 0, 0]


def test_a_collective_waits_as_long_as_the_job_would_and_not_only_as_long_as_forming_may_take():
    def run():
        torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=16))  # Forming may take a quarter.
        job = ranks.Ranks.announced()
        torch.distributed.barrier()
        job.connect(have_met=True)
        time.sleep(4.5 * job.rank)
        assert job.connected and job.means([job.rank, 3]) == [0.5, 3]
        assert job.gather(job.rank, to_all=False) == [[0, 1], []][job.rank] and job.first(lambda: job.rank) == 0

    assert on_two_ranks(run) == [0, 0]


def test_a_loop_whose_ranks_make_uneven_passes_finishes(tmp_path):
    def run():
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(faults.Classifier())
        pad = hf.DataCollatorWithPadding(tiny.tokenizer())
        loader, steps = torch.utils.data.DataLoader(tiny.class_rows(8 + 8 * rank()), 4, collate_fn=pad), 0
        with watch(model, loader, run_dir=tmp_path) as batches, model.join():
            next(iter(batches)) if rank() == 0 else None
            for batch in batches:
                model(**batch)["loss"].backward()
                steps += 1
        return steps

    assert results(tmp_path, run) == [2, 4]
