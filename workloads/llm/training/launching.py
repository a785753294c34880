"""One pass as a graph of its own, whose kernels run in the order in which they were written. It is for timing only.

Collectives have a stream to themselves. Each starts once its input is there, so kernels that do not need its result
overlap it.
"""

from collections.abc import Callable, Collection, Sequence

from compiler.ir import Graph, Node, Tensor, TensorRole
from compiler.ops import add_node
from compiler.ops.collectives import is_collective
from compiler.ops.sharing import is_view, source_of

_FUSED_PAIRS = (("AllGather", "MatMul"), ("MatMul", "ReduceScatter"))


def launched(nodes: Sequence[Node], results: Sequence[Tensor], old: Collection[Tensor], pieces: int) -> Graph:
    """`old` tensors were written long before, and so are not in L2."""
    graph, twins = Graph(), dict[Tensor, Tensor]()

    def twin(x: Tensor) -> Tensor:
        if x not in twins and x.constant:
            twins[x] = graph.twin(x)
        elif x not in twins:
            twins[x] = graph.add_input(x.name, x.dtype, x.shape, role=TensorRole.STATE if source_of(x) in old else None)
        return twins[x]

    remaining = list(nodes)
    while remaining:
        node = remaining.pop(0)
        following = next((other for other in remaining if not is_view(other)), None)
        if following and _is_fused(node, following, pieces):
            remaining.remove(following)
            twins[following.outputs[0]] = _in_pieces(graph, node, following, twin, pieces)
        else:
            inputs = [x and twin(x) for x in node.inputs]
            twins |= {y: graph.twin(y) for y in node.outputs}
            graph.append(node.twin(inputs, [twins[y] for y in node.outputs]))
    made = (source_of(twins[y]) for y in results if y in twins)
    graph.outputs = {y.name: y for y in made if y.producer and not y.uses}
    graph.info.auto_precision = "keep"
    _keep_in_order(graph)
    return graph


def _is_fused(first: Node, second: Node, pieces: int) -> bool:
    if pieces == 1 or (first.op, second.op) not in _FUSED_PAIRS or second.input(0) is not first.outputs[0]:
        return False
    rows = (first.input(0).shape[0], second.outputs[0].shape[0])
    across = first.attributes.get("transpose_a") or second.attributes.get("transpose_a")
    return not across and not any(count % pieces for count in rows)


def _in_pieces(graph: Graph, first: Node, second: Node, twin: Callable[[Tensor], Tensor], pieces: int) -> Tensor:
    """The rows end up in another order than the fused kernel gives, which takes the same time."""
    x = twin(first.input(0))
    parts = add_node(graph, "Split", [x], {"axis": 0, "sizes": (x.shape[0] // pieces,) * pieces}, like=first).outputs
    for node in (first, second):
        others = [other and twin(other) for other in node.inputs[1:]]
        parts = [add_node(graph, node.op, [part, *others], node.attributes, like=node).outputs[0] for part in parts]
    return add_node(graph, "Concat", parts, {"axis": 0}, like=second).outputs[0]


def _keep_in_order(graph: Graph) -> None:
    kernel: Node | None = None
    collective: Node | None = None
    for node in graph.nodes:
        node.keep = True
        if is_collective(node):
            node.stream_label = "links"
            is_ready_at_once = not any(source_of(x).producer for x in node.operands)
            for earlier in filter(None, (collective, kernel if is_ready_at_once else None)):
                graph.order(earlier, node)
            collective = node
        elif not is_view(node):
            if kernel:
                graph.order(kernel, node)
            kernel = node
