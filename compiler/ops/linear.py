"""Matrix products and convolutions: the Cube's ops."""

import math

import numpy as np

from compiler.ir import Attributes, DType, Shape, TensorType
from compiler.ops.backward import Call, Value, summed_to
from compiler.ops.registry import Array, Family, Op, register
from compiler.ops.rules import broadcast, require, same_size
from compiler.ops.windows import WINDOW_DEFAULTS, Window


def accumulable(x: Array) -> Array:
    """Integers as fp64, which holds 8-bit products and their sums exactly, and which numpy multiplies quickly."""
    return x if x.dtype.kind == "f" or x.dtype.itemsize > 4 else x.astype(np.float64)


def _result_dtype(attributes: Attributes, operand: DType) -> DType:
    return attributes["out_dtype"] or (DType.INT32 if not operand.is_float and operand.bits <= 8 else operand)


def infer_matmul(attributes: Attributes, a: TensorType, b: TensorType, *vectors: TensorType | None) -> TensorType:
    require(len(a.shape) >= 2 and len(b.shape) >= 2, "both operands need rank 2 or more.")
    m, k = a.shape[-2:][:: -1 if attributes["transpose_a"] else 1]
    depth, n = b.shape[-2:][:: -1 if attributes["transpose_b"] else 1]
    require(same_size(k, depth), f"the inner dimensions {k} and {depth} differ.")
    return TensorType(_result_dtype(attributes, a.dtype), (*broadcast(a.shape[:-2], b.shape[:-2]), m, n))


def matmul(attributes: Attributes, a: Array, b: Array, bias: Array | None = None) -> Array:
    a = accumulable(a.mT if attributes["transpose_a"] else a)
    b = accumulable(b.mT if attributes["transpose_b"] else b)
    return a @ b if bias is None else a @ b + bias


def _matmul_gradient(call: Call, dy: Value) -> list[Value]:
    """The first operand's comes first, so that it can travel to other ranks while the weight's is computed."""
    across_a, across_b = call.attributes["transpose_a"], call.attributes["transpose_b"]
    a, b = (call.input(position) if call.wants(1 - position) else None for position in (0, 1))
    gradients = [None, None, dy if call.wants(2) else None]
    if b is not None and across_a:
        gradients[0] = call.op("MatMul", b, dy, transpose_a=across_b, transpose_b=True)
    elif b is not None:
        gradients[0] = call.op("MatMul", dy, b, transpose_b=not across_b)
    if a is not None and across_b:
        gradients[1] = call.op("MatMul", dy, a, transpose_a=True, transpose_b=across_a)
    elif a is not None:
        gradients[1] = call.op("MatMul", a, dy, transpose_a=not across_a)
    return [dx if dx is None else summed_to(call, dx, call.type(at).shape) for at, dx in enumerate(gradients)]


def _infer_by_heads(attributes: Attributes, x: TensorType, w: TensorType) -> TensorType:
    require(len(x.shape) == len(w.shape) == 3 and x.shape[1] == w.shape[0], "it needs [rows, N, K] and [N, K, M].")
    require(not attributes["transpose_a"], "its rows cannot be transposed.")
    dtype, (heads, rows, columns) = infer_matmul(attributes, x._replace(shape=(x.shape[1], *x.shape[::2])), w)
    return TensorType(dtype, (rows, heads, columns))


def _by_heads(attributes: Attributes, x: Array, w: Array) -> Array:
    return matmul(attributes, x.swapaxes(0, 1), w).swapaxes(0, 1)


def infer_conv(attributes: Attributes, x: TensorType, w: TensorType, bias: TensorType | None = None) -> TensorType:
    groups = attributes["groups"]
    require(len(x.shape) == len(w.shape) >= 3, "input and filter need the same rank, 3 or more.")
    require(
        x.shape[1] == w.shape[1] * groups and w.shape[0] % groups == 0, f"its channels do not suit {groups} groups."
    )
    sizes = Window.of(attributes, w.shape[2:]).output_sizes(x.shape[2:])
    return TensorType(_result_dtype(attributes, x.dtype), (x.shape[0], w.shape[0], *sizes))


