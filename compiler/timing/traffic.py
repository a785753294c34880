"""From what L2 holds for a kernel to what it asks of DRAM."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from compiler.ir.program import TileProgram, Transfer, instructions
from compiler.target import Chip
from compiler.timing.bandwidth import DRAM, capacities
from compiler.timing.l2 import Residency
from compiler.timing.prices import dram_cost
from compiler.timing.totals import totals


class Traffic(NamedTuple):
    """A kernel's dealings with DRAM, spread evenly over its transfers."""

    miss_shares: tuple[float, ...]
    """For each operand, the share of all its loaded bytes that come from DRAM."""
    write_back_share: float = 0.0
    """Bytes written back for each byte that is missed or stored."""
    dram_bytes: float = 0.0
    l2_bytes: float = 0.0
    bursts_per_byte: float = 0.0
    turning_share: float = 0.0
    """The lesser of DRAM's reads and writes, as a share of both."""

    @staticmethod
    def of(program: TileProgram, residency: Residency, chip: Chip) -> Traffic:
        loaded, stored, _ = totals(program, chip.vectors_per_cube)
        shares, missed = [], 0.0
        for operand, (access, hits) in enumerate(zip(program.accesses, residency.hit_shares)):
            misses = access.read_bytes * (1 - hits) + access.uncached_bytes
            for nbytes, distance in access.rereads:
                misses += nbytes * (1 - chip.l2_surviving_share(distance))
            shares.append(min(1.0, misses / loaded[operand]) if loaded[operand] else 0.0)
            missed += shares[-1] * loaded[operand]
        allocated = missed + stored.total()
        written = residency.write_back_bytes if allocated else 0.0
        return Traffic(
            tuple(shares),
            written / (allocated or 1),
            missed + written,
            loaded.total() + stored.total(),
            _bursts_per_byte(program) if missed + written else 0.0,
            min(missed, written) / (missed + written or 1),
        )

    def cost(self, chip: Chip) -> float:
        """The bytes' worth of DRAM's time that each of its DRAM bytes takes."""
        return float(dram_cost(self.bursts_per_byte, self.turning_share, chip))

    def dram_us(self, chip: Chip) -> float:
        """For how long it would keep DRAM full."""
        return self.dram_bytes * self.cost(chip) / capacities(chip)[DRAM]


@lru_cache(maxsize=4096)
def _bursts_per_byte(program: TileProgram) -> float:
    """Over its operands; the workspace stays in L2."""
    bursts = nbytes = 0.0
    for blocks in (blocks for phase in program.phases for blocks in phase.blocks):
        for instruction, times in instructions(blocks.body, blocks.count):
            for part in instruction.parts if isinstance(instruction, Transfer) else ():
                if part.nbytes and part.operand < len(program.accesses) - 1:
                    nbytes += times * part.nbytes
                    bursts += times * part.dram_bursts
    return bursts / (nbytes or 1)
