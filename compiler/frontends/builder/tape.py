"""A builder that can add the backward pass of what it has built, by the ops' gradient rules."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from compiler.errors import UnsupportedError
from compiler.frontends.builder.builder import Builder
from compiler.frontends.builder.handle import Handle
from compiler.ir import Attributes, Constant, Node, NodeRole, Tensor, TensorType
from compiler.ops import OPS
from compiler.ops.collectives import is_collective
from compiler.ops.sharing import is_view


class _OwnRule(NamedTuple):
    inputs: Sequence[Tensor]
    rule: Callable[[Handle], Sequence[Handle]]


class Tape(Builder):
    def __init__(self, name: str = "graph") -> None:
        super().__init__(name)
        self.nodes: list[Node] = []
        """In the order in which they were built."""
        self.parameters: dict[str, Handle] = {}
        self.forgotten: set[Node] = set()
        """Nodes whose results are not kept. The backward pass runs one again if it needs them."""
        self._own_rules: dict[Node, _OwnRule] = {}
        self._recalled: dict[Tensor, Tensor] = {}

    @property
    def graph_inputs(self) -> Mapping[str, Tensor]:
        return self._graph.inputs

    def parameter(self, constant: Constant, name: str) -> Handle:
        """A block that is built again has the same weights."""
        if name not in self.parameters:
            self.parameters[name] = super().parameter(constant, name)
        return self.parameters[name]

    def with_rule(self, y: Handle, inputs: Sequence[Handle], rule: Callable[[Handle], Sequence[Handle]]) -> Handle:
        """`y`, whose gradient goes to these inputs by this rule, and not through the nodes that made it."""
        result: Handle = self.op("Identity", y)
        self._own_rules[self.nodes[-1]] = _OwnRule([x.tensor for x in inputs], rule)
        return result

    def backward(
        self,
        nodes: Sequence[Node],
        y: Handle,
        dy: Handle,
        x: Handle | None,
        trained: Collection[Tensor],
        take: Callable[[Tensor, Handle], None],
    ) -> Handle | None:
        """The gradient of `x`, from which these nodes made `y`. `take` gets each term of a trained weight's."""
        varying = self._varying(nodes, {*trained, *([x.tensor] if x is not None else [])})
        gradients: dict[Tensor, Handle] = {y.tensor: dy}
        for node in reversed(nodes):
            of_results = [gradients.pop(result, None) for result in node.outputs]
            if all(own is None for own in of_results) or varying.isdisjoint(node.outputs):
                continue
            with self._within(layer=node.layers[0], role=None if node.role is NodeRole.RECOMPUTED else node.role):
                for source, term in zip(self._sources(node), self._terms(node, of_results, varying)):
                    if term is None or source is None or source not in varying:
                        continue
                    if source in trained:
                        take(source, term)
                    else:
                        gradients[source] = gradients[source] + term if source in gradients else term
        return None if x is None else gradients.get(x.tensor)

    def recalled(self, tensor: Tensor) -> Tensor:
        """A result of the forward pass: as it was kept, or else made again. A view costs nothing to make again."""
        node = tensor.producer
        if node is None or not (node in self.forgotten or is_view(node)):
            return tensor
        if tensor not in self._recalled:
            inputs = [x and Handle(self, self.recalled(x)) for x in node.inputs]
            with self._within(role=None if is_collective(node) else NodeRole.RECOMPUTED):
                Builder.op(self, node.op, *inputs, **node.attributes)
            self._recalled |= zip(node.outputs, self.nodes[-1].outputs)
        return self._recalled[tensor]

    def _add(self, op: str, inputs: Sequence[Tensor | None], attributes: Attributes, name: str) -> Node:
        self.nodes.append(super()._add(op, inputs, attributes, name))
        return self.nodes[-1]

    def _sources(self, node: Node) -> Sequence[Tensor | None]:
        return self._own_rules[node].inputs if node in self._own_rules else node.inputs

    def _varying(self, nodes: Sequence[Node], roots: set[Tensor]) -> set[Tensor]:
        for node in nodes:
            if not roots.isdisjoint(self._sources(node)):
                roots.update(y for y in node.outputs if y.dtype.is_float)
        return roots

    def _terms(self, node: Node, of_results: Sequence[Any], varying: set[Tensor]) -> Sequence[Handle | None]:
        if node in self._own_rules:
            return self._own_rules[node].rule(of_results[0])
        if not (rule := OPS[node.op].gradient):
            raise UnsupportedError(
                f"The op {node.op}, in '{node.layers[0]}', has no gradient rule, so it cannot be trained."
            )
        return rule(_Call(self, node, varying), *of_results)


@dataclass(frozen=True)
class _Call:
    """See `compiler.ops.backward.Call`."""

    tape: Tape
    node: Node
    varying: set[Tensor]

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self.node.attributes

    @property
    def given(self) -> int:
        return len(self.node.inputs)

    def type(self, position: int) -> TensorType:
        return self.node.input(position).type

    def input(self, position: int) -> Handle | None:
        tensor = self.node.optional_input(position)
        return Handle(self.tape, self.tape.recalled(tensor)) if tensor else None

    def output(self, position: int = 0) -> Handle:
        return Handle(self.tape, self.tape.recalled(self.node.outputs[position]))

    def wants(self, position: int) -> bool:
        return self.node.optional_input(position) in self.varying

    def op(self, name: str, /, *inputs: Any, **attributes: Any) -> Any:
        return self.tape.op(name, *inputs, **attributes)
