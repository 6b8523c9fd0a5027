"""The options of a watched run."""

import difflib
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

from hf_sentinel import settings
from hf_sentinel.messages import InputError, log, unknown
from hf_sentinel.preflighting.options import DEFAULT_SCAN_SECONDS, Options
from hf_sentinel.recording.recorder import DEFAULT_RECORD_BYTES
from hf_sentinel.rules.rows.non_finite_gradient import NonFiniteGradient
from hf_sentinel.rules.rows.spike import Spike

_CHOICES = {"on_bad_row": ("stop", "skip", "warn"), "on_spike": ("warn", "skip"), "record": ("batches", "ids")}
_OTHER_VARIABLES = (
    "cache",
    "disable",
    "verbosity",
    "job",
    "job_elsewhere",
    "task",
    "vocab_size",
    "max_length",
    "num_labels",
    "trust_remote_code",
)
_PARSERS: dict[str, Callable[[str], object]] = {
    "preflight": settings.switch, "guard": settings.switch, "diagnose": settings.switch, "excerpts": settings.switch,
    "ignore": settings.names, "max_skipped": int, "snapshot_steps": int, "record_bytes": int, "scan_seconds": float,
    "skip_rows": lambda text: list(map(int, settings.names(text))),
}  # fmt: skip
_SMALLEST_RECORD = 1 << 16


@dataclass(kw_only=True, frozen=True)
class Config:
    on_bad_row: str = "stop"
    preflight: bool = True
    guard: bool = True
    diagnose: bool = True
    ignore: tuple[str, ...] = ()
    id_column: str | None = None
    run_dir: str | os.PathLike[str] | None = None
    max_skipped: int | None = None
    snapshot_steps: int | None = None
    record: str = "batches"
    record_bytes: int = DEFAULT_RECORD_BYTES
    excerpts: bool = True
    scan_seconds: float = DEFAULT_SCAN_SECONDS
    skip_rows: tuple[int, ...] = ()
    on_spike: str = "warn"

    @classmethod
    def resolve(cls, given: Mapping[str, object]) -> "Config":
        defaults: dict[str, Any] = {field.name: field.default for field in fields(cls)}
        for name in given.keys() - defaults.keys():
            raise TypeError(str(unknown("option", name, defaults)))
        _warn_of_mistyped_variables([*defaults, *_OTHER_VARIABLES])
        values: dict[str, Any] = {
            name: settings.option(name, given.get(name), default, _PARSERS.get(name, str))
            for name, default in defaults.items()
        }
        values["ignore"] = settings.names(values["ignore"])
        values["skip_rows"] = _row_numbers(values["skip_rows"])
        values["excerpts"] = values["excerpts"] and values["record"] != "ids"
        return cls(**values)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise unknown(name, str(getattr(self, name)), choices)
        for name, least in (
            ("max_skipped", 0),
            ("snapshot_steps", 0),
            ("record_bytes", _SMALLEST_RECORD),
            ("scan_seconds", 0),
        ):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and value >= least):
                raise InputError(f"{name} must be a number of at least {least}, not {value!r}")
        if 0 < (self.max_skipped or 0) < 1:
            raise InputError(f"max_skipped is a number of rows and not a share, so it cannot be {self.max_skipped}")
        if self.on_spike == "skip" and (blind := {Spike().name, NonFiniteGradient().name} & set(self.ignore)):
            raise InputError(f'on_spike="skip" needs the check {min(blind)}. Take it out of ignore.')
        self.options()  # Refuses a mistyped rule now, not when training starts.

    def options(self, tokenizer: object = None) -> Options:
        return Options(
            tokenizer=tokenizer,
            ignore=self.ignore,
            id_column=self.id_column,
            scan_seconds=self.scan_seconds,
            excerpts=self.excerpts,
        )


def _row_numbers(given: Iterable[Any]) -> tuple[int, ...]:
    with suppress(TypeError):
        rows = list(given)
        numbers = sorted(set(map(operator.index, rows)))
        if min(numbers, default=0) >= 0 and not any(isinstance(row, bool) for row in rows):
            return tuple(numbers)
    raise InputError(f"skip_rows must be a list of row numbers, counted from 0, not {str(given)[:80]}")


def _warn_of_mistyped_variables(names: list[str]) -> None:
    known = [f"HF_SENTINEL_{name.upper()}" for name in names]
    for variable in os.environ:
        if variable.startswith("HF_SENTINEL_") and variable not in known:
            log.warning(
                "%s is not an option. Did you mean %s?", variable, difflib.get_close_matches(variable, known, 1, 0)[0]
            )
