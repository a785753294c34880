"""What a run holds of its numbers: figures of the summary, warnings, and the rows of `numerics`."""

from typing import Any, NamedTuple

from npusim.results.schema import Row

KEEP_DTYPE_FILE = "keep_dtype.cfg"


class Findings(NamedTuple):
    figures: dict[str, Any]
    warnings: list[str]
    rows: list[Row]
