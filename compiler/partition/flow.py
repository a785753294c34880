"""The graph as partitioners see it: the nodes that compute, without views, and what each must wait for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from compiler.ir import Graph, Node, Tensor
from compiler.kernels import Lowering, Subgraph, aicpu_reason
from compiler.kernels.stages import Group, Refusal, StagedSubgraph, enclose
from compiler.ops import OPS, Family, Trait
from compiler.ops.collectives import is_collective
from compiler.ops.sharing import is_view, memory_of, mutates
from compiler.options import Log, Options
from compiler.partition import rules
from compiler.passes.context import same_scope
from compiler.passes.selection import enabled_passes
from compiler.plan.aliases import Aliases
from compiler.plan.build import build_plan
from compiler.plan.plan import RankPlan

Nodes = tuple[Node, ...]


class Lane(NamedTuple):
    """Nodes that share tiles, and the most cores that they may take."""

    nodes: Nodes
    cores: int | None = None


Stage = tuple[Lane, ...]


class Launch(NamedTuple):
    """One kernel."""

    stages: tuple[Stage, ...]
    stream: int | None = None
    reason: str = ""

    @property
    def nodes(self) -> list[Node]:
        return [node for stage in self.stages for lane in stage for node in lane.nodes]


class Flow:
    def __init__(self, graph: Graph, lowering: Lowering, options: Options, log: Log) -> None:
        self.graph, self.lowering, self.chip = graph, lowering, lowering.chip
        self._options = replace(options, allow_oversize=True)
        self.returned = set(graph.outputs.values())
        self.by_rules = rules.partition(graph, lowering, options, log)
        order = [node for subgraph in self.by_rules for node in subgraph.nodes]
        self.position = {node: index for index, node in enumerate(order)}
        self.nodes = [node for node in order if not is_view(node)]
        self.needs: dict[Node, dict[Node, None]] = {}
        """For views too, the nodes that compute and must end first."""
        for node in order:
            earlier = (self.needs[other] if is_view(other) else (other,) for other in node.predecessors)
            self.needs[node] = dict.fromkeys(need for needs in earlier for need in needs)
        self._order_around_writes()
        self.readers: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for need in self.needs[node]:
                self.readers[need].append(node)
        elided = Aliases(graph, self.by_rules, "task_free_concat" in enabled_passes(options), Log()).elided
        self.free = {node for node in elided if not is_view(node)} | set(filter(is_collective, order))
        """Nodes that need no kernel, so long as they stay alone."""
        self.alone = {node: reason for node in self.nodes if (reason := self._why_alone(node))}

    @property
    def groups_by_rules(self) -> list[Nodes]:
        groups = (tuple(node for node in subgraph.nodes if not is_view(node)) for subgraph in self.by_rules)
        return [group for group in groups if group]

    def plan(self, subgraphs: Sequence[Subgraph]) -> RankPlan:
        """With streams and addresses, from which follows what L2 holds."""
        return build_plan(self.graph, subgraphs, self.lowering, self._options, Log())

    @cached_property
    def plan_by_rules(self) -> RankPlan:
        return self.plan(self.by_rules)

    def apart(self, first: Node, second: Node) -> str | None:
        """Why these two can never be in one kernel."""
        if reason := self.alone.get(first) or self.alone.get(second):
            return reason
        if not same_scope(first, second):
            return f"'{second.name}' has another stream label or core limit"
        return None

    def shares_tiles(self, nodes: Sequence[Node], cores: int | None = None) -> bool:
        try:
            self.lowering.lower_group(self.subgraph(nodes, cores))
        except Refusal:
            return False
        return True

    def in_order(self, nodes: Iterable[Node]) -> Nodes:
        return tuple(sorted(nodes, key=self.position.__getitem__))

    def subgraph(self, nodes: Sequence[Node], cores: int | None = None) -> Subgraph:
        """These nodes, with the views that lie between them."""
        members = set(nodes)
        pending = list(nodes) if len(nodes) > 1 else []
        while pending:
            for other in pending.pop().predecessors:
                if other not in members and is_view(other) and not members.isdisjoint(self.needs[other]):
                    members.add(other)
                    pending.append(other)
        return enclose(self.in_order(members), self.returned, cores)

    def staged(self, launch: Launch) -> Subgraph:
        whole = self.subgraph(launch.nodes)
        lanes = [lane for stage in launch.stages for lane in stage]
        cores = lanes[0].cores if len(lanes) == 1 else None
        at = {node: index for index, node in enumerate(whole.nodes)}

        def group(lane: Lane) -> Group:
            members = whole.nodes if len(lanes) == 1 else self.subgraph(lane.nodes).nodes
            return Group(tuple(at[node] for node in members), lane.cores)

        stages = tuple(tuple(map(group, stage)) for stage in launch.stages) if len(whole.nodes) > 1 else ()
        return StagedSubgraph(whole.nodes, whole.inputs, whole.outputs, cores, launch.stream, launch.reason, stages)

    def subgraphs(self, launches: Iterable[Launch]) -> list[Subgraph]:
        """A whole partition, in which each view outside a kernel comes just before it is needed."""
        result: list[Subgraph] = []
        placed: set[Node] = set()
        for subgraph in map(self.staged, launches):
            placed.update(subgraph.nodes)
            result += self._views([other for node in subgraph.nodes for other in node.predecessors], placed)
            result.append(subgraph)
        return [*result, *self._views(list(self.position), placed)]

    def _views(self, pending: list[Node], placed: set[Node]) -> Iterator[Subgraph]:
        views = []
        while pending:
            if (node := pending.pop()) not in placed and is_view(node):
                placed.add(node)
                views.append(node)
                pending += node.predecessors
        for view in self.in_order(views):
            yield Subgraph((view,), tuple(view.operands), tuple(view.outputs), reason="a view needs no kernel")

    def _why_alone(self, node: Node) -> str | None:
        if node in self.free:
            return f"'{node.name}' needs no kernel"
        if aicpu_reason(node, self.chip):
            return f"'{node.name}' runs on the AICPU"
        if OPS[node.op].family is Family.CUSTOM or OPS[node.op].traits & Trait.DATA_SIZED:
            return f"'{node.name}' is a kernel of its own"
        return None

    def _order_around_writes(self) -> None:
        """Memory that is written in place is read in the same order as under the rules."""
        writes = {node for node in self.nodes if mutates(node)}
        written = {memory_of(node.input(0)) for node in writes}
        writer: dict[Tensor, Node] = {}
        readers: dict[Tensor, list[Node]] = {}
        for node in self.nodes if writes else ():
            for memory in written.intersection(map(memory_of, node.operands)):
                if memory in writer:
                    self.needs[node][writer[memory]] = None
                if node in writes and memory is memory_of(node.input(0)):
                    self.needs[node] |= dict.fromkeys(readers.pop(memory, ()))
                    writer[memory] = node
                else:
                    readers.setdefault(memory, []).append(node)
