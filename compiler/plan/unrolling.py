"""From a folded graph, optimised and partitioned, to the whole one.

The copies that were left out are stamped from `MODEL_COPY`. That is sound only if the passes made the same of it as of
the copy before it, so the two are compared first. Their differences show how names and connections go on.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby, pairwise
from typing import Any, TypeVar

from compiler.ir import Constant, Graph, Node, Tensor
from compiler.ir.constant import Absent
from compiler.ir.info import MODEL_COPY
from compiler.kernels import Subgraph
from compiler.options import Decision, Log

Item = TypeVar("Item")
_NO_VALUES = Absent("it belongs to a copy of a repeated block, in a plan that only gives times")


class NotAlike(Exception):
    """The copies of the block were not compiled alike, so the whole graph must be."""


def unroll(graph: Graph, subgraphs: Sequence[Subgraph], log: Log, copy_of_layer: Mapping[str, int]) -> list[Subgraph]:
    """Complete the graph and the log in place, and return the whole partition."""
    block = _Block(graph)
    numbers = range(MODEL_COPY + 1, graph.info.copies - 1)

    def copy_of_decision(decision: Decision) -> int | None:
        return next((copy_of_layer[layer] for layer in decision.layers if layer in copy_of_layer), None)

    earlier_decisions = _paired(
        log.decisions, copy_of_decision, lambda own: (own.stage, own.rule, own.applied, len(own.layers))
    )
    _paired(subgraphs, block.copy_of_subgraph, block.outline_of_subgraph)

    def stamped_decision(decision: Decision, number: int) -> Decision:
        earlier = earlier_decisions[id(decision)]
        layers = tuple(_continued(*names)(number) for names in zip(earlier.layers, decision.layers))
        return decision._replace(layers=layers, detail=_continued(earlier.detail, decision.detail)(number))

    def stamped_subgraph(subgraph: Subgraph, number: int) -> Subgraph:
        return _moved(subgraph, stamps[number])

    nodes, inputs = graph.nodes, list(graph.inputs.values())
    stamps: dict[int, dict[Any, Any]] = {MODEL_COPY: {own: own for own in block.members}}
    for number in numbers:
        stamps[number] = block.stamp(number, stamps[number - 1])
    last = stamps[numbers[-1]]
    block.reconnect_the_last_copy(last)
    graph.reorder(_with_stamps(nodes, lambda node: node.copy, numbers, lambda node, number: stamps[number][node]))
    inputs = _with_stamps(inputs, block.copy_of_input, numbers, lambda x, number: stamps[number][x])
    graph.inputs = {x.name: x for x in inputs}
    graph.info.copies = 0
    log.decisions[:] = _with_stamps(log.decisions, copy_of_decision, numbers, stamped_decision)
    subgraphs = [_moved(own, last) if own.nodes[0].copy == block.last else own for own in subgraphs]
    return _with_stamps(subgraphs, lambda own: own.nodes[0].copy, numbers, stamped_subgraph)


class _Block:
    """The model copy, matched node by node and tensor by tensor with the copy before it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.last = graph.info.copies - 1
        before = [node for node in graph.nodes if node.copy == MODEL_COPY - 1]
        self.nodes = [node for node in graph.nodes if node.copy == MODEL_COPY]
        _require(bool(self.nodes) and len(before) == len(self.nodes))
        self.following: dict[Any, Any] = {}
        """For each node and tensor that the copy before has or uses, the model copy's in its place."""
        for earlier, node in zip(before, self.nodes):
            _require(_outline(earlier) == _outline(node))
            for theirs, own in zip(_parts(earlier), _parts(node)):
                _require(self.following.setdefault(theirs, own) is own)
        self.earlier = {own: theirs for theirs, own in self.following.items() if own is not theirs}
        self.members = {own: None for own in self.earlier if own not in self.following}
        """The nodes and tensors that each copy has of its own."""
        self.carried = {own: self.following[own] for own in self.earlier if own in self.following}
        """What it takes from the copy before, and its own in that place, which it passes on."""
        self.names = {own: _continued(self.earlier[own].name, own.name) for own in self.members}
        self.layers = {node: list(map(_continued, self.earlier[node].layers, node.layers)) for node in self.nodes}
        self._check_readers()
        _check_order(graph.nodes)

    def copy_of_input(self, tensor: Tensor) -> int | None:
        return MODEL_COPY if tensor in self.members else None

    def copy_of_subgraph(self, subgraph: Subgraph) -> int | None:
        _require(len({node.copy for node in subgraph.nodes}) == 1)
        return subgraph.nodes[0].copy

    def outline_of_subgraph(self, subgraph: Subgraph) -> tuple[Any, ...]:
        own = subgraph if subgraph.nodes[0].copy == MODEL_COPY else _moved(subgraph, self.following)
        return own.nodes, own.inputs, own.outputs, own.cores, own.stream, own.reason

    def stamp(self, number: int, previous: Mapping[Any, Any]) -> dict[Any, Any]:
        """Add a copy after `previous`. Returns what stands in it for each node and tensor of the model copy."""
        graph = self.graph
        twins: dict[Any, Any] = {taken: previous[passed] for taken, passed in self.carried.items()}
        for tensor in self.members:
            if isinstance(tensor, Tensor):
                twin = graph.new_tensor(self.names[tensor](number), tensor.dtype, tensor.shape, tensor.layout)
                twin.role = tensor.role
                twin.constant = tensor.constant and Constant(tensor.dtype, tensor.shape, _NO_VALUES)
                if part := graph.info.input_parts.get(tensor.name):
                    graph.info.input_parts[twin.name] = part
                twins[tensor] = twin
        for node in self.nodes:
            new = twins[node] = node.twin([twins.get(x, x) for x in node.inputs], [twins[y] for y in node.outputs])
            new.name = self.names[node](number)
            new.layers = tuple([layer(number) for layer in self.layers[node]])
            new.copy = number
            graph.append(new)
            for other in node.after:
                graph.order(twins.get(other, other), new)
        return twins

    def reconnect_the_last_copy(self, stamp: Mapping[Any, Any]) -> None:
        """It followed the model copy, and now follows this stamp."""
        for passed in self.carried.values():
            if isinstance(passed, Tensor):
                for node, position in [use for use in passed.uses if use[0].copy == self.last]:
                    self.graph.set_input(node, position, stamp[passed])
                continue
            for node in [node for node in passed.before if node.copy == self.last]:
                del passed.before[node], node.after[passed]
                self.graph.order(stamp[passed], node)

    def _check_readers(self) -> None:
        """Only the next copy may use what a copy has, and only what the model copy takes from the one before it."""
        passed = set(self.carried.values())
        _require(passed <= self.members.keys())
        for own in self.members:
            readers = own.consumers if isinstance(own, Tensor) else own.before
            allowed = (MODEL_COPY, self.last) if own in passed else (MODEL_COPY,)
            _require(all(node.copy in allowed for node in readers))
            if isinstance(own, Tensor):
                _require(not self.graph.is_output(own) and (not own.producer or own.producer.copy == MODEL_COPY))


