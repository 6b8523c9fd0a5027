"""Follows a run across its resumes, to the attempts that led up to one and the steps that each contributed."""

import math
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hf_sentinel.messages import InputError
from hf_sentinel.recording.folder import RunFolder, records_of
from hf_sentinel.recording.formats import RecordedSpike, Skipped
from hf_sentinel.recording.record import Record

_RANKS_IN_A_CURVE = 8
"""A spike may show on any rank. Without one, more ranks would only make a curve smoother, and slow to read."""


class Stretch(NamedTuple):
    records: list[Record]
    last_step: float
    """What the attempt did after this step was thrown away by a resume."""

    @property
    def spikes(self) -> list[RecordedSpike]:
        found = {step: spike for record in self.records for step, spike in record.spikes.items()}
        return [spike for step, spike in sorted(found.items()) if step <= self.last_step]

    @property
    def skips(self) -> list[Skipped]:
        """Return each skip once, although connected ranks each record all of them."""
        found = {repr(skip): skip for record in self.records for skip in record.skips}
        return [skip for skip in found.values() if skip.step <= self.last_step]


def lineage(attempt: Path) -> list[Stretch]:
    """Return the attempts that this one resumes, oldest first, and then the attempt itself."""
    stretches = [Stretch(records_of(attempt), math.inf)]
    for earlier in reversed([path for path in RunFolder(attempt.parent).attempts() if path.name < attempt.name]):
        meta = stretches[0].records[0].meta
        if not meta.resumed_from:
            break
        with suppress(InputError):
            records = records_of(earlier)
            written = records[0].written_checkpoints.get(meta.first_step, "")
            if Path(written).name == Path(meta.resumed_from).name:
                stretches.insert(0, Stretch(records, meta.first_step))
    return stretches


def history(stretches: list[Stretch]) -> dict[int, tuple[float, float]]:
    """Return each step's loss and gradient norm, as the mean over the ranks. An unknown value is NaN."""
    points = defaultdict(list)
    for stretch in stretches:
        for record in stretch.records if stretch.spikes else stretch.records[:_RANKS_IN_A_CURVE]:
            for step, (loss, norm) in record.history.items():
                if step <= stretch.last_step:
                    points[step].append((math.nan if loss is None else loss, math.nan if norm is None else norm))
    return {
        step: (sum(loss for loss, _ in ranks) / len(ranks), sum(norm for _, norm in ranks) / len(ranks))
        for step, ranks in sorted(points.items())
    }
