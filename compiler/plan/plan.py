"""The execution plan, as plain data: what each rank does, and the whole."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from compiler.ir import Graph, Node, Tensor
from compiler.ir.ranks import Parallelism, Shard
from compiler.kernels.kernel import Kernel, Subgraph
from compiler.kernels.stages import StagedSubgraph, Stages
from compiler.options import Decision, Options
from compiler.target import Chip
from compiler.target.system import System
from compiler.timing.collectives import Collective
from compiler.timing.l2 import Span


class Region(StrEnum):
    """Each region gets its base address at launch."""

    WEIGHTS = "weights"
    STATE = "state"  # graph inputs that stay on the device between runs, such as a KV cache
    IO = "io"  # the caller's buffers for inputs and outputs
    ACTIVATIONS = "activations"
    WORKSPACE = "workspace"


class Address(NamedTuple):
    region: Region
    offset: int
    nbytes: int

    def span(self, bases: Mapping[Region, int], chip: Chip) -> Span:
        """A scratchpad holds the lowest addresses of the activations, which the planner fills first."""
        is_kept = chip.l2.scratchpad and self.region is Region.ACTIVATIONS and self.nbytes
        kept_share = min(1.0, max(0, chip.l2.size_bytes - self.offset) / self.nbytes) if is_kept else 0.0
        return Span(bases[self.region] + self.offset, self.nbytes, kept_share)


@dataclass(frozen=True, slots=True)
class KernelTask:
    """A kernel on AI Cores, or on the AICPU. Its program's operands are its inputs, outputs and workspace."""

    name: str
    stream: int
    kernel: Kernel
    nodes: tuple[str, ...]
    layers: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    workspace: Address | None = None
    core_limit: int | None = None
    reason: str = ""
    estimate_us: dict[str, float] = field(default_factory=dict)
    """The partition cost model's estimate, by term."""
    stages: Stages = ()
    """How its nodes divide into phases, where a partitioner has joined several kernels."""

    def subgraph(self, nodes: Mapping[str, Node], tensors: Mapping[str, Tensor]) -> StagedSubgraph:
        """What it computes, given the graph's nodes and tensors by name."""
        return StagedSubgraph(
            tuple(nodes[name] for name in self.nodes),
            tuple(tensors[name] for name in self.inputs),
            tuple(tensors[name] for name in self.outputs),
            self.core_limit,
            self.stream,
            self.reason,
            self.stages,
        )


@dataclass(frozen=True, slots=True)
class CopyTask:
    """A graph input or output crossing PCIe."""

    name: str
    stream: int
    tensor: str
    to_device: bool


@dataclass(frozen=True, slots=True)
class CollectiveTask:
    """This rank's part in a collective. It has the name of its node."""

    name: str
    stream: int
    collective: Collective
    layers: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    estimated_us: float = 0.0
    estimated_start_us: float = 0.0
    """If no rank ever had to wait for another."""

    @property
    def nodes(self) -> tuple[str, ...]:
        return (self.name,)


@dataclass(frozen=True, slots=True)
class RecordTask:
    stream: int
    event: int


@dataclass(frozen=True, slots=True)
class WaitTask:
    stream: int
    event: int


Task = KernelTask | CopyTask | CollectiveTask | RecordTask | WaitTask


class Origin(NamedTuple):
    """What a plan was compiled from, in this process."""

    options: Options
    model: Graph | None
    """Held only for a check of precision."""


class Elided(NamedTuple):
    """A node that needs no task, and why."""

    node: str
    op: str
    reason: str


class ChipMemory(NamedTuple):
    """What one chip holds."""

    weights_bytes: int = 0
    kv_cache_bytes: int = 0
    """With any other state."""
    activations_bytes: int = 0
    workspace_bytes: int = 0
    hccl_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return sum(self)

    @property
    def working_bytes(self) -> int:
        """What a run needs only while it runs."""
        return self.activations_bytes + self.workspace_bytes


class Source(NamedTuple):
    """How the user named and sized the model, so that it can be compiled again."""

    name: str
    model: str | None = None
    """A built-in workload or an absolute path; None for an object."""
    keywords: Mapping[str, Any] = {}
    """Those that shaped it and are no options of the compiler, such as `params`."""


