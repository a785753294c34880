"""Kernels run alone, each on a clock of its own. The fast fidelity plays such a rehearsal back as a flow."""

from functools import lru_cache
from typing import NamedTuple

import simpy

from compiler.ir.program import TileProgram
from compiler.target import Chip
from compiler.timing.l2 import Residency
from npusim.device.execution import Fidelity, KernelRun
from npusim.device.fabric import Fabric
from npusim.device.timeline import KernelStats


class Rehearsal(NamedTuple):
    duration_us: float
    stats: KernelStats
    dram_cost: float
    events: int


def rehearse(
    program: TileProgram, residency: Residency, chip: Chip, fidelity: Fidelity = "fast", detail: bool = False
) -> Rehearsal:
    env = simpy.Environment()
    run = KernelRun(program, residency, chip, fidelity, detail)
    process = env.process(run.run(Fabric(env, chip)))
    events = 0
    while not process.processed:
        env.step()
        events += 1
    assert process.value is not None
    return Rehearsal(run.duration_us, process.value, run.traffic.cost(chip), events)


class KernelTimer:
    """Rehearses a kernel once for each chip and state of L2, however many runs and devices launch it."""

    def __init__(self, most_kernels: int = 8192) -> None:
        self.rehearse = lru_cache(most_kernels)(rehearse)

    @property
    def rehearsals(self) -> int:
        """How many kernels it has had to simulate."""
        return self.rehearse.cache_info().misses


SHARED_TIMER = KernelTimer()
"""That of every device which is given no other."""
