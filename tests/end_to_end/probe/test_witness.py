"""A stop has the run's own code as its witness, however that code was put in place."""

import functools
import inspect
import os
import textwrap
import threading

import pytest
import torch
import transformers as hf
from datasets import Dataset
from torch import nn
from torch.nn import functional
from transformers.loss import loss_utils
from transformers.models.bert import modeling_bert
from transformers.models.llama import modeling_llama

from hf_sentinel import Sentinel, diagnose, preflight
from hf_sentinel.hosts import throwaway
from hf_sentinel.probe import witness
from hf_sentinel.trainers import adapter_for
from tests.support import stacks, tiny
from tests.support.customised import PAD, Rows, callback, library, same_with_and_without
from tests.support.processes import on_two_ranks
from tests.support.ranks import DDP
from tests.support.runs import stopped, with_bad_id

pytestmark = [pytest.mark.trainer, pytest.mark.usefixtures("only_the_worker")]
Bert = hf.BertForSequenceClassification
UNLABELLED, ODD = -1, (1, 10)


def cut(inputs):
    return {name: value[:, :8] if getattr(value, "ndim", 0) == 2 else value for name, value in inputs.items()}


def long_rows():
    return [tiny.overlong(row) if at in ODD else row for at, row in enumerate(tiny.class_rows(16))]


def labelled(label=UNLABELLED):
    return [row | {"labels": label} if at in ODD else row for at, row in enumerate(tiny.class_rows(16))]


def with_odd_token_labels():
    rows = tiny.causal_rows(16)
    rows[10]["labels"][2] = UNLABELLED
    return rows


# Each takes a MonkeyPatch and patches the process, so that the run takes rows which the stock code fails on.


def forward_on_the_class(patch):
    stock = Bert.forward
    patch.setattr(Bert, "forward", functools.wraps(stock)(lambda self, **inputs: stock(self, **cut(inputs))))


def loss_class_in_the_modelling_file(patch):
    class Ignoring(nn.CrossEntropyLoss):
        def __init__(self):
            super().__init__(ignore_index=UNLABELLED)

    patch.setattr(modeling_bert, "CrossEntropyLoss", Ignoring)


def loss_with_a_bound_argument(patch):
    patch.setattr(modeling_bert, "CrossEntropyLoss", functools.partial(nn.CrossEntropyLoss, ignore_index=77))


def torchs_function(patch):
    stock = functional.cross_entropy
    patch.setattr(functional, "cross_entropy", lambda x, y, **options: stock(x, y.clamp(min=0), **options))


def table_of_losses(patch):
    def loss(logits, labels, *args, **options):
        return loss_utils.ForCausalLMLoss(logits, labels.masked_fill(labels < 0, -100), *args, **options)

    patch.setitem(loss_utils.LOSS_MAPPING, "ForCausalLM", loss)


def function_behind_the_table(patch):
    stock = loss_utils.fixed_cross_entropy
    patch.setattr(loss_utils, "fixed_cross_entropy", lambda x, y, *more, **named: stock(x, y.clamp(0), *more, **named))


def helper_of_the_trainer(patch):
    patch.setattr(hf.Trainer, "_prepare_input", lambda self, data: cut(data))


def edited_source_of_the_trainer(patch):
    source = textwrap.dedent(inspect.getsource(hf.Trainer.training_step))
    call, made = "self._prepare_inputs(inputs)", {}
    exec(
        source.replace(call, f"{{k: v[:, :8] if v.ndim == 2 else v for k, v in {call}.items()}}"),
        vars(hf.trainer),
        made,
    )
    patch.setattr(hf.Trainer, "training_step", made["training_step"])


def hook_on_every_module(patch):
    def hook(module, inputs):
        return (inputs[0], inputs[1].clamp(min=0)) if isinstance(module, nn.CrossEntropyLoss) else None

    patch.setitem(nn.modules.module._global_forward_pre_hooks, -1, hook)


