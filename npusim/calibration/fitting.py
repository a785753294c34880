"""The one fitter and the one cross-validation. Values are fitted as logarithms, to the logarithms of times."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from compiler.ops import Array
from npusim.results.errors import Errors

Key = TypeVar("Key", bound=Hashable)
_NEAR_BOUND = 0.01
_NO_SLOPE = 1e-3


class Bounds(NamedTuple):
    least: Array
    most: Array

    def reached_by(self, point: Array) -> Array:
        """A value on its bound stands in for a mechanism that is missing."""
        return np.isclose(point, self.least, atol=_NEAR_BOUND) | np.isclose(point, self.most, atol=_NEAR_BOUND)


class Search(NamedTuple):
    """How a fit looks for its values."""

    pull: float
    """The error that a move by a factor of e counts as. It decides only what the data leaves open."""
    noise: float | None
    """Errors beyond this count in proportion, not by their square. None if the caller weighs them itself."""
    rounds: int
    tolerance: float = 1e-4
    step: float | None = None
    """Over which slopes are taken, where they vanish close by."""


class Solution(NamedTuple):
    point: Array
    undetermined: Array
    """Whether each value moves no error."""


def solve(
    errors: Callable[[Array], Array],
    first: Array,
    bounds: Bounds,
    search: Search,
    anchor: Array | None = None,
    advance: Callable[[], None] = lambda: None,
) -> Solution:
    """Least squares from `first`, with a pull towards `anchor` or else `first`. `advance` follows each wide slope."""
    from scipy.optimize import least_squares

    def residuals(point: Array) -> Array:
        return np.concatenate([errors(point), search.pull * (point - (first if anchor is None else anchor))])

    def slopes(point: Array) -> Array:
        assert search.step
        here, steps = residuals(point), np.where(point + search.step < bounds.most, search.step, -search.step)
        found = np.column_stack([(residuals(point + move) - here) / step for move, step in zip(np.diag(steps), steps)])
        advance()
        return found

    found = least_squares(
        residuals,
        first,
        slopes if search.step else "2-point",
        bounds=bounds,
        loss="soft_l1" if search.noise else "linear",
        f_scale=search.noise or 1.0,
        ftol=search.tolerance,
        max_nfev=search.rounds,
    )
    return Solution(found.x, np.abs(found.jac[: -len(first)]).max(axis=0) < _NO_SLOPE)


Fitted = TypeVar("Fitted")


def cross_fitted(keys: Iterable[Key], folds: int, fit_without: Callable[[Sequence[Key]], Fitted]) -> dict[Key, Fitted]:
    """For each key, a fit that saw none of its rows. Keys are dealt to the folds in turn.

    It is empty if there are too few keys or folds to hold any out.
    """
    distinct = list(dict.fromkeys(keys))
    fits: dict[Key, Fitted] = {}
    if (folds := min(folds, len(distinct))) > 1:
        for fold in range(folds):
            held = distinct[fold::folds]
            fits |= dict.fromkeys(held, fit_without(held))
    return fits


def is_worse(predicted: Sequence[float], earlier: Sequence[float], measured: Sequence[float]) -> bool:
    """Whether predictions are further from the measurements than earlier ones were, at the median or on average."""
    new, old = (Errors.of(zip(times, measured)) for times in (predicted, earlier))
    return new.median_percent > old.median_percent or new.mean_percent > old.mean_percent
