"""Devices in one SimPy environment, and running it until their hosts are done."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import simpy

from compiler.errors import Error
from compiler.target import Chip
from compiler.target.system import System
from npusim.device.collectives import Links, Port
from npusim.device.device import Device, Process
from npusim.device.execution import Fidelity
from npusim.device.fabric import Fabric
from npusim.device.timeline import TaskRecord
from npusim.device.timer import SHARED_TIMER, KernelTimer


class Deadlock(Error):
    """A host waits for tasks that can never end. `tasks` are those at the heads of the stuck streams."""

    def __init__(self, message: str, tasks: Iterable[TaskRecord] = ()) -> None:
        super().__init__(message)
        self.tasks = tuple(tasks)


class Cluster:
    """A device for each class of ranks that do the same work. The first rank of a class stands for all of it."""

    def __init__(
        self,
        env: simpy.Environment,
        chip: Chip,
        system: System | None = None,
        classes: Sequence[Sequence[int]] = ((0,),),
        fidelity: Fidelity = "fast",
        timer: KernelTimer = SHARED_TIMER,
    ) -> None:
        self.env = env
        links = Links(env, system, classes) if system else None
        ports = [Port(links, members[0]) if links else None for members in classes]
        self.devices = [Device(env, chip, Fabric(env, chip), fidelity, timer, port) for port in ports]
        self._steps = 0

    @property
    def simulation_events(self) -> int:
        return self._steps + sum(device.rehearsed_events for device in self.devices)

    def run(self, *hosts: Process) -> list[Any]:
        """Start these processes, and step until all have ended. Returns what each returned."""
        processes = [self.env.process(host) for host in hosts]
        for process in processes:
            while process.is_alive:
                if self.env.peek() == math.inf:
                    raise self._deadlock()
                self.env.step()
                self._steps += 1
            if isinstance(process.value, BaseException):
                process.defused = True
                raise process.value
        return [process.value for process in processes]

    def _deadlock(self) -> Deadlock:
        stuck = [(device, left[0]) for device in self.devices for left in device.unfinished()]
        names = "; ".join(
            f"stream {record.stream}{f' of rank {device.rank}' if device.port else ''} is stuck at '{record.name}'"
            for device, record in stuck
        )
        remedy = "Record each event before waiting for it."
        if any(record.kind == "collective" for _, record in stuck):
            remedy = "Every rank of a group must launch its collectives in the same order."
        return Deadlock(f"The wait can never end: {names}. {remedy}", [record for _, record in stuck])
