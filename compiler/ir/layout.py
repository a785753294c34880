"""Storage formats: how a tensor's origin view lies in global memory."""

import math
from enum import StrEnum
from typing import NamedTuple

from compiler.ir.dims import Shape, ceil_div
from compiler.ir.dtype import DType

BLOCK_BYTES = 32
"""Addresses in UB and L1 are multiples of this."""
FRACTAL = 16
"""Rows of a fractal. Its other side, C0, depends on the dtype."""


class Format(StrEnum):
    ND = "ND"
    NC1HWC0 = "NC1HWC0"
    FRACTAL_Z = "FRACTAL_Z"
    FRACTAL_NZ = "FRACTAL_NZ"


class Layout(NamedTuple):
    """A format and its block sizes. Channel-first formats take any number of spatial axes."""

    format: Format = Format.ND
    c0: int = 0
    groups: int = 1
    """Convolution groups of a FRACTAL_Z filter."""


ND = Layout()


def c0_of(dtype: DType) -> int:
    """The elements in a block."""
    return 8 * BLOCK_BYTES // dtype.bits


def packed_groups(groups: int, inputs_per_group: int, outputs_per_group: int, c0: int) -> int:
    """How many groups of a filter share one dense block, so that its channels fill whole fractals."""
    fills_input = math.lcm(inputs_per_group, c0) // inputs_per_group
    fills_output = math.lcm(outputs_per_group, FRACTAL) // outputs_per_group
    return min(groups, math.lcm(fills_input, fills_output))


def storage_shape(shape: Shape, layout: Layout) -> Shape:
    """The padded shape in memory of a tensor with this origin shape."""
    kind, c0, groups = layout
    if kind is Format.ND:
        return shape
    if kind is Format.NC1HWC0:
        return (shape[0], ceil_div(shape[1], c0), *shape[2:], c0)
    if kind is Format.FRACTAL_NZ:
        return (*shape[:-2], ceil_div(shape[-1], c0), ceil_div(shape[-2], FRACTAL), FRACTAL, c0)
    outputs, inputs, window = shape[0] // groups, shape[1], math.prod(shape[2:])
    packed = packed_groups(groups, inputs, outputs, c0)
    depth = ceil_div(groups, packed) * ceil_div(packed * inputs, c0) * window
    return (depth, ceil_div(packed * outputs, FRACTAL), FRACTAL, c0)
