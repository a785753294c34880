"""From axes to points, and from their results to a table and a plot."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from compiler.errors import ChipError, LimitError
from compiler.files import write_atomically
from npusim.batch import Pool
from npusim.batch.folder import Batch, run_batch
from npusim.batch.points import Point, make_point
from npusim.batch.schedule import Function
from npusim.batch.sweeps.axes import Axis
from npusim.batch.sweeps.pareto import Objective, mark_front
from npusim.results.schema import Columns, Row
from npusim.results.summary import FIGURES
from npusim.settings import Settings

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
    labels, points = [], []
    for values in itertools.product(*(axis.values for axis in axes)):
        labels.append({axis.key: value for axis, value in zip(axes, values)})
        points.append(_point(model, settings, axes, labels[-1], study))
    about = {
        "model": model,
        "settings": {**settings.keywords, **study.keywords},
        "vary": {axis.key: axis.values for axis in axes},
        "objectives": [objective._asdict() for objective in objectives],
    }
    batch = run_batch(
        "sweep",
        about,
        labels,
        points,
        pool,
        folder,
        columns={**{axis.key: type(axis.values[0]) for axis in axes}, "pareto": bool},
        later=[PLOT_FILE],
        work=study.work,
        figures=study.figures,
        finish=lambda rows: mark_front(rows, axes, objectives),
    )
    if plot and (succeeded := [row for row in batch.rows if row["error"] is None]):
        from npusim.batch.sweeps.plot import plot_png

        write_atomically(batch.folder / PLOT_FILE, plot_png(succeeded, axes, objectives, study.headline))
    return batch


def _point(model: str, settings: Settings, axes: Sequence[Axis], values: Row, study: Study) -> Point | str:
    try:
        for axis in axes:
            settings = axis.applied(settings, values[axis.key])
        return study.point(model, settings, values)
    except (ChipError, LimitError) as error:
        return str(error)
