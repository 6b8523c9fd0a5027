"""The user's data code runs ahead only in a throwaway process, so a healthy run never notices, however untidy."""

import itertools
import json
import multiprocessing
import os
import queue
import random
import socket
import sqlite3
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf
from datasets import Dataset
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils import data

from hf_sentinel import Sentinel, preflight
from hf_sentinel.hosts import throwaway
from tests.support import faults, tiny
from tests.support.customised import PAD, Rows, callback, same_with_and_without
from tests.support.runs import stopped, with_bad_id

pytestmark = pytest.mark.trainer
THREADS = ExitStack()


@pytest.fixture(autouse=True)
def no_thread_is_left():
    """While a thread runs the user's code a missing key proves nothing, which would change later tests."""
    with THREADS:
        yield


def in_a_thread(work, end):
    (thread := threading.Thread(target=work, daemon=True)).start()
    THREADS.callback(thread.join, 10)
    THREADS.callback(end)


# Each effect takes a folder and returns a function that has a side effect, and whose result depends on earlier calls.


def rotates_a_list(folder):
    pending = list(range(2000))
    return lambda: pending.append(pending.pop(0)) or pending[0]


def shuffles_in_place(folder):
    values = np.arange(2000)
    return lambda: np.random.shuffle(values) or int(values[0])


def counts_on_its_class(folder):
    counter = type("Counter", (), {"calls": 0})
    return lambda: setattr(counter, "calls", counter.calls + 1) or counter.calls


def holds_a_generator(folder):
    """With hardly more than the run needs."""
    return (7 * number for number in range(120)).__next__


def draws_from_another_module(folder):
    faults.GENERATOR = random.Random(0)
    return lambda: faults.GENERATOR.randrange(90)


def reads_an_open_file(folder):
    (folder / "numbers").write_bytes(random.Random(0).randbytes(100_000))
    file = (folder / "numbers").open("rb", buffering=0)
    return lambda: file.read(1)[0]


def appends_to_an_open_log(folder):
    log = (folder / "log").open("ab", buffering=0)
    return lambda: log.write(b"x") and (folder / "log").stat().st_size


def fills_a_disk_cache(folder):
    def call():
        count = len(list(folder.glob("*.cached")))
        (folder / f"{count}.cached").touch()
        return count

    return call


def fills_a_cache_natively(folder):
    def call():
        count = len(list(folder.glob("*.pt")))
        torch.save(count, str(folder / f"{count}.pt"))
        return count

    return call


def moves_a_shared_counter(folder):
    counter = multiprocessing.Value("i", 0)

    def call():
        with counter.get_lock():
            counter.value += 1
            return counter.value

    return call


def moves_a_shared_tensor(folder):
    counter = torch.zeros((), dtype=torch.long).share_memory_()
    return lambda: int(counter.add_(1))


def writes_to_a_large_map(folder):
    counter = np.memmap(folder / "map", np.int64, "w+", shape=(5 << 20,))
    return lambda: np.add(counter[:1], 1, out=counter[:1]).item()


def updates_sqlite(folder):
    database = sqlite3.connect(folder / "calls.db", isolation_level=None, check_same_thread=False)
    database.executescript("pragma synchronous = off; create table calls (n)")
    return lambda: database.execute("insert into calls values (1)").lastrowid


def waits_for_a_thread_with_a_lock(folder):
    lock, wanted, counter = threading.Lock(), queue.SimpleQueue(), itertools.count()
    lock.acquire()

    def lend():
        while wanted.get():
            lock.release()

    in_a_thread(lend, end=lambda: wanted.put(False))
    return lambda: wanted.put(True) or (lock.acquire() and next(counter))


def asks_over_a_socket(folder):
    ours, theirs = socket.socketpair()

    def serve():
        for number in itertools.count():
            if not theirs.recv(1):
                return
            theirs.send(bytes([number % 256]))

    in_a_thread(serve, end=lambda: ours.shutdown(socket.SHUT_WR))
    return lambda: ours.send(b"?") and ours.recv(1)[0]


EFFECTS = [
    rotates_a_list, shuffles_in_place, counts_on_its_class, holds_a_generator, draws_from_another_module,
    reads_an_open_file, appends_to_an_open_log, fills_a_disk_cache, fills_a_cache_natively, moves_a_shared_counter,
    moves_a_shared_tensor, writes_to_a_large_map, updates_sqlite, waits_for_a_thread_with_a_lock, asks_over_a_socket,
]  # fmt: skip


