"""Constant folding. It composes recipes and evaluates nothing, so it works when the weights are absent."""

from compiler.ir import Constant, Node
from compiler.ir.constant import Derived
from compiler.ops import OPS, Trait
from compiler.passes.context import Context


def fold_constants(context: Context) -> None:
    graph = context.graph
    for node in context.sorted_nodes():
        if not all(x.constant for x in node.operands):
            continue
        if reason := _refusal(context, node):
            context.declined("fold", [node], reason)
            continue
        inputs = tuple(x.constant if x else None for x in node.inputs)
        context.applied("fold", [node], node.op)
        graph.remove(node)
        for index, result in enumerate(node.outputs):
            result.producer = None
            result.constant = Constant(result.dtype, result.shape, Derived(node.op, inputs, node.attributes, index))


def _refusal(context: Context, node: Node) -> str | None:
    if node.keep:
        return "it is marked to be kept"
    if OPS[node.op].traits & (Trait.STATEFUL | Trait.MUTATES):
        return "it has side effects"
    if Trait.DATA_SIZED in OPS[node.op].traits:
        return "the size of its result depends on the values"
    if node.after or node.before:
        return "it has control edges"
    return "an in-place op writes its input or result" if context.touches_overwritten(node) else None
