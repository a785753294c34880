"""One run of a plan on fresh devices, each with a host of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, NamedTuple

import simpy

from compiler.errors import LimitError, OptionError, suggestion
from compiler.ops import Array
from compiler.options import require_choice
from compiler.plan.binding import bind_plan
from compiler.plan.data_sizes import at_sizes, kept_boxes, typical_sizes
from compiler.plan.estimates import task_residencies
from compiler.plan.plan import Plan, RankPlan
from compiler.plan.ranks import MAX_VALUE_CHIPS, as_seen_by, classes_of, for_values, value_bytes
from compiler.timing.l2 import Span
from npusim.device import Cluster, KernelTimer, Process
from npusim.device.jobs import CollectiveJob, Job, RecordJob, WaitJob
from npusim.device.timeline import Timeline
from npusim.device.timer import SHARED_TIMER
from npusim.host.host import Host
from npusim.host.jobs import is_chosen, issue, make_job, region_bases, tensor_spans
from npusim.host.values import Exchange, Memory, PlanValues, complete_inputs, read_inputs, require_room
from npusim.host.values.nodes import Overflow
from npusim.host.values.shares import Shares

MAX_EXACT_CHIPS = 64

Jobs = list[tuple[int, Job]]


class RankRun(NamedTuple):
    ranks: Sequence[int]
    """The rank that ran, and then those that it stands for."""
    plan: RankPlan | None
    timeline: Timeline


@dataclass(frozen=True, slots=True)
class Execution:
    plan: Plan
    """Bound to the run's shapes."""
    runs: list[RankRun]
    outputs: dict[str, Array]
    """Empty unless values were computed."""
    simulation_events: int
    overflow: Overflow | None = None
    inputs: Mapping[str, Array] = field(default_factory=dict)
    """Those from which one chip computed its values."""
    typical_counts: tuple[str, ...] = ()
    """The data-dependent sizes at which it was timed, be they the user's or the values' own."""

    @property
    def timeline(self) -> Timeline:
        """The first rank's."""
        return self.runs[0].timeline


def run_plan(
    plan: Plan,
    *,
    inputs: Mapping[str, Any] | str | PathLike[str] | None = None,
    values: bool = False,
    fidelity: str = "fast",
    launch: str = "graph",
    cache: str = "warm",
    detail: Sequence[str] = (),
    typical_counts: Sequence[str] = (),
    seed: int = 0,
    timer: KernelTimer = SHARED_TIMER,
) -> Execution:
    """Run the plan as it is, without checking it. `inputs`, arrays by name or an .npz file, turn values on."""
    require_choice("fidelity", fidelity, ("fast", "exact"))
    require_choice("launch mode", launch, ("graph", "eager"))
    require_choice("cache state", cache, ("warm", "cold"))
    runner = _Runner(fidelity == "exact", launch == "eager", cache == "warm", timer)
    values, detail = values or inputs is not None, (detail,) if isinstance(detail, str) else detail
    if plan.system:
        if typical_counts:
            raise OptionError("--typical-count goes with one chip. Leave out --tp, --pp and --dp.")
        return _run_ranks(plan, Shares(plan, inputs) if values else None, runner, detail, seed)
    given = None if inputs is None else read_inputs(inputs, plan.graph)
    plan = bind_plan(plan, {name: array.shape for name, array in (given or {}).items()})
    _check_detail(plan, detail)
    typical, computed, arrays = typical_sizes(plan.ranks[0], typical_counts) if typical_counts else {}, None, {}

    def run(whole: Plan, computed: PlanValues | None) -> tuple[list[RankRun], int]:
        return runner.run([[0]], whole.ranks, [_jobs(whole.ranks[0], whole, 0, computed, detail)])

    if values:
        require_room(plan.peak_memory_bytes)
        plan = for_values(plan)
        computed = _values(plan.ranks[0], arrays := complete_inputs(plan.graph, given, seed))
        ran, typical = run(plan, computed), kept_boxes(plan.ranks[0], computed.nodes.sizes) | typical
    if typical:  # values need the memory and the kernels of the bounds, so the time comes from a run of its own
        plan = at_sizes(plan, typical)
    runs, events = ran if computed and not typical else run(plan, None)
    outputs, overflow = (computed.outputs(), computed.nodes.overflow) if computed else ({}, None)
    return Execution(plan, runs, outputs, events, overflow, arrays, tuple(f"{name}={n}" for name, n in typical.items()))


