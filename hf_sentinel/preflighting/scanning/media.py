"""Decodes every image and audio file of a stored split."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from hf_sentinel.checking.tally import Totals
from hf_sentinel.data.base import RowFields, Split
from hf_sentinel.data.media import NoDecoder, kind_of_file, why_undecodable
from hf_sentinel.data.ragged import Ragged
from hf_sentinel.guard.judging import Guard
from hf_sentinel.preflighting.scanning.parallel import in_threads
from hf_sentinel.preflighting.scanning.progress import ProgressBar
from hf_sentinel.ranks import Ranks
from hf_sentinel.rules.chunk import Chunk

_TELLING = ("image", "img", "photo", "picture", "audio", "wav", "path", "file")
_ROWS_PER_JOB = 16
_FEATURES = {"Image": ("pixel_values", (3, 8, 8)), "Audio": ("input_values", (8,))}


@dataclass
class Media:
    """Holds the columns of a split that hold files."""

    split: Split
    kinds: dict[str, str]
    folders: dict[str, Path] = field(default_factory=dict)
    """Each column of plain paths maps to the folder that they start from."""
    gaps: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, split: Split, kept: Collection[str] | None = None) -> "Media":
        """Find the columns of files. A column of text counts if its first row names a file that exists."""
        names = [name for name in split.columns if kept is None or name in kept]
        media = cls(split, {name: kind for name in names if (kind := split.shards[0].media.get(name))})
        others = [name for name in names if name not in media.kinds and any(w in str(name).lower() for w in _TELLING)]
        first = split.peek(others) if others and not split.runs_user_code else None
        for name, value in first.record(0).items() if first else ():
            path = value[0] if isinstance(value, list) and value else value
            if name in others and (kind := kind_of_file(path)):
                for folder in (Path(), *(file.parent for file in split.files[:1])):
                    if os.path.isfile(folder / path):
                        media.kinds[name], media.folders[name] = kind, folder
        return media

    def stand_ins(self, rows: int) -> dict[str, Ragged]:
        """Return columns like those that a processor will make of the files, from which the task can be told."""
        shapes = dict(_FEATURES[kind] for kind in self.kinds.values())
        return {name: Ragged.from_array(np.zeros((rows, *shape), np.float32)) for name, shape in shapes.items()}

    def decode(self, name: str, guard: Guard, totals: Totals, ranks: Ranks) -> int:
        """Add the rows that fail to `totals`, and return the number of rows read. Every rank must call this."""
        shares = ranks.each(partial(self._decode_share, name, guard, *ranks.share))
        for found, _, gaps in shares:
            totals.merge(found)
            self.gaps |= gaps
        return sum(done for _, done, _ in shares)

    def _decode_share(self, name: str, guard: Guard, share: int, shares: int) -> tuple[Totals, int, set[str]]:
        """Decode one rank's files in threads, since decoders release the GIL."""
        totals, done = Totals(), 0
        results = in_threads(islice(self._jobs(), share, None, shares), shares)
        with closing(results), closing(ProgressBar(f"the files of {name}", self.split.length, share == 0)) as progress:
            for numbers, reasons in results:
                progress.advance(len(numbers) * shares)
                done += len(numbers)
                chunk = Chunk({}, malformed=reasons)
                hits = guard.checker.check(chunk) if reasons else []
                totals.add(0, numbers, hits, chunk, guard.checker.contract, lambda example, *_: example)
        return totals.describe(), done, self.gaps

    def _jobs(self) -> Iterator[Callable[[], tuple[np.ndarray, dict[int, str]]]]:
        for piece, numbers in self.split.numbered(list(self.kinds)):
            records = piece.records()
            for start in range(0, piece.size, _ROWS_PER_JOB):
                rows = slice(start, start + _ROWS_PER_JOB)
                yield partial(self._decode_rows, numbers[rows], records[rows])

    def _decode_rows(self, numbers: np.ndarray, records: list[RowFields]) -> tuple[np.ndarray, dict[int, str]]:
        reasons = {}
        for row, record in enumerate(records):
            for column in self.kinds:
                value = record.get(column)
                for file in value if isinstance(value, list) else [value]:
                    if file and (reason := self._decode(column, file)):
                        reasons[row] = reason
        return numbers, reasons

    def _decode(self, column: str, file: object) -> str | None:
        path, content = (file.get("path"), file.get("bytes")) if isinstance(file, Mapping) else (file, None)
        if content is None and "://" in str(path):
            self.gaps.add(f'the remote files in "{column}" were not decoded')
            return None
        try:
            place = str(self.folders[column] / str(path)) if column in self.folders else path
            return why_undecodable(self.kinds[column], place, content)  # type: ignore[arg-type]
        except NoDecoder as needed:
            self.gaps.add(f'files in "{column}" were not decoded, for lack of {needed}')
            return None
