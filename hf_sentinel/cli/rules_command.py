"""Defines `hf-sentinel rules`."""

import json
import textwrap

import click

from hf_sentinel.cli.output import terminal


@click.command("rules")
@click.argument("rule", required=False)
@click.option(
    "--format", "form", type=click.Choice(["text", "json", "markdown"]), default="text", help="The form of the list."
)
def command(rule: str | None, form: str) -> None:
    """List the rules, or explain RULE."""
    from hf_sentinel.rules import all_rules, rule_named

    chosen = [rule_named(rule)] if rule else list(all_rules().values())
    if form == "json":
        click.echo(
            json.dumps(
                [{"rule": one.name, "severity": one.severity, "documentation": one.documentation} for one in chosen],
                indent=2,
            )
        )
    elif form == "markdown":
        click.echo("\n\n".join(f"## {one.name}\n\nAt most: {one.severity}. {one.documentation}" for one in chosen))
    elif rule:
        click.echo(f"{chosen[0].name} (at most: {chosen[0].severity})\n\n{chosen[0].documentation}")
    else:
        width, names = max(terminal()["width"], 40), max(len(one.name) for one in chosen) + 2
        for one in chosen:
            head, summary = f"{one.name:<{names}}{one.severity:<9}", one.documentation.splitlines()[0]
            if width < 2 * len(head):
                click.echo(head.rstrip())
                head = "  "
            click.echo(textwrap.fill(summary, width, initial_indent=head, subsequent_indent=" " * len(head)))
