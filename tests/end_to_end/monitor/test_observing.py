"""Sentinel watches the user's loader, fetcher and collator, and never stands in for them."""

import gc
import json
import multiprocessing
import random
import weakref
from collections.abc import Mapping

import pytest
import torch
import transformers as hf
from datasets import Dataset
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, dataloader

from hf_sentinel import InputError, Sentinel, SentinelError
from tests.support import bends, tiny
from tests.support.bends import PAD, Bent
from tests.support.runs import stopped, stream_of, with_bad_id

pytestmark = pytest.mark.trainer


def bent(chosen, rows=None, **arguments):
    made = Bent(rows or tiny.class_rows(32), **arguments)
    for bend in sorted(chosen, key=bends.ALL.index):
        bend(made)
    return made


def assert_unharmed(folder, chosen, **arguments):
    outcomes = []
    for name, callbacks in (("plain", []), ("watched", [Sentinel()])):
        with bent(chosen, num_train_epochs=2, **arguments) as made:
            trainer = made.trainer(folder / name, *callbacks)
            trainer.train()
            outcomes.append(tiny.outcome(trainer))
    assert outcomes[0] == outcomes[1]
    findings = json.loads((folder / "watched/_sentinel/report.json").read_text())["findings"]
    assert not [finding for finding in findings if finding["severity"] == "error"]


@pytest.mark.parametrize("bend", bends.ALL)
def test_a_bent_run_is_unharmed(tmp_path, bend, caplog):
    assert_unharmed(tmp_path, [bend])
    assert "a fault" not in caplog.text and "training goes on" not in caplog.text


@pytest.mark.slow
@settings(max_examples=12)
@example([bends.fetcher_reads_in_bins, bends.iterator_is_patched_to_look, bends.window_is_sorted], 2)
@example([bends.loader_counts_its_epochs, bends.loader_mends_its_batches, bends.loss_is_patched_in_its_module], 1)
@given(st.lists(st.sampled_from(bends.ALL), min_size=2, max_size=4, unique=True), st.sampled_from([0, 0, 2]))
def test_any_mix_of_bends_leaves_the_weights_identical(tmp_path_factory, chosen, workers):
    assert_unharmed(tmp_path_factory.mktemp("run"), chosen, dataloader_num_workers=workers)


UNNUMBERED = [bends.fetcher_reads_in_bins, bends.fetch_is_patched_to_drop_a_row, bends.iterator_is_patched_to_look]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("bend", bends.LOADING)
@pytest.mark.sampled(one_in=5)
def test_a_bad_row_gets_its_true_number_or_none(tmp_path, bend, workers):
    with bent([bend], with_bad_id(tiny.class_rows(32), 21), dataloader_num_workers=workers) as made:
        report = stopped(made.trainer(tmp_path, Sentinel(preflight=False)))
    (finding,) = report.errors
    assert (finding.rule, finding.rows) == ("token-out-of-vocab", [] if bend in UNNUMBERED else [21])
    assert "w" in finding.examples[0].excerpt or str(tiny.VOCAB) in finding.examples[0].excerpt


@pytest.mark.parametrize("bend", [bends.loader_swaps_neighbours, bends.window_is_sorted])
def test_skipping_works_behind_code_that_reorders_batches(tmp_path, bend):
    with bent([bend], with_bad_id(tiny.class_rows(32), 21)) as made:
        made.trainer(tmp_path, Sentinel(on_bad_row="skip", skip_rows=[4])).train()
    skips = map(json.loads, (tmp_path / "_sentinel/skipped.jsonl").read_text().splitlines())
    assert sorted(skip["row"] for skip in skips) == [4, 21]


def test_an_option_that_needs_rows_says_so_where_none_are_known(tmp_path, caplog):
    with bent([bends.fetcher_reads_in_bins]) as made:
        made.trainer(tmp_path, Sentinel(on_bad_row="skip")).train()
        assert 'on_bad_row="skip" cannot be followed in "train"' in caplog.text
        with pytest.raises(InputError, match="skip_rows cannot be followed"):
            made.trainer(tmp_path, Sentinel(skip_rows=[3])).train()


