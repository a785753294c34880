"""Remove ops that change nothing, and merge chains of reshapes, transposes and casts."""

import math
from collections.abc import Callable

from compiler.ir import DType, Node, Tensor
from compiler.passes.context import Context, inherit_layers, same_scope
from compiler.passes.patterns import scalar_value

_SAME_IF_SAME_TYPE = ("Identity", "Reshape", "Cast", "Expand", "Tile")


def simplify(context: Context) -> None:
    for node in context.sorted_nodes():
        if node.op in _MERGES and node in context.graph and context.is_free(node):
            _MERGES[node.op](context, node)
        if node in context.graph and _changes_nothing(node) and context.is_free(node):
            context.applied("no_op", [node], f"this {node.op} changes nothing")
            context.bypass(node, node.input(0))


def _changes_nothing(node: Node) -> bool:
    if len(node.outputs) != 1 or not node.inputs or not node.inputs[0] or node.inputs[0].type != node.outputs[0].type:
        return False
    attributes = node.attributes
    if node.op in ("MaxPool", "AveragePool"):
        return set(attributes["kernel"]) == {1} and not any(attributes["pads"])
    if node.op == "Slice":
        return all(step == 1 for step in attributes["steps"])
    if node.op == "Pad":
        return all(pad == 0 for pad in attributes["pads"])
    return node.op in _SAME_IF_SAME_TYPE or (node.op in ("Concat", "Split") and len(node.inputs) == 1)


def _earlier(context: Context, node: Node, op: str) -> Node | None:
    """The producer of the node's first input, if it is such an op and may be looked through."""
    earlier = node.input(0).producer
    return earlier if earlier and earlier.op == op and context.is_free(earlier) and same_scope(node, earlier) else None


def _skip(context: Context, node: Node, source: Tensor, rule: str, *skipped: Node) -> None:
    context.applied(rule, [*skipped, node])
    context.graph.set_input(node, 0, source)
    context.sweep(skipped)
    inherit_layers(node, [other for other in skipped if other not in context.graph])


def _merge_reshapes(context: Context, node: Node) -> None:
    if earlier := _earlier(context, node, "Reshape"):
        _skip(context, node, earlier.input(0), "reshape_chain", earlier)
    # Flatten the batch axes, swap the last two and restore the batch axes: exporters write a transposed key like this.
    swap, shape = _earlier(context, node, "Transpose"), node.outputs[0].shape
    flatten = swap and _earlier(context, swap, "Reshape")
    if not swap or not flatten or not context.sole_reader(swap.outputs[0]) or swap.outputs[0].shape[-2:] != shape[-2:]:
        return
    if len(shape) > len(swap.attributes["perm"]) and swap.attributes["perm"] == last_two_swapped(3):
        source, unswapped = flatten.input(0), (*shape[:-2], shape[-1], shape[-2])
        if source.shape != unswapped:
            source = context.compute("Reshape", [source], flatten, shape=unswapped)
        node.op, node.attributes = "Transpose", {"perm": last_two_swapped(len(shape))}
        _skip(context, node, source, "reshaped_transpose", flatten, swap)
        _merge_transposes(context, node)


def _merge_transposes(context: Context, node: Node) -> None:
    if earlier := _earlier(context, node, "Transpose"):
        node.attributes = {"perm": tuple(earlier.attributes["perm"][axis] for axis in node.attributes["perm"])}
        _skip(context, node, earlier.input(0), "transpose_chain", earlier)
    if not moves_data(node.input(0), node.attributes["perm"]):
        context.applied("transpose_as_reshape", [node], "it moves no data")
        node.op, node.attributes = "Reshape", {"shape": node.outputs[0].shape}
        context.edited(node)
        _merge_reshapes(context, node)


def _merge_casts(context: Context, node: Node) -> None:
    earlier = _earlier(context, node, "Cast")
    if earlier and earlier.outputs[0].dtype is DType.FP32 and earlier.input(0).dtype in (DType.FP16, DType.BF16):
        _skip(context, node, earlier.input(0), "cast_chain", earlier)


def _square(context: Context, node: Node) -> None:
    if node.input(0).type == node.outputs[0].type and scalar_value(node.input(1)) == 2:
        context.applied("power_as_square", [node])
        context.graph.set_input(node, 1, None)
        node.op, node.inputs = "Square", node.inputs[:1]


def _flatten_expand(context: Context, node: Node) -> None:
    if math.prod(node.input(0).shape) == math.prod(node.outputs[0].shape):
        context.applied("expand_as_reshape", [node], "it repeats nothing")
        node.op, node.attributes = "Reshape", {"shape": node.outputs[0].shape}
        context.edited(node)
        _merge_reshapes(context, node)


def _whole_image_pool(context: Context, node: Node) -> None:
    x, attributes = node.input(0), node.attributes
    if (
        tuple(attributes["kernel"]) == x.shape[2:]
        and not any(attributes["pads"])
        and set(node.outputs[0].shape[2:]) == {1}
    ):
        context.applied("pool_as_mean", [node], "its window is the whole image")
        node.op, node.attributes = "ReduceMean", {"axes": tuple(range(2, len(x.shape))), "keepdims": True}
        context.edited(node)


def _mean_in_blocks(context: Context, node: Node) -> None:
    """A mean over an image that keeps its axes can stay in NC1HWC0."""
    x, attributes = node.input(0), node.attributes
    if len(x.shape) == 4 and tuple(attributes["axes"]) == (2, 3) and not attributes["keepdims"]:
        context.applied("mean_in_blocks", [node], "it keeps its axes, and a Reshape drops them")
        kept = context.add("ReduceMean", [x], node, axes=(2, 3), keepdims=True).outputs[0]
        node.op, node.attributes = "Reshape", {"shape": node.outputs[0].shape}
        context.graph.set_input(node, 0, kept)
        context.edited(node)


def last_two_swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def moves_data(x: Tensor, perm: tuple[int, ...]) -> bool:
    long_axes = [axis for axis in perm if x.shape[axis] != 1]
    return long_axes != sorted(long_axes)


_MERGES: dict[str, Callable[[Context, Node], None]] = {
    "Reshape": _merge_reshapes,
    "Transpose": _merge_transposes,
    "Cast": _merge_casts,
    "Pow": _square,
    "AveragePool": _whole_image_pool,
    "ReduceMean": _mean_in_blocks,
    "Expand": _flatten_expand,
}
