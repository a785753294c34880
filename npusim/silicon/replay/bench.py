"""Timing a row's kernels, with L2 in the state in which a profile measured them."""

from collections.abc import Sequence
from typing import NamedTuple

from compiler.ir import Tensor
from compiler.ir.program import Access, Pipe
from compiler.kernels import Kernel, Lowering, Subgraph
from compiler.target import Chip
from compiler.timing.l2 import Residency
from npusim.device.timer import SHARED_TIMER
from npusim.results.validated import Work
from npusim.silicon.replay.order import Launch, Trail


class Measured(NamedTuple):
    duration_us: float
    pipe_us: dict[Pipe, float]
    kernels: list[Kernel]


class Measuring(NamedTuple):
    """How a measured time differs from that of the same kernels inside a graph."""

    timer_gaps: int = 0
    profiled: int = 0
    profiled_on_cube: int = 0
    """In a graph, much of the Cube's start hides behind the kernel before. A profiler keeps kernels apart."""
    repeating_cores: int = 0
    """A benchmark runs one kernel again and again, so its cores start with their code at hand."""

    @staticmethod
    def of(kernels: Sequence[Kernel], cache: str, timer: str) -> "Measuring":
        cores = sum(kernel.program.cores for kernel in kernels) if cache else 0
        if timer == "events":
            return Measuring(len(kernels), repeating_cores=cores)
        return Measuring(0, len(kernels), sum(bool(kernel.macs) for kernel in kernels), cores)

    def time_us(self, chip: Chip) -> float:
        own = chip.measurement
        profiling_us = self.profiled * own.profiler_us + self.profiled_on_cube * own.profiler_cube_us
        saved_us = self.repeating_cores * chip.timing.core_start_us * (1 - own.repeated_start_share)
        return self.timer_gaps * own.timer_gap_us + profiling_us - saved_us


class Bench:
    def __init__(self, chip: Chip, in_order: bool = False) -> None:
        self.chip, self.lowering = chip, Lowering(chip)
        self.trail = Trail(chip) if in_order else None

    def measure(self, subgraphs: Sequence[Subgraph], cache: str = "", timer: str = "profiler") -> Measured:
        kernels = [self.lowering.lower(subgraph) for subgraph in subgraphs]
        duration_us = Measuring.of(kernels, cache, timer).time_us(self.chip)
        pipe_us: dict[Pipe, float] = {}
        followed = self.trail.launches(subgraphs, kernels) if self.trail and not cache else None
        for program, residency in followed or launches(subgraphs, kernels, cache, self.chip):
            rehearsal = SHARED_TIMER.rehearse(program, residency, self.chip)
            duration_us += rehearsal.duration_us
            for pipe, time_us in rehearsal.stats.pipe_us.items():
                pipe_us[pipe] = pipe_us.get(pipe, 0.0) + time_us
        return Measured(duration_us, pipe_us, kernels)


def main_work(subgraphs: Sequence[Subgraph], kernels: Sequence[Kernel]) -> Work:
    """The kernel that a row counts under. Those that convert its operands do not."""
    works = [Work.of(kernel, [x.dtype for x in subgraph.inputs]) for subgraph, kernel in zip(subgraphs, kernels)]
    return min(works, key=lambda work: work.type in ("TransData", "Transpose", "Cast"))


def launches(subgraphs: Sequence[Subgraph], kernels: Sequence[Kernel], cache: str, chip: Chip) -> list[Launch]:
    """Each kernel's program with what L2 does for it. `cache` is cold, warm, rotate:N, or empty inside a model."""
    pairs = [(subgraph, kernel.program) for subgraph, kernel in zip(subgraphs, kernels)]
    if cache == "cold":
        return Trail(chip).launches(subgraphs, kernels)
    touched = {x: access for subgraph, program in pairs for x, access in zip(_tensors(subgraph), program.accesses)}
    footprint = sum(map(_bytes, touched.values()))
    copies = int(cache.partition(":")[2] or 1)
    weights = sum(_bytes(access) for x, access in touched.items() if x.constant)
    kept = chip.l2_surviving_share(footprint)
    if cache:  # a loop: all comes round again after one footprint, and each copy of the weights after all of them
        weights_kept = chip.l2_surviving_share(copies * weights + footprint - weights)
        inputs_kept = outputs_kept = kept
    else:  # a producer may have left the inputs in L2, or a part of them, and the outputs reuse dirty lines
        weights_kept = 0.0
        partly = chip.measurement.in_model_partial_share * max(
            0.0, min(1.0, chip.l2_capacity_bytes / (footprint or 1)) - kept
        )
        inputs_kept, outputs_kept = kept * chip.measurement.in_model_hit_share + partly, kept + partly
    result = []
    for subgraph, program in pairs:
        hits = [weights_kept if x.constant else kept if x.producer else inputs_kept for x in subgraph.inputs]
        hits += [0.0] * (len(program.accesses) - len(hits))
        written = sum(access.written_bytes for access in program.accesses[:-1])
        result.append((program, Residency(tuple(hits), written * (1 - outputs_kept))))
    return result


def _tensors(subgraph: Subgraph) -> tuple[Tensor, ...]:
    return *subgraph.inputs, *subgraph.outputs


def _bytes(access: Access) -> int:
    return access.read_bytes + access.written_bytes