PATCHES = {
    forward_on_the_class: (tiny.bert, long_rows),
    loss_class_in_the_modelling_file: (tiny.bert, labelled),
    loss_with_a_bound_argument: (tiny.bert, lambda: labelled(77)),
    torchs_function: (tiny.bert, labelled),
    table_of_losses: (tiny.llama, with_odd_token_labels),
    function_behind_the_table: (tiny.llama, with_odd_token_labels),
    helper_of_the_trainer: (tiny.bert, long_rows),
    edited_source_of_the_trainer: (tiny.bert, long_rows),
    hook_on_every_module: (tiny.bert, labelled),
}


def in_order(folder, model, rows, *callbacks, trainer_class=tiny.InOrder, **arguments):
    return tiny.trainer(folder, model, rows, *callbacks, trainer_class=trainer_class, **arguments)


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("apply", PATCHES)
def test_a_patched_run_is_left_alone_and_a_bad_token_still_stops_it(tmp_path, monkeypatch, apply):
    model, rows = PATCHES[apply]
    apply(monkeypatch)
    report = same_with_and_without(tmp_path, lambda folder, callbacks: in_order(folder, model(), rows(), *callbacks))
    assert report["findings"] == []
    trainer = in_order(tmp_path, model(), with_bad_id(rows(), 13), Sentinel())
    assert (stopped(trainer).bad_rows(), trainer.state.global_step) == ([13], 0)


def test_limits_follow_a_patch_that_comes_and_goes_after_the_model_was_built(tmp_path):
    trainer = in_order(tmp_path, tiny.bert(), long_rows())
    assert preflight(trainer).bad_rows() == list(ODD)
    with pytest.MonkeyPatch.context() as patch:
        forward_on_the_class(patch)
        assert preflight(trainer).findings == []
    assert preflight(trainer).bad_rows() == list(ODD)


@pytest.mark.parametrize("place", ["class", "instance"])
def test_the_guard_heeds_a_patch_made_in_mid_run(tmp_path, monkeypatch, place):
    def patch(args, state, model, **_):
        if state.global_step == 1 and place == "class":
            forward_on_the_class(monkeypatch)
        elif state.global_step == 1:
            model.register_forward_pre_hook(lambda _, args, inputs: (args, cut(inputs)), with_kwargs=True)

    rows = tiny.class_rows(16)
    rows[14] = tiny.overlong(rows[14])
    trainer = in_order(tmp_path, tiny.bert(), rows, Sentinel(preflight=False), callback(on_step_end=patch))
    assert trainer.train().global_step == 4


def test_an_evaluation_heeds_a_patch_made_after_training(tmp_path, monkeypatch):
    trainer = in_order(tmp_path, tiny.bert(), tiny.class_rows(4), Sentinel())
    trainer.train()
    forward_on_the_class(monkeypatch)
    assert "eval_loss" in trainer.evaluate(Dataset.from_list(long_rows()))


def test_a_loss_set_on_the_instance_is_own_code(tmp_path):
    model = tiny.llama()
    model.loss_function = lambda logits, labels, **more: loss_utils.ForCausalLMLoss(logits, labels.clamp(0), **more)
    assert preflight(in_order(tmp_path, model, with_odd_token_labels())).findings == []


@pytest.mark.parametrize("build", [tiny.bert, tiny.t5, tiny.wav2vec2, lambda: stacks.with_lora(tiny.llama())])
def test_stock_code_has_no_patches(tmp_path, build):
    trainer = in_order(tmp_path, build(), labelled(), Sentinel(), label_smoothing_factor=0.1)
    assert adapter_for(trainer).patches() == []


@pytest.fixture
def no_forks_for_the_model(monkeypatch):
    def refuse(*_):
        raise throwaway.Unchecked("this system cannot fork")

    monkeypatch.setattr(throwaway, "hosting", refuse)


def test_without_a_fork_a_worker_is_the_witness_of_stock_code(tmp_path, no_forks_for_the_model):
    trainer = in_order(tmp_path, tiny.bert(), long_rows(), Sentinel())
    assert (stopped(trainer).bad_rows(), trainer.state.global_step) == (list(ODD), 0)


