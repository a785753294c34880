"""From axes to points, and from their results to a table and a plot."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from compiler.errors import ChipError, LimitError
from npusim.batch.points import Point, make_point
from npusim.batch.schedule import Function, Pool
from npusim.options.settings import Settings
from npusim.results.schema import Columns, Row
from npusim.results.summary import FIGURES
from npusim.runs.plugins import check_plugins
from npusim.studies.folder import Batch, other_batch_in, run_batch
from npusim.studies.sweeps.axes import Axis
from npusim.studies.sweeps.pareto import Objective, mark_front

MAX_POINTS = 50_000
PLOT_FILE = "sweep.png"


class Study(NamedTuple):
    """What each point of a sweep is. By default it is one run."""

    point: Callable[[str, Settings, Row], Point] = lambda model, settings, _: make_point(model, settings)
    """From the model, its settings and the varied values."""
    work: Function | None = None
    figures: Columns = FIGURES
    keywords: Mapping[str, Any] = {}
    """Those that are no part of the settings."""
    headline: str = "latency_us"
    shown: tuple[str, ...] = ("samples_per_s", "dram_bytes", "bound")
    warnings: Sequence[str] = ()
    """Those of every point."""


class Sweep(NamedTuple):
    model: str
    axes: Sequence[Axis]
    objectives: Sequence[Objective]
    settings: Settings
    study: Study


def run_sweep(sweep: Sweep, pool: Pool, folder: Path, plot: bool = True) -> Batch:
    """The product of the axes, the last varying fastest. A varied key wins over the same one in the settings."""
    model, axes, objectives, settings, study = sweep
    if (count := math.prod(len(axis.values) for axis in axes)) > MAX_POINTS:
        raise LimitError(f"The sweep has {count:,} points, and the limit is {MAX_POINTS:,}. List fewer values.")
    settings.system(settings.chip())
    check_plugins(settings.plugins)
    labels, points = [], []
    for values in itertools.product(*(axis.values for axis in axes)):
        labels.append({axis.key: value for axis, value in zip(axes, values)})
        points.append(_point(model, settings, axes, labels[-1], study))

    def draw(rows: list[Row]) -> bytes:
        from npusim.studies.sweeps.plot import plot_png

        return plot_png(rows, axes, objectives, study.headline)

    def finish(rows: list[Row]) -> None:
        mark_front(rows, axes, objectives)
        for row in rows if study.warnings else ():
            row["warnings"] = [*study.warnings, *(row["warnings"] or ())]

    return run_batch(
        "sweep",
        _about(sweep),
        labels,
        points,
        pool,
        folder,
        columns={**{axis.key: type(axis.values[0]) for axis in axes}, "pareto": bool},
        pictures={PLOT_FILE: draw} if plot else {},
        work=study.work,
        figures=study.figures,
        finish=finish,
    )


def free_folder(sweep: Sweep, usual: Path) -> Path:
    """The usual folder; or if that holds another sweep, the first of USUAL-2, USUAL-3, ... that does not."""
    numbered = (usual.with_name(f"{usual.name}-{number}") for number in itertools.count(2))
    return next(own for own in itertools.chain([usual], numbered) if not other_batch_in(own, "sweep", _about(sweep)))


def _about(sweep: Sweep) -> dict[str, Any]:
    return {
        "model": sweep.model,
        "settings": {**sweep.settings.keywords, **sweep.study.keywords},
        "vary": {axis.key: axis.values for axis in sweep.axes},
        "objectives": [objective._asdict() for objective in sweep.objectives],
    }


def _point(model: str, settings: Settings, axes: Sequence[Axis], values: Row, study: Study) -> Point | str:
    try:
        for axis in axes:
            settings = axis.applied(settings, values[axis.key])
        return study.point(model, settings, values)
    except (ChipError, LimitError) as error:
        return str(error)
