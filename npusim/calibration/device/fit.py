"""Fitting a chip's parameters to measured cases, with a robust loss, bounds and cross-validation."""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from compiler.ops import Array
from npusim.calibration.device.cases import WHOLE_MODELS, Case, simulate
from npusim.calibration.device.parameters import ASCENDING, BARRIER, BARRIER_BOUNDS, BOUNDS, Parameters
from npusim.calibration.device.surrogate import Surrogate
from npusim.calibration.fitting import Bounds, Search, cross_fitted, is_worse, solve

NOISE = 0.1
"""Log errors beyond this count less than in proportion, so that slow fallback paths do not drag the fit."""
SEARCH = Search(pull=0.15, noise=None, rounds=6)
ORDER_WEIGHT = 30
"""The pull that keeps `ASCENDING` in order."""
PIPE_WEIGHT = 0.4
"""What a measured pipe time counts for, beside its kernel's duration. It tells a unit's rate from other costs."""
LEAST_PIPE_US = 1.0
MODEL_WEIGHT = 8
"""A whole model stands for many kernels."""
LEAST_WEIGHT = 100
"""However few the cases, together they weigh as much against that pull as this many."""
UNDETERMINED_SPREAD = 0.35
"""A parameter is undetermined if the data alone leaves its logarithm this uncertain."""
REWEIGHTINGS = 8
ROUNDS = 2
FOLDS = 5


@dataclass(frozen=True, slots=True)
class Fit:
    parameters: Parameters
    undetermined: tuple[str, ...]
    at_bound: tuple[str, ...]
    before_us: list[float]
    after_us: list[float]
    held_out_us: list[float] | None
    """Each case under parameters that were fitted without its fold. None if there are too few folds."""
    held_out_parameters: list[Parameters] | None = None
    """Those, for each case."""
    fitted: tuple[str, ...] = tuple(BOUNDS)

    def or_start(self, cases: Sequence[Case], start: Parameters) -> "Fit":
        """The start itself, if the fit predicts held-out cases worse than that does."""
        measured = [case.measured_us for case in cases]
        if self.held_out_us is None or not is_worse(self.held_out_us, self.before_us, measured):
            return self
        return Fit(
            start, self.fitted, (), self.before_us, self.before_us, self.before_us, [start] * len(cases), self.fitted
        )

    def remark(self, name: str) -> str:
        remarks = ["at its limit"] * (name in self.at_bound)
        return "; ".join(remarks + ["the data does not determine it"] * (name in self.undetermined))


def fit(
    cases: Sequence[Case],
    start: Parameters,
    folds: int = FOLDS,
    advance: Callable[[], None] = lambda: None,
    names: Sequence[str] = tuple(BOUNDS),
) -> Fit:
    """The estimate gives the slopes, and the simulator corrects it. `advance` is called `ROUNDS` + 2 times."""
    problem = Problem(cases, start, names)
    before_us = after_us = simulate(cases, start)
    advance()
    # The loss has several minima, so the search starts from the chip's present values too.
    firsts = [problem.start] + [problem.point(own) for own in {Parameters.of(cases[0].chip)} - {start}]
    point = problem.start
    for done in range(ROUNDS):
        problem.agree(problem.parameters(point) if done else start, after_us)
        point = min(
            (problem.solve(problem.weights, first) for first in ([point] if done else firsts)), key=problem.loss
        )
        after_us = simulate(cases, problem.parameters(point))
        advance()
    problem.agree(problem.parameters(point), after_us)
    held_out = problem.cross_validate(cases, folds)
    advance()
    determined = {name for name, spread in zip(problem.names, problem.spreads(point)) if spread <= UNDETERMINED_SPREAD}
    limits = problem.bounds.reached_by(point)
    return Fit(
        problem.parameters(point),
        tuple(name for name in problem.limits if name not in determined),
        tuple(name for name, limit in zip(problem.names, limits) if limit),
        before_us,
        after_us,
        [time_us for time_us, _ in held_out] or None,
        [parameters for _, parameters in held_out] or None,
        tuple(problem.limits),
    )


