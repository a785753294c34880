"""The files that a replay writes: the profile with its predictions, and the plot."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from compiler.errors import OptionError
from compiler.files import PathLike, write_file
from npusim.silicon.profiles import Profile
from npusim.silicon.profiles.table import column_key, csv_text
from npusim.silicon.replay.comparison import Entry
from npusim.silicon.replay.prediction import Prediction

PREDICTED, NOTE = "Predicted(us)", "Note"
PLOT_FORMATS = ("png", "svg", "pdf")
PREDICTIONS_FILE = "a table of predictions"
PLOT_FILE = "a plot"
_FIRST_IDEOGRAPH = "\u2e80"
_MARKERS = "os^Dv<>PX*"


def write_predictions(path: PathLike, profile: Profile, predictions: Sequence[Prediction]) -> None:
    """An earlier replay's two columns are replaced. A `Note` of the user's own is kept as `Input Note`."""
    table = profile.table
    stale = ("predictedus", "note") if table.column("predictedus") is not None else ()
    kept = [position for position, title in enumerate(table.header) if column_key(title) not in stale]
    header = ["Input Note" if column_key(table.header[i]) == "note" else table.header[i] for i in kept]
    records = ([*(record[i] for i in kept), *_cells(own)] for record, own in zip(table.records, predictions))
    text = csv_text([[*header, PREDICTED, NOTE], *records])
    needs_mark = not text.isascii() and max(text) >= _FIRST_IDEOGRAPH  # or Excel takes it for the local code page
    write_file(path, "\ufeff" * needs_mark + text, PREDICTIONS_FILE)


def _cells(prediction: Prediction) -> tuple[str, str]:
    if prediction.duration_us is None:
        return "", f"not modelled: {prediction.note}"
    return f"{prediction.duration_us:.3f}", prediction.note


def plot_format(path: PathLike) -> str:
    if (suffix := Path(path).suffix.lower()[1:]) not in PLOT_FORMATS:
        raise OptionError(f"Cannot draw '{path}'. End the plot's name with .{', .'.join(PLOT_FORMATS)}.")
    return suffix


def draw(path: PathLike, entries: Sequence[Entry], title: str) -> None:
    """At least one entry must have both times."""
    compared = (entry for entry in entries if entry.measured_us and entry.predicted_us)
    points = ((entry.family, entry.measured_us, entry.predicted_us) for entry in compared)
    write_file(path, picture_of(points, title, plot_format(path)), PLOT_FILE)


def picture_of(points: Iterable[tuple[str, float, float]], title: str, file_format: str) -> bytes:
    """Predicted against measured time on logarithmic axes. A point is a family, a measured and a predicted time."""
    from matplotlib.figure import Figure

    points = sorted(set(points))
    times = [time for point in points for time in point[1:]]
    limits = (min(times) / 1.5, max(times) * 1.5)
    figure = Figure(figsize=(6.4, 6.4), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", xlim=limits, ylim=limits, aspect="equal")
    axes.fill_between(limits, [x / 2 for x in limits], [x * 2 for x in limits], color="0.93", label="within 2×")
    axes.plot(limits, limits, color="0.45", linewidth=0.8)
    for index, family in enumerate(dict.fromkeys(point[0] for point in points)):
        measured, predicted = zip(*(point[1:] for point in points if point[0] == family))
        marker = _MARKERS[(index + index // 10 * 3) % len(_MARKERS)]  # the colours come round after ten
        axes.scatter(measured, predicted, s=16, alpha=0.7, linewidths=0, marker=marker, label=_literal(family))
    axes.set(xlabel="Measured (µs)", ylabel="Predicted (µs)", title=_literal(title))
    axes.legend(loc="upper left", frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format=file_format, dpi=130)
    return picture.getvalue()


def _literal(text: str) -> str:
    """Text that matplotlib neither reads as mathematics nor lacks glyphs for."""
    return "".join(c if c.isprintable() and c < "\u0500" else "?" for c in text[:70]).replace("$", r"\$")
