"""The ops of a model that AMCT has quantised for deployment.

Between an AscendQuant and an AscendDequant stands a standard op that reads int8. atc takes the quantiser's offset out
of its sums, so here the offset is the product's zero point.
"""

from compiler.frontends.onnx.call import Call, converts
from compiler.ir import Constant, DType, Node, Tensor
from compiler.ir.constant import FileSlice, Inline
from compiler.ops import OPS, Family

_QUANTISED = {"Conv": "QuantConv", "MatMul": "QuantMatMul"}
_IN_FLOATS = ("AveragePool", "ReduceMean", "ConvTranspose")
_GE_DTYPES = {0: DType.FP32, 1: DType.FP16, 2: DType.INT8, 29: DType.INT4}


def _factor(call: Call) -> float:
    return float(call.get("scale") ** (2 if call.get("sqrt_mode", 0) else 1))


def _dtype(call: Call, attribute: str, default: DType) -> DType:
    code = call.get(attribute, None)
    dtype = DType(code.lower()) if isinstance(code, str) else default if code is None else _GE_DTYPES.get(code)
    return dtype or call.refuse(f"its {attribute} is {code}")


@converts("AscendQuant")
def ascend_quant(call: Call) -> Tensor:
    """round(x * scale + offset)."""
    bits, offset = call.get("quant_bit", 8), call.get("offset", 0.0)
    if bits not in (4, 8) or call.get("round_mode", "Round").lower() != "round" or offset != round(offset):
        call.refuse("it must round to the nearest 4-bit or 8-bit integer, with a whole offset")
    to = _dtype(call, "dst_type", DType(f"int{bits}"))
    zero = call.constant(round(offset), DType.INT8) if offset else None
    return call.emit("Quantize", call[0], call.constant(1 / _factor(call), DType.FP32), zero, to=to)


@converts("AscendAntiQuant")
def ascend_anti_quant(call: Call) -> Tensor:
    """(x + offset) * scale."""
    zero = call.constant(-offset, DType.FP32) if (offset := call.get("offset", 0.0)) else None
    scale, to = call.constant(_factor(call), DType.FP32), _dtype(call, "dtype", _float_dtype(call[0]))
    return call.emit("Dequantize", call[0], scale, zero, to=to)


@converts("AscendDequant")
def ascend_dequant(call: Call) -> Tensor:
    node, bias, scale = call[0].producer, None, _scale(call)
    if node and node.op == "Add":  # a MatMul has no input for its bias
        call.emitter.absorbed.add(node)
        sums, bias = sorted(node.operands, key=call.emitter.is_constant)
        node, bias = sums.producer, call.reshape(bias, (-1,))
    if node is None or node.op not in (*_QUANTISED, *_IN_FLOATS) or node.input(0).dtype.bits > 8:
        call.refuse("it does not directly follow a convolution, a matrix product or an average of quantised values")
    call.emitter.absorbed.add(node)
    call.name, call.layers = node.name, (*node.layers, *call.layers)
    x, bias, quantizer = node.input(0), bias or node.optional_input(2), _quantizer(node.input(0))
    zero, to = quantizer.optional_input(2) if quantizer else None, _dtype(call, "dtype", _float_dtype(x))
    if node.op in _QUANTISED:
        y = call.emit(_QUANTISED[node.op], x, node.input(1), scale, bias, zero, **{**node.attributes, "out_dtype": to})
    else:
        y = _in_floats(call, node, call.emit("Dequantize", x, call.constant(1, DType.FP32), zero, to=to), scale)
    return call.emit("Relu", y) if call.get("relu_flag", 0) else y


def _in_floats(call: Call, node: Node, x: Tensor, scale: Tensor) -> Tensor:
    """The scale goes into the filter or the input, as fp16 cannot hold the sums without it."""

    def scaled(y: Tensor, axis: int) -> Tensor:
        return call.emit("Dequantize", y, scale, axis=axis, to=x.dtype)

    if node.op != "ConvTranspose":
        return call.emit(node.op, scaled(x, 1), **node.attributes)
    if node.attributes["groups"] > 1 and scale.elements > 1:
        call.refuse("it scales a grouped ConvTranspose channel by channel")
    bias = node.optional_input(2)
    return call.emit(node.op, x, scaled(node.input(1), 1), bias and scaled(bias, 0), **node.attributes)


def _scale(call: Call) -> Tensor:
    """The low half of each uint64 is an fp32. The high half holds a shift, which changes only the rounding."""
    packed = call[1]
    if packed.dtype.is_float:
        scale = call.cast(call.reshape(packed, (-1,)), DType.FP32)
    elif packed.dtype.bits == 64 and packed.constant and isinstance(packed.constant.recipe, Inline | FileSlice):
        halves = Constant(DType.FP32, (packed.elements, 2), packed.constant.recipe)
        scale = call.reshape(call.narrow(call.emitter.graph.add_constant(packed.name, halves), 1, 0, 1), (-1,))
    else:
        call.refuse("its scale is not a stored uint64 or a float")
    return call.emit("Square", scale) if call.get("sqrt_mode", 0) else scale


def _quantizer(x: Tensor) -> Node | None:
    while (node := x.producer) and (OPS[node.op].family in (Family.VIEW, Family.TRANSPOSE) or node.op == "MaxPool"):
        x = node.input(0)
    return node if node and node.op == "Quantize" else None


def _float_dtype(x: Tensor) -> DType:
    """That in which the model computed before it quantised `x`."""
    return node.input(0).dtype if (node := _quantizer(x)) else DType.FP32
