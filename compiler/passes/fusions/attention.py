"""Attention as one kernel: softmax(scale q k^T + mask) v.

The bare product is found first. It then absorbs repeated key and value heads, a constant causal mask, and the
transposes between the BSND and BNSD layouts.
"""

import math

import numpy as np

from compiler.ir import DType, Tensor
from compiler.passes.context import Context
from compiler.passes.patterns import Pattern, constant, either, known_values, op, scalar, tensor
from compiler.passes.rewriting import Match, Rule, rewriter
from compiler.passes.simplification import last_two_swapped, moves_data

SWAP_HEADS = (0, 2, 1, 3)
_LARGEST_HEAD = 512
_LARGEST_INSPECTED_MASK = 2**22
_MASKED_OUT = -1e4
"""A score this low has no weight after the softmax."""


def _scaled(x: Pattern, name: str) -> Pattern:
    return either(op("Mul", x, scalar(f"{name}_factor")), op("Div", x, scalar(f"{name}_divisor")), x)


def _cast(x: Pattern) -> Pattern:
    return either(op("Cast", x), x)


_SCORES = _scaled(op("MatMul", _scaled(tensor("q"), "q"), _scaled(tensor("k"), "k"), name="scores"), "scores")
_MASKED = either(
    op("Add", _SCORES, tensor("mask")),
    op("Where", tensor("visible"), _SCORES, scalar("fill")),
    op("Where", tensor("hidden"), scalar("fill"), _SCORES),
    _SCORES,
)
_SOFTMAX = op("Softmax", _cast(_MASKED), name="weights")
_WEIGHTS = either(_SOFTMAX, op("Where", op("IsNaN", _SOFTMAX), constant(value=0), tensor("weights")))


def _check(match: Match) -> str | None:
    q, k, v, scores = match["q"], match["k"], match["v"], match.node("scores")
    if not match.chip.features.flash_attention:
        return f"{match.chip.name} has no attention kernel"
    if {q.dtype, k.dtype, v.dtype} not in ({DType.FP16}, {DType.BF16}, {DType.FP32}):
        return "query, key and value are not all of one float dtype"
    if not len(q.shape) == len(k.shape) == len(v.shape) in (3, 4):
        return "query, key and value are not all of rank 3 or 4"
    if k.shape[:-2] != v.shape[:-2] or q.shape[:-3] != k.shape[:-3] or k.shape[-3] not in (1, q.shape[-3]):
        return "query, key and value differ in batch or heads"
    if (
        match.node("weights").attributes["axes"] != (len(q.shape) - 1,)
        or match["weights"].shape != match["scores"].shape
    ):
        return "its softmax is not over the keys"
    if any(node.attributes["transpose_a"] or node.operands[2:] for node in (scores, match.root)):
        return "a product has a bias, or a transposed first operand"
    if max(q.shape[-1], match.root.outputs[0].shape[-1]) > _LARGEST_HEAD:
        return f"the kernel takes heads of at most {_LARGEST_HEAD}"
    if "fill" in match and match.scalar("fill") > _MASKED_OUT:
        return "masked scores are not negligible"
    return None if 0 < abs(_scale(match)) < math.inf else "its scale is zero or infinite"


def _scale(match: Match) -> float:
    def product(kind: str) -> float:
        return math.prod(match.scalar(name) for part in ("q", "k", "scores") if (name := f"{part}_{kind}") in match)

    return product("factor") / divisor if (divisor := product("divisor")) else math.inf


def _transposed(match: Match, x: Tensor, perm: tuple[int, ...]) -> Tensor:
    """A transpose of a transpose reads the first one's input."""
    earlier = x.producer
    if earlier is not None and earlier.op == "Transpose" and match.context.is_free(earlier):
        x, perm = earlier.input(0), tuple(earlier.attributes["perm"][axis] for axis in perm)
    if moves_data(x, perm):
        return match.add("Transpose", x, perm=perm)
    return _reshaped(match, x, tuple(x.shape[axis] for axis in perm))


