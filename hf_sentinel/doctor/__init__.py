"""Checks of the machine and its libraries. "Could not check" is never shown as fine."""

import socket

from hf_sentinel.doctor import gpus, host, libraries
from hf_sentinel.hosts.worker import Unchecked, Worker, WorkerDied
from hf_sentinel.messages import InputError
from hf_sentinel.recording.formats import Meta
from hf_sentinel.report import Check

_GPU_CHECKS = ("gpu-memory-errors", "nvlink", "gpu-copy", "gpu-compute")


def check_machine(seconds: float) -> tuple[list[Check], int]:
    """Return every check, and the number of GPUs. `seconds` is the length of the memory and compute self-test."""
    with Worker(gpu=True) as worker:
        try:
            facts = worker.ask(libraries.loaded, seconds=120)
        except (Unchecked, InputError) as error:
            fix = "install torch again, in a fresh environment"
            return [
                Check(name="libraries", status="problem", detail=f"torch does not start: {error}", fix=fix),
                *host.checks(seconds),
            ], 0
        count = int(facts.get("gpus", 0))
        return [libraries.judge(facts), *host.checks(seconds), *_gpu_checks(worker, count)], count


def after_a_crash(meta: Meta, *, use_gpus: bool) -> list[Check]:
    """Return the checks that suit a crashed run. The libraries are judged as its process had loaded them."""
    checks = [libraries.judge(meta.libraries)]
    if meta.host != socket.gethostname():
        return [
            *checks,
            Check(
                name="machine", status="unchecked", detail=f"the run was on {meta.host}; run `hf-sentinel doctor` there"
            ),
        ]
    checks += host.checks(0.3)
    if meta.device == "cuda" and use_gpus:
        with Worker(gpu=True) as worker:
            checks += _gpu_checks(worker, int(meta.libraries.get("gpus", 1)))
    elif meta.device != "cpu":
        later = "not from inside the crashed job; run `hf-sentinel doctor`"
        checks += [gpus.xids()] if meta.device == "cuda" else []
        checks.append(Check(name="gpus", status="unchecked", detail=later))
    return checks


def _gpu_checks(worker: Worker, count: int) -> list[Check]:
    if not count:  # The kernel log may say why.
        return [gpus.xids(), *(Check(name=one, status="unchecked", detail="torch sees no GPU") for one in _GPU_CHECKS)]
    checks = [gpus.xids(), gpus.memory_errors(), gpus.link_errors()]
    devices = [f"cuda:{index}" for index in range(count)]
    for name, check in (("gpu-compute", "check_compute"), ("gpu-copy", "check_copies")):
        try:
            checks.append(worker.ask(f"{__name__}.on_device:{check}", devices, seconds=120))
        except WorkerDied as death:  # Broken peer access hangs as often as it corrupts.
            checks.append(Check(name=name, status="problem", detail=f"the test did not finish: {death}"))
        except Unchecked as error:
            checks.append(Check(name=name, status="unchecked", detail=str(error)))
    return checks
