"""The error of predictions against measurements, by group."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from npusim.calibration.device.cases import Case


class Errors(NamedTuple):
    """Of |predicted / measured - 1|."""

    rows: int
    median_percent: float
    p90_percent: float
    mean_percent: float


def errors_by_group(
    pairs: Iterable[tuple[Case, float]], key: Callable[[Case], str] = lambda case: case.group
) -> dict[str, Errors]:
    errors: dict[str, list[float]] = {}
    for case, predicted_us in pairs:
        errors.setdefault(key(case), []).append(100 * abs(predicted_us / case.measured_us - 1))
    return {
        name: Errors(len(found), float(np.median(found)), float(np.percentile(found, 90)), float(np.mean(found)))
        for name, found in sorted(errors.items())
    }
