"""A kernel run alone, on a clock of its own. The fast fidelity plays the result back as one flow."""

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
    return Rehearsal(run.duration_us, process.value, run.traffic.dram_cost, events)
