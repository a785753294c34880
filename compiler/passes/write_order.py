"""Turn program order into control edges wherever an in-place op and another node touch the same memory.

Every later pass can then move nodes freely, as long as it keeps data and control edges.
"""

from collections import defaultdict

from compiler.ir import Node, Tensor
from compiler.ops.sharing import is_view, mutates, source_of
from compiler.passes.context import Context


def order_writes(context: Context) -> None:
    graph = context.graph
    if not any(map(mutates, graph.nodes)):
        return
    owners: dict[Tensor, Tensor] = {}
    last_writer: dict[Tensor, Node] = {}
    readers: dict[Tensor, list[Node]] = defaultdict(list)

    def order(first: Node, then: Node) -> None:
        if first is not then and first not in then.after:
            graph.order(first, then)
            context.applied("read_write_order", [first, then], "they touch the same memory")

    for node in _program_order(context):
        if is_view(node) or mutates(node):
            owners[node.outputs[0]] = owners.get(node.input(0), node.input(0))
        if is_view(node):
            continue
        for tensor in node.operands:
            memory = owners.get(tensor, tensor)
            writer = last_writer.get(memory)
            if writer and source_of(tensor).producer is not writer:
                order(writer, node)
            readers[memory].append(node)
        if mutates(node):
            memory = owners[node.outputs[0]]
            for reader in readers.pop(memory):
                if not any(x.producer is reader for x in node.operands):
                    order(reader, node)
            last_writer[memory] = node


def _program_order(context: Context) -> list[Node]:
    """The order in which the nodes were made, if that is topological."""
    seen: set[Node] = set()
    for node in context.graph.nodes:
        if not seen.issuperset(node.predecessors):
            return context.sorted_nodes()
        seen.add(node)
    return context.graph.nodes
