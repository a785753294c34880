"""From an operand as the profiler lists it to the IR's dtype, layout and origin shape."""

import math
from typing import NamedTuple

from compiler.errors import ShapeError, UnsupportedError
from compiler.ir import ND, DType, Format, Layout, Shape
from compiler.ir.layout import FRACTAL, c0_of
from npusim.silicon.profiles import Operand

_DTYPES = {
    **{name.upper(): dtype for dtype in DType for name in (dtype.value, dtype.numpy_name)},
    "FLOAT": DType.FP32,
    "HALF": DType.FP16,
    "DOUBLE": DType.FP64,
    "HIFLOAT8": DType.FP8_E4M3,
    "FLOAT8_E4M3": DType.FP8_E4M3,
    "FLOAT8_E8M0": DType.UINT8,
    "QINT8": DType.INT8,
    "QUINT8": DType.UINT8,
    "QINT32": DType.INT32,
}
_BLOCKED = {
    "NC1HWC0": Format.NC1HWC0,
    "NC1HWC0_C04": Format.NC1HWC0,
    "NDC1HWC0": Format.NC1HWC0,
    "FRACTAL_Z": Format.FRACTAL_Z,
    "FRACTAL_Z_3D": Format.FRACTAL_Z,
    "FRACTAL_Z_C04": Format.FRACTAL_Z,
    "FRACTAL_NZ": Format.FRACTAL_NZ,
    "FRACTAL_NZ_C0_16": Format.FRACTAL_NZ,
    "FRACTAL_NZ_C0_32": Format.FRACTAL_NZ,
}
_CHANNEL_FIRST_ORDER = {"NHWC": (0, 3, 1, 2), "HWCN": (3, 2, 0, 1), "NDHWC": (0, 4, 1, 2, 3), "DHWCN": (4, 3, 0, 1, 2)}


class View(NamedTuple):
    """A way to see an operand's bytes."""

    shape: Shape
    layout: Layout = ND


def dtype_of(operand: Operand) -> DType:
    if operand.dtype not in _DTYPES:
        raise UnsupportedError(f"the data type {operand.dtype[:40]} is not modelled")
    return _DTYPES[operand.dtype]


def format_of(operand: Operand) -> Format:
    """A number after a colon is a sub-format. Every format without blocks lies in memory as ND does."""
    return _BLOCKED.get(operand.format.partition(":")[0], Format.ND)


def padded_view(operand: Operand) -> View:
    """The largest origin shape that is stored like this. A filter's window is folded into its input channels."""
    shape, kind = operand.shape, format_of(operand)
    if kind is Format.ND:
        return View(shape)
    fits = len(shape) >= 3 if kind is Format.NC1HWC0 else len(shape) >= 4 and shape[-2] == FRACTAL
    if not fits or not shape[-1]:
        raise ShapeError(f"{list(shape)} is not a shape of the format {operand.format}")
    layout = Layout(kind, c0 := shape[-1])
    if operand.format.startswith("NDC1HWC0"):
        return View((shape[0], shape[2] * c0, shape[1], *shape[3:-1]), layout)
    if kind is Format.NC1HWC0:
        return View((shape[0], shape[1] * c0, *shape[2:-1]), layout)
    if kind is Format.FRACTAL_NZ:
        return View((*shape[:-4], shape[-3] * FRACTAL, shape[-4] * c0), layout)
    return View((shape[-3] * FRACTAL, math.prod(shape[:-3]) * c0, 1, 1), layout)


def channel_first(operand: Operand) -> View:
    """An image or a filter with its axes in the IR's order."""
    order = _CHANNEL_FIRST_ORDER.get(operand.format, ())
    if order and len(order) == len(operand.shape):
        return View(tuple(operand.shape[axis] for axis in order))
    return padded_view(operand)


def native_layout(kind: Format, dtype: DType, groups: int = 1) -> Layout:
    """The layout in which the Cube takes this dtype: C0 elements fill 32 bytes."""
    return ND if kind is Format.ND else Layout(kind, c0_of(dtype), groups)
