"""What is particular to one of TRL's trainers, to sentence-transformers, or to a trainer that is not known."""

import json

import pytest
import torch
import transformers as hf
import trl
from datasets import Dataset

from hf_sentinel import Sentinel, SentinelError, diagnose, preflight
from hf_sentinel.supervisor.restarts import supervise
from tests.support import chat, preference, tiny
from tests.support.kinds import NEW_TRL, sentence_trainer
from tests.support.preference import ADDED, GENERATING
from tests.support.supervised import use_as_command

pytestmark = [pytest.mark.trainer, NEW_TRL]
LONG = " w8" * 40


def stopped(trainer):
    with pytest.raises(SentinelError) as caught:
        trainer.train()
    return caught.value.report


def prompts(planted):
    return [{"prompt": planted.get(number, text)} for number, text in enumerate(preference.texts(12))]


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize(
    ("name", "make_rows", "column"),
    [
        ("SFT", lambda texts: [{"text": text} for text in texts], "text"),
        ("DPO", preference.pair_rows, "rejected"),
        ("KTO", preference.unpaired_rows, "completion"),
        ("Reward", preference.pair_rows, "rejected"),
    ],
)
def test_every_overlong_row_is_found_and_the_advice_names_max_length(tmp_path, name, make_rows, column):
    def trainer(max_length):
        model = tiny.gpt2(hf.GPT2ForSequenceClassification, num_labels=1) if name == "Reward" else tiny.gpt2()
        return preference.trainer(name, tmp_path, rows, Sentinel(), model=model, max_length=max_length)

    rows = make_rows([LONG if number in (1, 9, 10, 20) else text for number, text in enumerate(preference.texts())])
    (error,) = stopped(trainer(64)).errors
    assert (error.rule, error.source_rows, error.column) == ("sequence-too-long", [1, 9, 10, 20], column)
    assert error.fix == f"# set {name}Config.max_length to 32 or less" and "w8 w8" in error.examples[0].excerpt
    assert trainer(32).train().global_step


def test_raising_max_length_brings_back_the_rows_that_were_dropped(tmp_path):
    def dropped(max_length):
        report = preflight(preference.trainer("Reward", tmp_path, rows, Sentinel(), max_length=max_length))
        return [finding for finding in report.findings if finding.rule == "rows-dropped"]

    rows = preference.pair_rows([" w9", LONG, " w9", " w7"])
    (finding,) = dropped(32)
    assert (finding.source_rows, "RewardConfig.max_length" in finding.fix, dropped(64)) == ([1], True, [])


def test_a_prompt_that_cannot_be_generated_from_is_named_and_skipped(tmp_path):
    def trainer(**options):
        return preference.trainer("GRPO", tmp_path, rows, Sentinel(**options), model=tiny.gpt2(), **GENERATING)

    rows = prompts({2: LONG, 7: None, 9: f"w5 {ADDED}"})
    report = stopped(trainer())
    assert {finding.rule: finding.source_rows for finding in report.errors} == {
        "sequence-too-long": [2],
        "malformed-row": [7],
        "token-out-of-vocab": [9],
    }
    assert not any("input_ids" in finding.fix or finding.column == "input_ids" for finding in report.errors)
    assert trainer(on_bad_row="skip").train().global_step == 3


def test_a_reward_function_runs_only_as_training_calls_it_and_its_crash_is_bisected(tmp_path):
    calls = []

    def reward(prompts, answer, **_):
        calls.append(prompts)
        return [1 / value for value in answer]

    rows = [row | {"answer": number - 5} for number, row in enumerate(prompts({}))]
    settings = GENERATING | {"extra": {"reward_funcs": reward}, "gradient_accumulation_steps": 2}
    trainer = preference.trainer("GRPO", tmp_path, rows, Sentinel(), **settings | {"per_device_train_batch_size": 4})
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    diagnosis = diagnose(tmp_path).diagnosis
    assert (diagnosis.verdict, diagnosis.source_rows, len(calls)) == ("bad-sample", [5], trainer.state.global_step + 1)


