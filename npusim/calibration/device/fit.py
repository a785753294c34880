"""Fitting a chip's timing parameters to measured cases, with a robust loss, bounds and cross-validation."""

import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from scipy.optimize import least_squares

from compiler.ops import Array
from compiler.target.chip import Timing
from npusim.calibration.device.cases import WHOLE_MODELS, Case, simulate
from npusim.calibration.device.surrogate import Surrogate

BOUNDS = {
    "kernel_start_us": (0.1, 20),
    "cube_start_us": (0.05, 30),
    "setup_us": (0.02, 20),
    "setup_core_us": (0.001, 0.5),
    "core_start_us": (0.002, 0.5),
    "kernel_gap_us": (0.05, 5),
    "dram_efficiency": (0.3, 1.05),
    "dram_turnaround_share": (0.01, 2),
    "dram_burst_bytes": (1, 512),
    "l2_efficiency": (0.2, 1.5),
    "load_latency_cycles": (40, 2000),
    "cube_port_efficiency": (0.1, 1),
    "vector_port_efficiency": (0.1, 1),
    "store_port_efficiency": (0.1, 1),
    "core_dram_gb_s": (4, 400),
    "burst_cycles": (0.1, 40),
    "unaligned_burst_cycles": (0.2, 60),
    "cube_cycles_per_step": (1, 1.12),
    "mte1_efficiency": (0.25, 1),
    "im2col_efficiency": (0.1, 1),
    "pixel_cycles": (0.1, 8),
    "vector_issue_cycles": (5, 200),
    "unary_cycles": (0.5, 2),
    "binary_cycles": (0.5, 2.5),
    "exp_cycles": (1, 8),
    "reduce_cycles": (1, 28),
    "shuffle_cycles": (0.5, 30),
    "window_cycles": (0.5, 16),
    "sort_cycles": (4, 300),
    "scalar_cycles": (2, 40),
    "aicpu_operation_ns": (0.05, 20),
    "profiler_us": (0.02, 5),
    "in_model_hit_share": (0.02, 1),
    "in_model_partial_share": (0.02, 1),
}
"""The parameters that are fitted, each within its physical limits."""

NOISE = 0.1
"""Log errors beyond this count less than in proportion, so that slow fallback paths do not drag the fit."""
PRIOR_WEIGHT = 0.15
"""The pull towards the starting value, per e-fold; it decides only what the data leaves open."""
PIPE_WEIGHT = 0.4
"""What a measured pipe time counts for, beside its kernel's duration. It tells a unit's rate from other costs."""
LEAST_PIPE_US = 1.0
LEAST_WEIGHT = 100
"""However few the cases, together they weigh as much against that pull as this many."""
UNDETERMINED_SPREAD = 0.35
"""A parameter is undetermined if the data alone leaves its logarithm this uncertain."""
ROUNDS = 4
FOLDS = 5


@dataclass(frozen=True, slots=True)
class Fit:
    timing: Timing
    undetermined: tuple[str, ...]
    at_bound: tuple[str, ...]
    before_us: list[float]
    after_us: list[float]
    held_out_us: list[float] | None
    """Each case as simulated with parameters that were fitted without its fold. None if there are too few folds."""


def fit(cases: Sequence[Case], start: Timing, folds: int = FOLDS, advance: Callable[[], None] = lambda: None) -> Fit:
    """`advance` is called after each pass of the simulator over the cases: `ROUNDS` + 2 times."""
    problem = _Problem(cases, start)
    tried = [(problem.start, np.array(simulate(cases, start)))]
    advance()
    for _ in range(ROUNDS):
        point = problem.solve(*min(tried, key=problem.loss) if len(tried) < 3 else tried[-1], problem.weights)
        tried.append((point, np.array(simulate(cases, problem.timing(point)))))
        advance()
    point, simulated = min(tried, key=problem.loss)
    held_out = _cross_validate(problem, cases, point, simulated, folds)
    advance()
    spreads = problem.spreads(point)
    limits = np.isclose(point, problem.lower, atol=0.01) | np.isclose(point, problem.upper, atol=0.01)
    return Fit(
        problem.timing(point),
        tuple(name for name, spread in zip(BOUNDS, spreads) if spread > UNDETERMINED_SPREAD),
        tuple(name for name, limit in zip(BOUNDS, limits) if limit),
        tried[0][1].tolist(),
        simulated.tolist(),
        held_out,
    )


