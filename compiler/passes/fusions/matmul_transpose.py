"""A matmul transposes its operands while loading them, so a Transpose that moves the last axis up one is a flag.

It can also step over heads that lie between its rows, so Transposes that only bring them to the front and back vanish.
"""

from compiler.ir import Node, Tensor
from compiler.passes.context import Context, layers_of, same_scope
from compiler.passes.patterns import constant, op, tensor
from compiler.passes.rewriting import Match, Rule, rewriter
from compiler.passes.simplification import moves_data


def _check_heads(match: Match) -> str | None:
    product = match.node("product")
    if not match.chip.features.nd_to_nz:
        return "the chip cannot load rows that lie apart"
    plain = len(product.operands) == 2 and not product.attributes["transpose_a"] and match["x"].dtype.is_float
    return None if plain and match["w"].shape[:-2] == match["x"].shape[1:2] else "it is not one plain product a head"


_HEADS_FIRST = op("MatMul", op("Transpose", tensor("x"), perm=(1, 0, 2)), constant("w"), name="product")
_leave_heads_in_place = rewriter(
    Rule(
        "heads_between_rows",
        op("Transpose", _HEADS_FIRST, perm=(1, 0, 2)),
        lambda match: match.add("TransposeBatchMatMul", match["x"], match["w"], **match.node("product").attributes),
        _check_heads,
    )
)


def fold_transposes(context: Context) -> None:
    _leave_heads_in_place(context)
    for node in context.graph.nodes:
        if node.op != "MatMul":
            continue
        for position, flag in enumerate(("transpose_a", "transpose_b")):
            transpose = node.input(position).producer
            if not transpose or transpose.op != "Transpose":
                continue
            source, perm = transpose.input(0), transpose.attributes["perm"]
            if perm[-2] != len(perm) - 1:
                continue
            rest = (*perm[:-2], perm[-1], perm[-2])
            if not context.is_free(transpose) or not same_scope(transpose, node):
                context.declined("transpose_flag", [transpose, node], "the transpose is pinned where it is")
            elif moves_data(source, rest) and not context.sole_reader(transpose.outputs[0]):
                context.declined("transpose_flag", [transpose, node], "the transposed tensor is needed elsewhere")
            else:
                context.applied("transpose_flag", [transpose, node], flag)
                context.graph.set_input(node, position, _permuted(context, transpose, rest))
                node.attributes = {**node.attributes, flag: not node.attributes[flag]}
                node.layers = layers_of([node, transpose])
                context.sweep([transpose])


def _permuted(context: Context, transpose: Node, perm: tuple[int, ...]) -> Tensor:
    source = transpose.input(0)
    if moves_data(source, perm):
        return context.compute("Transpose", [source], transpose, perm=perm)
    shape = tuple(source.shape[axis] for axis in perm)
    return source if shape == source.shape else context.compute("Reshape", [source], transpose, shape=shape)
