"""The preflight beside its peers, as whole processes, on three columns of padded causal-LM data.

python -m benchmarks.scan [MILLIONS_OF_TOKENS]
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

from benchmarks.timing import SENTINEL, medians, peak_megabytes, python, seconds

MODEL, VOCAB, LIMIT, PAD = "distilbert/distilgpt2", 50257, 1024, 50256
BARE = """
import glob, sys, numpy as np, pyarrow as pa
for path in glob.glob(sys.argv[1] + "/*.arrow"):
    for batch in pa.ipc.open_stream(pa.memory_map(path)):
        for column in batch.columns:
            np.frombuffer(column.values.buffers()[1], str(column.type.value_type), len(column.values)).max()
"""
POLARS = f"""
import glob, sys, polars as pl, pyarrow as pa
tables = [pa.ipc.open_stream(pa.memory_map(path)).read_all() for path in glob.glob(sys.argv[1] + "/*.arrow")]
ids, mask, labels = (pl.col(name).list for name in ("input_ids", "attention_mask", "labels"))
bad = (ids.min() < 0) | (ids.max() >= {VOCAB}) | (labels.max() >= {VOCAB}) | (labels.min() < -100)
bad |= (ids.len() > {LIMIT}) | (mask.max() > 1) | (labels.len() != ids.len())
print(pl.from_arrow(pa.concat_tables(tables), rechunk=False).lazy().select(bad.arg_true()).collect())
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


def make(tokens, *, all_bad=False):
    """Rows of 256 to 768 tokens, each with a masked prompt, an end token and up to 31 of padding."""
    rng, parts = np.random.default_rng(0), []
    for _ in range(tokens // 512_000):
        lengths = rng.integers(256, 769, 1000)
        offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
        position = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
        last = np.repeat(lengths - rng.integers(1, 33, 1000), lengths)
        ids = np.where(position < last, rng.integers(0, PAD, offsets[-1]), PAD).astype(np.int32)
        ids[offsets[:-1] + 9] += VOCAB * all_bad
        mask = (position <= last).astype(np.int8)
        labels = np.where((position >= 64) & (mask == 1), ids, -100).astype(np.int64)
        columns = {"input_ids": ids, "attention_mask": mask, "labels": labels}
        parts.append(
            pa.record_batch({name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()})
        )
    return datasets.Dataset(pa.Table.from_batches(parts), fingerprint="benchmark")


def main(millions):
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["HF_SENTINEL_CACHE"] = str(folder / "cache")
        data = make(millions * 10**6)
        data.save_to_disk(folder / "clean")
        data.to_parquet(folder / "data.parquet")
        with open(folder / "data.jsonl", "w") as file:
            file.writelines(json.dumps(row) + "\n" for row in data.select(range(len(data) // 5)).to_list())
        del data

        def preflight(name, *limits):
            return [*SENTINEL, "preflight", folder / name, *(limits or ("--model", MODEL))]

        flags = ("--vocab-size", VOCAB, "--max-length", LIMIT)
        saved = folder / "clean"
        times = medians(
            {
                "cached": preflight("clean"),
                "flags": preflight("clean", *flags),
                "polars": python(POLARS, saved),
                "bare": python(BARE, saved),
            },
            rounds=21,
        )
        for name in ("cached", "flags"):
            ratios = ", ".join(
                f"{times[name] / times[peer]:.2f}x {peer} ({times[peer]:.2f} s)" for peer in ("polars", "bare")
            )
            print(f"{millions}M tokens, contract from {name}: {times[name]:.2f} s, {ratios}", flush=True)
        for name, reader in (("data.parquet", READ_PARQUET), ("data.jsonl", READ_JSON)):
            pair = medians({"ours": preflight(name), "pyarrow": python(reader, folder / name)}, rounds=3)
            print(
                f"{name}: {pair['ours']:.2f} s, {pair['ours'] / pair['pyarrow']:.2f}x pyarrow's read "
                f"({pair['pyarrow']:.2f} s)",
                flush=True,
            )
        if "--quick" in sys.argv:
            return
        filtering = seconds(python(FILTER, saved))
        print(f"Dataset.filter: {filtering:.1f} s, {filtering / times['cached']:.0f}x as long", flush=True)
        make(millions * 10**6, all_bad=True).save_to_disk(folder / "bad")
        for name in ("clean", "bad"):
            (folder / f"{name}-10x").mkdir()
            for index, path in enumerate(sorted((folder / name).glob("*.arrow")) * 10):
                (folder / f"{name}-10x" / f"{index}.arrow").hardlink_to(path)
            for case in (name, f"{name}-10x"):
                took = medians({case: preflight(case)}, rounds=1)[case]
                print(f"{case}: {took:.2f} s, {peak_megabytes(preflight(case)):.0f} MB private", flush=True)


if __name__ == "__main__":
    main(int(next((word for word in sys.argv[1:] if word.isdigit()), 100)))
