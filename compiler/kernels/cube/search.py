"""Choosing a product's tiling. Bounds from the price list screen them all, and the estimate decides among the best."""

import math
from collections.abc import Callable
from functools import lru_cache

from compiler.ir import ceil_div
from compiler.ir.program import Part, Pipe, Transfer, Unit
from compiler.kernels.cube.array import cube_steps, loading_cycles
from compiler.kernels.cube.product import Product
from compiler.kernels.cube.tiling import ACCUMULATOR_BYTES, Tiling, no_tile_fits, tile_shapes, tiling_of
from compiler.target import Chip
from compiler.timing.bandwidth import capacities
from compiler.timing.prices import Charge, Start, charges, dram_cost, load_latency_us, price_list, start_us

MOST_TRIED = 6
"""Tilings whose programs are written and estimated."""
WORTH_TRYING = 0.02
"""The share of the time that a tiling must stand to save."""
FAR_BEHIND = 1.25
"""A tiling whose bound is this many times another's has no chance."""


def choose(product: Product, chip: Chip, cores: int, whole_rows: bool, time_us: Callable[[Tiling], float]) -> Tiling:
    """Tilings are tried in the order of their bounds, until none can win. `whole_rows` keeps all of N in one tile."""
    bounds, limit_us, screened = _Bounds(product, cores, chip), math.inf, []
    shapes = tile_shapes(product, chip, cores, whole_rows)
    for least_us, m, n in sorted((bounds.arithmetic_us(m, n), m, n) for m, n in shapes):
        if least_us < limit_us and (found := tiling_of(product, m, n, chip, cores)):
            screened.append((bounds.least_us(*found), found[0]))
            limit_us = min(limit_us, FAR_BEHIND * screened[-1][0])
    if not screened:
        raise no_tile_fits(product, chip, whole_rows)
    screened = sorted(each for each in screened if each[0] < limit_us)[:MOST_TRIED]
    best, best_us, unseen_us = screened[0][1], math.inf, 0.0
    for least_us, tiling in screened if screened[1:] else ():
        if least_us + unseen_us / 2 > best_us * (1 - WORTH_TRYING):  # what bounds leave out is much the same for all
            break
        if (estimate_us := time_us(tiling)) < best_us:
            best, best_us, unseen_us = tiling, estimate_us, max(0.0, estimate_us - least_us)
    return best


class _Bounds:
    """The least time that the price list allows. Times are in cycles until they are returned."""

    def __init__(self, product: Product, cores: int, chip: Chip) -> None:
        self.product, self.cores, self.chip, self.prices = product, cores, chip, price_list(chip)
        k_bytes = product.k * product.dtype.bits / 8
        self._row, self._column = (k_bytes * x.feed_factor * self.prices[x.feed_unit] for x in (product.a, product.b))
        self._latency = load_latency_us(0, chip) * chip.clock_mhz

    def _cube(self, m: int, n: int) -> float:
        sizes = m, n, self.product.k, self.product.depth
        return cube_steps(*sizes, self.chip) * self.prices[Unit.CUBE_STEP] + loading_cycles(*sizes, self.chip)

    def arithmetic_us(self, m: int, n: int) -> float:
        """The start, and the Cube or its feed, whichever is busier."""
        tiles = self.product.batch * ceil_div(self.product.m, m) * ceil_div(self.product.n, n)
        cycles = ceil_div(tiles, self.cores) * max(self._cube(m, n), m * self._row + n * self._column)
        return start_us(Start(min(tiles, self.cores), True), self.chip) + cycles / self.chip.clock_mhz

    def least_us(self, tiling: Tiling, reuse: int) -> float:
        """With loads and stores, as the geometric mean of a warm and a cold L2."""
        product, chip, prices, (m, n, k_l0, k_l1, resident, _) = self.product, self.chip, self.prices, tiling
        tiles, k = product.batch * ceil_div(product.m, m) * ceil_div(product.n, n), product.k
        waves, used, steps = ceil_div(tiles, self.cores), min(tiles, self.cores), ceil_div(k, k_l0)
        trip = min(1, k_l1 / k)
        load = l2 = dram = first_load = 0.0
        for name, side, rows in (("a", product.a, min(m, product.m)), ("b", product.b, min(n, product.n))):
            at_port, at_l2, at_dram = _byte_cycles(side.burst(rows, min(k_l1, k)), side.aligned, chip)
            nbytes, loads = tiling.tile_bytes(side, rows, k), ceil_div(waves, reuse) if name == resident else waves
            first_load += nbytes * trip * at_port
            load += nbytes * loads * at_port
            l2 += nbytes * loads * tiles / waves * at_l2
            dram += (side.read_bytes if chip.has_cache else nbytes * loads * tiles / waves) * at_dram
        drain = m * n * prices[Unit.L0C_ELEMENT]
        store = max(drain, 2 * m * n * prices[Charge.STORE_BYTE])
        feed = m * self._row + n * self._column + 2 * steps * prices[Unit.MTE1_ISSUE]
        cube = self._cube(m, n) + steps * prices[Unit.CUBE_ISSUE]
        cube += 0 if chip.features.fixpipe or 2 * m * n * ACCUMULATOR_BYTES <= chip.core.l0c_bytes else drain
        pace = max(cube, feed)
        warm = max(
            first_load + pace + (waves - 1) * max(pace, store),
            max(load, l2) + pace * trip,
            (load + waves * (pace + store + ceil_div(k, k_l1) * self._latency)) / 2,  # a buffer has two slots
        )
        missing = (product.a.read_bytes + product.b.read_bytes) / used * prices[Charge.L1_MISSED_BYTE]
        ends = start_us(Start(used, True), chip) * chip.clock_mhz + self._latency + store + min(cube, feed) / steps
        cold = max(warm, load + missing, dram)
        return math.sqrt((ends + (warm if chip.has_cache else cold)) * (ends + cold)) / chip.clock_mhz


@lru_cache(maxsize=4096)
def _byte_cycles(burst_bytes: int, aligned: bool, chip: Chip) -> tuple[float, float, float]:
    """At a core's port, at L2 and at DRAM, for each byte of a long load in such bursts."""
    prices, (l2, dram, *_), part = price_list(chip), capacities(chip), Part(0, 2**30, max(1, burst_bytes), aligned)
    port = sum([prices[charge] * amount for charge, amount in charges(Transfer(Pipe.MTE2, (part,)), Charge.L1_BYTE)])
    dram_us = dram_cost(part.dram_bursts / part.nbytes, 0, chip) / dram
    return port / part.nbytes, part.moved_bytes / part.nbytes / l2 * chip.clock_mhz, dram_us * chip.clock_mhz
