"""A calibration as a picture: predicted against simulated times, the spread of errors, and regret."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from npusim.calibration.partition.report import Tables, errors, regrets
from npusim.results.schema import Row

_COLOURS = {"before": "0.65", "after": "#d1495b"}


def plot_png(tables: Tables, title: str) -> bytes:
    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}):
        figure = Figure(figsize=(10, 7.6), layout="constrained")
        kernels, spread, models, regret = (figure.add_subplot(2, 2, number + 1) for number in range(4))
        _against_simulated(kernels, tables.kernels, f"{len(tables.kernels):,} subgraphs", 4)
        _against_simulated(models, tables.plans, f"{len(tables.plans)} whole plans, by rules and by cost", 14)
        for offset, (name, colour) in enumerate(_COLOURS.items()):
            ordered = np.sort(errors(tables.kernels, name))
            spread.plot(ordered, np.arange(1, len(ordered) + 1) / len(ordered), color=colour, label=name)
            shares = regrets(tables, name)
            regret.bar(np.arange(len(shares)) + 0.8 + 0.4 * offset, shares, 0.4, color=colour, label=name)
        spread.set(title="Subgraphs within an error", xlabel="error", xlim=(0, 0.2), ylim=(0, 1))
        regret.set(title="Regret on small graphs", xlabel="small graph", ylabel="slower than the best partition by")
        regret.set_ylim(bottom=0)
        regret.locator_params("x", integer=True)
        for axis in (spread.xaxis, spread.yaxis, regret.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        spread.grid(alpha=0.25)
        kernels.legend(frameon=False, markerscale=3)
        figure.suptitle(title, fontweight="bold")
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
    return buffer.getvalue()


def _against_simulated(panel: Axes, rows: Sequence[Row], title: str, size: float) -> None:
    simulated = [row["simulated_us"] for row in rows]
    for name, colour in _COLOURS.items():
        panel.scatter(simulated, [row[f"{name}_us"] for row in rows], s=size, c=colour, linewidths=0, label=name)
    ends = min(simulated) / 1.5, max(simulated) * 1.5
    panel.plot(ends, ends, color="black", linewidth=0.6)
    panel.set(title=title, xscale="log", yscale="log", xlabel="simulated (us)", ylabel="predicted (us)")
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter("")
