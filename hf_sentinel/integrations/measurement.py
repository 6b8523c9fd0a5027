"""The preflight as an `evaluate.Measurement`. It needs no download."""

from collections.abc import Sequence
from typing import Any

import datasets
import evaluate

from hf_sentinel import api

_IDS = datasets.Sequence(datasets.Value("int64"))


class PreflightMeasurement(evaluate.Measurement):
    """Finds rows that would crash or corrupt training.

    Give `input_ids`, and `attention_mask` and `labels` if there are any, to `add_batch` or `compute`.
    `compute` also takes the options of `hf_sentinel.preflight`, such as `model` and `vocab_size`.
    """

    def _info(self) -> evaluate.MeasurementInfo:
        description = "Finds out-of-vocabulary ids, overlong sequences and bad padding in tokenized data."
        return evaluate.MeasurementInfo(
            description=description, citation="", features=datasets.Features({"input_ids": _IDS})
        )

    def add_batch(self, **columns: Any) -> None:
        self._adopt(columns)
        super().add_batch(**{name: _listed(values) for name, values in columns.items() if values is not None})

    def add(self, **row: Any) -> None:
        self.add_batch(**{name: [value] for name, value in row.items() if value is not None})

    def compute(self, **arguments: Any) -> dict[str, Any] | None:
        columns = {
            name: arguments.pop(name)
            for name in ("input_ids", "attention_mask", "token_type_ids", "labels")
            if name in arguments
        }
        if columns:
            self.add_batch(**columns)
        return super().compute(**arguments)

    def _adopt(self, columns: dict[str, Any]) -> None:
        """evaluate wants its columns declared, and which are present is only known from the first batch."""
        if self.writer is None:
            present = {name: _listed(values) for name, values in columns.items() if values is not None}
            self.info.features = datasets.Dataset.from_dict(present).features
            for name, feature in self.info.features.items():
                if getattr(getattr(feature, "feature", None), "dtype", "").startswith(("int", "null")):
                    self.info.features[name] = _IDS

    def _compute(self, **arguments: Any) -> dict[str, Any]:
        columns = {name: list(arguments.pop(name)) for name in self.info.features}
        report = api.preflight([dict(zip(columns, row)) for row in zip(*columns.values())], **arguments)
        warnings = len(report.findings) - len(report.errors)
        return {
            "ok": report.ok,
            "errors": len(report.errors),
            "warnings": warnings,
            "bad_rows": report.bad_rows(),
            "report": report.to_dict(),
        }


def _listed(values: Any) -> Sequence[Any]:
    return [value.tolist() if hasattr(value, "tolist") else value for value in values]
