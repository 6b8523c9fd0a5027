"""The preflight beside its peers, as whole processes, on three columns of padded causal-LM data.

python -m benchmarks.scan [CASE ...] [--millions 100] [--rounds 21]

The targets for Arrow: less than 1x polars' range checks alone, and at most 32 bytes of memory a row.
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

from benchmarks.timing import SENTINEL, in_turns, medians, peak_megabytes, python

MODEL, VOCAB, LIMIT, PAD = "distilbert/distilgpt2", 50257, 1024, 50256
SHORT = 24
BARE = """
import glob, sys, numpy as np, pyarrow as pa
for path in glob.glob(sys.argv[1] + "/*.arrow"):
    for batch in pa.ipc.open_stream(pa.memory_map(path)):
        for column in batch.columns:
            np.frombuffer(column.values.buffers()[1], str(column.type.value_type), len(column.values)).max()
"""
RANGES = f"""
import glob, sys, polars as pl, pyarrow as pa
tables = [pa.ipc.open_stream(pa.memory_map(path)).read_all() for path in glob.glob(sys.argv[1] + "/*.arrow")]
ids, mask, labels = (pl.col(name).list for name in ("input_ids", "attention_mask", "labels"))
bad = (ids.min() < 0) | (ids.max() >= {VOCAB}) | (labels.max() >= {VOCAB}) | (labels.min() < -100)
bad |= (ids.len() > {LIMIT}) | (mask.max() > 1) | (labels.len() != ids.len())
frame = pl.from_arrow(pa.concat_tables(tables), rechunk=False).lazy()
"""
POLARS = RANGES + "print(frame.select(bad.arg_true()).collect())"
# Only the hashes are compared, as we do, and not the lists themselves. It need not leave out the padding.
POLARS_HASHING = f"""{RANGES}
rows = frame.select(bad=bad, inputs=pl.col("input_ids").hash(), targets=pl.col("labels").hash()).collect()
print(rows["bad"].arg_true(), rows.select((~pl.struct("inputs", "targets").is_first_distinct()).arg_true()))
"""
FILTER = f"""
import sys, datasets
def bad(row):
    ids, mask, labels = row["input_ids"], row["attention_mask"], row["labels"]
    ranges = min(ids) < 0 or max(ids) >= {VOCAB} or max(labels) >= {VOCAB} or min(labels) < -100
    return ranges or len(ids) > {LIMIT} or max(mask) > 1 or len(labels) != len(ids)
print(len(datasets.load_from_disk(sys.argv[1]).filter(bad, keep_in_memory=True)))
"""
READ_PARQUET = "import sys, pyarrow.parquet as pq; pq.ParquetFile(sys.argv[1]).read()"
READ_JSON = "import sys, pyarrow.json; pyarrow.json.read_json(sys.argv[1])"


def make(tokens, *, all_bad=False, mean=512):
    """Rows of half to one and a half times `mean` tokens, each with a masked prompt, an end token and some padding."""
    rng, parts = np.random.default_rng(0), []
    for _ in range(tokens // (mean * 1000)):
        lengths = rng.integers(mean // 2, mean * 3 // 2 + 1, 1000)
        offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
        position = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
        last = np.repeat(lengths - rng.integers(1, mean // 16 + 1, 1000), lengths)
        ids = np.where(position < last, rng.integers(0, PAD, offsets[-1]), PAD).astype(np.int32)
        ids[offsets[:-1] + 9] += VOCAB * all_bad
        mask = (position <= last).astype(np.int8)
        labels = np.where((position >= mean // 8) & (mask == 1), ids, -100).astype(np.int64)
        columns = {"input_ids": ids, "attention_mask": mask, "labels": labels}
        parts.append(
            pa.record_batch({name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()})
        )
    return datasets.Dataset(pa.Table.from_batches(parts), fingerprint="benchmark")


def preflight(path, *limits):
    return [*SENTINEL, "preflight", path, *(limits or ("--model", MODEL))]


def arrow(folder, millions, rounds):
    make(millions * 10**6).save_to_disk(saved := folder / "clean")
    ours = {"the cache": preflight(saved), "flags": preflight(saved, "--vocab-size", VOCAB, "--max-length", LIMIT)}
    peers = {"polars' range checks": POLARS, "polars with hashes": POLARS_HASHING, "one bare pass": BARE}
    times = in_turns(ours | {name: python(code, saved) for name, code in peers.items()}, rounds)
    for name in ours:
        for peer in peers:
            print(f"{millions}M tokens, limits from {name}: {times[name].beside(times[peer], peer)}", flush=True)


def formats(folder, millions, rounds):
    data = make(millions * 10**6)
    data.to_parquet(folder / "data.parquet")
    with open(folder / "data.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in data.select(range(len(data) // 5)).to_list())
    del data
    for name, reader in (("data.parquet", READ_PARQUET), ("data.jsonl", READ_JSON)):
        times = in_turns({"ours": preflight(folder / name), "peer": python(reader, folder / name)}, min(rounds, 3))
        print(f"{name}: {times['ours'].beside(times['peer'], 'reading it with pyarrow')}", flush=True)


def filtering(folder, millions, _):
    make(millions * 10**6).save_to_disk(saved := folder / "clean")
    times = in_turns({"ours": preflight(saved), "peer": python(FILTER, saved)}, rounds=1)
    print(f"Dataset.filter: {times['peer'].beside(times['ours'], 'the preflight')}", flush=True)


def memory(folder, *_, few=1, many=4):
    """The growth between some millions of short rows and more. Those that are found cost memory too."""
    cases = {"clean": (False, 1), "every row twice": (False, 2), "every row bad": (True, 1)}
    for case, (all_bad, copies) in cases.items():
        times, peaks = {}, {}
        for millions in (few, many):
            data = make(millions * 10**6 * SHORT // copies, all_bad=all_bad, mean=SHORT)
            datasets.concatenate_datasets([data] * copies).save_to_disk(folder / "rows")
            del data
            times |= medians({millions: preflight(folder / "rows")}, rounds=1)
            peaks[millions] = peak_megabytes(preflight(folder / "rows"))
            shutil.rmtree(folder / "rows")
        sizes = ", ".join(f"{count}M rows {times[count]:.1f} s and {peak:.0f} MB" for count, peak in peaks.items())
        growth = (peaks[many] - peaks[few]) * 2**20 / ((many - few) * 10**6)
        print(f"{case}: {sizes}; {growth:.0f} bytes a row", flush=True)


CASES = {case.__name__: case for case in (arrow, formats, filtering, memory)}


def main(cases, millions, rounds):
    datasets.disable_progress_bars()
    for case in cases:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["HF_SENTINEL_CACHE"] = os.path.join(scratch, "cache")
            CASES[case](Path(scratch), millions, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--millions", type=int, default=100, help="of tokens; the case `memory` has sizes of its own")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    main(options.cases or CASES, options.millions, options.rounds)
