"""Each rule on both sides of its limit, against what the real model does with the same row."""

import copy

import datasets
import numpy as np
import pytest
import torch
import transformers as hf

from hf_sentinel import preflight
from tests.support import tiny
from tests.support.rule_cases import (
    MODELS,
    SILENT,
    SOUND,
    at,
    audio,
    basket,
    boxes,
    causal,
    image,
    speech,
    text,
    with_image,
)
from tests.support.tiny import BOS, CLASSES, EOS, PAD
from tests.support.tiny import POSITIONS as P
from tests.support.tiny import VOCAB as V


def mask(value):
    return {"pixel_values": image(32), "labels": [[0] * 31 + [value]] * 32}


# The model, the rule, the last row that works, and the first that fails.
LIMITS = [
    ("gpt2", "token-out-of-vocab", causal(input_ids=at(V - 1)), causal(input_ids=at(V), labels=at(V))),
    ("gpt2", "token-out-of-vocab", causal(input_ids=at(0)), causal(input_ids=at(-1))),
    ("gpt2", "label-out-of-range", causal(labels=at(V - 1)), causal(labels=at(V))),
    ("gpt2", "label-out-of-range", causal(labels=at(-100)), causal(labels=at(-1))),
    ("gpt2", "label-out-of-range", causal(labels=at(V, 0)), causal(labels=at(V, 1))),
    ("gpt2", "sequence-too-long", causal(P), causal(P + 1)),
    (
        "gpt2",
        "sequence-too-long",
        causal(2 * P, position_ids=[*range(P)] * 2),
        causal(2 * P, position_ids=[*range(2 * P)]),
    ),
    ("gpt2", "length-mismatch", causal(), causal(labels=at(5, length=5))),
    ("gpt2", "empty-row", causal(2), {"input_ids": [], "labels": []}),
    ("llama", "token-out-of-vocab", causal(20 * P), causal(input_ids=at(-100))),
    ("mixtral", "token-out-of-vocab", causal(input_ids=at(V - 1)), causal(input_ids=at(V))),
    ("resized", "label-out-of-range", causal(labels=at(V + 6)), causal(labels=at(V + 7))),
    ("lora", "label-out-of-range", causal(labels=at(V - 1)), causal(labels=at(V))),
    ("prompted", "sequence-too-long", causal(P - 5), causal(P - 4)),
    ("prompted", "label-out-of-range", causal(), causal(labels=at(V, 0))),
    ("int8", "label-out-of-range", text(labels=CLASSES - 1), text(labels=CLASSES)),
    ("bert", "label-out-of-range", text(labels=-100), text(labels=-1)),
    ("bert", "sequence-too-long", text(P, labels=0), text(P + 1, labels=0)),
    ("bert", "index-out-of-range", text(labels=0, token_type_ids=[1] * 6), text(labels=0, token_type_ids=[2] * 6)),
    ("bert", "wrong-type", text(labels=1), text(labels=1.5)),
    ("bert", "wrong-nesting", text(labels=1), {"input_ids": [at(5)], "labels": 1}),
    ("masked", "label-out-of-range", causal(labels=[-100] * 6), causal(labels=at(V, 0))),
    ("choice", "label-out-of-range", {"input_ids": [at(5)] * 4, "labels": 3}, {"input_ids": [at(5)] * 4, "labels": 4}),
    ("roberta", "sequence-too-long", text(P - 2, labels=0), text(P - 1, labels=0)),
    (
        "roberta",
        "sequence-too-long",
        {"input_ids": [5] * (P - 2) + [1, 1], "labels": 0},
        {"input_ids": [5] * (P - 1) + [1], "labels": 0},
    ),
    ("roberta", "index-out-of-range", text(labels=0, token_type_ids=[0] * 6), text(labels=0, token_type_ids=[1] * 6)),
    ("layout", "index-out-of-range", boxes([0, 0, 1023, 1023]), boxes([0, 0, 1024, 1023])),
    ("layout", "box-inverted", boxes([5, 5, 5, 5]), boxes([5, 5, 4, 5])),
    ("t5", "label-out-of-range", text(20 * P, labels=at(V - 1, 0)), text(labels=at(V, 0))),
    ("t5", "token-out-of-vocab", causal(decoder_input_ids=at(0)), causal(decoder_input_ids=at(-100))),
    ("bart", "sequence-too-long", text(P, labels=[5]), text(P + 1, labels=[5])),
    ("bart", "sequence-too-long", text(labels=[5] * P), text(labels=[5] * (P + 1))),
    ("mbart", "no-supervised-token", text(labels=[5, -100]), text(labels=[-100, -100])),
    ("whisper", "sequence-too-long", speech(P), speech(P + 1)),
    ("whisper", "feature-shape-mismatch", speech(), speech(frames=19)),
    ("whisper", "feature-shape-mismatch", speech(), speech(bins=9)),
    ("ctc", "label-out-of-range", audio(labels=[V - 1]), audio(labels=[V])),
    ("ctc", "ctc-target-too-long", audio(labels=[5] * 15), audio(labels=[5] * 15 + [6])),
    (
        "vit",
        "feature-shape-mismatch",
        {"pixel_values": image(), "labels": 0},
        {"pixel_values": image(channels=1), "labels": 0},
    ),
    ("segformer", "label-out-of-range", mask(255), mask(CLASSES)),
    ("segformer", "label-out-of-range", mask(CLASSES - 1), mask(-100)),
    ("llava", "image-token-mismatch", with_image(4), with_image(3)),
    ("own", "index-out-of-range", basket(customer=49), basket(customer=50)),
    ("own", "index-out-of-range", basket(basket=[69] * 9, last=8), basket(basket=[1, 70])),
    ("own", "label-out-of-range", basket(labels=-1), basket(labels=-100)),
]


