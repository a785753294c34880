"""Cores and DMA engines, which tasks hold from start to end."""

from collections.abc import Mapping

import simpy

from compiler.ir.program import Engine, TileProgram
from compiler.target import Chip
from compiler.target.system import System
from compiler.timing.collectives import CollectiveProgram
from npusim.device.timeline import TaskRecord

Grant = dict[str, tuple[int, ...]]


def cores_needed(program: TileProgram, chip: Chip) -> dict[str, int]:
    needed = {"cube": 0, "vector": 0, "aicpu": 0}
    for phase in program.phases:
        if phase.engine is Engine.AI_CPU:
            wanted = {"aicpu": phase.cores}
        elif not chip.cores.split:
            wanted = {"cube": min(phase.cores, chip.cores.cube), "vector": phase.cores - chip.cores.cube}
        elif phase.engine is Engine.AI_VECTOR_CORE:
            wanted = {"vector": phase.cores}
        else:
            wanted = {"cube": phase.cores, "vector": phase.cores * chip.vectors_per_cube * (phase.engine is Engine.MIX)}
        needed |= {kind: max(needed[kind], count) for kind, count in wanted.items()}
    return needed


def engines_needed(program: CollectiveProgram, system: System, chip: Chip) -> dict[str, int]:
    if not (cores := program.vector_cores):
        return {"sdma": min(program.queues, system.hccl.sdma_engines), "aicpu": int(system.hccl.aicpu)}
    combined = 0 if chip.cores.split else min(cores, chip.cores.cube)
    return {"cube": combined, "vector": cores - combined}


class Pools:
    """A task gets all that it asks for at once, so its blocks start together and may meet at barriers."""

    def __init__(self, env: simpy.Environment, chip: Chip, sdma_engines: int = 0) -> None:
        self.env = env
        self.sizes = {"cube": chip.cores.cube, "vector": chip.cores.vector, "aicpu": chip.cores.aicpu}
        self.sizes |= dict.fromkeys(("h2d", "d2h", "d2d"), chip.dma.engines) | {"sdma": sdma_engines}
        self._free = {kind: list(range(size)) for kind, size in self.sizes.items()}
        self._waiting: list[tuple[Mapping[str, int], TaskRecord, simpy.Event]] = []

    def take(self, needed: Mapping[str, int]) -> Grant | None:
        if any(len(self._free[kind]) < count for kind, count in needed.items()):
            return None
        grant = {kind: tuple(self._free[kind][:count]) for kind, count in needed.items()}
        for kind, count in needed.items():
            del self._free[kind][:count]
        return grant

    def wait(self, needed: Mapping[str, int], record: TaskRecord) -> simpy.Event:
        """An event whose value is the grant. The longest waiter that fits goes first."""
        self._waiting.append((needed, record, self.env.event()))
        return self._waiting[-1][2]

    def release(self, grant: Grant, holder: TaskRecord) -> None:
        for kind, numbers in grant.items():
            self._free[kind] = sorted([*self._free[kind], *numbers])
        waiting, self._waiting = self._waiting, []
        for needed, record, event in waiting:
            if (granted := self.take(needed)) is None:
                self._waiting.append((needed, record, event))
            else:
                record.released_by = holder.index
                event.succeed(granted)
