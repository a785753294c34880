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

Sample = Mapping[str, Any]
"""What `sampling.sample` gives for one workload."""

_SHARPNESSES = ("overlap", "sharing")
_MOST_KERNELS = 8000
_USUAL_ERROR = 0.02
"""Kernels further off than this count in proportion to their error, not to its square."""
_PULL = 0.02
"""Towards the unfitted start, so that a coefficient which no kernel exercises stays put."""
_RANGE = 3.0


def stack_of(kernels: Sequence[Mapping[str, Any]]) -> Stack:
    return Stack.of([Outline(kernel["start"], kernel["phases"]) for kernel in kernels])


def fit(samples: Sequence[Sample], chip: Chip) -> Coefficients:
    from scipy.optimize import least_squares

    kernels = [kernel for sample in samples for kernel in _thinned(sample["kernels"], _MOST_KERNELS / len(samples))]
    stack, simulated_us = stack_of(kernels), np.array([kernel["simulated_us"] for kernel in kernels])
    unfitted = asdict(Coefficients())
    start, sharp = np.log(list(unfitted.values())), np.isin(list(unfitted), _SHARPNESSES)
    bounds = np.where(sharp, -start, -_RANGE), np.where(sharp, np.log(MOST_SHARPNESS) - start, _RANGE)

    def residuals(steps: Array) -> Array:
        model = CostModel(chip, Coefficients(*np.exp(start + steps).tolist()))
        return np.concatenate([np.log(stack.times_us(model)[:, 0] / simulated_us), _PULL * steps])

    settings = {"loss": "soft_l1", "f_scale": _USUAL_ERROR, "max_nfev": 30, "ftol": 1e-4}
    steps = least_squares(residuals, np.zeros(len(start)), bounds=bounds, **settings).x
    return Coefficients(*(float(f"{value:.4g}") for value in np.exp(start + steps)))


def _thinned(kernels: Sequence[Mapping[str, Any]], most: float) -> Sequence[Mapping[str, Any]]:
    return kernels[:: max(1, round(len(kernels) / most))]
