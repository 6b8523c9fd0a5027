"""A report for a terminal or a log."""

import textwrap
from collections import defaultdict

from hf_sentinel.messages import counted, listed, printable, shell_line
from hf_sentinel.report.data import (
    MAX_LISTED_ROWS,
    Check,
    Diagnosis,
    Example,
    Finding,
    ReportData,
    RunOutcome,
    SplitSummary,
)

STYLES = {
    "error": "1;31", "problem": "1;31", "warning": "1;33", "unchecked": "33",
    "ok": "32", "frame": "34", "dim": "2", "bold": "1", "plain": "0",
}  # fmt: skip
_BARS = " ▁▂▃▄▅▆▇█"


def paint(text: str, style: str, color: bool) -> str:
    return f"\x1b[{STYLES[style]}m{text}\x1b[0m" if color and text else text


def render(report: ReportData, *, color: bool = False, width: int = 120) -> str:
    page = _Page(color, max(width, 30))
    for finding in report.findings:
        page.finding(finding)
    if report.diagnosis:
        page.diagnosis(report.diagnosis)
    for check in report.machine:
        page.check(check)
    for summary in report.splits:
        page.split(summary)
    for note in [*report.notes, *unchecked(report)]:
        page.labelled("note: ", note, "dim")
    page.lines += map(printable, outcome_lines(report.outcome))
    if not report.diagnosis:
        page.labelled("", headline(report), "bold")
    return "\n".join(page.lines).strip()


def outcome_lines(outcome: RunOutcome | None) -> list[str]:
    return [f"learnt:  {outcome.learnt}", f"saved:   {outcome.saved}"] if outcome else []


def headline(report: ReportData) -> str:
    if report.diagnosis:
        return f"{report.diagnosis.verdict}: {blame(report.diagnosis)}"
    if report.machine and not report.splits:
        statuses = [check.status for check in report.machine]
        return (
            f"{counted(statuses.count('problem'), 'problem')}, {statuses.count('ok')} fine, "
            f"{statuses.count('unchecked')} could not be checked"
        )
    warnings = len(report.findings) - len(report.errors)
    checked, rows = sum(split.checked for split in report.splits), sum(split.rows for split in report.splits)
    unread = not (checked or report.errors or report.status) and (report.splits or report.gaps)
    text = counted(len(report.errors), "error") if report.errors else "no row was checked" if unread else "no errors"
    text += f", {counted(warnings, 'warning')}" if warnings else ""
    if checked:
        text += f" in {checked:,} of {counted(rows, 'row')}" if checked < rows else f" in {counted(rows, 'row')}"
    if report.status:
        text = f"the run {_STATUS[report.status]}: {text}"
    elif report.model and not unread:
        text += f", checked against {report.model}"
    return "; ".join([text, *report.gaps])


_STATUS = {
    "running": "is still running",
    "finished": "finished",
    "interrupted": "was interrupted",
    "stopped": "was stopped",
    "failed": "failed",
}


def blame(diagnosis: Diagnosis) -> str:
    """Say which rows are blamed, and at which step."""
    rows = ["?"] if diagnosis.unnumbered and diagnosis.rows else diagnosis.source_rows or diagnosis.rows
    names = [f"{diagnosis.split}[{row}]" for row in rows]
    text = listed(diagnosis.sources if diagnosis.sources and rows in ([], ["?"]) else names) or "no row is blamed"
    if diagnosis.column:
        text += f', column "{diagnosis.column}"'
    if diagnosis.position is not None:
        text += f", position {diagnosis.position}"
    if diagnosis.segment is not None:
        text += f" (packed segment {diagnosis.segment})"
    when = [f"step {diagnosis.step}" if diagnosis.step else "", diagnosis.phase or ""]
    rank = f"rank {diagnosis.rank}" if diagnosis.rank or (diagnosis.host and diagnosis.rank == 0) else ""
    when += [f"{rank} on {diagnosis.host}".strip() if diagnosis.host else rank]
    return f"{text} ({listed(filter(None, when))})" if any(when) else text


def location(finding: Finding, example: Example) -> str:
    names = [f"{key}: {value}" for key, value in example.ids.items()] + ([example.source] if example.source else [])
    row = example.row if example.source_row is None and not finding.unnumbered else example.source_row
    text = f"{finding.split}[{'?' if row is None else row}]" + (f" ({listed(names)})" if names else "")
    if row is None and example.source and finding.unnumbered:
        text = example.source + (f" ({listed(names[:-1])})" if example.ids else "")
    text += f', column "{finding.column}"' if finding.column else ""
    return f"{text}: {example.detail}" if example.detail else text


def row_list(finding: Finding, most: int) -> str:
    """List the finding's rows, in the user's numbers where those are known, and otherwise by their lines."""
    if finding.unnumbered:
        rest = max(finding.count, len(finding.sources)) > min(most, len(finding.sources)) > 0
        return listed(finding.sources[:most], most) + ", …" * rest
    rows = finding.source_rows or finding.rows
    count = len(rows) if len(rows) < MAX_LISTED_ROWS and rows != finding.rows else max(finding.count, len(rows))
    return listed(rows[:most], most) + (f", … ({count:,} in all)" if rows and count > most else "")


