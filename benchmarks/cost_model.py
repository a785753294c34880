"""The calibrated cost model's error on held-out families, on presets and with a chip value changed fourfold."""

from benchmarks.bench import Bench, Report, table
from compiler.target import load_chip
from npusim.batch.schedule import Pool
from npusim.calibration.partition.calibrate import SMALL_GRAPHS, calibrate, default_suite
from npusim.calibration.partition.report import merits, tables_of
from npusim.options.settings import Settings
from npusim.studies.entries import workloads_of

CHANGES: dict[str, list[dict[str, int]]] = {"Ascend910B2": [{}, {"dram.bandwidth_gb_s": 400}], "Ascend310P3": [{}]}
FIGURES = {
    "kernel_error_median": "Subgraph error, median",
    "kernel_error_p90": "p90",
    "kernel_error_p99": "p99",
    "model_error_median": "Whole model, median",
    "regret": "Mean regret",
}


def report(bench: Bench) -> Report:
    rows = []
    for name in bench.chips or CHANGES:
        for changes in CHANGES.get(name, [{}]):
            chip, small_graphs = load_chip(name, changes), 0 if changes else SMALL_GRAPHS
            done = calibrate(workloads_of(default_suite(), Settings()), chip, Pool(), small_graphs=small_graphs)
            tables = tables_of(done.studied, chip)
            before, after = merits(tables, "before"), merits(tables, "after")
            cells = ["" if after[key] is None else f"{after[key]:.1%} ({before[key]:.1%})" for key in FIGURES]
            settings = ", ".join(f"`{key}={value}`" for key, value in changes.items())
            rows.append([name, settings, *cells])
    return Report(table("|>".join(["Chip|`--set`", *FIGURES.values()]), rows))