def test_without_a_witness_the_runs_own_pass_decides(tmp_path, monkeypatch, no_forks_for_the_model):
    loss_class_in_the_modelling_file(monkeypatch)
    assert in_order(tmp_path, tiny.bert(), labelled(), Sentinel()).train().global_step == 4
    diagnosis = stopped(in_order(tmp_path, tiny.bert(), with_bad_id(labelled(), 13), Sentinel())).diagnosis
    assert (diagnosis.rows, diagnosis.step) == ([13], 4)


def test_limits_are_measured_under_fused_kernels_with_and_without_another_patch(tmp_path, monkeypatch):
    kernels = library(monkeypatch, "liger_kernel")
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", kernels.forward)
    monkeypatch.setattr(modeling_llama, "LlamaMLP", kernels.FastMlp)
    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", kernels.forward)
    trainer = in_order(tmp_path, tiny.llama(), with_bad_id(with_odd_token_labels(), 13))
    assert preflight(trainer).bad_rows() == [10, 13]
    table_of_losses(monkeypatch)
    [error] = preflight(trainer).findings
    assert (error.severity, error.rows) == ("error", [13]) and "measured" in error.limit


def test_the_width_of_a_square_mask_is_no_limit(tmp_path):
    def collate(rows):
        batch = hf.DataCollatorForSeq2Seq(tiny.tokenizer())(rows)
        count, width = batch["input_ids"].shape
        return {**batch, "attention_mask": torch.ones(count, 1, width, width, dtype=torch.bool).tril()}

    assert preflight(in_order(tmp_path, tiny.llama(), tiny.causal_rows(16), collator=collate)).findings == []


def test_a_patch_that_hangs_in_a_fork_only_delays_the_run(tmp_path, monkeypatch):
    stock, parent = Bert.forward, os.getpid()

    def forward(self, **inputs):
        return stock(self, **inputs) if os.getpid() == parent else threading.Event().wait()

    monkeypatch.setattr(Bert, "forward", functools.wraps(stock)(forward))
    monkeypatch.setattr(witness, "_FORK_SECONDS", 0.5)
    assert in_order(tmp_path, tiny.bert(), tiny.class_rows(8), Sentinel()).train().global_step == 2


def test_a_tensor_that_a_patch_holds_on_another_device_is_not_read(tmp_path, monkeypatch):
    weights = torch.ones(tiny.CLASSES, device="meta")
    monkeypatch.setattr(modeling_bert, "CrossEntropyLoss", lambda: nn.CrossEntropyLoss(weights))
    assert preflight(in_order(tmp_path, tiny.bert(), labelled())).bad_rows() == list(ODD)


def test_a_loss_that_asks_the_other_ranks_is_measured_without_them(tmp_path):
    def run():
        class Averaging(tiny.InOrder):
            def compute_loss(self, model, inputs, **options):
                count = self.accelerator.gather(inputs["labels"]).numel()
                if torch.distributed.is_initialized():
                    torch.distributed.barrier()
                return super().compute_loss(model, inputs, **options) / count

        trainer = in_order(tmp_path, tiny.bert(), labelled(), Sentinel(), trainer_class=Averaging, **DDP)
        assert (stopped(trainer).bad_rows(), trainer.state.global_step) == (list(ODD), 0)

    assert on_two_ranks(run) == [0, 0]


@pytest.mark.parametrize("apply", [loss_class_in_the_modelling_file, torchs_function, hook_on_every_module])
def test_a_replay_does_not_blame_a_row_that_only_the_patch_makes_sound(tmp_path, apply):
    rows = tiny.class_rows(16)
    rows[12]["labels"], rows[13]["labels"] = UNLABELLED, 7
    with pytest.MonkeyPatch.context() as patch, pytest.raises(IndexError):
        apply(patch)
        in_order(tmp_path, tiny.bert(), rows, Sentinel(preflight=False, guard=False)).train()
    diagnosis = diagnose(tmp_path).diagnosis
    assert (diagnosis.verdict, diagnosis.rows) == ("bad-sample", [13]), diagnosis


