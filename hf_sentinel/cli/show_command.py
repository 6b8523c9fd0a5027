from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from hf_sentinel.cli.common import dataset_options, inspection_of, terminal
from hf_sentinel.messages import InputError, first_line, listed, printable

_MOST_CULPRITS = 5


@click.command("show")
@click.argument("source", metavar="DATASET|OUTPUT_DIR")
@click.argument("row", type=click.IntRange(0), required=False)
@dataset_options
@click.option("--all", "whole", is_flag=True, help="Show every token of a long row.")
def command(source: str, row: int | None, whole: bool, strict: bool, **options: Any) -> None:
    """Show a ROW of DATASET, or the culprit of the run in OUTPUT_DIR, token by token."""
    if row is None:
        _show_culprits(Path(source), whole)
        raise click.exceptions.Exit(1)
    raise click.exceptions.Exit(int(_show_row(source, row, options, whole, strict)))


def _show_row(dataset: str, row: int, options: dict[str, Any], whole: bool, strict: bool) -> bool:
    from hf_sentinel.scan.columns import rows_chunk

    inspection = inspection_of(dataset, options)
    if len(inspection.splits) > 1 and "train" not in inspection.splits:
        raise InputError(f"{dataset} has several splits. Name one with --split: {listed(inspection.splits)}.")
    name = "train" if "train" in inspection.splits else next(iter(inspection.splits))
    roles, contract = inspection.roles(name), inspection.contract
    piece, index = inspection.splits[name].find(row, list(roles.values()))
    record = piece.record(index)
    chunk = rows_chunk([record], roles)
    chunk.malformed = {0: piece.malformed[index]} if index in piece.malformed else {}
    # What only matters in a share of a whole split says nothing of one row.
    hits = [
        found
        for found in inspection.guard.checker.check(chunk)
        if found.rule.worth_reporting({found.hit.variant: 1}, 2)
    ]
    faults, lines = [], []
    for found in hits:
        position = None if found.hit.positions is None else int(found.hit.positions[0])
        faults.append((found.rule.name, found.column, position))
        detail = found.rule.detail(found.column, 0, position, chunk, contract)
        where = ": ".join(filter(None, [roles.get(found.column), detail]))
        lines.append(("error" if found.is_error else "warning", found.rule.name, where))
    title = f"{name}[{row}]" + (f" ({source})" if (source := piece.source(index)) else "")
    _print(title, record, roles, contract, inspection.vocabulary, faults, lines, whole)
    return any(found.is_error or strict for found in hits)


def _show_culprits(folder: Path, whole: bool) -> None:
    from hf_sentinel.contract import Contract
    from hf_sentinel.contract.vocabulary import Vocabulary
    from hf_sentinel.diagnosis.post_mortem import examine
    from hf_sentinel.diagnosis.without_replay import recorded_rows
    from hf_sentinel.recording import formats
    from hf_sentinel.recording.folder import attempt_at, records_of
    from hf_sentinel.scan.columns import roles_of

    try:
        attempt = attempt_at(folder)
    except InputError as error:
        raise InputError(f"{error} For a dataset, add the number of a ROW.") from None
    report = examine(attempt)
    blamed = [(finding.split, row) for finding in report.errors for row in finding.rows]
    blamed += [(report.diagnosis.split, row) for row in report.diagnosis.rows] if report.diagnosis else []
    if not blamed:
        raise InputError(f"the run in {folder} has no culprit. `hf-sentinel diagnose` says how it ended.")
    records, shown = records_of(attempt), 0
    for split, row in list(dict.fromkeys(blamed))[:_MOST_CULPRITS]:
        holders = [
            (r, b) for r in records for b in r.batches.values() if b.split == split and row in (b.ids or ()) and b.rows
        ]
        if not holders:
            continue
        record, batch = holders[-1]
        stored = dict(zip(batch.ids or (), recorded_rows(batch))).get(row, {})
        stored = stored if isinstance(stored, dict) else dict(enumerate(stored))
        contract, tokenizer = record.contract or Contract(), record.shared(formats.VOCABULARY)
        findings = [finding for finding in report.errors if finding.split == split and row in finding.rows]
        roles = roles_of(
            list(stored), chosen={}, extra=[*contract.depths, *(finding.column or "" for finding in findings)]
        )
        role_of = {name: role for role, name in roles.items()}
        examples = [(finding, example) for finding in findings for example in finding.examples if example.row == row]
        faults = [
            (finding.rule, role_of.get(finding.column or "", ""), example.position) for finding, example in examples
        ]
        lines = [(finding.severity, finding.rule, finding.message) for finding in findings]
        _print(
            f"{split}[{row}]",
            stored,
            roles,
            contract,
            Vocabulary.at(tokenizer) if tokenizer.exists() else None,
            faults,
            lines,
            whole,
        )
        shown += 1
    if not shown:
        raise InputError(
            f"the record does not hold the content of these rows. Use: hf-sentinel show DATASET {blamed[0][1]}"
        )


def _print(
    title: str,
    record: Mapping[str, Any],
    roles: Any,
    contract: Any,
    vocabulary: Any,
    faults: Any,
    lines: list[Any],
    whole: bool,
) -> None:
    import numpy as np

    from hf_sentinel.report import tokens
    from hf_sentinel.report.text import paint
    from hf_sentinel.scan.examples import plain
    from hf_sentinel.scan.row_view import row_grids

    style = terminal()
    out = [paint(printable(title), "bold", style["color"])]
    out += [
        paint(f"{severity}[{rule}]", severity, style["color"]) + printable(f": {text}" if text else "")
        for severity, rule, text in lines
    ]
    grids = row_grids(record, roles, contract, vocabulary, faults)
    in_grids = {roles[role] for grid in grids for role in grid.columns}
    for name, value in record.items():
        if name not in in_grids:
            value = plain(value)
            summary = (
                f"shape {value.shape}"
                if isinstance(value, np.ndarray)
                else repr(value[:50] if isinstance(value, list) else value)
            )
            out.append(f"{printable(str(name))}: {first_line(summary, 100_000 if whole else 400)}")
    out += ["", *(tokens.render(grid, whole=whole, **style) for grid in grids)]
    click.echo("\n".join(out).rstrip(), color=True)
