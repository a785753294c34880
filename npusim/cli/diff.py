"""`npusim diff`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from npusim.cli.options import json_option
from npusim.cli.output import console, print_json, printable, shortened, table, warn
from npusim.results.units import duration, labelled
from npusim.studies.gates import LATENCY, gates_of
from npusim.studies.regressions import change_text, decision_text, explanation, junit, markdown
from npusim.studies.suite_comparison import Verdict, judged

_MOST_SETTINGS = 8
_NOT_FINITE = {"A": "a_not_finite_share", "B": "not_finite_share"}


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
    type=click.Choice(["markdown", "junit", "chrome"], case_sensitive=False),
    help="For a pull request, for CI, or both runs in one trace.",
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
    if format_name and not output and (as_json or format_name == "chrome"):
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
        if "workloads" in difference:
            _print_suites(difference)
        else:
            _print_runs(difference, top)
        click.echo(f"\nWrote {output}.\n" if output else "", nl=False)
    for failure in failures:
        click.echo(f"{click.style('Failed:', fg='red')} {printable(failure)}", err=True)
    return 1 if failures else 0


def _write(format_name: str, verdict: Verdict, run_a: Path, run_b: Path, output: Path | None) -> None:
    from compiler.files import write_file
    from npusim.export.chrome.trace import TRACE_FILE
    from npusim.studies.traces import side_by_side

    if format_name == "chrome" and output:
        trace, warnings = side_by_side(run_a, run_b)
        write_file(output, trace, TRACE_FILE)
        for warning in warnings:
            warn(warning)
        return
    text = markdown(verdict) if format_name == "markdown" else junit(verdict)
    if output:
        write_file(output, text, "a comparison")
    else:
        click.echo(text, nl=False)


def _print_runs(difference: Mapping[str, Any], top: int) -> None:
    before, after = duration(difference["a_us"]), duration(difference["b_us"])
    click.echo(click.style(f"\nLatency {before} -> {after} ({change_text(difference)})", bold=True))
    settings = difference["settings"]
    lines = [(row["name"], _setting(row, "a"), _setting(row, "b")) for row in settings[:_MOST_SETTINGS]]
    if len(settings) > _MOST_SETTINGS:
        lines.append((f"and {len(settings) - _MOST_SETTINGS} more: see --json", "", ""))
    _print(("Setting", "A", "B"), lines)
    figures = [row for row in difference["figures"][1:] if _setting(row, "a") != _setting(row, "b")]
    _print(("Figure", ">A", ">B"), [(row["name"], _setting(row, "a"), _setting(row, "b")) for row in figures])
    causes = [(row["cause"], *_times(row)) for row in difference["causes"] if abs(row["change_us"]) >= 0.05]
    _print(("Cause", ">A us", ">B us", ">Change us"), causes)
    if "layers" not in difference:
        return
    layers = [row for row in difference["layers"] if row["changes_us"] or _kernels(row) != str(row["a_kernel_count"])]
    rows = [(_names(row["layers"]), *_times(row), _kernels(row), _mostly(row["changes_us"])) for row in layers[:top]]
    if rest := layers[top:]:
        summed = {key: sum(row[key] for row in rest) for key in ("a_us", "b_us", "change_us")}
        rows.append((f"{len(rest):,} more", *_times(summed), "", ""))
    _print(("Layers", ">A us", ">B us", ">Change us", ">Kernels", "Mostly"), rows if top else [])
    if not layers:
        click.echo("No layer's time has changed.")
    _print(("Decisions that changed",), [(decision_text(row),) for row in difference["decisions"][:top]])
    _print(("Output", "B against A"), [(shortened(row["name"], 44), _values(row)) for row in difference["outputs"]])


def _values(row: Mapping[str, Any]) -> str:
    if row["a_shape"] != row["b_shape"]:
        return f"{row['a_shape'] or 'absent'} in A, {row['b_shape'] or 'absent'} in B"
    spoilt = [f"{row[key]:.1%} not finite in {side}" for side, key in _NOT_FINITE.items() if row[key]]
    if row["equal"] or spoilt or row["cosine"] is None:
        return ", ".join(["equal" if row["equal"] else "different", *spoilt])
    return f"cosine {row['cosine']:.6f}, relative error {row['relative_error']:.2e}"


def _print_suites(difference: Mapping[str, Any]) -> None:
    rows = [
        (
            row["name"],
            *_times(row),
            change_text(row),
            _mostly({own["cause"]: own["change_us"] for own in row["causes"]}),
        )
        for row in difference["workloads"]
    ]
    _print(("Workload", ">A us", ">B us", ">Change us", ">Change", "Mostly"), rows)
    for row in difference["workloads"]:
        if row["failures"] or row["change_us"] > 0:
            lines = (f"  {label}: {printable(text)}" for label, text in explanation(row))
            click.echo("\n".join([f"\n{printable(row['name'])}", *lines]))
    for side in "ab":
        if names := difference[f"only_in_{side}"]:
            click.echo(f"\nOnly {side.upper()} has a result for: {printable(', '.join(names))}")


def _print(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        terminal = console()
        terminal.print()
        terminal.print(table(headers, rows))


def _times(row: Mapping[str, Any]) -> tuple[str, str, str]:
    return f"{row['a_us']:,.1f}", f"{row['b_us']:,.1f}", f"{row['change_us']:+,.1f}"


def _setting(row: Mapping[str, Any], side: str) -> str:
    value = row[side]
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    return "default" if value is None else str(value) if isinstance(value, dict) else labelled(row["name"], value)


def _names(layers: Sequence[str]) -> str:
    return shortened(layers[0], 44) + (f" +{len(layers) - 1}" if len(layers) > 1 else "")


def _kernels(row: Mapping[str, Any]) -> str:
    before, after = row["a_kernel_count"], row["b_kernel_count"]
    return str(before) if before == after else f"{before} -> {after}"


def _mostly(changes_us: Mapping[str, float]) -> str:
    """The largest change of those that go the way of their sum."""
    sign = math.copysign(1, sum(changes_us.values()))
    return max((cause for cause, us in changes_us.items() if us), key=lambda own: sign * changes_us[own], default="")
