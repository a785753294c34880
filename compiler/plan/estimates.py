"""The cost model's figures for a finished plan, whoever partitioned it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from compiler.errors import FileError
from compiler.ir.program import TileProgram
from compiler.plan.plan import (
    Address,
    CollectiveTask,
    CopyTask,
    KernelTask,
    RankPlan,
    RecordTask,
    Region,
    Task,
    WaitTask,
)
from compiler.timing.collectives import lower
from compiler.timing.collectives.estimate import program_us
from compiler.timing.collectives.prices import expansion_us
from compiler.timing.cost_file import coefficients_for
from compiler.timing.estimate import CostModel
from compiler.timing.l2 import Residency, Span, Visit, repeated_walk, visit_of_copy
from compiler.timing.overheads import queued_us
from compiler.timing.schedule import Demand, Queued, Schedule, cores_held
from compiler.timing.traffic import Traffic

_BASES = {region: number << 60 for number, region in enumerate(Region)}


def task_residencies(plan: RankPlan) -> tuple[Residency, ...]:
    """What L2 does for each task, if they run in the plan's order and the run follows another."""
    spans = {name: address.span(_BASES, plan.chip) for name, address in plan.addresses.items()}
    return repeated_walk(plan.chip, tuple(_visit(task, spans) for task in plan.tasks))


def plan_residencies(plan: RankPlan) -> list[Residency]:
    """Those of the kernel tasks alone."""
    return [own for own, task in zip(task_residencies(plan), plan.tasks) if isinstance(task, KernelTask)]


def _visit(task: Task, spans: Mapping[str, Span]) -> Visit:
    if isinstance(task, KernelTask):
        operands = [spans[name] for name in task.inputs + task.outputs]
        return Visit(task.kernel.program.accesses, (*operands, _workspace(task.workspace)))
    if isinstance(task, CollectiveTask):
        return visit_of_copy(*(spans[names[0]] if names else None for names in (task.inputs, task.outputs)))
    if isinstance(task, CopyTask):
        return visit_of_copy(*((None, spans[task.tensor]) if task.to_device else (spans[task.tensor], None)))
    return Visit((), ())


def _workspace(address: Address | None) -> Span:
    return Span(_BASES[address.region] + address.offset, address.nbytes) if address else Span(0, 0)


def estimate_again(plan: RankPlan) -> None:
    """For a plan bound to new shapes. If its cost file has gone since it was compiled, the shipped model stands in."""
    try:
        coefficients = coefficients_for(plan.chip, plan.options.get("cost_model"))[0]
    except FileError:
        coefficients = coefficients_for(plan.chip)[0]
    add_estimates(plan, CostModel(plan.chip, coefficients))


def add_estimates(plan: RankPlan, model: CostModel) -> None:
    """Fill in each kernel task's `estimate_us`, and the plan's `estimated_us`."""
    known: dict[tuple[TileProgram, Residency], tuple[dict[str, float], Demand]] = {}
    states, queued = iter(plan_residencies(plan)), dict[int, Queued]()
    events: dict[int, list[int]] = {}
    before: dict[int, list[int]] = defaultdict(list)  # for each stream, the tasks that its next one follows
    elapsed_us = expanded_us = 0.0  # how far the tasks so far take the device, in one stream, and HCCL's AICPU
    for index, task in enumerate(plan.tasks):
        if isinstance(task, RecordTask):
            events[task.event] = list(before[task.stream])
        elif isinstance(task, WaitTask):
            before[task.stream] += events.get(task.event, ())
        elif isinstance(task, KernelTask):
            program, residency = key = task.kernel.program, next(states)
            if key not in known:
                traffic = Traffic.of(program, residency, plan.chip)
                terms, cores = model.terms(program, traffic), cores_held([program], plan.chip)
                known[key] = terms, Demand(sum(terms.values()), traffic.dram_us(plan.chip), cores)
            terms, demand = known[key]
            plan.tasks[index] = replace(task, estimate_us=dict(terms))
            queued[index], before[task.stream] = Queued(task.stream, demand, before[task.stream]), [index]
        elif isinstance(task, CollectiveTask) and plan.system:
            rounds = lower(task.collective, plan.system, plan.chip, plan.rank)
            ahead_us = max(0.0, elapsed_us - expanded_us)
            demand = Demand(program_us(rounds, plan.system, plan.chip, ahead_us), 0.0, (0, rounds.vector_cores, 0))
            queued[index], before[task.stream] = Queued(task.stream, demand, before[task.stream]), [index]
            expanded_us += expansion_us(rounds, plan.system)
        if index in queued:
            elapsed_us += queued_us(queued[index].demand.time_us, plan.chip)
    schedule = Schedule(plan.chip)
    for index, (_, end_us) in schedule.place_all(queued).items():
        if isinstance(task := plan.tasks[index], CollectiveTask):
            time_us = queued[index].demand.time_us
            plan.tasks[index] = replace(task, estimated_us=time_us, estimated_start_us=end_us - time_us)
    plan.estimated_us = round(schedule.latency_us, 4)
