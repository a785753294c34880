"""The fused ops of transformer blocks."""

import numpy as np

from compiler.ir import Attributes, TensorType
from compiler.ops.elementwise import sigmoid
from compiler.ops.normalisation import softmax
from compiler.ops.registry import Array, Family, Mix, Op, register
from compiler.ops.rules import check_axes, like_first, require, same_size, with_dim


def _infer_attention(attributes: Attributes, q: TensorType, k: TensorType, v: TensorType, *mask: object) -> TensorType:
    require(len(q.shape) == len(k.shape) == len(v.shape) == 4, "query, key and value need rank 4.")
    heads = attributes["layout"].index("N")
    require(q.shape[heads] % k.shape[heads] == 0, "the key heads must divide the query heads.")
    require(same_size(q.shape[3], k.shape[3]), "query and key differ in head size.")
    require(all(map(same_size, k.shape[:3], v.shape[:3])), "key and value differ in shape.")
    return TensorType(q.dtype, with_dim(q.shape, 3, v.shape[3]))


def _attention(attributes: Attributes, q: Array, k: Array, v: Array, mask: Array | None = None) -> Array:
    order = tuple(map(attributes["layout"].index, "BNSD"))
    q, k, v = (x.transpose(order) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if attributes["scale"] is None else attributes["scale"])
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if attributes["causal"]:
        queries, keys = scores.shape[2:]
        scores = np.where(np.tri(queries, keys, keys - queries, dtype=bool), scores, -np.inf)
        if window := attributes["window"]:
            scores = np.where(np.tri(queries, keys, keys - queries - window, dtype=bool), -np.inf, scores)
    return (np.nan_to_num(softmax(scores, (3,))) @ v).transpose(order)


def _infer_swiglu(attributes: Attributes, x: TensorType, up: TensorType | None = None) -> TensorType:
    if up is not None:
        return x
    (axis,) = check_axes((attributes["axis"],), len(x.shape))
    require(x.shape[axis] % 2 == 0, "the axis that it halves must be even.")
    return TensorType(x.dtype, with_dim(x.shape, axis, x.shape[axis] // 2))


def _swiglu(attributes: Attributes, x: Array, up: Array | None = None) -> Array:
    gate, up = np.split(x, 2, attributes["axis"]) if up is None else (x, up)
    return gate * sigmoid(gate) * up


def _rotary(attributes: Attributes, x: Array, cos: Array, sin: Array) -> Array:
    if attributes["interleaved"]:
        return x * cos + np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * sin
    first, second = np.split(x, 2, -1)
    return x * cos + np.concatenate([-second, first], -1) * sin


# `layout` is BNSD or BSND: batch, heads, sequence, head size. A mask broadcasts to [B, N, queries, keys] and is added,
# or if boolean says what may be seen. `causal` aligns the last query with the last key. `paged` changes timing only:
# keys and values lie in scattered blocks of that many tokens. With `causal`, a `window` other than 0 lets each query
# see only that many keys, its own included.
register(
    Op(
        "Attention",
        Family.ATTENTION,
        _infer_attention,
        _attention,
        "FusedInferAttentionScore",
        defaults={"layout": "BNSD", "scale": None, "causal": False, "paged": 0, "window": 0},
    )
)
# SwiGlu takes the gate and the up projection, or one tensor that holds both along `axis`.
register(Op("SwiGlu", Family.ELEMENTWISE, _infer_swiglu, _swiglu, mix=Mix(unary=2, binary=1, exp=1, div=1, fp32=True)))
register(
    Op(
        "Rotary",
        Family.ELEMENTWISE,
        like_first,
        _rotary,
        "RotaryMul",
        Mix(unary=2, binary=3, fp32=True),
        defaults={"interleaved": False},
    )
)
