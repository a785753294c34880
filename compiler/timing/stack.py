"""The estimate of many kernels at once, as arrays. A fit takes its slopes from here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from compiler.ir.program import Pipe, TileProgram
from compiler.ops import Array
from compiler.timing import formula
from compiler.timing.amounts import OF_TRAFFIC, Amounts
from compiler.timing.estimate import CostModel
from compiler.timing.prices import PIPES, Start, start_us
from compiler.timing.traffic import Traffic


class Outline(NamedTuple):
    """All that the estimate needs to know of one kernel, as plain data."""

    start: Sequence[Any]
    """The fields of its `Start`."""
    phases: Sequence[Amounts]
    """Of each phase, the amounts of its slowest class of cores."""


def outlines(program: TileProgram, traffics: Sequence[Traffic], model: CostModel) -> list[Outline]:
    """One for each state of L2. All describe the cores that are the slowest in the first."""
    states = [[model.amounts(phase, traffic) for phase in program.phases] for traffic in traffics]
    slowest = [int(np.argmax([formula.phase_us([each], *model) for each in classes])) for classes in states[0]]
    start = tuple(Start.of(program))
    return [Outline(start, [classes[at] for classes, at in zip(phases, slowest)]) for phases in states]


@dataclass(frozen=True, slots=True)
class Stack:
    amounts: Mapping[str, Array]
    """With an entry for each phase of each kernel."""
    first_phases: Array
    starts: Sequence[Start]
    """The distinct ones."""
    start_numbers: Array

    @staticmethod
    def of(kernels: Sequence[Outline]) -> Stack:
        phases = [amounts for kernel in kernels for amounts in kernel.phases]
        names = dict.fromkeys(name for amounts in phases for name in amounts)
        starts: dict[Start, int] = {}
        numbers = [starts.setdefault(Start(*kernel.start), len(starts)) for kernel in kernels]
        return Stack(
            {name: np.array([amounts.get(name, 0.0) for amounts in phases], float) for name in names},
            np.cumsum([0, *(len(kernel.phases) for kernel in kernels)]),
            list(starts),
            np.array(numbers),
        )

    @staticmethod
    def blend(stacks: Sequence[Stack], weights: Sequence[float]) -> Stack:
        """The same kernels in a state of L2 that is a weighted mean of these."""
        blended = dict(stacks[0].amounts)
        for name in {name for stack in stacks for name in stack.amounts if name in OF_TRAFFIC}:
            blended[name] = np.maximum(0, sum(w * stack.amounts.get(name, 0.0) for w, stack in zip(weights, stacks)))
        return replace(stacks[0], amounts=blended)

    def times_us(self, model: CostModel, pipes: Sequence[Pipe] = ()) -> Array:
        """A row for each kernel: its time, then the busy time of each of these pipes, summed over its cores."""
        chip, amounts = model.chip, dict(self.amounts)
        busy = formula.busy_us(amounts, *model)
        columns = [formula.core_us(amounts, busy, *model) + chip.timing.barrier_us]
        columns += [busy[PIPES.index(pipe)] * amounts["phase_cores"] for pipe in pipes]
        times: Array = np.add.reduceat(np.column_stack(columns), self.first_phases[:-1])
        starts_us = np.array([start_us(start, chip) for start in self.starts])
        times[:, 0] += starts_us[self.start_numbers] - chip.timing.barrier_us
        return times