def conv(attributes: Attributes, x: Array, w: Array, bias: Array | None = None) -> Array:
    window, groups = Window.of(attributes, w.shape[2:]), attributes["groups"]
    sizes = window.output_sizes(x.shape[2:])
    taps = list(window.taps(accumulable(x), sizes))
    columns = np.stack(taps, axis=2) if len(taps) > 1 else taps[0]
    depth = math.prod(w.shape[1:])
    y = accumulable(w).reshape(groups, -1, depth) @ columns.reshape(len(x), groups, depth, math.prod(sizes))
    y = y.reshape(len(x), len(w), *sizes)
    return y if bias is None else y + bias.reshape(-1, *(1,) * len(sizes))


def _transposed_sizes(attributes: Attributes, window: Window, sizes: Shape) -> Shape:
    extra = attributes["output_padding"] or (0,) * len(sizes)
    axes = zip(sizes, window.strides, window.extents, extra, window.leading, window.trailing)
    return tuple((size - 1) * stride + extent + more - a - b for size, stride, extent, more, a, b in axes)


def _infer_conv_transpose(attributes: Attributes, x: TensorType, w: TensorType, bias: object = None) -> TensorType:
    groups = attributes["groups"]
    require(len(x.shape) == len(w.shape) >= 3, "input and filter need the same rank, 3 or more.")
    require(x.shape[1] == w.shape[0] and w.shape[0] % groups == 0, f"its channels do not suit {groups} groups.")
    sizes = _transposed_sizes(attributes, Window.of(attributes, w.shape[2:]), x.shape[2:])
    return TensorType(_result_dtype(attributes, x.dtype), (x.shape[0], w.shape[1] * groups, *sizes))


def _conv_transpose(attributes: Attributes, x: Array, w: Array, bias: Array | None = None) -> Array:
    window, groups = Window.of(attributes, w.shape[2:]), attributes["groups"]
    filters = accumulable(w).reshape(groups, len(w) // groups, -1).mT
    columns = filters @ accumulable(x).reshape(len(x), groups, len(w) // groups, -1)
    columns = columns.reshape(len(x), w.shape[1] * groups, -1, *x.shape[2:])
    y = window.overlap_add(columns, _transposed_sizes(attributes, window, x.shape[2:]))
    return y if bias is None else y + bias.reshape(-1, *(1,) * (x.ndim - 2))


# `hf32` runs fp32 operands at the Cube's faster HF32 rate. A bias has one value per output column or channel.
_CUBE_DEFAULTS = {"out_dtype": None, "hf32": False}
MATMUL_DEFAULTS = {"transpose_a": False, "transpose_b": False, **_CUBE_DEFAULTS}
CONV_DEFAULTS = {"groups": 1, **WINDOW_DEFAULTS, **_CUBE_DEFAULTS}

register(
    Op("MatMul", Family.MATMUL, infer_matmul, matmul, "MatMulV2", defaults=MATMUL_DEFAULTS, gradient=_matmul_gradient)
)
# A product for each head, where the heads lie between the rows and the features, in the input and in the result.
register(Op("TransposeBatchMatMul", Family.MATMUL, _infer_by_heads, _by_heads, defaults=MATMUL_DEFAULTS))
register(Op("Conv", Family.CONV, infer_conv, conv, "Conv2D", defaults=CONV_DEFAULTS))
# The filter is [input channels, output channels / groups, ...]. `pads` crop the result; a negative one extends it.
register(
    Op(
        "ConvTranspose",
        Family.CONV,
        _infer_conv_transpose,
        _conv_transpose,
        "Conv2DTransposeD",
        defaults={**CONV_DEFAULTS, "output_padding": ()},
    )
)
