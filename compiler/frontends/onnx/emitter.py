"""Adds IR nodes to the graph under construction, folding shape arithmetic as it goes."""

import math
from collections.abc import Mapping, Sequence

from compiler.errors import ShapeError
from compiler.frontends.onnx.folding import SMALL, array_of, fold
from compiler.ir import Attributes, Constant, Graph, Node, Tensor
from compiler.ir.constant import Dims, Inline
from compiler.ir.dims import data_size, symbols_in
from compiler.ir.graph import check_node_count
from compiler.ops import OPS, Array, Trait, add_node

MAX_OPERAND_ELEMENTS = 2**22
"""The largest tensor that is evaluated on the way to a shape."""


class Emitter:
    def __init__(self, graph: Graph, shape_operands: Mapping[str, Array]) -> None:
        self.graph = graph
        self._shape_operands = shape_operands
        self._from_constants: set[Tensor] = set()
        self._worked_out: dict[Tensor, Constant] = {}
        self._sized_by: dict[str, Node | None] = {}
        """The node that decides each data-dependent size."""
        self.absorbed: set[Node] = set()
        """Nodes that a converter has looked through. They are dropped unless something else reads them."""

    def emit(
        self, op: str, inputs: Sequence[Tensor | None], attributes: Attributes, name: str, layers: tuple[str, ...]
    ) -> list[Tensor]:
        check_node_count(len(self.graph) + 1)
        node = add_node(self.graph, op, inputs, attributes, name=name, layers=layers)
        constant = all(map(self.is_constant, node.operands)) and not OPS[op].traits & Trait.STATEFUL
        if constant and (folded := self._fold_if_small(node)):
            self.graph.remove(node)
            return [self.graph.add_constant(f"{name}:value", value) for value in folded]
        if self._sized_by:
            self._order_after_sizes(node)
        if constant and not node.keep and all(map(self.is_constant, node.operands)):
            self._from_constants.update(node.outputs)
        return node.outputs

    def is_constant(self, tensor: Tensor) -> bool:
        return tensor.constant is not None or tensor in self._from_constants

    def evaluate(self, tensor: Tensor) -> Array | None:
        """The values, if constants and the given shape operands decide them. Symbols come in an object array."""
        pending = [tensor]
        while pending:
            current = pending[-1]
            node = current.producer
            if current in self._worked_out:
                pending.pop()
            elif current.elements > MAX_OPERAND_ELEMENTS or symbols_in(current.shape):
                return None
            elif current.constant:
                self._worked_out[current] = current.constant
            elif node is None:
                if current.name not in self._shape_operands:
                    return None
                self._worked_out[current] = Constant.of(self._shape_operands[current.name], current.dtype)
            elif missing := [x for x in node.operands if x not in self._worked_out]:
                pending += missing
            elif results := self._fold(node, [self._worked_out[x] if x else None for x in node.inputs]):
                self._worked_out.update(zip(node.outputs, results))
                self.absorbed.add(node)
            else:
                return None
        return array_of(self._worked_out[tensor])

    def data_size(self, owner: str, upper: int) -> int:
        """A new symbol for a size that the next node to use it decides when it runs."""
        size = data_size(len(self._sized_by), owner, upper)
        self._sized_by.update(dict.fromkeys(symbols_in(size)))
        return size

    def at_run_time(self, tensor: Tensor) -> Tensor:
        """The tensor, or if it holds data-dependent sizes, the result of a node that reads them once they exist."""
        recipe = tensor.constant and tensor.constant.recipe
        if not (isinstance(recipe, Dims) and symbols_in(recipe.values).keys() & self._sized_by.keys()):
            return tensor
        attributes = {"values": recipe.values, "shape": tensor.shape, "to": tensor.dtype}
        node = add_node(self.graph, "Sizes", [], attributes, name=f"{tensor.name}/Sizes")
        self._order_after_sizes(node)
        return node.outputs[0]

    def drop_absorbed(self) -> None:
        for node in reversed(self.graph.nodes):
            if node not in self.absorbed or node.before:
                continue
            if not any(y.uses or self.graph.is_output(y) for y in node.outputs):
                self.absorbed.update(node.predecessors)
                self.graph.remove(node)

    def _fold_if_small(self, node: Node) -> list[Constant] | None:
        inline = all(x.constant and isinstance(x.constant.recipe, Inline | Dims) for x in node.operands)
        small = all(math.prod(x.shape) <= SMALL for x in (*node.operands, *node.outputs))
        if inline and small and node.op != "Dequantize":  # products look through it for their quantised operand
            return self._fold(node, [x.constant if x else None for x in node.inputs])
        return None

    def _fold(self, node: Node, inputs: list[Constant | None]) -> list[Constant] | None:
        arrays = [array_of(x) if x else None for x in inputs]
        try:
            return fold(node.op, node.attributes, arrays, [y.type for y in node.outputs])
        except IndexError as error:
            raise ShapeError(f"Node '{node.name}' ({node.op}): {error}.") from None

    def _order_after_sizes(self, node: Node) -> None:
        for position, tensor in enumerate(node.inputs):
            if tensor and (live := self.at_run_time(tensor)) is not tensor:
                self.graph.set_input(node, position, live)
        carried = symbols_in([x.shape for x in node.operands])
        for name in symbols_in(node.attributes):
            if name in self._sized_by and name not in carried:
                node.keep = True
                self._sized_by[name] = decider = self._sized_by[name] or node
                self.graph.order(decider, node)
