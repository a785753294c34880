"""What the objects of one session share: the device, its memory, its host and the hazard checks."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import simpy

from compiler.ir import round_up
from compiler.plan.memory import size_text
from compiler.plan.packing import BLOCK_ALIGNMENT_BYTES
from compiler.target import Chip
from compiler.timing.l2 import Span
from npusim.device import Cluster, Process
from npusim.device.execution import Fidelity
from npusim.device.jobs import Job, RecordJob, WaitJob
from npusim.device.timeline import TaskRecord
from npusim.host.host import Host
from npusim.host.values import Memory
from npusim.runtime.errors import ArgumentError, NullError, OutOfMemoryError
from npusim.runtime.hazards import Hazards, Touch

BLOCKING_STREAM = 0
"""Where the device runs the copies that use no stream of the caller's."""
_Kind = TypeVar("_Kind")


class SessionState:
    def __init__(self, chip: Chip, fidelity: Fidelity, values: bool) -> None:
        self.chip = chip
        self.cluster = Cluster(simpy.Environment(), chip, fidelity=fidelity)
        (self.device,) = self.cluster.devices
        self.host = Host(self.device)
        self.hazards = Hazards()
        self.memory = Memory() if values else None
        self.allocated_bytes = 0
        self.stream_numbers = itertools.count(BLOCKING_STREAM + 1)
        self.event_numbers = itertools.count()
        self.single_ops: dict[Any, Any] = {}
        """The loaded plan of each op that an executor has recorded."""
        self._tensor_numbers = itertools.count()
        self._next_address = 0

    def call(self, action: Process) -> Any:
        """The user's program is the host, so each of its calls runs the simulation until that call returns."""
        return self.cluster.run(action)[0]

    def tensor_name(self, name: str | None) -> str:
        return f"tensor_{next(self._tensor_numbers)}" if name is None else str(name)

    def reserve(self, nbytes: int) -> Span:
        """Addresses are never handed out twice, so a stale one cannot pass for a live one."""
        span = Span(self._next_address, nbytes)
        self._next_address += round_up(nbytes, BLOCK_ALIGNMENT_BYTES)
        return span

    def allocate(self, nbytes: int, name: str, allow_oversize: bool = False) -> Span:
        free = self.chip.dram.usable_bytes - self.allocated_bytes
        if nbytes > max(free, 0) and not allow_oversize:
            raise OutOfMemoryError(
                f"'{name}' needs {size_text(nbytes)}, which is {size_text(nbytes - free)} more than is free on "
                f"{self.chip.name}. Free other tensors first."
            )
        span = self.reserve(nbytes)
        if self.memory:
            self.memory.map(span)
        self.allocated_bytes += round_up(nbytes, BLOCK_ALIGNMENT_BYTES)
        return span

    def free(self, span: Span, name: str) -> None:
        self.hazards.host_touches(Touch(span, name, True), freeing=True)
        if self.memory:
            self.memory.unmap(span)
        self.allocated_bytes -= round_up(span.nbytes, BLOCK_ALIGNMENT_BYTES)

    def note(self, stream: int, job: Job, touches: Sequence[Touch] = ()) -> None:
        """Tell the hazard checks of a job that is about to be issued."""
        if isinstance(job, RecordJob):
            self.hazards.record(stream, job.event)
        elif isinstance(job, WaitJob):
            self.hazards.wait(stream, job.event)
        else:
            self.hazards.task(stream, job.name, touches)

    def launch(self, stream: int, job: Job, touches: Sequence[Touch] = ()) -> TaskRecord:
        self.note(stream, job, touches)
        return self.call(self.host.launch(stream, job))

    def own(self, value: Any, kind: type[_Kind], role: str) -> _Kind:
        """The argument, if it is of this kind and of this session."""
        if value is None:
            raise NullError(f"{role} is None. Give a {kind.__name__}.")
        if not isinstance(value, kind):
            raise ArgumentError(f"{role} must be a {kind.__name__} of this session, not a {type(value).__name__}.")
        if vars(value)["state"] is not self:
            raise ArgumentError(f"{role} belongs to another session. Make it with this one.")
        return value