def test_skip_rows_is_refused_by_a_loader_that_never_runs_torchs_iterator(tmp_path):
    class ByHand:
        def __iter__(self):
            return (self.collate_fn([self.dataset[row] for row in rows]) for rows in self.batch_sampler)

    with bent([]) as made, pytest.raises(InputError, match="skip_rows cannot be followed"):
        made.loader_mixins.append(ByHand)
        made.trainer(tmp_path, Sentinel(skip_rows=[3])).train()


class OwnContext(hf.Trainer):
    def get_train_dataloader(self):
        options = {"num_workers": 2, "persistent_workers": True, "in_order": False, "multiprocessing_context": "spawn"}
        return DataLoader(self.train_dataset, 4, shuffle=True, collate_fn=self.data_collator, **options)


@pytest.mark.slow
def test_spawned_persistent_workers_that_answer_out_of_order_tell_their_rows(tmp_path):
    rows = with_bad_id(tiny.class_rows(32), 21)
    sentinel = Sentinel(on_bad_row="skip", preflight=False)
    tiny.trainer(tmp_path, tiny.bert(), rows, sentinel, trainer_class=OwnContext, num_train_epochs=3).train()
    skips = map(json.loads, (tmp_path / "_sentinel/skipped.jsonl").read_text().splitlines())
    assert [(skip["row"], skip["epoch"]) for skip in skips] == [(21, 0), (21, 1), (21, 2)]


@pytest.mark.slow
def test_persistent_evaluation_workers_outlive_the_call_and_end_with_their_trainer(tmp_path):
    arguments = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    extra = {"eval_dataset": Dataset.from_list(with_bad_id(tiny.class_rows(12), 9))}
    trainer = tiny.trainer(tmp_path, tiny.bert(), tiny.class_rows(), Sentinel(), extra=extra, **arguments)
    for _ in range(2):
        with pytest.raises(SentinelError, match=r"eval\[9\]"):
            trainer.evaluate()
    trainer.pop_callback(Sentinel)
    with pytest.raises(IndexError):
        trainer.evaluate()
    assert dataloader._MultiProcessingDataLoaderIter.__init__.__module__ == dataloader.__name__
    assert not hasattr(dataloader._MultiProcessingDataLoaderIter.__init__, "__wrapped__")
    del trainer
    gc.collect()
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_read_error_that_the_trainer_handles_is_the_users_own_and_stops_nothing(tmp_path, workers):
    class Patchy(torch.utils.data.Dataset):
        rows = tiny.class_rows(32)

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            if index == 13:
                raise FileNotFoundError("13.txt")
            return self.rows[index]

    class GoesOn(hf.Trainer):
        def get_train_dataloader(self):
            return DataLoader(self.train_dataset, 4, collate_fn=PAD, num_workers=workers)

        def get_batch_samples(self, *args):
            try:
                return super().get_batch_samples(*args)
            except FileNotFoundError:
                return super().get_batch_samples(*args)

    outcomes = []
    for callbacks in ([], [Sentinel()]):
        trainer = tiny.trainer(
            tmp_path, tiny.bert(), Patchy(), *callbacks, collator=PAD, trainer_class=GoesOn, max_steps=6
        )
        trainer.train()
        outcomes.append(tiny.outcome(trainer))
    assert outcomes[0] == outcomes[1]


class ResumesItsOwnWay(hf.Trainer):
    """Its stream comes through a dispatcher, which reads for two ranks and keeps one batch of each pair."""

    class Dispatcher:
        def __init__(self, inner, skip_batches):
            self.base_dataloader, self.skip_batches = inner, skip_batches

        def __iter__(self):
            return (
                batch for place, batch in enumerate(self.base_dataloader) if place % 2 and place > self.skip_batches
            )

    def get_train_dataloader(self, skip_batches=None):
        if skip_batches is None:
            return self.get_train_dataloader(skip_batches=2)
        return self.Dispatcher(DataLoader(self.train_dataset, 4, collate_fn=PAD), skip_batches)


