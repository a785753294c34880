"""Ways to keep a node off the AICPU. Each is given the layers that ran there."""

from collections.abc import Callable, Container

from compiler.ir import DType, Graph, Node, Tensor
from compiler.ops import OPS, Family
from compiler.ops.constants import derive
from npusim.studies.rewrites.editing import add, replace

LEAST_K = 8
"""Some chips sort a long input on the AI Core only from this k."""
_CONVERTIBLE = (
    *(Family.MATMUL, Family.CONV, Family.ATTENTION, Family.ELEMENTWISE),
    *(Family.POOL, Family.REDUCE, Family.NORM, Family.SORT),
)


def in_dtype(graph: Graph, layers: Container[str], dtype: DType) -> Graph | None:
    """Those nodes compute in `dtype`, between casts. The compiler removes the casts between two of them."""

    def convert(graph: Graph, node: Node) -> list[Tensor] | None:
        if not node.operands or node.op == "Cast":
            return None
        own = node.input(1 if node.op == "Where" else 0).dtype
        if own is dtype or (node.op != "TopK" and OPS[node.op].family not in _CONVERTIBLE):
            return None
        inputs = [
            add(graph, node, "Cast", x, to=dtype)[0] if x and x.dtype is own and (node.op != "TopK" or not at) else x
            for at, x in enumerate(node.inputs)
        ]
        attributes = {
            key: dtype if value is own and key != "indices_dtype" else value for key, value in node.attributes.items()
        }
        results = zip(node.outputs, add(graph, node, node.op, *inputs, **attributes))
        return [
            new if new.dtype is old.dtype else add(graph, node, "Cast", new, to=old.dtype)[0] for old, new in results
        ]

    return _each(graph, layers, convert)


def without_fp64(graph: Graph) -> Graph | None:
    """Inputs and outputs narrow too, since even a cast of fp64 runs on the AICPU."""
    graph = graph.copy()
    wide = [x for x in graph.tensors() if x.dtype is DType.FP64]
    for x in wide:
        x.dtype = DType.FP32
        x.constant = x.constant and derive("Cast", [x.constant], {"to": x.dtype})[0]
    for node in graph.nodes:
        node.attributes = {key: DType.FP32 if value is DType.FP64 else value for key, value in node.attributes.items()}
    return graph if wide else None


def with_sortable_k(graph: Graph, layers: Container[str]) -> Graph | None:
    """A TopK sorts, and takes at least `LEAST_K`; a slice then keeps the k that the model asked for."""

    def widen(graph: Graph, node: Node) -> list[Tensor] | None:
        if node.op != "TopK" or type(k := node.attributes["k"]) is not int:
            return None
        x = node.input(0)
        wider = max(k, min(LEAST_K, x.shape[node.attributes["axis"]]))
        if wider == k and node.attributes["sorted"]:
            return None
        results = add(graph, node, "TopK", x, **{**node.attributes, "k": wider, "sorted": True})
        starts, sizes = (0,) * len(x.shape), node.outputs[0].shape
        return [add(graph, node, "Slice", y, starts=starts, sizes=sizes)[0] if wider > k else y for y in results]

    return _each(graph, layers, widen)


def _each(graph: Graph, layers: Container[str], change: Callable[[Graph, Node], list[Tensor] | None]) -> Graph | None:
    graph, changed = graph.copy(), False
    for node in graph.nodes:
        if any(layer in layers for layer in node.layers) and (results := change(graph, node)):
            replace(graph, node, results)
            changed = True
    return graph if changed else None
