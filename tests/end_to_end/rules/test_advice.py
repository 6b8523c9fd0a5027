"""The printed advice, applied to the user's own objects, lets the run finish."""

import datasets
import pytest
import torch
import transformers as hf

from hf_sentinel import Sentinel, SentinelError, diagnose, preflight
from tests.support import faults, tiny
from tests.support.rule_cases import MODELS, SILENT, SOUND, at, audio, boxes, causal, speech, text
from tests.support.tiny import BOS, EOS

pytestmark = pytest.mark.trainer
SPAN = text(start_positions=1, end_positions=2)
# The model, a sound row, and a row that breaks the rule.
CASES = {
    "token-out-of-vocab": (tiny.gpt2, causal(), causal(input_ids=at(-1))),
    "label-out-of-range": (tiny.gpt2, causal(), causal(labels=at(-1))),
    "sequence-too-long": (tiny.gpt2, causal(), causal(tiny.POSITIONS + 1)),
    "length-mismatch": (tiny.gpt2, causal(), causal(labels=at(5, length=5))),
    "empty-row": (tiny.gpt2, causal(), {"input_ids": [], "labels": []}),
    "null-value": (tiny.bert, text(labels=1), {"input_ids": None, "labels": 1}),
    "wrong-type": (tiny.bert, text(labels="b"), text(labels="a")),
    "wrong-nesting": (tiny.bert, {"input_ids": [at(5)], "labels": 1}, {"input_ids": [at(6)], "labels": 0}),
    "index-out-of-range": (tiny.bert, text(labels=0, token_type_ids=[1] * 6), text(labels=0, token_type_ids=[2] * 6)),
    "non-finite-value": (lambda: tiny.bert(num_labels=1), text(labels=0.5), text(labels=float("nan"))),
    "box-inverted": (MODELS["layout"], boxes([4, 4, 5, 5]), boxes([5, 5, 4, 5])),
    "audio-too-short": (tiny.wav2vec2, audio(), audio(204)),
    "ctc-target-too-long": (tiny.wav2vec2, audio(), audio(labels=[5] * 16)),
    "doubled-start-token": (tiny.whisper, speech(), speech() | {"labels": [BOS, 5, EOS]}),
    "answer-span-invalid": (
        lambda: tiny.bert(hf.BertForQuestionAnswering, num_labels=2),
        SPAN,
        SPAN | {"start_positions": 3},
    ),
    "packed-rows-leak": (tiny.llama, *[causal(position_ids=[0, 1, 2] * 2, attention_mask=[1] * 6)] * 2),
    **{
        rule: (tiny.gpt2, SOUND, SILENT[rule])
        for rule in ("pad-token-attended", "padding-in-labels", "mask-not-binary", "mask-all-zero")
    },
    "no-supervised-token": (tiny.gpt2, SOUND, SILENT["no-supervised-token"]),
}


@pytest.mark.parametrize("rule", CASES)
@pytest.mark.sampled(one_in=3)
def test_a_rules_fix_ends_its_finding_and_the_run_finishes(tmp_path, rule):
    def findings():
        report = preflight(scope["dataset"], model=model, tokenizer=tiny.tokenizer())
        return [finding for finding in report.findings if finding.rule == rule]

    build, good, bad = CASES[rule]
    model = build()
    scope = {"dataset": datasets.Dataset.from_list([good] * 3 + [bad]), "model": model}
    (finding,) = findings()
    exec(finding.fix, scope)
    assert len(scope["dataset"]) >= 3
    assert findings() == []
    settings = {"collator": hf.default_data_collator, "per_device_train_batch_size": 1}
    assert tiny.trainer(tmp_path, model, scope["dataset"], **settings).train().global_step == len(scope["dataset"])
    assert all(weight.isfinite().all() for weight in model.parameters())


class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return map(dict, self.rows)


class Indexed(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return dict(self.rows[index])


@pytest.mark.parametrize("holder", [Indexed, Streamed])
@pytest.mark.sampled(one_in=2)
def test_after_a_bad_sample_the_advised_resume_finishes(tmp_path, holder):
    def trainer(sentinel):
        model = tiny.llama()
        model.get_input_embeddings().weight.data[faults.POISON] = torch.nan
        settings = {"trainer_class": tiny.InOrder, "max_steps": 6, "save_strategy": "steps", "save_steps": 2}
        return tiny.trainer(tmp_path, model, holder(rows), sentinel, **settings)

    rows = tiny.causal_rows(24)
    rows[13]["input_ids"][1] = faults.POISON
    with pytest.raises(SentinelError) as caught:
        trainer(Sentinel()).train()
    advice = caught.value.report.diagnosis.next
    sentinel, _, resume = advice.splitlines()[1].partition(": ")[2].partition(", ")
    resumed = trainer(eval(sentinel))
    assert eval(resume, {"trainer": resumed}).global_step == 6 and diagnose(tmp_path).status == "finished"
    assert (tmp_path / "_sentinel/skipped.jsonl").read_text().count("\n") == 1
