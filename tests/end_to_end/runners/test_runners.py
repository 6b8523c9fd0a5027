"""What must hold for every runner, whichever process hosts it. One row among sixteen has an id beyond the table."""

import math
from contextlib import contextmanager
from functools import partial

import pytest

from hf_sentinel import Sentinel
from hf_sentinel.contract.live import LiveModel
from hf_sentinel.loading.feed import feed_of
from hf_sentinel.monitor.indices import CheckedIndices
from hf_sentinel.probe.packing import FUSED
from hf_sentinel.recording import formats, trust
from hf_sentinel.replay.blame import Incident, blame, blame_each
from hf_sentinel.replay.experiments import Experiment, first_cure
from hf_sentinel.replay.trial import Change, Trial
from hf_sentinel.runners.first_batch import FirstBatchRunner
from hf_sentinel.runners.live.replay import LiveReplay, LiveRunner
from hf_sentinel.runners.live.replayer import Scene
from hf_sentinel.runners.recorded.moment import History, Moment
from hf_sentinel.runners.recorded.replay import RecordedRunner, Replay
from hf_sentinel.trainers import adapter_for, restore
from tests.support import faults, tiny
from tests.support.replays import last_record

BAD, BATCH, CONTROLS = 14, range(12, 16), [range(4), range(4, 8), range(8, 12)]


def trainer(folder, *callbacks):
    rows = tiny.class_rows(16)
    faults.poisoned(rows[BAD], tiny.VOCAB)
    return tiny.trainer(folder, tiny.bert(), rows, *callbacks, trainer_class=tiny.InOrder)


@contextmanager
def before_step_one(folder, in_a_worker):
    adapter = adapter_for(trainer(folder))
    feed, live = feed_of(adapter, "train", adapter.datasets()["train"], 10), LiveModel(adapter, restore)
    if in_a_worker:
        live.capsule.differs(FUSED)
    with live.witness() as witness:
        yield FirstBatchRunner(feed, witness, feed.batches([list(BATCH)])[0]), lambda row: row


@contextmanager
def from_the_record(folder, history):
    with pytest.raises(IndexError):
        trainer(folder, Sentinel(preflight=False, guard=False, diagnose=False)).train()
    record = last_record(folder)
    capsule = trust.opened(record.shared(formats.CAPSULE).read_bytes())[0]
    replay = Replay(record, capsule, math.inf, [record.batches[4]])
    with replay.worker:
        yield RecordedRunner(replay, Moment(4, history)), lambda row: (row // 4 + 1, row % 4)


@contextmanager
def in_place(folder):
    failing = trainer(folder, Sentinel(preflight=False, guard=False, diagnose=False))
    with pytest.raises(IndexError):
        failing.train()
    record, adapter = last_record(folder), adapter_for(failing)
    scene = Scene(
        step=adapter,
        model=LiveModel(adapter, restore),
        collators={"train": failing.data_collator},
        batches={},
        predict=adapter.predict,
        precaution=CheckedIndices,
    )
    replay = LiveReplay(record, scene, math.inf, [record.batches[4]], "index")
    yield LiveRunner(replay, replay.moment_of(record.batches[4])), lambda row: (row // 4 + 1, row % 4)


HOSTS = {
    "in place": in_place,
    "hollow, in a fork": partial(before_step_one, in_a_worker=False),
    "hollow, in a worker": partial(before_step_one, in_a_worker=True),
    "recorded, hollow": partial(from_the_record, history=None),
    "recorded, with weights": partial(from_the_record, history=History(0, 3)),
}


@pytest.fixture(params=HOSTS, scope="module")
def hosted(request, tmp_path_factory):
    """A runner whose own batch holds the bad row, and the function that gives its name for a row."""
    with HOSTS[request.param](tmp_path_factory.mktemp("run")) as hosted:
        yield hosted


def ids_clamped_in_rows(rows):
    return [row | {"input_ids": [min(token, tiny.VOCAB - 1) for token in row["input_ids"]]} for row in rows]


def ids_clamped_in_batch(batch):
    return {**batch, "input_ids": batch["input_ids"].clip(max=tiny.VOCAB - 1)}


def ids_clamped_in_model(model):
    return model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: ids[0].clamp(max=tiny.VOCAB - 1))


def test_only_the_bad_row_fails_and_a_trial_can_be_repeated(hosted):
    runner, name = hosted
    trials = [Trial(), Trial((name(0), name(13))), Trial((name(BAD),))]
    first, second = ([result.outcome for result in runner.run_each(trials)] for _ in range(2))
    assert first == second and first[0][0] == first[2][0] == "index" and first[1] is None


def test_both_searches_name_the_bad_row(hosted):
    runner, name = hosted
    incident = Incident(list(map(name, BATCH)), [list(map(name, group)) for group in CONTROLS])
    found = blame(incident, runner)
    assert (found.kind, found.items) == ("each", [name(BAD)])
    assert blame_each(incident, runner)[:3] == ([name(BAD)], len(BATCH), True)


@pytest.mark.parametrize(
    "change",
    [Change(rows=ids_clamped_in_rows), Change(batch=ids_clamped_in_batch), Change(model=ids_clamped_in_model)],
    ids=["rows", "batch", "model"],
)
def test_a_change_holds_for_one_trial(hosted, change):
    runner, name = hosted
    assert runner.run(Trial((name(BAD),), change)).passed
    assert runner.run(Trial((name(BAD),))).failed


def test_the_experiment_that_cures_the_batch_is_the_cause(hosted):
    experiments = [Experiment(Change(seed=1), "chance"), Experiment(Change(batch=ids_clamped_in_batch), "the ids")]
    assert first_cure(experiments, hosted[0]) == "the ids"
