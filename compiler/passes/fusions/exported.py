"""Undo what ONNX exporters do to a PyTorch program, so that both routes into the compiler give the same kernels.

They store a Linear's weight transposed, split attention's scale over query and key, write `chunk` as separate slices,
and write GroupNorm as an instance norm between reshapes.
"""

from collections import defaultdict

from compiler.ir import Node, Tensor
from compiler.passes.context import Context, layers_of
from compiler.passes.fusions.bias import as_vector, is_per_output
from compiler.passes.patterns import constant, known_values, op, scalar, tensor
from compiler.passes.rewriting import Match, Rule, rewriter

_MOST_GROUPS = 1024


def restore_exported_ops(context: Context) -> None:
    _rewrite_patterns(context)
    _merge_slices(context)


def orient_weights(context: Context) -> None:
    """Store a Linear's weight as [N, K] again, where it is read as ND and the orientation decides the burst length."""
    for node in context.graph.nodes if context.chip.features.nd_to_nz else ():
        if node.op == "MatMul" and not node.attributes["transpose_b"] and len(node.input(0).shape) > 2:
            weight = node.input(1)
            if len(weight.shape) == 2 and context.is_fixed(weight) and context.sole_reader(weight):
                context.applied("weight_orientation", [node], "stored with K last")
                context.graph.set_input(node, 1, context.compute("Transpose", [weight], node, perm=(1, 0)))
                node.attributes = {**node.attributes, "transpose_b": True}


def _check_scales(match: Match) -> str | None:
    plain = not match.root.operands[2:] and match["a"].dtype is match.root.outputs[0].dtype
    return None if plain and match["a"].dtype.is_float else "the product has a bias, or is not a plain float one"


def _scale_once(match: Match) -> Tensor:
    product = match.add("MatMul", match["a"], match["b"], **match.root.attributes)
    return match.add("Mul", product, match.add("Mul", match["a_scale"], match["b_scale"]))


def _check_group_norm(match: Match) -> str | None:
    x, rows, norm = match["x"], match["rows"], match.node("norm")
    if match["restored"].shape != x.shape or len(x.shape) < 2 or rows.shape[0] != x.shape[0]:
        return "the reshapes do not only group the channels"
    if rows.shape[1] != norm.attributes["groups"] or x.shape[1] % rows.shape[1]:
        return "the reshapes do not only group the channels"
    for vector, neutral in zip(norm.operands[1:], (1, 0)):
        if (values := known_values(vector, _MOST_GROUPS)) is None or (values != neutral).any():
            return "the inner norm has weights of its own"
    return None if all(is_per_output(match[name], x, 1) for name in ("scale", "shift")) else "it is not per channel"


def _group_norm(match: Match) -> Tensor:
    vectors = (as_vector(match, match[name], match["x"].shape[1]) for name in ("scale", "shift"))
    return match.add("GroupNorm", match["x"], *vectors, **match.node("norm").attributes)


_GROUPED = op("Reshape", op("GroupNorm", op("Reshape", tensor("x"), name="rows"), name="norm"), name="restored")
_rewrite_patterns = rewriter(
    Rule(
        "split_scale",
        op("MatMul", op("Mul", tensor("a"), scalar("a_scale")), op("Mul", tensor("b"), scalar("b_scale"))),
        _scale_once,
        _check_scales,
    ),
    Rule(
        "group_norm",
        op("Add", op("Mul", _GROUPED, constant("scale")), constant("shift")),
        _group_norm,
        _check_group_norm,
    ),
)


def _merge_slices(context: Context) -> None:
    families: dict[tuple[Tensor, int, object], list[Node]] = defaultdict(list)
    for node in context.graph.nodes:
        if node.op == "Slice" and all(step == 1 for step in node.attributes["steps"]) and context.is_free(node):
            cut = [axis for axis, (a, b) in enumerate(zip(node.input(0).shape, node.outputs[0].shape)) if a != b]
            if len(cut) == 1:
                families[node.input(0), cut[0], (node.stream_label, node.core_limit)].append(node)
    for (_, axis, _), slices in families.items():
        slices.sort(key=lambda node: node.attributes["starts"][axis])
        source, sizes = slices[0].input(0), tuple(node.outputs[0].shape[axis] for node in slices)
        adjoin = all(node.attributes["starts"][axis] == sum(sizes[:index]) for index, node in enumerate(slices))
        if adjoin and sum(sizes) == source.shape[axis]:
            context.applied("slices_as_split", slices, f"{len(slices)} slices")
            split = context.add("Split", [source], slices[0], axis=axis, sizes=sizes)
            split.layers = layers_of(slices)
            for node, part in zip(slices, split.outputs):
                context.graph.replace_uses(node.outputs[0], part)
                context.graph.remove(node)
