"""A plan's tasks as jobs for the device, once its regions have addresses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from compiler.ir import round_up
from compiler.plan.plan import CollectiveTask, CopyTask, KernelTask, RankPlan, RecordTask, Region, Task
from compiler.timing.l2 import Span
from npusim.device import Process
from npusim.device.jobs import CollectiveJob, CopyJob, Job, KernelJob, RecordJob, WaitJob
from npusim.host.host import Host

if TYPE_CHECKING:
    from npusim.host.values import PlanValues

PAGE_BYTES = 2**21


def region_bases(plan: RankPlan) -> dict[Region, int]:
    """The regions one after another from address 0, each on a page of its own."""
    bases, address = {}, 0
    for region in Region:
        bases[region] = address
        address += round_up(plan.region_bytes.get(region, 0), PAGE_BYTES)
    return bases


def tensor_spans(plan: RankPlan, bases: Mapping[Region, int]) -> dict[str, Span]:
    return {name: address.span(bases, plan.chip) for name, address in plan.addresses.items()}


def is_chosen(task: KernelTask, globs: Sequence[str]) -> bool:
    """A glob may match the kernel's name, its type or one of its layers."""
    names = (task.name, task.kernel.type, *task.layers)
    return any(name == glob or fnmatchcase(name, glob) for glob in globs for name in names)


def make_job(
    task: Task,
    spans: Mapping[str, Span],
    bases: Mapping[Region, int],
    values: PlanValues | None = None,
    detail: Sequence[str] = (),
    first_event: int = 0,
) -> Job:
    if isinstance(task, CollectiveTask):
        ends = (spans[names[0]] if names else None for names in (task.inputs, task.outputs))
        return CollectiveJob(task.name, task.collective, next(ends), next(ends), task)
    if not isinstance(task, KernelTask | CopyTask):
        return (RecordJob if isinstance(task, RecordTask) else WaitJob)(first_event + task.event, task)
    on_start, on_end = values.callbacks(task) if values else (None, None)
    if isinstance(task, CopyTask):
        source, destination = (None, spans[task.tensor]) if task.to_device else (spans[task.tensor], None)
        return CopyJob(task.name, source, destination, True, task, on_start, on_end)
    region, offset, nbytes = task.workspace or (Region.WORKSPACE, 0, 0)
    operands = (*(spans[name] for name in (*task.inputs, *task.outputs)), Span(bases[region] + offset, nbytes))
    detailed = bool(detail) and is_chosen(task, detail)
    return KernelJob(task.name, task.kernel.program, operands, detailed, task, on_start, on_end)


def issue(host: Host, plan: RankPlan, jobs: Sequence[tuple[int, Job]], eager: bool) -> Process:
    """Launch a plan's jobs on their streams: as one graph, or op by op. A plan bound from ranges goes op by op."""
    if eager or plan.host_tiling:
        for stream, job in jobs:
            if isinstance(job, KernelJob):
                yield from host.prepare(job.name, None if plan.host_tiling else job.program)
            yield from host.launch(stream, job)
        return
    inner = [index for index, (_, job) in enumerate(jobs) if isinstance(job, KernelJob | CollectiveJob)]
    start, end = (inner[0], inner[-1] + 1) if inner else (0, 0)
    while start and not isinstance(jobs[start - 1][1], CopyJob):
        start -= 1
    while end < len(jobs) and not isinstance(jobs[end][1], CopyJob):
        end += 1
    for stream, job in jobs[:start]:
        yield from host.launch(stream, job)
    if end > start:
        yield from host.launch_graph(plan.graph.name, jobs[start:end])
    for stream, job in jobs[end:]:
        yield from host.launch(stream, job)
