"""The tilings of a product that fit a core's buffers."""

import math
from typing import NamedTuple

from compiler.errors import ChipError
from compiler.ir import ceil_div, round_up
from compiler.ir.layout import FRACTAL
from compiler.kernels.cube.product import Product, Side
from compiler.kernels.emit import even_size, too_small
from compiler.target import Chip

ACCUMULATOR_BYTES = 4
_POWERS = (16, 32, 64, 128, 256, 512, 1024)
STRIP_TILES = 4
"""A convolution's L1 strip spans up to this many tiles, which share its halo."""


class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    """Depth of one trip through L0A and L0B."""
    k_l1: int
    """Depth of one load into L1."""
    resident: str = ""
    """"a" or "b" if that operand's whole depth stays in L1 while tiles of the other pass."""
    strip: int = 1

    def tile_bytes(self, side: Side, rows: int, depth: int) -> float:
        return side.density(rows * self.strip) * rows * depth

    def __str__(self) -> str:
        kept = f", {self.resident.upper()} stays in L1" if self.resident else ""
        return f"m{self.m} n{self.n} k{self.k}, L1 k{self.k_l1}{kept}"


def no_tile_fits(product: Product, chip: Chip, whole_rows: bool) -> ChipError:
    n = round_up(product.n, FRACTAL) if whole_rows else FRACTAL
    operand = product.dtype.nbytes(2 * product.k_multiple)
    needs = {"l0c_bytes": FRACTAL * n * ACCUMULATOR_BYTES, "l0a_bytes": FRACTAL * operand, "l0b_bytes": n * operand}
    for key, needed in needs.items():
        if needed > getattr(chip.core, key):
            return too_small(chip, key, needed)
    return too_small(chip, "l1_bytes", (FRACTAL + n) * operand)


def l1_element_bytes(product: Product, tiling_rows: int) -> tuple[float, float]:
    """Bytes that an element of each operand takes in L1."""
    width = product.dtype.bits / 8
    return min(product.a.density(tiling_rows), 4 * width), width


def _sizes(total: int, largest: int, cores: int, side: int) -> list[int]:
    """Powers of two, and the sizes that cut `total` evenly among the cores or a part of them.

    They are whole fractals, and some also fill this `side` of the array.
    """
    padded, wanted = round_up(total, FRACTAL), set[int]()
    for multiple in {FRACTAL, math.lcm(FRACTAL, side)}:
        wanted |= {even_size(padded, round_up(size, multiple), multiple) for size in _POWERS}
        wanted |= {round_up(ceil_div(total, parts), multiple) for parts in (cores, 2 * cores, ceil_div(cores, 2))}
    return sorted({min(size, padded) for size in wanted if min(size, padded) <= largest})


def tile_shapes(product: Product, chip: Chip, cores: int, whole_rows: bool) -> list[tuple[int, int]]:
    """The M and N of the tiles that are worth a look and fit L0C."""
    accumulators = chip.core.l0c_bytes // ACCUMULATOR_BYTES
    largest = accumulators // FRACTAL
    m_sizes = _sizes(product.m, largest, cores, chip.cube.rows)
    n_sizes = [round_up(product.n, FRACTAL)] if whole_rows else _sizes(product.n, largest, cores, chip.cube.columns)
    return [(m, n) for m in m_sizes for n in n_sizes if m * n <= accumulators]


def tiling_of(product: Product, m: int, n: int, chip: Chip, cores: int) -> tuple[Tiling, int] | None:
    """With the depths that L0A, L0B and L1 allow, if any; and how many tiles in a row share the resident operand."""
    core, width, multiple = chip.core, product.dtype.bits / 8, product.k_multiple
    k, m_tiles, n_tiles = round_up(product.k, multiple), ceil_div(product.m, m), ceil_div(product.n, n)
    waves = ceil_div(product.batch * m_tiles * n_tiles, cores)
    strip = min(STRIP_TILES, waves, m_tiles)
    a_element, b_element = l1_element_bytes(product, m * strip)
    a_bytes, b_bytes = m * a_element, n * b_element  # for each unit of K
    # An operand can stay if its whole depth fits in half of L1. Tiles of unequal groups come in no order to share it.
    room = core.l1_bytes / (2 * k) * (len(product.loads) < 2)
    a_reuse = min(waves, n_tiles * product.batch // product.a.copies) if a_bytes <= room else 1
    b_reuse = min(waves, m_tiles * product.batch // product.b.copies) if b_bytes <= room else 1
    _, resident, reuse, kept_bytes = min(
        (a_bytes + b_bytes, "", 1, 0.0),
        (a_bytes / a_reuse + b_bytes, "a", a_reuse, a_bytes),
        (a_bytes + b_bytes / b_reuse, "b", b_reuse, b_bytes),
    )
    k_most = int((core.l1_bytes - k * kept_bytes) / (2 * (a_bytes + b_bytes))) // multiple * multiple
    k_l0 = min(k, k_most, int(min(core.l0a_bytes / m, core.l0b_bytes / n) / (2 * width)) // multiple * multiple)
    if not k_l0:
        return None
    if (filling := math.lcm(multiple, product.depth)) <= k_l0 < k:  # each trip should fill the array's depth
        k_l0, multiple = k_l0 // filling * filling, filling
    k_l0 = even_size(k, k_l0, multiple)
    k_l1 = even_size(k, min(k_most // k_l0, max(4, 256 // k_l0)) * k_l0, k_l0)
    return Tiling(m, n, k_l0, k_l1, resident, strip), reuse
