"""`diagnose` on the records of a job in which the last rank hangs, beside only reading their small files.

The records are simulated, and hold no model, so nothing is replayed.

python -m benchmarks.records
"""

import statistics
import tempfile
import time
from pathlib import Path

from hf_sentinel import diagnose
from hf_sentinel.recording import formats
from tests.support import jobs

BATCHES = [formats.RecordedBatch(step, step, "train", 0, [step], bytes(50_000), None) for step in range(1, 6)]
WAITED = jobs.stood("optimizer", 41, jobs.READS_THE_LOSS) | jobs.watchdog()
LATE = jobs.stood("forward", 40, jobs.OWN_CODE) | jobs.SIGTERM


def read_small_files(folder):
    for path in folder.glob("_sentinel/attempt-*/rank-*/*"):
        if path.name != formats.RING:
            path.read_bytes()


def seconds(function, folder):
    started = time.process_time()
    function(folder)
    return time.process_time() - started


def main():
    for ranks in (2, 4, 8, 512):
        with tempfile.TemporaryDirectory() as scratch:
            folder, hosts = Path(scratch), [f"node{rank // 8}" for rank in range(ranks)]
            for rank in range(ranks):
                jobs.write_rank(folder, rank, hosts, LATE if rank == ranks - 1 else WAITED, batches=BATCHES)
            found = diagnose(folder).diagnosis
            assert (found.rank, found.host) == (ranks - 1, hosts[-1]), found
            times = [(seconds(diagnose, folder), seconds(read_small_files, folder)) for _ in range(7)]
        ours, baseline = map(statistics.median, zip(*times))
        print(
            f"{ranks} ranks: {ours * 1000:.0f} ms, {ours / baseline:.1f}x reading the files ({baseline * 1000:.1f} ms)"
        )


if __name__ == "__main__":
    main()
