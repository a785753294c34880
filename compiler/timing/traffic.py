"""From what L2 holds for a kernel to what it asks of DRAM."""

from __future__ import annotations

from typing import NamedTuple

from compiler.ir.program import Phase, TileProgram
from compiler.target import Chip
from compiler.timing.amounts import NAMES, Amounts, summed
from compiler.timing.bandwidth import DRAM, capacities
from compiler.timing.l2 import Residency
from compiler.timing.prices import MISS_CHARGES, dram_cost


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
        phases = [summed(phase, chip.vectors_per_cube) for phase in program.phases]
        shares, missed, l2_bytes, stored_bytes, bursts, bursting_bytes = [], 0.0, 0.0, 0.0, 0.0, 0.0
        written = residency.write_back_bytes if chip.has_cache else 0.0
        for operand, (access, hits) in enumerate(zip(program.accesses, residency.hit_shares)):
            loaded = stored = 0.0
            for phase in phases:
                loaded, stored = loaded + phase.loaded.get(operand, 0), stored + phase.stored.get(operand, 0)
            misses = access.read_bytes * (1 - hits) + access.uncached_bytes
            for nbytes, distance in access.rereads:
                misses += nbytes * (1 - chip.l2_surviving_share(distance))
            if not chip.has_cache:
                misses, written = loaded * (1 - hits), written + stored * (1 - hits)
            shares.append(min(1.0, misses / loaded) if loaded else 0.0)
            missed, stored_bytes = missed + shares[-1] * loaded, stored_bytes + stored
            l2_bytes += loaded + stored
            if operand < len(program.accesses) - 1:  # the workspace stays in L2
                bursts, bursting_bytes = bursts + sum([phase.bursts.get(operand, 0) for phase in phases]), l2_bytes
        written = written if missed + stored_bytes else 0.0
        return Traffic(
            tuple(shares),
            written / (missed + stored_bytes or 1),
            missed + written,
            l2_bytes if chip.l2.size_bytes else 0.0,
            bursts / (bursting_bytes or 1),
            min(missed, written) / (missed + written or 1),
        )

    def cost(self, chip: Chip) -> float:
        """The bytes' worth of DRAM's time that each of its DRAM bytes takes."""
        return float(dram_cost(self.bursts_per_byte, self.turning_share, chip))

    def dram_us(self, chip: Chip) -> float:
        """For how long it would keep DRAM full."""
        return self.dram_bytes * self.cost(chip) / capacities(chip)[DRAM]


def amounts_of(phase: Phase, traffic: Traffic, vectors_per_cube: int) -> list[Amounts]:
    """One table for each class of equal cores."""
    classes, loaded, stored, _ = summed(phase, vectors_per_cube)
    if not traffic.dram_bytes:
        return [each.amounts for each in classes]
    missed_bytes = sum([nbytes * traffic.miss_shares[operand] for operand, nbytes in loaded.items()])
    of_dram = {
        "dram_load_bytes": missed_bytes * (1 + traffic.write_back_share),
        "dram_store_bytes": sum(stored.values()) * traffic.write_back_share,
        "bursts_per_byte": traffic.bursts_per_byte,
        "turning_share": traffic.turning_share,
    }
    tables = []
    for each in classes:
        amounts, all_bytes = each.amounts | of_dram, sum(each.loaded.values())
        for (pipe, route, operand), nbytes in each.loaded.items():
            if missed := nbytes * traffic.miss_shares[operand]:
                name = NAMES[pipe][MISS_CHARGES[route]]
                amounts[name] = amounts.get(name, 0.0) + missed
                amounts["miss_share"] += missed / all_bytes
        if each.fullest and amounts["miss_share"]:
            missed = sum([nbytes * traffic.miss_shares[operand] for operand, nbytes in each.fullest.items()])
            amounts["fullest_miss_share"] = missed / (amounts["miss_share"] * all_bytes)
        tables.append(amounts)
    return tables
