"""Which nodes share tiles. From the rules' groups, split those that are slower together, then join the best pairs."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from compiler.ir import Node
from compiler.kernels.stages import Refusal
from compiler.partition.cuts import Cuts
from compiler.partition.flow import Nodes
from compiler.partition.pricing import DOUBT, Menu, Pricer
from compiler.partition.rules import MOST_NODES

_CHAIN_DOUBT = 0.1
"""The formula lets the products of a chain overlap more than they can."""
_MOST_SPLITS = 4
_MOST_NEIGHBOURS = 16


@dataclass(slots=True, eq=False)
class _Group:
    nodes: Nodes
    position: int
    alive: bool = True


class Grouping:
    """`overhead_us` is what one more group costs: a barrier or a launch. Without it, only forbidden cuts are joined."""

    def __init__(self, pricer: Pricer, cuts: Cuts, overhead_us: Callable[[Menu], float] | None) -> None:
        self.pricer, self.flow, self.cuts, self.overhead_us = pricer, pricer.flow, cuts, overhead_us
        self.reasons: dict[Node, str] = {}
        """Why a node's result leaves the core."""
        groups = cuts.cut_at_pins(self.flow.groups_by_rules)
        groups = [part for nodes in groups for part in self._split(nodes)]
        self._groups = [_Group(nodes, position) for position, nodes in enumerate(groups)]
        self._group_of = {node: group for group in self._groups for node in group.nodes}
        self._offers: list[tuple[float, int, _Group, _Group, Node]] = []
        self._ties = count()

    def groups(self) -> list[Nodes]:
        """In an order in which they can run."""
        for group in self._groups:
            self._offer_readers(group)
        while self._offers:
            _, _, first, second, node = heapq.heappop(self._offers)
            if first.alive and second.alive and (position := self._place(first, second, node)) is not None:
                first.alive = second.alive = False
                joined = _Group(self.flow.in_order((*first.nodes, *second.nodes)), position)
                self._groups.append(joined)
                self._group_of.update(dict.fromkeys(joined.nodes, joined))
                self._offer_readers(joined)
                for other, need in self._neighbours(joined, self.flow.needs.__getitem__).items():
                    self._offer(other, joined, need[1])
        return [group.nodes for group in sorted(self._groups, key=lambda group: group.position) if group.alive]

    def _cost_us(self, nodes: Nodes, trial: bool = False) -> float:
        menu = self.pricer.menu(nodes, trial)
        return menu.full.time_us + (self.overhead_us(menu) if self.overhead_us else 0.0)

    def _split(self, nodes: Nodes) -> list[Nodes]:
        if len(nodes) == 1:
            return [nodes]
        try:
            best = self._cost_us(nodes) * (1 - 2 * DOUBT), [nodes]
        except Refusal:
            return [(node,) for node in nodes]
        for end in range(1, min(len(nodes), _MOST_SPLITS) if self.overhead_us else 0):
            if not any(node in self.cuts.forbidden for node in nodes[:end]):
                try:
                    cost_us = self._cost_us(nodes[:end], True) + self._cost_us(nodes[end:], True)
                except Refusal:
                    continue
                best = min(best, (cost_us, [nodes[:end], nodes[end:]]), key=lambda each: each[0])
        return best[1]

    def _neighbours(self, group: _Group, of: Callable[[Node], Nodes | list[Node] | dict[Node, None]]) -> _Edges:
        """Each adjacent group, with one edge to it: a node here, and a node there."""
        edges = {self._group_of[other]: (node, other) for node in group.nodes for other in of(node)}
        edges.pop(group, None)
        return edges

    def _offer_readers(self, group: _Group) -> None:
        readers = self._neighbours(group, self.flow.readers.__getitem__)
        for other, (node, _) in readers.items():
            self._offer(group, other, node)

    def _offer(self, first: _Group, second: _Group, node: Node) -> None:
        forced = node in self.cuts.forbidden
        if not (self.overhead_us or forced):
            return
        nodes = self.flow.in_order((*first.nodes, *second.nodes))
        reason = self.flow.apart(first.nodes[0], second.nodes[0])
        if len(nodes) > MOST_NODES:
            reason = f"at most {MOST_NODES} ops share tiles"
        elif max(len(self.flow.readers[node]), len(self.flow.needs[second.nodes[0]])) > _MOST_NEIGHBOURS:
            reason = "too many nodes meet there"
        elif pinned := self.cuts.pin_within(nodes):
            reason = f"the cut after '{pinned.name}' is pinned"
        if reason is None:
            try:
                together_us = self._cost_us(nodes, not forced)
            except Refusal as refusal:
                reason = str(refusal)
            else:
                gain_us = self._cost_us(first.nodes) + self._cost_us(second.nodes) - together_us
                if forced or gain_us > together_us * (_CHAIN_DOUBT if self.pricer.menu(nodes).chained else DOUBT):
                    heapq.heappush(self._offers, (-gain_us - forced * 1e12, next(self._ties), first, second, node))
                    return
                outcome = f"be {-gain_us:.2f} us slower" if gain_us < 0 else f"save only {gain_us:.2f} us"
                reason = f"sharing tiles with '{second.nodes[0].name}' would {outcome}"
        self.reasons[node] = reason

    def _place(self, first: _Group, second: _Group, node: Node) -> int | None:
        """The second's place if nothing between them reads the first; the first's if nothing feeds the second."""
        readers = self._neighbours(first, self.flow.readers.__getitem__)
        if all(other.position >= second.position for other in readers):
            return second.position
        needs = self._neighbours(second, self.flow.needs.__getitem__)
        if all(other.position <= first.position for other in needs):
            return first.position
        self.reasons[node] = f"other kernels must run between it and '{second.nodes[0].name}'"
        return None


_Edges = dict[_Group, tuple[Node, Node]]
