"""Hunting a failure that comes and goes."""

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from hf_sentinel.diagnosis.first_crash import first_crashes
from hf_sentinel.messages import InputError, listed, log
from hf_sentinel.recording.folder import records_of
from hf_sentinel.supervisor.child import Termination, end_what_was_left, run_once
from hf_sentinel.supervisor.job import Job, Plan


@dataclass
class FailureCounts:
    runs: int = 0
    failures: dict[str, list[int | None]] = field(default_factory=lambda: defaultdict(list))
    """The step of each failure, by signature."""

    @property
    def failed(self) -> int:
        return sum(map(len, self.failures.values()))

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval, which stays honest for few runs and for no failures."""
        z, runs = 1.96, max(self.runs, 1)
        centre = (self.failed + z * z / 2) / (runs + z * z)
        half = z * math.sqrt(self.failed * (runs - self.failed) / runs + z * z / 4) / (runs + z * z)
        return max(centre - half, 0), min(centre + half, 1)

    def __str__(self) -> str:
        low, high = self.interval
        lines = [f"{self.failed} of {self.runs} runs failed (95% confidence interval {low:.0%} to {high:.0%})"]
        for signature, steps in sorted(self.failures.items(), key=lambda item: -len(item[1])):
            known = [step for step in steps if step]
            lines.append(f"  {len(steps)} × {signature}" + (f", at step {listed(known)}" if known else ""))
        return "\n".join(lines)


def repeat(command: list[str], times: int, hang_timeout: float | None) -> FailureCounts:
    tally = FailureCounts()
    with Job.new() as job:
        for number in range(1, times + 1):
            log.info("run %d of %d", number, times)
            outcome = run_once(job, Plan(command=command, prints_reports=False), hang_timeout=hang_timeout)
            if outcome.interrupted:
                break
            tally.runs += 1
            if failure := _signature(outcome):
                tally.failures[failure[0]].append(failure[1])
            if failure and number < times:
                end_what_was_left(outcome)
    return tally


def _signature(outcome: Termination) -> tuple[str, int | None] | None:
    with suppress(InputError, IndexError):
        crash = first_crashes(records := records_of(outcome.attempts[-1].attempt))[0]
        if outcome.failed or not (crash.raised or any(one.has_finished for one in records)):
            where = f" at {crash.failure.site}" if crash.failure.site else ""
            return f"{crash.failure.type} in the {crash.record.status.phase} phase{where}", crash.record.status.step
    clue = next(iter(outcome.exit.asserts), outcome.last_error)
    return (outcome.exit.description + (f" ({clue})" if clue else ""), None) if outcome.failed else None
