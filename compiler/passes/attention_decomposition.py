"""Write an Attention node out as matmuls and a softmax, for a chip that has no such kernel.

The query heads that share a key head are stacked as rows of one product, so keys and values are never repeated.
"""

from typing import Any

from compiler.ir import Constant, DType, Node, Tensor
from compiler.ops.attention import SINKS
from compiler.ops.constants import derive
from compiler.passes.context import Context
from compiler.passes.fusions.attention import SWAP_HEADS

_HIDDEN_SCORE = -6e4
"""As low as fp16 safely goes."""
_ONLY_FUSED = ("query_lens", "chunk", "soft_cap")


def decompose_attention(context: Context) -> None:
    features, lacking = context.chip.features, False
    for node in context.graph.nodes if not features.flash_attention else ():
        if node.op == "Attention":
            attributes = node.attributes
            if features.decoder_attention and (attributes["paged"] or context.graph.info.tokens is not None):
                continue
            if any(node.inputs[SINKS:]) or any(map(attributes.get, _ONLY_FUSED)):
                lacking = True
            else:
                _decompose(context, node)
    if lacking:
        context.warn(f"{context.chip.name} has no attention kernel, but this attention needs one, so one is assumed.")


def _decompose(context: Context, node: Node) -> None:
    graph, attributes, dtype = context.graph, node.attributes, node.outputs[0].dtype
    added: list[Node] = []

    def add(op: str, *inputs: Tensor, **given: Any) -> Tensor:
        added.append(context.add(op, inputs, node, **given))
        for earlier in node.after:
            graph.order(earlier, added[-1])
        return added[-1].outputs[0]

    def number(value: float) -> Tensor:
        wide = Constant.of(value, DType.FP64 if dtype is DType.FP64 else DType.FP32)
        return graph.add_constant(f"{node.name}/constant", derive("Cast", [wide], {"to": dtype})[0])

    def heads_first(x: Tensor) -> Tensor:
        return add("Transpose", x, perm=SWAP_HEADS) if attributes["layout"] == "BSND" else x

    def reshaped(x: Tensor, *shape: int) -> Tensor:
        return x if x.shape == shape else add("Reshape", x, shape=shape)

    q, k, v = map(heads_first, node.operands[:3])
    (batch, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    rows = heads // key_heads * queries
    scores = add("MatMul", reshaped(q, batch, key_heads, rows, size), k, transpose_b=True)
    scores = add("Mul", scores, number(size**-0.5 if attributes["scale"] is None else attributes["scale"]))
    window = attributes["window"] if attributes["window"] < int(keys) else 0
    if attributes["causal"] and (queries != 1 or window):
        sizes = {"shape": (queries, keys), "repeats": heads // key_heads, "dtype": dtype, "window": window}
        if (key := ("causal_mask", *sizes.values())) not in context.memo:
            context.memo[key] = graph.add_constant("causal_mask", derive("CausalMask", [], sizes)[0])
        scores = add("Add", scores, context.memo[key])
    if mask := node.optional_input(3):
        if any(dim != 1 for dim in mask.shape[-3:-1]):
            scores = reshaped(scores, batch, heads, queries, keys)
        if mask.dtype is DType.BOOL:
            mask = add("Where", mask, number(0), number(_HIDDEN_SCORE))
        scores = add("Add", scores, mask if mask.dtype is dtype else add("Cast", mask, to=dtype, saturate=True))
    weights = reshaped(add("Softmax", scores, axes=(3,)), batch, key_heads, rows, keys)
    result = heads_first(reshaped(add("MatMul", weights, v), batch, heads, queries, v.shape[3]))
    context.applied("decompose", [node], f"{context.chip.name} has no attention kernel")
    added[-1].keep = node.keep
    for later in node.before:
        graph.order(added[-1], later)
    graph.replace_uses(node.outputs[0], result)
    graph.remove(node)
