"""Partitioners that users write: what one is shown, and how its answer becomes kernels."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from compiler import kernels
from compiler.errors import PlanError, suggestion
from compiler.kernels.engines import engine_type
from compiler.kernels.stages import Refusal
from compiler.kernels.staging import require_memory
from compiler.ops.sharing import is_view
from compiler.partition.flow import Flow, Lane, Launch, Nodes
from compiler.partition.pricing import Pricer
from compiler.plan.streams import MAX_STREAMS
from compiler.timing.estimate import CostModel
from compiler.timing.overheads import barriers_us
from compiler.timing.prices import Start, start_us

MOST_NODES = 64


@dataclass(frozen=True, slots=True)
class Node:
    """A node of the optimised graph. Views, such as reshapes, are left out."""

    name: str
    op: str
    layers: tuple[str, ...]
    shape: tuple[int, ...]
    """Of its first result."""
    needs: tuple[str, ...]
    readers: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Subgraph:
    """Nodes, or their names, to run as one kernel: on at most `cores` cores, and on `stream` if that is given."""

    nodes: Sequence[Node | str]
    cores: int | None = None
    stream: int | None = None


class Problem:
    """What a partitioner is given."""

    def __init__(self, flow: Flow, model: CostModel) -> None:
        self._flow, self._model = flow, model
        self._by_name = {node.name: node for node in flow.position}
        self.nodes = tuple(
            Node(n.name, n.op, n.layers, n.outputs[0].shape, _names(flow.needs[n]), _names(flow.readers[n]))
            for n in flow.nodes
        )
        """In an order in which they can run."""
        self.rules = tuple(Subgraph(_names(nodes)) for nodes in flow.groups_by_rules)
        """The subgraphs that `partition="rules"` makes."""

    def refusal(self, nodes: Subgraph | Iterable[Node | str]) -> str | None:
        """Why these nodes cannot be one kernel, or None if they can."""
        try:
            self._launch(nodes)
        except Refusal as refusal:
            return str(refusal)
        return None

    def estimate_us(self, nodes: Subgraph | Iterable[Node | str]) -> float:
        """The cost model's time for these nodes as one kernel, the gap before it included."""
        lanes = [stage[0] for stage in self._checked(nodes).stages]
        menus = [self._pricer.menu(lane.nodes) for lane in lanes]
        prices = [menu.on(lane.cores) or menu.full for menu, lane in zip(menus, lanes)]
        cores, chip = max(price.program.cores for price in prices), self._model.chip
        launch_us = start_us(Start(cores, any(menu.uses_cube for menu in menus), menus[0].on_aicpu), chip)
        waits_us = self._pricer.gap_us + barriers_us(len(lanes), chip)
        return launch_us + waits_us + sum(price.time_us for price in prices)

    @cached_property
    def _pricer(self) -> Pricer:
        return Pricer(self._flow, self._model, math.inf)

    def _checked(self, given: Any) -> Launch:
        try:
            return self._launch(given)
        except Refusal as refusal:
            raise PlanError(f"A subgraph of the partitioner's cannot be one kernel: {refusal}.") from None

    def _launch(self, given: Any) -> Launch:
        """Each node shares tiles with those just before it if it can, and otherwise starts a stage."""
        flow, subgraph = self._flow, given if isinstance(given, Subgraph) else Subgraph(given)
        nodes = self._nodes(subgraph.nodes)
        for key, value, least, most in (
            ("cores", subgraph.cores, 1, 2**16),
            ("stream", subgraph.stream, 0, MAX_STREAMS),
        ):
            if value is not None and not (hasattr(value, "__index__") and least <= value < most):
                raise PlanError(f"A subgraph's {key} must be a whole number from {least} to {most - 1}, not {value!r}.")
        cores, stream = (None if value is None else int(value) for value in (subgraph.cores, subgraph.stream))
        if len(nodes) > MOST_NODES:
            raise Refusal(f"it has {len(nodes)} nodes, and a kernel holds {MOST_NODES}")
        self._require_convex(nodes)
        groups: list[Nodes] = [nodes[:1]]
        for node in nodes[1:]:
            if reason := flow.apart(nodes[0], node):
                raise Refusal(reason)
            if not flow.needs[node].keys().isdisjoint(groups[-1]) and flow.shares_tiles((*groups[-1], node), cores):
                groups[-1] += (node,)
            else:
                groups.append((node,))
        require_memory(whole := flow.subgraph(nodes))
        groups = [nodes] if engine_type(whole.nodes) and flow.shares_tiles(nodes, cores) else groups
        return Launch(tuple((Lane(group, cores),) for group in groups), stream, "the partitioner cut here")

    def _nodes(self, given: Any) -> Nodes:
        if isinstance(given, str | Node):
            given = [given]
        if not isinstance(given, Iterable):
            raise PlanError(f"A subgraph is a list of nodes or of their names, not {given!r}.")
        names = [each.name if isinstance(each, Node) else str(each) for each in given]
        for name in names:
            if name not in self._by_name:
                raise PlanError(f"The optimised graph has no node '{name}'.{suggestion(name, self._by_name)}")
        if not (nodes := {node for node in map(self._by_name.__getitem__, names) if not is_view(node)}):
            raise PlanError("A subgraph needs at least one node that is not a view.")
        return self._flow.in_order(nodes)

    def _require_convex(self, nodes: Nodes) -> None:
        flow, members = self._flow, set(nodes)
        outside = {reader: None for node in nodes[:-1] for reader in flow.readers[node] if reader not in members}
        pending = list(outside)
        while pending:
            node = pending.pop()
            for reader in flow.readers[node] if flow.position[node] < flow.position[nodes[-1]] else ():
                if reader in members:
                    raise Refusal(f"'{node.name}' must run between its nodes, but is not one of them")
                if reader not in outside:
                    outside[reader] = None
                    pending.append(reader)


