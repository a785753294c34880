"""What a run holds of its numbers: figures of the summary, warnings, and the rows of `numerics`."""

from typing import NamedTuple, TypedDict

from npusim.results.tables import NumericsRow

KEEP_DTYPE_FILE = "keep_dtype.cfg"


class PrecisionFigures(TypedDict, total=False):
    first_overflow: str | None
    output_error: float | None
    keep_dtype: list[str] | None
    cured_error: float | None
    cured_latency_us: float | None


class Findings(NamedTuple):
    figures: PrecisionFigures
    warnings: list[str]
    rows: list[NumericsRow]
