"""Good and bad partitions of one workload, simulated, with the amounts of their kernels."""

import random
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from compiler.ir.program import TileProgram
from compiler.partition.cost import Moves
from compiler.plan.estimates import plan_residencies
from compiler.plan.plan import RankPlan
from compiler.timing.estimate import CostModel
from compiler.timing.l2 import Residency
from compiler.timing.stack import outlines
from compiler.timing.traffic import Traffic
from npusim.batch.shipping import Parcel
from npusim.calibration.partition.subjects import Subject, kernels_of, latency_us, simulated

_SERIAL_MOVES = (Moves.SHARE_TILES, Moves.FEWER_CORES, Moves.SIDE_BY_SIDE, Moves.SHARE_LAUNCHES)


def sample(workload: Any, parcel: Parcel) -> dict[str, Any]:
    """Plain data. A partition lists its kernels by their positions among the distinct ones."""
    subject = Subject.of(workload, parcel)
    chip = subject.chip
    kernels: list[dict[str, Any]] = []
    numbers: dict[tuple[TileProgram, Residency], int] = {}
    partitions = {}
    for label, plan in _plans(subject, workload["partitions"], random.Random(workload["name"])):
        programs = tuple(task.kernel.program for task in plan.kernel_tasks)
        if programs in partitions or not programs:
            continue
        records, members = kernels_of(simulated(plan)), []
        for record, task, residency in zip(records, plan.kernel_tasks, plan_residencies(plan)):
            members.append(numbers.setdefault((task.kernel.program, residency), len(kernels)))
            if members[-1] == len(kernels):
                program = task.kernel.program
                (outline,) = outlines(program, [Traffic.of(program, residency, chip)], CostModel(chip))
                facts = {
                    "ops": "+".join(task.kernel.ops),
                    "simulated_us": latency_us([record]),
                    "blocks": program.cores,
                }
                kernels.append(facts | outline._asdict())
        partitions[programs] = {"partition": label, "kernels": members, "simulated_us": latency_us(records)}
    return {"kernels": kernels, "partitions": list(partitions.values())}


def _plans(subject: Subject, count: int, draw: random.Random) -> Iterator[tuple[str, RankPlan]]:
    """A random partition is what the cost partitioner makes of wrong beliefs about launches and barriers."""
    chip = subject.chip
    yield "rules", subject.plan(subject.flow.by_rules)
    yield "cost", subject.by_cost(CostModel(chip), ~Moves.STREAMS)
    for number in range(count - 2):
        overhead_us = 10 ** draw.uniform(-1, 2.5)
        beliefs = replace(
            chip.timing,
            kernel_gap_us=overhead_us,
            barrier_us=overhead_us * draw.uniform(0.3, 1.2),
            core_start_us=10 ** draw.uniform(-2, 0.5),
        )
        moves = Moves(sum(move.value for move in _SERIAL_MOVES if draw.random() < 0.7))
        yield f"random {number + 1}", subject.by_cost(CostModel(replace(chip, timing=beliefs)), moves)
