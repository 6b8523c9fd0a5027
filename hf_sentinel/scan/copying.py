"""Writing a dataset again, in its own format, with some rows dropped or changed."""

import csv
import io
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hf_sentinel.messages import InputError
from hf_sentinel.scan.cleaning import Changes
from hf_sentinel.scan.sources.arrow import TableSplit
from hf_sentinel.scan.sources.base import Split
from hf_sentinel.scan.sources.delimited import DelimitedSplit
from hf_sentinel.scan.sources.json_document import JsonDocumentSplit
from hf_sentinel.scan.sources.json_lines import JsonLinesSplit, numbered_lines, parse_row
from hf_sentinel.scan.sources.paths import format_of
from hf_sentinel.scan.sources.text import blocks, compressed


def check_output(source: str, output: Path) -> None:
    if os.path.lexists(output):
        raise InputError(f"{output} already exists, and nothing is ever overwritten. Choose another --output.")
    if os.path.isdir(source) and output.resolve().is_relative_to(Path(source).resolve()):
        raise InputError(f"{output} is inside the dataset, which is never changed. Choose an --output beside it.")
    if os.path.isfile(source) and _kind(output) != _kind(Path(source)):
        raise InputError(f"the copy has the format of {source}, so --output should end in {format_of(Path(source))}")


def _kind(path: Path) -> str | None:
    return ".json" if format_of(path) in (".jsonl", ".ndjson") else format_of(path)


def write_copy(source: str, splits: Mapping[str, Split], changes: Mapping[str, Changes], output: Path) -> None:
    """The copy appears under its name only once it is whole."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as scratch:
        target = Path(scratch, output.name)
        files = [path.absolute() for split in splits.values() for path in split.files]
        if not files or any((Path(source) / name).exists() for name in ("state.json", "dataset_dict.json")):
            _save_to_disk(source, splits, changes, target)
        else:
            root = (
                Path(source).absolute()
                if os.path.isdir(source)
                else Path(os.path.commonpath([path.parent for path in files]))
            )
            for name, split in splits.items():
                numbers = count()
                for shard in _shards(split):
                    path = target if os.path.isfile(source) else target / shard.files[0].absolute().relative_to(root)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    _write_file(shard, changes[name], numbers, path)
        check_output(source, output)
        target.rename(output)


def _shards(split: Split) -> list[Split]:
    split = getattr(split, "tokenizes", split)
    return list(getattr(split, "shards", [split]))


def _changed(batches: Iterable[Any], changes: Changes, numbers: Iterator[int]) -> Iterator[Any]:
    for batch in batches:
        rows = [next(numbers) for _ in range(len(batch))]
        start = 0
        for index, row in enumerate(rows):
            if row in changes.dropped or row in changes.repaired:
                yield batch.slice(start, index - start)
                start = index + 1
            if row in changes.repaired:
                yield pa.RecordBatch.from_pylist(
                    [batch.slice(index, 1).to_pylist()[0] | changes.repaired[row]], batch.schema
                )
        yield batch.slice(start)


def _save_to_disk(source: str, splits: Mapping[str, Split], changes: Mapping[str, Changes], target: Path) -> None:
    import datasets

    datasets.disable_progress_bars()
    original = datasets.load_from_disk(source) if os.path.isdir(source) else None
    copies = {}
    for name, split in splits.items():
        tables = [shard.table for shard in _shards(split) if isinstance(shard, TableSplit)]
        like = original[name] if isinstance(original, dict) else original
        if like is not None and not tables:
            copies[name] = like
            continue
        batches = _changed((batch for table in tables for batch in table.to_batches()), changes[name], count())
        table = pa.Table.from_batches([batch for batch in batches if len(batch)], tables[0].schema)
        # Without a fingerprint, datasets would hash the whole table in memory.
        copies[name] = datasets.Dataset(
            table, info=like.info if like is not None else None, fingerprint=os.urandom(8).hex()
        )
        if like is not None:
            copies[name].set_format(like.format["type"], like._format_columns, like.format["output_all_columns"])
    whole = next(iter(copies.values())) if isinstance(original, datasets.Dataset) else datasets.DatasetDict(copies)
    whole.save_to_disk(str(target))


def _write_file(shard: Split, changes: Changes, numbers: Iterator[int], path: Path) -> None:
    if isinstance(shard, TableSplit):
        with shard.files[0].open("rb") as file:
            new_writer = pa.ipc.new_file if file.read(6) == b"ARROW1" else pa.ipc.new_stream
        with new_writer(str(path), shard.table.schema) as writer:
            for batch in _changed(shard.table.to_batches(), changes, numbers):
                writer.write_batch(batch)
    elif isinstance(shard, JsonLinesSplit | JsonDocumentSplit | DelimitedSplit):
        with path.open("wb") as raw, compressed(raw, path.suffix.lower(), "wb") as file:
            for content in _text(shard, changes, numbers):
                file.write(content)
    else:
        stored = pq.ParquetFile(shard.files[0])
        with pq.ParquetWriter(path, stored.schema_arrow) as writer:
            for batch in stored.iter_batches(4096):
                writer.write_table(pa.Table.from_batches(list(_changed([batch], changes, numbers))))


def _text(
    shard: JsonLinesSplit | JsonDocumentSplit | DelimitedSplit, changes: Changes, numbers: Iterator[int]
) -> Iterator[bytes]:
    """As UTF-8. Lines that do not change are copied as they are."""

    def kept(items: Iterable[Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
        return (
            (item, changes.repaired.get(row, {})) for item, row in zip(items, numbers) if row not in changes.dropped
        )

    if isinstance(shard, JsonLinesSplit):
        for line, mended in kept(line for block in blocks(shard.files[0]) for _, line in numbered_lines(block, 1)):
            yield (json.dumps({**parse_row(line, ""), **mended}).encode() if mended else line) + b"\n"  # type: ignore[dict-item]
    elif isinstance(shard, JsonDocumentSplit):
        rows = [row | mended for row, mended in kept(shard.rows)]
        kind, wrapper = shard.layout
        if kind == "columns":
            yield json.dumps({name: [row[name] for row in rows] for name in shard.columns}).encode()
        elif kind == "field":
            yield json.dumps(wrapper[0] | {wrapper[1]: rows}).encode()
        else:
            yield ("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n").encode()
    else:
        yield _csv_line(shard.header, shard.delimiter)
        for line, mended in kept(shard.rows()):
            cells = [
                json.dumps(mended[name]) if name in mended else cell for name, cell in zip(shard.columns, line.fields)
            ]
            yield _csv_line(cells, shard.delimiter)


def _csv_line(cells: list[str], delimiter: str) -> bytes:
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter).writerow(cells)
    return line.getvalue().encode()