def partition(flow: Flow, model: CostModel, partitioner: Callable[[Problem], Any]) -> list[kernels.Subgraph]:
    """Subgraphs may come in any order. What the partitioner leaves out is cut as the rules cut it."""
    problem = Problem(flow, model)
    answer = partitioner(problem)
    if isinstance(answer, str) or not isinstance(answer, Iterable):
        raise PlanError(f"A partitioner must return subgraphs, each a list of nodes or names, not {answer!r}.")
    launches, placed = [problem._checked(given) for given in answer], set()
    for node in (node for launch in launches for node in launch.nodes):
        if node in placed:
            raise PlanError(f"The partitioner put the node '{node.name}' in two subgraphs. Each belongs in one.")
        placed.add(node)
    for each in (each for each in flow.by_rules if not all(map(is_view, each.nodes))):
        members = tuple(node for node in each.nodes if not is_view(node))
        rest = [members] if placed.isdisjoint(members) else [(n,) for n in members if n not in placed]
        launches += [Launch(((Lane(nodes),),), reason=each.reason) for nodes in rest]
    return flow.subgraphs(_in_order(flow, launches))


def _in_order(flow: Flow, launches: list[Launch]) -> list[Launch]:
    launches = sorted(launches, key=lambda launch: flow.position[launch.nodes[-1]])
    index_of = {node: index for index, launch in enumerate(launches) for node in launch.nodes}
    needs = [{index_of[n] for node in each.nodes for n in flow.needs[node]} - {at} for at, each in enumerate(launches)]
    ready, ordered = [index for index, waits in enumerate(needs) if not waits], []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(launches[index])
        for reader in {index_of[reader] for node in launches[index].nodes for reader in flow.readers[node]} - {index}:
            needs[reader].remove(index)
            if not needs[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(launches):
        stuck = next(launch for launch, waits in zip(launches, needs) if waits)
        raise PlanError(f"The partitioner's subgraphs wait for each other, from '{stuck.nodes[0].name}' on. Split one.")
    return ordered


def _names(nodes: Iterable[Any]) -> tuple[str, ...]:
    return tuple(node.name for node in nodes)
