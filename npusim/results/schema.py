"""Columns, which follow from the types of rows. A row is a dict that mypy checks, so users get it as it is."""

from collections.abc import Mapping
from types import UnionType
from typing import Any, Literal, TypeVar, cast, get_args, get_type_hints

from compiler.ir.program import Pipe
from npusim.device.timeline import CAUSES
from npusim.results import tables

Row = dict[str, Any]
"""Of a table whose columns the user chooses, as in a sweep."""
Columns = dict[str, Any]
"""Column names with their types: bool, int, float, str, or a list of these, such as `list[list[int]]`."""
Typed = TypeVar("Typed", bound=Mapping[str, Any])

CauseColumn = Literal[
    "cause_cube_us",
    "cause_vector_us",
    "cause_l1_feed_us",
    "cause_port_us",
    "cause_l2_us",
    "cause_dram_us",
    "cause_pcie_us",
    "cause_scalar_us",
    "cause_launch_us",
    "cause_event_wait_us",
    "cause_imbalance_us",
    "cause_aicpu_us",
    "cause_link_us",
]
PathColumn = Literal[CauseColumn, "cause_host_us"]
PipeColumn = Literal[
    "pipe_scalar_us",
    "pipe_mte2_us",
    "pipe_mte1_us",
    "pipe_cube_us",
    "pipe_fixpipe_us",
    "pipe_vector_scalar_us",
    "pipe_vector_mte2_us",
    "pipe_vector_us",
    "pipe_mte3_us",
]

CAUSE_COLUMNS: dict[str, CauseColumn] = dict(zip(CAUSES, get_args(CauseColumn), strict=True))
PATH_COLUMNS: dict[str, PathColumn] = {**CAUSE_COLUMNS, "host": "cause_host_us"}
"""The critical path also leads through the host."""
PIPE_COLUMNS: dict[Pipe, PipeColumn] = dict(zip(Pipe, get_args(PipeColumn), strict=True))


def columns_of(kind: type) -> Columns:
    """Of a TypedDict. Any column may hold None."""
    hints = get_type_hints(kind)
    return {name: get_args(hint)[0] if isinstance(hint, UnionType) else hint for name, hint in hints.items()}


def blank(kind: type[Typed]) -> Typed:
    """A row to fill, with None in every column."""
    return cast(Typed, dict.fromkeys(kind.__annotations__))


TABLES: dict[str, Columns] = {
    "kernels": columns_of(tables.KernelRow),
    "layers": columns_of(tables.LayerRow),
    "critical_path": columns_of(tables.PathRow),
    "tasks": columns_of(tables.TaskRow),
    "host": columns_of(tables.HostRow),
    "pipes": columns_of(tables.PipeRow),
    "instructions": columns_of(tables.InstructionRow),
    "bandwidth": columns_of(tables.BandwidthRow),
    "memory": columns_of(tables.MemoryRow),
    "tensors": columns_of(tables.TensorRow),
}
NUMERICS = columns_of(tables.NumericsRow)
ALL_TABLES = TABLES | {"numerics": NUMERICS}
"""With the one that only a check of precision writes."""

COLLECTIVE_ENGINE = "HCCL"
"""The `engine` of a collective's row among the kernels."""
OF_OLDER_RUNS: Row = {"chips": 1, "rank": 0, "cause_link_us": 0.0, "cause_port_us": 0.0, "hccl_bytes": 0}
"""The figures and columns of a run that was saved before runs had them."""