def unchecked(report: ReportData) -> list[str]:
    by_reason = defaultdict(list)
    for skipped in report.skipped_rules:
        by_reason[skipped.reason].append(skipped.rule)
    return [f"not checked, as {reason}: {listed(rules, 40)}" for reason, rules in by_reason.items()]


def split_facts(summary: SplitSummary) -> str:
    facts = [counted(summary.rows, "row")]
    if summary.column:
        facts.append(f'longest "{summary.column}" {summary.longest:,}')
        facts += [f"limit {summary.limit:,}"] if summary.limit else []
    facts += [f"{summary.padding:.0%} padding"] if summary.padding is not None else []
    facts += [f"{summary.supervised:.0%} supervised"] if summary.supervised is not None else []
    return ", ".join(facts)


class _Page:
    def __init__(self, color: bool, width: int) -> None:
        self.color, self.width = color, width
        self.lines: list[str] = []

    def labelled(self, label: str, text: str, style: str = "frame", *, wrap: bool = True) -> None:
        """Add a labelled text. Commands and code are not wrapped, so that they can be pasted."""
        indent = len(label) if label.startswith(" ") else min(len(label), 14)
        label = printable(label)
        if wrap:
            parts = textwrap.wrap(
                printable(text), self.width, initial_indent=" " * len(label), subsequent_indent=" " * indent,
                break_long_words=False, break_on_hyphens=False,
            ) or [""]  # fmt: skip
        else:
            parts = [" " * indent + printable(line) for line in text.split("\n")]
        if label:
            self.lines += [paint(label, style, self.color) + parts[0].lstrip(), *parts[1:]]
        else:
            self.lines += [paint(part, style, self.color) for part in parts]

    def finding(self, finding: Finding) -> None:
        self.labelled(f"{finding.severity}[{finding.rule}]: ", finding.message, finding.severity)
        for example in finding.examples[: 3 if finding.severity == "error" else 1]:
            self.labelled("  --> ", location(finding, example))
            if example.excerpt:
                self.excerpt(example, finding.severity)
        if rows := row_list(finding, 10):
            self.labelled("   = rows:  ", rows)
        if finding.suspects and not finding.unnumbered:
            self.labelled("   = among: ", listed(finding.suspects, 32))
        for index, item in enumerate(finding.evidence):
            self.labelled("   = shown: " if index == 0 else "   =        ", item)
        if finding.limit:
            self.labelled("   = limit: ", finding.limit)
        if finding.fix:
            self.labelled("   = fix:   ", finding.fix, wrap=False)
        self.lines.append("")

    def excerpt(self, example: Example, severity: str) -> None:
        from rich.cells import cell_len

        start, end = example.mark or (0, 0)
        before, fault, after = map(
            printable, (example.excerpt[:start], example.excerpt[start:end], example.excerpt[end:])
        )
        room = self.width - 6
        while cell_len(before) > room // 2:
            before = "…" + before[2:]
        while cell_len(before + fault + after) > room:
            if len(after) > 1:
                after = after[:-2] + "…"
            else:
                fault, after = fault[:-2] + "…", ""
        bar = paint("   |  ", "frame", self.color)
        self.lines.append(bar + before + fault + after)
        if fault:
            self.lines.append(bar + " " * cell_len(before) + paint("^" * cell_len(fault), severity, self.color))

    def diagnosis(self, diagnosis: Diagnosis) -> None:
        self.labelled(f"verdict[{diagnosis.verdict}]: ", blame(diagnosis), "error")
        self.labelled("   = cause:    ", diagnosis.cause)
        if diagnosis.failure:
            self.labelled("   = failure:  ", diagnosis.failure)
        for index, item in enumerate(diagnosis.evidence):
            self.labelled("   = evidence: " if index == 0 else "   =           ", item)
        if diagnosis.suspects and not diagnosis.unnumbered:
            self.labelled("   = suspects: ", listed(diagnosis.suspects, 32))
        if diagnosis.stack:
            self.labelled("   = stack:    ", textwrap.dedent(diagnosis.stack).strip(), wrap=False)
        if diagnosis.reproducer:
            self.labelled("   = reproduce: ", f"python {shell_word(diagnosis.reproducer)}", wrap=False)
        self.labelled("   = next:     ", diagnosis.next, wrap=False)
        self.lines.append("")

    def check(self, check: Check) -> None:
        status = "could not check" if check.status == "unchecked" else check.status
        self.labelled(f"{status}[{check.name}]: ", check.detail, check.status)
        if check.fix:
            self.labelled("   = fix: ", check.fix, wrap=False)

    def split(self, summary: SplitSummary) -> None:
        self.labelled(f"{summary.name}: ", split_facts(summary), "bold")
        if sum(count > 0 for count in summary.histogram) < 2 or self.width < 60:
            return
        peak = max(summary.histogram)
        bars = [_BARS[-(-8 * count // peak)] for count in summary.histogram]
        if summary.limit and (edge := -(-summary.limit // summary.bin_width)) <= len(bars):
            bars.insert(edge, paint("│", "error", self.color))
        self.lines.append(f"  lengths 1 {''.join(bars)} {len(summary.histogram) * summary.bin_width:,}")


def shell_word(path: object) -> str:
    return shell_line([str(path)])
