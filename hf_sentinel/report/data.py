"""The one result that the preflight, the guard and the diagnosis all return, as plain data."""

import copy
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias, TypeVar, Union

import msgspec

from hf_sentinel.messages import InputError, listed, unknown
from hf_sentinel.report.curves import Chart
from hf_sentinel.report.quotes import exception_unquoted, unquoted, without_exception

if TYPE_CHECKING:
    import numpy as np

SCHEMA = 1
MAX_LISTED_ROWS = 1000
_LEFT_OUT = "its details may quote the data, so they are only on the machine that ran it"

Rows: TypeAlias = Union[Sequence[int], "np.ndarray"]
T = TypeVar("T", bound="Example | Finding | Diagnosis")
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Severity = Literal["error", "warning"]
Verdict = Literal[
    "bad-sample", "bad-combination", "bad-update", "bad-setup", "out-of-memory", "not-reproduced", "inconclusive",
    "bad-machine", "preempted", "time-limit", "terminated",
]  # fmt: skip
INTERRUPTIONS: tuple[Verdict, ...] = ("preempted", "time-limit", "terminated")
"""A run with one of these verdicts was told to end, and nothing in it failed. Its status is "interrupted"."""


@dataclass(frozen=True, kw_only=True)
class Example:
    row: int | None
    """None where a batch cannot be traced to its rows; `source` then gives the position in the batch."""
    source_row: int | None = None
    """The same row in the dataset that the user gave."""
    excerpt: str = ""
    source: str | None = None
    ids: dict[str, str] = field(default_factory=dict)
    position: int | None = None
    detail: str = ""
    mark: tuple[int, int] | None = None
    """This span of `excerpt` is at fault."""
    quoted: str = ""
    """This part of `detail` is the user's data."""

    def without_data(self) -> Self:
        return replace(self, excerpt="", ids={}, mark=None, detail=unquoted(self.detail, self.quoted), quoted="")

    def rewritten(self, change: Callable[[str], str]) -> Self:
        ids = {name: change(value) for name, value in self.ids.items()}
        return replace(_changed(self, change, "excerpt", "detail", "quoted"), ids=ids)


@dataclass(frozen=True, kw_only=True)
class Finding:
    rule: str
    severity: Severity
    split: str | None = None
    column: str | None = None
    count: int = 0
    rows: list[int] = field(default_factory=list)
    source_rows: list[int] | None = None
    """The same rows in the dataset that the user gave. None where the way back is lost."""
    sources: list[str] = field(default_factory=list)
    """The `file:line` of the rows that were looked for and found. Where no number is printed, all are looked for."""
    examples: list[Example] = field(default_factory=list)
    message: str
    fix: str = ""
    limit: str | None = None
    step: int | None = None
    """The step is set where the finding is about one optimizer step."""
    suspects: list[int] = field(default_factory=list)
    """The rows of that step, for as long as none of them is proven to be the cause."""
    evidence: list[str] = field(default_factory=list)
    unnumbered: bool = False
    """Its numbers are a trainer's own and cannot be led back to the user's, so none of them is printed."""

    @cached_property
    def all_rows(self) -> Sequence[int]:
        """Return every row. `rows` has only the first of them, which are all that a stored report holds."""
        return self.rows

    @cached_property
    def all_source_rows(self) -> Sequence[int] | None:
        return self.source_rows

    def with_rows(self, rows: Rows, source_rows: Rows | None) -> Self:
        theirs = None if source_rows is None else list(map(int, source_rows[:MAX_LISTED_ROWS]))
        ours = list(map(int, rows[:MAX_LISTED_ROWS]))
        return _replaced(self, rows=ours, source_rows=theirs, all_rows=rows, all_source_rows=source_rows)

    def without_data(self) -> Self:
        hidden = _changed(self, unquoted, "message", "evidence")
        return _replaced(hidden, examples=[one.without_data() for one in self.examples])

    def rewritten(self, change: Callable[[str], str]) -> Self:
        changed = _changed(self, change, "message", "fix", "evidence")
        return _replaced(changed, examples=[one.rewritten(change) for one in self.examples])


@dataclass(kw_only=True)
class SkippedRule:
    rule: str
    reason: str


@dataclass(kw_only=True)
class SplitSummary:
    name: str
    rows: int
    checked: int
    goes_on: bool = False
    """The split is a stream that has more rows than were read ahead."""
    column: str | None = None
    """The column whose lengths are summarised."""
    bin_width: Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)] = 1
    histogram: list[Count] = field(default_factory=list)
    longest: int = 0
    limit: Count | None = None
    padding: float | None = None
    supervised: float | None = None


@dataclass(kw_only=True)
class Check:
    name: str
    status: Literal["ok", "problem", "unchecked"]
    detail: str
    fix: str = ""


@dataclass(frozen=True, kw_only=True)
class RunOutcome:
    """Says in two clauses what a finished run has come to."""

    learnt: str
    saved: str


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    verdict: Verdict
    split: str | None = None
    rows: list[int] = field(default_factory=list)
    source_rows: list[int] | None = None
    sources: list[str] = field(default_factory=list)
    suspects: list[int] = field(default_factory=list)
    step: int | None = None
    rank: int | None = 0
    """This rank failed first. None means that the records do not tell which one did."""
    host: str | None = None
    """In a job with several ranks, this is the machine that failed first, if that is known."""
    cause: str
    evidence: list[str] = field(default_factory=list)
    next: str = ""
    phase: str | None = None
    epoch: int | None = None
    column: str | None = None
    position: int | None = None
    segment: int | None = None
    failure: str | None = None
    stack: str | None = None
    device_lost: bool = False
    checkpoint: str | None = None
    reproducer: str | None = None
    probes: int = 0
    unnumbered: bool = False
    quoted: str = ""
    """This part of `cause` is the user's data."""

    def without_data(self) -> Self:
        return replace(
            _changed(self, unquoted, "evidence", "failure"), cause=unquoted(self.cause, self.quoted), quoted=""
        )


