"""Groups become phases: those that wait for the same number of others, on the same kind of core, run side by side."""

import math
from collections import Counter
from dataclasses import dataclass
from graphlib import TopologicalSorter

from compiler.ir.program import Body, Buffer, Phase, TileProgram, Transfer, instructions
from compiler.kernels.emit import deal, in_sequence, loop
from compiler.kernels.kernel import Kernel
from compiler.target import Chip
from compiler.tile.analysis import dataflow
from compiler.tile.analysis.ordering import Order, order_of
from compiler.tile.tasks.cutting import Cutter, Group
from compiler.tile.tasks.products import depth_of
from compiler.tile.tasks.task import SLOTS, engine_for, scheduled
from compiler.tile.tasks.traffic import Operands


@dataclass(frozen=True, slots=True)
class TaskPhases:
    kernel: Kernel
    phases: list[list[Group]]


def schedule(
    name: str, flow: dataflow.Dataflow, operands: Operands, chip: Chip, cubes: int, vectors: int
) -> TaskPhases:
    order, cores = order_of(flow), {True: cubes, False: vectors}
    phases = _phases(Cutter(flow, order, operands.operand, chip, cores).groups(), order)
    groups = [group for phase in phases for group in phase]
    programs = tuple(_phase(phase, cores[phase[0].nodes[0].is_product], chip) for phase in phases)
    products = [
        (node, order.reads[node]) for node in flow.nodes if node.is_product and depth_of(node, order.reads[node])
    ]
    dtype = products[0][1][0].variable.dtype if products else operands.parameters[0].dtype
    tasks = sum(task_count(group) for group in groups)
    workspace_bytes = operands.workspace_bytes(groups)
    kernel = Kernel(
        type=name,
        ops=tuple(dict.fromkeys(node.operation.op for node in flow.nodes)),
        family="tile",
        dtype=dtype.value,
        program=TileProgram(programs, operands.accesses(groups, order, workspace_bytes, cubes)),
        tiling=f"{tasks:,} task{'s' * (tasks > 1)} in {len(phases)} phase{'s' * (len(phases) > 1)}",
        macs=sum(node.runs * math.prod(node.space) * depth_of(node, reads) for node, reads in products),
        cube_macs_per_step=max((chip.macs_per_step(reads[0].variable.dtype) for _, reads in products), default=0),
        workspace_bytes=workspace_bytes,
    )
    return TaskPhases(kernel, phases)


def task_count(group: Group) -> int:
    return group.chain * sum(tasks.count for tasks in group.tasks)


def _phases(groups: list[Group], order: Order) -> list[list[Group]]:
    """The two kinds of core take turns, and in each turn run every group that is ready."""
    number = {node: position for position, group in enumerate(groups) for node in group.nodes}
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for position, group in enumerate(groups):
        sorter.add(position, *({number[other] for node in group.nodes for other in order.needs[node]} - {position}))
    sorter.prepare()
    phases: list[list[Group]] = []
    ready: list[int] = []
    while ready := sorted([*ready, *sorter.get_ready()], key=lambda position: groups[position].nodes[0].index):
        on_cube = groups[ready[0]].nodes[0].is_product
        chosen = [position for position in ready if groups[position].nodes[0].is_product is on_cube]
        ready = [position for position in ready if groups[position].nodes[0].is_product is not on_cube]
        phases.append([groups[position] for position in chosen])
        sorter.done(*chosen)
    return phases


def _phase(groups: list[Group], cores: int, chip: Chip) -> Phase:
    chains: Counter[tuple[Body, int]] = Counter()
    for group in groups:
        for tasks in group.tasks:
            chains[tasks.body, group.chain] += tasks.count
    cores = min(cores, chains.total())
    largest_first = sorted(chains, key=lambda chain: -chain[1] * _moved_bytes(chain[0]))
    items = [(chains[body, n], loop(n, scheduled(body, cores, chip, n > 1))) for body, n in largest_first]
    needs = sorted(need for group in groups for tasks in group.tasks for need in tasks.needs)
    buffers = tuple(Buffer(memory.value, memory, nbytes, 1) for memory, nbytes in dict(needs).items())
    return Phase(engine_for(groups[0].nodes[0].is_product, chip), SLOTS + buffers, deal(items, cores, in_sequence))


def _moved_bytes(body: Body) -> int:
    return sum(part.nbytes * times for x, times in instructions(body) if isinstance(x, Transfer) for part in x.parts)
