import json
from pathlib import Path
from typing import Any

import click

from hf_sentinel.cli.common import dataset_options, inspection_of
from hf_sentinel.messages import counted, listed, printable


@click.command("clean")
@click.argument("dataset")
@click.option(
    "--output", "-o", required=True, type=click.Path(path_type=Path), help="Where the copy goes. It must not exist."
)
@click.option("--repair", is_flag=True, help="Truncate overlong inputs and mask padded labels, where that is safe.")
@dataset_options
def command(dataset: str, output: Path, repair: bool, strict: bool, **options: Any) -> None:
    """Write a copy of DATASET, in its own format, without the bad rows.

    What went, and why, is listed beside the copy, in OUTPUT.changes.jsonl.
    """
    from hf_sentinel.files import write_atomically
    from hf_sentinel.report.text import unchecked
    from hf_sentinel.scan.cleaning import plan_changes
    from hf_sentinel.scan.copying import check_output, write_copy

    check_output(dataset, output)
    inspection = inspection_of(dataset, options | {"scan_seconds": float("inf")})
    report = inspection.run()
    changes = plan_changes(inspection, report, repair=repair, strict=strict)
    write_copy(dataset, inspection.splits, changes, output)
    entries = []
    for summary in report.splits:
        change = changes[summary.name]
        for row in sorted(change.dropped | change.repaired.keys()):
            action = "dropped" if row in change.dropped else "repaired"
            entries.append(
                {
                    "split": summary.name,
                    "row": row,
                    "action": action,
                    "rules": change.reasons[row],
                    "source": change.sources.get(row),
                }
            )
        rules = sorted({rule for row in change.dropped for rule in change.reasons[row]})
        line = f"{summary.name}: kept {summary.rows - len(change.dropped):,} of {counted(summary.rows, 'row')}"
        line += f", repaired {len(change.repaired):,}" if change.repaired else ""
        click.echo(printable(line + (f", dropped {listed(sorted(change.dropped))} ({listed(rules)})" if rules else "")))
    changes_path = output.with_name(f"{output.name}.changes.jsonl")
    write_atomically(changes_path, "".join(json.dumps(entry) + "\n" for entry in entries).encode())
    for line in [
        *(f"note: {note}" for note in unchecked(report)),
        f"wrote {output}, and the list of changes to {changes_path}",
    ]:
        click.echo(printable(line))
