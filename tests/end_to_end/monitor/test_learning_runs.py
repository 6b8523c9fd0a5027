"""Runs that do not learn although no row is at fault, each beside a twin that does."""

import copy
import logging
import math
import random
import re
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from datasets import Dataset

from hf_sentinel import Sentinel, SentinelError, diagnose
from hf_sentinel.monitor.outcome import updates
from tests.support import counting, tiny
from tests.support.checkpoints import arguments_in
from tests.support.processes import on_two_ranks
from tests.support.ranks import DDP
from tests.support.scaling import Overflowing, train_with_a_scaler

pytestmark = pytest.mark.trainer


def sorting_rows(count=256, sound=True):
    """The first token tells the class, unless the labels are drawn at random."""
    rng = random.Random(0)
    firsts = [rng.randrange(4, 13) for _ in range(count)]
    return [
        {"input_ids": [first, rng.randrange(20, 24)], "labels": first % 3 if sound else rng.randrange(3)}
        for first in firsts
    ]


def classifier(folder, *callbacks, model=None, rows=None, **arguments):
    usual = {"max_steps": 70, "learning_rate": 5e-3, "per_device_train_batch_size": 8}
    return tiny.trainer(folder, model or tiny.bert(), rows or sorting_rows(), *callbacks, **usual | arguments)


def counter(folder, *callbacks, steps=30, **arguments):
    arguments = {"trainer_class": hf.Trainer} | arguments
    return counting.trainer(folder, counting.rows(steps), *callbacks, **arguments)


def findings(trainer, train=lambda trainer: trainer.train(), **options):
    trainer.add_callback(counting.sentinel(**options))
    train(trainer)
    return diagnose(trainer.args.output_dir).findings


def only(trainer, rule, **options):
    (finding,) = findings(trainer, **options)
    assert (finding.rule, finding.severity, finding.rows) == (rule, "warning", [])
    return finding


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def has_learnt(trainer):
    return sum(losses(trainer)[-10:]) / 10 < 0.9 * losses(trainer)[0]


def lora(model, **settings):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **settings))


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """The folder of a model that has learnt to count."""
    folder = tmp_path_factory.mktemp("pretrained")
    (trainer := counter(folder, steps=60, model=tiny.llama())).train()
    trainer.model.save_pretrained(folder)
    return str(folder)


# Runs that provably cannot learn


def test_a_run_whose_every_step_overflows_is_stopped_early(tmp_path):
    trainer = counter(tmp_path, counting.sentinel(), steps=400, model=tiny.llama(Overflowing))
    before = copy.deepcopy(trainer.model.state_dict())
    with pytest.raises(SentinelError) as caught:
        train_with_a_scaler(trainer)
    (finding,) = caught.value.report.errors
    assert finding.rule == "loss-scale-collapsed" and "no update was applied" in finding.message
    assert arguments_in(finding.fix) == {"fp16": False, "bf16": True} and trainer.state.global_step < 40
    assert all(weight.equal(before[name]) for name, weight in trainer.model.state_dict().items())


@pytest.mark.parametrize(
    ("options", "steps", "rules"),
    [({"on_bad_row": "warn"}, 40, 1), ({"ignore": ["loss-scale-collapsed"]}, 40, 0), ({}, 5, 1)],
)
def test_the_stop_is_overridden_or_not_reached(tmp_path, options, steps, rules):
    trainer = counter(tmp_path, steps=steps, model=tiny.llama(Overflowing))
    found = findings(trainer, train_with_a_scaler, **options)
    assert [one.rule for one in found] == ["loss-scale-collapsed"] * rules and trainer.state.global_step == steps
    assert diagnose(tmp_path).outcome.learnt == f"nothing: all {steps} steps overflowed"


def test_a_long_run_of_first_overflows_is_routine(tmp_path):
    class Steep(hf.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs).half().float() * 2.0**24

    trainer = counter(tmp_path, steps=45, trainer_class=Steep)
    assert findings(trainer, train_with_a_scaler) == []
    norms = [entry["grad_norm"] for entry in trainer.state.log_history[:-1]]
    assert not any(map(math.isfinite, norms[:24])) and math.isfinite(norms[-1])


def test_an_adapter_that_is_frozen_afterwards_is_stopped_and_the_fix_trains_it(tmp_path):
    model = peft.prepare_model_for_kbit_training(lora(tiny.llama()))
    with pytest.raises(SentinelError) as caught:
        (trainer := counter(tmp_path, Sentinel(ignore=["eos-never-target", "duplicate-rows"]), model=model)).train()
    (finding,) = caught.value.report.findings
    assert (finding.rule, finding.severity, trainer.state.global_step) == ("nothing-trainable", "error", 0)
    assert "prepare_model_for_kbit_training before get_peft_model" in finding.fix
    exec(finding.fix, {"model": model})
    assert findings(trainer := counter(tmp_path, model=model)) == []
    assert {"lora" in name for name, weight in model.named_parameters() if weight.requires_grad} == {True}
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


