"""Least squares on the logarithms of the times, through the collectives' closed form, which the simulator matches."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from compiler.target import Chip
from compiler.target.system import System
from compiler.target.systems import load_system
from compiler.target.values import values_of
from compiler.timing.collectives import lower
from compiler.timing.collectives.estimate import program_us
from npusim.silicon.profiles.collectives import MeasuredCollective

Array = NDArray[np.float64]

_LINK_BOUNDS = {"efficiency": (0.1, 1), "latency_us": (0.2, 50), "sdma_share": (0.2, 1), "vector_core_gb_s": (2, 100)}
BOUNDS = {
    **{f"{link}.{name}": bounds for link in ("package", "server") for name, bounds in _LINK_BOUNDS.items()},
    "network.efficiency": _LINK_BOUNDS["efficiency"],
    "network.latency_us": (0.5, 200),
    "supernode_latency_us": (0.1, 20),
    "hccl.start_us": (0.2, 100),
    "hccl.step_us": (0.1, 50),
    "hccl.queue_us": (0.1, 50),
    "hccl.aicpu_start_us": (5, 300),
    "hccl.aicpu_step_us": (0.5, 100),
    "hccl.vector_start_us": (0.2, 20),
    "hccl.vector_core_us": (0.02, 3),
    "hccl.reduce_efficiency": (0.3, 1),
    "hccl.unaligned_efficiency": (0.05, 1),
    "hccl.unaligned_reduce_efficiency": (0.05, 1),
    "hccl.unaligned_reduce_gb_s": (1, 1e4),
}
"""The parameters that are fitted, each within its physical limits."""

NOISE = 0.1
"""Log errors beyond this count less than in proportion, so that a disturbed measurement does not drag the fit."""
PRIOR_WEIGHT = 0.03
"""The pull towards the starting value, per e-fold; it decides only what the data leaves open."""
FLOOR_PERCENTILE = 5


@dataclass(frozen=True, slots=True)
class LinkFit:
    system: System
    fitted: tuple[str, ...]
    """The parameters that some measurement depends on. The others keep their values."""
    at_bound: tuple[str, ...]
    floor_us: float
    """The pace of the loop that timed the `host_loop` rows. It belongs to the measurement, not to the system."""


def predict_us(rows: Sequence[MeasuredCollective], system: System, chip: Chip, floor_us: float) -> list[float]:
    times = (program_us(lower(row.on(system), system, chip), system, chip) for row in rows)
    return [max(time_us, floor_us * row.host_loop) for row, time_us in zip(rows, times)]


def loop_floor_us(rows: Sequence[MeasuredCollective]) -> float:
    times = [row.time_us for row in rows if row.host_loop]
    return float(np.percentile(times, FLOOR_PERCENTILE)) if times else 0.0


def fit_links(rows: Sequence[MeasuredCollective], start: System, chip: Chip) -> LinkFit:
    programs = [lower(row.on(start), start, chip) for row in rows]  # no fitted parameter changes an algorithm
    measured, floor_us = np.log([row.time_us for row in rows]), loop_floor_us(rows)
    floors, values = np.array([floor_us * row.host_loop for row in rows]), values_of(start)

    def system_at(names: Sequence[str], point: Array) -> System:
        return load_system(start, chip, {name: float(f"{value:.6g}") for name, value in zip(names, np.exp(point))})

    def errors(system: System) -> Array:
        return np.log(np.maximum([program_us(program, system, chip) for program in programs], floors)) - measured

    before = errors(start)
    names = [
        name
        for name, bounds in BOUNDS.items()
        if any(np.any(errors(system_at([name], np.log([bound]))) != before) for bound in bounds)
    ]
    least, most = np.log([BOUNDS[name] for name in names]).T
    first = np.clip(np.log([max(values[name], 1e-6) for name in names]), least + 0.02, most - 0.02)

    def residuals(point: Array) -> Array:
        return np.concatenate([errors(system_at(names, point)), PRIOR_WEIGHT * (point - first)])

    point = least_squares(
        residuals,
        first,
        bounds=(least, most),
        loss="soft_l1",
        f_scale=NOISE,
        ftol=1e-4,
        max_nfev=40,
        jac=lambda at: _slopes(residuals, at, most),
    ).x
    on_bound = np.isclose(point, least, atol=0.01) | np.isclose(point, most, atol=0.01)
    at_bound = tuple(name for name, limit in zip(names, on_bound) if limit)
    return LinkFit(system_at(names, point), tuple(names), at_bound, floor_us)


def cross_validate(rows: Sequence[MeasuredCollective], start: System, chip: Chip, folds: int) -> list[float] | None:
    """Each row as predicted by a fit that saw no row of its op and ranks. None if there are too few such sets."""
    keys = sorted({(row.op, row.ranks) for row in rows}, key=lambda key: zlib.crc32(repr(key).encode()))
    if min(folds, len(keys)) < 2:
        return None
    fold_of = {key: index % folds for index, key in enumerate(keys)}
    predicted: dict[MeasuredCollective, float] = {}
    for fold in set(fold_of.values()):
        found = fit_links([row for row in rows if fold_of[row.op, row.ranks] != fold], start, chip)
        held = [row for row in rows if fold_of[row.op, row.ranks] == fold]
        predicted |= zip(held, predict_us(held, found.system, chip, found.floor_us))
    return [predicted[row] for row in rows]


def _slopes(function: Callable[[Array], Array], point: Array, most: Array) -> Array:
    """Steps of a fixed size: one in proportion to a logarithm vanishes where the parameter is near 1."""
    here, steps = function(point), np.where(point + 0.005 < most, 0.005, -0.005)
    return np.column_stack([(function(point + move) - here) / step for move, step in zip(np.diag(steps), steps)])
