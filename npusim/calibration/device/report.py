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

    @staticmethod
    def of(pairs: Iterable[tuple[float, float]]) -> "Errors":
        """From (predicted, measured) times."""
        found = [100 * abs(predicted / measured - 1) for predicted, measured in pairs]
        return Errors(len(found), float(np.median(found)), float(np.percentile(found, 90)), float(np.mean(found)))


def errors_by_group(
    pairs: Iterable[tuple[Case, float]], key: Callable[[Case], str] = lambda case: case.group
) -> dict[str, Errors]:
    groups: dict[str, list[tuple[float, float]]] = {}
    for case, predicted_us in pairs:
        groups.setdefault(key(case), []).append((predicted_us, case.measured_us))
    return {name: Errors.of(own) for name, own in sorted(groups.items())}
