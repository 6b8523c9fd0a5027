"""The data files of this process: those that it has read, and those that its command, config or script names."""

import glob
import inspect
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from hf_sentinel.data.paths import format_of
from hf_sentinel.rows import noting

_MOST_NAMED, _MOST_ITEMS, _LONGEST_PATH = 256, 64, 1024
_MOST_ENTRIES = 1000
_LARGEST_CONFIG = 1 << 20
_OF_A_MODEL_OR_RUN = re.compile(
    r"(.*(config|state|index|infos?|_dict|_results)|tokenizer|vocab|special_tokens_map|added_tokens|chat_template"
    r"|modules|report)\.json|(vocab|merges|requirements.*|readme|licen[cs]e)\.txt|(skipped|convicted)\.jsonl",
    re.IGNORECASE,
)
_BEGINS_WITH_ROWS = re.compile(rb"\A\W{0,8}\[\s*\{|\}\s*\n\s*\{|:\s*\[\s*\{")
_OF_DATA = re.compile("data|file")
"""Only such a setting names data. Others name the model, or the folder that the run writes to."""
_REGISTRY = "dataset_info.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_CACHED_SPLIT = re.compile(r".*-(\w+?)(-\d{5}-of-\d{5})?\.arrow")


class DataFile(NamedTuple):
    """A file of the user's, or one split of a dataset that was downloaded."""

    name: str
    """A file has its absolute path, and a download a name such as `org/name (train)`."""
    was_read: bool = False
    """The process is known to have read it. A file that is only named may be a copy, or one that is never used."""
    shards: tuple[str, ...] = ()
    """A download has its rows, in their own order, in these Arrow files of the cache."""
    by_folder: bool = False
    """Its folder was named in its place, so any file that is put beside it would be read too."""


def data_files() -> list[DataFile]:
    """Return the files that the process has read, and then those that its command line and its config name.

    Reads are known under `hf-sentinel run` only. They include what `load_dataset` answered from its cache. A file that
    a framework's own cache stood in for is only named. This costs a `stat` for each name, and opens only small configs
    and the first bytes of `.json` files.
    """
    notes, found = sys.modules.get(noting.COPY), list[DataFile]()
    for repository, cache, files in notes.loaded if notes else ():
        if files and all(map(os.path.isfile, files)):
            found += [DataFile(os.path.abspath(file), True) for file in files if format_of(Path(file))]
        else:
            found += _downloaded(repository or next(iter(files), cache), cache, was_read=True)
    found += [DataFile(path, True) for path in list(notes.opened if notes else ()) if _holds_rows(path)]
    return distinct([*found, *islice(_named_by(_settings_of_command()), _MOST_NAMED)])


def nothing_noted() -> AbstractContextManager[None]:
    """Stop noting reads for a block, so that training pays nothing for it."""
    return notes.paused() if (notes := sys.modules.get(noting.COPY)) else nullcontext()


def distinct(files: Iterable[DataFile]) -> list[DataFile]:
    """Return each file once, under the first of its names."""
    firsts: dict[str, DataFile] = {}
    for file in files:
        first = firsts.setdefault(key := os.path.realpath(file.shards[0] if file.shards else file.name), file)
        firsts[key] = first._replace(by_folder=first.by_folder or file.by_folder)
    return list(firsts.values())


def _holds_rows(path: str) -> bool:
    kind = format_of(Path(path))
    if kind in (None, ".arrow") or _OF_A_MODEL_OR_RUN.fullmatch(os.path.basename(path)) or not os.path.isfile(path):
        return False
    if not path.lower().endswith(".json"):
        return True
    with suppress(OSError), open(path, "rb") as file:
        return bool(_BEGINS_WITH_ROWS.search(file.read(1 << 16)))
    return False


def _downloaded(name: str, cache: str, *, was_read: bool) -> list[DataFile]:
    splits: dict[str, list[str]] = {}
    for path in sorted(Path(cache).glob("*.arrow")):
        if not path.name.startswith("cache-") and (match := _CACHED_SPLIT.fullmatch(path.name)):
            splits.setdefault(match[1], []).append(str(path))
    config = Path(cache).parent.parent.name
    name += "" if config.startswith("default") or not _HUB_NAME.fullmatch(name) else f":{config}"
    return [DataFile(f"{name} ({split})", was_read, tuple(shards)) for split, shards in splits.items()]