def test_a_dispatchers_stream_is_guarded_by_position_and_its_unused_batches_are_let_go(tmp_path):
    rows = stream_of(with_bad_id(tiny.class_rows(400), 16, 391))
    waiting = []

    class Counts(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 45:
                waiting.append(sum(type(one).__name__ == "BatchNote" for one in gc.get_objects()) - before)

    gc.collect()
    before = sum(type(one).__name__ == "BatchNote" for one in gc.get_objects())
    trainer = tiny.trainer(
        tmp_path, tiny.bert(), rows, Sentinel(), Counts(), collator=PAD, trainer_class=ResumesItsOwnWay, max_steps=50
    )
    assert stopped(trainer).diagnosis.rows == [391]
    assert waiting[0] < 25


def test_a_patch_that_a_callback_makes_during_the_run_outlives_it(tmp_path):
    class Wraps(hf.TrainerCallback):
        def on_train_begin(self, *_, **__):
            inner = trainer.log
            trainer.log = lambda logs, *args: logged.append(dict(logs)) or inner(logs, *args)

    logged, trainer = [], tiny.trainer(tmp_path, tiny.bert(), tiny.class_rows(8), Sentinel(), Wraps())
    trainer.train()
    trainer.log({"train_runtime": 1.0})
    assert logged[-1] == {"train_runtime": 1.0} and "sentinel/spikes" not in trainer.state.log_history[-1]


class OwnLoop(hf.Trainer):
    def _inner_training_loop(self, *_, **__):
        optimizer, self.current_gradient_accumulation_steps = torch.optim.SGD(self.model.parameters(), 0.1), 1
        for batch in self.get_train_dataloader():
            self.training_step(self.model, batch)
            optimizer.step()
            optimizer.zero_grad()
            self.state.global_step += 1

    def _save_checkpoint(self, *_):
        pass


def test_a_loop_that_fetches_its_own_way_is_guarded_at_the_step_and_gets_no_number(tmp_path):
    outcomes = []
    for callbacks in ([], [Sentinel()]):
        trainer = tiny.trainer(tmp_path, tiny.bert(), tiny.class_rows(), *callbacks, trainer_class=OwnLoop)
        trainer.train()
        outcomes.append(tiny.outcome(trainer))
    assert outcomes[0] == outcomes[1]
    rows = with_bad_id(tiny.class_rows(), 21)
    (finding,) = stopped(tiny.trainer(tmp_path, tiny.bert(), rows, Sentinel(), trainer_class=OwnLoop)).errors
    assert (finding.rule, finding.rows) == ("token-out-of-vocab", [])


def test_a_row_that_makes_its_values_on_demand_is_read_only_by_the_collator(tmp_path):
    class Lazy(Mapping):
        def __getitem__(self, name):
            return {"input_ids": [random.randrange(4, 90)] * 4, "labels": 1}[name]

        def __iter__(self):
            return iter(("input_ids", "labels"))

        def __len__(self):
            return 2

    outcomes = []
    for callbacks in ([], [Sentinel()]):
        trainer = tiny.trainer(
            tmp_path, tiny.bert(), (Lazy(),) * 16, *callbacks, collator=lambda rows: PAD(list(map(dict, rows)))
        )
        trainer.train()
        outcomes.append(tiny.outcome(trainer))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("watched", [False, True])
def test_a_deleted_trainer_frees_its_weights_at_once(tmp_path, watched):
    extra = {"eval_dataset": Dataset.from_list(tiny.class_rows(8))}
    gc.disable()
    try:
        trainer = tiny.trainer(tmp_path, tiny.bert(), tiny.class_rows(8), *[Sentinel()] * watched, extra=extra)
        trainer.train()
        trainer.evaluate()
        left = [weakref.ref(trainer), weakref.ref(trainer.model.classifier.weight)]
        del trainer
        assert [one() for one in left] == [None, None]
    finally:
        gc.enable()
