"""Cutting the tile graph into groups. Each merge is kept if the partition cost model says that it saves time."""

import math
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from compiler.ir import ceil_div
from compiler.ir.program import Blocks, Body, Phase
from compiler.target import Chip
from compiler.tile.analysis.dataflow import Access, Dataflow, Node, Storage
from compiler.tile.analysis.ordering import Order
from compiler.tile.errors import KernelError
from compiler.tile.ranges import Counter
from compiler.tile.tasks.products import product_tasks
from compiler.tile.tasks.task import SLOTS, Operand, Tasks, engine_for, scheduler_cycles
from compiler.tile.tasks.vectors import VectorGroup
from compiler.timing.estimate import CostModel
from compiler.timing.overheads import barriers_us

BATCHES = (1, 2, 4, 8)
"""How many tiles of one loop body a vector task may take."""
MOST_OPS = 96
"""In one group, which keeps the search linear."""


@dataclass(frozen=True, slots=True)
class Group:
    """Ops that run as one task for each of their tiles."""

    nodes: tuple[Node, ...]
    tasks: list[Tasks]
    """Those that can run side by side. Each is the first of a chain."""
    chain: int
    """The trips that must follow each other."""
    stores: list[Access]


class Choice(NamedTuple):
    """The best way found to run a group of vector ops."""

    time_us: float
    batch: int
    group: VectorGroup


