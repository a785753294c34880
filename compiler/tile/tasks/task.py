"""A task: what one core does for one instance of a group of ops, and what the scheduler spends on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from compiler.ir import Shape, ceil_div
from compiler.ir.layout import BLOCK_BYTES
from compiler.ir.program import Body, Buffer, Compute, Engine, Memory, Part, Pipe, Unit
from compiler.target import Chip
from compiler.tile.analysis.dataflow import Access

# What PyPTO's own simulator charges a scheduler thread for each task.
DISPATCH_CYCLES = 200
COMPLETION_CYCLES = 240
RESOLUTION_CYCLES = 390
BUSY = ("core",)
"""Every instruction of a task holds this slot, so that the next task starts only when all have ended."""

Operand = Callable[[Access], int]
"""The number of the program's operand that an access touches."""


@dataclass(frozen=True, slots=True)
class Tasks:
    """`count` equal tasks."""

    count: int
    body: Body
    needs: tuple[tuple[Memory, int], ...]
    """The bytes that it takes of each buffer."""


def slots(name: str, memory: Memory) -> tuple[Buffer, Buffer]:
    """Tasks do not overlap, so they share a buffer's bytes. These order its use with one slot, or with two."""
    return Buffer(f"{name} 1", memory, 0, 1), Buffer(f"{name} 2", memory, 0, 2)


SLOTS = (
    Buffer(BUSY[0], Memory.GM, 0, 1),
    *slots("in", Memory.UB),
    *slots("out", Memory.UB),
    *slots("l1", Memory.L1),
    *slots("a", Memory.L0A),
    *slots("b", Memory.L0B),
    *slots("c", Memory.L0C),
)


def engine_for(on_cube: bool, chip: Chip) -> Engine:
    return Engine.AI_CORE if on_cube or not chip.cores.split else Engine.AI_VECTOR_CORE


def scheduled(body: Body, cores: int, chip: Chip, chained: bool) -> Body:
    """Each AICPU schedules for several cores in turn. It prepares a core's next task while the last one runs,
    unless that task is `chained` to the last one's result."""
    served = ceil_div(cores, chip.cores.aicpu)
    afterwards = COMPLETION_CYCLES + RESOLUTION_CYCLES
    waited = afterwards + DISPATCH_CYCLES if chained else 0
    return (
        *_scheduler(DISPATCH_CYCLES * (served - chained)),
        Compute(Pipe.SCALAR, ((Unit.CROSS_CORE_FLAG, 1.0), (Unit.SCHEDULER_CYCLE, waited)), fills=BUSY),
        *body,
        *_scheduler(afterwards * (served - chained)),
    )


def scheduler_cycles(cores: int, chip: Chip) -> int:
    """The least time between two tasks on one of this many busy cores."""
    return ceil_div(cores, chip.cores.aicpu) * (DISPATCH_CYCLES + COMPLETION_CYCLES + RESOLUTION_CYCLES)


def _scheduler(cycles: int) -> Body:
    return (Compute(Pipe.SCALAR, ((Unit.SCHEDULER_CYCLE, cycles),)),) if cycles else ()


def part(access: Access, extents: Shape, operand: Operand, share: float = 1) -> Part:
    """A share of a block of these extents, in the bursts that the tensor's strides allow."""
    x, run, strides = access.variable, 1, [0]
    for extent, stride in reversed(list(zip(extents, x.strides))):
        if extent > 1 and stride == run and not any(strides):
            run *= extent
        elif extent > 1:
            strides.append(stride)
    nbytes = max(1, math.ceil(x.dtype.nbytes(math.prod(extents)) * share))
    burst = min(nbytes, x.dtype.nbytes(run))
    aligned = burst == nbytes or not any(x.dtype.nbytes(stride) % BLOCK_BYTES for stride in strides)
    return Part(operand(access), nbytes, burst, aligned)
