"""Merge equal constants, and nodes that agree in op, attributes, ordered inputs and control predecessors."""

from collections.abc import Hashable, Iterable

from compiler.ir import Constant, Node, Tensor
from compiler.ir.constant import Absent, Derived, Inline
from compiler.ops import OPS, Trait
from compiler.passes.context import Context, layers_of

_LARGEST_COMPARED_BYTES = 4096
_DEEPEST_COMPARED_RECIPE = 4


def eliminate_common_subexpressions(context: Context) -> None:
    nodes = context.sorted_nodes()
    _merge_constants(context)
    merge_equal_nodes(context, nodes, "same_result")


def merge_equal_nodes(context: Context, nodes: Iterable[Node], rule: str) -> None:
    """`nodes` are in topological order, so that a merge cascades to their readers."""
    graph = context.graph
    first: dict[Hashable, Node] = {}
    merged: dict[Node, list[Node]] = {}
    for node in nodes:
        if OPS[node.op].traits & (Trait.STATEFUL | Trait.MUTATES) or node.keep:
            continue
        layouts = tuple(y.layout for y in node.outputs)
        attributes, scope = frozenset(node.attributes.items()), (node.stream_label, node.core_limit)
        twin = first.setdefault((node.op, tuple(node.inputs), attributes, layouts, frozenset(node.after), scope), node)
        if twin is node:
            continue
        if context.touches_overwritten(node) or context.touches_overwritten(twin):
            context.declined(rule, [twin, node], "an in-place op writes their input or result")
            continue
        context.applied(rule, [node], f"{node.op} repeats '{twin.name}'")
        merged.setdefault(twin, [twin]).append(node)
        for old, new in zip(node.outputs, twin.outputs):
            graph.replace_uses(old, new)
        graph.move_control_edges([node], twin)
        graph.remove(node)
    for twin, group in merged.items():
        twin.layers = layers_of(group)


def _merge_constants(context: Context) -> None:
    first: dict[Hashable, Tensor] = {}
    for tensor in list(context.graph.tensors()):
        if tensor.constant and context.is_fixed(tensor):
            twin = first.setdefault((_identity(tensor.constant), tensor.layout), tensor)
            if twin is not tensor:
                context.graph.replace_uses(tensor, twin)


def _identity(constant: Constant, depth: int = 0) -> Hashable:
    """Equal only for equal values. Weights are never read to find out, so large or absent ones count as distinct."""
    recipe = constant.recipe
    if isinstance(recipe, Derived) and depth < _DEEPEST_COMPARED_RECIPE:
        inputs = tuple(x and _identity(x, depth + 1) for x in recipe.inputs)
        return recipe.op, inputs, frozenset(recipe.attributes.items()), recipe.output
    if isinstance(recipe, Absent | Derived) or (
        isinstance(recipe, Inline) and len(recipe.data) > _LARGEST_COMPARED_BYTES
    ):
        return id(constant)
    return constant
