"""Marked content, and searching folders for it in each encoding that Sentinel writes."""

import re
from pathlib import Path

import msgspec
import numpy as np
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects

EMAIL, CORPUS, KEY = "marked.person@example.org", "a marked line of the corpus", "MarkedKey0123456789"
TOKENS = [71, 43, 88, 37, 64, 59, 82, 46]


def _forms(mark):
    if isinstance(mark, str):
        return [re.escape(mark.encode()), re.escape(mark.encode("utf-32-le"))]
    packed = [np.array(mark, kind).tobytes() for kind in ("i1", "i2", "i4", "i8")] + [msgspec.msgpack.encode(mark)[1:]]
    pickled = b"".join(b"K" + bytes([token]) for token in mark)
    return [*map(re.escape, [*packed, pickled]), rb"[\s,w\"]+".join(b"%d" % token for token in mark[:4])]


def holding(files, *marks):
    """The names of those files that hold any of the marks. A mark is a string or a list of token ids."""
    pattern = re.compile(b"|".join(form for mark in marks for form in _forms(mark)))
    return sorted(path.name for path in files if pattern.search(path.read_bytes()))


def files_in(folder):
    """Trainer itself stores its arguments with each checkpoint."""
    return [path for path in Path(folder).rglob("*") if path.is_file() and path.name != "training_args.bin"]


def uploaded_from(folder):
    """The files that `upload_folder` would take now."""
    files = files_in(folder)
    return list(
        filter_repo_objects(
            files, ignore_patterns=DEFAULT_IGNORE_PATTERNS, key=lambda path: str(path.relative_to(folder))
        )
    )


def pushed_from(folder):
    """The files that Trainer's `push_to_hub` would upload now."""
    return [
        path for path in uploaded_from(folder) if not path.relative_to(folder).parts[0].startswith(("_", "checkpoint-"))
    ]