def accepts(model, row):
    try:
        loss = copy.deepcopy(model).train()(**{name: torch.tensor([value]) for name, value in row.items()})["loss"]
    except Exception:
        return False
    return not loss.isinf()


@pytest.mark.trainer
@pytest.mark.parametrize(("name", "rule", "good", "bad"), LIMITS, ids=[f"{case[0]}-{case[1]}" for case in LIMITS])
def test_the_last_row_that_works_passes_and_the_first_that_fails_is_named(name, rule, good, bad):
    model = MODELS[name]()
    assert accepts(model, good) and not accepts(model, bad)
    report = preflight([good, good, good, good, bad], model=model)
    assert [(finding.rule, finding.rows) for finding in report.errors] == [(rule, [4])], report
    assert not [note for note in report.notes if "did not run without weights" in note]


@pytest.mark.parametrize("rule", SILENT)
def test_a_silent_defect_is_one_warning_with_a_percentage(rule):
    report = preflight([SOUND] * 9 + [SILENT[rule]], model=tiny.gpt2(), tokenizer=tiny.tokenizer())
    assert [(finding.rule, finding.severity, finding.rows) for finding in report.findings] == [(rule, "warning", [9])]
    assert "(10.0%)" in report.findings[0].message


@pytest.mark.parametrize(
    ("model", "rule", "rows", "named"),
    [
        (tiny.gpt2, "eos-never-target", [causal(labels=[5] * 6)] * 3, [0, 1, 2]),
        (tiny.gpt2, "truncated-rows", [causal(length) for length in (5, 9, 32, 32, 32)], [2, 3, 4]),
        (tiny.llama, "packed-rows-leak", [causal(position_ids=[0, 1, 2] * 2, attention_mask=[1] * 6)], [0]),
        (tiny.t5, "padding-in-labels", [text(labels=[5, EOS]), text(labels=[5, EOS, PAD])], [1]),
        (tiny.whisper, "doubled-start-token", [speech(), speech() | {"labels": [BOS, 5, EOS]}], [1]),
        (tiny.wav2vec2, "padding-in-labels", [audio(), audio(labels=[5, PAD, 6])], [1]),
        (tiny.wav2vec2, "audio-too-short", [audio(205), audio(204)], [1]),
        (lambda: tiny.wav2vec2(ctc_zero_infinity=True), "ctc-target-too-long", [audio(), audio(labels=[5] * 16)], [1]),
        (lambda: tiny.bert(num_labels=1), "wrong-type", [text(labels=0), text(labels=2)], [0, 1]),
        (
            lambda: tiny.bert(hf.BertForQuestionAnswering),
            "answer-span-invalid",
            [text(start_positions=start, end_positions=end) for start, end in [(0, 5), (0, 6), (-100, 2), (3, 2)]],
            [1, 2, 3],
        ),
    ],
)
def test_defects_that_the_model_accepts_only_warn(model, rule, rows, named):
    report = preflight(rows, model=model())
    assert [(finding.rule, finding.severity, finding.rows) for finding in report.findings] == [(rule, "warning", named)]