def test_an_added_token_is_found_under_a_loss_that_compares_rows(tmp_path):
    def trainer(model):
        return sentence_trainer(tmp_path, model, rows, "MultipleNegativesRankingLoss", [Sentinel()])

    rows = [{"anchor": text, "positive": text} for text in preference.texts(12)]
    rows[7]["positive"] += f" {ADDED}"
    report = stopped(broken := trainer(tiny.bert(hf.BertModel)))
    (error,) = report.errors
    assert (error.source_rows, error.column, report.diagnosis, report.splits[0].checked) == ([7], "positive", None, 12)
    exec(error.fix, {"model": broken.model})
    assert broken.train().global_step == 3


def test_the_headline_says_what_went_unchecked_under_a_trainer_that_is_not_known(tmp_path):
    class Tokenizing(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            ids = torch.tensor([tiny.tokenizer()(text)["input_ids"][:3] for text in inputs["text"]])
            return model(ids, labels=ids).loss

    def collate(rows):
        return {"text": [row["text"] for row in rows]}

    rows = Dataset.from_dict({"text": preference.texts(8)})
    settings = {"collator": collate, "trainer_class": Tokenizing, "remove_unused_columns": False}
    tiny.trainer(tmp_path, tiny.llama(), rows, Sentinel(), **settings).train()
    assert '"train" was not scanned' in " ".join(diagnose(tmp_path).gaps)
    other = type("NewTrainer", (hf.Trainer,), {"__module__": "trl.experimental"})
    report = preflight(tiny.trainer(tmp_path, tiny.llama(), tiny.causal_rows(8), trainer_class=other))
    assert "Sentinel does not know NewTrainer" in " ".join(report.gaps)


def chat_trainer(folder, conversations, *callbacks, template=chat.CHATML, **arguments):
    tokenizer, rows = chat.tokenizer(template), [{"messages": turns} for turns in conversations]
    model, extra = tiny.llama(vocab_size=len(tokenizer)), {"processing_class": tokenizer}
    return preference.trainer("SFT", folder, rows, *callbacks, model=model, extra=extra, max_length=200, **arguments)


@pytest.mark.parametrize("packing", [False, True])
def test_the_chat_rules_read_the_users_conversations(tmp_path, packing):
    conversations = [chat.conversation(number) for number in range(12)]
    assert not preflight(chat_trainer(tmp_path, conversations, Sentinel(), packing=packing)).findings
    conversations[4][1]["role"] = "gpt"
    conversations[9][0]["content"] += chat.END
    chat_trainer(tmp_path, conversations, Sentinel(), packing=packing, shuffle_dataset=True).train()
    report = diagnose(tmp_path)
    found = {finding.rule: finding.source_rows for finding in report.findings}
    assert found == {"unknown-role": [4], "control-token-in-text": [9]} and "--> train[9]" in str(report)


def test_under_run_a_template_that_raises_in_the_constructor_gets_its_row(tmp_path, monkeypatch):
    conversations = [chat.conversation(number) for number in range(24)]
    conversations[19].insert(1, chat.user("Well?"))

    def script():
        for name in ("__init__", "_prepare_dataset"):  # An earlier test's Sentinel has left them watched.
            method = getattr(trl.SFTTrainer, name)
            setattr(trl.SFTTrainer, name, method.__wrapped__ if hasattr(method, "sentinel_watches") else method)
        with pytest.raises(Exception, match="take turns") as caught:
            chat_trainer(tmp_path, conversations, template=chat.ALTERNATING)
        (tmp_path / "notes.json").write_text(json.dumps(caught.value.__notes__))

    use_as_command(monkeypatch, script, tmp_path)
    assert supervise(["python"], restarts=0, hang_timeout=None, show=print)
    assert "cannot prepare row 19 of your dataset" in json.loads((tmp_path / "notes.json").read_text())[0]


def test_a_borrowed_completion_need_not_be_as_long_as_the_rows_own(tmp_path):
    rows = preference.unpaired_rows([" w5 w6"] * 23 + [" w5 w6 w7"])
    rows[23]["prompt"] += " w8"
    model = tiny.llama(vocab_size=tiny.VOCAB + 1)  # So that it is measured on these rows.
    extra = {"ref_model": tiny.llama(vocab_size=tiny.VOCAB + 1)}
    assert preference.trainer("KTO", tmp_path, rows, Sentinel(), model=model, extra=extra).train().global_step == 6
