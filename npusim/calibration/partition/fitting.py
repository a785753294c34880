"""Least squares on the logarithm of predicted over simulated time, through the cost model's own formula."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np
from msgspec.structs import asdict, replace

from compiler.ops import Array
from compiler.timing.model import formula
from compiler.timing.model.coefficients import Coefficients
from compiler.timing.model.features import NAMES

Sample = Mapping[str, Any]
"""What `sampling.sample` gives for one workload."""

_MEASURED = ("gap_us", "event_us")
_SHARPNESSES = ("overlap", "sharing")
_MOST_CLASSES = 5000
_USUAL_ERROR = 0.04
"""Kernels further off than this count in proportion to their error, not to its square."""
_PULL = 0.02
"""Towards the nominal values, so that a coefficient which no kernel exercises stays put."""
_RANGE = 7.0


class Table:
    """Kernels as arrays, with a row for each class of cores of each phase."""

    def __init__(self, kernels: Sequence[Mapping[str, Any]]) -> None:
        phases = [classes for kernel in kernels for classes in kernel["phases"]]
        rows = np.array([features for classes in phases for features in classes], float).reshape(-1, len(NAMES))
        self.features = dict(zip(NAMES, np.ascontiguousarray(rows.T)))
        self._phase_counts = np.array([len(kernel["phases"]) for kernel in kernels])
        self._first_phases = np.cumsum(self._phase_counts) - self._phase_counts
        self._first_rows = np.cumsum([0, *map(len, phases)])[:-1]
        names = ("blocks", "uses_cube", "on_aicpu", "simulated_us")
        *self._launch, self.simulated_us = (np.array([kernel[name] for kernel in kernels], float) for name in names)

    def predicted_us(self, c: Coefficients) -> Array:
        cores = formula.core_us(c, self.features, formula.busy_us(c, self.features))
        phases = np.add.reduceat(np.maximum.reduceat(cores, self._first_rows), self._first_phases)
        return np.asarray(formula.launch_us(c, *self._launch) + phases + c.barrier_us * (self._phase_counts - 1))


def fit(samples: Sequence[Sample]) -> Coefficients:
    from scipy.optimize import least_squares

    nominal = Coefficients()
    table = Table([kernel for sample in samples for kernel in _thinned(sample, _MOST_CLASSES / len(samples))])
    names = [name for name in asdict(nominal) if name not in _MEASURED]
    start = np.log([getattr(nominal, name) for name in names])
    sharp = np.isin(names, _SHARPNESSES)
    bounds = np.where(sharp, -start, -_RANGE), np.where(sharp, np.log(15.99) - start, _RANGE)

    def coefficients(steps: Array) -> Coefficients:
        return replace(nominal, **dict(zip(names, np.exp(start + steps).tolist())))

    def residuals(steps: Array) -> Array:
        return np.concatenate([np.log(table.predicted_us(coefficients(steps)) / table.simulated_us), _PULL * steps])

    settings = {"loss": "soft_l1", "f_scale": _USUAL_ERROR, "max_nfev": 30, "ftol": 1e-3}
    fitted = coefficients(least_squares(residuals, np.zeros(len(names)), bounds=bounds, **settings).x)
    for name, key in zip(_MEASURED, ("gaps_us", "events_us")):
        if seen := [value for sample in samples for value in sample[key]]:
            fitted = replace(fitted, **{name: max(0.0, median(seen))})
    return replace(fitted, **{name: float(f"{value:.5g}") for name, value in asdict(fitted).items()})


def _thinned(sample: Sample, most_classes: float) -> Sequence[Mapping[str, Any]]:
    classes = sum(len(each) for kernel in sample["kernels"] for each in kernel["phases"])
    return list(sample["kernels"][:: max(1, round(classes / most_classes / 2))])
