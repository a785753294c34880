"""`npusim diff`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from npusim.cli.options import json_option
from npusim.cli.output import console, print_json, printable, shortened, table, warn
from npusim.studies.diff_wording import headline, listings, remarks
from npusim.studies.gates import LATENCY, gates_of
from npusim.studies.regressions import junit, markdown
from npusim.studies.suite_comparison import Verdict, judged


@click.command("diff")
@click.argument("run_a", type=click.Path(path_type=Path))
@click.argument("run_b", type=click.Path(path_type=Path))
@click.option(
    "--fail-above",
    metavar="[KEY=]PERCENT",
    multiple=True,
    help="Exit 1 if B's latency, or this figure, is worse than A's by more than this. Repeatable.",
)
@click.option("--top", type=click.IntRange(0), metavar="N", default=10, show_default=True, help="Layers to list.")
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["markdown", "junit", "html", "chrome"], case_sensitive=False),
    help="For a pull request, for CI, for a browser, or both runs in one trace.",
)
@click.option(
    "--output", "--out", "-o", type=click.Path(path_type=Path), metavar="FILE", help="Write that format here."
)
@json_option
def command(
    run_a: Path,
    run_b: Path,
    fail_above: tuple[str, ...],
    top: int,
    format_name: str | None,
    output: Path | None,
    as_json: bool,
) -> int:
    """Show how the run folder RUN_B differs from RUN_A, by cause, by layer and by the compiler's decisions.

    Two suites, each a folder or a baseline, are compared workload by workload, two serving runs by a request's
    mean latency, and two training steps by their time.
    """
    if output and not format_name:
        raise click.UsageError("--output needs a --format.")
    if format_name and not output and (as_json or format_name in ("html", "chrome")):
        raise click.UsageError(f"Give --output FILE for --format {format_name}{' beside --json' * as_json}.")
    gates = gates_of(fail_above)
    verdict = judged(run_a, run_b, gates)
    difference, failures = verdict.difference, verdict.failures
    versions = ((own.difference["a_version"], own.difference["b_version"]) for own in verdict.checks if own.difference)
    for before, after in dict.fromkeys(versions):
        if before != after:
            warn(
                f"A is from npusim {before}, and B from {after}. Releases differ in their timing, so this is not only "
                "your change. Run A again with this release."
            )
    if format_name:
        _write(format_name, verdict, run_a, run_b, output)
    if as_json:
        gated = {"fail_above_percent": gates.get(LATENCY), "fail_above": gates, "failed": bool(failures)}
        print_json({"a": run_a, "b": run_b, **gated, "failures": failures, **difference})
    elif output or not format_name:
        click.echo(f"A: {printable(run_a)}\nB: {printable(run_b)}")
        _print_difference(difference, top)
        click.echo(f"\nWrote {output}.\n" if output else "", nl=False)
    for failure in failures:
        click.echo(f"{click.style('Failed:', fg='red')} {printable(failure)}", err=True)
    return 1 if failures else 0


def _write(format_name: str, verdict: Verdict, run_a: Path, run_b: Path, output: Path | None) -> None:
    from compiler.files import write_file
    from npusim.export.chrome.trace import TRACE_FILE
    from npusim.studies.report import export_difference
    from npusim.studies.traces import side_by_side

    if format_name == "chrome" and output:
        trace, warnings = side_by_side(run_a, run_b)
        write_file(output, trace, TRACE_FILE)
        for warning in warnings:
            warn(warning)
        return
    if format_name == "html" and output:
        export_difference(verdict, run_a, run_b, output)
        return
    text = markdown(verdict) if format_name == "markdown" else junit(verdict)
    if output:
        write_file(output, text, "a comparison")
    else:
        click.echo(text, nl=False)


def _print_difference(difference: Mapping[str, Any], top: int) -> None:
    terminal = console()
    click.secho(f"\n{headline(difference)}", bold=True)
    for headers, rows in listings(difference, top):
        if headers[0] in ("Layers", "Output"):
            rows = [(shortened(name, 48), *rest) for name, *rest in rows]
        terminal.print()
        terminal.print(table(headers, rows))
    for line, details in remarks(difference):
        click.echo("\n  ".join([f"\n{printable(line)}", *map(printable, details)]))
