"""Least squares over an engine's host times. The chip is left alone, so each kernel is simulated only once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from msgspec import structs
from scipy.optimize import least_squares

from npusim.results.validated import LEAST_ERRORS, Errors
from npusim.serving.deployment import Deployment
from npusim.serving.engine import Checked, Engine, HostCosts
from npusim.serving.figures import Floats, figures_of
from npusim.serving.request_files import Request

MAX_ROUNDS = 8
USUAL = HostCosts(
    request_us=1000,
    prompt_token_us=1,
    step_us=3000,
    sequence_us=20,
    gap_us=700,
    kernel_us=50,
    collective_us=100,
    piece_us=600,
    update_us=150,
)
"""Where a time starts that the engine lacks, since it moves by factors."""
_NAMES = HostCosts.__struct_fields__
_USUAL_ERROR = 0.05
_PULL = 0.04
"""A time that moves by a factor of e costs as much as an error of this share. So a free one stays."""
_MOST_FACTOR = 30


class Measured(NamedTuple):
    """A benchmark, and some of the figures that silicon gave for it."""

    name: str
    deployment: Deployment
    requests: Sequence[Request]
    figures: Mapping[str, float]
    weight: float = 1.0

    def predicted(self, host: HostCosts) -> dict[str, float]:
        deployment = replace(self.deployment, engine=structs.replace(self.deployment.engine, host=host))
        lanes = {name: layout.pp for name, layout in deployment.layouts.items()}
        figures = figures_of(deployment.run(self.requests), host, lanes)
        figures["duration_ms"] = 1000 * figures["duration"]
        return {key: figures[key] for key in self.figures}


class Fit(NamedTuple):
    engine: Engine
    before: list[dict[str, float]]
    after: list[dict[str, float]]
    """The predicted figures of each benchmark."""
    undetermined: list[str]


def fit(benchmarks: Sequence[Measured], start: Engine, advance: Callable[[], None] = lambda: None) -> Fit:
    """`advance` is called after each of at most `MAX_ROUNDS` rounds."""
    first = np.array([getattr(start.host, name) or getattr(USUAL, name) for name in _NAMES], dtype=float)

    def host_of(factors: Floats) -> HostCosts:
        return HostCosts(*(float(f"{time_us:.4g}") for time_us in first * np.exp(factors)))

    known: dict[HostCosts, Floats] = {}

    def errors(factors: Floats) -> Floats:
        if (host := host_of(factors)) not in known:
            rows = [(own.weight, own.figures, own.predicted(host)) for own in benchmarks]
            known[host] = np.array(
                [weight * np.log(max(1e-9, ours[key]) / theirs[key]) for weight, theirs, ours in rows for key in theirs]
            )
        return known[host]

    def slopes(factors: Floats) -> Floats:
        """Over wide steps, since a host that the device hides has no slope nearby."""
        steps = np.eye(len(factors))
        found = np.array([errors(factors + 0.15 * step) - errors(factors) for step in steps]).T / 0.15
        advance()
        return np.vstack([found, _PULL * steps])

    found = least_squares(
        lambda factors: np.concatenate([errors(factors), _PULL * factors]),
        np.zeros(len(_NAMES)),
        slopes,
        bounds=(-np.log(_MOST_FACTOR), np.log(_MOST_FACTOR)),
        loss="soft_l1",
        f_scale=_USUAL_ERROR,
        max_nfev=MAX_ROUNDS,
        ftol=1e-2,
    )
    free = np.abs(found.jac[: -len(_NAMES)]).max(axis=0) < 1e-3
    host = host_of(found.x)
    before, after = ([own.predicted(costs) for own in benchmarks] for costs in (start.host, host))
    engine = structs.replace(start, host=host, checked=_checked(benchmarks, after) or start.checked)
    return Fit(engine, before, after, [name for name, is_free in zip(_NAMES, free) if is_free])


def _checked(benchmarks: Sequence[Measured], predicted: Sequence[Mapping[str, float]]) -> Checked | None:
    """From the errors that are left, widened since the fit has seen them."""
    pairs = [
        (theirs, ours[key]) if key.endswith("throughput") else (ours[key], theirs)
        for own, ours in zip(benchmarks, predicted)
        for key, theirs in own.figures.items()
    ]
    return Checked((errors := Errors.of(pairs)).low, errors.high) if len(pairs) >= LEAST_ERRORS else None
