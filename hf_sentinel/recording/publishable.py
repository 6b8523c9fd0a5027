"""Says what may stay in an output folder that is published. Any file that is not named here counts as content."""

from collections.abc import Callable

import msgspec

from hf_sentinel.failure import Failure
from hf_sentinel.recording import formats, sources
from hf_sentinel.report import Report

WITHOUT_CONTENT = {
    formats.META, formats.STATUS, formats.STEPS, formats.HISTORY, formats.EVENTS, formats.SPIKES, formats.SKIPS,
    formats.EXIT, formats.FAULT, formats.TERMINATED, formats.STACKS, formats.SLURM, formats.PULSE, formats.HOSTS,
}  # fmt: skip
"""These files hold only row numbers, measurements, and the names of files and functions."""


def _report(stored: bytes) -> bytes:
    report = Report.from_json(stored)
    public = report.without_content()
    return stored if public == report and stored.strip() == report.to_json().encode() else public.to_json().encode()


def _ending(stored: bytes) -> bytes:
    ending = msgspec.json.decode(stored, type=formats.Ending)
    if failure := ending.failure:
        ending.failure = Failure(kind=failure.kind, type=failure.type, site=failure.site, hardware=failure.hardware)
    return msgspec.json.encode(ending)


_REDUCERS: dict[str, Callable[[bytes], bytes]] = {
    formats.REPORT: _report,
    formats.ENDING: _ending,
    formats.SOURCES: sources.without_datasets,
}


def is_reducible(name: str) -> bool:
    return name in _REDUCERS


def reduced(name: str, stored: bytes) -> bytes | None:
    """Return a file without its content, or None if it cannot be read and so might hold anything."""
    try:
        return _REDUCERS[name](stored)
    except ValueError:
        return None
