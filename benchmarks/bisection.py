"""Probes for one culprit among n rows, and the time of a whole diagnosis beside importing the model class.

python -m benchmarks.bisection

One culprit among n rows takes at most 2 log2(n) + 7 replays. Each other batch in flight costs one more, a crash by
signal twelve, and finding a position that no rule explains up to 60.
"""

import contextlib
import math
import tempfile
from pathlib import Path

from benchmarks.timing import SENTINEL, medians, python, seconds
from hf_sentinel import Sentinel, diagnose
from hf_sentinel.hosts.worker import kept_warm
from tests.support import faults, tiny


def crash(folder, size, culprit):
    rows = tiny.causal_rows(4 * size)
    faults.poisoned(rows[3 * size + culprit], tiny.VOCAB)
    sentinel = Sentinel(preflight=False, guard=False, diagnose=False)
    with contextlib.suppress(IndexError):
        tiny.trainer(
            folder, tiny.llama(), rows, sentinel, trainer_class=tiny.InOrder, per_device_train_batch_size=size
        ).train()


def main():
    with tempfile.TemporaryDirectory() as scratch, kept_warm():
        for size in (1, 2, 3, 8, 64, 256):
            probes = []
            for culprit in {0, size // 2, size - 1}:
                crash(scratch, size, culprit)
                diagnosis = diagnose(scratch).diagnosis
                assert diagnosis.rows == [3 * size + culprit], diagnosis
                probes.append(diagnosis.probes)
            print(f"n = {size}: at most {max(probes)} probes, bound {2 * math.log2(size) + 7:.1f}", flush=True)
        crash(Path(scratch), 64, 40)
        whole = seconds([*SENTINEL, "diagnose", scratch])
    importing = medians({"import": python("from transformers import LlamaForCausalLM")}, rounds=2)["import"]
    print(f"hf-sentinel diagnose, n = 64: {whole:.1f} s, {whole / importing:.2f}x the import ({importing:.1f} s)")


if __name__ == "__main__":
    main()
