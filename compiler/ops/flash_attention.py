"""Attention for training. It keeps one statistic of each row of scores, from which its gradient makes them again.

Both ops take Attention's inputs, in BSND and without the rotary parts and scales.
"""

import numpy as np

from compiler.ir import Attributes, DType, TensorType
from compiler.ops.attention import CHOSEN, MASK, SINKS, capped_scores, masked, scale_of
from compiler.ops.backward import Call, Value
from compiler.ops.registry import OPS, Array, Family, Mix, Op, register
from compiler.ops.rules import require, with_dim

RESULT_GRADIENT, RESULT, STATISTICS = range(CHOSEN + 1, CHOSEN + 4)
"""The positions of the gradient's further inputs."""
_SWAP = (0, 2, 1, 3)


def _infer(attributes: Attributes, *operands: TensorType | None) -> list[TensorType]:
    require(attributes["layout"] == "BSND" and not attributes["query_lens"], "it needs a uniform batch in BSND.")
    y = OPS["Attention"].infer(attributes, *operands)
    return [y, TensorType(DType.FP32, with_dim(y.shape, 3, 1))]


def _scores(attributes: Attributes, q: Array, k: Array, *others: Array | None) -> tuple[Array, Array]:
    """Before and after the masks."""
    padded = (q, k, *others, *[None] * CHOSEN)
    scores = capped_scores(attributes, q.transpose(_SWAP), k.transpose(_SWAP))
    return scores, masked(attributes, scores, padded[MASK], padded[SINKS], padded[CHOSEN])


def _value(attributes: Attributes, q: Array, k: Array, *others: Array | None) -> list[Array]:
    statistics = np.logaddexp.reduce(_scores(attributes, q, k, *others)[1], 3, keepdims=True)
    return [OPS["Attention"].value(attributes, q, k, *others), statistics.transpose(_SWAP)]


def _infer_gradients(attributes: Attributes, *operands: TensorType | None) -> list[TensorType]:
    return [x for x in (*operands[:3], operands[SINKS]) if x]


def _gradients(attributes: Attributes, *operands: Array) -> list[Array]:
    scores, visible = _scores(attributes, *operands)
    q, k, v, dy, y, statistics = (x.transpose(_SWAP) for x in (*operands[:3], *operands[RESULT_GRADIENT:]))
    keys, shared = k.shape[2], q.shape[1] // k.shape[1]
    weights, along = np.exp(visible - statistics), (dy * y).sum(3, keepdims=True)
    of_scores = weights[..., :keys] * (dy @ v.repeat(shared, 1).mT - along) * scale_of(attributes, q.shape[3])
    if cap := attributes["soft_cap"]:
        of_scores = of_scores * (1 - (scores / cap) ** 2)
    of_heads = (of_scores.mT @ q, weights[..., :keys].mT @ dy)
    dk, dv = (x.reshape(len(x), -1, shared, *x.shape[2:]).sum(2) for x in of_heads)
    gradients = [x.transpose(_SWAP) for x in (of_scores @ k.repeat(shared, 1), dk, dv)]
    return gradients if operands[SINKS] is None else [*gradients, -(weights[..., keys:] * along).sum((0, 2, 3))]


def _rule(call: Call, dy: Value, of_statistics: Value) -> list[Value]:
    require(of_statistics is None, "its statistics have no gradient rule.")
    operands = [*map(call.input, range(RESULT_GRADIENT)), dy, call.output(0), call.output(1)]
    dq, dk, dv, *of_sinks = call.op("FlashAttentionGrad", *operands, **call.attributes)
    return [dq, dk, dv, None, *of_sinks]


def _merged(attributes: Attributes, y: Array, statistics: Array, other: Array, its_statistics: Array) -> list[Array]:
    both = np.logaddexp(statistics, its_statistics)
    return [y * np.exp(statistics - both) + other * np.exp(its_statistics - both), both]


_DEFAULTS = {**OPS["Attention"].defaults, "layout": "BSND"}
# Its second result is the logarithm of the sum of each row's exponentials.
register(
    Op("FlashAttention", Family.ATTENTION, _infer, _value, "FlashAttentionScore", defaults=_DEFAULTS, gradient=_rule)
)
# It gives the gradients of the queries, the keys, the values and any sinks.
register(
    Op(
        "FlashAttentionGrad",
        Family.ATTENTION,
        _infer_gradients,
        _gradients,
        "FlashAttentionScoreGrad",
        defaults=_DEFAULTS,
    )
)
# Both results of attention to two runs of keys, from those for each.
register(
    Op(
        "AttentionMerge",
        Family.ELEMENTWISE,
        lambda _, y, statistics, *others: [y, statistics],
        _merged,
        "RingAttentionUpdate",
        Mix(binary=3, fp32=True),
    )
)
