"""To and from 8-bit integers with a scale for each row or column, and to MX blocks of fp8."""

from enum import Enum
from typing import Any

from compiler.ir import DType, TensorType, ceil_div
from compiler.tile.errors import KernelError
from compiler.tile.language.arithmetic import CastMode, cast
from compiler.tile.language.operations import along, record, vector_tile
from compiler.tile.language.tensors import Tensor, axis_of, dtype_of, live, method
from compiler.tile.language.windows import unsqueeze
from compiler.tile.primitives import MX_BLOCK

DequantScaleRoundingMode = Enum("DequantScaleRoundingMode", "ROUND_UP ROUND_DOWN")


@method
def quantize(input: Tensor, scale: Tensor, otype: Any, axis: int, zero_points: Tensor | None = None) -> Tensor:
    """round(input * scale + zero_points), which saturates. The scale lacks the input's `axis`."""
    scaled = live(input) * _across(scale, input, axis)
    return cast(
        scaled if _absent(zero_points) else scaled + _across(zero_points, input, axis), otype, CastMode.CAST_RINT
    )


@method
def dequantize(input: Tensor, scale: Tensor, otype: Any, axis: int, zero_points: Tensor | None = None) -> Tensor:
    """(input + zero_points) * scale."""
    x = cast(input, otype)
    return (x if _absent(zero_points) else x + _across(zero_points, input, axis)) * _across(scale, input, axis)


def _absent(x: Tensor | None) -> bool:
    return x is None or not x.shape


def _across(vector: Any, x: Tensor, axis: int) -> Tensor:
    return vector if live(vector).dim == x.dim else unsqueeze(vector, axis_of(axis, x.sizes))


@method
def quant_mx(
    input: Tensor,
    quant_dtype: Any = DType.FP8_E4M3,
    mode: DequantScaleRoundingMode = DequantScaleRoundingMode.ROUND_DOWN,
    axis: int = -1,
    performance_mode: bool = True,
) -> tuple[Tensor, Tensor]:
    """The fp8 values, and the power of two that each block of 32 along `axis` shares."""
    axis, tile = axis_of(axis, live(input).sizes), vector_tile(input.dim)
    if dtype_of(quant_dtype) is not DType.FP8_E4M3 or axis < input.dim - 2:
        raise KernelError("quant_mx gives DT_FP8E4M3, along one of the last two axes.")
    shape, scale_tile = (
        (*sizes[:axis], ceil_div(sizes[axis], 2 * MX_BLOCK), *sizes[axis + 1 :], 2) for sizes in (input.sizes, tile)
    )
    settings = {"axis": axis, "round_up": mode is DequantScaleRoundingMode.ROUND_UP}
    types, axes = [TensorType(DType.FP8_E8M0, shape)], along(input, axis)
    (scale,) = record("MxScale", [input], settings, types=types, axes=[axes], tile=scale_tile, whole=(axis, input.dim))
    types = [TensorType(DType.FP8_E4M3, input.sizes)]
    return record("MxQuantise", [input, scale], settings, types=types, axes=[along(input), (*axes, None)])[0], scale
