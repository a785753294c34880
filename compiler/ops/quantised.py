"""Quantisation, and the Cube's ops over quantised operands. A real value is (stored - zero point) * scale."""

from collections.abc import Callable
from typing import Any

import numpy as np

from compiler.ir import Attributes, DType, TensorType
from compiler.ops.elementwise import LARGEST
from compiler.ops.linear import CONV_DEFAULTS, MATMUL_DEFAULTS, accumulable, conv, infer_conv, infer_matmul, matmul
from compiler.ops.registry import Array, Family, Mix, Op, register
from compiler.ops.requantisation import Grid
from compiler.ops.rules import check_axes, require


def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and highest finite values."""
    if dtype.is_float:
        return -LARGEST[dtype], LARGEST[dtype]
    lowest = 0 if dtype.startswith("u") else -(2 ** (dtype.bits - 1))
    return lowest, lowest + 2**dtype.bits - 1


def _spread(parameter: Array, x: Array, axis: int, block: int) -> Array:
    """A scale or zero point, made to broadcast against `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    if block:
        return np.take(parameter, np.arange(x.shape[axis]) // block, axis)
    return parameter.reshape(-1, *(1,) * (x.ndim - 1 - axis % x.ndim)) if parameter.ndim == 1 else parameter


def _quantize(attributes: Attributes, x: Array, scale: Array, zero: Array | None = None) -> Array:
    along, to = (x, attributes["axis"], attributes["block_size"]), attributes["to"]
    y = x / _spread(scale, *along)
    y = (y if to.is_float else np.rint(y)) + (0 if zero is None else _spread(zero, *along))
    return np.clip(y, *limits(to)) if attributes["saturate"] else y


def _dequantize(attributes: Attributes, x: Array, scale: Array, zero: Array | None = None) -> Array:
    along = (x, attributes["axis"], attributes["block_size"])
    return (x.astype(np.float32) - (0 if zero is None else _spread(zero, *along))) * _spread(scale, *along)


def _infer_dynamic(attributes: Attributes, x: TensorType) -> list[TensorType]:
    axes = check_axes(attributes["axes"], len(x.shape))
    rows = tuple(1 if axis in axes else dim for axis, dim in enumerate(x.shape))
    return [TensorType(attributes["to"], x.shape), TensorType(DType.FP32, rows)]


def _dynamic_quantize(attributes: Attributes, x: Array) -> tuple[Array, Array]:
    to = attributes["to"]
    scale = np.abs(x).max(attributes["axes"], keepdims=True) / limits(to)[1]
    y = x / np.where(scale == 0, 1, scale)
    return np.clip(y if to.is_float else np.rint(y), *limits(to)), scale


def _quantised_product(infer: Callable[..., TensorType]) -> Callable[..., TensorType]:
    def rule(attributes: Attributes, a: TensorType, b: TensorType, scale: Any = None, *vectors: Any) -> TensorType:
        require(a.dtype.bits <= 8 and b.dtype.bits <= 8, "its operands must be 8 bits wide or less.")
        plain = DType.INT32 if scale is None and not a.dtype.is_float else DType.FP16
        return TensorType(attributes["out_dtype"] or plain, infer(attributes, a, b).shape)

    return rule


def _centred(x: Array, zero: Array | None, axis: int) -> Array:
    return x if zero is None else accumulable(x) - _spread(zero, x, axis, 0)


def _scaled(attributes: Attributes, y: Array, axis: int, scale: Array | None, bias: Array | None) -> Array:
    if bias is not None and bias.dtype.kind != "f":
        y, bias = y + _spread(bias, y, axis, 0), None
    y = y if scale is None else y * _spread(scale, y, axis, 0)
    y = y if bias is None else y + _spread(bias, y, axis, 0)
    return Grid(*attributes["grid"]).nearest(y) if "grid" in attributes else y


def _quant_matmul(attributes: Attributes, a: Array, b: Array, *vectors: Array | None) -> Array:
    scale, bias, a_zero, b_zero, row_scale = (*vectors, *[None] * 5)[:5]
    a = _centred(a, a_zero, -1 if attributes["transpose_a"] else -2)
    if attributes["group_size"] and scale is not None:
        b, scale = dequantised_weight(attributes, b, scale, b_zero), None
    else:
        b = _centred(b, b_zero, -2 if attributes["transpose_b"] else -1)
    y = matmul(attributes, a, b)
    if row_scale is not None:
        scale = row_scale.reshape(*y.shape[:-1], 1) * (1 if scale is None else scale)
    return _scaled(attributes, y, -1, scale, bias)


def _quant_conv(attributes: Attributes, x: Array, w: Array, *vectors: Array | None) -> Array:
    scale, bias, x_zero, w_zero = (*vectors, None, None, None, None)[:4]
    return _scaled(attributes, conv(attributes, _centred(x, x_zero, 1), _centred(w, w_zero, 0)), 1, scale, bias)


def dequantised_weight(attributes: Attributes, b: Array, scale: Array, zero: Array | None = None) -> Array:
    depth, columns = (-1, -2) if attributes["transpose_b"] else (-2, -1)
    along = {"axis": depth if attributes["group_size"] else columns, "block_size": attributes["group_size"]}
    return _dequantize(along, b, scale, zero)


def _weight_quant_matmul(
    attributes: Attributes, a: Array, b: Array, scale: Array, zero: Array | None = None, bias: Array | None = None
) -> Array:
    return matmul(attributes, a, dequantised_weight(attributes, b, scale, zero), bias)


# A scale or zero point is a scalar, a vector along `axis`, or has the input's rank: with `block_size`, one value for
# each run of that many along `axis`. Dequantize gives `to`, or else its scale's dtype.
_ALONG = {"axis": -1, "block_size": 0}
register(
    Op(
        "Quantize",
        Family.ELEMENTWISE,
        lambda attributes, x, *_: TensorType(attributes["to"], x.shape),
        _quantize,
        "AscendQuant",
        Mix(unary=2, binary=1),
        defaults={**_ALONG, "to": DType.INT8, "saturate": True},
    )
)
register(
    Op(
        "Dequantize",
        Family.ELEMENTWISE,
        lambda attributes, x, scale, *_: TensorType(attributes["to"] or scale.dtype, x.shape),
        _dequantize,
        "AscendAntiQuant",
        Mix(unary=2, binary=1),
        defaults={**_ALONG, "to": None},
    )
)
# Symmetric, with one fp32 scale for each row along `axes`. The scale keeps those axes, at size 1.
register(
    Op(
        "DynamicQuantize",
        Family.NORM,
        _infer_dynamic,
        _dynamic_quantize,
        "DynamicQuant",
        Mix(unary=3, binary=1, reduce=1, fp32=True),
        defaults={"to": DType.INT8},
    )
)
# Inputs: both operands, then optionally a scale (scalar, or per column or output channel), a bias, and each operand's
# zero point. An integer bias is added before the scale and a float one after. Without a scale the sums are int32.
# With the attribute `grid`, the scaled sums are rounded to it as they leave L0C.
# QuantMatMul takes a scale for each row last, and with `group_size`, scales laid out as for WeightQuantMatMul.
register(
    Op(
        "QuantMatMul",
        Family.MATMUL,
        _quantised_product(infer_matmul),
        _quant_matmul,
        "QuantBatchMatmulV3",
        defaults={**MATMUL_DEFAULTS, "group_size": 0},
    )
)
register(Op("QuantConv", Family.CONV, _quantised_product(infer_conv), _quant_conv, "Conv2D", defaults=CONV_DEFAULTS))
# Inputs: a, b, scale, zero point, bias. With `group_size`, scale and zero point are laid out like b, with K / size
# in place of K; without, they hold one value or one per column.
register(
    Op(
        "WeightQuantMatMul",
        Family.MATMUL,
        infer_matmul,
        _weight_quant_matmul,
        "WeightQuantBatchMatmulV2",
        defaults={**MATMUL_DEFAULTS, "group_size": 0},
    )
)
