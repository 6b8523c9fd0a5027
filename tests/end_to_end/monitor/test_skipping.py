"""on_bad_row="skip" and "warn"."""

import copy
import os
from collections import Counter

import pytest
import torch
import transformers as hf
from datasets import Dataset

from hf_sentinel import Report, Sentinel, SentinelError
from tests.support import faults, replays, tiny
from tests.support.crashes import unguarded
from tests.support.processes import on_two_ranks
from tests.support.runs import NO_DROPOUT, ONE_SGD_STEP, skipped, stopped, stream_of, with_bad_id

pytestmark = pytest.mark.trainer


@pytest.mark.parametrize("preflight", [True, False])
@pytest.mark.parametrize(("size", "accumulation"), [(4, 2), (1, 8)])
def test_the_update_equals_that_of_the_other_rows_alone(tmp_path, preflight, size, accumulation):
    rows = tiny.causal_rows(8)
    expected = tiny.trainer(tmp_path, tiny.llama(), rows[:5] + rows[6:], per_device_train_batch_size=7, **ONE_SGD_STEP)
    expected.train()
    trainer = tiny.trainer(
        tmp_path,
        tiny.llama(),
        with_bad_id(rows, 5),
        Sentinel(on_bad_row="skip", preflight=preflight),
        per_device_train_batch_size=size,
        gradient_accumulation_steps=accumulation,
        **ONE_SGD_STEP,
    )
    trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), expected.model.state_dict())
    assert skipped(tmp_path) == [5]
    assert trainer.state.log_history[0]["sentinel/skipped_rows"] == 1


def test_a_classifier_at_batch_size_one_gives_the_stand_in_no_weight(tmp_path):
    rows = tiny.class_rows(4)
    rows[0]["labels"] = tiny.CLASSES
    trainer = tiny.trainer(
        tmp_path,
        tiny.bert(),
        stream_of(rows[1:2] + rows[:1]),
        Sentinel(on_bad_row="skip"),
        collator=hf.DataCollatorWithPadding(tiny.tokenizer()),
        per_device_train_batch_size=1,
        max_steps=2,
    )
    trainer.train()
    first, second = trainer.state.log_history[:2]
    assert first["grad_norm"] > 0 and (second["loss"], second["grad_norm"]) == (0, 0)


@pytest.mark.parametrize("preflight", [True, False])
def test_a_row_that_the_collator_refuses_is_skipped(tmp_path, preflight):
    rows = tiny.class_rows()
    rows[9]["labels"] = None
    tiny.trainer(tmp_path, tiny.bert(), rows, Sentinel(on_bad_row="skip", preflight=preflight)).train()
    assert skipped(tmp_path) == [9]


BROKEN = {
    "null": lambda row: row | {"input_ids": None},
    "null label": lambda row: row | {"labels": None},
    "empty": lambda row: row | {"input_ids": [], "attention_mask": []},
    "nested": lambda row: row | {"input_ids": [row["input_ids"]]},
    "two labels": lambda row: row | {"labels": [0, 1]},
    "short mask": lambda row: row | {"attention_mask": [1]},
}


@pytest.mark.parametrize(
    "kinds",
    [
        ("null", "empty", "two labels"),
        ("null", "empty", "nested"),
        ("empty", "null label", "short mask"),
        tuple(BROKEN),
    ],
    ids=" ".join,
)
@pytest.mark.sampled(one_in=4)
def test_a_batch_whose_rows_are_broken_in_different_ways_loses_only_those(tmp_path, kinds):
    rows = tiny.class_rows(24)
    for at, kind in enumerate(kinds, 13):
        rows[at] = BROKEN[kind](rows[at])
    sentinel, options = Sentinel(on_bad_row="skip", preflight=False), {"per_device_train_batch_size": 12}
    options |= {"collator": hf.DataCollatorWithPadding(tiny.tokenizer()), "trainer_class": tiny.InOrder}
    assert tiny.trainer(tmp_path, tiny.bert(), tuple(rows), sentinel, **options).train().global_step == 2
    assert sorted(skipped(tmp_path)) == [
        at for at, kind in enumerate(kinds, 13) if kind != "empty"
    ]  # Padding mends it.


@pytest.mark.parametrize("ending", ["crash", "too many skips"])
def test_the_last_report_keeps_the_warnings_of_the_preflight(tmp_path, ending):
    rows, options = tiny.class_rows(8) * 3, {"diagnose": False}
    rows[20] = faults.poisoned(copy.deepcopy(rows[20]))
    if ending == "too many skips":
        options = {"on_bad_row": "skip", "max_skipped": 0}
    with pytest.raises(Exception):  # noqa: B017
        tiny.trainer(
            tmp_path, faults.Classifier("raise"), rows, Sentinel(**options), trainer_class=tiny.InOrder
        ).train()
    report = Report.from_json((tmp_path / "_sentinel/report.json").read_text())
    assert report.diagnosis and [one.rule for one in report.findings].count("duplicate-rows") == 1


