"""Dead code removal: keep what outputs, in-place ops and kept nodes reach through data and control edges."""

from compiler.ops.sharing import mutates
from compiler.passes.context import Context


def prune(context: Context) -> None:
    graph = context.graph
    pending = [node for node in graph.nodes if node.keep or mutates(node)]
    if not pending and not graph.outputs:
        return
    pending += [tensor.producer for tensor in graph.outputs.values() if tensor.producer]
    live = set(pending)
    while pending:
        for node in pending.pop().predecessors:
            if node not in live:
                live.add(node)
                pending.append(node)
    for node in graph.nodes:
        if node not in live:
            context.applied("prune", [node], f"nothing needs this {node.op}")
            graph.remove(node)
