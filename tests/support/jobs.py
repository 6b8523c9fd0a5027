"""The records of a job on several machines, written without running one."""

import msgspec

from hf_sentinel.failure import Failure
from hf_sentinel.recording import formats, status
from hf_sentinel.recording.ring import RingWriter

ATTEMPT, TIMEOUT = "attempt-20260101-000000-000000-0000", 600
OWN_CODE = '  File "/job/train.py", line 7 in forward'
READS_THE_LOSS = '  File "/lib/transformers/trainer.py", line 2679 in _inner_training_loop'
BACKWARD = '  File "/lib/torch/autograd/graph.py", line 829 in _engine_run_backward'
BARRIER = '  File "/lib/torch/distributed/distributed_c10d.py", line 4811 in barrier'
NO_TRACE = {}
FINISHED = {formats.ENDING: formats.Ending(state="finished", time=0)}
SIGTERM = {formats.TERMINATED: f"Stack (most recent call first):\n{OWN_CODE}\n"}
SEGFAULT = {formats.FAULT: f"Fatal Python error: Segmentation fault\n\nCurrent thread 0x01:\n{OWN_CODE}\n"}


def watchdog(frame=READS_THE_LOSS):
    """NCCL's watchdog is no Python thread, so `faulthandler` marks none as the current one."""
    return {formats.FAULT: f"Fatal Python error: Aborted\n\nThread 0x01 (most recent call first):\n{frame}\n"}


def raised(error, time=0):
    return {formats.ENDING: formats.Ending(state="failed", time=time, failure=Failure.of(error))}


def stood(phase, collectives, frame, *, seconds=TIMEOUT, step=5):
    stall = formats.Stall(
        seconds=seconds, status=formats.Status(step, phase, step), collectives=collectives, stack=frame
    )
    return {formats.PULSE: formats.Pulse(timeout=TIMEOUT, stall=stall), formats.STATUS: (step, phase)}


def write_rank(folder, rank, hosts, files, *, attempt=ATTEMPT, batches=None):
    """Write a rank's record. By default it is in the forward pass of step 5, on the rows `10 * rank` and the next."""
    path = folder / "_sentinel" / attempt / f"rank-{rank}"
    path.mkdir(parents=True)
    meta = formats.Meta(
        format=formats.FORMAT, rank=rank, ranks=len(hosts), pid=1, host=hosts[rank], started=0, device="cuda"
    )
    files = {formats.META: meta, formats.HOSTS: dict(enumerate(hosts)), formats.STATUS: (5, "forward")} | files
    step, phase = files.pop(formats.STATUS)
    (path / formats.STATUS).write_bytes(status.HEADER.pack(status.CODES[phase], step, step, 0))
    for name, content in sorted(files.items()):  # The pulse comes before the stack at SIGTERM.
        (path / name).write_bytes(content.encode() if isinstance(content, str) else msgspec.json.encode(content))
    ring = RingWriter(path / formats.RING, 1 << 30)
    for batch in batches or [formats.RecordedBatch(5, 5, "train", 0, [10 * rank, 10 * rank + 1], None, None)]:
        ring.write(msgspec.msgpack.encode([batch]))
    ring.close()
    return path


def write_job(folder, *files, hosts=("alpha", "bravo")):
    return [write_rank(folder, rank, hosts, own) for rank, own in enumerate(files)]
