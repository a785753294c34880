"""The cost model's figures for a finished plan, whoever partitioned it."""

from dataclasses import replace

from compiler.errors import FileError
from compiler.ir.program import TileProgram
from compiler.plan.plan import KernelTask, Plan, RecordTask, Region, WaitTask
from compiler.timing.model.estimate import CostModel
from compiler.timing.model.file import coefficients_for
from compiler.timing.model.residency import Residency, residencies, traffic_of
from compiler.timing.model.schedule import Demand, Placed, Schedule, cores_held


def plan_residencies(plan: Plan) -> list[Residency]:
    """One for each kernel task."""
    tensors = {tensor.name: tensor for tensor in plan.graph.tensors()}
    steps = [([tensors[name] for name in (*t.inputs, *t.outputs)], t.kernel.program) for t in plan.kernel_tasks]
    reused = plan.region_bytes.get(Region.ACTIVATIONS, 0) + plan.region_bytes.get(Region.WORKSPACE, 0)
    returned = sum(y.nbytes for y in plan.graph.outputs.values() if plan.addresses[y.name].region is Region.IO)
    return residencies(plan.graph, steps, plan.chip, reused + returned)


def estimate_again(plan: Plan) -> None:
    """For a plan bound to new shapes. If its cost file has gone since it was compiled, the shipped model stands in."""
    try:
        coefficients = coefficients_for(plan.chip, plan.options.get("cost_model"))[0]
    except FileError:
        coefficients = None
    add_estimates(plan, CostModel(plan.chip, coefficients))


def add_estimates(plan: Plan, model: CostModel) -> None:
    """Fill in each kernel task's `estimate_us`, and the plan's `estimated_us`."""
    known: dict[tuple[TileProgram, Residency], tuple[dict[str, float], Demand]] = {}
    schedule, states = Schedule(plan.chip, model.coefficients), iter(plan_residencies(plan))
    latest: dict[int, Placed] = {}
    events: dict[int, list[Placed]] = {}
    waits: dict[int, list[Placed]] = {}
    for index, task in enumerate(plan.tasks):
        if isinstance(task, RecordTask):
            events[task.event] = [latest[task.stream]] if task.stream in latest else []
        elif isinstance(task, WaitTask):
            waits.setdefault(task.stream, []).extend(events.get(task.event, ()))
        elif isinstance(task, KernelTask):
            program, residency = key = task.kernel.program, next(states)
            if key not in known:
                terms = model.terms(program, traffic_of(program, residency, plan.chip))
                known[key] = terms, Demand(sum(terms.values()), terms.get("dram", 0), cores_held([program], plan.chip))
            terms, demand = known[key]
            plan.tasks[index] = replace(task, estimate_us=dict(terms))
            latest[task.stream] = schedule.place(task.stream, demand, waits.pop(task.stream, ()))
    plan.estimated_us = round(schedule.latency_us, 4)
