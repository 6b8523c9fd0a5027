"""What a capsule makes of the wrappers and patches that training stacks put on a model."""

import copy
import pickle
import types

import pytest
import torch
import transformers as hf
from accelerate import dispatch_model
from accelerate.utils import convert_outputs_to_fp32
from torch import nn
from transformers.models.llama import modeling_llama

from hf_sentinel.contract.declared import own_code
from hf_sentinel.probe.capsule import Capsule
from hf_sentinel.probe.destination import Destination
from hf_sentinel.probe.packing import COMPILED, FUSED
from hf_sentinel.probe.step import ModelStep, pack_model
from hf_sentinel.probe.wrappers import unwrapped
from hf_sentinel.trainers import adapter_for
from tests.support import stacks, tiny
from tests.support.customised import library

pytestmark = pytest.mark.trainer


def compiled(model):
    return torch.compile(model, backend="eager")


@pytest.mark.parametrize(
    "wrappers", [[], [compiled], [nn.DataParallel], [compiled, nn.DataParallel], [nn.DataParallel, compiled]]
)
def test_unwrapping_sees_through_wrappers_and_leaves_them_as_they_were(wrappers):
    model = wrapped = nn.ModuleDict({"module": nn.Linear(2, 2), "head": compiled(nn.Linear(2, 2))})
    for wrap in wrappers:
        wrapped = wrap(wrapped)
    before = list(wrapped.named_modules())

    assert unwrapped(wrapped) is model
    assert list(wrapped.named_modules()) == before


BATCH = {"input_ids": torch.tensor([[5, 6, 7, 8]]), "labels": torch.tensor([[5, 6, 7, 8]])}
REAL = Destination(lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype), torch.device("cpu"))


def bound_on_instances(patch):
    model, kernels = tiny.llama(), library(patch, "liger_kernel")
    for layer in (model, model.model.norm):
        layer.forward = types.MethodType(kernels.forward, layer)
    return model


def from_the_hub(patch):
    model = tiny.llama()
    norm = model.model.norm
    norm.forward, norm._kernel_repo = types.MethodType(library(patch, "norm_8c1f").forward, norm), object()
    return model


def with_swapped_classes(patch):
    patch.setattr(modeling_llama, "LlamaMLP", library(patch, "liger_kernel").FastMlp)
    return tiny.llama()


def patched_as_by_unsloth(patch):
    """On the library's classes, and with functions and methods of its own on the instances."""
    model, unsloth = tiny.llama(), library(patch, "unsloth")
    for kind in (modeling_llama.LlamaAttention, modeling_llama.LlamaForCausalLM):
        patch.setattr(kind, "forward", unsloth.forward)
    [layer] = model.model.layers
    layer.self_attn.apply_qkv, layer.mlp.forward = unsloth.forward, types.MethodType(unsloth.forward, layer.mlp)
    return model


def with_hooks(model):
    return dispatch_model(model, {"": "cpu"}, force_hooks=True)


def with_autocast(model):
    """As Accelerate prepares it."""
    model._original_forward, model._is_accelerate_prepared = model.forward, True
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    return model


def unpacked_with_weights(capsule, state):
    model = pickle.loads(pickle.dumps(capsule)).load("model", {}, REAL)
    model.load_state_dict(state)
    return model


@pytest.mark.parametrize("wrap", [unwrapped, with_hooks, with_autocast, stacks.with_lora])
@pytest.mark.parametrize("build", [bound_on_instances, from_the_hub, with_swapped_classes, patched_as_by_unsloth])
def test_fused_kernels_are_unpacked_as_the_stock_layers(build, wrap):
    with pytest.MonkeyPatch.context() as patch:
        model = wrap(build(patch))
        capsule = pack_model(model, {})
        with pytest.raises(RuntimeError, match="needs a GPU"):  # Packing has left the model as it was.
            model(**BATCH)
    stock = wrap(tiny.llama()) if wrap is stacks.with_lora else tiny.llama()

    assert unpacked_with_weights(capsule, stock.state_dict())(**BATCH).loss == stock(**BATCH).loss
    assert capsule.differences == [FUSED]


