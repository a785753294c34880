"""A folder of many runs: a marker, the journal of finished points, and one table of results."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from compiler.files import PathLike
from npusim.batch.points import Point, run_points
from npusim.batch.schedule import Function, Outcome, Pool
from npusim.results.folders import marker, read_marker, write_folder
from npusim.results.parquet import parquet_bytes, read_rows
from npusim.results.schema import Columns, Row
from npusim.results.summary import FIGURES

RESULTS_FILE = "results.parquet"
_REMARKS: Columns = {"warnings": [str], "error": str}
OUTCOME_COLUMNS = FIGURES | _REMARKS


class Batch(NamedTuple):
    """What a suite or a sweep gives: rows in the order of its points."""

    folder: Path
    rows: list[Row]
    resumed: int

    @property
    def failures(self) -> list[Row]:
        return [row for row in self.rows if row["error"] is not None]


def run_batch(
    kind: str,
    about: Mapping[str, Any],
    labels: Sequence[Row],
    points: Sequence[Point | str],
    pool: Pool,
    folder: PathLike,
    *,
    columns: Columns,
    later: Sequence[str] = (),
    finish: Callable[[list[Row]], None] = lambda rows: None,
    runs: Sequence[str] = (),
    work: Function | None = None,
    figures: Columns = FIGURES,
) -> Batch:
    """A point is runnable, or the reason why it is not. Its row is its label, then its figures.

    The table is written even after an interruption, with the points that had ended.
    """
    marked = {f"{kind}.json": marker(kind, about)}
    path = write_folder(folder, kind, marked, [RESULTS_FILE, *later])
    outcomes = {position: Outcome(error=point) for position, point in enumerate(points) if isinstance(point, str)}
    runnable = {position: point for position, point in enumerate(points) if not isinstance(point, str)}
    columns = columns | {name: held for name, held in (figures | _REMARKS).items() if name not in columns}
    try:
        run_points(runnable, pool, outcomes, folder=path, description=kind.capitalize(), runs=runs, work=work)
    finally:
        rows = [
            dict.fromkeys(columns) | (outcome.value or {}) | labels[position] | {"error": outcome.error}
            for position, outcome in sorted(outcomes.items())
        ]
        finish(rows)
        if rows:
            write_folder(path, kind, marked | {RESULTS_FILE: parquet_bytes(rows, columns)}, later)
    return Batch(path, rows, sum(outcome.resumed for outcome in outcomes.values()))


def read_batch(folder: PathLike, kind: str) -> tuple[dict[str, Any], list[Row]]:
    """The content of its marker, and its rows."""
    return read_marker(folder, kind), read_rows(Path(folder, RESULTS_FILE), OUTCOME_COLUMNS)
