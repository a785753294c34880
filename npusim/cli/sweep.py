"""`npusim sweep`."""

from pathlib import Path
from typing import Any

import click

from npusim.cli import options
from npusim.cli.output import RUNS_FOLDER, console, print_json, report_batch, table
from npusim.units import labelled

_MOST_ROWS = 40


@click.command("sweep")
@options.model_argument
@click.option(
    "--vary",
    metavar="KEY=V1,V2,...",
    multiple=True,
    required=True,
    help="soc, a key of --set or --param, or an option's name. Repeatable.",
)
@options.out_option(f"{RUNS_FOLDER}/sweep-MODEL")
@click.option(
    "--minimise",
    "--minimize",
    "minimise",
    metavar="COLUMN",
    multiple=True,
    help="An objective of the Pareto front. Repeatable.",
)
@click.option(
    "--maximise", "--maximize", "maximise", metavar="COLUMN", multiple=True, help="The same, where more is better."
)
@options.chip_options
@options.parallel_options
@options.model_options
@options.compiler_options
@options.simulation_options
@options.runner_options
@options.json_option
def command(
    model: str | None,
    atc_model: str | None,
    vary: tuple[str, ...],
    out: Path | None,
    minimise: tuple[str, ...],
    maximise: tuple[str, ...],
    workers: int | None,
    scheduler: str | None,
    fresh: bool,
    as_json: bool,
    **rest: Any,
) -> int:
    """Run MODEL at every combination of the --vary lists; write results.parquet and a plot.

    Finished points are kept, so the same command resumes. Exits 1 if any point fails.
    """
    from npusim.batch import Pool
    from npusim.batch.sweeps.axes import parse_axes
    from npusim.batch.sweeps.pareto import choose_objectives
    from npusim.batch.sweeps.running import PLOT_FILE, run_sweep
    from npusim.results.folders import folder_name

    model, settings = options.one_model(model, atc_model), options.settings_of(rest)
    axes = parse_axes(vary, model, settings)
    objectives = choose_objectives(axes, minimise, maximise)
    folder = out or Path(RUNS_FOLDER, folder_name("sweep", Path(model).stem))
    batch = run_sweep(model, axes, objectives, settings, Pool(workers, scheduler, fresh), folder)
    keys = [axis.key for axis in axes]
    plot = batch.folder / PLOT_FILE if len(batch.failures) < len(batch.rows) else None
    if as_json:
        counts = {"points": len(batch.rows), "resumed": batch.resumed, "failed": len(batch.failures)}
        goals = [objective._asdict() for objective in objectives]
        print_json({"out": folder, "plot": plot, **counts, "objectives": goals, "results": batch.rows})
        return report_batch(batch, keys, as_json)
    front = sorted((row for row in batch.rows if row["pareto"]), key=lambda row: row["latency_us"])
    shown = batch.rows if len(batch.rows) <= _MOST_ROWS else front[:_MOST_ROWS]
    figures = ["latency_us", "samples_per_s", "dram_bytes", *(objective.column for objective in objectives)]
    columns = list(dict.fromkeys([*keys, *figures]))
    cells = [
        [*(labelled(column, row[column]) for column in columns), row["bound"] or "failed", "*" * row["pareto"]]
        for row in shown
    ]
    title = None if shown is batch.rows else f"The fastest {len(shown)} of {len(front)} points on the Pareto front"
    terminal = console()
    terminal.print(table([*(f">{column}" for column in columns), "bound", "pareto"], cells, title))
    goals_text = ", ".join(f"{'high' if maximise else 'low'} {column}" for column, maximise in objectives)
    terminal.print(f"\n* No other point is as good in all of these and better in one: {goals_text}.", style="dim")
    status = report_batch(batch, keys, as_json)
    if plot:
        click.echo(f"Wrote {plot}.")
    return status