@pytest.mark.parametrize("wrap", [unwrapped, with_hooks, with_autocast])
@pytest.mark.parametrize("build", [bound_on_instances, from_the_hub, with_swapped_classes, patched_as_by_unsloth])
def test_fused_kernels_are_not_taken_for_the_users_code(monkeypatch, build, wrap):
    model = wrap(build(monkeypatch))
    assert own_code(ModelStep(model)) == []
    model.lm_head.forward = lambda hidden: hidden
    assert own_code(ModelStep(model)) == [model.lm_head.forward]


def test_a_class_that_replaced_a_librarys_is_unpacked_as_the_original():
    with pytest.MonkeyPatch.context() as patch:
        library(patch, "unsloth_zoo").Fast = fast = type("Fast", (hf.Trainer,), {"__module__": "unsloth_zoo"})
        patch.setattr(hf.trainer, "Trainer", fast)
        capsule = Capsule()
        capsule.add("trainer", fast, {})
    assert capsule.load("trainer", {}) is hf.Trainer


@pytest.mark.parametrize(
    ("before", "after"),
    [(with_hooks, unwrapped), (with_hooks, with_autocast), (with_autocast, unwrapped), (with_autocast, with_autocast)],
)
def test_a_forward_that_was_set_between_accelerates_own_is_kept(before, after):
    model = before(tiny.llama())
    inner = model.forward
    model.forward = lambda **batch: 2 * inner(**batch).loss
    unpacked = unpacked_with_weights(pack_model(after(model), {}), model.state_dict())
    assert unpacked(**BATCH) == 2 * tiny.llama()(**BATCH).loss


def compiled_in_place(model):
    model.model.compile(backend="eager")
    return model


def with_compiled_forward(model):
    model.forward = compiled(model.forward)
    return model


@pytest.mark.parametrize("wrap", [compiled, compiled_in_place, with_compiled_forward])
def test_compilation_is_taken_off_and_noted(wrap):
    capsule, stock = pack_model(wrap(tiny.llama()), {}), tiny.llama()
    assert unpacked_with_weights(capsule, stock.state_dict())(**BATCH).loss == stock(**BATCH).loss
    assert capsule.differences == [COMPILED]


def test_attention_that_needs_a_gpu_is_replaced_and_noted():
    model, stock = tiny.llama(), tiny.llama()
    model.config._attn_implementation_internal = "flash_attention_2"
    capsule = pack_model(model, {})
    assert unpacked_with_weights(capsule, stock.state_dict())(**BATCH).loss == stock(**BATCH).loss
    assert capsule.differences == ["the run's attention was flash_attention_2"]


def test_a_plain_trainer_differs_in_nothing_but_a_second_model_does(tmp_path):
    trainer = tiny.trainer(tmp_path, stacks.with_lora(tiny.llama()), tiny.causal_rows())
    trainer.head, trainer.table = trainer.model.lm_head, trainer.model.get_input_embeddings().weight
    capsule = adapter_for(trainer).pack()
    model = capsule.load("model", {})
    assert capsule.differences == []
    assert capsule.load("trainer.head", {"model": model}) is model.lm_head
    assert capsule.load("trainer.table", {"model": model}) is model.get_input_embeddings().weight

    trainer.ref_model = copy.deepcopy(trainer.model)
    assert adapter_for(trainer).pack().differences == ["the weights in trainer.ref_model were not recorded"]


def test_a_capsule_of_an_earlier_release_has_no_differences():
    old = Capsule()
    del old.differences, old.device
    assert pickle.loads(pickle.dumps(old)).differences == []


def test_all_that_the_loss_holds_goes_to_the_replays_device():
    teacher, weights, device = nn.Linear(2, 2), torch.ones(2), torch.device("cpu")
    capsule, elsewhere = Capsule(), Destination(REAL.fill, torch.device("meta"))
    capsule.add("loss", lambda: [teacher.weight.device, weights.device, device], {})
    assert capsule.load("loss", {}, elsewhere)() == [elsewhere.device] * 3


def test_what_a_gpu_run_kept_on_the_host_stays_there():
    capsule = Capsule(device="cuda")
    capsule.add("loss", (torch.ones(2), torch.device("cpu"), torch.device("cuda:3")), {})
    lengths, host, device = capsule.load("loss", {}, Destination(REAL.fill, torch.device("meta")))
    assert (lengths.device.type, host.type, device.type) == ("cpu", "cpu", "meta")
