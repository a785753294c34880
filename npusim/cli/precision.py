"""What the summary of a run says of its numbers."""

import math
from collections.abc import Iterator

from npusim.cli.output import console, printable, shortened, table
from npusim.results.numerics import KEEP_DTYPE_FILE
from npusim.results.units import duration
from npusim.runs.result import Result

_MOST_NAMES = 4


def precision_figures(result: Result) -> Iterator[tuple[str, str, str]]:
    summary = result.summary
    if layer := summary["first_overflow"]:
        yield "First overflow", printable(layer), ""
    if (layers := summary["keep_dtype"]) is None:
        return
    error = summary["output_error"]
    yield "Against fp32", "Unlike" if error is None else f"{error:.2%} error", " in the worst output"
    if (cured_us := summary["cured_latency_us"]) is not None:
        names = ", ".join(layers[:_MOST_NAMES]) + f" and {len(layers) - _MOST_NAMES} more" * (len(layers) > _MOST_NAMES)
        cost = f"{duration(cured_us)} ({cured_us / summary['latency_us'] - 1:+.1%})"
        outcome = f"The error is then {summary['cured_error']:.2%} and the latency {cost}."
        yield "Keep in fp32", printable(names), f". {outcome} They are listed in {KEEP_DTYPE_FILE}."


def print_layers(result: Result, top: int) -> None:
    """Those to keep, and then those that are furthest from fp32, in the model's order."""
    rows = result.rows("numerics")
    errors = [math.inf if row["relative_error"] is None else row["relative_error"] for row in rows]
    chosen = sorted(range(len(rows)), key=lambda at: (not rows[at]["keep"], -min(errors[at], 1)))[:top]
    lines = [
        [
            shortened(row["layer"], 28) + " *" * row["keep"],
            row["dtype"],
            f"{row['largest_value']:.3g}",
            f"{row['not_finite_share']:.1%}",
            "" if row["cosine"] is None else f"{row['cosine']:.6f}",
            "" if row["relative_error"] is None else f"{row['relative_error']:.2e}",
        ]
        for row in (rows[at] for at in sorted(chosen))
    ]
    if lines:
        title = f"Furthest from fp32 ({len(lines):,} of {len(rows):,})" + "; * is to keep" * any(
            r["keep"] for r in rows
        )
        console().print()
        console().print(table(("Layer", "Dtype", ">Largest", ">Not finite", ">Cosine", ">Rel. error"), lines, title))
