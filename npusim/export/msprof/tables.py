"""The profiler's CSV files, each as records with the header first."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, cast

from compiler.ir.program import Pipe
from npusim.export.msprof.clock import STEP, nanoseconds, overlap, timestamp
from npusim.export.msprof.communication import profiler_names
from npusim.results.attribution import cube_busy_us
from npusim.results.encoding import json_text
from npusim.results.record import Record
from npusim.results.schema import COLLECTIVE_ENGINE, PIPE_COLUMNS, Row
from npusim.results.tables import KernelRow, operands_of
from npusim.silicon.replay.draft import DRAM_BYTES, HIT_SHARES

NO_MODEL = 2**32 - 1
MOST_STRUCTURE_CHARACTERS = 120_000
"""Python's CSV reader, which Ascend's tools use, refuses a file with a cell of over 128 KiB."""
_DTYPES = {
    "fp64": "DOUBLE",
    "fp32": "FLOAT",
    "fp16": "FLOAT16",
    "bf16": "DT_BF16",
    "fp8_e4m3": "FLOAT8_E4M3FN",
    "fp8_e5m2": "FLOAT8_E5M2",
}
_IDENTITY = (
    *("Step Id", "Device_id", "Model ID", "Task ID", "Stream ID", "Name", "Type", "OP State", "Accelerator Core"),
    *("Start Time(us)", "Duration(us)", "Wait Time(us)", "Block Dim", "Mix Block Dim", "HF32 Eligible"),
    *(f"{side} {part}" for side in ("Input", "Output") for part in ("Shapes", "Data Types", "Formats")),
)
_CUBE_PIPES = {"mac": "cube", "scalar": "scalar", "mte1": "mte1", "mte2": "mte2", "fixpipe": "fixpipe"}
_VECTOR_PIPES = {"vec": "vector", "scalar": "scalar", "mte2": "mte2", "mte3": "mte3"}
_MIXED_VECTOR_PIPES = {**_VECTOR_PIPES, "scalar": "vector_scalar", "mte2": "vector_mte2"}
_COUPLED_PIPES = {"vec": "vector", "mac": "cube", "scalar": "scalar", "mte1": "mte1", "mte2": "mte2", "mte3": "mte3"}


def core_type(kernel: KernelRow) -> str:
    return "MIX_AIC" if kernel["engine"] == "MIX" else str(kernel["engine"])


def kernel_details(result: Record) -> Iterator[list[str]]:
    """The profiler's columns, then `Attributes` and `Cache`, which tell `replay` what the shapes do not."""
    split, kernels = result.chip["cores"]["split"], result.rows("kernels")
    yield [*_IDENTITY, *_counters(cast(KernelRow, defaultdict(float)), result.chip, split), "Attributes", "Cache"]
    ended_ns: dict[tuple[int, int], int] = {}
    names = profiler_names(result)
    for row in kernels:
        start_ns, end_ns = nanoseconds(row["start_us"]), nanoseconds(row["start_us"] + row["duration_us"])
        stream = row["rank"], row["stream"]
        wait_ns, ended_ns[stream] = start_ns - ended_ns.get(stream, start_ns), end_ns
        attributes, name = _attributes(row), names.get(row["task"], row["name"])
        cells = [
            *(STEP, row["rank"], NO_MODEL, row["task"], row["stream"], name, row["type"], "static", core_type(row)),
            *(timestamp(start_ns), timestamp(end_ns - start_ns), timestamp(wait_ns)),
            row["blocks"] or 0 if row["engine"] != "AI_CPU" else 0,
            row["vector_cores"] if row["engine"] == "MIX" else 0,
            "YES" if attributes.get("hf32") else "NO",
            *_operands(row, "input"),
            *_operands(row, "output"),
            *_counters(row, result.chip, split).values(),
            json_text(attributes),
            _cache(row),
        ]
        yield [str(cell) or "N/A" for cell in cells]  # MindStudio Insight drops a row that ends in an empty cell


def _operands(kernel: KernelRow, side: str) -> tuple[str, str, str]:
    if not (operands := operands_of(kernel, side)):
        return "N/A", "N/A", "N/A"
    shapes = ";".join(",".join(map(str, x.storage_shape)) for x in operands)
    dtypes = ";".join(_DTYPES.get(x.dtype, x.dtype.upper()) for x in operands)
    return f'"{shapes}"', dtypes, ";".join(x.format for x in operands)


