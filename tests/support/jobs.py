"""The records of a job on several machines, written without running one."""

import msgspec

from hf_sentinel.failure import Failure
from hf_sentinel.recording import formats, status
from hf_sentinel.recording.ring import RingWriter

ATTEMPT = "attempt-20260101-000000-000000-0000"
FRAME = '  File "/job/train.py", line 7 in forward\n'
SEGFAULT = {
    formats.FAULT: f"Fatal Python error: Segmentation fault\n\nCurrent thread 0x01 (most recent call first):\n{FRAME}"
}
SIGTERM = {formats.TERMINATED: f"Stack (most recent call first):\n{FRAME}"}
NO_TRACE = {}
FINISHED = {formats.ENDING: formats.Ending(state="finished", time=0)}


def raised(error):
    return {formats.ENDING: formats.Ending(state="failed", time=0, failure=Failure.of(error))}


def write_rank(folder, rank, hosts, files, *, step=5, phase="forward", attempt=ATTEMPT):
    """Write the record of a rank that stands at a step, whose batch holds the rows `10 * rank` and the next."""
    path = folder / "_sentinel" / attempt / f"rank-{rank}"
    path.mkdir(parents=True)
    meta = formats.Meta(format=formats.FORMAT, rank=rank, ranks=len(hosts), pid=1, host=hosts[rank], started=0)
    for name, content in ({formats.META: meta} | files).items():
        (path / name).write_bytes(content.encode() if isinstance(content, str) else msgspec.json.encode(content))
    (path / formats.STATUS).write_bytes(status.HEADER.pack(status.CODES[phase], step, step, 0))
    ring = RingWriter(path / formats.RING, 1 << 12)
    ring.write(
        msgspec.msgpack.encode([formats.RecordedBatch(step, step, "train", 0, [10 * rank, 10 * rank + 1], None, None)])
    )
    ring.close()
    return path
