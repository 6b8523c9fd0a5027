"""`hf-sentinel doctor`."""

import json

import numpy as np
import pytest
import torch

from hf_sentinel.doctor import host, launch_config, libraries, on_device
from hf_sentinel.failure import Failure
from tests.support.fake_cuda import UNRELATED
from tests.support.processes import ROOT

MATCHING = {
    "torch": "2.13.0", "cuda": "12.8", "cudnn built": "9.10.2", "cudnn loaded": "9.11.0",
    "libcudart": "/lib/libcudart.so.12", "libcuda": "/lib/libcuda.so.570.86",
}  # fmt: skip


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({}, "ok"),
        ({"cudnn loaded": "9.9.0"}, "problem"),
        ({"cudnn loaded": "10.11.0"}, "problem"),
        ({"libcudart": "/opt/libcudart.so.11.0"}, "problem"),
        ({"libcuda": "/lib/libcuda.so.470.1"}, "problem"),
        ({"libcuda": ""}, "unchecked"),
    ],
)
def test_torch_is_held_against_the_loaded_libraries(change, status):
    assert libraries.judge(MATCHING | change).status == status


def test_the_copy_test_catches_a_path_that_delivers_zeros():
    def move(tensor, device):
        moved = (
            torch.zeros_like(tensor) if (getattr(tensor, "place", None), device) == ("gpu1", "gpu0") else tensor.clone()
        )
        moved.place = device
        return moved

    assert "corrupted: gpu1 to gpu0." in on_device.check_copies(["gpu0", "gpu1"], move).detail
    assert on_device.check_copies(["gpu1", "gpu2"], move).status == "ok"


def test_the_self_test_catches_a_stuck_bit():
    class Stuck(np.ndarray):
        def __setitem__(self, index, value):
            super().__setitem__(index, value)
            np.asarray(self).flat[7] |= np.uint64(1)

    pattern = np.arange(10, dtype=np.uint64)
    assert [host.flipped_words(np.empty(100, np.uint64).view(kind), pattern) for kind in (np.ndarray, Stuck)] == [0, 1]


def test_the_hint_about_assertions_does_not_make_an_error_an_assert():
    assert Failure.of(RuntimeError(UNRELATED)).kind == "other"


@pytest.mark.parametrize(
    ("name", "gpus_here", "status"), [("two_cpus", 0, "ok"), ("ddp", 2, "ok"), ("fsdp", 2, "ok"), ("ddp", 1, "problem")]
)
def test_the_shipped_configs_are_held_against_the_machine(name, gpus_here, status):
    config = launch_config.read_config(ROOT / f"examples/accelerate/{name}.yaml")
    assert [check.status for check in launch_config.check_config(config, gpus_here)] == [status]


def test_doctor_reports_a_mistyped_config_and_never_calls_a_missing_gpu_fine(tmp_path, cli):
    (tmp_path / "config.yaml").write_text("num_proceses: 2\n")
    result = cli("doctor", "--config_file", tmp_path / "config.yaml", "--seconds", 0, "--format", "json")
    checks = {check["name"]: check for check in json.loads(result.stdout)["machine"]}
    assert result.exit_code == 1 and "Did you mean 'num_processes'" in checks["launch-config"]["detail"]
    assert checks["self-test"]["status"] == "ok" and (
        checks["gpu-copy"]["status"] == "unchecked" or torch.cuda.device_count() > 1
    )