def untidy(effects, place, size):
    def make(folder, callbacks):
        rows, calls = tiny.class_rows(size), [effect(folder) for effect in effects]

        def token():
            return 4 + sum(call() for call in calls) % 90

        def changed(row):
            row["input_ids"][0] = token()  # In place, as people do.
            return row

        dataset, collator = rows, PAD
        if place == "dataset":
            dataset = Rows(lambda index: changed(rows[index]), size)
        elif place == "collator":
            dataset, collator = tuple(rows), lambda some: PAD(list(map(changed, some)))
        else:
            dataset = Dataset.from_list(rows).with_transform(
                lambda some: some | {"input_ids": [[token(), *ids[1:]] for ids in some["input_ids"]]}
            )
        return tiny.trainer(folder, tiny.bert(), dataset, *callbacks, collator=collator, max_steps=6)

    return make


@pytest.mark.parametrize("effect", EFFECTS)
@pytest.mark.sampled(one_in=3)
def test_a_side_effect_of_the_dataset_happens_only_in_training(tmp_path, effect):
    report = same_with_and_without(tmp_path, untidy([effect], "dataset", 1100), scan_seconds=0.5)
    assert not report["findings"]


@settings(max_examples=3)
@example([rotates_a_list, moves_a_shared_counter], "transform", 5000)
@example([reads_an_open_file, counts_on_its_class, holds_a_generator], "collator", 10)
@given(
    st.lists(st.sampled_from(EFFECTS), min_size=1, max_size=3, unique=True),
    st.sampled_from(["dataset", "collator", "transform"]),
    st.integers(10, 5000),
)
def test_any_mix_of_side_effects_leaves_the_weights_identical(tmp_path_factory, effects, place, size):
    same_with_and_without(tmp_path_factory.mktemp("run"), untidy(effects, place, size), scan_seconds=0.5)


def test_nothing_runs_ahead_in_this_process_even_with_the_preflight_off(tmp_path):
    same_with_and_without(tmp_path, untidy([rotates_a_list], "dataset", 1100), preflight=False)


def lowers_labels_in_place(folder, callbacks):
    rows = [row | {"labels": row["labels"] + 1} for row in tiny.class_rows(2000)]

    def read(index):
        rows[index]["labels"] -= 1
        return rows[index]

    return tiny.trainer(folder, tiny.bert(), Rows(read, 2000), *callbacks, collator=PAD, max_steps=10)


def opens_its_file_lazily_for_two_workers(folder, callbacks):
    lines = [json.dumps(row).ljust(199) + "\n" for row in tiny.class_rows(20_000)]
    (folder / "rows").write_text("".join(lines))

    class Lazy(Rows):
        file = None

        def __getitem__(self, index):
            Lazy.file = Lazy.file or (folder / "rows").open()
            Lazy.file.seek(200 * index)
            return json.loads(Lazy.file.readline())

    dataset = Lazy(None, len(lines))
    return tiny.trainer(folder, tiny.bert(), dataset, *callbacks, collator=PAD, max_steps=40, dataloader_num_workers=2)


def long_rows():
    return [tiny.overlong(row) for row in tiny.class_rows()]


def cut(rows, length):
    return PAD([{name: value[:length] if name != "labels" else value for name, value in row.items()} for row in rows])


def asks_for_its_worker(folder, callbacks):
    def collate(rows):
        return cut(rows, 8 + data.get_worker_info().id)

    return tiny.trainer(folder, tiny.bert(), long_rows(), *callbacks, collator=collate, dataloader_num_workers=1)


def reads_the_trainers_state(folder, callbacks):
    def collate(rows):
        return cut(rows, trainer.state.max_steps + trainer.state.global_step or None)

    trainer = tiny.trainer(folder, tiny.bert(), long_rows(), *callbacks, collator=collate)
    return trainer


def sets_its_limit_as_the_epoch_begins(folder, callbacks):
    limit = [None]
    sets = callback(on_epoch_begin=lambda *_, **__: limit.append(8))
    return tiny.trainer(folder, tiny.bert(), long_rows(), *callbacks, sets, collator=lambda rows: cut(rows, limit[-1]))


def cuts_in_get_batch_samples(folder, callbacks):
    class Cutting(hf.Trainer):
        def get_batch_samples(self, *args):
            batches, count = super().get_batch_samples(*args)
            return [{k: v[:, :8] if v.ndim > 1 else v for k, v in batch.items()} for batch in batches], count

    return tiny.trainer(folder, tiny.bert(), long_rows(), *callbacks, trainer_class=Cutting)


def resizes_as_training_begins(folder, callbacks):
    resizes = callback(on_train_begin=lambda *_, model, **__: model.resize_token_embeddings(tiny.VOCAB + 1))
    return tiny.trainer(folder, tiny.bert(), with_bad_id(tiny.class_rows(), 9), *callbacks, resizes)


