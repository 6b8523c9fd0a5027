"""The same promises on a real device: `pytest -m gpu`. An assert ends a process's CUDA, so each case is a child."""

import sys
import warnings

import pytest
import torch
import transformers as hf

from hf_sentinel import Sentinel, SentinelError, diagnose
from hf_sentinel.diagnosis.machine import check_machine
from hf_sentinel.supervisor.output import Clues
from tests.support import faults, tiny
from tests.support.processes import ROOT, free_port, in_child, run

pytestmark = pytest.mark.gpu
GPU = {"use_cpu": False, "dataloader_pin_memory": True}
ONE_GPU = {"CUDA_VISIBLE_DEVICES": "0"}
OFF = {"preflight": False, "guard": False}
KERNELS = {
    "embedding": lambda table, index: torch.nn.functional.embedding(index, table),
    "index_select": lambda table, index: table.index_select(0, index[:1]),
    "gather": lambda table, index: table[:, 0].gather(0, index),
    "subscript": lambda table, index: table[index],
    "scatter": lambda table, index: table[:, 0].scatter(0, index, 1.0),
    "nll_loss": lambda table, index: torch.nn.functional.nll_loss(table[:, 0].expand(len(index), -1), index),
    "nll_loss2d": lambda table, index: torch.nn.functional.nll_loss(
        table[None, :, :1, None].expand(len(index), -1, 1, 1), index[:, None, None]
    ),
    "embedding_bag": lambda table, index: torch.nn.functional.embedding_bag(index[None], table),
}


class Indexes(faults.Classifier):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, input_ids, attention_mask=None, labels=None):
        extra = KERNELS[self.kernel](
            self.table.weight[: faults.POISON], input_ids.max(1).values.sort(descending=True).values
        )
        return {"loss": super().forward(input_ids, labels=labels)["loss"] + 0 * extra.sum()}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("late", [False, True])
def test_a_real_assert_is_bisected_to_its_row(tmp_path, kernel, late):
    def train():
        import os

        os.dup2(os.open(tmp_path / "stderr", os.O_WRONLY | os.O_CREAT), 2)
        rows = tiny.class_rows()
        faults.poisoned(rows[30])
        arguments = {"gradient_accumulation_steps": 2, "logging_nan_inf_filter": not late, "logging_steps": 100}
        tiny.trainer(tmp_path, Indexes(kernel), rows, Sentinel(**OFF), **GPU | arguments).train()

    assert in_child(train, **ONE_GPU) != 0
    diagnosis, clues = diagnose(tmp_path).diagnosis, Clues()
    clues.feed((tmp_path / "stderr").read_bytes())
    assert (diagnosis.verdict, diagnosis.rows) == ("bad-sample", [30]) and clues.asserts


@pytest.mark.parametrize("precision", [{}, {"fp16": True}, {"bf16": True}], ids=["fp32", "fp16", "bf16"])
def test_a_healthy_run_with_pinned_memory_is_bit_identical(tmp_path, precision):
    def both():
        outcomes = []
        for callbacks in ([], [Sentinel()]):
            trainer = tiny.trainer(
                tmp_path,
                tiny.gpt2(),
                tiny.causal_rows(),
                *callbacks,
                full_determinism=True,
                dataloader_num_workers=1,
                **GPU | precision,
            )
            trainer.train()
            outcomes.append((*tiny.outcome(trainer), torch.cuda.get_rng_state().tolist()))
        assert outcomes[0] == outcomes[1]

    assert in_child(both, **ONE_GPU, CUBLAS_WORKSPACE_CONFIG=":4096:8") == 0


@pytest.mark.parametrize(("optim", "allowed"), [("adamw_torch_fused", 0), ("sgd", 1)])
def test_no_synchronisation_is_added_beyond_one_read_of_the_norm(tmp_path, optim, allowed):
    class Counts(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            torch.cuda.set_sync_debug_mode("warn" if 2 <= state.global_step < 10 else "default")

    def both():
        counts = []
        for callbacks in ([], [Sentinel()]):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                tiny.trainer(
                    tmp_path,
                    tiny.gpt2(),
                    tiny.causal_rows(),
                    *callbacks,
                    Counts(),
                    optim=optim,
                    logging_steps=100,
                    **GPU,
                ).train()
            counts.append(sum("synchroniz" in str(warning.message) for warning in caught))
        assert 0 < counts[0] <= counts[1] <= counts[0] + 8 * allowed

    assert in_child(both, **ONE_GPU) == 0


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "sgd"])
def test_nan_gradients_leave_the_weights_clean(tmp_path, optim):
    def train():
        rows, model = tiny.class_rows(), faults.Classifier("nan")
        faults.poisoned(rows[30])
        with pytest.raises(SentinelError) as caught:
            tiny.trainer(tmp_path, model, rows, Sentinel(**OFF), optim=optim, bf16=True, **GPU).train()
        assert caught.value.report.bad_rows() == [30] and all(p.isfinite().all() for p in model.parameters())

    assert in_child(train, **ONE_GPU) == 0


def test_what_is_assumed_to_survive_an_assert_does():
    def after_the_fault():
        table, pinned = torch.ones(4, 2, device="cuda"), torch.arange(3).pin_memory()
        with pytest.raises(RuntimeError, match="device-side assert triggered"):
            table[torch.tensor([9], device="cuda")].sum().item()
        assert (table.shape, table.dtype, table.device.type) == ((4, 2), torch.float32, "cuda")
        assert pinned.tolist() == [0, 1, 2] and len(torch.get_rng_state())

    assert in_child(after_the_fault, **ONE_GPU) == 0


def test_doctor_checks_the_device():
    statuses = {check.name: check.status for check in check_machine(0)[0]}
    assert statuses["gpu-compute"] == "ok" and statuses["gpu-copy"] == (
        "ok" if torch.cuda.device_count() > 1 else "unchecked"
    )


SCRIPT = """
import sys
from tests.support import faults, tiny
from hf_sentinel import Sentinel
rows, model = tiny.causal_rows(), tiny.llama(num_hidden_layers=2)
faults.poisoned(rows[30], tiny.VOCAB)
if sys.argv[1] == "device_map":
    from accelerate import dispatch_model
    on_second = ("model.layers.1", "model.norm", "lm_head")
    on_first = ("model.embed_tokens", "model.rotary_emb", "model.layers.0")
    dispatch_model(model, dict.fromkeys(on_first, 0) | dict.fromkeys(on_second, 1))
tiny.trainer("out", model, rows, Sentinel(preflight=False), use_cpu=False, bf16=True).train()
"""


@pytest.mark.parametrize("launch", ["data_parallel", "device_map", "ddp", "fsdp", "deepspeed_zero3"])
def test_each_way_to_use_two_gpus_stops_on_the_bad_row(tmp_path, launch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    if launch == "deepspeed_zero3":
        pytest.importorskip("deepspeed")
    (tmp_path / "train.py").write_text(SCRIPT)
    config = ROOT / f"examples/accelerate/{launch}.yaml"
    launcher = (
        ["accelerate", "launch", "--config_file", config, "--main_process_port", free_port()]
        if config.exists()
        else [sys.executable]
    )
    run(*launcher, "train.py", launch, cwd=tmp_path)
    assert diagnose(tmp_path / "out").bad_rows() == [30]
