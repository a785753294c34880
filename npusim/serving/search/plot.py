"""The search as a picture: tokens a second for each chip against tokens a second for each user."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from npusim.export.pictures import BESIDE, FRONT_COLOUR, drawing, png_of
from npusim.results.schema import Row
from npusim.serving.search.wording import layout_text

_X, _Y = "output_throughput_per_user", "output_throughput_per_chip"


def plot_png(title: str, candidates: Sequence[Row], best: Row | None, limits: Mapping[str, Any]) -> bytes:
    """A colour for each count of chips. Those that miss a limit are hollow."""
    rows = [row for row in candidates if row[_X]]
    with drawing():
        figure = Figure(figsize=(7.6, 4.4), layout="constrained")
        panel = figure.add_subplot(title=title)
        for number, chips in enumerate(sorted({row["chips"] for row in rows})):
            colour = f"C{number % 10}"
            panel.scatter([], [], color=colour, label=f"{chips} chip{'s' * (chips > 1)}")
            for row in (row for row in rows if row["chips"] == chips):
                panel.scatter(row[_X], row[_Y], edgecolors=colour, facecolors=colour if row["meets"] else "none")
        panel.scatter([], [], edgecolors="0.4", facecolors="none", label="misses a limit")
        if limits["tpot_ms"]:
            panel.axvline(
                1000 / limits["tpot_ms"], color="0.4", linestyle=":", label=f"TPOT of {limits['tpot_ms']:g} ms"
            )
        if best and best[_X]:
            label = f"best: {layout_text(best)}"
            panel.scatter(
                best[_X], best[_Y], s=220, edgecolors=FRONT_COLOUR, facecolors="none", linewidths=2, label=label
            )
        panel.set(xlabel="Output tokens a second for each user", ylabel="Output tokens a second for each chip")
        panel.set_xlim(0, 1.05 * panel.get_xlim()[1])
        panel.set_ylim(0, 1.12 * max(row[_Y] for row in rows))
        panel.legend(labelspacing=1, **BESIDE)
        return png_of(figure)
