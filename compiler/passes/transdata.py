"""TransData clean-up: cancel inverse pairs, shorten chains, share conversions, and absorb reshapes and transposes."""

from compiler.ir import ND, Format, Node, Tensor
from compiler.ir.layout import FRACTAL
from compiler.passes.common_subexpressions import merge_equal_nodes
from compiler.passes.context import Context, layers_of, same_scope


def remove_transdata(context: Context) -> None:
    def conversions() -> list[Node]:
        return [node for node in context.sorted_nodes() if node.op == "TransData"]

    for node in conversions():
        _shorten(context, node)
    merge_equal_nodes(context, conversions(), "share")
    for node in conversions():
        if node in context.graph:
            _absorb(context, node)


def _shorten(context: Context, node: Node) -> None:
    if not context.is_free(node):
        return
    earlier = node.input(0).producer
    if earlier and earlier.op == "TransData" and context.is_free(earlier):
        context.applied("shorten", [node], "converts straight from the first format")
        context.graph.set_input(node, 0, earlier.input(0))
        context.sweep([earlier])
    if node.input(0).layout == node.outputs[0].layout:
        context.applied("cancel", [node], "its input has that format already")
        context.bypass(node, node.input(0))


def _absorb(context: Context, node: Node) -> None:
    """Merge [TransData] [Reshape] [Transpose] [Reshape] [TransData] around `node` into one ConfusionTranspose."""
    chain = _chain(context, node)
    transposes = [member for member in chain if member.op == "Transpose"]
    if len(transposes) + sum(member.op == "TransData" for member in chain) < 2:
        return None
    source, result = chain[0].input(0), chain[-1].outputs[0]
    middle = transposes[0].input(0).shape if transposes else result.shape
    perm = transposes[0].attributes["perm"] if transposes else tuple(range(len(middle)))
    if perm[-1] != len(perm) - 1:
        return context.declined("confusion_transpose", chain, "the transpose moves the last axis")
    if not (_has_whole_fractals(source) and _has_whole_fractals(result) and middle[-1] % FRACTAL == 0):
        return context.declined("confusion_transpose", chain, "its ends are not ND or whole FRACTAL_NZ fractals")
    merged = context.add("ConfusionTranspose", [source], chain[-1], shape=middle, perm=perm, result_shape=result.shape)
    merged.outputs[0].layout, merged.layers = result.layout, layers_of(chain)
    context.applied("confusion_transpose", chain, "+".join(member.op for member in chain))
    context.graph.replace_uses(result, merged.outputs[0])
    return context.sweep([chain[-1]])


def _chain(context: Context, node: Node) -> list[Node]:
    """The conversion and the reshapes, at most one transpose and at most one conversion on its ND side."""
    forward = node.outputs[0].layout == ND
    chain = [node]
    while context.is_free(node) and (len(chain) == 1 or chain[-1].op != "TransData"):
        link = chain[-1].outputs[0] if forward else chain[-1].input(0)
        reader = context.sole_reader(link)
        other = reader if forward else reader and link.producer
        if not other or link.layout != ND or not context.is_free(other) or not same_scope(node, other):
            break
        second_transpose = other.op == "Transpose" and any(member.op == "Transpose" for member in chain)
        if other.op not in ("Reshape", "Transpose", "TransData") or second_transpose:
            break
        chain.append(other)
    return chain if forward else chain[::-1]


def _has_whole_fractals(tensor: Tensor) -> bool:
    if tensor.layout.format is Format.FRACTAL_NZ:
        return tensor.shape[-1] % tensor.layout.c0 == 0 and tensor.shape[-2] % FRACTAL == 0
    return tensor.layout == ND