def _reshaped(match: Match, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.shape == shape else match.add("Reshape", x, shape=shape)


def _mask(match: Match) -> Tensor | None:
    if "mask" in match:
        return match["mask"]
    if "fill" not in match:
        return None
    zero = match.constant(0, match["fill"].dtype)
    if "visible" in match:
        return match.add("Where", match["visible"], zero, match["fill"])
    return match.add("Where", match["hidden"], match["fill"], zero)


def _attention(match: Match) -> Tensor:
    swap = last_two_swapped(len(match["q"].shape))
    k = match["k"] if match.node("scores").attributes["transpose_b"] else _transposed(match, match["k"], swap)
    v = _transposed(match, match["v"], swap) if match.root.attributes["transpose_b"] else match["v"]
    operands = [_reshaped(match, x, (1, *x.shape)[-4:]) for x in (match["q"], k, v)]
    result = match.add("Attention", *operands, *filter(None, [_mask(match)]), scale=_scale(match))
    return _reshaped(match, result, result.shape[-len(swap) :])


def _repeated(name: str) -> Pattern:
    return op("Reshape", op("Expand", tensor(f"{name}_spread"), name=f"{name}_repeated"), name=name)


def _check_repeats(match: Match) -> str | None:
    heads = match.root.attributes["layout"].index("N")
    for name in "kv":
        before, after, merged = (match[name + part].shape for part in ("_spread", "_repeated", ""))
        if len(before) != 5 or len(after) != 5 or before != (*after[: heads + 1], 1, *after[heads + 2 :]):
            return "something other than heads is repeated"
        if merged != (*after[:heads], after[heads] * after[heads + 1], *after[heads + 2 :]):
            return "the repeats are not merged into the heads"
    return (
        None if match["k_spread"].shape[heads] == match["v_spread"].shape[heads] else "keys and values differ in heads"
    )


def _without_repeats(match: Match) -> Tensor:
    after_heads = match.root.attributes["layout"].index("N") + 1
    operands = []
    for x in (match["k_spread"], match["v_spread"]):
        shape = (*x.shape[:after_heads], *x.shape[after_heads + 1 :])
        if x.producer and x.producer.op == "Reshape" and match.context.is_free(x.producer):
            x = x.producer.input(0)
        operands.append(_reshaped(match, x, shape))
    return match.add("Attention", match["q"], *operands, *match.root.inputs[3:], **match.root.attributes)


def _check_causal(match: Match) -> str | None:
    sequence, mask = match.root.attributes["layout"].index("S"), match["mask"]
    queries, keys = match["q"].shape[sequence], match["k"].shape[sequence]
    if mask.shape[-2:] != (queries, keys) or queries > keys:
        return "its mask is not causal"
    verdicts = match.context.memo
    if (mask, "causal") not in verdicts:
        verdicts[mask, "causal"] = _is_causal(mask)
    return None if verdicts[mask, "causal"] else "its mask is not known to be causal"


def _is_causal(mask: Tensor) -> bool:
    values = known_values(mask, _LARGEST_INSPECTED_MASK)
    if values is None:
        return False
    queries, keys = mask.shape[-2:]
    visible = np.tri(queries, keys, keys - queries, dtype=bool)
    if mask.dtype is DType.BOOL:
        return bool((values == visible).all())
    return bool(np.where(visible, values == 0, values.astype(np.float32) <= _MASKED_OUT).all())


def _causal(match: Match) -> Tensor:
    return match.add("Attention", *match.root.inputs[:3], **{**match.root.attributes, "causal": True})


def _check_layout(match: Match) -> str | None:
    for x in match.node("attention").operands[:3]:
        if not (x.producer and x.producer.op == "Transpose") and moves_data(x, SWAP_HEADS):
            return "an operand is stored with heads first"
    return None


def _sequence_first(match: Match) -> Tensor:
    node = match.node("attention")
    operands = [_transposed(match, x, SWAP_HEADS) for x in node.operands[:3]]
    return match.add("Attention", *operands, *node.inputs[3:], **{**node.attributes, "layout": "BSND"})


_Q, _K, _V = tensor("q"), tensor("k"), tensor("v")
_STEPS = (
    Rule("attention", op("MatMul", _cast(_WEIGHTS), _V), _attention, _check),
    Rule("repeated_heads", op("Attention", _Q, _repeated("k"), _repeated("v")), _without_repeats, _check_repeats),
    Rule("causal_mask", op("Attention", _Q, _K, _V, constant("mask")), _causal, _check_causal),
    Rule(
        "attention_layout",
        op("Transpose", op("Attention", name="attention", layout="BNSD"), perm=SWAP_HEADS),
        _sequence_first,
        _check_layout,
    ),
)


def fuse_attention(context: Context) -> None:
    for rule in _STEPS:
        rewriter(rule)(context)
