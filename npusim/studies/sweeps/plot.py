"""A sweep as a picture: latency along each varied key, then the Pareto front."""

import math
from collections import defaultdict
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from npusim.export.pictures import BESIDE, FRONT_COLOUR, drawing, png_of
from npusim.results.schema import Row
from npusim.results.units import labelled
from npusim.studies.sweeps.axes import Axis
from npusim.studies.sweeps.pareto import Objective

_MOST_LABELLED_LINES = 8
_MOST_TICKS = 10


def plot_png(
    rows: Sequence[Row], axes: Sequence[Axis], objectives: Sequence[Objective], y: str = "latency_us"
) -> bytes:
    varied = [axis for axis in axes if len(axis.values) > 1] or list(axes[:1])
    count = len(varied) + (len(objectives) > 1)
    columns = min(count, 2)
    with drawing():
        figure = Figure(figsize=(6.2 * columns, 3.8 * math.ceil(count / columns)), layout="constrained")
        panels = [figure.add_subplot(math.ceil(count / columns), columns, number + 1) for number in range(count)]
        for panel, axis in zip(panels, varied):
            _along(panel, rows, axis, [other for other in varied if other is not axis], y)
        if len(objectives) > 1:
            _front(panels[-1], rows, objectives)
        chips = {row["soc"] for row in rows}
        figure.suptitle(rows[0]["model"] + (f" on {chips.pop()}" if len(chips) == 1 else ""), fontweight="bold")
        return png_of(figure)


def _along(panel: Axes, rows: Sequence[Row], axis: Axis, others: Sequence[Axis], y: str) -> None:
    """A line for each combination of the other keys; with too many to name, they are grey and the lowest stands out."""
    places = {value: value if axis.is_numeric else position for position, value in enumerate(axis.values)}
    lines = defaultdict(list)
    for row in sorted(rows, key=lambda row: places[row[axis.key]]):
        name = ", ".join(labelled(other.key, row[other.key]) for other in others)
        lines[name].append((places[row[axis.key]], row[y]))
    if len(lines) > _MOST_LABELLED_LINES:
        panel.add_collection(LineCollection(list(lines.values()), colors="0.7", linewidths=0.6))
        lowest = dict(
            sorted((point for line in lines.values() for point in line), key=lambda point: (point[0], -point[1]))
        )
        lines = defaultdict(list, {"lowest": list(lowest.items())})
    for name, points in lines.items():
        panel.plot(*zip(*points), marker="o", markersize=4, linestyle="-" if axis.is_numeric else ":", label=name)
    if others:
        panel.legend(title=",\n".join(other.key for other in others), **BESIDE)
    _scale(panel, "y", y, [row[y] for row in rows])
    _scale(panel, "x", axis.key, list(places.values()))
    if len(places) <= _MOST_TICKS or not axis.is_numeric:
        names = [labelled(axis.key, value) for value in places]
        slanted = sum(map(len, names)) > 36
        panel.set_xticks(list(places.values()), names, rotation=30 * slanted, ha="right" if slanted else "center")
        panel.xaxis.set_minor_locator(NullLocator())


def _front(panel: Axes, rows: Sequence[Row], objectives: Sequence[Objective]) -> None:
    y, x = (objective.column for objective in objectives[:2])
    rows = [row for row in rows if row[x] is not None and row[y] is not None]
    for on_front, colour, label in ((False, "0.7", "dominated"), (True, FRONT_COLOUR, "Pareto front")):
        if chosen := [row for row in rows if row["pareto"] == on_front]:
            panel.scatter([row[x] for row in chosen], [row[y] for row in chosen], s=20, c=colour, label=label, zorder=3)
    if len(objectives) > 2:
        panel.set_title(f"the front also weighs {', '.join(objective.column for objective in objectives[2:])}", size=8)
    if rows:
        panel.legend(**BESIDE)
        _scale(panel, "x", x, [row[x] for row in rows])
        _scale(panel, "y", y, [row[y] for row in rows])


def _scale(panel: Axes, direction: str, column: str, values: Sequence[float]) -> None:
    """Logarithmic over a wide range."""
    axis = panel.xaxis if direction == "x" else panel.yaxis
    axis.set_label_text(column)
    if min(values) > 0 and max(values) >= 8 * min(values):
        (panel.set_xscale if direction == "x" else panel.set_yscale)("log")
        binary = column.endswith("_bytes")
        axis.set_major_locator(LogLocator(2, numticks=7) if binary else LogLocator(10, (1, 2, 5), numticks=12))
        axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: labelled(column, value)))
