"""Good and bad partitions of one workload, simulated, with the features of their kernels."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from compiler.ir import DType, Graph
from compiler.ir.program import Engine, TileProgram
from compiler.kernels import Lowering
from compiler.ops import add_node
from compiler.partition.cost import Moves
from compiler.plan.estimates import plan_residencies
from compiler.plan.plan import Plan
from compiler.target import Chip
from compiler.timing.model import formula
from compiler.timing.model.coefficients import Coefficients
from compiler.timing.model.features import NAMES, phase_features
from compiler.timing.model.residency import Residency, traffic_of
from npusim.calibration.partition.subjects import Subject, kernels_of, latency_us, simulated
from npusim.device.timeline import TaskRecord

_CLASSES_KEPT = 3
_SERIAL_MOVES = (Moves.SHARE_TILES, Moves.FEWER_CORES, Moves.SIDE_BY_SIDE, Moves.SHARE_LAUNCHES)


def sample(workload: Mapping[str, Any], chip: Chip) -> dict[str, Any]:
    """Plain data. A partition lists its kernels by their positions among the distinct ones."""
    subject = Subject.of(workload, chip)
    return _sampled(subject, _plans(subject, workload["partitions"], random.Random(workload["name"])))


def aicpu_sample(chip: Chip) -> dict[str, Any]:
    """Few suites reach the AICPU, so every fit also sees it work on fp64 vectors of a few lengths."""
    graph = Graph("aicpu")
    for length in (16, 4096, 65536):
        x = graph.add_input(f"x{length}", DType.FP64, (length,))
        graph.outputs[f"y{length}"] = add_node(graph, "Exp", [x]).outputs[0]
    subject = Subject(graph, Lowering(chip))
    return _sampled(subject, [("rules", subject.plan(subject.flow.by_rules))])


def _sampled(subject: Subject, plans: Iterable[tuple[str, Plan]]) -> dict[str, Any]:
    kernels: list[dict[str, Any]] = []
    numbers: dict[tuple[TileProgram, Residency], int] = {}
    partitions, gaps = {}, []
    for label, plan in plans:
        programs = tuple(task.kernel.program for task in plan.kernel_tasks)
        if programs in partitions or not programs:
            continue
        records, members = kernels_of(simulated(plan)), []
        for record, task, residency in zip(records, plan.kernel_tasks, plan_residencies(plan)):
            members.append(numbers.setdefault((task.kernel.program, residency), len(kernels)))
            if members[-1] == len(kernels):
                facts = {"ops": "+".join(task.kernel.ops), "simulated_us": _end_us(record) - (record.start_us or 0)}
                kernels.append(facts | _features(task.kernel.program, residency, subject.chip))
        gaps += [(later.start_us or 0) - _end_us(earlier) for earlier, later in pairwise(records[:2])]
        partitions[programs] = {"partition": label, "kernels": members, "simulated_us": latency_us(records)}
    waits = _event_waits(simulated(subject.plan(subject.flow.by_rules, streams=2)))
    return {"kernels": kernels, "partitions": list(partitions.values()), "gaps_us": gaps, "events_us": waits[:8]}


def _plans(subject: Subject, count: int, draw: random.Random) -> Iterator[tuple[str, Plan]]:
    """A random partition is what the cost partitioner makes of wrong beliefs about launches and barriers."""
    nominal = Coefficients()
    yield "rules", subject.plan(subject.flow.by_rules)
    yield "cost", subject.by_cost(nominal, ~Moves.STREAMS)
    for number in range(count - 2):
        overhead_us = 10 ** draw.uniform(-1, 2.5)
        beliefs = replace(
            nominal,
            launch_us=overhead_us,
            barrier_us=overhead_us * draw.uniform(0.3, 1.2),
            core_launch_us=10 ** draw.uniform(-2, 0.5),
        )
        moves = Moves(sum(move.value for move in _SERIAL_MOVES if draw.random() < 0.7))
        yield f"random {number + 1}", subject.by_cost(beliefs, moves)


def _features(program: TileProgram, residency: Residency, chip: Chip) -> dict[str, Any]:
    """Of each phase, the few classes of cores that might be the slowest."""
    traffic, nominal = traffic_of(program, residency, chip), Coefficients()
    phases = [phase_features(phase, traffic, chip) for phase in program.phases]
    slowest = [sorted(classes, key=lambda f: -formula.phase_us(nominal, [f]))[:_CLASSES_KEPT] for classes in phases]
    return {
        "blocks": program.cores,
        "uses_cube": any(features["cube"] for classes in phases for features in classes),
        "on_aicpu": program.engine is Engine.AI_CPU,
        "phases": [[[features[name] for name in NAMES] for features in classes] for classes in slowest],
    }


def _event_waits(records: Sequence[TaskRecord]) -> list[float]:
    blocked = (each for each in records if each.kind == "wait" and each.released_by == each.event_record)
    return [_end_us(wait) - _end_us(records[wait.event_record or 0]) for wait in blocked]


def _end_us(record: TaskRecord) -> float:
    return record.end_us or 0.0
