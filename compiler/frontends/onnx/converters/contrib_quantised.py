"""The ops that onnxruntime's quantisers write."""

import math

import numpy as np

from compiler.frontends.onnx.call import CONVERTERS, Call, converts
from compiler.frontends.onnx.converters.linear import product
from compiler.frontends.onnx.converters.qdq import joint_scale, nonzero
from compiler.frontends.onnx.converters.quantised import quantize_by_range, requantize
from compiler.ir import Constant, DType, Tensor
from compiler.ir.constant import Inline
from compiler.ops.constants import unpack_nibbles

_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")


def _unpacked(call: Call, packed: Tensor, rows: int, columns: int) -> Tensor:
    """Rows of `bits`-wide values, from the bytes that hold them."""
    if (bits := call.get("bits", 4)) == 8:
        return call.narrow(call.reshape(packed, (rows, -1)), 1, 0, columns)
    if bits != 4 or packed.constant is None or packed.producer:
        call.refuse("its weights are not stored 4-bit or 8-bit constants")
    shape, recipe = (rows, 2 * packed.elements // rows), packed.constant.recipe
    if isinstance(recipe, Inline):
        recipe = Inline(unpack_nibbles(recipe.data, DType.UINT4, math.prod(shape)).tobytes())
    return call.narrow(
        call.emitter.graph.add_constant(packed.name, Constant(DType.UINT4, shape, recipe)), 1, 0, columns
    )


@converts("com.microsoft.MatMulNBits")
def matmul_n_bits(call: Call) -> Tensor:
    columns, zero = call.get("N"), call.optional(3)
    if call.optional(4):
        call.refuse("its groups are reordered by g_idx")
    weights, scale = _unpacked(call, call[1], columns, call.get("K")), call.reshape(call[2], (columns, -1))
    if zero is None:
        zero = call.constant(np.array(2 ** (call.get("bits", 4) - 1)), DType.UINT8)
    else:
        zero = call.reshape(zero, scale.shape) if zero.dtype.is_float else _unpacked(call, zero, *scale.shape)
    x = call[0] if len(call[0].shape) > 1 else call.reshape(call[0], (1, -1))
    attributes = {"transpose_b": True, "group_size": call.get("block_size")}
    y = call.emit("WeightQuantMatMul", x, weights, scale, zero, call.optional(5), **attributes)
    return call.reshape(y, (*call[0].shape[:-1], columns))


@converts("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(call: Call) -> Tensor:
    a, scale, zero = quantize_by_range(call, call[0])
    vectors = (joint_scale(call, scale, call[2]), call.optional(4), zero, nonzero(call, call.optional(3)))
    return product(call, "QuantMatMul", a, call[1], *vectors, out_dtype=call[0].dtype)


@converts("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(call: Call) -> Tensor:
    zeros = (nonzero(call, call.optional(position)) for position in (4, 5))
    vectors = (joint_scale(call, call[2], call[3]), call.optional(6), *zeros)
    return product(call, "QuantMatMul", call[0], call[1], *vectors, out_dtype=call[2].dtype)


@converts("com.microsoft.QGemm")
def quantised_gemm(call: Call) -> Tensor:
    scale = call.scale(joint_scale(call, call[1], call[4]), call.get("alpha", 1.0))
    vectors = (scale, call.optional(6), *(nonzero(call, call.optional(position)) for position in (2, 5)))
    transposes = {"transpose_a": bool(call.get("transA", 0)), "transpose_b": bool(call.get("transB", 0))}
    y = call.emit("QuantMatMul", call[0], call[3], *vectors, out_dtype=DType.FP32, **transposes)
    return requantize(call, y, call[7], call.optional(8), call[0].dtype) if call.optional(7) else y


@converts(*(f"com.microsoft.QLinear{op}" for op in (*_UNARY, "Add", "Mul", "Concat")))
def through_floats(call: Call) -> Tensor:
    """Each operand comes with its scale and zero point. The op itself runs in floats, on the vector unit."""
    if call.get("channels_last", 0):
        call.refuse("it is channels-last")
    call.op = call.op.removeprefix("QLinear")
    starts = range(2, len(call.inputs), 3) if call.op == "Concat" else (0,) if call.op in _UNARY else (0, 3)
    result = 0 if call.op == "Concat" else 3 * len(starts)
    scale, zero, dtype = call[result], call.optional(result + 1), call[starts[0]].dtype
    call.inputs = [call.emit("Dequantize", call[i], call[i + 1], nonzero(call, call.optional(i + 2))) for i in starts]
    call.opset = call.get("opset", call.opset)
    return requantize(call, CONVERTERS[call.op](call), scale, zero, dtype)