def test_a_replay_has_a_patch_that_took_the_originals_name(tmp_path, monkeypatch):
    forward_on_the_class(monkeypatch)
    rows = with_bad_id(tiny.class_rows(16), 13)
    rows[12] = tiny.overlong(rows[12])
    with pytest.raises(IndexError):
        in_order(tmp_path, tiny.bert(), rows, Sentinel(preflight=False, guard=False)).train()
    assert diagnose(tmp_path).diagnosis.rows == [13]


def test_no_replay_runs_without_a_patch_that_cannot_be_pickled(tmp_path, monkeypatch):
    held = (number for number in ())
    monkeypatch.setattr(modeling_bert, "CrossEntropyLoss", lambda: held and nn.CrossEntropyLoss(ignore_index=-1))
    rows = tiny.class_rows(16)
    rows[12]["labels"], rows[13]["labels"] = UNLABELLED, 7
    assert preflight(in_order(tmp_path, tiny.bert(), rows)).bad_rows() == [13]
    with pytest.raises(IndexError):
        in_order(tmp_path, tiny.bert(), rows, Sentinel(preflight=False, guard=False)).train()
    diagnosis = diagnose(tmp_path).diagnosis
    assert (diagnosis.verdict, diagnosis.rows) == ("inconclusive", [])
    assert any("modeling_bert.CrossEntropyLoss" in line for line in diagnosis.evidence), diagnosis


def catching(kind):
    class Catching(tiny.InOrder):
        def get_batch_samples(self, iterator, count, device):
            try:
                return super().get_batch_samples(iterator, count, device)
            except kind:
                return super().get_batch_samples(iterator, count, device)

    return Catching


@pytest.mark.parametrize("failing", ["dataset", "collator"])
@pytest.mark.parametrize(("caught", "severity"), [(OSError, "warning"), (KeyError, "error")])
def test_an_error_that_own_get_batch_samples_catches_only_warns(tmp_path, failing, caught, severity):
    rows = tiny.class_rows(16)

    def read(row):
        if row == rows[9]:
            raise OSError("the image is truncated")
        return row

    dataset = Rows(lambda index: read(rows[index]), 16) if failing == "dataset" else tuple(rows)
    collator = PAD if failing == "dataset" else lambda some: PAD(list(map(read, some)))
    report = preflight(in_order(tmp_path, tiny.bert(), dataset, collator=collator, trainer_class=catching(caught)))
    assert [(finding.severity, finding.rows) for finding in report.findings] == [(severity, [9])]


def test_a_batch_that_own_get_batch_samples_leaves_out_is_no_error(tmp_path):
    class Dropping(tiny.InOrder):
        def get_batch_samples(self, iterator, count, device):
            short = (batch for batch in iterator if batch["input_ids"].shape[1] <= tiny.POSITIONS)
            return super().get_batch_samples(short, count, device)

    assert preflight(in_order(tmp_path, tiny.bert(), long_rows(), trainer_class=Dropping)).ok


@pytest.mark.parametrize("model", [tiny.bert, lambda: tiny.gpt2(hf.GPT2ForSequenceClassification, num_labels=3)])
def test_labels_that_are_names_until_compute_loss_are_no_finding(tmp_path, model):
    class Naming(hf.Trainer):
        def compute_loss(self, model, inputs, **options):
            labels = torch.tensor(list(map("abc".index, inputs["labels"])))
            return super().compute_loss(model, {**inputs, "labels": labels}, **options)

    def collate(rows):
        return {**PAD([row | {"labels": 0} for row in rows]), "labels": [row["labels"] for row in rows]}

    def make(folder, callbacks):
        rows = Dataset.from_list([row | {"labels": "abc"[row["labels"]]} for row in tiny.class_rows(14)])
        return tiny.trainer(folder, model(), rows, *callbacks, collator=collate, trainer_class=Naming)

    assert same_with_and_without(tmp_path, make)["findings"] == []
