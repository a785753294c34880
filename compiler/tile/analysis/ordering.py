"""Which nodes must wait for which, and which loops must run their trips one after another."""

from dataclasses import dataclass, field

from compiler.tile.analysis.dataflow import Access, Dataflow, Node, Storage, meet_across
from compiler.tile.analysis.regions import TooIntricate, first_overlap, meet
from compiler.tile.ranges import Counter

LOOK_BACK = 64
"""An access is compared with this many before it, and taken to wait for the one before those."""


@dataclass(slots=True)
class Order:
    reads: dict[Node, list[Access]] = field(default_factory=dict)
    """In the order of the node's operands."""
    writes: dict[Node, list[Access]] = field(default_factory=dict)
    kept: set[Storage] = field(default_factory=set)
    """What must reach global memory however the nodes are grouped."""
    needs: dict[Node, dict[Node, bool]] = field(default_factory=dict)
    """The earlier nodes that each waits for, and whether the two may share a task."""
    serial: dict[Node, set[Counter]] = field(default_factory=dict)
    """The counters in whose trips a node waits for its own earlier result."""


def order_of(flow: Dataflow) -> Order:
    order = Order()
    for node in flow.nodes:
        order.reads[node], order.writes[node], order.needs[node], order.serial[node] = [], [], {}, set()
    carried: dict[Counter, list[tuple[Node, Node]]] = {}
    for access in flow.accesses:
        if access.node:
            (order.writes if access.writes else order.reads)[access.node].append(access)
        if access.node and access.maker:
            order.needs[access.node][access.maker] = True
    for storage, accesses in flow.by_storage().items():
        in_memory = [access for access in accesses if not access.maker]
        if storage.parameter or not all(access.writes for access in in_memory):
            order.kept.add(storage)
            _through_memory([access for access in in_memory if access.node], order, carried)
    for counter, edges in carried.items():
        for node in _on_cycles(edges, flow.nodes, order):
            order.serial[node].add(counter)
    return order


def _through_memory(accesses: list[Access], order: Order, carried: dict[Counter, list[tuple[Node, Node]]]) -> None:
    if not any(access.writes for access in accesses):
        return
    apart = all(access.writes for access in accesses) and _disjoint(accesses)
    writes: list[Access] = []
    for position, b in enumerate(accesses):
        if apart:
            earlier = []
        elif b.writes:
            earlier = accesses[max(0, position - LOOK_BACK - 1) : position]
        else:
            earlier = writes[-LOOK_BACK - 1 :]
        for distance, a in enumerate(reversed(earlier)):
            assert a.node and b.node
            if distance == LOOK_BACK or _may_meet(a, b):
                if a.node.index < b.node.index:
                    order.needs[b.node][a.node] = order.needs[b.node].get(a.node, True) and not a.writes
                _carry(a, b, carried)
                _carry(b, a, carried)
        if b.writes:
            writes.append(b)
            _carry(b, b, carried)


def _disjoint(writes: list[Access]) -> bool:
    try:
        return first_overlap((x, region) for x in writes if x.is_known for region in x.regions()) is None
    except TooIntricate:
        return False


def _commute(a: Access, b: Access) -> bool:
    """Atomic additions do. Writes at addresses that come from data, such as a cache's slots, are taken to differ."""
    return a.writes and b.writes and ((a.adds and b.adds) or not (a.is_known or b.is_known))


def _may_meet(a: Access, b: Access) -> bool:
    if _commute(a, b):
        return False
    try:
        return meet(a.regions(), b.regions()) is not None
    except TooIntricate:
        return True


def _carry(a: Access, b: Access, carried: dict[Counter, list[tuple[Node, Node]]]) -> None:
    """Notes the loops in which `b` waits for `a` of an earlier trip. Only an edge that points back closes a cycle."""
    assert a.node and b.node
    if a.node.index < b.node.index or _commute(a, b):
        return
    for counter, other in zip(a.scope, b.scope):
        if counter is other and counter.count > 1 and not counter.parallel:
            try:
                meets = meet_across([a], [b], counter) is not None
            except TooIntricate:
                meets = True
            if meets:
                carried.setdefault(counter, []).append((a.node, b.node))


def _on_cycles(edges: list[tuple[Node, Node]], nodes: list[Node], order: Order) -> set[Node]:
    """The nodes that wait, through the backward edges among others, for themselves."""
    span = nodes[min(head.index for _, head in edges) : max(tail.index for tail, _ in edges) + 1]
    before: dict[Node, list[Node]] = {node: [] for node in span}
    after: dict[Node, list[Node]] = {node: [] for node in span}
    for tail, head in (*edges, *((other, node) for node in span for other in order.needs[node] if other in before)):
        before[head].append(tail)
        after[tail].append(head)
    found: set[Node] = set()
    for _, head in edges:
        if head not in found:
            found |= _reached(head, after) & _reached(head, before)
    return found


def _reached(start: Node, neighbours: dict[Node, list[Node]]) -> set[Node]:
    seen: set[Node] = set()
    pending = [start]
    for node in pending:
        pending += [other for other in neighbours[node] if other not in seen]
        seen.update(neighbours[node])
    return seen
