"""A plan whose weights are on the device, and launching it on the caller's stream and tensors."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping, Sequence

from compiler.errors import ModelError
from compiler.ir import DType, Tensor
from compiler.ir.layout import ND
from compiler.plan.plan import Address, CopyTask, KernelTask, RankPlan, RecordTask, Region
from compiler.plan.sizes import depends_on_sizes
from compiler.timing.l2 import Span
from npusim.device.jobs import CopyJob, Job, KernelJob, RecordJob, WaitJob
from npusim.host.jobs import make_job, tensor_spans
from npusim.host.values import PlanValues
from npusim.runtime.hazards import Touch
from npusim.runtime.state import BLOCKING_STREAM, SessionState
from npusim.runtime.tensors import Description, DeviceTensor

Issuer = Callable[[Sequence[tuple[int, Job]]], None]


def describe(tensor: Tensor) -> Description:
    """A size that depends on data counts at its bound."""
    return Description(tensor.dtype, tuple(map(int, tensor.shape)), tensor.layout)


def raw_bytes(nbytes: int) -> Description:
    return Description(DType.UINT8, (nbytes,), ND)


class Resident:
    def __init__(self, state: SessionState, plan: RankPlan) -> None:
        self.context = state
        self.plan = plan
        self.weights = self.allocate(Region.WEIGHTS, plan.region_bytes[Region.WEIGHTS])
        self._side_streams = {s: next(state.stream_numbers) for s in sorted({t.stream for t in plan.tasks} - {0})}
        events = sum(isinstance(task, RecordTask) for task in plan.tasks)
        self._events = [next(state.event_numbers) for _ in range(events + 2 * len(self._side_streams))]
        self._varying: list[str] = []
        if state.memory:
            spans = tensor_spans(plan, dict.fromkeys(Region, self.weights.address))
            try:
                PlanValues(plan, state.memory, spans, {}).load_weights()
            except ModelError as error:
                state.free(self.weights, "weights")
                raise ModelError(f"{error} For a runtime session, that is values=False.") from None
            self._varying = [x.name for x in plan.graph.tensors() if x.constant and depends_on_sizes(x.constant)]
        if self.weights.nbytes:
            upload = CopyJob(f"weights of {plan.graph.name}", None, self.weights)
            record = state.call(state.host.launch(BLOCKING_STREAM, upload))
            state.call(state.host.wait_for(record))

    def allocate(self, region: Region, nbytes: int) -> Span:
        name = f"{region} of {self.plan.graph.name}"
        return self.context.allocate(nbytes, name, bool(self.plan.options.get("allow_oversize")))

    def enqueue(self, stream: int, binding: Binding, issue: Issuer) -> PlanValues | None:
        """Launch the kernels. The plan's other streams start after the caller's, which then waits for them."""
        state, plan = self.context, binding.plan
        values = PlanValues(plan, state.memory, binding.spans, {}) if state.memory else None
        if values:
            values.reload_when_started(self._varying)
        sides = list(self._side_streams.values())
        marks = self._events[len(self._events) - 2 * len(sides) :]
        jobs: list[tuple[int, Job]] = [(stream, RecordJob(marks[0]))] if sides else []
        jobs += [(side, WaitJob(marks[0])) for side in sides]
        for task in plan.tasks:
            if not isinstance(task, CopyTask):
                job = make_job(task, binding.spans, binding.bases, values, (), self._events[0] if self._events else 0)
                jobs.append((self._side_streams.get(task.stream, stream), job))
        for side, mark in zip(sides, marks[1:]):
            jobs += [(side, RecordJob(mark)), (stream, WaitJob(mark))]
        for number, job in jobs:
            state.note(number, job, binding.touches(job) if isinstance(job, KernelJob) else ())
        issue(jobs)
        return values


class Binding:
    """Where one launch finds its tensors. The caller's own take the place of whole inputs and outputs, with no copy."""

    def __init__(self, state: SessionState, plan: RankPlan, bases: Mapping[Region, int]) -> None:
        self.context = state
        self.plan = plan
        self.bases = bases
        self.spans = tensor_spans(plan, bases)
        self._names: dict[str, str] = {}
        self._taken: set[Address] = set()
        boundary = (Region.IO, Region.STATE)
        self._members = sorted((at[:2], name) for name, at in plan.addresses.items() if at.region in boundary)

    def place(self, tensor: Tensor, span: Span, name: str) -> None:
        """Move a graph input or output, and all that shares its bytes, to the caller's memory."""
        region, start, nbytes = address = self.plan.addresses[tensor.name]
        self._taken.add(address)
        first, last = (bisect.bisect_left(self._members, ((region, at), "")) for at in (start, start + nbytes))
        for (_, offset), member in self._members[first:last]:
            self.spans[member] = self.spans[member]._replace(address=span.address + offset - start)
            self._names[member] = name

    def keep(self, tensor: Tensor) -> None:
        """Leave it where the plan has it."""
        self._taken.add(self.plan.addresses[tensor.name])

    def can_place(self, output: Tensor) -> bool:
        """False for an output that shares its bytes with an input, a constant or an output placed before it."""
        address = self.plan.addresses[output.name]
        return address.region is Region.IO and address not in self._taken

    def view(self, tensor: Tensor, name: str) -> DeviceTensor:
        span = self.spans[tensor.name]
        whole = DeviceTensor(self.context, raw_bytes(span.nbytes), name, span)
        return DeviceTensor(self.context, describe(tensor), name, whole)

    def touches(self, job: KernelJob) -> list[Touch]:
        task = job.tag
        assert isinstance(task, KernelTask)
        names = [self._names.get(name, name) for name in (*task.inputs, *task.outputs)] + ["a workspace"]
        return [Touch(span, name, i >= len(task.inputs)) for i, (span, name) in enumerate(zip(job.operands, names))]
