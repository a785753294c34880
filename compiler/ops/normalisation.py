"""Softmax and the norms: rows along `axes` go in, and the same rows come out."""

from collections.abc import Callable
from typing import Any

import numpy as np

from compiler.ir import Attributes, DType, TensorType
from compiler.ops.backward import Call, Rule, Value, each_input
from compiler.ops.registry import Array, Family, Mix, Op, Trait, register
from compiler.ops.rules import broadcast, check_axes, like_first, require


def softmax(x: Array, axes: tuple[int, ...]) -> Array:
    powers = np.exp(x - x.max(axes, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axes, keepdims=True)


def _log_softmax(attributes: Attributes, x: Array) -> Array:
    shifted = x - x.max(attributes["axes"], keepdims=True)
    peaks = shifted == 0  # their 1 is left out of the sum, which keeps the digits of a probability near 1
    return shifted - np.log1p(
        np.where(peaks, 0, np.exp(shifted)).sum(attributes["axes"], keepdims=True)
        + (peaks.sum(attributes["axes"], x.dtype, keepdims=True) - 1)
    )


def _affine(x: Array, scale: Array | None, shift: Array | None) -> Array:
    x = x if scale is None else x * scale
    return x if shift is None else x + shift


def _rms_norm(attributes: Attributes, x: Array, scale: Array | None = None, shift: Array | None = None) -> Array:
    return _affine(x / np.sqrt(np.mean(x * x, attributes["axes"], keepdims=True) + attributes["epsilon"]), scale, shift)


def _layer_norm(attributes: Attributes, x: Array, scale: Array | None = None, shift: Array | None = None) -> Array:
    return _rms_norm(attributes, x - x.mean(attributes["axes"], keepdims=True), scale, shift)


def _per_channel(vector: Array, rank: int) -> Array:
    return vector.reshape(-1, *(1,) * (rank - 2))


def _group_norm(attributes: Attributes, x: Array, scale: Array, shift: Array) -> Array:
    rows = _layer_norm({**attributes, "axes": (2,)}, x.reshape(len(x), attributes["groups"], -1))
    return _affine(rows.reshape(x.shape), _per_channel(scale, x.ndim), _per_channel(shift, x.ndim))


def _batch_norm(attributes: Attributes, x: Array, scale: Array, shift: Array, mean: Array, variance: Array) -> Array:
    gain = scale / np.sqrt(variance + attributes["epsilon"])
    return _affine(x, _per_channel(gain, x.ndim), _per_channel(shift - mean * gain, x.ndim))


def _infer_rows(attributes: Attributes, x: TensorType, *vectors: TensorType | None) -> TensorType:
    check_axes(attributes["axes"], len(x.shape))
    return x


def _infer_groups(attributes: Attributes, x: TensorType, *vectors: TensorType) -> TensorType:
    require(len(x.shape) > 1 and x.shape[1] % attributes["groups"] == 0, "its groups do not divide the channels.")
    return x


def _infer_after_add(attributes: Attributes, a: TensorType, b: TensorType, *vectors: Any) -> list[TensorType]:
    return [_infer_rows(attributes, TensorType(a.dtype, broadcast(a.shape, b.shape)))] * 2


def _after_add(norm: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    return lambda attributes, a, b, *vectors: (norm(attributes, a + b, *vectors), a + b)


def _softmax_gradient(attributes: Attributes, dy: Array, y: Array) -> Array:
    return y * (dy - (dy * y).sum(attributes["axes"], keepdims=True))


def _infer_gradients(attributes: Attributes, dy: TensorType, x: TensorType, *vectors: TensorType) -> list[TensorType]:
    return [_infer_rows(attributes, x), *(TensorType(DType.FP32, vector.shape) for vector in vectors)]


def _rms_norm_gradients(attributes: Attributes, dy: Array, x: Array, *vectors: Array) -> list[Array]:
    axes = attributes["axes"]
    others = tuple(axis for axis in range(x.ndim) if axis not in axes)
    scale = 1 / np.sqrt(np.mean(x * x, axes, keepdims=True) + attributes["epsilon"])
    normed, weighed = x * scale, dy * vectors[0] if vectors else dy
    dx = scale * (weighed - normed * np.mean(weighed * normed, axes, keepdims=True))
    return [dx, (dy * normed).sum(others), dy.sum(others)][: 1 + len(vectors)]


def _layer_norm_gradients(attributes: Attributes, dy: Array, x: Array, *vectors: Array) -> list[Array]:
    axes = attributes["axes"]
    dx, *others = _rms_norm_gradients(attributes, dy, x - x.mean(axes, keepdims=True), *vectors)
    return [dx - dx.mean(axes, keepdims=True), *others]


def _fused_gradient(op: str) -> Rule:
    def rule(call: Call, dy: Value) -> list[Value]:
        made = call.op(op, dy, *map(call.input, range(call.given)), **call.attributes)
        return [dx.to(call.type(at).dtype) for at, dx in enumerate(made if call.given > 1 else [made])]

    return rule


def _norm(
    name: str,
    infer: Callable[..., Any],
    value: Callable[..., Any],
    mix: Mix,
    cann_type: str = "",
    gradient: Rule | None = None,
) -> None:
    defaults = {} if "Softmax" in name else {"epsilon": 1e-5}
    register(Op(name, Family.NORM, infer, value, cann_type, mix, Trait.NEEDS_FP32, defaults, gradient=gradient))


_SOFTMAX = Mix(binary=1, exp=1, div=1, reduce=2, fp32=True)
_OF_SOFTMAX = each_input(lambda call, dy: call.op("SoftmaxGrad", dy, call.output(), **call.attributes))
_norm("Softmax", _infer_rows, lambda attributes, x: softmax(x, attributes["axes"]), _SOFTMAX, "SoftmaxV2", _OF_SOFTMAX)
_norm("LogSoftmax", _infer_rows, _log_softmax, Mix(binary=2, exp=1, reduce=2, fp32=True), "LogSoftmaxV2")
_norm(
    "LayerNorm",
    _infer_rows,
    _layer_norm,
    Mix(unary=2, binary=5, reduce=2, fp32=True),
    gradient=_fused_gradient("LayerNormGrad"),
)
_norm(
    "RmsNorm",
    _infer_rows,
    _rms_norm,
    Mix(unary=2, binary=2, reduce=1, fp32=True),
    gradient=_fused_gradient("RmsNormGrad"),
)
_norm("GroupNorm", _infer_groups, _group_norm, Mix(unary=4, binary=1, reduce=2, fp32=True))
# These two add their first two inputs, and return the norm of the sum, then the sum.
_norm("AddLayerNorm", _infer_after_add, _after_add(_layer_norm), Mix(unary=2, binary=6, reduce=2, fp32=True))
_norm("AddRmsNorm", _infer_after_add, _after_add(_rms_norm), Mix(unary=2, binary=3, reduce=1, fp32=True))
# From the gradient of a softmax and that softmax.
_norm("SoftmaxGrad", _infer_rows, _softmax_gradient, Mix(binary=3, reduce=1, fp32=True))
# From the gradient of a norm and its inputs, to the gradient of each input. Those of the vectors are fp32.
_norm("RmsNormGrad", _infer_gradients, _rms_norm_gradients, Mix(unary=6, binary=10, reduce=2, fp32=True))
_norm("LayerNormGrad", _infer_gradients, _layer_norm_gradients, Mix(unary=6, binary=13, reduce=3, fp32=True))

register(
    Op(
        "BatchNorm",
        Family.ELEMENTWISE,
        like_first,
        _batch_norm,
        "BNInferenceD",
        Mix(binary=2),
        defaults={"epsilon": 1e-5},
    )
)