class _Problem:
    """Works on the logarithms of the parameters and of the times."""

    def __init__(self, cases: Sequence[Case], start: Timing) -> None:
        self.base, self.surrogate = start, Surrogate(cases)
        self.measured = np.log([case.measured_us for case in cases])
        self.pipe_us = np.array([case.pipe_us for case in cases])
        self.pipe_cells = np.nonzero((self.pipe_us > LEAST_PIPE_US) & (self.surrogate(start)[:, 1:] > 0))
        self.start = np.log([max(getattr(start, name), 1e-6) for name in BOUNDS])
        lower, upper = np.log(list(BOUNDS.values())).T
        self.lower, self.upper = np.minimum(lower, self.start), np.maximum(upper, self.start)
        # A large family counts for more than a small one, but not in proportion. A model stands for many kernels.
        sizes = Counter((case.source, case.group) for case in cases)
        weights = np.array(
            [sizes[case.source, case.group] ** -0.5 * (1 + 3 * (case.group == WHOLE_MODELS)) for case in cases]
        )
        self.weights = weights / weights.sum() * max(len(cases), LEAST_WEIGHT)

    def timing(self, point: Array) -> Timing:
        return replace(self.base, **dict(zip(BOUNDS, np.exp(point).tolist())))

    def loss(self, attempt: tuple[Array, Array]) -> float:
        point, simulated = attempt
        return float(np.sum(self._residuals(point, np.log(simulated) - self._estimate(point), self.weights) ** 2))

    def solve(self, around: Array, simulated: Array, weights: Array, first: Array | None = None) -> Array:
        """Minimise the loss of the surrogate, scaled to agree with the simulator at `around`."""
        return least_squares(
            self._residuals,
            np.clip(around if first is None else first, self.lower + 1e-6, self.upper - 1e-6),
            bounds=(self.lower, self.upper),
            ftol=1e-4,
            max_nfev=40,
            args=(np.log(simulated) - self._estimate(around), weights),
        ).x

    def spreads(self, point: Array) -> Array:
        """Standard errors from the slopes alone, so a parameter that another can stand in for has a large one."""
        here = self._estimate(point)
        slopes = np.column_stack([(self._estimate(point + step) - here) / 0.01 for step in 0.01 * np.eye(len(point))])
        return np.sqrt(np.diag(np.linalg.inv(slopes.T @ slopes / NOISE**2 + 1e-2 * np.eye(len(point)))))

    def _estimate(self, point: Array) -> Array:
        return np.log(self.surrogate(self.timing(point))[:, 0])

    def _residuals(self, point: Array, correction: Array, weights: Array) -> Array:
        times = self.surrogate(self.timing(point))
        rows, pipes = self.pipe_cells
        return np.concatenate(
            [
                _robust(np.log(times[:, 0]) + correction - self.measured, weights),
                _robust(np.log(times[rows, pipes + 1] / self.pipe_us[rows, pipes]), PIPE_WEIGHT * weights[rows]),
                PRIOR_WEIGHT * (point - self.start),
            ]
        )


def _robust(errors: Array, weights: Array) -> Array:
    """Residuals whose squares lie halfway between Cauchy's loss and a soft L1."""
    cauchy, soft = np.log1p((errors / NOISE) ** 2), 2 * (np.hypot(1, errors / NOISE) - 1)
    return np.sign(errors) * NOISE * np.sqrt(weights * (cauchy + soft) / 2)


def _cross_validate(
    problem: _Problem, cases: Sequence[Case], point: Array, simulated: Array, folds: int
) -> list[float] | None:
    keys = sorted(
        {(case.group, case.fold_key) for case in cases}, key=lambda key: (key[0], zlib.crc32(key[1].encode()))
    )
    if min(folds, len(keys)) < 2:
        return None
    fold_of = {key: index % folds for index, key in enumerate(keys)}
    assigned = np.array([fold_of[case.group, case.fold_key] for case in cases])
    held_out = np.zeros(len(cases))
    for fold in np.unique(assigned):
        # Each fold starts afresh, so that the full fit's answer cannot leak into it through where the search stops.
        timing = problem.timing(problem.solve(point, simulated, problem.weights * (assigned != fold), problem.start))
        indices = np.flatnonzero(assigned == fold).tolist()
        held_out[indices] = simulate([cases[index] for index in indices], timing)
    return held_out.tolist()
