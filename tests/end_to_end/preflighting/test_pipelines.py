"""Healthy pipelines that a naive rule would flag. Each trains unchanged, and its twin's planted row is named."""

import peft
import pytest
import torch
import transformers as hf
import trl
from datasets import Dataset

from hf_sentinel import Sentinel, SentinelError, preflight
from tests.support import faults, tiny
from tests.support.kinds import NEW_TRL

BAD = 13


def planted(rows, plant, column="input_ids"):
    rows[BAD][column][2] += tiny.VOCAB * plant
    return rows


def leftover_text(folder, plant, callbacks):
    rows = [row | {"text": "left over", "meta": {"source": None}} for row in planted(tiny.class_rows(), plant)]
    return tiny.trainer(folder, tiny.bert(), rows, *callbacks)


def truncating_collator(folder, plant, callbacks):
    collate = hf.DataCollatorForSeq2Seq(tiny.tokenizer())
    rows = [tiny.overlong(row) for row in planted(tiny.causal_rows(), plant)]
    return tiny.trainer(
        folder,
        tiny.gpt2(),
        rows,
        *callbacks,
        collator=lambda some: collate([{k: v[:8] for k, v in row.items()} for row in some]),
    )


def shifting_collator(folder, plant, callbacks):
    collate = hf.DataCollatorWithPadding(tiny.tokenizer())
    rows = [row | {"labels": row["labels"] + 1} for row in planted(tiny.class_rows(), plant)]
    return tiny.trainer(
        folder,
        tiny.bert(),
        rows,
        *callbacks,
        collator=lambda some: collate([row | {"labels": row["labels"] - 1} for row in some]),
    )


def whisper_start_token(folder, plant, callbacks):
    def strip(rows):
        batch = tiny.pad_labels(rows)
        return batch | {"labels": batch["labels"][:, int((batch["labels"][:, 0] == tiny.BOS).all()) :]}

    rows = [row | {"labels": [tiny.BOS, *row["labels"]]} for row in tiny.speech_rows()]
    rows[5]["labels"] = [tiny.BOS] + [5] * tiny.POSITIONS
    rows[BAD]["labels"] = [tiny.BOS] + [5] * (tiny.POSITIONS + plant)
    return tiny.trainer(folder, tiny.whisper(), rows, *callbacks, collator=strip)


def masked_lm(folder, plant, callbacks):
    rows = [{"input_ids": row["input_ids"]} for row in planted(tiny.causal_rows(), plant)]
    collator = hf.DataCollatorForLanguageModeling(tiny.tokenizer(mask_token="w99"), seed=1)
    return tiny.trainer(
        folder, tiny.bert(hf.BertForMaskedLM), rows, *callbacks, collator=collator, per_device_train_batch_size=1
    )


def views(folder, plant, callbacks):
    rows = [faults.poisoned(row, -5) if index % 2 else row for index, row in enumerate(tiny.causal_rows(96))]
    order = Dataset.from_dict({"row": range(0, 96, 2)}).shuffle(seed=1)["row"]
    rows[order[BAD]]["input_ids"][2] += tiny.VOCAB * plant
    dataset = Dataset.from_list(rows).filter(lambda row: min(row["input_ids"]) >= 0).shuffle(seed=1).select(range(40))
    return tiny.trainer(folder, tiny.gpt2(), dataset, *callbacks)


def transform(folder, plant, callbacks):
    stored = Dataset.from_dict(
        {"raw": [[token + 500 for token in row["input_ids"]] for row in planted(tiny.causal_rows(), plant)]}
    )
    dataset = stored.with_transform(
        lambda some: {name: [[t - 500 for t in row] for row in some["raw"]] for name in ("input_ids", "labels")}
    )
    return tiny.trainer(folder, tiny.gpt2(), dataset, *callbacks, remove_unused_columns=False)


def mapped_stream(folder, plant, callbacks):
    rows = Dataset.from_list(planted(tiny.causal_rows(), plant)).to_iterable_dataset().map(lambda row: row)
    return tiny.trainer(folder, tiny.gpt2(), rows, *callbacks, max_steps=12)


def own_loss(folder, plant, callbacks):
    def loss(outputs, labels, num_items_in_batch=None):
        return torch.nn.functional.cross_entropy(
            outputs.logits, labels.masked_fill(labels == 77, -100), reduction="sum"
        )

    rows = planted(tiny.class_rows(), plant)
    rows[3]["labels"] = 77
    return tiny.trainer(folder, tiny.bert(), rows, *callbacks, extra={"compute_loss_func": loss})


def by_trl(trainer_class, config_class, folder, rows, callbacks, **arguments):
    trainer = trainer_class(
        model=tiny.gpt2(),
        args=config_class(str(folder), **tiny.ARGUMENTS | {"bf16": False, "max_length": tiny.POSITIONS} | arguments),
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True),
        callbacks=callbacks,
    )
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def sft(**arguments):
    def make(folder, plant, callbacks):
        rows = [{"input_ids": row["input_ids"]} for row in planted(tiny.causal_rows(), plant)]
        return by_trl(
            trl.SFTTrainer, trl.SFTConfig, folder, rows, callbacks, per_device_train_batch_size=8, **arguments
        )

    return make


def dpo(folder, plant, callbacks):
    rows = [{"prompt": "w5 " * (3 + 3 * (i % 4)), "chosen": "w6 w7 " * (1 + i), "rejected": "w8 "} for i in range(16)]
    rows[BAD]["rejected"] += "<new>" * plant
    tokenizer = tiny.tokenizer
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny, "tokenizer", lambda: tokenizer(additional_special_tokens=["<new>"]))
        return by_trl(trl.DPOTrainer, trl.DPOConfig, folder, rows, callbacks)