def _counters(kernel: KernelRow, chip: Row, split: bool) -> dict[str, str]:
    """A chip with split cores has one set of columns for each kind of core."""
    engine = kernel["engine"]
    if split:
        vector_pipes = _MIXED_VECTOR_PIPES if engine == "MIX" else _VECTOR_PIPES
        groups = [
            ("aicore_time(us)", "aic_", _CUBE_PIPES, kernel["cube_cores"]),
            ("aiv_time(us)", "aiv_", vector_pipes, kernel["vector_cores"]),
        ]
    else:
        groups = [("aicore_time(us)", "", _COUPLED_PIPES, kernel["cube_cores"])]
    cells = {}
    for title, prefix, pipes, cores in groups:
        core_us = kernel["duration_us"] if cores else 0.0
        cells[title], cells[f"{prefix}total_cycles"] = f"{core_us:.3f}", f"{core_us * cores * chip['clock_mhz']:.0f}"
        for name, pipe in pipes.items():
            busy_us = kernel[PIPE_COLUMNS[Pipe(pipe)]] if cores else 0.0
            cells[f"{prefix}{name}_time(us)"] = f"{busy_us:.3f}"
            cells[f"{prefix}{name}_ratio"] = f"{busy_us / (core_us or 1):.3f}"
    on_cube = cube_busy_us(kernel, chip["cores"]["cube"]) > 0
    cells["cube_utilization(%)"] = f"{100 * kernel['cube_cores'] / chip['cores']['cube'] * on_cube:.3f}"
    return dict.fromkeys(cells, "N/A") if engine in ("AI_CPU", COLLECTIVE_ENGINE) else cells


def _attributes(kernel: KernelRow) -> dict[str, Any]:
    attributes = {
        key: value for key, value in json.loads(kernel["attributes"] or "{}").items() if value not in (None, [])
    }
    if fused := list(kernel["ops"]):
        fused.remove(kernel["type"] if kernel["type"] in fused else fused[0])
        attributes |= {"fused": fused} if fused else {}
    if kernel["structure"] and len(kernel["structure"]) <= MOST_STRUCTURE_CHARACTERS:
        attributes = {"structure": json.loads(kernel["structure"])}
    elif kernel["family"] == "matmul" and kernel["output_shapes"]:
        attributes["rows"] = kernel["output_shapes"][0][-2]
    if kernel["group"]:
        attributes["group"] = kernel["group"]
    if kernel["input_l2_hit_shares"] is not None:
        attributes[HIT_SHARES] = [round(share, 4) for share in kernel["input_l2_hit_shares"]]
        attributes[DRAM_BYTES] = round(kernel["dram_bytes"])
    return attributes


def _cache(kernel: KernelRow) -> str:
    shares = set(kernel["input_l2_hit_shares"] or ())
    if kernel["group"]:
        return ""
    return "warm" if not kernel["dram_bytes"] else "cold" if shares == {0} else ""


def op_statistic(result: Record) -> Iterator[list[str]]:
    groups: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    totals_us: dict[str, float] = defaultdict(float)
    for row in result.rows("kernels"):
        groups[str(row["rank"]), row["type"], core_type(row)].append(row["duration_us"])
        totals_us[str(row["rank"])] += row["duration_us"]
    times = [f"{name} Time(us)" for name in ("Total", "Min", "Avg", "Max")]
    yield ["Device_id", "OP Type", "Core Type", "Count", *times, "Ratio(%)"]
    for names, own in sorted(groups.items(), key=lambda item: -sum(item[1])):
        figures = sum(own), min(own), sum(own) / len(own), max(own), 100 * sum(own) / totals_us[names[0]]
        yield [*names, str(len(own)), *(f"{figure:.3f}" for figure in figures)]


def step_trace_time(result: Record) -> Iterator[list[str]]:
    yield ["Device_id", "Step", *_step_times_ns(result.of_rank(result.ranks[0][0]))]
    for rank, *_ in result.ranks:
        yield [str(rank), str(STEP), *map(timestamp, _step_times_ns(result.of_rank(rank)).values())]


def _step_times_ns(result: Record) -> dict[str, int]:
    totals = {name: sum(end - start for start, end in spans) for name, spans in overlap(result).items()}
    exposed_ns = totals["Communication(Not Overlapped)"]
    return {
        "Computing": totals["Computing"],
        "Communication(Not Overlapped)": exposed_ns,
        "Overlapped": totals["Communication"] - exposed_ns,
        "Communication": totals["Communication"],
        "Free": totals["Free"],
        "Stage": totals["Computing"] + exposed_ns + totals["Free"] - totals["Bubble"],
        "Bubble": totals["Bubble"],
        "Communication(Not Overlapped and Exclude Receive)": exposed_ns - totals["Bubble"],
        "Preparing": nanoseconds(min((row["start_us"] for row in result.rows("kernels")), default=0)),
    }
