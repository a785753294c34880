"""`npusim sweep`."""

from pathlib import Path
from typing import Any

import click

from compiler.declared import Use, options_of
from npusim.cli import options
from npusim.cli.engine_flags import WithEngineFlags, scripts_option
from npusim.cli.output import RUNS_FOLDER, console, print_json, report_batch, table
from npusim.cli.train import WithMegatronFlags, training_options
from npusim.results.units import labelled
from npusim.serving.options import Serving

_MOST_ROWS = 40


_sweep_options = options.group(
    click.option(
        "--vary",
        metavar="KEY=V1,V2,...",
        multiple=True,
        required=True,
        help="soc, a key of --set or --param, or an option's name. Repeatable.",
    ),
    options.out_option(f"{RUNS_FOLDER}/sweep-MODEL"),
    click.option("--minimise", metavar="COLUMN", multiple=True, help="An objective of the Pareto front. Repeatable."),
    click.option("--maximise", metavar="COLUMN", multiple=True, help="The same, where more is better."),
    click.option("--train", is_flag=True, help="Each point is a training step, with the flags of `npusim train`."),
)


class _OfRunsOrTraining(WithEngineFlags):
    """Training gives some flags another meaning, so --train picks a command of its own."""

    def make_context(self, info_name: str | None, args: list[str], *more: Any, **keywords: Any) -> click.Context:
        if "--train" in args:
            return _of_training.make_context(info_name, args, *more, **keywords)
        return super().make_context(info_name, args, *more, **keywords)


@click.command("sweep", cls=_OfRunsOrTraining)
@options.model_argument
@_sweep_options
@options.settings_options(Use.BATCH)
@click.option("--serve", is_flag=True, help="Each point is a serving run. Any load or engine option implies it.")
@options.declared(options_of(Serving).values())
@options.runner_options
@scripts_option
@options.json_option
def command(model: str | None, atc_model: str | None, **rest: Any) -> int:
    """Run MODEL at every combination of the --vary lists; write results.parquet and a plot.

    Finished points are kept, so the same command resumes. Exits 1 if any point fails.
    """
    return _sweep(options.one_model(model, atc_model), **rest)


@click.command("sweep", cls=WithMegatronFlags)
@click.argument("model")
@_sweep_options
@training_options
@options.runner_options
@options.json_option
def _of_training(model: str, **rest: Any) -> int:
    """Simulate a step of training MODEL at every combination of the --vary lists."""
    return _sweep(model, serve=False, **rest)


def _sweep(
    model: str,
    vary: tuple[str, ...],
    out: Path | None,
    minimise: tuple[str, ...],
    maximise: tuple[str, ...],
    workers: int | None,
    scheduler: str | None,
    fresh: bool,
    serve: bool,
    train: bool,
    as_json: bool,
    **rest: Any,
) -> int:
    from npusim.batch.schedule import Pool
    from npusim.results.folders import folder_name
    from npusim.studies.api import plan_sweep
    from npusim.studies.sweeps.axes import parsed
    from npusim.studies.sweeps.running import PLOT_FILE, free_folder, run_sweep

    keywords = options.given(rest) if train else options.keywords_of(rest)
    sweep = plan_sweep(model, [parsed(text) for text in vary], keywords, minimise, maximise, serve, train)
    folder = out or free_folder(sweep, Path(RUNS_FOLDER, folder_name("sweep", Path(model).stem)))
    batch = run_sweep(sweep, Pool(workers, scheduler, fresh), folder)
    axes, objectives, study = sweep.axes, sweep.objectives, sweep.study
    keys = [axis.key for axis in axes]
    plot = batch.folder / PLOT_FILE if len(batch.failures) < len(batch.rows) else None
    if as_json:
        counts = {"points": len(batch.rows), "resumed": batch.resumed, "failed": len(batch.failures)}
        goals = [objective._asdict() for objective in objectives]
        print_json({"out": folder, "plot": plot, **counts, "objectives": goals, "results": batch.rows})
        return report_batch(batch, keys, as_json)
    front = sorted((row for row in batch.rows if row["pareto"]), key=lambda row: row[study.headline])
    shown = batch.rows if len(batch.rows) <= _MOST_ROWS else front[:_MOST_ROWS]
    figures = [study.headline, *study.shown[:-1], *(objective.column for objective in objectives)]
    columns = list(dict.fromkeys([*keys, *figures]))
    cells = [
        [
            *(labelled(column, row[column]) for column in columns),
            "failed" if row["error"] else row[study.shown[-1]],
            "*" * row["pareto"],
        ]
        for row in shown
    ]
    title = None if shown is batch.rows else f"The fastest {len(shown)} of {len(front)} points on the Pareto front"
    terminal = console()
    terminal.print(table([*(f">{column}" for column in columns), study.shown[-1], "pareto"], cells, title))
    goals_text = ", ".join(f"{'high' if maximise else 'low'} {column}" for column, maximise in objectives)
    terminal.print(f"\n* No other point is as good in all of these and better in one: {goals_text}.", style="dim")
    status = report_batch(batch, keys, as_json)
    if plot:
        click.echo(f"Wrote {plot}.")
    return status
