"""Least squares on the logarithm of predicted over simulated time, through the cost model's own formula."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import asdict

from compiler.ops import Array
from compiler.target import Chip
from compiler.timing.estimate import CostModel
from compiler.timing.formula import MOST_SHARPNESS, Coefficients
from compiler.timing.stack import Outline, Stack
from npusim.calibration.fitting import Bounds, Search, solve

Sample = Mapping[str, Any]
"""What `sampling.sample` gives for one workload."""

_SHARPNESSES = ("overlap", "sharing")
_MOST_KERNELS = 8000
_SEARCH = Search(pull=0.02, noise=0.02, rounds=30)
_RANGE = 3.0


def stack_of(kernels: Sequence[Mapping[str, Any]]) -> Stack:
    return Stack.of([Outline(kernel["start"], kernel["phases"]) for kernel in kernels])


def fit(samples: Sequence[Sample], chip: Chip) -> Coefficients:
    kernels = [kernel for sample in samples for kernel in _thinned(sample["kernels"], _MOST_KERNELS / len(samples))]
    stack, simulated_us = stack_of(kernels), np.array([kernel["simulated_us"] for kernel in kernels])
    unfitted = asdict(Coefficients())
    start, sharp = np.log(list(unfitted.values())), np.isin(list(unfitted), _SHARPNESSES)
    bounds = Bounds(np.where(sharp, -start, -_RANGE), np.where(sharp, np.log(MOST_SHARPNESS) - start, _RANGE))

    def errors(steps: Array) -> Array:
        model = CostModel(chip, Coefficients(*np.exp(start + steps).tolist()))
        return np.log(stack.times_us(model)[:, 0] / simulated_us)

    steps = solve(errors, np.zeros(len(start)), bounds, _SEARCH).point
    return Coefficients(*(float(f"{value:.4g}") for value in np.exp(start + steps)))


def _thinned(kernels: Sequence[Mapping[str, Any]], most: float) -> Sequence[Mapping[str, Any]]:
    return kernels[:: max(1, round(len(kernels) / most))]