class _Runner(NamedTuple):
    exact: bool
    eager: bool
    warm: bool
    timer: KernelTimer

    def run(
        self, classes: list[list[int]], plans: Sequence[RankPlan], jobs: Sequence[Jobs]
    ) -> tuple[list[RankRun], int]:
        """Each class has a plan and its jobs. Also returns the number of events."""
        chip, system = plans[0].chip, plans[0].system
        cluster = Cluster(simpy.Environment(), chip, system, classes, "exact" if self.exact else "fast", self.timer)
        cluster.run(*map(self._host, map(Host, cluster.devices), plans, jobs))
        timelines = [device.timeline for device in cluster.devices]
        return list(map(RankRun, classes, plans, timelines)), cluster.simulation_events

    def _host(self, host: Host, plan: RankPlan, jobs: Jobs) -> Process:
        if self.warm:
            if all(stream == 0 and not isinstance(job, RecordJob | WaitJob) for stream, job in jobs):
                host.device.foresee(task_residencies(plan))
            else:
                host.device.warm([job for _, job in jobs])
            host.cache.update(task.kernel.program for task in plan.kernel_tasks)
        yield from issue(host, plan, jobs, self.eager)
        yield from host.synchronize()


def _run_ranks(plan: Plan, shares: Shares | None, runner: _Runner, detail: Sequence[str], seed: int) -> Execution:
    """Values come from a run of their own, of every rank with its own weights, so they never change the timing."""
    plan = bind_plan(plan, shares.shapes if shares else None)
    chips = plan.parallelism.chips
    if runner.exact and chips > MAX_EXACT_CHIPS:
        raise LimitError(f"--fidelity exact runs every chip, and at most {MAX_EXACT_CHIPS}. Use fast for {chips:,}.")
    _check_detail(plan, detail)
    outputs, overflow = _compute(plan, shares, runner._replace(exact=False), seed) if shares else ({}, None)
    classes = [[rank] for rank in range(chips)] if runner.exact else classes_of(plan)
    plans = [plan.plan_of(ranks[0]) for ranks in classes]
    jobs = [_jobs(own, plan, ranks[0], None, detail) for own, ranks in zip(plans, classes)]
    runs, events = runner.run(classes, plans, jobs)
    return Execution(plan, runs, outputs, events, overflow)


def _compute(plan: Plan, shares: Shares, runner: _Runner, seed: int) -> tuple[dict[str, Array], Overflow | None]:
    ranks = range(plan.parallelism.chips)
    if len(ranks) > MAX_VALUE_CHIPS:
        raise LimitError(f"Values are computed on at most {MAX_VALUE_CHIPS} chips, not {len(ranks):,}. Time it only.")
    require_room(value_bytes(plan))
    plan = for_values(plan)
    require_room(value_bytes(plan))
    plans, exchange = list(map(plan.plan_of, ranks)), Exchange()
    values = list(map(_values, plans, shares.inputs(plans, seed)))
    jobs = []
    for rank, own, computed in zip(ranks, plans, values):
        jobs.append(exchange.with_values(_jobs(own, plan, rank, computed, ()), own.graph, rank, computed))
    runner.run([[rank] for rank in ranks], plans, jobs)
    overflow = next((computed.nodes.overflow for computed in values if computed.nodes.overflow), None)
    return shares.outputs([computed.outputs() for computed in values]), overflow


def _check_detail(plan: Plan, detail: Sequence[str]) -> None:
    tasks = [task for own in plan.ranks for task in own.kernel_tasks] if detail else []
    for glob in detail:
        if not any(is_chosen(task, [glob]) for task in tasks):
            names = [task.name for task in tasks]
            raise OptionError(f"No kernel's name, type or layer matches '{glob}'.{suggestion(glob, names)}")


def _values(plan: RankPlan, inputs: Mapping[str, Array]) -> PlanValues:
    bases, memory = region_bases(plan), Memory()
    for region, nbytes in plan.region_bytes.items():
        memory.map(Span(bases[region], nbytes))
    values = PlanValues(plan, memory, tensor_spans(plan, bases), inputs)
    values.load_weights()
    values.load_state()
    return values


def _jobs(plan: RankPlan, whole: Plan, rank: int, values: PlanValues | None, detail: Sequence[str]) -> Jobs:
    """The plan may be that of another rank of the same class."""
    bases = region_bases(plan)
    spans, jobs = tensor_spans(plan, bases), []
    for task in plan.tasks:
        job = make_job(task, spans, bases, values, detail)
        if isinstance(job, CollectiveJob):
            job = replace(job, collective=as_seen_by(rank, job.collective, plan.rank, whole.parallelism))
        jobs.append((task.stream, job))
    return jobs