def sampled_by(sampler):
    return type("Sampling", (hf.Trainer,), {"_get_train_sampler": lambda *_: sampler})


def gives_an_unlabelled_row_no_weight(folder, callbacks):
    rows = tiny.class_rows()
    rows[9]["labels"] = -1
    sampler = data.WeightedRandomSampler([float(index != 9) for index in range(48)], 48)
    return tiny.trainer(folder, tiny.bert(), rows, *callbacks, trainer_class=sampled_by(sampler))


def ends_before_the_bad_row(folder, callbacks):
    rows = with_bad_id(tiny.class_rows(), 40)
    return tiny.trainer(folder, tiny.bert(), rows, *callbacks, trainer_class=tiny.InOrder, max_steps=5)


class MaybeImages(faults.Classifier):
    def forward(self, input_ids, attention_mask=None, labels=None, pixel_values=None, image_grid_thw=None):
        return super().forward(input_ids, labels=labels)


def mixes_text_and_images(folder, callbacks):
    image = {"pixel_values": torch.ones(4, 3), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    rows = tuple(row | ({} if index in (9, 22) else image) for index, row in enumerate(tiny.class_rows()))

    def collate(some):
        [row] = some
        return {name: torch.as_tensor(value) if name in image else torch.tensor([value]) for name, value in row.items()}

    return tiny.trainer(folder, MaybeImages(), rows, *callbacks, collator=collate, per_device_train_batch_size=1)


def must_be_read_in_order(folder, callbacks):
    rows, expected = tiny.class_rows(400), itertools.count()

    def read(index):
        assert index == next(expected)
        return rows[index]

    return tiny.trainer(folder, tiny.bert(), Rows(read, 400), *callbacks, collator=PAD, trainer_class=tiny.InOrder)


def needs_its_own_class_in_a_worker(folder, callbacks):
    rows = tiny.class_rows()
    dataset = Rows(lambda index: rows[index] if type(data.get_worker_info().dataset) is Rows else None)
    return tiny.trainer(folder, tiny.bert(), dataset, *callbacks, collator=PAD, dataloader_num_workers=1)


def is_filled_by_a_thread(folder, callbacks):
    rows, stepped = tiny.class_rows(), threading.Event()
    ready = dict(enumerate(rows[:24]))
    filling = threading.Thread(target=lambda: stepped.wait(60) and ready.update(enumerate(rows)))
    filling.start()
    waits = callback(on_step_end=lambda *_, **__: stepped.set() or filling.join())
    dataset = Rows(ready.__getitem__)
    return tiny.trainer(folder, tiny.bert(), dataset, *callbacks, waits, collator=PAD, trainer_class=tiny.InOrder)


def makes_up_an_answer_when_its_helper_is_gone(folder, callbacks):
    rows, ask = tiny.class_rows(), asks_over_a_socket(folder)

    def read(index):
        try:
            return rows[index] | {"labels": ask() % tiny.CLASSES}
        except OSError:
            return rows[index] | {"labels": -1}

    return tiny.trainer(folder, tiny.bert(), Rows(read), *callbacks, collator=PAD)


def reads_from_the_temporary_folder(folder, callbacks):
    rows, name = tiny.class_rows(), os.path.relpath(folder / "row", tempfile.gettempdir())
    (folder / "row").write_text(json.dumps(rows[9]))
    dataset = Rows(lambda i: json.loads(Path(tempfile.gettempdir(), name).read_text()) if i == 9 else rows[i])
    return tiny.trainer(folder, tiny.bert(), dataset, *callbacks, collator=PAD)


def cuts_by_the_models_mode(folder, callbacks):
    model, extra = tiny.bert(), {"eval_dataset": Dataset.from_list(long_rows()[:8])}

    def collate(rows):
        return cut(rows, None if model.training else 8)

    return tiny.trainer(
        folder, model, tiny.class_rows(), *callbacks, collator=collate, extra=extra, eval_strategy="epoch"
    )


def ends_its_epoch_early(folder, callbacks):
    rows = tiny.class_rows()
    dataset = Rows(lambda index: rows[index] if index < 40 else next(iter(())))
    return tiny.trainer(folder, tiny.bert(), dataset, *callbacks, collator=PAD, trainer_class=tiny.InOrder)


def resizes_in_mid_run(folder, callbacks):
    rows = tiny.class_rows()

    def grow(args, state, model, **_):
        if state.global_step == 2:
            model.set_input_embeddings(torch.nn.Embedding(tiny.VOCAB + 1, model.config.hidden_size))
            with_bad_id(rows, 40)

    grows = callback(on_step_end=grow)
    return tiny.trainer(folder, tiny.bert(), tuple(rows), *callbacks, grows, collator=PAD, trainer_class=tiny.InOrder)


@pytest.mark.parametrize(
    "make",
    [
        lowers_labels_in_place,
        opens_its_file_lazily_for_two_workers,
        asks_for_its_worker,
        reads_the_trainers_state,
        sets_its_limit_as_the_epoch_begins,
        cuts_in_get_batch_samples,
        resizes_as_training_begins,
        gives_an_unlabelled_row_no_weight,
        ends_before_the_bad_row,
        mixes_text_and_images,
        must_be_read_in_order,
        needs_its_own_class_in_a_worker,
        is_filled_by_a_thread,
        makes_up_an_answer_when_its_helper_is_gone,
        reads_from_the_temporary_folder,
        cuts_by_the_models_mode,
        ends_its_epoch_early,
        resizes_in_mid_run,
    ],
)
@pytest.mark.sampled(one_in=2)
def test_an_awkward_run_that_finishes_without_sentinel_is_not_stopped(tmp_path, make):
    assert same_with_and_without(tmp_path, make)["ok"]


@pytest.mark.parametrize("effect", [fills_a_disk_cache, fills_a_cache_natively, waits_for_a_thread_with_a_lock])
@pytest.mark.sampled(one_in=3)
def test_code_that_cannot_run_ahead_is_said_to_be_unchecked_and_left_to_the_guard(tmp_path, effect, caplog):
    rows, call = with_bad_id(tiny.class_rows(), 21), effect(tmp_path)
    dataset = Rows(lambda index: [call(), rows[index]][1])
    sentinel = Sentinel(scan_seconds=0)
    diagnosis = stopped(
        tiny.trainer(tmp_path, tiny.bert(), dataset, sentinel, collator=PAD, trainer_class=tiny.InOrder)
    ).diagnosis
    assert (diagnosis.rows, diagnosis.step) == ([21], 6)
    assert '"train" is unchecked and left to the guard' in caplog.text


def test_code_that_has_hung_ahead_is_waited_for_only_once(tmp_path):
    rows, parent = tiny.class_rows(), os.getpid()
    dataset = Rows(lambda index: rows[index] if os.getpid() == parent else time.sleep(60))
    with mock.patch.object(throwaway.OutOfTime, "after", wraps=throwaway.OutOfTime.after) as timed_out:
        tiny.trainer(tmp_path, tiny.bert(), dataset, Sentinel(scan_seconds=0), collator=PAD, max_steps=1).train()
    assert timed_out.call_count == 1


def test_a_row_that_kills_its_reader_ends_only_the_throwaway(tmp_path):
    rows = tiny.class_rows(400)
    report = preflight(Rows(lambda index: faults.die("segfault") if index == 390 else rows[index], 400), vocab_size=100)
    assert report.ok and "SIGSEGV" in str(report) and 0 < report.splits[0].checked < 400


def raises_on(rows, index):
    if index == 700:
        raise ValueError("cannot identify /images/fork/barracuda.png")
    return rows[index]


@pytest.mark.parametrize(
    "behind", ["dataset", "transform", "collator", "an error", "sqlite", "scratch file", "a map", "a log"]
)
@pytest.mark.sampled(one_in=2)
def test_a_bad_row_behind_the_users_code_stops_the_run_before_step_one(tmp_path, behind):
    sound, rows = tiny.class_rows(1100), with_bad_id(tiny.class_rows(1100), 700)
    database = sqlite3.connect(tmp_path / "rows.db")
    database.execute("create table rows (json)")
    database.executemany("insert into rows values (?)", [[json.dumps(row)] for row in rows])
    database.commit()
    (tmp_path / "map").write_bytes(bytes(1))

    def through_a_file(index):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "row").write_text(json.dumps(rows[index]))
            return json.loads(Path(folder, "row").read_text())

    dataset = {
        "dataset": Rows(rows.__getitem__, 1100),
        "transform": Dataset.from_list(rows).with_transform(lambda some: some),
        "collator": rows,
        "an error": Rows(lambda index: raises_on(sound, index), 1100),
        "sqlite": Rows(
            lambda i: json.loads(database.execute("select json from rows where rowid = ?", [i + 1]).fetchone()[0]), 1100
        ),
        "scratch file": Rows(through_a_file, 1100),
        "a map": Rows(lambda i: rows[i] | {"unused": lambda: 0, "labels": int(np.memmap(tmp_path / "map")[0])}, 1100),
        "a log": Rows(lambda index: (tmp_path / "log").open("a").write("read") and rows[index], 1100),
    }[behind]
    trainer = tiny.trainer(tmp_path, tiny.bert(), dataset, Sentinel(), collator=lambda some: PAD(some))
    report = stopped(trainer)
    assert (report.bad_rows(), report.diagnosis, trainer.state.global_step) == ([700], None, 0)


