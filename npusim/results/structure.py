"""The nodes of a kernel that does several ops' work, as JSON. Its type and operands alone do not say what it does.

Tensors go by number: the kernel's inputs first, then each node's results.
"""

from typing import Any

from compiler.ir import Constant, DType, Graph, Node
from compiler.ir.constant import Absent
from compiler.ir.dims import bind
from compiler.kernels.stages import Group, StagedSubgraph
from compiler.ops import OPS, Family, Trait, add_node
from compiler.plan.tags import restored, tagged


def needs_description(subgraph: StagedSubgraph) -> bool:
    """It is more than an op and pointwise ones, has a core limit or special operands, or writes a grouped filter."""
    if any(OPS[node.op].family is Family.CUSTOM for node in subgraph.nodes):
        return False  # a user's kernel is code, which no description holds
    compound = subgraph.stages or any(Trait.POINTWISE not in OPS[node.op].traits for node in subgraph.nodes[1:])
    limited = subgraph.cores or any(node.core_limit for node in subgraph.nodes)
    return bool(compound or limited or _has_roles(subgraph.nodes[0])) or any(
        y.layout.groups > 1 for y in subgraph.outputs
    )


def _has_roles(node: Node) -> bool:
    """A list of its operands does not say which is which, or how much of each it touches."""
    family = OPS[node.op].family
    if family in (Family.MATMUL, Family.ATTENTION):
        return node.op == "GroupedMatMul" or len(node.inputs) > 4 or len(set(node.operands)) < len(node.operands)
    return family in (Family.ROUTING, Family.SEQUENCE, Family.RECURRENT)


def describe(subgraph: StagedSubgraph) -> dict[str, Any]:
    numbers = {x: number for number, x in enumerate(subgraph.inputs)}
    nodes = []
    for node in subgraph.nodes:
        defaults = OPS[node.op].defaults
        own = {key: value for key, value in node.attributes.items() if key not in defaults or value != defaults[key]}
        attributes = {key: tagged(bind(value, {})) for key, value in own.items()}
        inputs, layouts = [x and numbers[x] for x in node.inputs], [tagged(y.layout) for y in node.outputs]
        nodes.append([node.op, attributes, inputs, layouts, node.core_limit])
        numbers |= {y: number for number, y in enumerate(node.outputs, len(numbers))}
    return {
        "inputs": [[x.dtype.value, bind(x.shape, {}), tagged(x.layout), bool(x.constant)] for x in subgraph.inputs],
        "nodes": nodes,
        "outputs": [numbers[y] for y in subgraph.outputs],
        "stages": subgraph.stages,
        "cores": subgraph.cores,
    }


def subgraph_of(description: dict[str, Any]) -> StagedSubgraph:
    """Results' shapes are inferred anew. A damaged description raises an `Error`, or Python's own for a wrong type."""
    graph = Graph()
    tensors = []
    for dtype, shape, layout, is_constant in description["inputs"]:
        x = graph.new_tensor("input", DType(dtype), tuple(map(int, shape)), restored(layout))
        x.constant = Constant(x.dtype, x.shape, Absent("a profile holds no values")) if is_constant else None
        tensors.append(x)
    inputs = tuple(tensors)
    for op, attributes, operands, layouts, core_limit in description["nodes"]:
        attributes = {key: restored(value) for key, value in attributes.items()}
        node = add_node(graph, op, [None if x is None else tensors[x] for x in operands], attributes)
        node.core_limit = restored(core_limit)
        for y, layout in zip(node.outputs, layouts, strict=True):
            y.layout = restored(layout)
        tensors += node.outputs
    outputs = tuple(tensors[y] for y in description["outputs"])
    stages = tuple(tuple(Group(*restored(group)) for group in stage) for stage in description["stages"])
    return StagedSubgraph(tuple(graph.nodes), inputs, outputs, description["cores"], stages=stages)
