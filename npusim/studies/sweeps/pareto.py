"""The Pareto front: the points that no other beats on one objective without losing on another."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from compiler.errors import OptionError, suggestion
from npusim.results.schema import Columns, Row
from npusim.results.summary import FIGURES
from npusim.studies.sweeps.axes import Axis

_DELAYS = ("_us", "_ns", "_cycles", "cycles_per_byte", "cycles_per_step")


class Objective(NamedTuple):
    column: str
    maximise: bool = False


def choose_objectives(
    axes: Sequence[Axis], minimise: Sequence[str], maximise: Sequence[str], figures: Columns = FIGURES
) -> list[Objective]:
    """By default: low latency, a modest chip in each varied value, and high throughput if the batch is varied."""
    numeric = [axis.key for axis in axes if axis.is_numeric] + [
        name for name, kind in figures.items() if kind in (int, float)
    ]
    for column in (*minimise, *maximise):
        if column not in numeric:
            raise OptionError(f"'{column}' is no numeric column of the results.{suggestion(column, numeric)}")
    if minimise or maximise:
        return [Objective(column) for column in minimise] + [Objective(column, True) for column in maximise]
    trades = [
        Objective(axis.key, axis.key.endswith(_DELAYS)) for axis in axes if axis.kind == "chip" and axis.is_numeric
    ]
    if any(axis.key == "batch" for axis in axes):
        trades.append(Objective("samples_per_s", True))
    return [Objective("latency_us"), *(trades or [Objective("peak_memory_bytes")])]


def mark_front(rows: Sequence[Row], axes: Sequence[Axis], objectives: Sequence[Objective]) -> None:
    """Sets `pareto`. Points that do different work, such as two sequence lengths, are not compared."""
    traded = {"batch", "quant", "dtype", *(objective.column for objective in objectives)}
    work = [axis.key for axis in axes if axis.changes_the_work and axis.key not in traded]
    groups = defaultdict(list)
    for row in rows:
        row["pareto"] = False
        if row["error"] is None and all(row[objective.column] is not None for objective in objectives):
            groups[tuple(row[key] for key in work)].append(row)
    for group in groups.values():
        costs = [[-row[column] if maximise else row[column] for column, maximise in objectives] for row in group]
        for position in front(costs):
            group[position]["pareto"] = True


def front(costs: Sequence[Sequence[float]]) -> list[int]:
    """In sorted order a point can be beaten only by an earlier one, and then by one that is on the front."""
    costs = [[float(f"{cost:.9g}") for cost in point] for point in costs]  # rounding noise is no advantage
    values = np.array(costs)
    best, kept = np.empty_like(values), []  # type: ignore[var-annotated]
    for position in sorted(range(len(costs)), key=lambda at: tuple(costs[at])):
        rivals, point = best[: len(kept)], values[position]
        if not np.any((rivals <= point).all(axis=1) & (rivals < point).any(axis=1)):
            best[len(kept)] = point
            kept.append(position)
    return kept
