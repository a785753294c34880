"""What the device records as it runs. Times are in microseconds from the device's creation."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from compiler.ir.program import Pipe, TileProgram
from compiler.timing.collectives import Collective

CAUSES = (
    *("cube", "vector", "l1_feed", "port", "l2", "dram", "pcie", "scalar"),
    *("launch", "event_wait", "imbalance", "aicpu", "link"),
)
"""What time can be spent on. A kernel's `bound` is one of these."""


class CoreActivity(NamedTuple):
    """What some cores, all alike, did during one phase of a kernel. Times are shares of the kernel's duration."""

    first_core: int
    """A position in the task's `cube_cores` (or `vector_cores`, for a vector phase on a split chip)."""
    cores: int
    on_vector_cores: bool
    start: float
    end: float
    busy: dict[Pipe, float]


class InstructionSpan(NamedTuple):
    """One instruction of one core. Times are shares of the kernel's duration."""

    core: int
    on_vector_cores: bool
    pipe: Pipe
    label: str
    start: float
    end: float


@dataclass(frozen=True, slots=True)
class KernelStats:
    causes_us: dict[str, float]
    """The kernel's duration split among `CAUSES`."""
    pipe_us: dict[Pipe, float]
    """Each pipe's busy time, as a mean over the kernel's cores."""
    dram_bytes: float
    l2_bytes: float
    """Everything that its cores moved to and from global memory."""
    hit_shares: tuple[float, ...]
    """For each operand, the share of its first reads that L2 served."""
    activity: tuple[CoreActivity, ...]
    instructions: tuple[InstructionSpan, ...] = ()

    @property
    def bound(self) -> str:
        return max(self.causes_us, key=self.causes_us.__getitem__)


class HostRecord(NamedTuple):
    name: str
    start_us: float
    end_us: float
    waiting: bool = False
    """The host was blocked on the device, not working."""


class RankTask(NamedTuple):
    """A task on another simulated rank."""

    rank: int
    task: int


class CollectiveStats(NamedTuple):
    collective: Collective
    algorithm: str
    engine: Literal["vector", "sdma"]
    link_bytes: float
    """What this rank sent, or received if that is more."""
    met_us: float
    """When the last rank of the group came. Until then this one only waited."""
    waited_for: RankTask | None
    """That rank's task, if this one had to wait for it."""


@dataclass(slots=True, eq=False)
class TaskRecord:
    index: int
    name: str
    kind: Literal["kernel", "copy", "collective", "record", "wait"]
    stream: int
    issued_us: float
    issued_by: int | None
    """The position in `Timeline.host` of the call that issued it."""
    tag: object = None
    """Whatever the submitter attached, such as the plan's task."""
    start_us: float | None = None
    end_us: float | None = None
    released_by: int | None = None
    """The task whose end let it start, or for a wait end: its stream's previous task, the event's record or the last
    holder of its cores or engine. None if it waited for the host alone."""
    event_record: int | None = None
    """For a wait, the record task that it waits for."""
    cube_cores: tuple[int, ...] = ()
    vector_cores: tuple[int, ...] = ()
    aicpu_cores: tuple[int, ...] = ()
    engine: str = ""
    """For a copy, the DMA engine: h2d0, d2h1, d2d0, ..."""
    nbytes: int = 0
    program: TileProgram | None = None
    stats: KernelStats | None = None
    collective: CollectiveStats | None = None


class BandwidthSample(NamedTuple):
    """Rates that hold from `time_us` until the next sample."""

    time_us: float
    dram_gb_s: float
    l2_gb_s: float
    h2d_gb_s: float
    d2h_gb_s: float


@dataclass(slots=True)
class Timeline:
    host: list[HostRecord] = field(default_factory=list)
    tasks: list[TaskRecord] = field(default_factory=list)
    bandwidth: list[BandwidthSample] = field(default_factory=list)
