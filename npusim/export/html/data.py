"""What the page shows of a run, as compact plain data. Of ranks that share a plan, the first stands for all."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Final

from npusim.export.html.tokens import token_parts
from npusim.export.html.waits import Waits
from npusim.results.attribution import block_pattern, causes_of, cube_busy_us, cube_useful_us, main_layer, summed_causes
from npusim.results.energy import energy_lines
from npusim.results.record import Record
from npusim.results.schema import PIPE_COLUMNS, TABLES, Row
from npusim.results.tables import HostRow, KernelRow, TaskRow, operands_of
from npusim.results.wording import doubt_lines, range_basis, scope_lines

MOST_SAMPLES = 4000
_KIND: Final = (
    "type",
    "ops",
    "engine",
    "family",
    "dtype",
    "tiling",
    "blocks",
    "macs",
    "issued_macs",
    "peak_macs_per_us",
)
_RECORDED = ("summary", "options", "chip", "system", "warnings", "advice", "elided", "decisions")


def run_data(result: Record) -> dict[str, Any]:
    return {
        **{key: getattr(result, key) for key in _RECORDED},
        "params": result.source.get("params", {}),
        "causes": result.attribution,
        "energy": list(energy_lines(result.summary)),
        "notes": [*scope_lines(result.summary), *doubt_lines(result.summary, result.chip)],
        "range_basis": range_basis(result.summary),
        "played_us": max((row["end_us"] for row in (*result.rows("tasks"), *result.rows("host"))), default=0.0),
        "has_values": bool(result.outputs),
        "numerics": result.rows("numerics"),
        "token": token_parts(result),
        "outside": summed_causes(row for row in result.rows("critical_path") if not row["in_latency"]),
        **_kernels(result),
        "ranks": [_rank(result.of_rank(rank), rank) for rank in result.planned_ranks],
    }


def _rounded(times_us: Mapping[str, float]) -> dict[str, float]:
    return {name: round(time_us, 3) for name, time_us in times_us.items() if time_us >= 0.0005}


def _kernels(result: Record) -> dict[str, list[Row]]:
    """Kernels that do the same work, as a model's repeated layers do, share a `kind`."""
    on_path, waits = _on_path(result), Waits(result)
    kinds: dict[str, tuple[int, Row]] = {}
    kernels = []
    for row in result.counted_kernels:
        kind = {key: row[key] for key in _KIND} | {side: _operands(row, side) for side in ("input", "output")}
        number, _ = kinds.setdefault(repr((kind, row["attributes"])), (len(kinds), kind))
        kernels.append(
            {
                **{key: row[key] for key in ("name", "layers", "rank", "stream", "bound", "cut_reason")},
                "layer": (layer := main_layer(row)),
                "pattern": block_pattern(layer),
                "kind": number,
                "start": round(row["start_us"], 3),
                "time": round(row["duration_us"], 3),
                "path": _rounded(
                    {cause: (row["repeats"] or 1) * us for cause, us in on_path.get(row["task"], {}).items()}
                ),
                **waits.before(row)._asdict(),
                "busy": round(cube_busy_us(row, result.chip["cores"]["cube"]), 3),
                "useful": round(cube_useful_us(row), 3),
                "dram": round(row["dram_bytes"]),
                "l2": round(row["l2_bytes"]),
                "link": round(row["link_bytes"] or 0),
                "causes": _rounded(causes_of(row)),
                "pipes": _rounded({str(pipe): row[column] for pipe, column in PIPE_COLUMNS.items()}),
            }
        )
    return {"kinds": [kind for _, kind in kinds.values()], "kernels": kernels}


def _on_path(result: Record) -> dict[int, Counter[str]]:
    """Each shown kernel's part of the latency, with the gap before it, whichever rank the path leads through."""
    by_name = {row["name"]: row["task"] for row in result.counted_kernels}
    shown: dict[int | None, int | None] = {row["task"]: by_name.get(row["name"]) for row in result.rows("kernels")}
    shown |= {row["task"]: row["task"] for row in result.counted_kernels}
    times: dict[int, Counter[str]] = {}
    task = None
    for step in reversed(result.rows("critical_path")):  # a wait for the host goes to the kernel that follows it
        task = shown.get(step["task"], task)
        if step["in_latency"] and task is not None:
            times.setdefault(task, Counter()).update(causes_of(step))
    return times


def _operands(kernel: KernelRow, side: str) -> list[str]:
    return [f"{x.dtype}{x.shape} {x.format}".removesuffix(" ND") for x in operands_of(kernel, side)]


def _rank(result: Record, rank: int) -> Row:
    """Its memory, and the timeline's slices that are no kernels."""
    working: list[tuple[HostRow | TaskRow, str, str]] = [
        (call, "Host", "host") for call in result.rows("host") if not call["waiting"]
    ]
    for task in result.rows("tasks"):
        if task["kind"] == "copy" and (engine := task["dma_engine"]):
            working.append((task, f"DMA {engine}", "dram" if "d2d" in engine else "pcie"))
    activity = [
        {"lane": lane, "name": row["name"], "bound": cause}
        | {"start": round(row["start_us"], 3), "time": round(row["end_us"] - row["start_us"], 3)}
        for row, lane, cause in working
    ]
    return {"rank": rank, "activity": activity, "memory": _memory(result.rows("memory"))}


def _memory(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[float]]:
    """Steps over time. Past `MOST_SAMPLES`, neighbours merge into their peak."""
    stride = -(-len(rows) // MOST_SAMPLES) or 1
    spans = [rows[at : at + stride] for at in range(0, len(rows), stride)]
    columns = (column for column in TABLES["memory"] if column.endswith("_bytes"))
    sizes = {column: [max(row[column] for row in span) for span in spans] for column in columns}
    return {"time_us": [round(span[0]["time_us"], 3) for span in spans], **sizes}
