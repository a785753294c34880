"""Choosing a product's tiles from buffer sizes and nominal rates. Nothing here reads a fitted parameter."""

from collections.abc import Iterator
from typing import NamedTuple

from compiler.ir import ceil_div, round_up
from compiler.ir.layout import FRACTAL
from compiler.kernels.cube.product import Product, Side
from compiler.kernels.emit import even_size, too_small
from compiler.target import Chip

ACCUMULATOR_BYTES = 4
STEP_OVERHEAD_CYCLES = 40
TILE_OVERHEAD_CYCLES = 300
BURST_OVERHEAD_BYTES = 64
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


def choose(product: Product, chip: Chip, cores: int, whole_rows: bool) -> Tiling:
    """The tiling with the fewest nominal cycles. `whole_rows` keeps all of N in one tile."""
    best = min(_candidates(product, chip, cores, whole_rows), default=None)
    if best is None:
        n = round_up(product.n, FRACTAL) if whole_rows else FRACTAL
        operand = product.dtype.nbytes(2 * product.k_multiple)
        needs = {"l0c_bytes": FRACTAL * n * ACCUMULATOR_BYTES, "l0a_bytes": FRACTAL * operand, "l0b_bytes": n * operand}
        for key, needed in needs.items():
            if needed > getattr(chip.core, key):
                raise too_small(chip, key, needed)
        raise too_small(chip, "l1_bytes", (FRACTAL + n) * operand)
    return best[1]


def l1_element_bytes(product: Product, tiling_rows: int) -> tuple[float, float]:
    """Bytes that an element of each operand takes in L1."""
    width = product.dtype.bits / 8
    return min(product.a.density(tiling_rows), 4 * width), width


def _sizes(total: int, largest: int, cores: int) -> list[int]:
    """Powers of two, and the sizes that cut `total` evenly among the cores or a part of them."""
    padded = round_up(total, FRACTAL)
    wanted = {even_size(padded, size, FRACTAL) for size in (16, 32, 64, 128, 256, 512, 1024)}
    wanted |= {round_up(ceil_div(total, parts), FRACTAL) for parts in (cores, 2 * cores, ceil_div(cores, 2))}
    return sorted(size for size in wanted if size <= largest)


def _candidates(product: Product, chip: Chip, cores: int, whole_rows: bool) -> Iterator[tuple[float, Tiling]]:
    core, width, multiple = chip.core, product.dtype.bits / 8, product.k_multiple
    k = round_up(product.k, multiple)
    accumulators = core.l0c_bytes // ACCUMULATOR_BYTES
    port = min(core.cube_port_bytes_per_cycle, chip.l2.bandwidth_gb_s * 1000 / chip.clock_mhz / chip.cores.cube)
    feed_a = width * product.a.feed_factor / core.l0a_bytes_per_cycle
    feed_b = width / core.l0b_bytes_per_cycle
    n_sizes = [round_up(product.n, FRACTAL)] if whole_rows else _sizes(product.n, accumulators // FRACTAL, cores)
    for m in _sizes(product.m, accumulators // FRACTAL, cores):
        m_tiles = ceil_div(product.m, m)
        for n in n_sizes:
            k_l0 = min(k, int(min(core.l0a_bytes / m, core.l0b_bytes / n) / (2 * width)) // multiple * multiple)
            if m * n > accumulators or not k_l0:
                continue
            n_tiles = ceil_div(product.n, n)
            waves = ceil_div(product.batch * m_tiles * n_tiles, cores)
            strip = min(STRIP_TILES, waves, m_tiles)
            a_element, b_element = l1_element_bytes(product, m * strip)
            a_bytes, b_bytes = m * a_element, n * b_element  # for each unit of K
            # How many tiles in a row can reuse each operand, if its whole depth fits in half of L1.
            a_reuse = min(waves, n_tiles * product.batch // product.a.copies) if 2 * a_bytes * k <= core.l1_bytes else 1
            b_reuse = min(waves, m_tiles * product.batch // product.b.copies) if 2 * b_bytes * k <= core.l1_bytes else 1
            loaded, resident = min(
                (a_bytes + b_bytes, ""), (a_bytes / a_reuse + b_bytes, "a"), (a_bytes + b_bytes / b_reuse, "b")
            )
            spare = core.l1_bytes - k * {"": 0, "a": a_bytes, "b": b_bytes}[resident]
            k_most = int(spare / (2 * (a_bytes + b_bytes))) // multiple * multiple
            if not k_most:
                continue
            k_l0 = even_size(k, min(k_l0, k_most), multiple)
            k_l1 = even_size(k, min(k_most // k_l0, max(4, 256 // k_l0)) * k_l0, k_l0)
            loaded *= 1 + BURST_OVERHEAD_BYTES / max(product.a.burst(m, k_l1), product.b.burst(n, k_l1))
            steps = ceil_div(k, k_l0)
            cube = m * n * k / (256 * product.depth) + steps * STEP_OVERHEAD_CYCLES / 2
            feed = k * (m * feed_a + n * feed_b) + steps * STEP_OVERHEAD_CYCLES
            drain = m * n / core.l0c_elements_per_cycle
            store = max(drain, 2 * m * n / core.store_port_bytes_per_cycle)
            overlaps = chip.features.fixpipe or 2 * m * n <= accumulators
            pace = max(cube + (0 if overlaps else drain), feed, store, loaded * k / port) + TILE_OVERHEAD_CYCLES
            # Moving less breaks ties, since the rates above are the best case.
            cycles = waves * (pace + 0.1 * loaded * k / port) + (a_bytes + b_bytes) * k_l1 / port + store
            yield cycles, Tiling(m, n, k_l0, k_l1, resident, strip)
