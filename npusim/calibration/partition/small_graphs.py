"""Graphs small enough to simulate every legal partition: a few neighbouring nodes, cut out of a workload."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, islice, pairwise, product

from compiler.ir import Graph, Node
from compiler.kernels import Subgraph
from compiler.kernels.lowering import signature
from compiler.kernels.stages import Refusal
from compiler.kernels.staging import require_memory
from compiler.ops import OPS, Trait
from compiler.partition.flow import Flow, Lane, Launch, Nodes, Stage
from compiler.partition.pricing import Pricer
from compiler.partition.siblings import Siblings
from compiler.plan.plan import RankPlan
from compiler.timing.estimate import CostModel
from npusim.calibration.partition.subjects import Subject

NODES = 4
MOST_PARTITIONS = 1000
CORE_SHARES = (1, 2, 4)
"""A kernel is tried on all the cores that it can use, on half of them, and on a quarter."""


def small_graphs(subject: Subject, draw: random.Random) -> Iterator[Subject]:
    """Distinct ones, in random order."""
    flow, seen = subject.flow, set()
    starts = list(range(len(flow.nodes) - NODES + 1))
    draw.shuffle(starts)
    for start in starts:
        nodes = flow.nodes[start : start + NODES]
        if not any(node in flow.alone or Trait.MUTATES in OPS[node.op].traits for node in nodes):
            window = flow.subgraph(nodes)
            if (key := signature(window)) not in seen:
                seen.add(key)
                yield Subject(_cut_out(window), subject.lowering)


def every_partition(subject: Subject, model: CostModel) -> list[RankPlan] | None:
    """Every grouping, order, pairing side by side and row of cuts, at each core share; None if there are too many.

    Groups side by side divide the cores as `model` says. Kernels that can overlap are also tried on two streams.
    """
    flow = subject.flow
    siblings = Siblings(Pricer(flow, model), lambda _: 0.0)
    rows = (row for stages in _stagings(flow.nodes, siblings) for row in _launches(stages, siblings))
    found = list(islice(rows, MOST_PARTITIONS + 1))
    if len(found) > MOST_PARTITIONS:
        return None
    plans = {}
    for launches in found:
        pairs = pairwise(launches)
        overlap = any(all(flow.needs[node].keys().isdisjoint(a.nodes) for node in b.nodes) for a, b in pairs)
        for streams in (1, 2) if overlap else (1,):
            plan = subject.plan(flow.subgraphs(launches), streams)
            plans[tuple((task.nodes, task.stream, task.kernel.program) for task in plan.kernel_tasks)] = plan
    return list(plans.values())


def _cut_out(window: Subgraph) -> Graph:
    graph = Graph("small")
    twins = {
        x: graph.add_constant(x.name, x.constant, x.layout)
        if x.constant
        else graph.add_input(x.name, x.dtype, x.shape, x.layout)
        for x in window.inputs
    }
    for node in window.nodes:
        twins |= {y: graph.new_tensor(y.name, y.dtype, y.shape, y.layout) for y in node.outputs}
        inputs, outputs = [x and twins[x] for x in node.inputs], [twins[y] for y in node.outputs]
        graph.append(replace(node, inputs=inputs, outputs=outputs, after={}, before={}))
    graph.outputs = {y.name: twins[y] for y in window.outputs}
    return graph


def _stagings(remaining: Sequence[Node], siblings: Siblings) -> Iterator[tuple[Stage, ...]]:
    if not remaining:
        yield ()
        return
    subsets = (nodes for size in range(len(remaining)) for nodes in combinations(remaining, size + 1))
    ready = [nodes for nodes in subsets if _is_ready_group(nodes, remaining, siblings.flow)]
    for groups in (groups for size in range(len(ready)) for groups in combinations(ready, size + 1)):
        members = [node for nodes in groups for node in nodes]
        if len(set(members)) < len(members):
            continue
        cores: tuple[int | None, ...] = (None,)
        if len(groups) > 1:
            if not (division := siblings.division(tuple(map(siblings.pricer.menu, groups)))):
                continue
            cores = division.cores
        for rest in _stagings([node for node in remaining if node not in members], siblings):
            yield (tuple(map(Lane, groups, cores)), *rest)


def _is_ready_group(nodes: Nodes, remaining: Sequence[Node], flow: Flow) -> bool:
    if any(need in remaining and need not in nodes for node in nodes for need in flow.needs[node]):
        return False
    joined = {nodes[0]}
    for _ in nodes:
        joined |= {node for node in nodes if not joined.isdisjoint((*flow.needs[node], *flow.readers[node]))}
    return len(joined) == len(nodes) and flow.shares_tiles(nodes)


def _launches(stages: tuple[Stage, ...], siblings: Siblings) -> Iterator[tuple[Launch, ...]]:
    for cuts in product((False, True), repeat=len(stages) - 1):
        ends = [0, *(at + 1 for at, cut in enumerate(cuts) if cut), len(stages)]
        yield from product(*(_widths(stages[start:end], siblings) for start, end in pairwise(ends)))


def _widths(stages: tuple[Stage, ...], siblings: Siblings) -> list[Launch]:
    flow = siblings.flow
    try:
        require_memory(flow.subgraph(Launch(stages).nodes))
    except Refusal:
        return []
    menus = {stage: siblings.pricer.menu(stage[0].nodes) for stage in stages if len(stage) == 1}
    widest = max((menu.full.program.cores for menu in menus.values()), default=1)
    limits = sorted({max(1, widest // share) for share in CORE_SHARES})
    return [
        Launch(tuple((Lane(stage[0].nodes, limit),) if stage in menus else stage for stage in stages))
        for limit in limits
        if all(menu.on(limit) for menu in menus.values())
    ]