class Problem:
    """Works on the logarithms of the times, and of the parameters that any of them depends on."""

    def __init__(self, cases: Sequence[Case], start: Parameters, names: Sequence[str] = tuple(BOUNDS)) -> None:
        self.base, self.surrogate = start, Surrogate(cases)
        self.measured, self.correction = np.log([case.measured_us for case in cases]), np.zeros(len(cases))
        at_start = self.surrogate(start)
        self.pipe_us = np.array([case.pipe_us for case in cases])
        self.pipe_cells = np.nonzero((self.pipe_us > LEAST_PIPE_US) & (at_start[:, 1:] > 0))
        self.limits = {name: BOUNDS[name] for name in names}
        self.limits |= {BARRIER: BARRIER_BOUNDS} if any(case.has_stages for case in cases) else {}
        self.names = [
            name
            for name, limits in self.limits.items()
            if name in ASCENDING or any((self.surrogate(start.changed({name: x})) != at_start).any() for x in limits)
        ]
        self.ascending = [self.names.index(name) for name in ASCENDING if name in self.names]
        lower, upper = np.log([self.limits[name] for name in self.names]).T
        self.start = self.point(start)
        self.bounds = Bounds(np.minimum(lower, self.start), np.maximum(upper, self.start))
        # A large family counts for more than a small one, but not in proportion.
        sizes = Counter((case.source, case.group) for case in cases)
        weights = np.array([sizes[case.source, case.group] ** -0.5 for case in cases])
        weights *= [MODEL_WEIGHT if case.group == WHOLE_MODELS else 1 for case in cases]
        self.weights = weights / weights.sum() * max(len(cases), LEAST_WEIGHT)

    def point(self, parameters: Parameters) -> Array:
        """A value of zero stands for the middle of its limits."""
        return np.log([parameters.value(name) or math.sqrt(math.prod(self.limits[name])) for name in self.names])

    def loss(self, point: Array) -> float:
        """Over the cases alone, halfway between Cauchy's loss and a soft L1."""
        squares = 1 + ((self.estimate(point) - self.measured) / NOISE) ** 2
        return float(self.weights @ (np.log(squares) + 2 * (np.sqrt(squares) - 1)))

    def parameters(self, point: Array) -> Parameters:
        values = dict(zip(self.names, np.exp(point).tolist()))
        return self.base.changed(values)

    def agree(self, parameters: Parameters, simulated_us: Sequence[float]) -> None:
        """Scale each case's estimate so that it gives the simulator's time under these parameters."""
        self.correction = np.log(simulated_us) - np.log(self.surrogate(parameters)[:, 0])

    def estimate(self, point: Array) -> Array:
        return np.log(self.surrogate(self.parameters(point))[:, 0]) + self.correction

    def solve(self, weights: Array, first: Array) -> Array:
        """Least squares, again and again, with each error weighted as the robust loss would have it."""
        point = np.clip(first, self.bounds.least + 1e-6, self.bounds.most - 1e-6)
        weights = np.concatenate([weights, PIPE_WEIGHT * weights[self.pipe_cells[0]]])
        for _ in range(REWEIGHTINGS):
            scales = np.sqrt(weights * _robust_weights(self._errors(point)))
            point = solve(partial(self._residuals, scales=scales), point, self.bounds, SEARCH, self.start).point
        point[self.ascending] = np.maximum.accumulate(point[self.ascending])
        return point

    def spreads(self, point: Array) -> Array:
        """Standard errors from the slopes alone, so a parameter that another can stand in for has a large one."""
        here = self.estimate(point)
        slopes = np.column_stack([(self.estimate(point + step) - here) / 0.01 for step in 0.01 * np.eye(len(point))])
        return np.sqrt(np.diag(np.linalg.inv(slopes.T @ slopes / NOISE**2 + 1e-2 * np.eye(len(point)))))

    def cross_validate(self, cases: Sequence[Case], folds: int) -> list[tuple[float, Parameters]]:
        """For each case, its time and the parameters of a fit without its fold. Empty with too few folds."""
        keys = sorted(
            {(case.group, case.fold_key) for case in cases}, key=lambda key: (key[0], zlib.crc32(key[1].encode()))
        )
        own = [(case.group, case.fold_key) for case in cases]

        def predicted_without(held: Sequence[tuple[str, str]]) -> tuple[Array, Parameters]:
            # Each fold starts afresh, so that the full fit's answer cannot leak into it through where the search stops.
            left_out = set(held)
            point = self.solve(self.weights * [key not in left_out for key in own], self.start)
            return np.exp(self.estimate(point)), self.parameters(point)

        predicted = cross_fitted(keys, folds, predicted_without)
        return [(float(predicted[key][0][at]), predicted[key][1]) for at, key in enumerate(own) if predicted]

    def _errors(self, point: Array) -> Array:
        """Of the cases, then of their pipes."""
        times, (rows, pipes) = self.surrogate(self.parameters(point)), self.pipe_cells
        of_pipes = np.log(times[rows, pipes + 1] / self.pipe_us[rows, pipes])
        return np.concatenate([np.log(times[:, 0]) + self.correction - self.measured, of_pipes])

    def _residuals(self, point: Array, scales: Array) -> Array:
        disorder = np.minimum(0, np.diff(point[self.ascending]))
        return np.concatenate([scales * self._errors(point), ORDER_WEIGHT * disorder])


def _robust_weights(errors: Array) -> Array:
    """The slopes of `Problem.loss` in the squared errors."""
    squares = 1 + (errors / NOISE) ** 2
    return (1 / squares + 1 / np.sqrt(squares)) / 2