PIPELINES = [
    *(
        leftover_text,
        truncating_collator,
        shifting_collator,
        whisper_start_token,
        masked_lm,
        views,
        transform,
        mapped_stream,
        own_loss,
    ),
    pytest.param(sft(), id="sft", marks=NEW_TRL),
    pytest.param(sft(packing=True), id="sft-packed", marks=NEW_TRL),
    pytest.param(sft(padding_free=True, max_length=None), id="sft-padding-free", marks=NEW_TRL),
    pytest.param(dpo, marks=NEW_TRL),
]
pytestmark = pytest.mark.trainer


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_it_trains_with_no_error_and_unchanged_weights(tmp_path, pipeline, caplog):
    outcomes = []
    for callbacks in ([], [Sentinel()]):
        trainer = pipeline(tmp_path, False, callbacks)
        trainer.train()
        outcomes.append(tiny.outcome(trainer))
    assert outcomes[0] == outcomes[1]
    assert "training goes on" not in caplog.text and "did not run without weights" not in caplog.text


def planted_row(trainer):
    """Packing moves it."""
    packed = "seq_lengths" in (getattr(trainer.train_dataset, "column_names", None) or ())
    return (
        next(i for i, row in enumerate(trainer.train_dataset) if max(row["input_ids"]) >= tiny.VOCAB) if packed else BAD
    )


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("moment", ["preflight", "guard", "diagnosis"])
@pytest.mark.sampled(one_in=6)
def test_its_twin_has_its_planted_row_named(tmp_path, pipeline, moment):
    from hf_sentinel import diagnose

    trainer = pipeline(tmp_path, True, [Sentinel(preflight=moment == "preflight", guard=moment != "diagnosis")])
    with pytest.raises((IndexError, ValueError) if moment == "diagnosis" else SentinelError):
        trainer.train()
    assert diagnose(tmp_path).bad_rows() == [planted_row(trainer)]


def warnings_of(trainer):
    report = preflight(trainer)
    assert report.ok
    return {finding.rule: finding for finding in report.findings}


def test_the_language_modelling_collator_loses_eos_and_prompt_masks(tmp_path):
    rows = [{"input_ids": [5 + row, 6, 7, tiny.EOS], "labels": [-100, -100, 7, tiny.EOS]} for row in range(16)]
    collator = hf.DataCollatorForLanguageModeling(tiny.tokenizer(pad_token="</s>"), mlm=False)
    assert warnings_of(tiny.trainer(tmp_path, tiny.gpt2(), rows, collator=collator)).keys() == {
        "eos-never-target",
        "labels-overwritten",
    }


def test_a_misalignment_that_the_collator_hides_is_a_warning(tmp_path):
    rows = [
        row | {"labels": [1] * (len(row["input_ids"]) - (index == 4))} for index, row in enumerate(tiny.causal_rows())
    ]
    collator = hf.DataCollatorForTokenClassification(tiny.tokenizer())
    assert warnings_of(tiny.trainer(tmp_path, tiny.bert(hf.BertForTokenClassification), rows, collator=collator))[
        "length-mismatch"
    ].rows == [4]


def test_an_empty_row_is_an_error_only_where_it_is_not_padded(tmp_path):
    rows = [*tiny.class_rows(), {"input_ids": [], "attention_mask": [], "labels": 0}]
    assert warnings_of(tiny.trainer(tmp_path, tiny.bert(), rows))["empty-row"].rows == [48]
    assert preflight(tiny.trainer(tmp_path, tiny.bert(), rows, per_device_train_batch_size=1)).bad_rows() == [48]


@pytest.mark.parametrize(
    ("model", "rows", "rule"),
    [
        (tiny.gpt2, tiny.causal_rows, "collator-fails"),
        (
            lambda: tiny.gpt2(hf.GPT2ForSequenceClassification, pad_token_id=None, num_labels=3),
            tiny.class_rows,
            "pad-token-missing",
        ),
    ],
)
def test_a_set_up_that_fails_from_two_rows_on(tmp_path, model, rows, rule):
    def findings(size):
        collator = hf.DataCollatorWithPadding(tiny.tokenizer())
        return [
            (f.rule, f.rows)
            for f in preflight(
                tiny.trainer(tmp_path, model(), rows(), collator=collator, per_device_train_batch_size=size)
            ).errors
        ]

    assert (findings(1), findings(2)) == ([], [(rule, [])])


@NEW_TRL
def test_rows_that_trl_dropped_are_counted_and_its_hidden_labels_are_errors(tmp_path):
    rows = [{"input_ids": [5] * 40, "labels": [-100] * 39 + [5]}] * 3 + tiny.causal_rows(9)
    rows = [{"input_ids": row["input_ids"], "labels": list(row["labels"])} for row in rows]
    rows[7]["labels"][2] = -1
    report = preflight(by_trl(trl.SFTTrainer, trl.SFTConfig, tmp_path, rows, []))
    error, warning = report.findings
    assert (error.rule, error.rows, error.examples[0].source_row) == ("label-out-of-range", [4], 7)
    assert "3 of 12 rows (25.0%)" in warning.message


def test_heavy_columns_and_transforms_get_a_time_budget_and_state_their_coverage(tmp_path):
    heavy = Dataset.from_dict({"input_values": torch.zeros(300, 50_000).numpy(), "labels": [[5]] * 299 + [[500]]})
    report = preflight(heavy, vocab_size=100, scan_seconds=0)
    assert report.bad_rows() == [299] and any('"input_values" was scanned in' in note for note in report.notes)
    report = preflight(transform(tmp_path, False, []), scan_seconds=0)
    assert 0 < report.splits[0].checked < 48 and f"{report.splits[0].checked} of 48 rows" in str(report)