@pytest.mark.parametrize("preflight", [True, False])
def test_it_stops_just_past_the_cap(tmp_path, preflight):
    def make(cap):
        sentinel = Sentinel(on_bad_row="skip", max_skipped=cap, preflight=preflight)
        return tiny.trainer(
            tmp_path, tiny.gpt2(), with_bad_id(tiny.causal_rows(), 1, 20, 40), sentinel, num_train_epochs=2
        )

    assert make(3).train().global_step == 24
    assert "max_skipped=2" in str(stopped(make(2)))


def test_a_stopped_run_resumed_with_skipping_trains_every_other_row_once(tmp_path):
    seen = Counter()

    class Counting(hf.Trainer):
        def floating_point_ops(self, inputs):
            seen.update(tuple(row[row > 0].tolist()) for row in inputs["input_ids"])
            return 0

    rows = with_bad_id(tiny.causal_rows(), 30)
    assert (
        stopped(
            tiny.trainer(tmp_path, tiny.gpt2(), rows, Sentinel(preflight=False), trainer_class=Counting)
        ).diagnosis.step
        > 1
    )
    tiny.trainer(tmp_path, tiny.gpt2(), rows, Sentinel(on_bad_row="skip"), trainer_class=Counting).train(True)
    assert seen == Counter(tuple(row["input_ids"]) for row in rows[:30] + rows[31:])


def test_evaluation_skips_but_prediction_does_not(tmp_path):
    rows = tiny.causal_rows(8)
    trainer = tiny.trainer(tmp_path, tiny.gpt2(), rows, Sentinel(on_bad_row="skip"), per_device_eval_batch_size=1)
    expected = trainer.evaluate(Dataset.from_list(rows[:7]))["eval_loss"]
    bad = Dataset.from_list(with_bad_id(rows, 7))
    assert trainer.evaluate(bad)["eval_loss"] == expected
    assert skipped(tmp_path) == [7]
    with pytest.raises(SentinelError):
        trainer.predict(bad)


def test_warn_reports_and_goes_on(tmp_path, caplog):
    rows = tiny.class_rows()
    rows[9]["labels"] = -1  # Label smoothing trains it as class 0.
    trainer = tiny.trainer(
        tmp_path, tiny.bert(), rows, Sentinel(on_bad_row="warn", preflight=False), label_smoothing_factor=0.1
    )
    assert trainer.train().global_step == 12
    assert "train[9]" in caplog.text
    assert trainer.state.log_history[-1]["sentinel/bad_batches"] == 1


class Fragile(hf.LlamaForCausalLM):
    """Its loss is not finite on a row with `POISON`, and it raises on a row with `PARTNER`."""

    def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
        if (input_ids == faults.PARTNER).any():
            faults.die("raise")
        output = super().forward(input_ids, attention_mask, labels=labels, **kwargs)
        return {"loss": output.loss / (input_ids != faults.POISON).all()}


def one_step(folder, planted, *callbacks, size=4, **arguments):
    """Train on eight rows, of which some are planted with a token, or without Sentinel on the others alone."""
    rows = tiny.causal_rows(8)
    for number, token in planted.items():
        faults.poisoned(rows[number], token)
    rows = rows if callbacks else [row for number, row in enumerate(rows) if number not in planted]
    sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size, "max_grad_norm": 0.5}
    settings = ONE_SGD_STEP | sizes | arguments
    trainer = tiny.trainer(folder, tiny.llama(Fragile), rows, *callbacks, trainer_class=tiny.InOrder, **settings)
    trainer.train()
    logged = trainer.state.log_history[0]
    return dict(trainer.model.state_dict()), torch.tensor([logged["loss"], logged["grad_norm"]])


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize(
    "planted",
    [{5: faults.POISON}, {5: faults.PARTNER}, {1: faults.PARTNER, 2: faults.POISON, 6: faults.PARTNER}],
    ids=["not finite", "raises", "both"],
)
def test_a_step_that_fails_loses_only_its_guilty_rows(tmp_path, planted, size):
    watched = one_step(tmp_path, planted, Sentinel(on_bad_row="skip"), size=size)
    torch.testing.assert_close(watched, one_step(tmp_path / "plain", planted))
    assert sorted(skipped(tmp_path)) == list(planted)


