"""Remembering a body's results saves passes, and never changes a contract."""

import numpy as np
import pytest
import transformers as hf

from hf_sentinel.contract.body import RememberedBody
from hf_sentinel.contract.measuring import measure
from hf_sentinel.probe.step import ModelStep
from hf_sentinel.trainers import restore
from tests.support import tiny

IDS = np.full((1, 8), 5)
BATCH = {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "labels": IDS}


def measured(model, batch, monkeypatch):
    """Return the contract, and how often the first normalisation of the model has run."""
    replica, passes = restore(ModelStep(model).pack()), []
    norm = type(next(layer for name, layer in replica.model.named_modules() if "norm" in name.lower()))
    with monkeypatch.context() as patches:
        forward, qualify = norm.forward, RememberedBody.qualify

        def count_from_now(body, passed):  # A patch that is made earlier would count as code of the user's.
            patches.setattr(norm, "forward", lambda *given: passes.append(1) or forward(*given))
            qualify(body, passed)

        patches.setattr(RememberedBody, "qualify", count_from_now)
        return measure(replica, [batch]), len(passes)


@pytest.mark.parametrize(
    ("make", "labels", "saves"),
    [(tiny.llama, IDS, True), (tiny.bert, np.array([1]), True), (tiny.bart, IDS, True), (tiny.t5, IDS, False)],
)
def test_the_contract_is_that_of_whole_passes(make, labels, saves, monkeypatch):
    contract, passes = measured(make(), BATCH | {"labels": labels}, monkeypatch)
    monkeypatch.setattr(RememberedBody, "_forward", lambda _, forward, *args, **kwargs: forward(*args, **kwargs))
    expected, whole_passes = measured(make(), BATCH | {"labels": labels}, monkeypatch)
    assert contract == expected and contract.ranges["labels"].high
    assert (passes < whole_passes) == saves


def test_a_head_that_needs_more_than_the_result_gets_whole_passes():
    replica, left = restore(ModelStep(tiny.llama()).pack()), []
    replica.model.model.norm.register_forward_hook(lambda *_: left.append(1))
    loss = hf.LlamaForCausalLM.loss_function.fget(replica.model)
    replica.model.loss_function = lambda **given: left.pop() * loss(**given)
    body = RememberedBody(replica, is_stock=True)
    with body.remembering():
        assert replica.run_hollow(BATCH) is None
        body.qualify(BATCH)
        assert replica.run_hollow(BATCH) is None
