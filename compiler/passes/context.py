"""What a pass works on, where it records its decisions, and the small edits that passes share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from compiler.ir import ND, Constant, Graph, Layout, Node, Tensor
from compiler.ops import add_node
from compiler.ops.constants import derive
from compiler.ops.sharing import is_view, mutates, source_of
from compiler.ops.verifier import verify
from compiler.options import Decision, Log, Options
from compiler.target import Chip


class Pass(NamedTuple):
    name: str
    description: str
    run: Callable[["Context"], None] | None
    """None where it is a switch on a later step."""
    default_on: bool = True
    level: int = 3
    """The lowest optimisation level that runs it."""
    required: bool = False
    """The chip cannot run a graph without it, so it cannot be switched off."""
    section: str | None = None
    """The section of atc's fusion switch file that holds it."""
    cann_names: tuple[str, ...] = ()
    """The rules of CANN that it models."""


class Context:
    def __init__(self, graph: Graph, chip: Chip, options: Options, log: Log, enabled: frozenset[str]) -> None:
        self.graph, self.chip, self.options, self.log, self.enabled = graph, chip, options, log, enabled
        self.stage = ""
        self.model_layers = dict.fromkeys(layers_of(graph.nodes))
        """All that the model has, before passes drop any."""
        self._writers = [node for node in graph.nodes if mutates(node)]
        self._overwritten: set[Tensor] = set()
        self.memo: dict[Any, Any] = {}
        """Results that a pass would otherwise work out again for each match."""
        self._sorted = False
        self._edited = dict.fromkeys(graph.nodes)

    def sorted_nodes(self) -> list[Node]:
        """The nodes in topological order. Sorts only if something has changed."""
        self._collect_edits()
        if not self._sorted:
            self.graph.sort()
            self._sorted = True
        return self.graph.nodes

    def finish_pass(self) -> bool:
        """Verify the nodes that the pass touched, and say whether there were any."""
        self._collect_edits()
        edited, self._edited = self._edited, {}
        if edited:
            verify(self.graph, edited, self.stage)
            self._overwritten = set()
            for node in self._writers:
                if node in self.graph and mutates(node):
                    self.note_overwritten(node.input(0))
        return bool(edited)

    def _collect_edits(self) -> None:
        if touched := self.graph.take_touched():
            self._edited.update(dict.fromkeys(touched))
            self._sorted = False

    def edited(self, node: Node) -> None:
        """Have a node verified whose attributes or results were changed in place."""
        self._edited[node] = None

    def applied(self, rule: str, nodes: Iterable[Node], detail: str = "") -> None:
        self.log.decisions.append(Decision(self.stage, rule, True, layers_of(nodes), detail))

    def declined(self, rule: str, nodes: Iterable[Node], reason: str) -> None:
        self.log.decisions.append(Decision(self.stage, rule, False, layers_of(nodes), reason))

    def warn(self, message: str) -> None:
        if message not in self.log.warnings:
            self.log.warnings.append(message)

    def is_overwritten(self, tensor: Tensor) -> bool:
        """Whether an in-place op writes over this value, so that it matters when, and through what, it is read."""
        return tensor in self._overwritten

    def note_overwritten(self, tensor: Tensor) -> None:
        """Record that an in-place op now writes the tensor's memory. Between passes this is worked out afresh."""
        self._overwritten.update(views_of(source_of(tensor)))

    def touches_overwritten(self, node: Node) -> bool:
        return bool(self._overwritten) and not self._overwritten.isdisjoint((*node.operands, *node.outputs))

    def is_free(self, node: Node) -> bool:
        """Whether nothing but data flow ties the node down, so that it may be moved, merged or removed."""
        return not (node.keep or node.after or node.before or self.touches_overwritten(node))

    def is_used(self, tensor: Tensor) -> bool:
        return bool(tensor.uses) or self.graph.is_output(tensor)

    def sole_reader(self, tensor: Tensor) -> Node | None:
        return next(iter(tensor.uses))[0] if len(tensor.uses) == 1 and not self.graph.is_output(tensor) else None

    def add(self, op: str, inputs: Sequence[Tensor | None], like: Node, **attributes: Any) -> Node:
        """A new node that takes the layers, stream label and core limit of `like`."""
        return add_node(self.graph, op, inputs, attributes, name=f"{like.name}/{op}", like=like)

    def compute(self, op: str, inputs: Sequence[Tensor | None], like: Node, **attributes: Any) -> Tensor:
        """The op's first result: a lazy constant if all inputs are fixed, else a new node's."""
        if all(x is None or self.is_fixed(x) for x in inputs):
            name = next((x.name for x in inputs if x), like.name)
            return self.graph.add_constant(name, derive(op, [x.constant if x else None for x in inputs], attributes)[0])
        return self.add(op, inputs, like, **attributes).outputs[0]

    def is_fixed(self, tensor: Tensor) -> bool:
        return tensor.constant is not None and not self.is_overwritten(tensor)

    def convert(self, op: str, tensor: Tensor, reader: Node | None, layout: Layout = ND, **attributes: Any) -> Tensor:
        """A Cast or TransData of `tensor` for `reader`, or for a graph output. It is folded at once where it can be."""
        if tensor.constant and self.is_fixed(tensor) and "constant_folding" in self.enabled:
            constant: Constant = tensor.constant if op == "TransData" else derive(op, [tensor.constant], attributes)[0]
            return self.graph.add_constant(tensor.name, constant, layout)
        like = reader or tensor.producer
        name = f"{like.name if like else tensor.name}/{op}"
        node = add_node(self.graph, op, [tensor], attributes, name=name, like=like)
        node.outputs[0].layout = layout
        for earlier in reader.after if reader else ():
            self.graph.order(earlier, node)
        return node.outputs[0]

    def bypass(self, node: Node, source: Tensor) -> None:
        """Let the node's readers read `source`, and drop it. Its layer names pass to the producer of `source`."""
        self.graph.replace_uses(node.outputs[0], source)
        if source.producer:
            inherit_layers(source.producer, [node])
        self.sweep([node])

    def sweep(self, nodes: Iterable[Node]) -> None:
        """Remove those of the nodes that nothing needs any more, and then whatever only they needed."""
        pending = list(nodes)
        while pending:
            node = pending.pop()
            needed = node.keep or node.before or mutates(node) or any(map(self.is_used, node.outputs))
            if node in self.graph and not needed:
                pending += [x.producer for x in node.operands if x.producer]
                self.graph.remove(node)


_MOST_INHERITED_LAYERS = 64
"""Keeps the removal of a long chain of no-ops linear."""


def layers_of(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(layer for node in nodes for layer in node.layers))


def inherit_layers(heir: Node, removed: Iterable[Node]) -> None:
    heir.layers = layers_of([heir, *removed])[: max(len(heir.layers), _MOST_INHERITED_LAYERS)]


def same_scope(a: Node, b: Node) -> bool:
    return a.stream_label == b.stream_label and a.core_limit == b.core_limit


def views_of(tensor: Tensor) -> list[Tensor]:
    """The tensor and all views made from it."""
    found = [tensor]
    for view in found:
        found += [node.outputs[0] for node, position in view.uses if position == 0 and is_view(node)]
    return found


def writers_of(tensor: Tensor) -> Iterator[Node]:
    """The in-place ops that write over the tensor, directly or through a view of it."""
    return (node for view in views_of(tensor) for node, position in view.uses if position == 0 and mutates(node))
