"""A calibration as tables and figures of merit. Every prediction comes from a fit that did not see the workload."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from compiler.target import Chip
from compiler.timing.estimate import CostModel
from compiler.timing.overheads import gaps_us
from npusim.calibration.partition.calibrate import Studied
from npusim.calibration.partition.fitting import stack_of
from npusim.results.parquet import parquet_bytes
from npusim.results.schema import Row

MODELS = ("before", "shipped", "after")


class Tables(NamedTuple):
    kernels: list[Row]
    partitions: list[Row]
    """The sampled ones."""
    plans: list[Row]
    """What `rules` and `cost` choose."""
    small_graphs: list[Row]


def tables_of(studied: Sequence[Studied], chip: Chip) -> Tables:
    tables = Tables([], [], [], [])
    for each in studied:
        label, kernels = {"workload": each.name, "family": each.family}, each.sample["kernels"]
        stack = stack_of(kernels)
        predicted = {name: stack.times_us(CostModel(chip, c))[:, 0] for name, c in each.models.items()}
        for number, kernel in enumerate(kernels):
            facts = {key: value for key, value in kernel.items() if key not in ("start", "phases")}
            times = {f"{name}_us": float(predicted[name][number]) for name in MODELS}
            tables.kernels.append(label | {"kernel": number} | facts | times)
        for partition in each.sample["partitions"]:
            members = partition["kernels"]
            between_us = gaps_us(len(members), chip)
            times = {f"{name}_us": float(predicted[name][members].sum() + between_us) for name in MODELS}
            tables.partitions.append(label | partition | {"kernels": len(members)} | times)
        tables.plans.extend(label | row for row in each.trial["plans"])
        tables.small_graphs.extend(label | row for row in each.trial["small_graphs"])
    return tables


def merits(tables: Tables, model: str) -> dict[str, float | None]:
    """Errors and regrets are shares. A figure is None where there is too little to work it out."""
    key, kernel_errors = f"{model}_us", errors(tables.kernels, model)
    by_workload: dict[str, list[Row]] = {}
    for row in tables.partitions:
        by_workload.setdefault(row["workload"], []).append(row)
    choices = [rows for rows in by_workload.values() if len(rows) > 2]
    picked = [min(rows, key=lambda row: row[key])["simulated_us"] / _least_us(rows) - 1 for rows in choices]
    return {
        "kernel_error_median": float(np.median(kernel_errors)),
        "kernel_error_p90": float(np.percentile(kernel_errors, 90)),
        "kernel_error_p99": float(np.percentile(kernel_errors, 99)),
        "model_error_median": float(np.median(errors(tables.plans, model))),
        "kernel_rank_correlation": _rank_correlation(tables.kernels, key),
        "partition_rank_correlation": _mean([_rank_correlation(rows, key) for rows in choices]),
        "sampled_regret": _mean(picked),
        "regret": _mean(regrets(tables, model)),
    }


def errors(rows: Sequence[Row], model: str) -> list[float]:
    return [abs(row[f"{model}_us"] / row["simulated_us"] - 1) for row in rows]


def regrets(tables: Tables, model: str) -> list[float]:
    return [row[f"{model}_us"] / row["best_us"] - 1 for row in tables.small_graphs]


def parquet_files(tables: Tables, studied: Sequence[Studied]) -> dict[str, bytes]:
    named = {**tables._asdict(), "features": list(_feature_rows(studied))}
    return {f"{name}.parquet": parquet_bytes(rows, _columns(rows)) for name, rows in named.items() if rows}


def _feature_rows(studied: Sequence[Studied]) -> Iterator[Row]:
    """The amounts of each phase's slowest cores."""
    phases = [
        ({"workload": each.name, "kernel": number, "phase": phase}, amounts)
        for each in studied
        for number, kernel in enumerate(each.sample["kernels"])
        for phase, amounts in enumerate(kernel["phases"])
    ]
    names = sorted({name for _, amounts in phases for name in amounts})
    return (label | {name: float(amounts.get(name, 0)) for name in names} for label, amounts in phases)


def _columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {name: float if name.endswith("_us") else type(value) for name, value in rows[0].items()}


def _least_us(rows: Sequence[Row]) -> float:
    return float(min(row["simulated_us"] for row in rows))


def _rank_correlation(rows: Sequence[Row], key: str) -> float | None:
    from scipy.stats import spearmanr

    sides = [[row[name] for row in rows] for name in (key, "simulated_us")]
    return float(spearmanr(*sides).statistic) if all(len(set(side)) > 1 for side in sides) else None


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