def _settings_of_command() -> list[str]:
    """Return the words of the command line that may name data, and the settings of its configs that may."""
    words: list[str] = []
    key = "data"
    for word in sys.argv[1:]:
        if word.startswith("--") or "=" in word:
            key, _, word = word.partition("=")
        if word.endswith((".yaml", ".yml", ".json")) and not _holds_rows(word):
            words += _strings_in(_config(word))
        elif word and (_OF_DATA.search(key) or format_of(Path(word))):
            words.append(word)
    return [part.strip().partition("#")[0] for word in words for part in word.split(",") if part.strip()]


def _config(path: str) -> object:
    import yaml

    with suppress(OSError, ValueError, yaml.YAMLError, RecursionError):
        if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_CONFIG:
            return (json.loads if path.endswith(".json") else yaml.safe_load)(Path(path).read_bytes())
    return None


def _strings_in(value: object, of_data: bool = False, depth: int = 6) -> Iterator[str]:
    if isinstance(value, str) and of_data:
        yield value
    elif isinstance(value, dict | list) and depth:
        for key, item in value.items() if isinstance(value, dict) else (("", item) for item in value):
            yield from _strings_in(item, of_data or bool(_OF_DATA.search(str(key))), depth - 1)


def _named_by(words: list[str]) -> Iterator[DataFile]:
    """Yield what the words name. A folder with a registry stands for those of its entries that are named too."""
    for word in filter(_may_be_a_path, dict.fromkeys(words)):
        if isinstance(registry := _config(os.path.join(word, _REGISTRY)), dict):
            for name in filter(_may_be_a_path, _strings_in([registry.get(entry) for entry in words], of_data=True)):
                yield from [*_at(os.path.join(word, name)), *_in_the_cache(name)]
        else:
            yield from _at(word) or _in_the_cache(word)


def _at(path: str) -> list[DataFile]:
    path = os.path.expanduser(path)
    paths = _entries(path) if (is_folder := os.path.isdir(path)) else _matching(path)
    return [DataFile(os.path.abspath(one), by_folder=is_folder) for one in paths if _holds_rows(one)]


def _in_the_cache(name: str) -> list[DataFile]:
    if not ((datasets := sys.modules.get("datasets")) and _HUB_NAME.fullmatch(name)):
        return []
    owner, _, dataset = name.partition("/")
    folder = Path(datasets.config.HF_DATASETS_CACHE, f"{owner}___{datasets.naming.camelcase_to_snakecase(dataset)}")
    caches = sorted(filter(Path.is_dir, folder.glob("*/*/*")), key=os.path.getmtime)
    latest = {cache.parent.parent: cache for cache in caches}
    return [file for cache in latest.values() for file in _downloaded(name, str(cache), was_read=False)]


def named_by_the_script(dataset: object, *, with_locals: bool = True) -> list[DataFile]:
    """Return the files that the dataset or the running code names. Reading a frame's locals keeps them alive."""
    info = getattr(dataset, "_info", None)
    if checksums := getattr(info, "download_checksums", None):
        return [DataFile(os.path.abspath(path), True) for path in checksums if _holds_rows(path)]
    values: list[object] = [dataset]
    for frame in (caller.frame for caller in inspect.stack(0)):
        values += [
            *frame.f_code.co_consts,
            *(frame.f_locals.values() if with_locals else ()),
            *frame.f_globals.values(),
        ]
    paths = dict.fromkeys(path for value in values for path in _paths_in(value, depth=2))
    found = [file for path in paths if format_of(Path(path)) for file in _matching(path)]
    if size := getattr(info, "download_size", None):  # A script may put a file's name together in the call.
        beside = (file for path in [".", *paths] for file in _entries(path) if format_of(Path(file)))
        found += [file for file in beside if os.path.isfile(file) and os.path.getsize(file) == size]
    return distinct(DataFile(os.path.abspath(path)) for path in found[:_MOST_NAMED] if _holds_rows(path))


def _entries(folder: str) -> list[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        return sorted(entry.path for entry in islice(entries, _MOST_ENTRIES))
    return []


def _matching(path: str) -> list[str]:
    return [path] if os.path.isfile(path) else sorted(islice(glob.iglob(path), _MOST_ENTRIES))


def _may_be_a_path(text: str) -> bool:
    return 0 < len(text) < _LONGEST_PATH and text.isprintable()


def _paths_in(value: object, depth: int) -> Iterator[str]:
    if type(value) is str or issubclass(type(value), Path):
        if _may_be_a_path(text := str(value)):
            yield text
    elif depth:
        with suppress(AttributeError, TypeError):
            inside: Any = value if type(value) in (dict, list, tuple) else object.__getattribute__(value, "__dict__")
            for item in (inside.values() if type(inside) is dict else inside) if len(inside) <= _MOST_ITEMS else ():
                yield from _paths_in(item, depth - 1)
