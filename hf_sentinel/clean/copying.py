"""Writes a dataset again, in its own format, with some rows dropped or changed."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import count, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from hf_sentinel.clean.changes import RowChanges
from hf_sentinel.data.arrow import TableSplit
from hf_sentinel.data.base import Split
from hf_sentinel.data.paths import SHARD, format_of
from hf_sentinel.data.text import Form, compressed, content, ends_lines_with_returns
from hf_sentinel.data.text_file import ByteEdit, TextFileSplit
from hf_sentinel.messages import InputError


def changes_path(output: Path) -> Path:
    """Return the path of the list of changes. It has no data suffix, so that no loader takes it for a shard."""
    return output.with_name(f"{output.name}.changes")


def check_output(source: str, output: Path) -> None:
    for path in (output, changes_path(output)) if output.name else (output,):
        if os.path.lexists(path):
            raise InputError(f"{path} already exists, and nothing is ever overwritten. Choose another --output.")
    if os.path.isdir(source) and output.resolve().is_relative_to(Path(source).resolve()):
        raise InputError(f"{output} is inside the dataset, which is never changed. Choose an --output beside it.")
    if os.path.isfile(source) and _kind(output) != _kind(Path(source)):
        raise InputError(f"the copy has the format of {source}, so --output should end in {format_of(Path(source))}")


def _kind(path: Path) -> str | None:
    return ".json" if format_of(path) in (".jsonl", ".ndjson") else format_of(path)


def write_copy(source: str, splits: Mapping[str, Split], changes: Mapping[str, RowChanges], output: Path) -> None:
    """Write the copy and its list of changes. They appear under their names only once both are whole."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".hf-sentinel-", dir=output.parent) as scratch:
        target = Path(scratch, output.name)
        files = [path.absolute() for split in splits.values() for path in split.files]
        if not files:
            _save_to_disk(splits, changes, target)
        elif os.path.isfile(source):
            [(name, split)] = splits.items()
            _write_file(split.shards[0], changes[name], changes[name].shards[0], target)
        else:
            root = source if os.path.isdir(source) else os.path.commonpath([path.parent for path in files])
            _write_folder(Path(root).absolute(), os.path.isdir(source), splits, changes, target)
        with changes_path(target).open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in _entries(changes))
        check_output(source, output)
        changes_path(target).rename(changes_path(output))
        target.rename(output)


def _entries(changes: Mapping[str, RowChanges]) -> Iterator[dict[str, object]]:
    for name, change in changes.items():
        for row in sorted(change.dropped | change.repaired.keys()):
            action, source = "dropped" if row in change.dropped else "repaired", change.sources.get(row)
            entry = {"split": name, "row": row, "action": action, "rules": change.reasons[row], "source": source}
            yield entry | ({"lines": change.spanning[row]} if row in change.spanning else {})


def _write_folder(
    root: Path, whole: bool, splits: Mapping[str, Split], changes: Mapping[str, RowChanges], target: Path
) -> None:
    """Copy the shards below `root`. `whole` is true for a folder, and false for a glob, which names data files only."""
    several = whole and (root / "dataset_dict.json").exists()
    saved = several or (whole and (root / "state.json").exists())
    target.mkdir()
    if several:
        (target / "dataset_dict.json").write_text(json.dumps({"splits": list(splits)}))
    for name, split in splits.items():
        kept: list[Path] = []
        emptied: list[Path] = []
        for shard, rows in zip(split.shards if split.files else (), changes[name].shards):
            path = target / shard.files[0].absolute().relative_to(root)
            path.parent.mkdir(parents=True, exist_ok=True)
            _write_file(shard, changes[name], rows, path)
            (emptied if changes[name].dropped.issuperset(rows) else kept).append(path)
        if saved:
            _copy_state(*((root / name, target / name) if several else (root, target)))
        elif kept and emptied:
            _remove_shards(emptied, kept)


def _copy_state(source: Path, target: Path) -> None:
    """Copy what `save_to_disk` keeps beside the shards, with a new fingerprint so that `map` reuses no old result."""
    target.mkdir(exist_ok=True)
    state = json.loads((source / "state.json").read_bytes()) | {"_fingerprint": os.urandom(8).hex()}
    (target / "state.json").write_text(json.dumps(state, indent=2))
    if (source / "dataset_info.json").exists():
        shutil.copyfile(source / "dataset_info.json", target / "dataset_info.json")


