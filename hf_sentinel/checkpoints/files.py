"""Reads a checkpoint's folder: its step, the index of its weights, and whether it is whole. It needs no torch."""

import json
import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

NAME = re.compile(r"checkpoint-(\d+)")
_STATE = "trainer_state.json"
# Trainer resumes without these and says nothing. DeepSpeed keeps the first two in a folder named for the step.
_PARTS = {
    "optimizer state": ("*optimizer*", "global_step*"),
    "learning-rate schedule": ("scheduler*", "global_step*"),
    "random state": ("rng_state*",),
}
_TENSOR_FILES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp")
_NOT_WEIGHTS = ("optimizer", "scheduler", "rng_state", "scaler", "training_args")
_READ_ON_RESUMING = ("model", "pytorch_model", "adapter_model", "optimizer", "scheduler", "rng_state", "scaler")
_LONGEST_HEADER = 100 << 20

Dimensions = tuple[int, ...]


class Flaws(NamedTuple):
    """Says what keeps a checkpoint from being whole."""

    unloadable: list[str]
    """Trainer fails for each of these. An entry completes "it has ..."."""
    absent: list[str]
    """Trainer goes on without each of these parts."""

    def __bool__(self) -> bool:
        return bool(self.unloadable or self.absent)

    def __str__(self) -> str:
        *others, last = [*self.unloadable, *(f"no {part}" for part in self.absent)] or ["no flaw"]
        return f"{', '.join(others)} and {last}" if others else last


def checkpoints_of(folder: Path) -> dict[int, Path]:
    """Return an output folder's checkpoints by step, in the order of their steps."""
    named = ((NAME.fullmatch(path.name), path) for path in folder.glob("checkpoint-*/"))
    return dict(sorted((int(name[1]), path) for name, path in named if name))


def last_whole(folder: Path) -> Path | None:
    """Return the last of the loadable checkpoints that lack the least. Under `save_only_model` all lack something."""
    flaws = {path: flaws_of(path) for path in reversed(checkpoints_of(folder).values())}
    loadable = (path for path in flaws if not flaws[path].unloadable)
    return min(loadable, key=lambda path: len(flaws[path].absent), default=None)


def state_of(checkpoint: Path) -> dict[str, Any]:
    """Return the trainer's saved state, which is empty if it is missing or damaged."""
    return _json(checkpoint / _STATE)


def step_of(checkpoint: str | None) -> int:
    return state_of(Path(checkpoint)).get("global_step", 0) if checkpoint else 0


def flaws_of(checkpoint: Path) -> Flaws:
    files = _tensor_files(checkpoint)
    unloadable = [
        f"a half-written {path.relative_to(checkpoint)}"
        for path in files
        if path.name.startswith(_READ_ON_RESUMING) and _is_cut_short(path)
    ]
    for index in checkpoint.glob("*model.*.index.json"):
        shards = set(_json(index).get("weight_map", {}).values())
        unloadable += [f"no {name}" for name in sorted(shards) if not (checkpoint / name).exists()]
        unloadable += [] if shards else [f"a half-written {index.name}"]
    if not weight_files(checkpoint):
        unloadable.append("no weights")
    if not state_of(checkpoint):
        unloadable.append(f"a half-written {_STATE}" if (checkpoint / _STATE).exists() else f"no {_STATE}")
    return Flaws(unloadable, absent_parts(checkpoint))


def is_being_written(checkpoint: Path) -> bool:
    """Tell whether a just-in-time save has begun here, perhaps over a whole checkpoint, and has not come to its end."""
    with suppress(OSError):
        began = (checkpoint / "checkpoint-is-incomplete.txt").stat().st_mtime
        return not (checkpoint / _STATE).exists() or began >= (checkpoint / _STATE).stat().st_mtime
    return False


def absent_parts(checkpoint: Path) -> list[str]:
    return [part for part, names in _PARTS.items() if not any(any(checkpoint.glob(name)) for name in names)]


def weight_files(checkpoint: Path) -> list[Path]:
    """Return the files that may hold weights, in any format."""
    files = _tensor_files(checkpoint)
    return [path for path in files if not path.relative_to(checkpoint).parts[0].startswith(_NOT_WEIGHTS)]


def shapes_in(file: Path) -> dict[str, Dimensions]:
    """Return the shape of each tensor in a safetensors file, from its header alone."""
    return {name: tuple(entry["shape"]) for name, entry in _header(file)[0].items()}


def _tensor_files(checkpoint: Path) -> list[Path]:
    paths = [*checkpoint.glob("*"), *checkpoint.glob("[!._]*/*")]
    return sorted(path for path in paths if path.suffix in _TENSOR_FILES and path.is_file())


def _header(file: Path) -> tuple[dict[str, Any], int]:
    """Return the entries of a safetensors file, and the size that they give it."""
    with file.open("rb") as content:
        length = int.from_bytes(content.read(8), "little")
        entries = dict(json.loads(content.read(min(length, _LONGEST_HEADER))))
    entries.pop("__metadata__", None)
    return entries, 8 + length + max((entry["data_offsets"][1] for entry in entries.values()), default=0)


def _is_cut_short(file: Path) -> bool:
    """Tell whether a file ends too early. torch writes an archive, whose table of contents comes last."""
    try:
        if file.suffix == ".safetensors":
            return _header(file)[1] > os.path.getsize(file)
        with file.open("rb") as content:
            return content.read(2) in (b"", b"P", b"PK", b"\0\0") and not zipfile.is_zipfile(content)
    except (ValueError, TypeError, LookupError):
        return True
    except OSError:
        return False


def _json(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}