def test_a_row_that_is_never_drawn_is_kept_apart_from_one_that_is(tmp_path):
    sampling = sampled_by(data.SubsetRandomSampler(range(40)))
    report = stopped(
        tiny.trainer(tmp_path, tiny.bert(), with_bad_id(tiny.class_rows(), 3, 45), Sentinel(), trainer_class=sampling)
    )
    assert [(finding.severity, finding.rows) for finding in report.findings] == [("error", [3]), ("warning", [45])]


@pytest.mark.parametrize("moment", ["preflight", "guard"])
@pytest.mark.parametrize(
    "view",
    [
        lambda rows: data.Subset(rows, range(10, 48)),
        lambda rows: data.Subset(data.Subset(rows, range(47, -1, -1)), torch.arange(20, 40)),
        lambda rows: rows.select(range(10, 48)),
        lambda rows: rows.shuffle(seed=0).remove_columns("attention_mask"),
    ],
    ids=["subset", "subsets", "slice", "shuffled"],
)
@pytest.mark.sampled(one_in=2)
def test_a_rows_number_is_the_users_through_an_own_loader(tmp_path, view, moment):
    class Viewing(hf.Trainer):
        def get_train_dataloader(self):
            return data.DataLoader(view(self.train_dataset), 4, shuffle=True, collate_fn=PAD)

    sentinel = Sentinel(preflight=moment == "preflight")
    report = stopped(
        tiny.trainer(tmp_path, tiny.bert(), with_bad_id(tiny.class_rows(), 15), sentinel, trainer_class=Viewing)
    )
    assert (report.bad_rows(), report.findings[0].examples[0].row) == ([15], 15)
    assert (report.diagnosis is None) == (moment == "preflight")