@pytest.mark.parametrize(
    ("model", "rule", "good", "bad"),
    [
        (
            lambda: tiny.bert(hf.DebertaV2ForSequenceClassification),
            "label-out-of-range",
            text(labels=0),
            text(labels=-1),
        ),
        (lambda: tiny.bert(hf.DebertaV2ForSequenceClassification), "wrong-type", text(labels=1), text(labels=1.9)),
        (tiny.wav2vec2, "label-out-of-range", audio(labels=[5, -100]), audio(labels=[5, -(10**9)])),
        (lambda: tiny.bert(num_labels=1), "non-finite-value", text(labels=0.5), text(labels=float("nan"))),
        (tiny.whisper, "non-finite-value", speech(), speech() | {"input_features": np.full((8, 20), np.inf).tolist()}),
        (tiny.bert, "null-value", text(labels=1), {"input_ids": None, "labels": None}),
        (tiny.bert, "wrong-type", text(labels=1), text(labels="positive")),
    ],
)
def test_what_corrupts_training_without_an_exception_is_an_error(model, rule, good, bad):
    assert [(f.rule, f.rows) for f in preflight([good] * 5 + [bad], model=model()).findings] == [(rule, [5])]


@pytest.mark.parametrize(
    ("model", "rows", "story", "kept"),
    [
        (tiny.bert, [text(label=label) for label in (1, 2, 3)], "counted from 1", 3),
        (tiny.bert, [text(label=label) for label in (0, 2, 3)], "no class for", 2),
        (tiny.bert, [text(label=label) for label in (0, 1, -1)], "no label", 2),
        (tiny.bert, [text(label=label) for label in "abc"], "text in", 3),
        (tiny.bert, [text(label=label) for label in (0.0, 1.0)], "floats in", 2),
        (tiny.bert, [{"input_ids": [at(5)], "attention_mask": [[1] * 6], "label": 0}], "extra level", 1),
        (tiny.gpt2, [causal(labels=at(-1))], "no label", 1),
        (tiny.gpt2, [causal(input_ids=at(-100))], "labels only", 1),
        (tiny.gpt2, [causal(P + 9, attention_mask=[1] * (P + 9)), causal(attention_mask=[1] * 6)], "more tokens", 2),
        (tiny.whisper, [speech(P + 1), speech()], "more labels", 1),
        (MODELS["layout"], [boxes([5, 5, 4, 5])], "wrong order", 1),
    ],
)
@pytest.mark.sampled(one_in=2)
def test_the_usual_story_is_told_and_its_fix_runs_when_pasted(model, rows, story, kept):
    scope = {"dataset": datasets.Dataset.from_list(rows)}
    (finding,) = preflight(scope["dataset"], model=model()).errors
    assert story in finding.message
    exec(finding.fix, scope)
    assert preflight(scope["dataset"], model=model()).ok and len(scope["dataset"]) == kept


def test_added_tokens_are_told_from_another_models_tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<tool>"])
    assert (
        "not resized" in preflight([causal(input_ids=at(V))], model=tiny.gpt2(), tokenizer=tokenizer).errors[0].message
    )
    foreign = [causal(input_ids=at(V + 50 * index)) for index in range(20)]
    assert "another model" in preflight(foreign, model=tiny.gpt2(), tokenizer=tokenizer).errors[0].message
