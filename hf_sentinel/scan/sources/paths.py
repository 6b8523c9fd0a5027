"""From what the user typed to splits: a file, a folder, a glob or a Hub name."""

import glob
import json
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from hf_sentinel.messages import InputError, first_line, listed
from hf_sentinel.scan.sources.arrow import TableSplit
from hf_sentinel.scan.sources.base import Joined, Split
from hf_sentinel.scan.sources.text import COMPRESSED_SUFFIXES

FORMATS = (".arrow", ".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".feather")
_SPLIT_WORDS = {
    "train": "train", "training": "train", "validation": "validation", "valid": "validation", "val": "validation",
    "dev": "validation", "test": "test", "testing": "test", "eval": "test", "evaluation": "test",
}  # fmt: skip
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "config.json")
_SHARD = re.compile(r"(.*?)-(\d{5})-of-(\d{5})")


def format_of(path: Path) -> str | None:
    suffixes = [suffix for suffix in path.suffixes if suffix.lower() not in COMPRESSED_SUFFIXES]
    return suffixes[-1].lower() if suffixes and suffixes[-1].lower() in FORMATS else None


def open_path(name: str) -> dict[str, Split]:
    path = Path(name).expanduser()
    try:
        if path.is_dir():
            return _open_folder(path)
        if path.exists():
            return {_split_name(Path(path.name)) or "train": _open_file(path)}
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    if any(char in name for char in "*?["):
        files = [Path(match) for match in sorted(glob.glob(str(path), recursive=True)) if os.path.isfile(match)]
        if not files:
            raise InputError(f"no file matches {name}. Check the pattern.")
        return _by_split(files, Path(os.path.commonpath([file.parent for file in files])))
    if (
        re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(:[\w.-]+)?", name)
        and not format_of(path)
        and not Path(path.parts[0]).exists()
    ):
        return _open_hub(name)
    raise InputError(f"{name} does not exist. Check the path.")


def _open_file(path: Path) -> Split:
    kind = format_of(path)
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Save the data to one first.")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty")
    if kind in (".arrow", ".feather"):
        return TableSplit.mapped(path)
    if kind == ".parquet":
        from hf_sentinel.scan.sources.parquet import ParquetSplit

        return ParquetSplit(path)
    if kind in (".csv", ".tsv"):
        from hf_sentinel.scan.sources.delimited import DelimitedSplit

        return DelimitedSplit(path)
    if kind:
        from hf_sentinel.scan.sources.json_document import open_json

        return open_json(path)
    raise InputError(f"{path} is not in a known format. Its name should end in one of: {listed(FORMATS)}.")


def _open_folder(folder: Path) -> dict[str, Split]:
    if (folder / "dataset_dict.json").exists():
        return {name: _open_saved(folder / name) for name in _listed_in(folder / "dataset_dict.json", "splits")}
    if (folder / "state.json").exists():
        return {_split_name(Path(folder.name)) or "train": _open_saved(folder)}
    files = sorted(
        path
        for path in folder.rglob("*")
        if format_of(path) and path.is_file() and path.name not in _NOT_DATA
        and not any(part.startswith((".", "_")) for part in path.relative_to(folder).parts)
    )  # fmt: skip
    if not files:
        raise InputError(
            f"{folder} holds no dataset. Give a folder from save_to_disk, or one with {listed(FORMATS)} files."
        )
    return _by_split(files, folder)


def _open_saved(folder: Path) -> Split:
    shards = _listed_in(folder / "state.json", "_data_files")
    return Joined([TableSplit.mapped(folder / name) for name in shards]) if shards else Split()


def _listed_in(path: Path, key: str) -> list[str]:
    try:
        entries: Any = json.loads(path.read_bytes())[key]
        return [str(entry["filename"] if isinstance(entry, dict) else entry) for entry in entries]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Save the dataset again.") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Save the dataset again.") from None


def _split_name(relative: Path) -> str | None:
    words = re.split(r"[^a-z]+", str(relative).lower())
    shard = _SHARD.match(relative.name)
    if shard and shard[1] != "data":
        return shard[1]
    return next((_SPLIT_WORDS[word] for word in reversed(words) if word in _SPLIT_WORDS), None)


def _by_split(files: list[Path], root: Path) -> dict[str, Split]:
    groups = defaultdict(list)
    for path in files:
        groups[_split_name(path.relative_to(root))].append(path)
        if (shard := _SHARD.match(path.name)) and shard[2] == "00000" and root.is_dir():
            present = len(list(path.parent.glob(f"{glob.escape(shard[1])}-?????-of-{shard[3]}*")))
            if present < int(shard[3]):
                raise InputError(
                    f"{path.parent} has {present} of the {int(shard[3])} shards of {shard[1]!r}. Copy the rest."
                )
    left_out = groups.pop(None) if None in groups and len(groups) > 1 else []
    splits: dict[str, Split] = {
        name or "train": Joined([_open_file(path) for path in paths])
        for name, paths in sorted(groups.items(), key=lambda item: item[0] != "train")
    }
    if left_out:
        first = next(iter(splits.values()))
        first.notes = [*first.notes, f"not read, as their names give no split: {listed(left_out)}"]
    return splits


def _open_hub(name: str) -> dict[str, Split]:
    import datasets

    from hf_sentinel.scan.sources.objects import open_object

    repository, _, config = name.partition(":")
    try:
        loaded = datasets.load_dataset(repository, config or None)
    except Exception as error:
        raise InputError(
            f"{name} does not exist here, and could not be loaded from the Hub ({first_line(str(error), 140)}). "
            "Check the name."
        ) from None
    return open_object(loaded, "train")
