"""Timing a row whose attributes say what L2 did for it, as those of an exported run do."""

import math

from compiler.errors import UnsupportedError
from compiler.kernels import Lowering
from compiler.timing.l2 import Residency
from compiler.timing.traffic import Traffic
from npusim.device.timer import rehearse
from npusim.silicon.profiles import Row
from npusim.silicon.replay.bench import Bench, Measured
from npusim.silicon.replay.draft import DRAM_BYTES, HIT_SHARES
from npusim.silicon.replay.order import Launch
from npusim.silicon.replay.rebuild import Rebuilt


def measure(bench: Bench, rebuilt: Rebuilt, row: Row) -> Measured:
    if not (launch := stated_launch(bench.lowering, rebuilt, row)):
        return bench.measure(rebuilt.subgraphs, row.cache, row.timer)
    rehearsal = rehearse(*launch, bench.chip)
    return Measured(rehearsal.duration_us, rehearsal.stats.pipe_us, [bench.lowering.lower(rebuilt.subgraphs[0])])


def stated_launch(lowering: Lowering, rebuilt: Rebuilt, row: Row) -> Launch | None:
    """DRAM traffic that the misses do not explain is written back. No profiler ran, so none adds to its time."""
    attributes = row.attributes
    if HIT_SHARES not in attributes or len(rebuilt.subgraphs) != 1:
        return None
    shares, dram_bytes = attributes[HIT_SHARES], attributes.get(DRAM_BYTES, 0)
    if not isinstance(shares, list) or len(shares) != len(row.inputs) or not all(_is_within(x, 1) for x in shares):
        raise UnsupportedError(f"its {HIT_SHARES} must list a number from 0 to 1 for each input")
    if not _is_within(dram_bytes, 2**63):
        raise UnsupportedError(f"its {DRAM_BYTES} must be a number of bytes")
    (subgraph,) = rebuilt.subgraphs
    kernel, usual = lowering.lower(subgraph), math.fsum(shares) / max(1, len(shares))
    hits = [shares[rebuilt.positions[x]] if x in rebuilt.positions else usual for x in subgraph.inputs]
    residency = Residency((*hits, *[0.0] * (len(kernel.program.accesses) - len(hits))), 0.0)
    written_back = max(0.0, dram_bytes - Traffic.of(kernel.program, residency, lowering.chip).dram_bytes)
    return kernel.program, residency._replace(write_back_bytes=written_back)


def _is_within(value: object, most: float) -> bool:
    return isinstance(value, int | float) and 0 <= value <= most
