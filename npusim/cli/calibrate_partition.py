"""`npusim calibrate partition`."""

from pathlib import Path
from typing import Any

import click

from compiler.files import check_output
from npusim.cli import options
from npusim.cli.output import console, print_json, printable, table, warn

_FIGURES = {
    "kernel_error_median": ("Subgraph error, median", ".1%"),
    "kernel_error_p90": ("Subgraph error, p90", ".1%"),
    "kernel_error_p99": ("Subgraph error, p99", ".1%"),
    "model_error_median": ("Whole-model error, median", ".1%"),
    "kernel_rank_correlation": ("Rank correlation of subgraphs", ".3f"),
    "partition_rank_correlation": ("Rank correlation of a model's partitions", ".3f"),
    "sampled_regret": ("Regret among the sampled partitions, mean", ".2%"),
    "regret": ("Regret on small graphs, mean", ".2%"),
}


@click.command("partition")
@click.argument("suite", metavar="[SUITE]", required=False)
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    metavar="COST.toml",
    default="cost.toml",
    show_default=True,
    help="The cost file to write.",
)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The folder for samples and plots.  [default: COST-calibration, beside the cost file]",
)
@options.chip_options
@click.option(
    "--partitions",
    type=click.IntRange(2, 200),
    metavar="N",
    default=6,
    show_default=True,
    help="Partitions to sample of each workload.",
)
@click.option(
    "--small-graphs",
    type=click.IntRange(0, 1000),
    metavar="N",
    default=12,
    show_default=True,
    help="Graphs on which every partition is simulated, to measure regret.",
)
@options.runner_options
@options.json_option
def command(
    suite: str | None,
    output: Path,
    out: Path | None,
    soc: str,
    overrides: dict[str, str],
    workers: int | None,
    scheduler: str | None,
    fresh: bool,
    as_json: bool,
    **sizes: Any,
) -> int:
    """Fit the cost model behind --partition cost to the simulator, for one chip.

    SUITE is one of `npusim list suites` or a suite file; without it, a built-in mix of workloads is used. An
    interrupted calibration resumes when it is run again. Exits 1 if a workload fails; the rest are still fitted.
    """
    from compiler.target import load_chip
    from compiler.timing.cost_file import COST_FILE, chip_values, write_cost_file
    from npusim.batch.schedule import Pool
    from npusim.calibration.partition import report
    from npusim.calibration.partition.calibrate import calibrate, default_suite
    from npusim.results.folders import Folder
    from npusim.studies.suites import find_suite

    chip, found = load_chip(soc, overrides), find_suite(suite) if suite else default_suite()
    check_output(output, COST_FILE)
    about = {"soc": chip.name, "suite": found.name, "cost_model": output}
    folder = Folder("calibration", about).save(out or output.with_name(f"{output.stem}-calibration"))
    done = calibrate(found, chip, Pool(workers, scheduler, fresh), folder / "journal.jsonl", **sizes)
    write_cost_file(output, done.coefficients, chip_values(chip))

    from npusim.calibration.partition.plot import plot_png

    tables = report.tables_of(done.studied, chip)
    counts = {name: len(rows) for name, rows in tables._asdict().items()}
    summary: dict[str, Any] = about | {"out": folder, "held_out": done.held_out, **counts, "failures": done.failures}
    summary |= {model: report.merits(tables, model) for model in report.MODELS}
    title = f"{chip.name}, on held-out {done.held_out}" if done.held_out else f"{chip.name}, on the fitted workload"
    files = report.parquet_files(tables, done.studied) | {"fit.png": plot_png(tables, title)}
    Folder("calibration", summary, files).save(folder)

    for name, error in done.failures.items():
        warn(f"{printable(name)} was left out: {error}")
    if not done.held_out:
        warn("With one workload nothing can be held out, so these figures flatter the fit. Add others to the suite.")
    if as_json:
        print_json(summary)
    else:
        rows = [
            (label, *("" if (value := summary[model][key]) is None else format(value, form) for model in report.MODELS))
            for key, (label, form) in _FIGURES.items()
        ]
        console().print(table(("", ">Before", ">Shipped", ">After"), rows, title))
        click.echo(
            f"\n{counts['kernels']:,} subgraphs of {counts['partitions']} partitions of {len(done.studied)} workloads, "
            f"and {sum(row['partitions'] for row in tables.small_graphs):,} partitions of {counts['small_graphs']} "
            "small graphs.\nBefore is the chip's own prices, with nothing fitted. "
            "Shipped is the preset, which saw every family.\nThe fit only tunes overlap, so expect small gains."
            f"\nWrote {output}, for --cost-model. Samples and fit.png are in {folder}."
        )
    return 1 if done.failures else 0