def test_ranks_make_a_step_again_together(tmp_path):
    planted = {6: faults.POISON}

    def train():
        sizes = {"size": 2, "gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
        torch.save(one_step(tmp_path, planted, Sentinel(on_bad_row="skip"), **sizes)[0], tmp_path / os.environ["RANK"])

    on_two_ranks(train)
    expected = one_step(tmp_path / "plain", planted)[0]
    torch.testing.assert_close([torch.load(tmp_path / rank) for rank in "01"], [expected] * 2)
    assert skipped(tmp_path) == [6]


def test_the_search_for_the_row_leaves_the_collator_alone_and_the_record_follows_the_run(tmp_path):
    rows, calls, collate = tiny.class_rows(16), [], hf.DataCollatorWithPadding(tiny.tokenizer())
    faults.poisoned(rows[9])
    trainer = tiny.trainer(
        tmp_path,
        faults.Classifier("nan"),
        rows,
        Sentinel(on_bad_row="skip", snapshot_steps=0),
        collator=lambda some: calls.append(len(some)) or collate(some),
    )
    replays.train_and_keep_the_record(trainer)
    assert sorted(calls) == [3, 4, 4, 4, 4] and skipped(tmp_path) == [9]
    weights, doubts = replays.replayed(tmp_path, 0, 4)
    torch.testing.assert_close(weights, replays.as_arrays(trainer.model))
    assert not doubts


def test_under_an_own_training_step_the_whole_step_is_dropped_and_logged(tmp_path):
    class Own(tiny.InOrder):
        def training_step(self, *args, **kwargs):
            return super().training_step(*args, **kwargs)

    rows = tiny.class_rows()
    faults.poisoned(rows[9])
    trainer = tiny.trainer(tmp_path, faults.Classifier("nan"), rows, Sentinel(on_bad_row="skip"), trainer_class=Own)
    trainer.train()
    assert skipped(tmp_path) == [8, 9, 10, 11] and all(weight.isfinite().all() for weight in trainer.model.parameters())


def test_an_error_that_any_rows_give_is_raised_and_skips_none(tmp_path):
    with pytest.raises(RuntimeError, match="gave up"):
        tiny.trainer(tmp_path, faults.Classifier("raise", ()), tiny.class_rows(), unguarded(on_bad_row="skip")).train()
    assert not (tmp_path / "_sentinel/skipped.jsonl").exists()


def test_an_infinite_norm_of_finite_gradients_gets_one_warning(tmp_path, caplog):
    def outcome(*callbacks):
        trainer = tiny.trainer(tmp_path, faults.Classifier(), tiny.class_rows(16), *callbacks)
        trainer.model.head.weight.register_hook(lambda gradient: gradient * 1e30)
        trainer.train()
        return tiny.outcome(trainer)

    assert outcome(Sentinel()) == outcome() and caplog.text.count("their norm is infinite") == 1


class Reader(torch.utils.data.IterableDataset):
    """A stream that raises for each None among its rows. Unlike a generator, it can go on afterwards."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return map(dict, self.rows)


@pytest.mark.parametrize("preflight", [True, False])
def test_an_unreadable_sample_is_skipped_where_the_stream_can_go_on(tmp_path, preflight):
    def trained(stream, *callbacks):
        trainer = tiny.trainer(tmp_path, tiny.gpt2(), stream, *callbacks, max_steps=4)
        trainer.train()
        return tiny.outcome(trainer)

    class Generated(Reader):
        def __iter__(self):
            yield from super().__iter__()

    rows, sentinel = tiny.causal_rows(16), Sentinel(on_bad_row="skip", preflight=preflight)
    broken = [*rows[:5], None, None, *rows[5:9], None, *rows[9:]]
    assert trained(Reader(broken), sentinel) == trained(Reader(rows)) and sorted(skipped(tmp_path)) == [5, 6, 11]
    with pytest.raises((TypeError, SentinelError)):
        trained(Generated(broken), sentinel)


def test_resuming_on_a_shortened_dataset_gets_a_warning(tmp_path, caplog):
    rows = with_bad_id(tiny.causal_rows(), 30)
    stopped(tiny.trainer(tmp_path, tiny.gpt2(), rows, Sentinel(preflight=False)))
    tiny.trainer(tmp_path, tiny.gpt2(), rows[:30] + rows[31:], Sentinel()).train(True)
    assert "the dataset has gone from 48 rows to 47" in " ".join(caplog.text.split())


def test_a_fault_that_another_has_hidden_in_its_batch_is_skipped_too(tmp_path):
    def refusing(rows):
        if any(faults.POISON in row["input_ids"] for row in rows):
            raise ValueError("this id is not welcome")
        return hf.DataCollatorWithPadding(tiny.tokenizer())(rows)

    def trained(rows, *callbacks):
        options = {"collator": refusing, "trainer_class": tiny.InOrder, **ONE_SGD_STEP}
        trainer = tiny.trainer(tmp_path, tiny.bert(**NO_DROPOUT), rows, *callbacks, **options)
        trainer.train()
        return trainer.model.state_dict()

    rows = tiny.class_rows(4)
    expected = trained([rows[0], rows[3]])
    faults.poisoned(rows[1])
    rows[2]["labels"] = tiny.CLASSES
    torch.testing.assert_close(trained(rows, Sentinel(on_bad_row="skip", preflight=False, diagnose=False)), expected)
    assert sorted(skipped(tmp_path)) == [1, 2]
