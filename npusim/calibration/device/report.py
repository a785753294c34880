"""The error of predictions against measurements, by group."""

from collections.abc import Callable, Iterable

from npusim.calibration.device.cases import Case
from npusim.results.errors import Errors


def errors_by_group(
    pairs: Iterable[tuple[Case, float]], key: Callable[[Case], str] = lambda case: case.group
) -> dict[str, Errors]:
    groups: dict[str, list[tuple[float, float]]] = {}
    for case, predicted_us in pairs:
        groups.setdefault(key(case), []).append((predicted_us, case.measured_us))
    return {name: Errors.of(own) for name, own in sorted(groups.items())}
