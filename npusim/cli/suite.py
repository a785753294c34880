"""`npusim suite`."""

from pathlib import Path
from typing import Any

import click

from compiler.declared import Use
from npusim.cli import options
from npusim.cli.output import RUNS_FOLDER, console, print_json, report_batch, table
from npusim.results.units import rate, size

_SERVING_HEADERS = ("Serving", "Chips", ">TTFT ms", ">TPOT ms", ">Output tok/s", "")
_TRAINING_HEADERS = ("Training", "Chips", "Layout", ">Step ms", ">MFU", ">Memory")


@click.command("suite")
@click.argument("suite", metavar="[NAME | FILE.toml]", default="all")
@options.out_option(f"{RUNS_FOLDER}/suite-NAME-CHIP")
@options.settings_options(Use.BATCH)
@options.runner_options
@options.json_option
def command(
    suite: str, out: Path | None, workers: int | None, scheduler: str | None, fresh: bool, as_json: bool, **rest: Any
) -> int:
    """Run a suite's workloads, into one table and a run folder for each.

    NAME is one of `npusim list suites`; without it, all but `serving`, `training` and `media` run. Options given here
    win over the suite's own. Exits 1 if any workload fails.
    """
    from npusim.batch.schedule import Pool
    from npusim.results.folders import folder_name
    from npusim.studies.entries import find_suite
    from npusim.studies.suites import run_suite

    found, settings = find_suite(suite), options.settings_of(rest)
    chip = Path(str(settings.soc)).stem
    folder = out or Path(RUNS_FOLDER, folder_name("suite", found.name, chip))
    batch = run_suite(found, settings, Pool(workers, scheduler, fresh), folder)
    if as_json:
        print_json({"suite": found.name, "out": folder, "failed": len(batch.failures), "results": batch.rows})
    else:
        headers = (
            "Workload",
            "Chip",
            ">Latency us",
            ">Range us",
            ">Throughput",
            ">Memory",
            ">Cube",
            ">Kernels",
            "Bound",
        )
        served = [row for row in batch.rows if row.get("engine")]
        trained = [row for row in batch.rows if row.get("step_ms")]
        if runs := [row for row in batch.rows if not (row.get("engine") or row.get("step_ms"))]:
            console().print(table(headers, map(_cells, runs)))
        if served:
            console().print(*[""] * bool(runs), table(_SERVING_HEADERS, map(_serving_cells, served)))
        if trained:
            console().print(*[""] * bool(runs or served), table(_TRAINING_HEADERS, map(_training_cells, trained)))
    return report_batch(batch, ["name"], as_json)


def _training_cells(row: dict[str, Any]) -> tuple[Any, ...]:
    figures = f"{row['step_ms']:,.1f}", f"{row['mfu']:.1%}", size(row["peak_memory_bytes"])
    return row["name"], f"{row['chips']} x {row['soc']}", row["layout"], *figures


def _serving_cells(row: dict[str, Any]) -> tuple[Any, ...]:
    figures = (f"{row[key]:,.1f}" for key in ("mean_ttft_ms", "mean_tpot_ms", "output_throughput"))
    return row["name"], f"{row['chips']} x {row['soc']}", *figures, "overloaded" * row["overloaded"]


def _cells(row: dict[str, Any]) -> tuple[Any, ...]:
    if row["error"] is not None:
        return row["name"], "", "failed"
    is_language_model = row["ttft_us"] or row["tpot_us"]
    return (
        row["name"],
        row["soc"],
        f"{row['latency_us']:,.1f}",
        "none" if row["latency_low_us"] is None else f"{row['latency_low_us']:,.0f}-{row['latency_high_us']:,.0f}",
        f"{row['tokens_per_s']:,.0f} tok/s" if is_language_model else f"{rate(row['samples_per_s'] or 0)}/s",
        size(row["peak_memory_bytes"]) + ("" if row["fits"] else " (over)"),
        f"{row['cube_utilisation']:.0%}",
        row["kernel_count"],
        row["bound"],
    )
