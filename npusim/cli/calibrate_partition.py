"""`npusim calibrate partition`."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from compiler.files import check_output
from npusim.cli import options
from npusim.cli.output import console, print_json, printable, table, warn
from npusim.options.settings import OPTIONS

_SETTINGS = ("soc", "overrides", "params", "plugins")
_MOST_CUTS = 3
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
@click.option(
    "--profile",
    "profiles",
    metavar="FILE",
    multiple=True,
    help="First fit the chip to these measured kernels, and write it as COST-chip.toml. Repeatable.",
)
@options.declared(OPTIONS[name] for name in _SETTINGS)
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
    profiles: tuple[str, ...],
    partitions: int,
    small_graphs: int,
    workers: int | None,
    scheduler: str | None,
    fresh: bool,
    as_json: bool,
    **rest: Any,
) -> int:
    """Fit the cost model behind --partition cost for one chip: to the simulator, or with --profile to your own chip.

    SUITE is one of `npusim list suites` or a suite file, read as `npusim suite` reads it; without it, a built-in mix of
    workloads is used. An interrupted calibration resumes when it is run again. Exits 1 if a workload fails; the rest
    are still fitted.
    """
    from compiler.target import CHIPS
    from compiler.timing.cost_file import COST_FILE, chip_values, write_cost_file
    from npusim.batch.schedule import Pool
    from npusim.calibration.device import own
    from npusim.calibration.device.fit import FOLDS
    from npusim.calibration.partition import report
    from npusim.calibration.partition.calibrate import calibrate, default_suite, subjects_of
    from npusim.calibration.partition.measured import against_measurements
    from npusim.calibration.partition.plot import plot_png
    from npusim.results.folders import Folder
    from npusim.studies.entries import find_suite

    found = find_suite(suite) if suite else default_suite()
    workloads, start, warnings = subjects_of(found, options.settings_of(rest))
    for warning in warnings:
        warn(warning)
    cases = own.cases_in(profiles, start, warn) if profiles else []
    chip_file = output.with_name(f"{output.stem}-chip.toml") if profiles else None
    check_output(output, COST_FILE)
    if chip_file:
        check_output(chip_file, CHIPS.file_kind)
    about = {"soc": start.name, "suite": found.name, "cost_model": output, "chip_file": chip_file}
    folder = Folder("calibration", about).save(out or output.with_name(f"{output.stem}-calibration"))
    of_chip = own.fitted(profiles, cases, start, FOLDS, warn) if cases else None
    chip, pool = own.chip_of(of_chip, start) if of_chip else start, Pool(workers, scheduler, fresh)
    done = calibrate(workloads, chip, pool, folder / "journal.jsonl", partitions, small_graphs, start.timing)
    write_cost_file(output, done.coefficients, chip_values(chip))
    if of_chip and chip_file:
        own.save_chip(of_chip, start, chip_file)

    tables = report.tables_of(done.studied, chip)
    counts = {name: len(rows) for name, rows in tables._asdict().items()}
    summary: dict[str, Any] = about | {"out": folder, "held_out": done.held_out, **counts, "failures": done.failures}
    summary |= {model: report.merits(tables, model) for model in report.MODELS}
    summary |= {"kept_start": done.kept_start, "cuts": [{"workload": x.name, **x.trial["cuts"]} for x in done.studied]}
    summary["measured"] = of_chip and against_measurements(cases, of_chip, start, done.coefficients)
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
        _print(summary, title, sum(row["partitions"] for row in tables.small_graphs))
    return 1 if done.failures else 0


def _print(summary: Mapping[str, Any], title: str, small_partitions: int) -> None:
    if summary["measured"]:
        _print_measured(summary["measured"])
    models = summary["before"], summary["shipped"], summary["after"]
    rows = [
        (label, *("" if own[key] is None else format(own[key], form) for own in models))
        for key, (label, form) in _FIGURES.items()
    ]
    console().print(table(("", ">Before", ">Shipped", ">After"), rows, f"Against the simulator: {title}"))
    outcome = "A fit was worse than Before, so Before's values are written." if summary["kept_start"] else ""
    click.echo(
        f"\n{summary['kernels']:,} subgraphs of {summary['partitions']} partitions of {len(summary['cuts'])} "
        f"workloads, and {small_partitions:,} partitions of {summary['small_graphs']} small graphs.\n"
        "Before is the chip's own prices, with nothing fitted. Shipped is the preset, which saw every family.\n"
        f"{outcome or 'This fit only tunes overlap, so expect small gains.'}\n"
    )
    _print_cuts([row for row in summary["cuts"] if row["added"] or row["removed"]])
    flags = ["--soc", summary["chip_file"]] * bool(summary["chip_file"]) + ["--cost-model", summary["cost_model"]]
    click.echo(f"Wrote {summary['cost_model']}. Use it with --partition cost {shlex.join(map(str, flags))}")
    click.echo(f"Samples and fit.png are in {summary['out']}.")


def _print_measured(measured: Mapping[str, Any]) -> None:
    rows = [
        (f"Error, {name}", *(f"{measured[stage][f'{name}_percent']:.1f}%" for stage in ("before", "after")))
        for name in ("median", "p90")
    ]
    barrier = measured["barrier_us"]
    after = f"{barrier['after']:.3g}" if measured["fitted_barrier"] else "no fused launch was measured"
    rows.append(("A barrier, us", f"{barrier['before']:.3g}", after))
    seen = "held out" if measured["held_out"] else "too few to hold any out"
    title = f"The estimate against {measured['after']['rows']:,} measured kernels, {seen}"
    console().print(table((title, ">Before", ">After"), rows), "")


def _print_cuts(changed: Sequence[Mapping[str, Any]]) -> None:
    def listed(layers: Sequence[str]) -> str:
        return ", ".join(layers[:_MOST_CUTS]) + f" +{len(layers) - _MOST_CUTS}" * (len(layers) > _MOST_CUTS)

    rows = [
        (
            row["workload"],
            f"{row['before_us']:,.1f}",
            f"{row['after_us']:,.1f}",
            listed(row["added"]),
            listed(row["removed"]),
        )
        for row in changed
    ]
    headers = ("Cuts that changed", ">Before us", ">After us", "Kernels now end at", "No longer at")
    console().print(table(headers, rows) if rows else "No cut of --partition cost has changed.", "")
