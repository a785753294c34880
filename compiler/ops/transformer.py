"""The fused vector ops of transformer blocks: gated activations and rotary positions."""

import numpy as np

from compiler.ir import Attributes, TensorType
from compiler.ops.backward import Call, Value, each_input
from compiler.ops.elementwise import gelu_slope, sigmoid, silu_slope
from compiler.ops.registry import OPS, Array, Family, Mix, Op, register
from compiler.ops.rules import check_axes, like_first, require, with_dim

_GELUS = {"gelu": "none", "gelu_tanh": "tanh"}


def _infer_swiglu(attributes: Attributes, x: TensorType, up: TensorType | None = None) -> TensorType:
    require(attributes["activation"] in ("silu", *_GELUS), "its activation must be silu, gelu or gelu_tanh.")
    if up is not None:
        return x
    (axis,) = check_axes((attributes["axis"],), len(x.shape))
    require(x.shape[axis] % 2 == 0, "the axis that it halves must be even.")
    return TensorType(x.dtype, with_dim(x.shape, axis, x.shape[axis] // 2))


def _swiglu(attributes: Attributes, x: Array, up: Array | None = None) -> Array:
    gate, up = np.split(x, 2, attributes["axis"]) if up is None else (x, up)
    if limit := attributes["limit"]:
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    if approximate := _GELUS.get(attributes["activation"]):
        return OPS["Gelu"].value({"approximate": approximate}, gate) * (up + attributes["shift"])
    return gate * sigmoid(attributes["alpha"] * gate) * (up + attributes["shift"])


def _swiglu_gradient(attributes: Attributes, dy: Array, x: Array) -> Array:
    (gate, up), limit = np.split(x, 2, attributes["axis"]), attributes["limit"] or np.inf
    held = np.minimum(gate, limit)
    if approximate := _GELUS.get(attributes["activation"]):
        active, slope = OPS["Gelu"].value({"approximate": approximate}, held), gelu_slope(held, approximate)
    else:
        active, slope = held * sigmoid(attributes["alpha"] * held), silu_slope(attributes["alpha"] * held)
    of_gate = dy * (np.clip(up, -limit, limit) + attributes["shift"]) * slope * (gate <= limit)
    return np.concatenate([of_gate, dy * active * (np.abs(up) <= limit)], attributes["axis"])


def _swiglu_rule(call: Call, dy: Value) -> list[Value]:
    require(call.given == 1, "only a gate and an up projection in one tensor have a gradient rule.")
    return [call.op("SwiGluGrad", dy, call.input(0), **call.attributes)]


def _swiglu_mix(attributes: Attributes) -> Mix:
    gelu = attributes["activation"] in _GELUS
    unary = 2 + gelu + 3 * bool(attributes["limit"]) + bool(attributes["shift"])
    return Mix(unary=unary, binary=1 + 3 * gelu, exp=1, div=1, fp32=True)


def _infer_rotary(attributes: Attributes, x: TensorType, cos: TensorType, sin: TensorType) -> TensorType:
    require(x.shape and cos.shape and cos.shape[-1] <= x.shape[-1], "its angles are wider than its rows.")
    return x


def _rotary(attributes: Attributes, x: Array, cos: Array, sin: Array) -> Array:
    if 1 < (size := cos.shape[-1]) < x.shape[-1]:
        return np.concatenate([_rotary(attributes, x[..., :size], cos, sin), x[..., size:]], -1)
    if attributes["interleaved"]:
        return x * cos + np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * sin
    first, second = np.split(x, 2, -1)
    return x * cos + np.concatenate([-second, first], -1) * sin


def _rotary_gradient(attributes: Attributes, dy: Array, cos: Array, sin: Array, x: Array | None = None) -> Array:
    """Both features of a pair have the same angle, so it is the turn by the opposite angle."""
    return _rotary(attributes, dy, cos, -sin)


def _rotary_rule(call: Call, dy: Value) -> Value:
    """PyTorch keeps the input too, in case the angles are trained."""
    return call.op("RotaryGrad", dy, call.input(1), call.input(2), call.input(0), **call.attributes)


def _head_counts(attributes: Attributes) -> tuple[int, int, int]:
    return attributes["heads"], attributes["kv_heads"], attributes["kv_heads"]


def _infer_split(attributes: Attributes, qkv: TensorType, cos: TensorType, *others: object) -> list[TensorType]:
    counts = _head_counts(attributes)
    require(len(qkv.shape) == len(cos.shape) == 2, "it needs one row of heads, and one of angles, for each token.")
    require(qkv.shape[1] % sum(counts) == 0, f"its rows do not hold {sum(counts)} heads.")
    size = qkv.shape[1] // sum(counts)
    require(cos.shape[1] <= size, "its angles are wider than its heads.")
    return [TensorType(qkv.dtype, (qkv.shape[0], count, size)) for count in counts]


def _split_norm_rotary(attributes: Attributes, qkv: Array, cos: Array, sin: Array, *gains: Array | None) -> list[Array]:
    counts = _head_counts(attributes)
    *turning, v = np.split(qkv.reshape(len(qkv), sum(counts), -1), np.cumsum(counts[:2]), 1)
    norm = {"axes": (2,), "epsilon": attributes["epsilon"]}
    normed = [x if g is None else OPS["RmsNorm"].value(norm, x, g) for x, g in zip(turning, (*gains, None, None))]
    return [*(_rotary(attributes, x, cos[:, None], sin[:, None]) for x in normed), v]


# SwiGlu takes the gate and the up projection, or one tensor that holds both along `axis`. It gives
# gate * sigmoid(alpha * gate) * (up + shift), or GELU in place of the first two. A `limit` clamps both beforehand.
_GATING = {"activation": "silu", "alpha": 1.0, "limit": 0.0, "shift": 0.0}
register(
    Op("SwiGlu", Family.ELEMENTWISE, _infer_swiglu, _swiglu, mix=_swiglu_mix, defaults=_GATING, gradient=_swiglu_rule)
)
# From the gradient of its result, and its input. It counts instructions for each element of that input.
register(
    Op(
        "SwiGluGrad",
        Family.ELEMENTWISE,
        lambda _, dy, x: x,
        _swiglu_gradient,
        mix=Mix(unary=1.5, binary=3, exp=0.5, div=0.5, fp32=True),
        defaults={**_GATING, "axis": -1},
    )
)
# Where the angles are narrower than a row, the rest of the row passes unchanged.
register(
    Op(
        "Rotary",
        Family.ELEMENTWISE,
        _infer_rotary,
        _rotary,
        "RotaryMul",
        Mix(unary=2, binary=3, fp32=True),
        defaults={"interleaved": False},
        gradient=each_input(_rotary_rule),
    )
)
register(
    Op(
        "RotaryGrad",
        Family.ELEMENTWISE,
        like_first,
        _rotary_gradient,
        "RotaryPositionEmbeddingGrad",
        Mix(unary=2, binary=3, fp32=True),
        defaults={"interleaved": False},
    )
)
# Inputs: the fused projection [tokens, all heads x size], cosines and sines [tokens, width], and optionally the gains
# of an RMS norm of each query head and each key head. It gives queries, keys and values as [tokens, heads, size].
register(
    Op(
        "SplitNormRotary",
        Family.SEQUENCE,
        _infer_split,
        _split_norm_rotary,
        "SplitQkvRmsNormRope",
        defaults={"epsilon": 1e-5, "interleaved": False},
    )
)
