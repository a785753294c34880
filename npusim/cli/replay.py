"""`npusim replay`: predict the kernels of a real profile, and compare."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import msgspec

from compiler.errors import FileError
from compiler.files import check_output
from compiler.ir.ranks import MAX_CHIPS
from compiler.target import load_chip
from compiler.target.systems import load_system, split_overrides
from npusim.cli.options import chip_options, json_option, system_option
from npusim.cli.output import console, print_json, printable, shortened, table, warn
from npusim.results.evidence import chip_warnings
from npusim.results.units import duration
from npusim.silicon.profiles import read_profile
from npusim.silicon.profiles.communication import with_communication
from npusim.silicon.profiles.reader import HOW_TO_RECORD_SHAPES
from npusim.silicon.replay.comparison import SLOW_RATIO, Accuracy, Comparison, compare, entries_of
from npusim.silicon.replay.output import PLOT_FILE, PREDICTIONS_FILE, draw, plot_format, write_predictions
from npusim.silicon.replay.prediction import predict

_LISTED = 10
_ERROR_HEADERS = (">Measured", ">Median error", ">p90 error", ">Bias")


@click.command("replay")
@click.argument("profile_path", metavar="PROFILE.csv")
@click.option("--out", "--output", "-o", metavar="OUT.csv", help="Write the rows with `Predicted(us)` and `Note`.")
@click.option("--plot", metavar="FILE", help="Draw predicted against measured time.  [default: OUT.png]")
@click.option("--no-plot", is_flag=True, help="Draw nothing.")
@click.option("--ranks", type=click.IntRange(2, MAX_CHIPS), metavar="N", help="Ranks in a collective, where not given.")
@chip_options
@system_option
@json_option
def command(
    profile_path: str,
    out: str | None,
    plot: str | None,
    no_plot: bool,
    ranks: int | None,
    soc: str,
    overrides: dict,
    system: str | None,
    as_json: bool,
) -> None:
    """Predict each kernel of an Ascend profile (kernel_details.csv or op_summary_*.csv) from its type and shapes.

    Where the profile has durations, report the error and the kernels that ran much slower than they should.
    Name another chip than it ran on to see what it would cost there.
    """
    if plot:
        plot_format(plot)
    of_chip, of_system = split_overrides(overrides)
    chip, profile = load_chip(soc, of_chip), with_communication(read_profile(profile_path))
    for warning in chip_warnings(chip):
        warn(warning)
    if out:
        check_output(out, PREDICTIONS_FILE)
    if plot:
        check_output(plot, PLOT_FILE)
    predictions = predict(profile.rows, chip, load_system(system, chip, of_system), ranks, profile.is_in_order)
    comparison = compare(profile, predictions, chip)
    if out:
        write_predictions(out, profile, predictions)
    if plot and not comparison.accuracy:
        warn("There is no plot, since no predicted row has a measured duration.")
    plot = None if no_plot or not comparison.accuracy else plot or _plot_beside(out)
    if plot:
        draw(plot, entries_of(profile, predictions), f"{Path(profile.table.path).name} on {chip.name}")
    if not comparison.predicted_rows and not any(row.inputs or row.outputs for row in profile.rows):
        warn(f"No row has shapes that npusim can read. {HOW_TO_RECORD_SHAPES}")
    if as_json:
        print_json({**msgspec.to_builtins(comparison), "out": out, "plot": plot})
        return
    screen = console()
    for part in _report(comparison):
        screen.print(part, soft_wrap=isinstance(part, str))
        screen.print()
    if written := [path for path in (out, plot) if path]:
        screen.print(printable(f"Wrote {' and '.join(written)}"), soft_wrap=True)


def _plot_beside(out: str | None) -> str | None:
    """The plot that goes with the table, unless a file of the user's has that name."""
    if not (out and out.lower().endswith(".csv")):
        return None
    plot = out[:-4] + ".png"
    try:
        check_output(plot, PLOT_FILE)
    except FileError:
        warn(f"'{plot}' is not a plot as npusim drew it, so it stays. Name another file with --plot.")
        return None
    return plot


def _report(comparison: Comparison) -> Iterator[Any]:
    yield "\n".join(_headlines(comparison))
    measured = comparison.accuracy is not None
    if comparison.families:
        yield table(
            ("Family", ">Rows", ">Predicted", *_ERROR_HEADERS * measured),
            (
                (name, f"{own.rows:,}", duration(own.predicted_us), *_errors(own.accuracy))
                for name, own in comparison.families.items()
            ),
        )
    if comparison.pipes:
        yield table(
            ("Pipe", ">Rows", ">Predicted", *_ERROR_HEADERS),
            (
                (name, f"{own.rows:,}", duration(own.predicted_us), *_errors(own))
                for name, own in comparison.pipes.items()
            ),
        )
    if comparison.slow:
        yield table(
            (">Line", "Type", "Input shapes", ">Runs", ">Measured", ">Predicted", ">Excess"),
            (
                (
                    own.line,
                    own.type + " (ran on the AICPU)" * (own.core in ("AI_CPU", "AICPU")),
                    shortened(own.input_shapes, 48),
                    own.rows,
                    *map(duration, (own.measured_us, own.predicted_us, own.excess_us)),
                )
                for own in comparison.slow[:_LISTED]
            ),
            _title(f"At least {SLOW_RATIO:g} times slower than predicted", len(comparison.slow)),
        )
    if comparison.skipped:
        yield table(
            ("Type", ">Rows", ">Measured", "Reason"),
            (
                (shortened(own.type, 32), f"{own.rows:,}", own.measured_us and duration(own.measured_us), own.reason)
                for own in comparison.skipped[:_LISTED]
            ),
            _title("Not modelled", len(comparison.skipped)),
        )


def _headlines(comparison: Comparison) -> Iterator[str]:
    changes = f" (overridden: {shortened(', '.join(comparison.overridden), 90)})" if comparison.overridden else ""
    yield printable(f"{comparison.predicted_rows:,} of {comparison.rows:,} rows predicted on {comparison.soc}{changes}")
    if comparison.covered_time_share is not None and comparison.measured_us:
        yield f"Covered    {comparison.covered_time_share:.1%} of the measured {duration(comparison.measured_us)}"
    if comparison.predicted_rows:
        validated = f"{comparison.validated_share:.0%} of it in kinds of kernel checked against this architecture"
        yield f"Predicted  {duration(comparison.predicted_us)}, {validated}"
    if found := comparison.accuracy:
        ratio = found.predicted_us / found.measured_us
        yield f"Measured   {duration(found.measured_us)} for the predicted rows; they would take {ratio:.2f} times that"
        errors = f"median {found.median_error_percent:.1f}%, p90 {found.p90_error_percent:.1f}%"
        yield f"Error      {errors}, if the profile is from this chip"


def _errors(found: Accuracy | None) -> tuple[str, ...]:
    if found is None:
        return ()
    percentages = f"{found.median_error_percent:.1f}%", f"{found.p90_error_percent:.1f}%", f"{found.bias_percent:+.1f}%"
    return (duration(found.measured_us), *percentages)


def _title(text: str, count: int) -> str:
    return text if count <= _LISTED else f"{text} (the first {_LISTED} of {count:,}; --json has all)"