def _changed(part: T, change: Callable[[str], str], *names: str) -> T:
    """Return a copy in which `change` is applied to the named fields, each of which is a text or a list of texts."""
    texts = {name: getattr(part, name) for name in names if getattr(part, name)}
    changed = {name: change(it) if isinstance(it, str) else list(map(change, it)) for name, it in texts.items()}
    return _replaced(part, **changed)


def _replaced(part: T, **changes: object) -> T:
    """Return a changed copy. `dataclasses.replace` would lose the rows of a finding beyond those that it lists."""
    changed = copy.copy(part)
    vars(changed).update(changes)
    return changed


@dataclass(kw_only=True, repr=False)
class ReportData:
    """The data alone. `rendered.Report` adds the text and HTML forms."""

    findings: list[Finding] = field(default_factory=list)
    skipped_rules: list[SkippedRule] = field(default_factory=list)
    diagnosis: Diagnosis | None = None
    dataset: str | None = None
    """What row numbers index."""
    model: str | None = None
    status: Literal["running", "finished", "interrupted", "stopped", "failed"] | None = None
    """The state of the run, where the report is about one."""
    outcome: RunOutcome | None = None
    splits: list[SplitSummary] = field(default_factory=list)
    machine: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """What "no errors" does not cover. Each is a clause of the headline."""

    def __post_init__(self) -> None:
        # Not a field: it is drawn from the record, and never stored.
        self.chart: Chart | None = None

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def ok(self) -> bool:
        return not self.errors and self.diagnosis is None

    def bad_rows(self, split: str | None = None, *, source: bool = False) -> list[int]:
        """Return the sorted rows with an error. Name the split where the report covers several.

        With `source` they index the dataset that was passed to the trainer, not the one that it made of that.
        """
        blamed = self._blamed(source)
        known = {summary.name for summary in self.splits} | {name for name, _ in blamed}
        if split is None and len(known) > 1:
            raise InputError(f"the report covers several splits; name one of: {listed(sorted(known))}")
        if split is not None and self.splits and split not in known:
            raise unknown("split", split, known)
        if source and not self._leads_back(split):
            raise InputError("the way back to your dataset's rows is lost. Search it for the report's excerpts.")
        chosen = [rows for name, rows in blamed if split in (None, name) and rows is not None]
        return sorted({int(row) for rows in chosen for row in rows})

    def _leads_back(self, split: str | None) -> bool:
        return all(rows is not None for name, rows in self._blamed(True) if split in (None, name))

    def _blamed(self, source: bool) -> list[tuple[str, Sequence[int] | None]]:
        blamed = [(one.split, one.all_source_rows if source else one.all_rows) for one in self.errors if one.split]
        if (found := self.diagnosis) and found.split:
            blamed.append((found.split, found.source_rows if source else found.rows))
        return blamed

    def hide_excerpts(self) -> None:
        """Leave out the text of rows, which an exception may also have quoted."""
        self.findings = [finding.without_data() for finding in self.findings]
        self.diagnosis = self.diagnosis and self.diagnosis.without_data()
        self.rewrite(exception_unquoted)

    def without_content(self) -> Self:
        """Return a copy that may be published. An exception may hold data without quoting it, so its message goes."""
        public = copy.copy(self)
        public.hide_excerpts()
        public.rewrite(without_exception)
        public.findings = [
            _replaced(one, examples=[replace(e, detail="") for e in one.examples]) for one in public.findings
        ]
        if (found := public.diagnosis) and found.verdict not in INTERRUPTIONS:
            failure = found.failure and found.failure.partition(":")[0]
            public.diagnosis = replace(found, cause=_LEFT_OUT, evidence=[], stack=None, failure=failure)
        return public

    def rewrite(self, change: Callable[[str], str]) -> None:
        """Change each piece of text that is more than a name."""
        self.notes, self.gaps = list(map(change, self.notes)), list(map(change, self.gaps))
        self.skipped_rules = [replace(one, reason=change(one.reason)) for one in self.skipped_rules]
        self.machine = [replace(check, detail=change(check.detail)) for check in self.machine]
        self.findings = [finding.rewritten(change) for finding in self.findings]
        if self.diagnosis:
            self.diagnosis = _changed(self.diagnosis, change, "cause", "quoted", "next", "evidence", "failure", "stack")

    def to_dict(self) -> dict[str, Any]:
        return json.loads(self.to_json())

    def to_json(self) -> str:
        # Given the dataclass itself, msgspec would leave out each key that an older stored report did not have.
        return json.dumps({"schema": SCHEMA, "ok": self.ok, **msgspec.to_builtins(asdict(self))}, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            data = json.loads(text)  # msgspec refuses the lone surrogates of a file name that is not UTF-8.
            if (schema := msgspec.convert(data, dict).get("schema")) == SCHEMA:
                return msgspec.convert(data, cls)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise InputError(f"the report is damaged: {error}") from None
        raise InputError(f"the report has schema {schema!r}, not {SCHEMA}; upgrade hf-sentinel")
