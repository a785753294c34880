"""Least squares on the logarithms of the times, through the collectives' closed form, which the simulator matches."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from compiler.target import Chip
from compiler.target.system import System
from compiler.target.systems import load_system
from compiler.target.values import values_of
from compiler.timing.collectives import lower
from compiler.timing.collectives.estimate import program_us
from npusim.calibration.fitting import Bounds, Search, cross_fitted, solve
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

SEARCH = Search(pull=0.03, noise=0.1, rounds=40, step=0.005)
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
    limits = Bounds(*np.log([BOUNDS[name] for name in names]).T)
    first = np.clip(np.log([max(values[name], 1e-6) for name in names]), limits.least + 0.02, limits.most - 0.02)
    point = solve(lambda point: errors(system_at(names, point)), first, limits, SEARCH).point
    at_bound = tuple(name for name, is_reached in zip(names, limits.reached_by(point)) if is_reached)
    return LinkFit(system_at(names, point), tuple(names), at_bound, floor_us)


def cross_validate(rows: Sequence[MeasuredCollective], start: System, chip: Chip, folds: int) -> list[float] | None:
    """Each row as predicted by a fit that saw no row of its op and ranks. None if there are too few such sets."""
    keys = sorted({(row.op, row.ranks) for row in rows}, key=lambda key: zlib.crc32(repr(key).encode()))
    fits = cross_fitted(
        keys, folds, lambda held: fit_links([row for row in rows if (row.op, row.ranks) not in held], start, chip)
    )
    if not fits:
        return None
    found = (fits[row.op, row.ranks] for row in rows)
    return [predict_us([row], own.system, chip, own.floor_us)[0] for row, own in zip(rows, found)]
