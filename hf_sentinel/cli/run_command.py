"""Defines `hf-sentinel run`."""

import json

import click

from hf_sentinel.cli.output import emit, format_option
from hf_sentinel.messages import InputError


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--preflight-only", is_flag=True, help="Check the script's first Trainer, and stop before it trains.")
@click.option("--rehearse", is_flag=True, help="Try the run's costliest batches, an evaluation and a save, and stop.")
@click.option(
    "--restarts",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Set aside rows proven bad and resume, up to N times.",
)
@click.option("--repeat", type=click.IntRange(1), metavar="N", help="Run N times, and count the failures by signature.")
@click.option(
    "--hang-timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="S",
    help="End the job after S seconds without progress.",
)
@format_option
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(
    words: tuple[str, ...],
    preflight_only: bool,
    rehearse: bool,
    restarts: int,
    repeat: int | None,
    hang_timeout: float | None,
    form: str,
) -> None:
    """Supervise COMMAND, with Sentinel attached to every Trainer in it."""
    from hf_sentinel.supervisor import rehearsal, repeats, thrown_away
    from hf_sentinel.supervisor import restarts as supervisor

    if sum(map(bool, (preflight_only, rehearse, restarts, repeat))) > 1:
        raise InputError("give only one of --preflight-only, --rehearse, --restarts and --repeat")
    if preflight_only:
        report, is_ours_to_print = thrown_away.preflight_only(list(words))
        if is_ours_to_print:
            emit(report, form)
        thrown_away.refuse_if_partly_read(report)
        succeeded = report.ok
    elif rehearse:
        emit(report := rehearsal.rehearse(list(words), hang_timeout), form)
        succeeded = report.ok
    elif repeat:
        tally = repeats.repeat(list(words), repeat, hang_timeout)
        summary = {"runs": tally.runs, "failed": tally.failed, "interval": tally.interval, "failures": tally.failures}
        click.echo(json.dumps(summary, indent=2) if form == "json" else tally)
        succeeded = not tally.failed
    else:
        succeeded = supervisor.supervise(
            list(words), restarts=restarts, hang_timeout=hang_timeout, show=lambda report: emit(report, form)
        )
    raise click.exceptions.Exit(int(not succeeded))
