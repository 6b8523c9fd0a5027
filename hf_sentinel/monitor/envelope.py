"""A batch on its way from the collator to its step, with the rows that it came from."""

from collections import UserDict
from contextlib import suppress
from typing import Literal, NoReturn

import numpy as np
import torch
from msgspec import Struct
from torch._utils import ExceptionWrapper
from torch.utils.data import get_worker_info

from hf_sentinel.data.columns import IGNORED
from hf_sentinel.data.media import file_behind
from hf_sentinel.probe.step import Batch
from hf_sentinel.recording.rows import RowEncoder
from hf_sentinel.report import Finding
from hf_sentinel.scan.doubts import Doubt

Stage = Literal["collator", "dataset"]


class Envelope(Struct, eq=False):
    """DataLoader passes it on unopened, since it is neither a mapping nor a sequence."""

    batch: Batch = None
    """If the dataset failed, any rows that could be read, with None for the others."""
    indices: list[int] | None = None
    """Into the loader's dataset."""
    ids: list[int] | None = None
    """The user's numbers for the same rows."""
    size: int = 0
    labels: int = 0
    """How many values the loss is the mean of, as far as that can be told."""
    rows: bytes | None = None
    """Encoded before collation, since collators change rows in place."""
    rows_exact: bool = False
    collated: bytes | None = None
    exact: bool = False
    """The record holds the batch whole."""
    error: Exception | ExceptionWrapper | None = None
    failed: Literal["", "collator", "dataset"] = ""
    unreadable: list[int] | None = None
    file: str | None = None
    """See `formats.Batch`."""
    epoch: int = 0
    number: int = 0
    """In the record."""
    findings: list[Finding] | None = None
    doubts: list[Doubt] | None = None
    skipped: dict[int, str] | None = None
    true_labels: torch.Tensor | None = None
    weightless: bool = False

    def pin_memory(self) -> "Envelope":
        self.batch = torch.utils.data._utils.pin_memory.pin_memory(self.batch)
        return self

    def count_labels(self) -> None:
        """While they are on the host. Where they are not class or token numbers, each row counts as one."""
        labels = self.batch.get("labels") if isinstance(self.batch, dict | UserDict) else None
        self.labels = self.size
        if isinstance(labels, torch.Tensor) and labels.dtype is torch.int64:
            with suppress(TypeError, RuntimeError):  # A sparse tensor, or one that is on a device already.
                self.labels = int(np.count_nonzero(labels.numpy() != IGNORED))

    def note_rows(self, rows: object, encoder: RowEncoder) -> None:
        if isinstance(rows, list) and rows:
            self.size, self.rows = len(rows), encoder.encode(rows)
            self.rows_exact = bool(self.rows) and encoder.exact and type(rows[0]) in (dict, list, tuple)

    def fail(self, stage: Stage, error: Exception) -> None:
        worker = get_worker_info()
        self.failed, self.file = stage, file_behind(error)
        self.error = ExceptionWrapper(where=f"in DataLoader worker process {worker.id}") if worker else error

    def opened(self) -> Batch:
        """What the loader would have yielded, or raised."""
        if self.failed:
            self.reraise()
        return self.batch

    def reraise(self) -> NoReturn:
        error, self.error = self.error, None
        if isinstance(error, ExceptionWrapper):
            error.reraise()
        assert error
        raise error
