"""What the driver says of the GPUs, in the kernel log, through nvidia-smi and in exceptions."""

import sys

import pytest

from hf_sentinel.doctor import gpus
from hf_sentinel.doctor.xid import Remedy, judge_kernel_log
from hf_sentinel.failure import Failure


def xid(code, words="pid='<unknown>', name=python3"):
    return f"[12.3] NVRM: Xid (PCI:0000:dc:00): {code}, {words}\n"


def sxid(words):
    return f"[12.3] nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, {words}\n"


@pytest.mark.parametrize(
    ("log", "status", "remedy"),
    [
        *((xid(code), "problem", Remedy.RESET) for code in (48, 64, 74, 95, 119, 120, 140, 143, 149)),
        *((xid(code), "problem", Remedy.UNKNOWN) for code in (1, 154, 167, 999, 123456)),
        *((xid(code), "ok", Remedy.PROGRAM) for code in (13, 31, 43, 45)),
        (xid(79), "problem", Remedy.REBOOT),
        ("NVRM: GPU 0000:18:00.0: GPU has fallen off the bus.", "problem", Remedy.REBOOT),
        (xid(94), "problem", Remedy.RESTART),
        (xid(63), "ok", Remedy.WATCH),
        (xid(45) + xid(119), "problem", Remedy.RESET),
        (xid(149, "NETIR_BER_EVENT Nonfatal XC0 i0 Link 02"), "ok", Remedy.WATCH),
        (xid(149, "NETIR_BER_EVENT Nonfatal XC0") + xid(149, "NETIR_LINK_EVT Fatal XC0"), "problem", Remedy.RESET),
        (xid(154, "GPU recovery action changed from 0x0 (None) to 0x2 (OS Reboot)"), "problem", Remedy.REBOOT),
        (xid(154, "GPU recovery action changed from 0x0 (None) to 0x4 (Drain and Reset)"), "problem", Remedy.RESET),
        (sxid("Fatal, Link 30 is down") + sxid("Severity 1"), "problem", Remedy.RESET),
        (sxid("Non-fatal, Link 30") + sxid("Severity 0"), "ok", Remedy.WATCH),
        (sxid("Severity 1"), "problem", Remedy.UNKNOWN),
    ],
)
def test_a_code_is_classed_by_what_it_calls_for(log, status, remedy):
    check = judge_kernel_log(log)
    assert (check.status, remedy.value in check.detail) == (status, True)


def test_an_unreadable_log_is_not_a_clean_one():
    assert [judge_kernel_log(log).status for log in ("", "[0.0] Linux version 6")] == ["unchecked", "ok"]


def links(**counts):
    lines = [f"\t Link 0: {name} Errors: {count}\n" for name, count in ({"Replay": 0, "CRC": 0} | counts).items()]
    return "GPU 0: NVIDIA A100 (UUID: GPU-1)\n\t Link 0: CRC Errors: 0\nGPU 1: NVIDIA A100\n" + "".join(lines)


@pytest.mark.parametrize(
    ("check", "output", "status"),
    [
        (gpus.link_errors, links(), "ok"),
        (gpus.link_errors, links(CRC=3), "ok"),
        (gpus.link_errors, links(Recovery=1), "problem"),
        (gpus.link_errors, links(Novel=1), "unchecked"),
        (gpus.link_errors, "", "unchecked"),
        (gpus.memory_errors, "0, 0\n1, 0\n", "ok"),
        (gpus.memory_errors, "0, 0\n1, 2\n", "problem"),
        (gpus.memory_errors, "0, 0\n1, [N/A]\n", "unchecked"),
    ],
)
def test_the_counters_of_nvidia_smi(monkeypatch, check, output, status):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    monkeypatch.setattr(gpus, "_output_of", lambda *_: output)
    assert check().status == status
    assert status != "problem" or "GPU 1" in check().detail


@pytest.mark.parametrize(
    ("error", "part"),
    [
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "ECC"),
        (RuntimeError("Triton Error [CUDA]: uncorrectable NVLink error detected during the execution"), "NVLink"),
        (RuntimeError("NCCL error\nLast error:\nCuda failure 214 'uncorrectable ECC error encountered'"), "ECC"),
        (RuntimeError("failed to synchronize: cudaErrorNvlinkUncorrectable"), "NVLink"),
        (RuntimeError("CUDA_ERROR_ECC_UNCORRECTABLE"), "ECC"),
        (RuntimeError("CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"), ""),
        (ValueError("cannot tokenize 'What does CUDA error: uncorrectable ECC error mean?'"), ""),
    ],
)
def test_only_cudas_own_word_convicts_the_hardware(error, part):
    wrapped = KeyError("while it was handled")
    wrapped.__context__ = error
    for failure in map(Failure.of, (error, wrapped)):
        assert (failure.hardware, failure.kind == "device") == (part, isinstance(error, RuntimeError))
