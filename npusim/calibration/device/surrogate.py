"""The estimate of many cases under any timing parameters, for the fit to take slopes from.

The fit scales each case by its simulated time over its time here, and then refits.
"""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from scipy import sparse

from compiler.ops import Array
from compiler.target import Chip
from compiler.target.chip import Measurement
from compiler.timing.estimate import CostModel
from compiler.timing.stack import Stack, outlines
from compiler.timing.traffic import Traffic
from npusim.calibration.device.cases import CHECKED_PIPES, Case, beside_kernels_us
from npusim.calibration.device.parameters import Parameters
from npusim.silicon.replay.order import Launch


class Surrogate:
    def __init__(self, cases: Sequence[Case]) -> None:
        self._chips = [_OnChip(cases, chip) for chip in dict.fromkeys(case.chip for case in cases)]
        alike = {(case.measuring, len(case.works)): case for case in cases}
        self._beside, numbers = list(alike.values()), {key: number for number, key in enumerate(alike)}
        self._numbers = np.array([numbers[case.measuring, len(case.works)] for case in cases])

    def __call__(self, parameters: Parameters) -> Array:
        """A row for each case: its time, then the time of each of `CHECKED_PIPES` summed over its cores."""
        times = np.sum([on_chip(parameters) for on_chip in self._chips], axis=0)
        chip = parameters.on(self._chips[0].chip)
        times[:, 0] += np.array([beside_kernels_us(case, chip) for case in self._beside])[self._numbers]
        return times


class _OnChip:
    """The distinct launches on one chip, each at three states of L2 inside a model, which any other is a blend of."""

    def __init__(self, cases: Sequence[Case], chip: Chip) -> None:
        self.chip = chip
        extremes = [
            replace(chip, measurement=Measurement(in_model_hit_share=hit, in_model_partial_share=partial))
            for hit, partial in ((0.0, 0.0), (1.0, 0.0), (0.0, 1.0))
        ]
        columns: dict[tuple[Launch, ...], int] = {}
        entries = [
            (row, columns.setdefault(pair, len(columns)))
            for row, case in enumerate(cases)
            if case.chip == chip
            for pair in zip(*map(case.launches, extremes))
        ]
        self.counts = sparse.csr_array(([1.0] * len(entries), tuple(zip(*entries))), (len(cases), len(columns)))
        kernels = [
            outlines(pair[0][0], [Traffic.of(*each, chip) for each in pair], CostModel(chip)) for pair in columns
        ]
        self.stacks = [Stack.of(state) for state in zip(*kernels)]

    def __call__(self, parameters: Parameters) -> Array:
        hit, partial = parameters.measurement.in_model_hit_share, parameters.measurement.in_model_partial_share
        stack = Stack.blend(self.stacks, (1 - hit - partial, hit, partial))
        return self.counts @ stack.times_us(CostModel(parameters.on(self.chip)), CHECKED_PIPES)
