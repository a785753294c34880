"""`npusim export`."""

from importlib import import_module
from pathlib import Path

import click

from npusim.cli.options import given, json_option
from npusim.cli.output import print_json, warn

EXPORTERS = {
    "chrome": ("npusim.studies.traces", ("max_mb",)),
    "csv": ("npusim.studies.baselines", ()),
    "html": ("npusim.studies.report", ("no_advice",)),
    "msprof": ("npusim.export.msprof", ()),
}
"""For each format: a module with `export(run, output, **options) -> warnings`, and the options that it takes."""


@click.command("export")
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "--format",
    "format_name",
    type=click.Choice(list(EXPORTERS), case_sensitive=False),
    required=True,
    help="What to write.",
)
@click.option(
    "--output",
    "--out",
    "-o",
    "output",
    type=click.Path(path_type=Path),
    metavar="PATH",
    required=True,
    help="Where to write it.",
)
@click.option(
    "--max-mb", type=click.FloatRange(0.1, 1e5), metavar="MB", help="chrome: the largest trace to write.  [default: 50]"
)
@click.option("--no-advice", is_flag=True, help="html: simulate no changes, which is quicker.")
@json_option
def command(run: Path, format_name: str, output: Path, as_json: bool, **rest: object) -> None:
    """Turn the run folder RUN into another format.

    A suite gives a baseline for `diff` as csv, and a folder of traces as chrome. For html, RUN may also be a suite, a
    serving run, a capacity search or a training step.
    """
    module, accepted = EXPORTERS[format_name]
    options = given(rest)
    if foreign := [name for name in options if name not in accepted]:
        raise click.UsageError(f"--{foreign[0].replace('_', '-')} does not go with --format {format_name}.")
    warnings = import_module(module).export(run, output, **options)
    for warning in warnings:
        warn(warning)
    if as_json:
        print_json({"format": format_name, "out": output, "warnings": warnings})
    else:
        click.echo(f"Wrote {output}.")
