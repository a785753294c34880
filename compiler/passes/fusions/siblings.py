"""Horizontal fusion: convolutions or matmuls that read one tensor become one wider op and a Split.

Only the rule for convolutions that each feed a ReLU is CANN's, and on by default.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable

from compiler.ir import Constant, DType, Node, Tensor
from compiler.ir.dims import symbols_in
from compiler.ir.layout import FRACTAL, c0_of
from compiler.passes.context import Context, layers_of, same_scope

Branch = list[Node]
"""A convolution or matmul, and the ReLU after it if that is fused too."""


def fuse_conv_relu_siblings(context: Context) -> None:
    def with_relu(conv: Node) -> Branch:
        relu = context.sole_reader(conv.outputs[0])
        return [conv, relu] if relu and relu.op == "Relu" and same_scope(conv, relu) else []

    _fuse(context, "sibling_conv_relu", "Conv", with_relu)


def fuse_conv_siblings(context: Context) -> None:
    _fuse(context, "sibling_conv", "Conv", lambda node: [node])


def fuse_matmul_siblings(context: Context) -> None:
    _fuse(context, "sibling_matmul", "MatMul", lambda node: [node])


def _fuse(context: Context, rule: str, op: str, branch_of: Callable[[Node], Branch]) -> None:
    families: dict[Hashable, list[Branch]] = defaultdict(list)
    for node in context.graph.nodes:
        if node.op == op and len(node.input(0).uses) > 1 and (branch := branch_of(node)):
            families[_kinship(node)].append(branch)
    for branches in families.values():
        if len(branches) < 2:
            continue
        fit = []
        for branch in branches:
            if reason := _refusal(context, branch):
                context.declined(rule, branch, reason)
            else:
                fit.append(branch)
        fit = _without_concat_writers(context, rule, fit) if op == "Conv" else fit
        nodes = [node for branch in fit for node in branch]
        if len(fit) < 2:
            continue
        multiple = c0_of(DType.INT8) if nodes[0].input(0).dtype is DType.INT8 else FRACTAL
        if op == "Conv" and sum(branch[0].outputs[0].shape[1] for branch in fit) % multiple:
            context.declined(rule, nodes, f"their output channels do not add up to a multiple of {multiple}")
        else:
            context.applied(rule, nodes, f"{len(fit)} branches")
            _merge(context, fit)


def _without_concat_writers(context: Context, rule: str, branches: list[Branch]) -> list[Branch]:
    """A convolution can write straight into a Concat, but not through a Split. Leave it out if the rest can merge."""
    readers = [context.sole_reader(branch[-1].outputs[0]) for branch in branches]
    rest = [branch for branch, reader in zip(branches, readers) if not reader or reader.op != "Concat"]
    if not 2 <= len(rest) < len(branches):
        return branches
    left_out = [node for branch in branches if branch not in rest for node in branch]
    context.declined(rule, left_out, "it writes straight into a Concat")
    return rest


def _kinship(node: Node) -> Hashable:
    """Equal for ops that differ only in their weights and their number of outputs."""
    weight, attributes = node.input(1), dict(node.attributes)
    if node.op == "Conv":
        for key, plain in (("strides", 1), ("dilations", 1), ("pads", 0)):
            attributes[key] = attributes[key] if any(size != plain for size in attributes[key]) else ()
    window = weight.shape[2:] if node.op == "Conv" else weight.shape[:-2]
    return node.input(0), frozenset(attributes.items()), window, weight.dtype, node.stream_label, node.core_limit


def _refusal(context: Context, branch: Branch) -> str | None:
    node = branch[0]
    if not all(x.constant for x in node.operands[1:]):
        return "its weights are not constant"
    if any(
        x.shape != (node.outputs[0].shape[_axis(node)],) or x.dtype is not node.outputs[0].dtype
        for x in node.operands[2:]
    ):
        return "its bias is not one value per output"
    if node.op == "Conv" and node.attributes["groups"] != 1:
        return "it is grouped"
    if symbols_in(node.input(0 if node.op == "Conv" else 1).shape):
        return "its shape is dynamic"
    return None if all(map(context.is_free, branch)) else "control edges or in-place ops pin it"


def _axis(node: Node) -> int:
    return 1 if node.op == "Conv" else len(node.outputs[0].shape) - 1


def _merge(context: Context, branches: list[Branch]) -> None:
    graph, heads = context.graph, [branch[0] for branch in branches]
    first, axis = heads[0], _axis(heads[0])
    sizes = tuple(node.outputs[0].shape[axis] for node in heads)
    weight_axis = 0 if first.op == "Conv" else len(first.input(1).shape) - 1 - first.attributes["transpose_b"]
    inputs = [first.input(0), context.compute("Concat", [node.input(1) for node in heads], first, axis=weight_axis)]

    def bias_of(node: Node, size: int) -> Tensor:
        return node.optional_input(2) or graph.add_constant("bias", Constant.of([0] * size, node.outputs[0].dtype))

    if any(node.optional_input(2) for node in heads):
        inputs.append(context.compute("Concat", list(map(bias_of, heads, sizes)), first, axis=0))
    for stage in zip(*branches):
        merged = context.add(stage[0].op, inputs, stage[0], **stage[0].attributes)
        merged.name, merged.layers, inputs = stage[0].name, layers_of(stage), merged.outputs
    split = context.add("Split", inputs, first, axis=axis, sizes=sizes)
    split.layers = layers_of(heads)
    for branch, part in zip(branches, split.outputs):
        graph.replace_uses(branch[-1].outputs[0], part)
        for node in branch:
            graph.remove(node)
