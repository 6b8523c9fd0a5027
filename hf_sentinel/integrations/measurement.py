"""The preflight as an `evaluate.Measurement`. It needs no download."""

import json
from pathlib import Path
from typing import Any

import datasets
import evaluate

from hf_sentinel import api
from hf_sentinel.messages import InputError, listed, unknown


class PreflightMeasurement(evaluate.Measurement):
    """Finds rows that would crash or corrupt training.

    Give `input_ids`, and any other columns that the model reads, to `add_batch` or `compute`.
    `compute` also takes the options of `hf_sentinel.preflight`, such as `model` and `vocab_size`.
    """

    def _info(self) -> evaluate.MeasurementInfo:
        # Rows are kept as JSON: typed columns would refuse, or round, the very values that are to be found.
        return evaluate.MeasurementInfo(
            description="Finds out-of-vocabulary ids, overlong sequences and bad padding in tokenized data.",
            citation="",
            features=datasets.Features({"row": datasets.Value("string")}),
        )

    def __init__(self, *args: Any, **options: Any) -> None:
        for method in (type(self).compute, type(self).add_batch, type(self).add):
            method.__doc__ = method.__doc__ or ""  # evaluate appends to these, and `python -OO` removes them.
        super().__init__(*args, **options)

    def add_batch(self, **columns: Any) -> None:
        """Add rows, given as one list, array or tensor for each column."""
        columns = {name: values for name, values in columns.items() if values is not None}
        if len({len(values) for values in columns.values()}) > 1:
            sizes = listed(f"{name} has {len(values):,}" for name, values in columns.items())
            raise InputError(f"every column needs the same number of rows, but {sizes}")
        rows = (dict(zip(columns, row)) for row in zip(*columns.values()))
        super().add_batch(row=[json.dumps(row, default=_plain) for row in rows])

    def add(self, **row: Any) -> None:
        """Add one row."""
        super().add_batch(row=[json.dumps(row, default=_plain)])

    def compute(self, **arguments: Any) -> dict[str, Any] | None:
        """Check the rows added so far, and any given here. Gives ok, errors, warnings, bad_rows and report."""
        known = api.preflight.__kwdefaults__ or {}
        options = {name: value for name, value in arguments.items() if name in known}
        columns = {name: value for name, value in arguments.items() if name not in known and value is not None}
        for name, value in columns.items():
            if isinstance(value, str) or not hasattr(value, "__len__"):
                raise TypeError(str(unknown("option", name, known)))
        if columns:
            self.add_batch(**columns)
        if self.writer is None and self.num_process == 1:
            raise InputError("there are no rows to check. Give input_ids to compute or add_batch.")
        return super().compute(**options)

    def _compute(self, *, row: list[str], **options: Any) -> dict[str, Any]:
        try:
            report = api.preflight(list(map(json.loads, row)), **options)
        except Exception:
            self._discard()
            raise
        return {
            "ok": report.ok,
            "errors": len(report.errors),
            "warnings": len(report.findings) - len(report.errors),
            "bad_rows": report.bad_rows(),
            "report": report.to_dict(),
        }

    def _discard(self) -> None:
        """evaluate cleans up only after a success, and would leave the rows on disk and locked."""
        for lock, path in zip(self.filelocks or (), self.file_paths or ()):
            Path(path).unlink(missing_ok=True)
            lock.release()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