class Cutter:
    def __init__(self, flow: Dataflow, order: Order, operand: Operand, chip: Chip, cores: dict[bool, int]) -> None:
        self.flow, self.order, self.operand, self.chip, self.cores = flow, order, operand, chip, cores
        self.model = CostModel(chip)
        self.readers: dict[tuple[Node | None, Storage], set[Node]] = {}
        for access in flow.accesses:
            if access.maker and access.node:
                self.readers.setdefault((access.maker, access.storage), set()).add(access.node)
        kinds: dict[Hashable, int] = {}
        self._kind = {node: kinds.setdefault(self._description(node), len(kinds)) for node in flow.nodes}
        self._body_us: dict[Hashable, float] = {}
        self._choices: dict[Hashable, Choice] = {}

    def groups(self) -> list[Group]:
        """Segments that differ only in their trip counts, as in a triangular loop, are cut once and alike."""
        segments: dict[int, list[Node]] = {}
        for node in self.flow.nodes:
            self._require_fit(node)
            segments.setdefault(node.segment, []).append(node)
        alike: dict[Hashable, list[list[Node]]] = {}
        for nodes in segments.values():
            alike.setdefault(self._signature(nodes), []).append(nodes)
        groups = []
        for twins in alike.values():
            nodes = max(twins, key=lambda nodes: nodes[0].runs)
            copies = sum(twin[0].runs for twin in twins) / nodes[0].runs
            for members in self._cut(nodes, copies):
                positions = [node.index - nodes[0].index for node in members]
                groups += self._instances(members, copies, [[twin[at] for at in positions] for twin in twins])
        return groups

    def _require_fit(self, node: Node) -> None:
        operation, room = node.operation, self.chip.core.ub_bytes
        if operation.tile_bytes > room:
            raise KernelError(
                f"the vector tile does not fit UB: one tile of this op's operands and result takes "
                f"{operation.tile_bytes:,} bytes, and {self.chip.name} has {room:,}. "
                "Make it smaller with set_vec_tile_shapes.",
                operation.place,
            )

    def _description(self, node: Node) -> Hashable:
        """All that its instructions depend on, but neither where its tiles lie nor how often it runs."""
        operation, order = node.operation, self.order
        accesses = tuple(
            (x.variable.dtype, x.variable.valid, x.variable.strides, x.variable.axes, x.axes, self.operand(x))
            for x in order.reads[node] + order.writes[node]
        )
        results = tuple(dtype for _, dtype in operation.results)
        return operation.op, str(operation.settings), len(operation.operands), results, node.space, node.tile, accesses

    def _signature(self, nodes: Sequence[Node]) -> Hashable:
        """Equal for sets of nodes that do the same, and are joined in the same way."""
        order, position = self.order, {node: at for at, node in enumerate(nodes)}
        windows: dict[Hashable, int] = {}
        return tuple(
            (
                self._kind[node],
                bool(order.serial[node]),
                *((position[other], shares) for other, shares in order.needs[node].items() if other in position),
                *(
                    position[x.maker] if x.maker in position else ~windows.setdefault(x.window, len(windows))
                    for x in order.reads[node]
                ),
                *(self._is_stored(x, position) for x in order.writes[node]),
            )
            for node in nodes
        )

    def _is_stored(self, write: Access, members: Container[Node]) -> bool:
        readers = self.readers.get((write.node, write.storage), ())
        return write.storage in self.order.kept or any(reader not in members for reader in readers)

    def _stores(self, nodes: Sequence[Node]) -> list[Access]:
        members = set(nodes)
        return [x for node in nodes for x in self.order.writes[node] if self._is_stored(x, members)]

    def _cut(self, nodes: Sequence[Node], copies: float) -> list[tuple[Node, ...]]:
        """Greedy, in the order of the source: an op joins those that feed it. Repeated until nothing changes."""
        group_of: dict[Node, tuple[Node, ...]] = {node: (node,) for node in nodes}
        costs: dict[tuple[Node, ...], float] = {}

        def cost(members: tuple[Node, ...]) -> float:
            if members not in costs:
                costs[members] = self._choice(members, copies).time_us
            return costs[members]

        changed = True
        while changed:
            changed = False
            for node in nodes:
                for read in self.order.reads[node]:
                    if not read.maker or node.is_product or read.maker.is_product:
                        continue
                    a, b = group_of[read.maker], group_of[node]
                    if a is b or len(a) + len(b) > MOST_OPS or not self._may_merge(a, b, group_of):
                        continue
                    merged = tuple(sorted(a + b, key=lambda member: member.index))
                    if cost(merged) < cost(a) + cost(b):
                        group_of |= dict.fromkeys(merged, merged)
                        changed = True
        return list({id(group): group for group in group_of.values()}.values())

    def _may_merge(self, a: tuple[Node, ...], b: tuple[Node, ...], group_of: dict[Node, tuple[Node, ...]]) -> bool:
        """`b` reads `a`. It must not also wait for it through memory, or through a third group."""
        pending, seen = [b], {id(b)}
        for group in pending:
            for node in group:
                for other, shares in self.order.needs[node].items():
                    earlier = group_of.get(other)
                    if earlier is a and (group is not b or not shares):
                        return False
                    if earlier and earlier is not a and id(earlier) not in seen:
                        seen.add(id(earlier))
                        pending.append(earlier)
        return not any(x.maker in a for node in b if node.operation.op == "Gather" for x in self.order.reads[node][:1])

    def _chain(self, nodes: Iterable[Node]) -> int:
        serial: set[Counter] = set().union(*(self.order.serial[node] for node in nodes))
        return math.prod(counter.count for counter in serial)

    def _batched(self, group: VectorGroup, nodes: Sequence[Node], batch: int) -> list[Tasks]:
        """An unroll list lets a task take tiles from several trips."""
        node = nodes[0]
        runs = node.runs // self._chain(nodes)
        pack = node.pack if runs > 1 and self._chain(nodes) == 1 else 1
        counts = [(runs // pack, pack), (1, runs % pack)]
        return [
            replace(x, count=x.count * times)
            for times, trips in counts
            if times and trips
            for x in group.tasks(batch, trips)
        ]

    def _choice(self, nodes: Sequence[Node], copies: float) -> Choice:
        chain = self._chain(nodes)
        key = self._signature(nodes), nodes[0].runs, nodes[0].pack, chain, copies
        if key not in self._choices:
            group = VectorGroup(nodes, self._stores(nodes), self.order, self.operand, self.chip)
            most = max(count for count, _ in group.tiles) * nodes[0].pack
            batches = [batch for batch in BATCHES if batch < 2 * most and group.fits]
            times = [(self._time_us(self._batched(group, nodes, batch), chain, copies), batch) for batch in batches]
            self._choices[key] = Choice(*min(times, default=(math.inf, 1)), group)
        return self._choices[key]

    def _time_us(self, tasks: list[Tasks], chain: int, copies: float) -> float:
        """The cores take the tasks in waves, no faster than the schedulers hand them out, and then meet."""
        count = math.ceil(sum(x.count for x in tasks) * copies)
        cores = min(count, self.cores[False])
        least_us, start_us = (scheduler_cycles(n, self.chip) / self.chip.clock_mhz for n in (cores, 1))
        times = [max(least_us, self._estimate(x.body, cores) + start_us * (chain > 1)) for x in tasks]
        mean_us = sum(time_us * x.count for time_us, x in zip(times, tasks)) / sum(x.count for x in tasks)
        wave_us = self._estimate(tasks[0].body, cores) + start_us + (ceil_div(count, cores) * chain - 1) * mean_us
        return wave_us + barriers_us(2, self.chip)

    def _estimate(self, body: Body, cores: int) -> float:
        if (body, cores) not in self._body_us:
            phase = Phase(engine_for(False, self.chip), tuple(SLOTS), (Blocks(cores, body),))
            self._body_us[body, cores] = self.model.phase_us(phase)
        return self._body_us[body, cores]

    def _instances(self, members: tuple[Node, ...], copies: float, twins: list[list[Node]]) -> list[Group]:
        if (node := members[0]).is_product:
            each = product_tasks(node, self.order.reads[node], self._stores(members), self.operand, self.chip)
        else:
            _, batch, vectors = self._choice(members, copies)
        groups = []
        for nodes in twins:
            chain = self._chain(nodes)
            if node.is_product:
                tasks = [replace(x, count=x.count * nodes[0].runs // chain) for x in each]
            else:
                tasks = self._batched(vectors, nodes, batch)
            groups.append(Group(tuple(nodes), tasks, chain, self._stores(nodes)))
        return groups