def test_where_the_way_back_is_lost_the_report_says_what_the_numbers_index(tmp_path):
    class Wrapping(hf.Trainer):
        def get_train_dataloader(self):
            return data.DataLoader(Rows(lambda index: self.train_dataset[index + 10], 38), 4, collate_fn=PAD)

    report = stopped(
        tiny.trainer(tmp_path, tiny.bert(), with_bad_id(tiny.class_rows(), 15), Sentinel(), trainer_class=Wrapping)
    )
    assert (report.bad_rows(), report.dataset) == ([5], "the dataset of the training loader")
    assert "reads a dataset of its own" in str(report)


@pytest.mark.parametrize("slow", [False, True])
def test_a_count_is_exact_or_says_at_least(tmp_path, slow):
    def collate(rows):
        time.sleep(0.02 * slow)
        return PAD(rows)

    rows = with_bad_id(tiny.class_rows(1100), *range(1000))
    sentinel = Sentinel(scan_seconds=0 if slow else 60)
    [finding] = stopped(tiny.trainer(tmp_path, tiny.bert(), rows, sentinel, collator=collate)).errors
    assert finding.message.startswith("at least") == slow == (finding.count != 1000)
    assert set(finding.rows) <= set(range(1000))


def test_a_dataset_is_not_read_in_this_process_and_no_process_is_left(tmp_path):
    rows, readers = tiny.class_rows(), []
    before = set(multiprocessing.active_children()), set(os.listdir("/dev/fd"))
    report = preflight(Rows(lambda index: readers.append(index) or rows[index]), vocab_size=100, collator=PAD)
    assert (report.splits[0].checked, readers) == (48, [])
    assert before == (set(multiprocessing.active_children()), set(os.listdir("/dev/fd")))


def test_a_row_that_raises_is_skipped_even_where_nothing_can_run_ahead(tmp_path):
    rows, write = tiny.class_rows(1100), fills_a_cache_natively(tmp_path)
    dataset = Rows(lambda index: [write(), raises_on(rows, index + 679)][1])
    tiny.trainer(tmp_path, tiny.bert(), dataset, Sentinel(on_bad_row="skip"), collator=PAD).train()
    assert json.loads((tmp_path / "_sentinel/skipped.jsonl").read_text())["row"] == 21


def test_a_slice_leaves_a_throwaway_without_the_rest_of_its_tensor():
    whole = torch.arange(1_000_000).view(-1, 10)
    row = throwaway.once(lambda: {"input_ids": whole[7]}, seconds=30)["input_ids"]
    assert torch.equal(row, whole[7])
    assert row.untyped_storage().nbytes() == row.nbytes
