"""Quantisation ops. Products of quantised operands stay 8-bit ops on the Cube."""

from compiler.frontends.onnx.call import Call, converts
from compiler.frontends.onnx.converters.linear import conv_attributes, product
from compiler.frontends.onnx.converters.qdq import joint_scale, nonzero
from compiler.frontends.onnx.tensors import dtype_of
from compiler.ir import DType, Tensor


def _along(call: Call) -> dict[str, int]:
    if call[1].elements == 1:
        return {}
    return {"axis": call.axis(call.get("axis", 1), len(call[0].shape)), "block_size": call.get("block_size", 0)}


def _output_dtype(call: Call, default: DType) -> DType:
    return dtype_of(code, str(call)) if (code := call.get("output_dtype", 0)) else default


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize_linear(call: Call) -> Tensor:
    zero = call.optional(2)
    to = zero.dtype if zero else _output_dtype(call, DType.UINT8)
    saturate = bool(call.get("saturate", 1)) or not to.is_float
    return call.emit("Quantize", call[0], call[1], nonzero(call, zero), to=to, saturate=saturate, **_along(call))


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_linear(call: Call) -> Tensor:
    to = _output_dtype(call, call[1].dtype)
    return call.emit("Dequantize", call[0], call[1], nonzero(call, call.optional(2)), to=to, **_along(call))


def quantize_by_range(call: Call, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As uint8 over the tensor's own range, widened to take in zero: the values, the scale and the zero point."""
    axes = tuple(range(len(x.shape)))
    low = call.emit("Clip", call.emit("ReduceMin", x, axes=axes), max=0.0)
    span = call.emit("Sub", call.emit("Clip", call.emit("ReduceMax", x, axes=axes), min=0.0), low)
    scale = call.emit("Where", call.emit("Equal", span, 0), 1, call.emit("Div", span, 255))
    zero = call.emit("Quantize", call.emit("Neg", low), scale, to=DType.UINT8)
    return call.emit("Quantize", x, scale, zero, to=DType.UINT8), scale, zero


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(call: Call) -> tuple[Tensor, ...]:
    return quantize_by_range(call, call[0])


@converts("MatMulInteger", "ConvInteger")
def integer_product(call: Call) -> Tensor:
    a, b, zeros = call[0], call[1], [nonzero(call, call.optional(position)) for position in (2, 3)]
    if call.op == "ConvInteger":
        return call.emit("QuantConv", a, b, None, None, *zeros, **conv_attributes(call, a, b))
    return product(call, "QuantMatMul", a, b, None, None, *zeros)


@converts("Mul")
def multiply(call: Call) -> Tensor:
    """A Cast and a Mul that rescale an integer product join it: the Cube does that, and fp16 cannot hold the sums."""
    for converted, scale in (call.inputs, call.inputs[::-1]):
        cast = converted.producer
        source = cast and cast.op == "Cast" and converted.dtype.is_float and cast.input(0).producer
        if source and source.op in ("QuantMatMul", "QuantConv") and not source.optional_input(2):
            per_column = source.op == "QuantMatMul" and scale.shape == converted.shape[-1:]
            if per_column or (scale.elements == 1 and len(scale.shape) <= len(converted.shape)):
                call.emitter.absorbed.add(cast)
                call.layers = tuple(dict.fromkeys((*source.layers, *cast.layers, *call.layers)))
                attributes = {**source.attributes, "out_dtype": converted.dtype}
                return call.emit(source.op, *source.inputs[:2], scale, *source.inputs[3:], **attributes)
    return call.emit("Mul", call[0], call[1])


def requantize(call: Call, y: Tensor, scale: Tensor, zero: Tensor | None, default: DType) -> Tensor:
    return call.emit("Quantize", y, scale, nonzero(call, zero), to=zero.dtype if zero else default)


@converts("QLinearMatMul", "QLinearConv")
def linear_product(call: Call) -> Tensor:
    a, b, a_scale = call[0], call[3], call[1]
    zeros = [nonzero(call, call.optional(position)) for position in (2, 5)]
    if a_scale.elements > 1 and len(a_scale.shape) == 1:
        a_scale = call.reshape(a_scale, (-1, 1))
    vectors = (joint_scale(call, a_scale, call[4]), call.optional(8), *zeros)
    if call.op == "QLinearConv":
        y = call.emit("QuantConv", a, b, *vectors, out_dtype=DType.FP32, **conv_attributes(call, a, b))
    else:
        y = product(call, "QuantMatMul", a, b, *vectors, out_dtype=DType.FP32)
    return requantize(call, y, call[6], call.optional(7), a.dtype)