def _remove_shards(emptied: list[Path], kept: list[Path]) -> None:
    """Delete the emptied shards, which `datasets` would refuse, and renumber the rest so that none seems missing."""
    for path in emptied:
        path.unlink()
    series: dict[tuple[Path, str], list[tuple[Path, str]]] = {}
    for path in kept:
        if match := SHARD.fullmatch(path.name):
            series.setdefault((path.parent, match[1]), []).append((path, match[4]))
    for (folder, stem), members in series.items():
        for index, (path, ending) in enumerate(members):
            if not (renamed := folder / f"{stem}-{index:05}-of-{len(members):05}{ending}").exists():
                path.rename(renamed)


def _changed(
    batches: Iterable[pa.RecordBatch], changes: RowChanges, numbers: Iterator[int]
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        rows = list(islice(numbers, len(batch)))
        mended = {index: changes.repaired[row] for index, row in enumerate(rows) if row in changes.repaired}
        columns = batch.columns
        for name in {name for values in mended.values() for name in values}:
            at = batch.schema.get_field_index(name)
            values = [mended.get(index, {}).get(name, old) for index, old in enumerate(columns[at].to_pylist())]
            try:
                columns[at] = pa.array(values, columns[at].type)
            except (pa.ArrowException, OverflowError):
                raise InputError(
                    f'"{name}" is stored as {columns[at].type}, which cannot hold the repaired values. '
                    "Leave out --repair, or cast the column to a list of int64."
                ) from None
        batch = pa.RecordBatch.from_arrays(columns, schema=batch.schema) if mended else batch
        if not changes.dropped.isdisjoint(rows):
            batch = batch.filter([row not in changes.dropped for row in rows])
        if len(batch):
            yield batch


def _save_to_disk(splits: Mapping[str, Split], changes: Mapping[str, RowChanges], target: Path) -> None:
    """Write a dataset from the Hub, which has no files of its own, as a `save_to_disk` folder."""
    import datasets

    datasets.disable_progress_bars()
    copies = datasets.DatasetDict()
    for name, split in splits.items():
        [stored] = split.shards
        assert isinstance(stored, TableSplit)
        table = pa.Table.from_batches(_changed(stored.table.to_batches(), changes[name], count()), stored.table.schema)
        # Without a fingerprint, datasets would hash the whole table in memory.
        copies[name] = datasets.Dataset(table, fingerprint=os.urandom(8).hex())
    copies.save_to_disk(str(target))


def _write_file(shard: Split, changes: RowChanges, rows: range, path: Path) -> None:
    """Write the copy of one shard. `rows` are the numbers that the shard's rows have in their split."""
    numbers = iter(rows)
    if isinstance(shard, TableSplit):
        with shard.files[0].open("rb") as file:
            new_writer = pa.ipc.new_file if file.read(6) == b"ARROW1" else pa.ipc.new_stream
        with new_writer(str(path), shard.table.schema) as writer:
            for batch in _changed(shard.table.to_batches(), changes, numbers):
                writer.write_batch(batch)
    elif isinstance(shard, TextFileSplit):
        dropped = {row - rows.start for row in changes.dropped if row in rows}
        repaired = {row - rows.start: values for row, values in changes.repaired.items() if row in rows}
        edits = shard.edits(dropped, repaired)
        if ends_lines_with_returns(next(content(shard.files[0]), b"")):  # Those were read as newlines.
            edits = (edit._replace(replacement=edit.replacement.replace(b"\n", b"\r")) for edit in edits)
        parts = _edited(content(shard.files[0]), edits)
        with path.open("wb") as raw, compressed(raw, path.suffix.lower(), "wb") as file:
            for part in Form.of(shard.files[0]).stored(parts):
                file.write(part)
    else:
        stored = pq.ParquetFile(shard.files[0])
        groups = stored.metadata.num_row_groups
        codec = stored.metadata.row_group(0).column(0).compression if groups else "SNAPPY"
        codec = codec if codec in ("ZSTD", "GZIP", "BROTLI") else "SNAPPY"
        with pq.ParquetWriter(path, stored.schema_arrow, compression=codec) as writer:
            # One row group is read at a time, since its size was chosen to suit the rows, which may hold images.
            batches = (batch for group in range(groups) for batch in stored.iter_batches(4096, [group]))
            for batch in _changed(batches, changes, numbers):
                writer.write_batch(batch)


def _edited(parts: Iterator[bytes], edits: Iterable[ByteEdit]) -> Iterator[bytes]:
    """Apply the edits to a stream of bytes, and pass on every other byte as it is."""
    part, offset = b"", 0

    def between(start: int, end: float) -> Iterator[bytes]:
        nonlocal part, offset
        while True:
            yield part[max(start - offset, 0) : int(min(end - offset, len(part)))]
            if offset + len(part) >= end or (following := next(parts, None)) is None:
                return
            part, offset = following, offset + len(part)

    copied = 0
    for edit in edits:
        yield from between(copied, edit.start)
        yield edit.replacement
        copied = edit.end
    yield from between(copied, math.inf)
