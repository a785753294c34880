"""Products of dequantised operands, which run on the Cube as quantised ones.

(a - za) sa @ (b - zb) sb = ((a - za) @ (b - zb)) sa sb, where sa is one number and sb has one for each column.
"""

from typing import Any, NamedTuple

from compiler.frontends.onnx.call import Call
from compiler.ir import DType, Tensor

PER_TENSOR = -1


class Quantised(NamedTuple):
    values: Tensor
    scale: Tensor
    zero: Tensor | None
    axis: int
    block_size: int


def nonzero(call: Call, zero: Tensor | None) -> Tensor | None:
    """A zero point, unless it is known to be zero."""
    known = call.known(zero)
    return None if known is not None and not known.any() else zero


def joint_scale(call: Call, first: Tensor, second: Tensor) -> Tensor:
    first, second = (call.reshape(x, ()) if x.elements == 1 else x for x in (first, second))
    return call.emit("Mul", call.cast(first, DType.FP32), call.cast(second, DType.FP32))


def _source(call: Call, x: Tensor) -> Quantised | None:
    node = x.producer
    if node is None or node.op != "Dequantize" or node.input(0).dtype.bits > 8 or len(x.shape) < 2:
        return None
    call.emitter.absorbed.add(node)
    scale = node.input(1)
    axis = PER_TENSOR if scale.elements == 1 else node.attributes["axis"]
    block_size = 0 if axis == PER_TENSOR else node.attributes["block_size"]
    return Quantised(node.input(0), scale, nonzero(call, node.optional_input(2)), axis, block_size)


def _both_on_cube(a: Quantised, b: Quantised, channel_axis: int) -> bool:
    alike = a.values.dtype.is_float == b.values.dtype.is_float and a.values.dtype.bits == b.values.dtype.bits == 8
    return alike and a.axis == PER_TENSOR and b.axis in (PER_TENSOR, channel_axis) and not b.block_size


def matmul(call: Call, a: Tensor, b: Tensor, bias: Tensor | None, **transposes: bool) -> Tensor | None:
    node = b.producer
    if node and node.op == "Transpose" and len(b.shape) == 2 and _source(call, node.input(0)):
        call.emitter.absorbed.add(node)  # PyTorch writes a linear layer's weights this way
        b, transposes = node.input(0), {**transposes, "transpose_b": not transposes.get("transpose_b")}
    left, right, rank = _source(call, a), _source(call, b), len(b.shape)
    if right is None or len(a.shape) < 2:
        return None
    depth, columns = (rank - 1, rank - 2) if transposes.get("transpose_b") else (rank - 2, rank - 1)
    if left and _both_on_cube(left, right, columns):
        vectors = (joint_scale(call, left.scale, right.scale), bias, left.zero, right.zero)
        return call.emit("QuantMatMul", left.values, right.values, *vectors, out_dtype=a.dtype, **transposes)
    suits = right.axis == depth if right.block_size else right.axis in (PER_TENSOR, columns)
    if suits and call.emitter.is_constant(right.values) and not right.values.dtype.is_float:
        operands = (a, right.values, right.scale, right.zero, bias)
        return call.emit("WeightQuantMatMul", *operands, group_size=right.block_size, **transposes)
    return None


def conv(call: Call, x: Tensor, w: Tensor, bias: Tensor | None, attributes: dict[str, Any]) -> Tensor | None:
    image, weights = _source(call, x), _source(call, w)
    if not (image and weights and _both_on_cube(image, weights, 0)):
        return None
    vectors = (joint_scale(call, image.scale, weights.scale), bias, image.zero, weights.zero)
    return call.emit("QuantConv", image.values, weights.values, *vectors, out_dtype=x.dtype, **attributes)
