"""`hf-sentinel preflight` on conversations, beside SFTTrainer's preparation and the bare work of tokenizing them.

python -m benchmarks.chat [CASE ...] [--conversations 100000] [--rounds 3]

The targets: at most 1.2x rendering and encoding; at ten times the rows, linear time and at most 32 bytes more a row.
"""

import argparse
import json
import os
import random
import re
import subprocess
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.timing import SENTINEL, Times, median_of, peak_megabytes, python, seconds, times_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Both peers print the times of the work alone, without their imports and without reading the file.
SFT = """
import sys, time, datasets, transformers, trl
name, path, folder = sys.argv[1:]
config = transformers.AutoConfig.from_pretrained(name, num_hidden_layers=1)
model = transformers.AutoModelForCausalLM.from_config(config)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
dataset = datasets.Dataset.from_json(path, cache_dir=folder)
arguments = trl.SFTConfig(folder, bf16=False, use_cpu=True, report_to=[])
started, used = time.perf_counter(), time.process_time()
trl.SFTTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer)
print(time.perf_counter() - started, time.process_time() - used)
"""
BARE = """
import json, sys, time, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
rows = [json.loads(line)["messages"] for line in open(sys.argv[2])]
started, used = time.perf_counter(), time.process_time()
for start in range(0, len(rows), 1000):
    texts = tokenizer.apply_chat_template(rows[start : start + 1000], tokenize=False)
    tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
print(time.perf_counter() - started, time.process_time() - used)
"""


def write(path, count):
    """One to three exchanges each, of about 250 tokens in all."""
    words, draw = re.findall(r"[A-Za-z]+[.,]?", " ".join(topics.values())), random.Random(0)

    def turn(role, most):
        start = draw.randrange(len(words) - most)
        return {"role": role, "content": " ".join(words[start : start + draw.randint(5, most)])}

    with path.open("w") as file:
        for _ in range(count):
            turns = [one for _ in range(draw.randint(1, 3)) for one in (turn("user", 40), turn("assistant", 120))]
            file.write(json.dumps({"messages": turns}) + "\n")
    return path


def own_times(command):
    printed = subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout
    return Times(*map(float, printed.split()[-2:]))


def preflight(path):
    return [*SENTINEL, "preflight", path, "--model", MODEL, "--max-length", 1024]


def encoding(path, count, rounds):
    turns = [(times_of(preflight(path)), own_times(python(BARE, MODEL, path))) for _ in range(rounds)]
    ours, bare = map(median_of, zip(*turns))
    print(f"{count:,} conversations: {ours.beside(bare, 'rendering and encoding')}", flush=True)


def sft(path, count, _):
    ours, peer = times_of(preflight(path)), own_times(python(SFT, MODEL, path, path.parent))
    print(f"{count:,} conversations: {ours.beside(peer, 'SFTTrainer')}", flush=True)


def tenfold(path, count, _):
    times, peaks = [], []
    for file in (path, write(path.with_name("tenfold.jsonl"), 10 * count)):
        started = time.perf_counter()
        peaks.append(peak_megabytes(preflight(file)))
        times.append(time.perf_counter() - started)
    print(
        f"{10 * count:,} conversations: {times[1]:.0f} s, {times[1] / times[0]:.1f}x the time for a tenth of them; "
        f"{peaks[1]:.0f} MB against {peaks[0]:.0f}, {(peaks[1] - peaks[0]) * 2**20 / (9 * count):.0f} bytes more a row",
        flush=True,
    )


CASES = {case.__name__: case for case in (encoding, sft, tenfold)}


def main(cases, count, rounds):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["HF_SENTINEL_CACHE"] = str(folder / "cache")
        seconds(preflight(write(folder / "few.jsonl", 10)))  # This caches the contract.
        path = write(folder / "chats.jsonl", count)
        for case in cases:
            CASES[case](path, count, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--conversations", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    main(options.cases or CASES, options.conversations, options.rounds)