def _check_order(nodes: Sequence[Node]) -> None:
    """The model copy is entered once going forwards, and at most once going backwards: copies do not interleave."""
    runs = [copy for copy, _ in groupby(node.copy for node in nodes if node.copy is not None)]
    entered_from = [before for before, copy in pairwise(runs) if copy == MODEL_COPY]
    _require(len(entered_from) == len(set(entered_from)))


def _parts(node: Node) -> Iterator[Any]:
    return iter([node, *node.operands, *node.outputs, *node.after])


def _outline(node: Node) -> tuple[Any, ...]:
    """All of a node that its copies must share."""
    tensors = [x and (x.dtype, x.shape, x.layout, x.role, x.constant is None) for x in (*node.inputs, *node.outputs)]
    placement = node.stream_label, node.core_limit, node.keep, node.role
    return node.op, node.attributes, tensors, len(node.after), len(node.layers), placement


def _moved(subgraph: Subgraph, twins: Mapping[Any, Any]) -> Subgraph:
    nodes, inputs, outputs = (
        tuple([twins.get(own, own) for own in part]) for part in (subgraph.nodes, subgraph.inputs, subgraph.outputs)
    )
    return replace(subgraph, nodes=nodes, inputs=inputs, outputs=outputs)


def _paired(
    items: Sequence[Item], copy_of: Callable[[Item], int | None], outline: Callable[[Item], Any]
) -> dict[int, Item]:
    """By the id of each item of the model copy, that of the copy before. They must have equal outlines."""
    copies = list(map(copy_of, items))
    before = [item for item, copy in zip(items, copies) if copy == MODEL_COPY - 1]
    own = [item for item, copy in zip(items, copies) if copy == MODEL_COPY]
    _require(list(map(outline, before)) == list(map(outline, own)))
    return dict(zip(map(id, own), before))


def _with_stamps(
    items: Iterable[Item], copy_of: Callable[[Item], int | None], numbers: range, stamped: Callable[[Item, int], Item]
) -> list[Item]:
    """Beside each run of the model copy's items goes the same run of each stamp, be the items listed last to first."""
    whole: list[Item] = []
    previous = 0
    for copy, group in groupby(items, copy_of):
        run = list(group)
        if copy != MODEL_COPY:
            whole += run
        elif previous > MODEL_COPY:
            whole += [*(stamped(item, number) for number in reversed(numbers) for item in run), *run]
        else:
            whole += [*run, *(stamped(item, number) for number in numbers for item in run)]
        previous = previous if copy in (None, MODEL_COPY) else copy or 0
    return whole


@lru_cache(maxsize=4096)
def _continued(earlier: str, own: str) -> Callable[[int], str]:
    """A label in any copy, given that in the model copy and the one before: its numbers go on as they have changed."""
    theirs, pieces = re.split(r"(\d+)", earlier), re.split(r"(\d+)", own)
    _require(theirs[::2] == pieces[::2])
    changing = [(int(mine), int(mine) - int(other)) for other, mine in zip(theirs, pieces) if other != mine]
    form = "".join("%d" if other != mine else mine.replace("%", "%%") for other, mine in zip(theirs, pieces))
    return lambda number: form % tuple([start + stride * (number - MODEL_COPY) for start, stride in changing])


def _require(holds: bool) -> None:
    if not holds:
        raise NotAlike
