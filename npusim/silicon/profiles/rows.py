"""A profile's rows. What ran (`Row`) is kept apart from how it went (`Measurement`), so prediction cannot see that."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from compiler.ir import Shape
from compiler.ir.program import Pipe
from npusim.silicon.profiles.table import Table


class Operand(NamedTuple):
    """A tensor as the profiler lists it: its storage shape, and CANN's names without `DT_` and `FORMAT_`."""

    shape: Shape
    dtype: str
    format: str

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, slots=True)
class Row:
    """All that a prediction may depend on. Equal rows get equal predictions."""

    type: str
    inputs: tuple[Operand | None, ...] = ()
    """None stands for an absent optional input."""
    outputs: tuple[Operand | None, ...] = ()
    attributes_json: str = "{}"
    cache: str = ""
    """cold, warm, rotate:N, or empty for a kernel inside a model."""
    timer: str = "profiler"
    """profiler or events."""
    group: str = ""
    """The family to report its error under, where the file names one."""
    problem: str = ""
    """Why its cells could not be read."""

    @property
    def attributes(self) -> dict[str, Any]:
        return dict(json.loads(self.attributes_json))

    @property
    def input_shapes(self) -> str:
        """As the profiler writes them."""
        return ";".join(",".join(map(str, x.shape)) for x in self.inputs if x)


@dataclass(frozen=True, slots=True)
class Measurement:
    duration_us: float | None = None
    blocks: int | None = None
    pipe_us: Mapping[Pipe, float] = field(default_factory=dict)
    kernels: str = ""
    """The kernels whose times were summed."""
    core: str = ""
    """Where it ran: AI_CORE, AI_CPU, HCCL, ..."""


@dataclass(frozen=True, slots=True)
class Profile:
    """`rows`, `measurements`, `names` and the table's records run in step."""

    rows: list[Row]
    measurements: list[Measurement]
    names: list[str]
    table: Table

    @property
    def is_in_order(self) -> bool:
        """Whether it lists a run's kernels one after another, as a profiler does, and not a selection of them."""
        return self.table.column("starttimeus", "taskstarttimeus", "starttime", "taskstarttime") is not None
