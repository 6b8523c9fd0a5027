"""Checks what the driver knows of the GPUs' health: its ECC and NVLink counters, and its Xid messages."""

import re
import subprocess
from collections import Counter
from contextlib import suppress

from hf_sentinel.doctor.xid import judge_kernel_log
from hf_sentinel.messages import listed, one_line
from hf_sentinel.report import Check

_UNCORRECTED = "GPU {} has had {} uncorrected ECC errors since the driver loaded"
_NO_ECC_ERROR = "no uncorrected ECC error since the driver loaded"
_MOVE = "move the job, and have the GPU reset or replaced"


def memory_errors() -> Check:
    name = "gpu-memory-errors"
    try:
        import pynvml as nvml
    except ImportError:
        return _memory_errors_by_smi(name)
    problems = []
    try:
        nvml.nvmlInit()
        for index in range(nvml.nvmlDeviceGetCount()):
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            if errors := nvml.nvmlDeviceGetTotalEccErrors(
                handle, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
            ):
                problems.append(_UNCORRECTED.format(index, errors))
            with suppress(nvml.NVMLError):  # Older cards have no row remapping.
                if any(nvml.nvmlDeviceGetRemappedRows(handle)[2:]):
                    problems.append(f"GPU {index} has a pending or failed memory remap")
    except nvml.NVMLError as error:
        if not problems:
            return Check(name=name, status="unchecked", detail=f"NVML gives no ECC counters here ({one_line(error)})")
    if problems:
        return Check(name=name, status="problem", detail="; ".join(problems), fix=_MOVE)
    return Check(name=name, status="ok", detail=_NO_ECC_ERROR)


def _memory_errors_by_smi(name: str) -> Check:
    told = _output_of("nvidia-smi", "--query-gpu=index,ecc.errors.uncorrected.volatile.total", "--format=csv,noheader")
    counts = re.findall(r"(?m)^(\d+), (\S+)", told)
    if bad := [_UNCORRECTED.format(index, count) for index, count in counts if count.isdecimal() and int(count)]:
        return Check(name=name, status="problem", detail="; ".join(bad), fix=_MOVE)
    if counts and all(count == "0" for _, count in counts):
        return Check(name=name, status="ok", detail=_NO_ECC_ERROR)
    return Check(name=name, status="unchecked", detail="no ECC counters were found", fix="pip install nvidia-ml-py")


def link_errors() -> Check:
    """Judge NVLink's counters. A link resends a packet with a bad checksum, so only other errors are a problem."""
    name, counts = "nvlink", Counter[tuple[str, str]]()
    parts = re.split(r"(?m)^GPU (\d+):", _output_of("nvidia-smi", "nvlink", "--errorcounters"))
    for gpu, lines in zip(parts[1::2], parts[2::2]):
        for counter, count in re.findall(r"(?im)Link \d+: ([^:\n]*(?:error|failed)[^:\n]*): (\d+)\s*$", lines):
            counts[gpu, counter] += int(count)
    if not counts:
        return Check(name=name, status="unchecked", detail="nvidia-smi shows no NVLink counters here")
    raised = [counter for (_, counter), count in counts.items() if count]
    detail = listed(f"GPU {gpu} has {count} {counter}" for (gpu, counter), count in counts.items() if count)
    if any(re.search("(?i)recovery", counter) for counter in raised):
        return Check(name=name, status="problem", detail=detail, fix=_MOVE)
    if unknown := [counter for counter in raised if not re.search("(?i)CRC|replay|FEC", counter)]:
        return Check(name=name, status="unchecked", detail=f"{detail}; it is not known what {unknown[0]} mean")
    return Check(name=name, status="ok", detail=f"{detail}, which the links corrected" if raised else "no errors")


def xids() -> Check:
    return judge_kernel_log(_output_of("dmesg"))


def _output_of(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10).stdout
    return ""
