"""The one closed-form estimate of a kernel's time. The tiler, the partitioner and the stream assigner choose by it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from compiler.ir.program import Engine, Phase, TileProgram
from compiler.target import Chip
from compiler.timing import formula
from compiler.timing.amounts import Amounts, side_by_side
from compiler.timing.formula import Coefficients
from compiler.timing.l2 import Residency
from compiler.timing.prices import Start, start_us
from compiler.timing.traffic import Traffic, amounts_of

ALL_HITS = Traffic(())


class CostModel(NamedTuple):
    """Every price is the chip's own, so the estimate follows any change to the chip."""

    chip: Chip
    coefficients: Coefficients = Coefficients()

    def amounts(self, phase: Phase, traffic: Traffic = ALL_HITS) -> list[Amounts]:
        return amounts_of(phase, traffic, self.chip.vectors_per_cube)

    def phase_us(self, phase: Phase, traffic: Traffic = ALL_HITS) -> float:
        return formula.phase_us(self.amounts(phase, traffic), *self)

    def side_by_side_us(self, lanes: Sequence[tuple[Phase, Traffic]]) -> float:
        """Of phases that run at once, each on cores of its own."""
        return formula.phase_us(side_by_side([self.amounts(*lane) for lane in lanes]), *self)

    def phases_us(self, program: TileProgram, traffic: Traffic = ALL_HITS) -> float:
        """A kernel's time, less its start."""
        barriers_us = self.chip.timing.barrier_us * (len(program.phases) - 1)
        return barriers_us + sum(self.phase_us(phase, traffic) for phase in program.phases)

    def kernel_us(self, program: TileProgram, traffic: Traffic = ALL_HITS) -> float:
        return start_us(Start.of(program), self.chip) + self.phases_us(program, traffic)

    def unplaced_us(self, program: TileProgram) -> float:
        """For choices made before a kernel has its place in a plan: the geometric mean of a warm and a cold L2."""
        states = (Residency((hits,) * len(program.accesses), 0.0) for hits in (float(self.chip.has_cache), 0.0))
        return math.sqrt(math.prod(self.kernel_us(program, Traffic.of(program, each, self.chip)) for each in states))

    def terms(self, program: TileProgram, traffic: Traffic) -> dict[str, float]:
        """A kernel's time by term, without those that are nothing."""
        terms = dict.fromkeys(formula.TERMS, 0.0)
        for phase in program.phases:
            for term, time_us in formula.phase_terms(self.amounts(phase, traffic), *self).items():
                terms["aicpu" if phase.engine is Engine.AI_CPU else term] += time_us
        terms["launch"] += start_us(Start.of(program), self.chip)
        terms["between_cores"] += self.chip.timing.barrier_us * (len(program.phases) - 1)
        return {term: round(time_us, 4) for term, time_us in terms.items() if time_us >= 5e-5}
