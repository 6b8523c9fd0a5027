"""Defines `hf-sentinel diagnose`."""

import click

from hf_sentinel import settings
from hf_sentinel.cli.output import emit, format_option
from hf_sentinel.cli.scan_options import excerpts_option


@click.command("diagnose")
@click.argument("output_dir", nargs=-1, required=True)
@click.option(
    "--rerun", is_flag=True, help="If nothing is proven, run the recorded command again up to the failing step."
)
@click.option("--trust", is_flag=True, help="Load a record that another user wrote. This runs their code.")
@excerpts_option
@format_option
def command(output_dir: tuple[str, ...], rerun: bool, trust: bool, excerpts: bool | None, form: str) -> None:
    """Say how the run in OUTPUT_DIR ended, and why it failed or spiked.

    If its machines share no disk, give a copy of each machine's folder.
    """
    from hf_sentinel.api import diagnose

    with settings.excerpts_set_to(excerpts):
        report = diagnose(*output_dir, rerun=rerun, trust=trust)
    emit(report, form)
    raise click.exceptions.Exit(int(report.status in ("failed", "stopped") or report.diagnosis is not None))
