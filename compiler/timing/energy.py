"""A second price list, in joules, over the same amounts of work. No figure here was ever checked on a chip."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from compiler.ir.program import TileProgram, Unit
from compiler.ir.ranks import Group
from compiler.target import Chip
from compiler.target.system import System
from compiler.timing.collectives.prices import DRAM_BYTES_PER_LINK_BYTE
from compiler.timing.totals import totals

CAUSES = ("cube", "vector", "buffers", "l2", "dram", "link")
"""Of the energy that work takes, above what an idle chip draws."""
Joules = Mapping[str, float]

_FEEDS = (Unit.L0A_BYTE, Unit.L0B_BYTE, Unit.IM2COL_BYTE)
_REPEATS = tuple(unit for unit in Unit if unit.endswith("_repeat"))
_WORD_BYTES = 4


def of_kernel(program: TileProgram, dram_bytes: float, l2_bytes: float, chip: Chip) -> Joules:
    (loaded, stored, work), prices = totals(program, chip.vectors_per_cube), chip.energy
    fed_bytes = sum(work[unit] for unit in _FEEDS) + _WORD_BYTES * work[Unit.L0C_ELEMENT]
    words = sum(work[unit] for unit in _REPEATS) * chip.core.vector_bytes_per_cycle / _WORD_BYTES
    picojoules = {
        "cube": work[Unit.CUBE_STEP] * chip.macs_per_step() * prices.mac_pj,
        "vector": words * prices.vector_pj,
        "buffers": fed_bytes * prices.l0_byte_pj + (loaded.total() + stored.total()) * prices.l1_byte_pj,
        "l2": (l2_bytes if chip.has_cache else max(0.0, l2_bytes - dram_bytes)) * prices.l2_byte_pj,
        "dram": dram_bytes * prices.dram_byte_pj,
    }
    return {cause: 1e-12 * prices.scale * own for cause, own in picojoules.items()}


def of_collective(link_bytes: float, group: Group, chip: Chip, system: System) -> Joules:
    is_near = system.distance(group[0], group[-1]) in ("package", "server")
    link_pj = system.energy.link_byte_pj if is_near else system.energy.network_byte_pj
    dram_pj = DRAM_BYTES_PER_LINK_BYTE * chip.energy.dram_byte_pj * chip.energy.scale
    return {"link": 1e-12 * link_bytes * link_pj, "dram": 1e-12 * link_bytes * dram_pj}


def summed(parts: Iterable[tuple[Joules, float]]) -> Joules:
    """Each so many times."""
    total = defaultdict[str, float](float)
    for joules, times in parts:
        for cause, own in joules.items():
            total[cause] += times * own
    return dict(total)
