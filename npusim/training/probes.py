"""Compiling and simulating one pass of one part on one rank, and the optimiser's kernels."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from compiler.driver import Compiler
from compiler.frontends.builder import Builder, apply
from compiler.ir import DType, Graph, NodeRole
from compiler.options import Options
from compiler.plan.plan import KernelTask
from compiler.target import Chip
from compiler.target.system import System
from compiler.timing.energy import Joules
from npusim.host.alone import run_alone, shared_lowering, timed
from npusim.results.energy import of_tasks
from workloads.llm.training.parts import Part

_EAGER = Options(opt_level=1, enable_passes=("task_free_concat",))
"""PyTorch launches each op as it is."""
_CLASSES = {"matmul": "product", "attention": "attention", "moe": "routing"}
_FUSABLE = ("AllGather", "ReduceScatter")
_UPDATED = 2**27
"""Enough parameters that the optimiser's kernels cost the same for each further one."""


class Launch(NamedTuple):
    name: str
    type: str
    work: str
    """product, attention, routing, vector or link."""
    time_us: float


class Sample(NamedTuple):
    """A pass on a device whose host keeps ahead."""

    launches: tuple[Launch, ...]
    kernels_us: Counter[str]
    """By their `work`."""
    link_us: float
    """Of the collectives, what no kernel hides."""
    fusable_share: float
    """Of the collectives' time, that of the kinds which can be fused with a matmul."""
    recomputed_share: float
    weights_share: float
    """This and the one before are shares of the kernels' time."""
    experts: int
    """How many a grouped matmul has."""
    joules: Joules
    warnings: Sequence[str] = ()
    """The compiler's."""


@lru_cache(2048)
def sample(part: Part, which: Literal["forward", "backward"], chip: Chip, system: System) -> Sample:
    graph = part.forward() if which == "forward" else part.backward()
    return _sample(graph, part.weights_only, chip, system, part.writer.shard.parallelism.chips)


@lru_cache(16)
def update_us(dtype: DType, gradient_dtype: DType, chip: Chip, system: System) -> tuple[float, float]:
    """The optimiser's time for each parameter that a rank has a gradient of, and for each that it updates."""
    with Builder() as whole:
        gradient = whole.input("gradient", (_UPDATED,), gradient_dtype, state=True)
        whole.output(gradient * 0.5, whole.op("Fill", whole.const(0, gradient_dtype), shape=(_UPDATED,)))
    with Builder() as own:
        state = [own.input(name, (_UPDATED,), "fp32", state=True) for name in ("weight", "mean", "square")]
        gradient = own.input("gradient", (_UPDATED,), gradient_dtype, state=True).to("fp32")
        clipped = gradient * apply("Min", 1 / apply("Length", gradient), 1.0)
        weight, *means = apply("AdamW", *state, clipped)
        own.output(*means, apply("TensorMove", weight.to(dtype)))
    first, second = (_sample(builder.finish(), set(), chip, system, 1).kernels_us.total() for builder in (whole, own))
    return first / _UPDATED, second / _UPDATED


def _sample(graph: Graph, of_weights: set[str], chip: Chip, system: System, chips: int) -> Sample:
    if not len(graph):
        return Sample((), Counter(), 0.0, 0.0, 0.0, 0.0, 1, {})
    plan = Compiler(chip, _EAGER, system, shared_lowering(chip)).rank(graph, estimates=False)
    records, nodes = run_alone(plan, system, chips), {node.name: node for node in plan.graph.nodes}
    launches, kernels_us = [], Counter[str]()
    recomputed_us = weights_us = 0.0
    for record, time_us in timed(records, chip):
        if not isinstance(task := record.tag, KernelTask):
            launches.append(Launch(record.name, nodes[record.name].op, "link", time_us))
            continue
        launches.append(Launch(record.name, task.kernel.type, _CLASSES.get(task.kernel.family, "vector"), time_us))
        kernels_us[launches[-1].work] += time_us  # type: ignore[assignment]
        recomputed_us += time_us if nodes[record.name].role is NodeRole.RECOMPUTED else 0.0
        weights_us += time_us if record.name in of_weights else 0.0
    busy_us = kernels_us.total()
    link_us = max(0.0, max(record.end_us or 0.0 for record in records) - busy_us)
    experts = max((node.input(1).shape[0] for node in graph.nodes if node.op == "GroupedMatMul"), default=1)
    links = [own for own in launches if own.work == "link"]
    fusable_us = sum(own.time_us for own in links if own.type in _FUSABLE)
    fusable_share = fusable_us / (sum(own.time_us for own in links) or 1)
    shares = fusable_share, recomputed_us / (busy_us or 1), weights_us / (busy_us or 1)
    joules = of_tasks(records, chip, system)
    return Sample(tuple(launches), kernels_us, link_us, *shares, experts, joules, plan.warnings)
