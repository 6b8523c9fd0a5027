"""A 70B Llama's contract, measured and from the cache, and the callback's start, beside importing the model class.

python -m benchmarks.contract
"""

import os
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

import transformers as hf
from datasets import Dataset

from benchmarks.timing import SENTINEL, medians, peak_megabytes, python, seconds
from tests.support import tiny

SEVENTY_BILLION = {
    "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64,
    "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072,
    "architectures": ["LlamaForCausalLM"],
}  # fmt: skip
START = """
import sys, time, transformers as hf
from tests.support import tiny
from hf_sentinel import Sentinel
class Stop(hf.TrainerCallback):
    def on_train_begin(self, *args, **kwargs):
        print(time.perf_counter() - started)
        sys.exit()
name = "distilbert/distilgpt2"
tokenizer = hf.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
model = hf.AutoModelForCausalLM.from_pretrained(name)
rows = [{"input_ids": [5, 6, 50256], "labels": [5, 6, 50256]}] * 8  # Few and healthy, to leave the scan aside.
trainer = tiny.trainer(sys.argv[1], model, rows, *[Sentinel()] * int(sys.argv[2]), Stop(),
    collator=hf.DataCollatorForSeq2Seq(tokenizer), extra={"processing_class": tokenizer})
started = time.perf_counter()
trainer.train()
"""


def start_seconds(folder, watched):
    return float(subprocess.run(python(START, folder, watched), capture_output=True, text=True, check=True).stdout)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["HF_SENTINEL_CACHE"] = str(folder / "cache")
        hf.LlamaConfig(**SEVENTY_BILLION).save_pretrained(folder / "model")
        Dataset.from_list(tiny.causal_rows()).save_to_disk(folder / "data")
        preflight = [*SENTINEL, "preflight", folder / "data", "--model", folder / "model"]
        memory = peak_megabytes(preflight, "VmRSS")
        shutil.rmtree(folder / "cache")
        measuring = seconds(preflight)
        times = medians({"import": python("from transformers import LlamaForCausalLM"), "cached": preflight}, rounds=2)
        print(f"importing the class: {times['import']:.1f} s")
        print(f"measuring 70B: {measuring:.1f} s, {measuring / times['import']:.2f}x the import, {memory:.0f} MB")
        print(f"from the cache: {times['cached']:.2f} s, {times['cached'] / times['import']:.3f}x the import")
        starts = [[start_seconds(scratch, watched) for watched in "01"] for _ in range(4)][1:]  # One fills the cache.
        plain, ours = map(statistics.median, zip(*starts))
        print(f"train() to step 1 on distilgpt2: {ours:.2f} s, {ours / times['import']:.3f}x the import")
        print(f"of that, Sentinel's: {ours - plain:.2f} s, {(ours - plain) / times['import']:.3f}x the import")


if __name__ == "__main__":
    main()
