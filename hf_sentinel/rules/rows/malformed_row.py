"""A row cannot be read at all.

Its line in the file does not parse, its image or audio cannot be decoded, or your `__getitem__` or transform raises on
it.

Fix: correct or remove the row. `hf-sentinel clean` writes a copy of the file without it. If the dataset is a
`DatasetDict` or a DataFrame, pass one `Dataset` instead.
"""

from collections import UserDict
from collections.abc import Iterable

import numpy as np

from hf_sentinel.data.layouts import OTHER_FORMAT
from hf_sentinel.data.media import NOT_RGB, UNDECODABLE
from hf_sentinel.report.fixes import Code, Words
from hf_sentinel.rules.kit import CONVERT_IMAGES, HELD_OUT, Advice, Chunk, Contract, Hit, Remark, RowRule, Seen

_KINDS = {
    OTHER_FORMAT: Advice(
        OTHER_FORMAT, Words("convert these rows to the format of the others, or train on each by itself")
    ),
    UNDECODABLE: Advice(
        "a file that cannot be decoded", Words("fetch or save these files again", ", or else drop their rows")
    ),
    NOT_RGB: Advice("an image that is not RGB, on which the transform fails", CONVERT_IMAGES),
}


class MalformedRow(RowRule):
    """The row keeps its number, and the scan goes on.

    A line is also malformed if it is not an object, has too many fields, or holds a list that numpy shortened with
    `...`.
    """

    severity = "error"
    explains_all = True
    judges_text = True

    def columns(self, chunk: Chunk, contract: Contract) -> Iterable[str]:
        return [] if chunk.collated else [""]

    def check(self, column: str, chunk: Chunk, contract: Contract) -> Iterable[Hit]:
        kinds = {row: Remark.of(why).kind for row, why in sorted(chunk.malformed.items())}
        return [
            Hit(np.array([row for row in kinds if kinds[row] == kind]), variant=kind)
            for kind in dict.fromkeys(kinds.values())
        ]

    def detail(self, column: str, row: int, position: int | None, chunk: Chunk, contract: Contract) -> str:
        return chunk.malformed[row]

    def advise(self, seen: Seen, contract: Contract) -> Advice:
        return _KINDS.get(seen.variant) or Advice(
            "content that cannot be read", Words("correct or remove these rows; `hf-sentinel clean` does it for files")
        )

    def for_a_table(self, split: str, dataset: object, why: str) -> Advice | None:
        """Word the finding for a dataset of which no row can be read, if that is because it is indexed by name."""
        way = _way_to_rows(dataset)
        return Advice(f'no row of "{split}" can be read: {why}', Code(way)) if way else None


def _way_to_rows(given: object) -> str | None:
    """Return Python that makes rows of the container, or None for a class of the user's, which may only fail ahead."""
    kind, library = type(given).__name__, type(given).__module__.partition(".")[0]
    if (library, kind) == ("pandas", "DataFrame"):
        return "import datasets; dataset = datasets.Dataset.from_pandas(dataset, preserve_index=False)"
    if library not in ("builtins", "datasets", "transformers") or not isinstance(given, dict | UserDict):
        return None
    if not (given and all(isinstance(key, str) for key in given)):
        return None
    if kind.endswith("DatasetDict"):
        names = sorted(given, key=lambda name: (name != "train", "train" not in name, name.startswith(HELD_OUT)))
        return f'dataset = dataset["{names[0]}"]'
    return "import datasets; dataset = datasets.Dataset.from_dict(dict(dataset))"
