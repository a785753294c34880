"""Choosing a product's tiling: of those that fit the buffers, the one that the estimate finds the quickest."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from compiler.ir import ceil_div, round_up
from compiler.ir.layout import FRACTAL
from compiler.ir.program import Part, Pipe, Transfer, Unit
from compiler.kernels.cube.product import Product, Side
from compiler.kernels.emit import even_size, too_small
from compiler.target import Chip
from compiler.timing.bandwidth import capacities
from compiler.timing.prices import Charge, Start, charges, dram_cost, load_latency_us, price_list, start_us

ACCUMULATOR_BYTES = 4
MOST_TRIED = 6
"""Tilings whose programs are written and estimated."""
WORTH_TRYING = 0.02
"""The share of the time that a tiling must stand to save."""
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


def choose(product: Product, chip: Chip, cores: int, whole_rows: bool, time_us: Callable[[Tiling], float]) -> Tiling:
    """Tilings are tried in the order of their bounds, until none can win. `whole_rows` keeps all of N in one tile."""
    best, best_us, unseen_us = None, math.inf, 0.0
    for least_us, tiling in sorted(_candidates(product, chip, cores, whole_rows))[:MOST_TRIED]:
        if least_us + unseen_us / 2 > best_us * (1 - WORTH_TRYING):  # what bounds leave out is much the same for all
            break
        if (estimate_us := time_us(tiling)) < best_us:
            best, best_us, unseen_us = tiling, estimate_us, max(0.0, estimate_us - least_us)
    if best is None:
        n = round_up(product.n, FRACTAL) if whole_rows else FRACTAL
        operand = product.dtype.nbytes(2 * product.k_multiple)
        needs = {"l0c_bytes": FRACTAL * n * ACCUMULATOR_BYTES, "l0a_bytes": FRACTAL * operand, "l0b_bytes": n * operand}
        for key, needed in needs.items():
            if needed > getattr(chip.core, key):
                raise too_small(chip, key, needed)
        raise too_small(chip, "l1_bytes", (FRACTAL + n) * operand)
    return best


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


class _Load(NamedTuple):
    """In cycles: one operand's part of a tile at a core's port and at L2, and all of it at DRAM."""

    port: float
    l2: float
    dram: float


@lru_cache(maxsize=4096)
def _byte_cycles(burst_bytes: int, aligned: bool, chip: Chip) -> _Load:
    """For each byte of a long load in such bursts."""
    prices, (l2, dram, *_), part = price_list(chip), capacities(chip), Part(0, 2**30, max(1, burst_bytes), aligned)
    port = sum([prices[charge] * amount for charge, amount in charges(Transfer(Pipe.MTE2, (part,)), Charge.L1_BYTE)])
    dram_us = dram_cost(part.dram_bursts / part.nbytes, 0, chip) / dram
    return _Load(port / part.nbytes, part.moved_bytes / part.nbytes / l2 * chip.clock_mhz, dram_us * chip.clock_mhz)


def _least_us(product: Product, tiling: Tiling, reuse: int, cores: int, chip: Chip) -> float:
    """The busiest pipe's time at list prices, with the start and what cannot overlap. Like the estimate that it
    screens for, it is the geometric mean of a warm and a cold L2. `reuse` tiles share the resident operand."""
    (m, n, k_l0, k_l1, resident, _), k, prices = tiling, product.k, price_list(chip)
    tiles = product.batch * ceil_div(product.m, m) * ceil_div(product.n, n)
    waves, used, steps = ceil_div(tiles, cores), min(tiles, cores), ceil_div(k, k_l0)
    load = l2 = dram = first = 0.0
    feed = 2 * steps * prices[Unit.MTE1_ISSUE]
    for name, side, size, rows in (("a", product.a, m, min(m, product.m)), ("b", product.b, n, min(n, product.n))):
        each, nbytes = (
            _byte_cycles(side.burst(rows, min(k_l1, k)), side.aligned, chip),
            tiling.tile_bytes(side, rows, k),
        )
        loaded = nbytes * (ceil_div(waves, reuse) if name == resident else waves)
        load, l2, dram = (
            load + loaded * each.port,
            l2 + loaded * each.l2 * tiles / waves,
            dram + side.read_bytes * each.dram,
        )
        first += nbytes * each.port * min(1, k_l1 / k)
        feed += size * k * product.dtype.bits / 8 * side.feed_factor * prices[side.feed_unit]
    cube = m * n * ceil_div(k, product.depth) / 256 * prices[Unit.CUBE_STEP] + steps * prices[Unit.CUBE_ISSUE]
    drain = m * n * prices[Unit.L0C_ELEMENT]
    store = max(drain, 2 * m * n * prices[Charge.STORE_BYTE])
    cube += 0 if chip.features.fixpipe or 2 * m * n * ACCUMULATOR_BYTES <= chip.core.l0c_bytes else drain
    pace, latency = max(cube, feed), load_latency_us(0, chip) * chip.clock_mhz
    warm = max(
        first + pace + (waves - 1) * max(pace, store),
        max(load, l2) + pace * min(1, k_l1 / k),
        (load + waves * (pace + store + ceil_div(k, k_l1) * latency)) / 2,  # a buffer has two slots
    )
    missing = (product.a.read_bytes + product.b.read_bytes) / used * prices[Charge.L1_MISSED_BYTE]
    ends = start_us(Start(used, True), chip) * chip.clock_mhz + latency + store + min(cube, feed) / steps
    return math.sqrt((ends + warm) * (ends + max(warm, load + missing, dram))) / chip.clock_mhz


def _candidates(product: Product, chip: Chip, cores: int, whole_rows: bool) -> Iterator[tuple[float, Tiling]]:
    """Each that fits, with the least time that the price list allows it."""
    core, width, multiple = chip.core, product.dtype.bits / 8, product.k_multiple
    a, b, k = product.a, product.b, round_up(product.k, multiple)
    accumulators = core.l0c_bytes // ACCUMULATOR_BYTES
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
            a_reuse = min(waves, n_tiles * product.batch // a.copies) if 2 * a_bytes * k <= core.l1_bytes else 1
            b_reuse = min(waves, m_tiles * product.batch // b.copies) if 2 * b_bytes * k <= core.l1_bytes else 1
            if len(product.loads) > 1:  # tiles of unequal groups come in no order that would share a panel
                a_reuse = b_reuse = 1
            _, resident = min(
                (a_bytes + b_bytes, ""), (a_bytes / a_reuse + b_bytes, "a"), (a_bytes + b_bytes / b_reuse, "b")
            )
            spare = core.l1_bytes - k * {"": 0, "a": a_bytes, "b": b_bytes}[resident]
            k_most = int(spare / (2 * (a_bytes + b_bytes))) // multiple * multiple
            if not k_most:
                continue
            k_l0 = even_size(k, min(k_l0, k_most), multiple)
            k_l1 = even_size(k, min(k_most // k_l0, max(4, 256 // k_l0)) * k_l0, k_l0)
            tiling = Tiling(m, n, k_l0, k_l1, resident, strip)
            yield _least_us(product, tiling, a_reuse if resident == "a" else b_reuse, cores, chip), tiling
