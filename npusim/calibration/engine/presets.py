"""Refits the built-in engines: `python -m npusim.calibration.engine.presets MEASUREMENTS`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from msgspec import to_builtins

from compiler.files.toml import toml_text
from compiler.target.values import nested, values_of
from npusim.calibration.engine.benchmarks import Case, read_cases
from npusim.calibration.engine.fit import USUAL, fit, times_of
from npusim.calibration.fitting import cross_fitted
from npusim.calibration.page import fitting_command, publish
from npusim.results.errors import Errors
from npusim.serving.engine import Checked, Engine
from npusim.serving.engines import ENGINES, FITTED, engine_presets

NAMES = ("vllm-ascend", "sglang")
_PULL = 0.1
"""More than for a user's own server: these benchmarks come from many hosts and releases, and disagree."""
_QUANTILES = (0.1, 0.9)


class Scored(NamedTuple):
    case: Case
    key: str
    predicted: float

    @property
    def slowness(self) -> float:
        """Measured over predicted time."""
        predicted, measured = times_of(self.key, self.predicted, self.case.measured.figures[self.key])
        return measured / predicted

    @property
    def is_in_range(self) -> bool:
        checked = ENGINES.load(self.case.engine or NAMES[0]).checked
        if self.case.measured.deployment.chips == 1:
            return checked.low <= self.slowness <= checked.high
        return checked.linked_low <= self.slowness <= checked.linked_high


def scored(cases: Iterable[Case], engine: Engine) -> list[Scored]:
    return [Scored(case, *figure) for case in cases for figure in case.measured.predicted(engine).items()]


def range_of(scores: Sequence[Scored]) -> tuple[float, float]:
    """Each model counts by its grade alone, since its benchmarks err alike. It always holds the prediction."""
    models = [score.case.model for score in scores]
    weights = [score.case.measured.weight / models.count(score.case.model) for score in scores]
    low, high = np.quantile([score.slowness for score in scores], _QUANTILES, weights=weights, method="inverted_cdf")
    return round(min(1.0, float(low)), 2), round(max(1.0, float(high)), 2)


def table(title: str, scores: Sequence[Scored]) -> str:
    groups: dict[str, list[Scored]] = defaultdict(list)
    for score in scores:
        chips = "one chip" if score.case.measured.deployment.chips == 1 else "several chips"
        for group in (chips, "TTFT") if "ttft" in score.key else (chips,):
            groups[f"{score.case.engine or 'other engines'}, {group}"].append(score)
    lines = [f"| {title} | Rows | Median % | p90 % | Signed median % | In the range |", "|---|--:|--:|--:|--:|--:|"]
    for group, own in sorted(groups.items()):
        rows, median, p90, _, bias = Errors.of(
            (score.predicted, score.case.measured.figures[score.key]) for score in own
        )
        held = sum(score.is_in_range for score in own) / rows
        lines.append(f"| {group} | {rows} | {median:.0f} | {p90:.0f} | {bias:+.0f} | {held:.0%} |")
    return "\n".join(lines)


class _Refitted(NamedTuple):
    values: Mapping[str, float]
    remarks: Mapping[str, str]


def _fitted(folder: Path, name: str, left_out: Sequence[str]) -> _Refitted:
    """From the usual values, and to this engine's own benchmarks alone."""
    cases = [case for case in read_cases(folder) if case.engine == name and case.model not in left_out]
    rows = Counter(case.model for case in cases for _ in case.measured.figures)
    # A model with many figures counts for more than one with few, but not in proportion.
    benchmarks = [case.measured._replace(weight=case.measured.weight * rows[case.model] ** -0.25) for case in cases]
    found = fit(benchmarks, ENGINES.overridden(engine_presets(fitted=False)[name], USUAL), pull=_PULL)
    remarks = dict.fromkeys(found.undetermined, "the data does not determine it")
    remarks |= dict.fromkeys(found.at_bound, "at its limit")
    return _Refitted({key: values_of(found.engine)[key] for key in USUAL}, remarks)


def _submitted(workers: ProcessPoolExecutor, folder: Path, name: str, left_out: Sequence[str]) -> Future[_Refitted]:
    return workers.submit(_fitted, folder, name, left_out)


def _checked(held_out: Sequence[Scored], name: str) -> Checked:
    """The engines have too few models for a range each. One that never ran on one chip takes the wider range there."""
    alone = [own for own in held_out if own.case.measured.deployment.chips == 1 and own.case.engine == name]
    linked = [own for own in held_out if own.case.measured.deployment.chips > 1]
    return Checked(*range_of(alone or linked), *range_of(linked), linked[0].case.measured.deployment.chip.architecture)


def refit(folder: Path) -> list[Scored]:
    """Returns each figure as predicted by a fit that saw no benchmark of its model."""
    cases, held_out = read_cases(folder), []
    with ProcessPoolExecutor() as workers:
        whole = {name: workers.submit(_fitted, folder, name, ()) for name in NAMES}
        without = {}
        for name in NAMES:
            models = sorted({case.model for case in cases if case.engine == name})
            without[name] = cross_fitted(models, len(models), partial(_submitted, workers, folder, name))
        for name, fits in without.items():
            for model, found in fits.items():
                engine = ENGINES.overridden(engine_presets(fitted=False)[name], found.result().values)
                held_out += scored((case for case in cases if (case.engine, case.model) == (name, model)), engine)
    tables = {}
    for name, found in whole.items():
        checked = _checked(held_out, name)
        tables[name] = nested({**found.result().values}) | {"checked": to_builtins(checked)}
    remarks = {f"{name}.{key}": text for name, own in whole.items() for key, text in own.result().remarks.items()}
    heading = "The engines' costs, fitted to benchmarks, and their range. Generated: see docs/reference/engines.md."
    FITTED.write_text(toml_text(tables, heading, remarks), encoding="utf-8")
    engine_presets.cache_clear()
    return held_out


@fitting_command(__doc__)
def main(folder: Path, score: bool, docs: Path | None) -> None:
    if not score:
        publish({"engines left out": table("Each model left out", refit(folder))}, docs)
    cases = read_cases(folder, set_aside=score)
    scores = [own for case in cases for own in scored([case], ENGINES.load(case.engine or NAMES[0]))]
    if score:
        publish({"engines kept out": table("Kept out", scores)}, docs)
    else:
        click.echo("\n" + table("With the shipped values", scores))


if __name__ == "__main__":
    main()
