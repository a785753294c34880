"""What the rewrites share."""

from typing import Any

from compiler.ir import Constant, DType, Graph, Node, Shape, Tensor
from compiler.ir.constant import Absent
from compiler.ops import add_node
from compiler.options import Log, Options
from compiler.passes import PIPELINE
from compiler.passes.context import Context
from compiler.target import Chip

_FOLDING = (
    *("write_order", "constant_folding", "simplification", "pad_fusion"),
    *("conv_bn_fusion", "bias_fusion", "transpose_fusion"),
)


def folded(graph: Graph, chip: Chip) -> Graph:
    """A sorted copy in which batch norms, biases and transposes are part of the products, as quantisers leave them."""
    context = Context(graph.copy(), chip, Options(), Log(), frozenset(_FOLDING))
    for step in PIPELINE:
        if step.run and step.name in _FOLDING:
            context.stage = step.name
            step.run(context)
            context.finish_pass()
    context.sorted_nodes()
    return context.graph


def weight(graph: Graph, name: str, dtype: DType, shape: Shape) -> Tensor:
    """Its recipe differs from every other's, or the compiler would merge weights of one shape."""
    tensor = graph.new_tensor(name, dtype, shape)
    tensor.constant = Constant(dtype, tensor.shape, Absent(f"advice made up '{tensor.name}'"))
    return tensor


def add(graph: Graph, like: Node, op: str, *inputs: Tensor | None, **attributes: Any) -> list[Tensor]:
    return add_node(graph, op, inputs, attributes, like=like).outputs


def replace(graph: Graph, node: Node, results: list[Tensor]) -> None:
    """The node's readers read `results` instead."""
    for old, new in zip(node.outputs, results, strict=True):
        graph.replace_uses(old, new)
    assert results[0].producer is not None
    graph.move_control_edges([node], results[0].producer)
    graph.remove(node)
