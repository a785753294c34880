"""One run of a plan on a fresh device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import simpy

from compiler.errors import OptionError, suggestion
from compiler.ops import Array
from compiler.options import require_choice
from compiler.plan.binding import bind_plan
from compiler.plan.plan import Plan
from compiler.timing.l2 import Span
from npusim.device import Cluster, Process
from npusim.device.jobs import Job
from npusim.device.timeline import Timeline
from npusim.host.host import Host
from npusim.host.jobs import is_chosen, issue, make_job, region_bases, tensor_spans
from npusim.host.values import Memory, PlanValues, complete_inputs, read_inputs, require_room


@dataclass(frozen=True, slots=True)
class Execution:
    plan: Plan
    """Bound to the run's shapes."""
    timeline: Timeline
    outputs: dict[str, Array]
    """Empty unless values were computed."""
    simulation_events: int


def run_plan(
    plan: Plan,
    *,
    inputs: Mapping[str, Any] | str | PathLike[str] | None = None,
    values: bool = False,
    fidelity: str = "fast",
    launch: str = "graph",
    cache: str = "warm",
    detail: Sequence[str] = (),
    seed: int = 0,
) -> Execution:
    """Run the plan as it is, without checking it. `inputs`, arrays by name or an .npz file, turn values on."""
    require_choice("fidelity", fidelity, ("fast", "exact"))
    require_choice("launch mode", launch, ("graph", "eager"))
    require_choice("cache state", cache, ("warm", "cold"))
    given = None if inputs is None else read_inputs(inputs, plan.graph)
    plan = bind_plan(plan, {name: array.shape for name, array in (given or {}).items()})
    detail = (detail,) if isinstance(detail, str) else detail
    for glob in detail:
        if not any(is_chosen(task, [glob]) for task in plan.kernel_tasks):
            names = [task.name for task in plan.kernel_tasks]
            raise OptionError(f"No kernel's name, type or layer matches '{glob}'.{suggestion(glob, names)}")

    bases = region_bases(plan)
    spans = tensor_spans(plan, bases)
    computed = None
    if values or given is not None:
        require_room(plan.peak_memory_bytes)
        memory = Memory()
        for region, nbytes in plan.region_bytes.items():
            memory.map(Span(bases[region], nbytes))
        computed = PlanValues(plan, memory, spans, complete_inputs(plan.graph, given, seed))
        computed.load_weights()
        computed.load_state()
    jobs = [(task.stream, make_job(task, spans, bases, computed, detail)) for task in plan.tasks]

    cluster = Cluster(simpy.Environment(), plan.chip, fidelity="exact" if fidelity == "exact" else "fast")
    (device,) = cluster.devices
    cluster.run(_run_host(Host(device), plan, jobs, launch == "eager", cache == "warm"))
    return Execution(plan, device.timeline, computed.outputs() if computed else {}, cluster.simulation_events)


def _run_host(host: Host, plan: Plan, jobs: Sequence[tuple[int, Job]], eager: bool, warm: bool) -> Process:
    if warm:
        host.device.warm([job for _, job in jobs])
        host.cache.update(task.kernel.program for task in plan.kernel_tasks)
    yield from issue(host, plan, jobs, eager)
    yield from host.synchronize()