def test_an_optimizer_of_frozen_weights_is_stopped(tmp_path):
    optimizer = torch.optim.AdamW((model := tiny.llama()).parameters())
    trainer = counter(tmp_path, counting.sentinel(), model=lora(model), extra={"optimizers": (optimizer, None)})
    with pytest.raises(SentinelError) as caught:
        trainer.train()
    exec(caught.value.report.errors[0].fix, {"trainer": trainer})
    assert trainer.train().global_step == 30 and diagnose(tmp_path).findings == []


class Thaws(hf.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, model, **_):
        model.requires_grad_(state.global_step >= self.step)


@pytest.mark.parametrize(("step", "rules"), [(0, []), (5, []), (99, ["nothing-trainable"])])
def test_a_callback_that_may_unfreeze_is_never_stopped(tmp_path, step, rules):
    optimizer = torch.optim.AdamW((model := tiny.llama()).parameters())
    model.requires_grad_(False).enable_input_require_grads()
    trainer = counter(tmp_path, Thaws(step), model=model, extra={"optimizers": (optimizer, None)})
    assert [one.rule for one in findings(trainer)] == rules and trainer.state.global_step == 30


@pytest.mark.slow
def test_two_ranks_stop_together(tmp_path):
    def train():
        trainer = counter(tmp_path, counting.sentinel(), steps=200, model=tiny.llama(Overflowing), **DDP)
        with pytest.raises(SentinelError):
            train_with_a_scaler(trainer)
        Path(tmp_path, f"ended-{trainer.args.process_index}").write_text(str(trainer.state.global_step))

    on_two_ranks(train)
    assert [path.read_text() for path in tmp_path.glob("ended-*")] == ["31", "31"]


# Updates that change nothing


def test_updates_that_round_away(tmp_path):
    def run(model):
        return counter(tmp_path, model=model, learning_rate=1e-9)

    finding = only(run(model := tiny.llama(pad_token_id=None).bfloat16()), "idle-steps")
    assert "bfloat16" in finding.message and "model.float()" in finding.fix
    assert findings(counter(tmp_path, model=model)) == []


def test_an_optimizer_that_holds_another_models_weights(tmp_path):
    trainer = counter(tmp_path, extra={"optimizers": (torch.optim.AdamW(tiny.gpt2().parameters()), None)})
    assert "holds other tensors" in only(trainer, "idle-steps").message


def test_a_few_rows_of_a_table_that_train_count_as_moving(tmp_path):
    table = (model := tiny.bert(vocab_size=5000)).requires_grad_(False).get_input_embeddings().weight
    table.requires_grad_().register_hook(lambda gradient: gradient * (torch.arange(5000) == 4998)[:, None])
    rows, before = [row | {"input_ids": [4998, *row["input_ids"]]} for row in sorting_rows()], table.detach().clone()
    assert findings(classifier(tmp_path, model=model, rows=rows, max_steps=25)) == [] and not table.equal(before)


