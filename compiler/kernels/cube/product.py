"""Matmuls and convolutions as batches of M x K by K x N products."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from compiler.ir import DType, Format, Node, Tensor, ceil_div, round_up
from compiler.ir.layout import BLOCK_BYTES, FRACTAL, c0_of, packed_groups
from compiler.ir.program import Unit
from compiler.kernels.cube.loads import group_loads
from compiler.kernels.cube.shapes import cube_dtype, is_transposed_conv
from compiler.ops.windows import Window
from compiler.target import Chip


class Side(NamedTuple):
    """One operand of the product. A tile of it is some rows of M, or columns of N, by some of K."""

    tensor: Tensor
    read_bytes: int
    copies: int
    """How many different matrices of it the batch has."""
    density: Callable[[int], float]
    """Bytes in memory per element of a tile with this many rows. Im2col makes it less than the element size."""
    burst: Callable[[int, int], int]
    """Contiguous bytes in a tile of these rows and this depth."""
    aligned: bool = True
    feed_unit: Unit = Unit.L0A_BYTE
    feed_factor: float = 1.0


@dataclass(frozen=True, slots=True)
class Product:
    batch: int
    m: int
    n: int
    k: int
    dtype: DType
    depth: int
    """K per Cube cycle."""
    a: Side
    b: Side
    k_multiple: int
    """L1 is filled in multiples of this much of K."""
    pixels_per_byte: float = 0.0
    """Where A is 8-bit pixels, which AIPP converts as they are loaded."""
    loads: tuple[tuple[int, int], ...] = ()
    """(products, rows of each), where these differ. `m` is then the most."""
    splits_rows: bool = False
    """A few rows of floats are each split into two of integers, so that the Cube takes integer weights as they are."""

    @property
    def groups(self) -> tuple[tuple[int, int], ...]:
        return self.loads or ((self.batch, self.m),)

    @property
    def dequantises(self) -> bool:
        """The weights are narrower than the Cube's operands, so the Vector unit expands them first."""
        return self.dtype.is_float and not self.b.tensor.dtype.is_float and not self.splits_rows


def of_matmul(node: Node, chip: Chip) -> Product:
    a, b, y = node.input(0), node.input(1), node.outputs[0]
    transpose_a, transpose_b = node.attributes["transpose_a"], node.attributes["transpose_b"]
    (m, n), k = y.shape[-2:], a.shape[-2 if transpose_a else -1]
    batch, a_copies, b_copies = (math.prod(x.shape[:-2]) for x in (y, a, b))
    a_bytes, b_bytes, loads = a.nbytes, b.nbytes, group_loads(node) if node.op == "GroupedMatMul" else ()
    if loads:  # only the experts that get rows load their weights
        batch, rows = sum(count for count, _ in loads), sum(count * rows for count, rows in loads)
        a_bytes, b_bytes = a_bytes * min(rows, m) // m, b_bytes * batch // b_copies
        m, a_copies, b_copies = loads[0][1], batch, batch
    elif node.op == "GroupedMatMulGrad":
        k, a_copies, b_copies = ceil_div(k, batch), batch, batch
    elif node.op == "TransposeBatchMatMul":
        batch, m, a_copies = b_copies, y.shape[0], b_copies
    elif b_copies == 1 and not transpose_a and (a.layout.format is Format.ND or m % FRACTAL == 0):
        batch, m, a_copies = 1, batch * m, 1
    sides = (
        _matrix(a, a_bytes, a_copies, (rows / batch if loads else m) * k, not transpose_a, Unit.L0A_BYTE, chip),
        _matrix(b, b_bytes, b_copies, n * k, transpose_b, Unit.L0B_BYTE, chip),
    )
    depth = chip.depth(a.dtype, node.attributes["hf32"])
    splits_rows = a.dtype.is_float and not b.dtype.is_float and m <= FRACTAL and not chip.features.l0c_to_ub
    if splits_rows:  # twice the rows, at twice the depth, take the same Cube steps; the weights are fed narrow
        sides = sides[0], sides[1]._replace(feed_factor=b.dtype.bits / a.dtype.bits)
    return Product(batch, m, n, k, a.dtype, depth, *sides, c0_of(a.dtype), loads=loads, splits_rows=splits_rows)