@dataclass(slots=True)
class RankPlan:
    """What one chip does."""

    chip: Chip
    options: dict[str, Any]
    graph: Graph
    """The optimised graph. Tasks name its nodes and tensors."""
    tasks: list[Task]
    """In the order in which the host issues them."""
    addresses: dict[str, Address]
    region_bytes: dict[Region, int]
    elided: list[Elided] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    estimated_us: float | None = None
    """If it never had to wait for another rank."""
    host_tiling: bool = False
    """It was bound from a shape range, so the host tiles each kernel before launching it."""
    system: System | None = None
    """None for a chip on its own."""
    rank: int = 0
    hccl_bytes: int = 0
    """The buffers of the collective library."""

    @property
    def collective_tasks(self) -> list[CollectiveTask]:
        return [task for task in self.tasks if isinstance(task, CollectiveTask)]

    @property
    def kernel_tasks(self) -> list[KernelTask]:
        return [task for task in self.tasks if isinstance(task, KernelTask)]

    def subgraphs(self) -> dict[str, Subgraph]:
        """What each kernel task computes, by the task's name."""
        nodes = {node.name: node for node in self.graph.nodes}
        tensors = {tensor.name: tensor for tensor in self.graph.tensors()}
        return {task.name: task.subgraph(nodes, tensors) for task in self.kernel_tasks}

    @property
    def memory(self) -> ChipMemory:
        """Its peak. The model's inputs and outputs count as activations."""
        sizes = defaultdict(int, self.region_bytes)
        return ChipMemory(
            weights_bytes=sizes[Region.WEIGHTS],
            kv_cache_bytes=sizes[Region.STATE],
            activations_bytes=sizes[Region.ACTIVATIONS] + sizes[Region.IO],
            workspace_bytes=sizes[Region.WORKSPACE],
            hccl_bytes=self.hccl_bytes,
        )


class Stage(NamedTuple):
    """A part of a model that runs to its end before the next starts."""

    name: str
    kind: str
    """What the parameter `stages` calls it."""
    repeats: float
    plan: Plan


class Staging(NamedTuple):
    """What a model of several stages is as a whole."""

    parallelism: Parallelism
    batch: int
    uncounted: tuple[str, ...] = ()
    """Stages that it has, but whose sizes are not known."""
    image_tokens: int | None = None


@dataclass(slots=True)
class Plan:
    """A model compiled for its chips. One chip is a list of one rank."""

    ranks: list[RankPlan]
    """One for each rank; or one for each pipeline stage, that of its first rank, as all its ranks do the same work."""
    parallelism: Parallelism = field(default_factory=Parallelism)
    one_model: bool = True
    """The ranks hold parts of one model, with one set of inputs and outputs. If not, each rank has its own."""
    value_plans: Callable[[], list[RankPlan]] | None = None
    """Makes a plan for every rank, with all its own weights. It is None where `ranks` can compute values as it is."""
    estimated_us: float | None = None
    warnings: list[str] = field(default_factory=list)
    gears: list[tuple[dict[str, int], Plan]] = field(default_factory=list)
    """Static plans by symbol sizes, of which a run picks one."""
    source: Source = field(default_factory=lambda: Source("model"))
    origin: Origin | None = None
    """It is not saved."""
    stages: list[Stage] = field(default_factory=list)
    """If it has any, a run plays them in turn, and the rest of this plan is that of the one which takes longest."""
    staging: Staging | None = None
    unsliced_ratio: float | None = None
    """Where the batch was sliced for L2, which CANN does not always do: the estimate without that, over its own."""

    def plan_of(self, rank: int) -> RankPlan:
        return self.ranks[
            rank if len(self.ranks) == self.parallelism.chips else Shard(self.parallelism, rank).index("pp")
        ]

    @property
    def chip(self) -> Chip:
        return self.ranks[0].chip

    @property
    def options(self) -> dict[str, Any]:
        return self.ranks[0].options

    @property
    def system(self) -> System | None:
        """None for a chip on its own."""
        return self.ranks[0].system

    @property
    def graph(self) -> Graph:
        """This, `addresses` and `kernel_tasks` are the first rank's."""
        return self.ranks[0].graph

    @property
    def addresses(self) -> dict[str, Address]:
        return self.ranks[0].addresses

    @property
    def kernel_tasks(self) -> list[KernelTask]:
        return self.ranks[0].kernel_tasks

    @property
    def inputs(self) -> dict[str, Tensor]:
        """Those of all ranks."""
        return {name: x for own in self.ranks for name, x in own.graph.inputs.items()}

    @property
    def fullest(self) -> RankPlan:
        """The plan of the chip that needs the most memory."""
        return max(self.ranks, key=lambda own: own.memory.total_bytes)

    @property
    def peak_memory_bytes(self) -> int:
        return self.fullest.memory.total_bytes

    @property
    def fits(self) -> bool:
        return self.peak_memory_bytes <= self.chip.dram.usable_bytes