def test_heads_that_take_turns_in_a_fixed_order_are_not_idle(tmp_path):
    class Tasks(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = torch.nn.ModuleList(torch.nn.Embedding(100, 3) for _ in range(5))

        def forward(self, input_ids, labels, task, attention_mask=None):
            return {"loss": torch.nn.functional.cross_entropy(self.heads[task[0]](input_ids[:, 0]), labels)}

    rows = [row | {"task": number // 200} for number, row in enumerate(sorting_rows())]
    assert findings(classifier(tmp_path, model=Tasks(), rows=rows, max_steps=30, trainer_class=tiny.InOrder)) == []


@pytest.mark.slow
def test_a_pretrained_model_that_stays_at_its_start_since_it_hardly_moves(tmp_path, pretrained):
    model = lora(hf.AutoModelForCausalLM.from_pretrained(pretrained))
    finding = only(counter(tmp_path, steps=160, model=model, learning_rate=1e-9), "not-learning")
    assert "no lower than at its start" in finding.message and "1e-09 is too low" in finding.message


@pytest.mark.slow
def test_a_lucky_first_batch_is_not_the_level_of_an_own_loss(tmp_path):
    class Noisy(hf.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * (rng.expovariate(1) if self.state.global_step else 0.01)

    rng = random.Random(0)
    assert findings(classifier(tmp_path, trainer_class=Noisy, max_steps=160), ignore=["spike"]) == []


def test_a_body_that_gets_no_gradient(tmp_path):
    model = tiny.bert()
    model.dropout.register_forward_hook(lambda _, __, output: output.detach())
    message = only(classifier(tmp_path, model=model, max_steps=20), "idle-steps").message
    unreached = sum(not name.startswith("classifier") for name, _ in model.named_parameters())
    assert f"{unreached} of the {unreached + 2} trainable tensors get no gradient" in message


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize(("made_for", "rules"), [(10, ["rate-schedule"]), (40, [])])
def test_a_schedule_that_ends_before_the_run(tmp_path, made_for, rules, own):
    optimizer, asked = torch.optim.AdamW((model := tiny.gpt2()).parameters(), 1e-2), []

    def factor(step):
        asked.append(step)
        return max(1 - step / made_for, 0)

    schedule = (
        torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        if own
        else hf.get_linear_schedule_with_warmup(optimizer, 0, made_for)
    )
    found = findings(counter(tmp_path, steps=40, model=model, extra={"optimizers": (optimizer, schedule)}))
    assert [one.rule for one in found] == rules and all("from step 11 of 40" in one.message for one in found)
    assert asked == list(range(41)) * own


@pytest.mark.parametrize(("steps", "warm_up", "warns"), [(100, 5000, True), (100, 500, False), (12, 5000, False)])
def test_a_warm_up_that_outlasts_the_run(tmp_path, steps, warm_up, warns):
    class Ends(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = True

    found = findings(counter(tmp_path, Ends(), steps=steps, warmup_steps=warm_up, lr_scheduler_type="linear"))
    assert [(one.rule, arguments_in(one.fix)) for one in found] == [("rate-schedule", {"warmup_steps": 10})] * warns


def test_an_optimizer_with_a_rate_of_its_own_is_not_idle(tmp_path):
    optimizer = hf.Adafactor((model := tiny.gpt2()).parameters())
    schedule = hf.optimization.AdafactorSchedule(optimizer)
    assert findings(counter(tmp_path, model=model, extra={"optimizers": (optimizer, schedule)})) == []


# Trends


def questions(count=600):
    """Each has one of its class's two telling words among common ones. The second is rare, and is learnt late."""
    rng = random.Random(0)
    rows = [{"labels": rng.randrange(8)} for _ in range(count)]
    for row in rows:
        words = [4 + row["labels"] + 8 * (rng.random() < 0.03), *rng.choices(range(20, 90), k=5)]
        row["input_ids"] = rng.sample(words, len(words))
    return rows


@pytest.mark.slow
@pytest.mark.parametrize("rate", [2e-3, 3e-3])
def test_a_small_classifier_from_scratch_is_quiet(tmp_path, rate):
    trainer = classifier(tmp_path, model=tiny.bert(num_labels=8), rows=questions(), max_steps=500, learning_rate=rate)
    assert findings(trainer) == [] and has_learnt(trainer)


@pytest.mark.parametrize("accumulation", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_classifier_at_a_rate_of_a_half_is_no_better_than_a_guess(tmp_path, accumulation):
    trainer = classifier(tmp_path, learning_rate=0.5, gradient_accumulation_steps=accumulation)
    finding = only(trainer, "not-learning")
    assert len(set(trainer.predict(Dataset.from_list(sorting_rows(32))).predictions.argmax(-1))) == 1
    assert "blind guess" in finding.message and "learning rate of 0.5 is too high" in finding.message
    mended = classifier(tmp_path, max_steps=300, gradient_accumulation_steps=accumulation, **arguments_in(finding.fix))
    assert findings(mended) == [] and has_learnt(mended)


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "rules"), [(100, []), (250, ["not-learning"])])
def test_random_labels_are_told_of_only_after_a_long_run(tmp_path, steps, rules):
    found = findings(classifier(tmp_path, rows=sorting_rows(4000, sound=False), max_steps=steps, learning_rate=1e-3))
    assert [one.rule for one in found] == rules and all("labels do not belong" in one.message for one in found)


def test_the_causes_are_not_gathered_again_while_the_loss_stays_at_chance(tmp_path):
    rows = sorting_rows(800, sound=False)
    with mock.patch.object(updates, "circumstances_of", wraps=updates.circumstances_of) as gather:
        assert not findings(classifier(tmp_path, rows=rows, max_steps=100, learning_rate=1e-3))
    assert gather.call_count == 1


def test_a_warm_up_to_too_high_a_rate_names_the_last_good_checkpoint_and_no_row(tmp_path):
    class Ramp(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            for group in optimizer.param_groups:
                group["lr"] = min(0.02 * 1.4 ** max(state.global_step - 65, 0), 2.0)

    trainer = counter(tmp_path, Ramp(), steps=140, save_strategy="steps", save_steps=30)
    finding = only(trainer, "loss-climbed")
    assert f"last good checkpoint is {tmp_path / 'checkpoint-60'}" in finding.message
    assert "learning rate of 2 is too high" in finding.message and arguments_in(finding.fix)["learning_rate"] <= 0.02
    assert losses(trainer)[59] < 1 < min(losses(trainer)[90:]) and not list(tmp_path.rglob("spike-*"))
    assert diagnose(tmp_path).outcome.learnt.startswith("not as it should")


def test_an_adapter_on_a_base_that_was_never_loaded(tmp_path, pretrained):
    config = hf.AutoConfig.from_pretrained(pretrained)
    finding = only(
        counter(tmp_path, steps=4, model=lora(hf.AutoModelForCausalLM.from_config(config))), "untrained-base"
    )
    assert "never loaded" in finding.message and f'LlamaForCausalLM.from_pretrained("{pretrained}")' in finding.fix
    filled = hf.AutoModelForCausalLM.from_config(config)
    filled.load_state_dict((loaded := hf.AutoModelForCausalLM.from_pretrained(pretrained)).state_dict())
    for model in (lora(loaded), lora(filled), hf.AutoModelForCausalLM.from_config(config), lora(tiny.llama())):
        assert findings(counter(tmp_path, steps=4, model=model)) == []


def test_a_small_base_without_a_name_is_judged_by_its_loss(tmp_path):
    only(counter(tmp_path, steps=50, model=lora(tiny.llama())), "untrained-base")


@pytest.mark.parametrize(("shift", "rules"), [(0, []), (40, ["high-first-loss"])])
def test_a_pretrained_model_that_does_not_know_its_ids(tmp_path, pretrained, shift, rules):
    rows = [{key: [token + shift for token in row["input_ids"]] for key in row} for row in counting.rows(60)]
    model = hf.AutoModelForCausalLM.from_pretrained(pretrained)
    assert [one.rule for one in findings(counting.trainer(tmp_path, rows, model=model, learning_rate=1e-4))] == rules


@pytest.mark.parametrize("restored", [True, False])
def test_a_resume_that_has_lost_the_weights(tmp_path, restored):
    counter(tmp_path, steps=80, save_strategy="steps", save_steps=70, max_steps=70).train()
    if not restored:
        tiny.gpt2().save_pretrained(tmp_path / "checkpoint-70")
    found = findings(counter(tmp_path, steps=80), lambda trainer: trainer.train(resume_from_checkpoint=True))
    assert [(one.rule, "after the resume" in one.message) for one in found] == [("loss-climbed", True)] * (not restored)


@pytest.mark.parametrize(("batch", "suspects"), [(1, [[2]]), (4, [])])
def test_an_evaluation_loss_that_is_not_finite(tmp_path, batch, suspects):
    rows = tiny.causal_rows(4)
    rows[2]["labels"] = [-100] * len(rows[2]["labels"])
    model, extra = tiny.bert(hf.BertForMaskedLM), {"eval_dataset": Dataset.from_list(rows)}
    trainer = counter(tmp_path, steps=4, model=model, extra=extra, eval_strategy="steps", eval_steps=2)
    trainer.args.per_device_eval_batch_size = batch
    trainer.args.logging_nan_inf_filter = False  # With it, newer versions leave such a batch out of the mean.
    found = findings(trainer)
    assert [one.suspects for one in found] == suspects and all("-100" in one.message for one in found)
    assert math.isnan(trainer.state.log_history[-2]["eval_loss"]) == bool(suspects)


def test_a_healthy_run_closes_with_three_lines(tmp_path, caplog):
    (plain := classifier(tmp_path / "plain")).train()
    expected = tiny.outcome(plain)
    with caplog.at_level(logging.INFO, "hf_sentinel"):
        assert findings(watched := classifier(tmp_path / "watched")) == []
    learnt, saved, look = caplog.messages[-3:]
    pattern = r"learnt:  the loss fell from (.+) to (.+) in 70 updates; a blind guess gives (.+)"
    first, last, guess = map(float, re.fullmatch(pattern, learnt).groups())
    assert tiny.outcome(watched) == expected and (saved[:6], look) == ("saved:", "look at: nothing")
    tenths = [sum(part) / 10 for part in (losses(plain)[:10], losses(plain)[-10:])]
    assert [first, last, guess] == pytest.approx([*tenths, math.log(3)], rel=0.01)