def of_conv(node: Node, chip: Chip) -> Product:
    """Each image and each pack of groups is one product: output pixels by channels x window."""
    x, w, y = node.input(0), node.input(1), node.outputs[0]
    groups, window = node.attributes["groups"], Window.of(node.attributes, w.shape[2:])
    inputs, outputs, taps = x.shape[1] // groups, y.shape[1] // groups, math.prod(window.kernel)
    dtype = cube_dtype(node)
    c0 = w.layout.c0 or c0_of(dtype)
    packed = packed_groups(groups, inputs, outputs, c0)
    packs, m, n = ceil_div(groups, packed), math.prod(y.shape[2:]), packed * outputs
    depth = chip.depth(dtype, node.attributes["hf32"])
    k = round_up(packed * inputs, c0) * taps
    if chip.cube.weight_stationary:  # the array holds one tap of the window at a time
        k = round_up(packed * inputs, depth) * taps
    strides = (1,) * len(window.kernel) if is_transposed_conv(node) else window.strides
    width, overlap = y.shape[-1], max(0, window.extents[-min(2, len(strides))] - strides[-min(2, len(strides))])
    read_bytes = x.nbytes
    if len(strides) > 1 and window.extents[-2] < strides[-2]:  # rows that no window sees are not loaded
        read_bytes = ceil_div(read_bytes * window.extents[-2], strides[-2])
    plain = read_bytes / (x.shape[0] * packs * m * k)
    pixel_bytes = x.dtype.nbytes(x.layout.c0 or 1) * math.prod(x.shape[2:]) / m

    pixels = m

    def density(rows: int) -> float:
        if rows >= pixels:
            return plain
        lines = max(rows / width, 1) if len(strides) > 1 else rows
        return plain * (1 + overlap / (lines * strides[-min(2, len(strides))]))

    unit = Unit.IM2COL_BYTE if taps > 1 or strides[-1] > 1 else Unit.L0A_BYTE
    a = Side(x, read_bytes, x.shape[0] * packs, density, lambda rows, _: math.ceil(rows * pixel_bytes))
    a = a._replace(feed_unit=unit, feed_factor=min(strides[-1] * min(2, window.dilations[-1]), 8))
    filter_density = max(w.nbytes / (packs * n * k), w.dtype.bits / 8)
    b = Side(w, w.nbytes, packs, lambda _: filter_density, lambda rows, _: rows * BLOCK_BYTES, feed_unit=Unit.L0B_BYTE)
    batch, pixels_per_byte = x.shape[0] * packs, 0 if dtype is x.dtype else 1 / x.shape[1]
    if chip.cube.weight_stationary:  # every image streams past the weights that the array holds
        batch, m, a = packs, x.shape[0] * m, a._replace(copies=packs)
    return Product(batch, m, n, k, dtype, depth, a, b, c0_of(dtype), pixels_per_byte)


def _matrix(x: Tensor, read_bytes: int, copies: int, elements: float, k_last: bool, feed: Unit, chip: Chip) -> Side:
    density = read_bytes / (copies * elements)

    def burst(rows: int, depth: int) -> int:
        inner, outer = (depth, rows) if k_last else (rows, depth)
        if x.layout.format is not Format.ND:
            whole = outer >= x.shape[-2]
            return x.dtype.nbytes(round_up(outer, FRACTAL) * (inner if whole else x.layout.c0))
        if not chip.features.nd_to_nz:
            return min(BLOCK_BYTES, x.dtype.nbytes(inner))
        in_one_bank = x.dtype.nbytes(x.shape[-1]) % chip.timing.l2_bank_period_bytes == 0  # each row takes two turns
        return ceil_div(x.dtype.nbytes(inner), 1 + in_one_bank)

    aligned = x.layout.format is not Format.ND or x.dtype.nbytes(x.shape[-1]) % BLOCK_BYTES == 0
    return Side(x, read_bytes, copies, lambda _: density, burst, aligned, feed)
