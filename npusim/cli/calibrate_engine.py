"""`npusim calibrate engine`: fit an engine's host times to measured benchmarks."""

import shlex
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from compiler.declared import Use, options_of
from compiler.errors import LimitError
from compiler.files import check_output
from compiler.target.values import values_of
from npusim.batch.progress import progress
from npusim.calibration.engine.fit import MAX_ROUNDS, USUAL, fit
from npusim.calibration.engine.results import read_results
from npusim.cli import options
from npusim.cli.engine_flags import WithEngineFlags, scripts_option
from npusim.cli.output import console, print_json, printable, shortened, table, warn
from npusim.serving.deployment import Deployment
from npusim.serving.engine import Checked
from npusim.serving.engines import ENGINES
from npusim.serving.keywords import split_keywords
from npusim.serving.launch.resolving import resolved
from npusim.serving.options import Fleet, Server

MAX_RESULTS = 200
_POOR_FIT = 0.15
_MOST_POOR_SHARE = 0.1
"""With more figures than this left poorly fitted, the engine does not describe the server."""


@click.command("engine", cls=WithEngineFlags)
@click.argument("model")
@click.argument("paths", metavar="RESULT.json...", nargs=-1, required=True)
@click.option("--out", "--output", "-o", metavar="FILE.toml", required=True, help="The engine file to write.")
@options.settings_options(Use.SERVE)
@options.declared(options_of(Server).values())
@options.declared(options_of(Fleet).values())
@scripts_option
@options.json_option
def command(model: str, paths: tuple[str, ...], out: str, as_json: bool, **rest: Any) -> None:
    """Fit the host times of --engine to results of `vllm bench serve --save-result`, and write an engine file.

    The files tell the loads. MODEL and the options must describe the server that they were measured on.
    """
    model, keywords = resolved(model, options.given(rest))
    deployment = Deployment.of(model, *split_keywords(keywords))
    benchmarks = [own for path in paths for own in read_results(path, deployment)]
    if len(benchmarks) > MAX_RESULTS:
        raise LimitError(f"The files hold {len(benchmarks):,} results; the limit is {MAX_RESULTS}. Give fewer.")
    check_output(out, ENGINES.file_kind)
    start = ENGINES.load(deployment.serving.engine, deployment.serving.engine_overrides)
    with progress("Fitting", 0, MAX_ROUNDS) as advance:
        found = fit(benchmarks, replace(start, name=Path(out).stem), advance)
    figures: list[dict[str, Any]] = [
        {"result": own.name, "figure": key, "measured": value, "before": before[key], "after": after[key]}
        for own, before, after in zip(benchmarks, found.before, found.after)
        for key, value in own.figures.items()
    ]
    times = {name: {"before": values_of(start)[name], "after": values_of(found.engine)[name]} for name in USUAL}
    errors = [abs(row["after"] / row["measured"] - 1) for row in figures]
    poor = sum(error > _POOR_FIT for error in errors)
    engine = found.engine
    if poor > _MOST_POOR_SHARE * len(errors):
        engine = replace(engine, checked=Checked(misfit_percent=round(100 * max(errors), 1)))
    ENGINES.save(engine, out, f"Fitted to {len(benchmarks)} benchmarks on {deployment.chip.name}.")
    if poor:
        warn(f"{poor} of {len(figures)} figures are still more than {_POOR_FIT:.0%} off. Check the server's options.")
    if as_json:
        print_json({"out": out, "figures": figures, "parameters": times, "undetermined": found.undetermined})
        return
    rows = (
        (
            shortened(row["result"], 40),
            row["figure"],
            f"{row['measured']:,.1f}",
            *(f"{row[stage] / row['measured'] - 1:+.1%}" for stage in ("before", "after")),
        )
        for row in figures
    )
    parameters = (
        (
            name,
            f"{own['before']:,.4g}",
            f"{own['after']:,.4g}",
            "not determined by the data" * (name in found.undetermined),
        )
        for name, own in times.items()
    )
    screen = console()
    screen.print(table(("Result", "Figure", ">Measured", ">Error before", ">After"), rows))
    screen.print()
    screen.print(table(("Parameter", ">Before", ">After", ""), parameters))
    screen.print(printable(f"Wrote {out}. Use it with --engine {shlex.quote(out)}"), soft_wrap=True)
