"""The nodes of a kernel that does several ops' work, as JSON. Its type and operands alone do not say what it does.

Tensors go by number: the kernel's inputs first, then each node's results.
"""

from typing import Any

from compiler.ir import Constant, DType, Graph
from compiler.ir.constant import Absent
from compiler.ir.dims import bind
from compiler.kernels.stages import Group, StagedSubgraph
from compiler.ops import OPS, Trait, add_node
from compiler.plan.encoding import restored, tagged


def is_compound(subgraph: StagedSubgraph) -> bool:
    """More than one op with pointwise ops around it."""
    heavy = sum(Trait.POINTWISE not in OPS[node.op].traits for node in subgraph.nodes)
    return len(subgraph.nodes) > 1 and (heavy > 1 or bool(subgraph.stages))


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
