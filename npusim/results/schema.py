"""The tables of a run. docs/reference/outputs.md describes each column."""

from typing import Any

from compiler.ir.program import Pipe
from npusim.device.timeline import CAUSES

Row = dict[str, Any]
Columns = dict[str, Any]
"""Column names with their types: bool, int, float, str, or a list that holds one of these, such as `[[int]]`."""

CAUSE_COLUMNS = {cause: f"cause_{cause}_us" for cause in CAUSES}
PATH_COLUMNS = {**CAUSE_COLUMNS, "host": "cause_host_us"}
"""The critical path also leads through the host."""
PIPE_COLUMNS = {pipe: f"pipe_{pipe}_us" for pipe in Pipe}


def _operands(side: str) -> Columns:
    return {
        f"{side}_names": [str],
        f"{side}_shapes": [[int]],
        f"{side}_storage_shapes": [[int]],
        f"{side}_dtypes": [str],
        f"{side}_formats": [str],
        f"{side}_bytes": int,
    }


TABLES: dict[str, Columns] = {
    "kernels": {
        "name": str,
        "type": str,
        "ops": [str],
        "engine": str,
        "stream": int,
        "start_us": float,
        "duration_us": float,
        "bound": str,
        "task": int,
        "family": str,
        "dtype": str,
        "layers": [str],
        "nodes": [str],
        "main_op": str,
        "attributes": str,
        "structure": str,
        **_operands("input"),
        **_operands("output"),
        "tiling": str,
        "blocks": int,
        "cube_cores": int,
        "vector_cores": int,
        "macs": float,
        "issued_macs": float,
        "peak_macs_per_us": float,
        "dram_bytes": float,
        "l2_bytes": float,
        "input_l2_hit_shares": [float],
        "workspace_bytes": int,
        **dict.fromkeys(CAUSE_COLUMNS.values(), float),
        **dict.fromkeys(PIPE_COLUMNS.values(), float),
        "cut_reason": str,
        "estimated_us": float,
        "estimate_terms": str,
        "group": [int],
        "link_bytes": float,
        "waited_us": float,
    },
    "layers": {
        "layer": str,
        "fused_layers": [str],
        "types": [str],
        "kernel_count": int,
        "kernel_us": float,
        "critical_us": float,
        "bound": str,
        **dict.fromkeys(PATH_COLUMNS.values(), float),
        "cube_busy_us": float,
        "cube_useful_us": float,
        "macs": float,
        "issued_macs": float,
        "dram_bytes": float,
    },
    "critical_path": {
        "kind": str,
        "name": str,
        "task": int,
        "layer": str,
        "in_latency": bool,
        "start_us": float,
        "end_us": float,
        **dict.fromkeys(PATH_COLUMNS.values(), float),
    },
    "tasks": {
        "task": int,
        "name": str,
        "kind": str,
        "stream": int,
        "issued_us": float,
        "start_us": float,
        "end_us": float,
        "host_call": int,
        "released_by": int,
        "event_record": int,
        "dma_engine": str,
        "copied_bytes": int,
        "aicpu_core_ids": [int],
        "waited_for": int,
    },
    "host": {"host_call": int, "name": str, "start_us": float, "end_us": float, "waiting": bool},
    "pipes": {
        "task": int,
        "core_kind": str,
        "core_ids": [int],
        "start_us": float,
        "end_us": float,
        **dict.fromkeys(PIPE_COLUMNS.values(), float),
    },
    "instructions": {
        "task": int,
        "core_kind": str,
        "core_id": int,
        "pipe": str,
        "label": str,
        "start_us": float,
        "end_us": float,
    },
    "bandwidth": dict.fromkeys(("time_us", "dram_gb_s", "l2_gb_s", "h2d_gb_s", "d2h_gb_s"), float),
    "memory": {
        "time_us": float,
        "weights_bytes": int,
        "kv_cache_bytes": int,
        "activations_bytes": int,
        "workspace_bytes": int,
        "hccl_bytes": int,
    },
    "tensors": {
        "name": str,
        "shape": [int],
        "dtype": str,
        "format": str,
        "size_bytes": int,
        "level": str,
        "l2_hit_share": float,
        "region": str,
        "offset_bytes": int,
        "producer": str,
        "first_us": float,
        "last_us": float,
    },
}
TABLES |= {name: columns | {"rank": int} for name, columns in TABLES.items() if name != "layers"}

COLLECTIVE_ENGINE = "HCCL"
"""The `engine` of a collective's row among the kernels."""
ONE_CHIP: Row = {"chips": 1, "rank": 0, "cause_link_us": 0.0, "hccl_bytes": 0}
"""The figures and columns of a run that was saved before runs had several chips."""
NUMERICS: Columns = {
    "layer": str,
    "node": str,
    "op": str,
    "dtype": str,
    "largest_value": float,
    "not_finite_share": float,
    "cosine": float,
    "relative_error": float,
    "keep": bool,
}
ALL_TABLES = TABLES | {"numerics": NUMERICS}
"""With the one that only a check of precision writes."""
