"""Defines `hf-sentinel show`."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from hf_sentinel import settings
from hf_sentinel.cli.output import emit_page, format_option, terminal
from hf_sentinel.cli.scan_options import dataset_options, plan_of
from hf_sentinel.messages import InputError, counted, listed, log, printable

if TYPE_CHECKING:
    from hf_sentinel.show.steps import RecordedStep


@click.command("show")
@click.argument("source", metavar="DATASET|OUTPUT_DIR")
@click.argument("row", type=click.IntRange(0), required=False)
@dataset_options
@click.option("--step", type=click.IntRange(1), metavar="N", help="List the rows of this step of the run.")
@click.option("--all", "whole", is_flag=True, help="Show every token of a long row.")
@format_option
def command(
    source: str,
    row: int | None,
    step: int | None,
    whole: bool,
    strict: bool,
    form: str,
    excerpts: bool | None,
    **options: object,
) -> None:
    """Show a ROW of DATASET, or the culprit of the run in OUTPUT_DIR, token by token."""
    from hf_sentinel.report import html, tokens

    quotes = settings.excerpts(excerpts)
    facts: dict[str, object] = {}
    heading: list[str] = []
    if row is None:
        _refuse_options(options)
    if step is not None:
        if row is not None:
            raise InputError("--step lists the rows of a run's step, so give an OUTPUT_DIR and no ROW")
        from hf_sentinel.recording.folder import attempt_at
        from hf_sentinel.show.steps import RecordedStep

        recorded = RecordedStep.of(attempt_at(Path(source)), step)
        views, quotes = recorded.rows(tokens=whole), quotes and (recorded.excerpts or bool(excerpts))
        facts, heading = _about(recorded, len(views))
        if whole and not any(view.grids for view in views):
            log.info("--all has no tokens to show, as this step's batch is not in the record")
    elif row is None:
        from hf_sentinel.show.culprit_views import culprit_views

        views, run_quotes = culprit_views(Path(source))
        quotes = quotes and (run_quotes or bool(excerpts))
    else:
        # This must come before any import of numpy.
        plan = plan_of(source, options | {"excerpts": quotes})
        from hf_sentinel.show.dataset_row import dataset_row

        views = [dataset_row(plan, row)]
    if not quotes:
        if any(view.values or view.turns or view.grids for view in views):
            log.info("the content is left out; --excerpts shows it")
        for view in views:
            view.hide_content()
    if form == "json":
        click.echo(json.dumps(facts | {"rows": [view.to_dict() for view in views]}, indent=2))
    elif form == "html":
        emit_page(html.rows_page(views, whole=whole, heading=heading))
    else:
        rows = [tokens.render_row(view, whole=whole, **terminal()) for view in views]
        listing = ("\n\n" if any("\n" in one for one in rows) else "\n").join(rows)
        click.echo("\n\n".join(filter(None, ["\n".join(map(printable, heading)), listing])), color=True)
    raise click.exceptions.Exit(int(any(strict or one.severity == "error" for view in views for one in view.faults)))


def _refuse_options(names: Iterable[str]) -> None:
    """Refuse the options that say how to read a dataset, since a run's rows are shown as it recorded them."""
    source = click.get_current_context().get_parameter_source
    if given := [f"--{name.replace('_', '-')}" for name in names if source(name) is ParameterSource.COMMANDLINE]:
        raise InputError(f"{listed(given)} can only go with a DATASET and a ROW. Give the ROW, or leave that out.")


def _about(step: "RecordedStep", rows: int) -> tuple[dict[str, object], list[str]]:
    """Describe a step twice: as JSON keys, and as lines of text."""
    values = {"loss": step.loss, "gradient_norm": step.gradient_norm}
    told = [f"{name.replace('_', ' ')} {value:.4g}" for name, value in values.items() if value is not None]
    finite = {name: value if value is not None and math.isfinite(value) else None for name, value in values.items()}
    title = f"step {step.step}: {', '.join([counted(rows, 'row'), *told])}"
    return {"step": step.step, **finite, "notes": step.notes}, [title, *(f"note: {note}" for note in step.notes)]
