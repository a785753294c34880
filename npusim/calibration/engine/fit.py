"""Least squares over an engine's host times. The chip is left alone, so each kernel is simulated only once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from msgspec import structs

from compiler.target.values import values_of
from npusim.calibration.fitting import Bounds, Search, solve
from npusim.results.validated import LEAST_ERRORS, Range
from npusim.serving.deployment import Deployment
from npusim.serving.engine import Checked, Engine
from npusim.serving.engines import ENGINES
from npusim.serving.figures import Floats, figures_of
from npusim.serving.request_files import Request

MAX_ROUNDS = 15
USUAL = {
    "host.request_us": 1000,
    "host.prompt_token_us": 1,
    "host.step_us": 2500,
    "host.sequence_us": 20,
    "host.gap_us": 700,
    "host.kernel_us": 55,
    "host.triton_us": 300,
    "host.collective_us": 200,
    "host.wait_us": 200,
    "host.piece_us": 700,
    "host.update_us": 150,
    "host.draft_us": 700,
    "host.join_us": 20,
    "kernels.triton_us": 10,
    "kernels.linear_prefill_factor": 4,
}
"""The values that are fitted. One that the engine lacks starts here, since they move by factors."""
_SEARCH = Search(pull=0.04, noise=0.05, rounds=MAX_ROUNDS, tolerance=1e-2, step=0.15)
"""Slopes are taken over wide steps, since a host that the device hides has none nearby."""
_MOST_FACTOR = 30


class Measured(NamedTuple):
    """A benchmark, and some of the figures that silicon gave for it."""

    name: str
    deployment: Deployment
    requests: Sequence[Request]
    figures: Mapping[str, float]
    weight: float = 1.0

    def predicted(self, engine: Engine) -> dict[str, float]:
        """With the fitted values of this engine."""
        own = structs.replace(self.deployment.defaults, host=engine.host, kernels=engine.kernels)
        figures = figures_of(replace(self.deployment, defaults=own).run(self.requests), engine.host)
        figures["duration_ms"] = 1000 * figures["duration"]
        return {key: figures[key] for key in self.figures}


class Fit(NamedTuple):
    engine: Engine
    before: list[dict[str, float]]
    after: list[dict[str, float]]
    """The predicted figures of each benchmark."""
    undetermined: list[str]
    at_bound: list[str]


def fit(
    benchmarks: Sequence[Measured],
    start: Engine,
    advance: Callable[[], None] = lambda: None,
    pull: float = _SEARCH.pull,
) -> Fit:
    """`advance` is called after each of at most `MAX_ROUNDS` rounds."""
    first = np.array([values_of(start)[name] or usual for name, usual in USUAL.items()], dtype=float)

    def engine_of(factors: Floats) -> Engine:
        return ENGINES.overridden(start, {name: f"{value:.4g}" for name, value in zip(USUAL, first * np.exp(factors))})

    known: dict[Engine, Floats] = {}

    def errors(factors: Floats) -> Floats:
        if (engine := engine_of(factors)) not in known:
            rows = [(own.weight, own.figures, own.predicted(engine)) for own in benchmarks]
            known[engine] = np.array(
                [weight * np.log(max(1e-9, ours[key]) / theirs[key]) for weight, theirs, ours in rows for key in theirs]
            )
        return known[engine]

    bounds = Bounds(np.full(len(USUAL), -np.log(_MOST_FACTOR)), np.full(len(USUAL), np.log(_MOST_FACTOR)))
    found = solve(errors, np.zeros(len(USUAL)), bounds, _SEARCH._replace(pull=pull), advance=advance)
    engine = engine_of(found.point)
    before, after = ([own.predicted(each) for own in benchmarks] for each in (start, engine))
    engine = structs.replace(engine, checked=_checked(start.checked, benchmarks, after))
    return Fit(
        engine,
        before,
        after,
        *(list(compress(USUAL, own)) for own in (found.undetermined, bounds.reached_by(found.point))),
    )


def times_of(key: str, predicted: float, measured: float) -> tuple[float, float]:
    """A figure and its measurement, as amounts that grow with time."""
    return (1 / predicted, 1 / measured) if key.endswith("throughput") else (predicted, measured)


def _checked(earlier: Checked, benchmarks: Sequence[Measured], predicted: Sequence[Mapping[str, float]]) -> Checked:
    """From the errors that are left, widened since the fit has seen them. Too few only widen the earlier range."""
    for prefix, linked in (("", False), ("linked_", True)):
        pairs = [
            times_of(key, ours[key], theirs)
            for own, ours in zip(benchmarks, predicted)
            for key, theirs in own.figures.items()
            if (own.deployment.layout.chips > 1) == linked
        ]
        low, high = getattr(earlier, f"{prefix}low"), getattr(earlier, f"{prefix}high")
        if len(pairs) >= LEAST_ERRORS:
            errors = Range.of(pairs)
            low, high = errors.low, errors.high
        elif pairs and high:
            ratios = [round(measured / ours, 3) for ours, measured in pairs]
            low, high = min(low, *ratios), max(high, *ratios)
        earlier = structs.replace(earlier, misfit_percent=0.0, **{f"{prefix}low": low, f"{prefix}high": high})
    return structs.replace(earlier, architecture=benchmarks[0].deployment.chip.architecture)
