"""What makes a graph valid: consistent edges, defined operands, inferred types and legal layouts."""

from collections.abc import Iterable, Iterator

from compiler.errors import ModelError, ShapeError
from compiler.ir.graph import Graph, Node, Tensor
from compiler.ir.layout import Format
from compiler.ops import Family, Trait, infer, lookup

_LEAST_RANK = {Format.ND: 0, Format.NC1HWC0: 2, Format.FRACTAL_Z: 2, Format.FRACTAL_NZ: 2}


def verify(graph: Graph, nodes: Iterable[Node] | None = None, stage: str = "") -> None:
    """Raise `ModelError` at the first fault. Given `nodes`, check only those. `Graph.sort` finds cycles."""
    inputs = set(graph.inputs.values())
    where = f" after the pass '{stage}'" if stage else ""

    def is_defined(tensor: Tensor) -> bool:
        return tensor.producer in graph if tensor.producer else tensor.constant is not None or tensor in inputs

    for name, tensor in graph.outputs.items():
        if not is_defined(tensor):
            raise ModelError(f"The graph is not valid{where}: nothing produces its output '{name}'.")
    for node in graph.nodes if nodes is None else nodes:
        if node in graph:
            faults = [f"nothing produces its input '{x.name}'" for x in node.operands if not is_defined(x)]
            faults += [*_edge_faults(graph, node), *_type_faults(node)]
        else:
            faults = [
                f"it was removed, but '{y.name}' is still read" for y in node.outputs if y.uses and not y.constant
            ]
        if faults:
            raise ModelError(f"The graph is not valid{where}: node {node!r}: {faults[0]}.")


def same_storage(a: Tensor, b: Tensor) -> bool:
    """Whether `b` can be a view of `a`: reshaping one to the other moves no byte."""
    if is_row_major(a) and is_row_major(b):
        return True
    if a.layout != b.layout:
        return False
    if a.layout.format is Format.FRACTAL_NZ:
        return a.shape[-2:] == b.shape[-2:]
    return a.shape[:2] == b.shape[:2] if a.layout.format is Format.NC1HWC0 else a.shape == b.shape


def is_row_major(tensor: Tensor) -> bool:
    """Its bytes lie as in ND, as do whole blocks of channels with one pixel each."""
    kind, c0, _ = tensor.layout
    if kind is Format.NC1HWC0:
        return tensor.shape[1] % c0 == 0 and all(dim == 1 for dim in tensor.shape[2:])
    return kind is Format.ND


def _edge_faults(graph: Graph, node: Node) -> Iterator[str]:
    for position, tensor in enumerate(node.inputs):
        if tensor is not None and (node, position) not in tensor.uses:
            yield f"'{tensor.name}' does not list it as a reader"
    for tensor in node.outputs:
        if tensor.producer is not node:
            yield f"'{tensor.name}' names another producer"
    for other in node.after:
        if other not in graph or node not in other.before:
            yield f"its control edge from '{other.name}' is broken"


def _type_faults(node: Node) -> Iterator[str]:
    try:
        expected = infer(node.op, node.attributes, [tensor.type if tensor else None for tensor in node.inputs])
    except ShapeError as error:
        yield str(error).rstrip(".")
        return
    found = [tensor.type for tensor in node.outputs]
    if expected != found and [(d, *map(int, s)) for d, s in expected] != [(d, *map(int, s)) for d, s in found]:
        yield f"its results are {node.outputs}, but its inputs {node.operands} give other types"
    for tensor in (*node.operands, *node.outputs):
        if len(tensor.shape) < _LEAST_RANK[tensor.layout.format]:
            yield f"'{tensor.name}' has too few axes for {tensor.layout.format}"
    op = lookup(node.op)
    if (op.family is Family.VIEW or Trait.MUTATES in op.traits) and not same_storage(node.input(0), node.outputs[0]):
        yield "it shares its input's memory, but their layouts differ"
