"""The critical path summed by cause and by layer."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from npusim.results.path import CriticalPath, Stretch
from npusim.results.schema import PATH_COLUMNS, blank
from npusim.results.tables import KernelRow, LayerRow, PathRow

NO_LAYER = "(host and copies)"
_BLOCK_NUMBER = re.compile(r"(?<![^./_])\d+(?=[./])")


class AlikeLayers(TypedDict):
    name: str
    time_us: float
    causes: dict[str, float]


def by_cause(stretches: Iterable[Stretch]) -> dict[str, float]:
    totals = dict.fromkeys(PATH_COLUMNS, 0.0)
    for stretch in stretches:
        for cause, time_us in stretch.causes_us.items():
            totals[cause] += time_us
    return totals


def causes_of(row: Mapping[str, Any]) -> dict[str, float]:
    """The causes of a summary or of a table's row that took any time, the largest first."""
    times = ((cause, row.get(column) or 0.0) for cause, column in PATH_COLUMNS.items())
    return dict(sorted((item for item in times if item[1] > 0), key=lambda item: -item[1]))


def summed_causes(rows: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for row in rows:
        total.update(causes_of(row))
    return dict(total)


def block_pattern(layer: str) -> str:
    return _BLOCK_NUMBER.sub("*", layer)


def slowest_layers(layers: Iterable[LayerRow], count: int) -> list[AlikeLayers]:
    """Layers that differ only in the number of their block count as one, named like `layers.*.mlp x32`."""
    alike: dict[str, list[LayerRow]] = {}
    for row in layers:
        alike.setdefault(block_pattern(row["layer"]), []).append(row)
    times_us = {pattern: sum(row["critical_us"] for row in rows) for pattern, rows in alike.items()}
    return [
        {
            "name": f"{pattern} x{len(alike[pattern])}" if len(alike[pattern]) > 1 else alike[pattern][0]["layer"],
            "time_us": times_us[pattern],
            "causes": summed_causes(alike[pattern]),
        }
        for pattern in sorted(times_us, key=times_us.__getitem__, reverse=True)[:count]
    ]


def cube_busy_us(kernel: KernelRow, cube_cores: int) -> float:
    """How long the Cube pipe worked, on padding too, as a mean over all of the chip's cores."""
    return kernel["pipe_cube_us"] * kernel["cube_cores"] / cube_cores


def cube_useful_us(kernel: KernelRow) -> float:
    """How long its useful MACs would take at the chip's peak."""
    return kernel["macs"] / kernel["peak_macs_per_us"] if kernel["macs"] and kernel["peak_macs_per_us"] else 0.0


def main_layer(kernel: KernelRow) -> str:
    """Of the layers fused into a kernel, the one that it is named after."""
    layers = kernel["layers"] or [kernel["name"]]
    return max((layer for layer in layers if kernel["name"].startswith(layer)), key=len, default=layers[0])


def path_rows(path: CriticalPath, kernels: Sequence[KernelRow]) -> list[PathRow]:
    layers: dict[int | None, str] = {row["task"]: main_layer(row) for row in kernels}
    rows = []
    for stretches in path:
        for stretch in stretches:
            row = blank(PathRow)
            row |= {
                "kind": stretch.kind,
                "name": stretch.name,
                "task": stretch.task,
                "layer": layers.get(stretch.task),
                "in_latency": stretches is path.latency,
                "start_us": stretch.start_us,
                "end_us": stretch.end_us,
                "rank": stretch.rank,
            }
            for cause, column in PATH_COLUMNS.items():
                row[column] = stretch.causes_us.get(cause, 0.0)
            rows.append(row)
    return rows


def layer_rows(
    path: CriticalPath, kernels: Sequence[KernelRow], counted: Sequence[KernelRow], cube_cores: int
) -> list[LayerRow]:
    """A kernel, the gap before it and the host's work to launch it all count for its main layer.

    The path may lead through any of the `kernels`. The other columns add up those that are `counted`.
    """
    layers: dict[int | None, str] = {row["task"]: main_layer(row) for row in kernels}
    members: dict[str, list[KernelRow]] = {}
    for row in counted:
        members.setdefault(layers[row["task"]], []).append(row)
    stretches: dict[str, list[Stretch]] = {layer: [] for layer in members}
    for stretch in path.latency:
        stretches.setdefault(layers.get(stretch.task, NO_LAYER), []).append(stretch)
    return [_layer_row(layer, members.get(layer, []), by_cause(own), cube_cores) for layer, own in stretches.items()]


def _layer_row(layer: str, kernels: Sequence[KernelRow], causes: Mapping[str, float], cube_cores: int) -> LayerRow:
    critical_us = sum(causes.values())
    summed = blank(LayerRow)
    for cause, time_us in causes.items():
        summed[PATH_COLUMNS[cause]] = time_us
    return summed | {
        "layer": layer,
        "fused_layers": [name for name in dict.fromkeys(n for row in kernels for n in row["layers"]) if name != layer],
        "types": list(dict.fromkeys(row["type"] for row in kernels)),
        "kernel_count": len(kernels),
        "kernel_us": float(sum(row["duration_us"] for row in kernels)),
        "critical_us": critical_us,
        "bound": max(causes, key=causes.__getitem__) if critical_us else None,
        "cube_busy_us": float(sum(cube_busy_us(row, cube_cores) for row in kernels)),
        "cube_useful_us": float(sum(map(cube_useful_us, kernels))),
        "macs": float(sum(row["macs"] or 0 for row in kernels)),
        "issued_macs": float(sum(row["issued_macs"] or 0 for row in kernels)),
        "dram_bytes": float(sum(row["dram_bytes"] for row in kernels)),
    }
