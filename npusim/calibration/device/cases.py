"""Measurements to fit: profiled kernels and whole models, each compiled once and then timed under any parameters."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from compiler.errors import Error
from compiler.ir.program import Pipe
from compiler.kernels import Kernel, Lowering, Subgraph
from compiler.plan.estimates import plan_residencies
from compiler.plan.plan import Plan
from compiler.target import Chip
from compiler.timing.overheads import gaps_us
from npusim.calibration.device.parameters import Parameters
from npusim.device.timer import rehearse
from npusim.results.validated import Work
from npusim.runs.api import compile
from npusim.silicon.profiles import Latency, Measurement, Profile, Row
from npusim.silicon.replay.bench import Measuring, launches, main_work
from npusim.silicon.replay.order import MOST_ROWS_IN_ORDER, Launch, Trail
from npusim.silicon.replay.rebuild import rebuild
from npusim.silicon.replay.residency import stated_launch

WHOLE_MODELS = "whole models"
CHECKED_PIPES = (Pipe.VECTOR, Pipe.MTE1)
"""The pipes whose counters hold work alone. The others also count time spent waiting."""
PLAIN_FAMILIES = ("elementwise", "matmul", "conv")
"""Those whose instructions are known well enough for a pipe's time to give its rate."""


@dataclass(frozen=True, slots=True, eq=False)
class Case:
    source: str
    label: str
    group: str
    """What its error is reported under."""
    fold_key: str
    """Cases with the same key are held out together."""
    chip: Chip
    launches: Callable[[Chip], Sequence[Launch]]
    measured_us: float
    works: tuple[Work, ...]
    """A row's main kernel, or all of a model's."""
    measuring: Measuring
    pipe_us: tuple[float, ...] = (0.0,) * len(CHECKED_PIPES)
    """The measured busy time of each of `CHECKED_PIPES`, summed over the cores; 0 where unknown."""
    has_stages: bool = False
    """It is one launch of what would otherwise be several kernels."""


def of_profile(profile: Profile, source: str, chip: Chip) -> tuple[list[Case], int]:
    """A case for each distinct row, at its median duration; and how many rows cannot be used."""
    lowering, trail = Lowering(chip), Trail(chip)
    stated: dict[Row, list[Launch]] = {}
    """Of the rows that say what L2 did for them."""

    @cache
    def lowered(row: Row) -> tuple[Sequence[Subgraph], Sequence[Kernel]] | None:
        try:
            rebuilt = rebuild(row, chip)
            if launch := stated_launch(lowering, rebuilt, row):
                stated[row] = [launch]
            return rebuilt.subgraphs, [lowering.lower(subgraph) for subgraph in rebuilt.subgraphs]
        except Error:
            return None

    measured: dict[Row, list[tuple[Measurement, list[Launch] | None]]] = {}
    followed: dict[Row, list[Launch]] = {}
    most_followed = MOST_ROWS_IN_ORDER * profile.is_in_order
    for position, (row, measurement) in enumerate(zip(profile.rows, profile.measurements)):
        if (found := lowered(row)) and position < most_followed and not row.cache:
            followed[row] = trail.launches(*found)
        if found and measurement.duration_us:
            measured.setdefault(row, []).append((measurement, followed.get(row)))
    cases, used = [], 0
    for row, runs in measured.items():
        typical, in_order = sorted(runs, key=lambda run: run[0].duration_us or 0)[len(runs) // 2]
        subgraphs, kernels = lowered(row) or ((), ())
        in_order = stated.get(row, in_order)
        main = main_work(subgraphs, kernels)
        blocks = (typical.blocks or 0) * (main.family in PLAIN_FAMILIES)
        case = Case(
            source,
            f"{row.type} {main.dtypes[0]} {row.input_shapes}",
            row.group or main.family,
            _fold_key(row, main.family),
            chip,
            _always(in_order) if in_order else partial(launches, subgraphs, kernels, row.cache),
            typical.duration_us or 0,
            (main,),
            Measuring() if row in stated else Measuring.of(kernels, row.cache, row.timer),
            tuple(typical.pipe_us.get(pipe, 0.0) * blocks for pipe in CHECKED_PIPES),
            any(len(getattr(subgraph, "stages", ())) > 1 for subgraph in subgraphs),
        )
        cases.append(case)
        used += len(runs)
    return cases, len(profile.rows) - used


def compiled(latency: Latency, chip: Chip | str) -> Plan:
    return compile(
        latency.model,
        chip,
        input_shapes=latency.input_shape or None,
        allow_oversize=True,
        aipp=latency.aipp,
        small_channel=latency.small_channel,
        op_select_implmode="high_performance" if latency.high_performance else None,
        optypelist_for_implmode=latency.high_performance,
    )


def of_latency(latency: Latency, source: str, chip: Chip) -> Case:
    plan = compiled(latency, chip)
    warm = _warm_launches(plan)
    label = f"{latency.name} {latency.input_shape.partition(';')[0]}"
    dtypes = {x.name: x.dtype for x in plan.graph.tensors()}
    works = tuple(Work.of(task.kernel, [dtypes[name] for name in task.inputs]) for task in plan.kernel_tasks)
    return Case(source, label, WHOLE_MODELS, latency.name, chip, _always(warm), latency.latency_us, works, Measuring())


def simulate(cases: Iterable[Case], parameters: Parameters | None = None) -> list[float]:
    """Each case's time on its chip, with these parameters or its own."""
    chip_with = cache(lambda chip: parameters.on(chip) if parameters else chip)
    duration_us = cache(lambda program, residency, chip: rehearse(program, residency, chip).duration_us)
    return [
        sum(duration_us(*launch, chip) for launch in case.launches(chip)) + beside_kernels_us(case, chip)
        for case in cases
        for chip in [chip_with(case.chip)]
    ]


def beside_kernels_us(case: Case, chip: Chip) -> float:
    """What measuring adds, and the gaps between a model's kernels."""
    return case.measuring.time_us(chip) + gaps_us(len(case.works), chip)


def _always(known: Sequence[Launch]) -> Callable[[Chip], Sequence[Launch]]:
    return lambda _: known


def _fold_key(row: Row, family: str) -> str:
    """Products are held out by weight shape and attention by head counts, so a fold has no near twin in the fit."""
    shapes = [x.shape for x in row.inputs if x]
    if family == "attention":
        return str([shape[2:] for shape in shapes[:2]])
    return str(shapes[1:2] if family in ("matmul", "conv", "moe") else shapes)


def _warm_launches(plan: Plan) -> list[Launch]:
    return list(zip((task.kernel.program for task in plan.kernel_tasks), plan_residencies(plan.ranks[0])))
