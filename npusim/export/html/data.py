"""What the page shows of a run, as compact plain data."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from npusim.results.attribution import causes_of, cube_busy_us, cube_useful_us, slowest_layers, summed_causes
from npusim.results.record import Record
from npusim.results.schema import PIPE_COLUMNS, Row

MOST_LAYERS = 8
MOST_SAMPLES = 4000
_KIND = ("type", "ops", "engine", "family", "dtype", "tiling", "blocks", "macs", "issued_macs", "peak_macs_per_us")
_MEMORY = ("weights_bytes", "kv_cache_bytes", "activations_bytes", "workspace_bytes")


def run_data(result: Record) -> dict[str, Any]:
    return {
        **{key: getattr(result, key) for key in ("summary", "options", "chip", "warnings", "advice", "elided")},
        "params": result.source.get("params", {}),
        "decisions": result.decisions,
        "causes": result.attribution,
        "outside": summed_causes(row for row in result.rows("critical_path") if not row["in_latency"]),
        "layers": slowest_layers(result.rows("layers"), MOST_LAYERS),
        **_kernels(result),
        "activity": _activity(result),
        "bandwidth": _series(result.rows("bandwidth"), ("dram_gb_s", "l2_gb_s")),
        "memory": _series(result.rows("memory"), _MEMORY),
    }


def _rounded(times_us: Mapping[str, float]) -> dict[str, float]:
    return {name: round(time_us, 3) for name, time_us in times_us.items() if time_us >= 0.0005}


def _kernels(result: Record) -> dict[str, list[Row]]:
    """Kernels that do the same work, as a model's repeated layers do, share a `kind`."""
    critical = {row["task"] for row in result.rows("critical_path") if row["kind"] == "kernel"}
    kinds: dict[str, tuple[int, Row]] = {}
    kernels = []
    for row in result.rows("kernels"):
        kind = {key: row[key] for key in _KIND} | {side: _operands(row, side) for side in ("input", "output")}
        number, _ = kinds.setdefault(repr((kind, row["attributes"])), (len(kinds), kind))
        kernels.append(
            {
                **{key: row[key] for key in ("name", "layers", "stream", "bound", "cut_reason")},
                "kind": number,
                "start": round(row["start_us"], 3),
                "time": round(row["duration_us"], 3),
                "critical": row["task"] in critical,
                "busy": round(cube_busy_us(row, result.chip["cores"]["cube"]), 3),
                "useful": round(cube_useful_us(row), 3),
                "dram": round(row["dram_bytes"]),
                "l2": round(row["l2_bytes"]),
                "causes": _rounded(causes_of(row)),
                "pipes": _rounded({str(pipe): row[column] for pipe, column in PIPE_COLUMNS.items()}),
            }
        )
    return {"kinds": [kind for _, kind in kinds.values()], "kernels": kernels}


def _operands(kernel: Row, side: str) -> list[str]:
    operands = zip(*(kernel[f"{side}_{part}"] or () for part in ("dtypes", "shapes", "formats")))
    return [f"{dtype}[{', '.join(map(str, shape))}] {layout}".removesuffix(" ND") for dtype, shape, layout in operands]


def _activity(result: Record) -> list[Row]:
    """The timeline's slices that are no kernels."""
    working = [(call, "Host", "host") for call in result.rows("host") if not call["waiting"]]
    for task in result.rows("tasks"):
        if task["kind"] == "copy":
            working.append((task, f"DMA {task['dma_engine']}", "dram" if "d2d" in task["dma_engine"] else "pcie"))
        elif task["kind"] == "wait" and task["end_us"] > task["start_us"]:
            working.append((task, f"Stream {task['stream']}", "event_wait"))
    return [
        {"lane": lane, "name": row["name"], "bound": cause}
        | {"start": round(row["start_us"], 3), "time": round(row["end_us"] - row["start_us"], 3)}
        for row, lane, cause in working
    ]


def _series(rows: Sequence[Row], columns: Sequence[str]) -> dict[str, list[float]]:
    """Steps over time. Past `MOST_SAMPLES`, neighbours merge: rates into their mean, and sizes into their peak."""
    stride = -(-len(rows) // MOST_SAMPLES) or 1
    series: dict[str, list[float]] = {"time_us": [round(row["time_us"], 3) for row in rows[::stride]]}
    for column in columns:
        merge = _peak if column.endswith("_bytes") else _mean
        series[column] = [
            round(merge(rows[at : at + stride + 1], stride, column)) for at in range(0, len(rows), stride)
        ]
    return series


def _peak(rows: Sequence[Row], count: int, column: str) -> float:
    return max(row[column] for row in rows[:count])


def _mean(rows: Sequence[Row], _count: int, column: str) -> float:
    length_us = rows[-1]["time_us"] - rows[0]["time_us"]
    area = sum(row[column] * (following["time_us"] - row["time_us"]) for row, following in pairwise(rows))
    return area / length_us if length_us else rows[0][column]
