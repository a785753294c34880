"""A folder of many runs: a marker, the journal of finished points, and one table of results."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from compiler.errors import FileError
from compiler.files import PathLike
from npusim.batch.points import Point, run_points
from npusim.batch.schedule import Function, Outcome, Pool
from npusim.results.folders import Folder, Kind, marker_in
from npusim.results.locks import claimed
from npusim.results.parquet import parquet_bytes, read_rows
from npusim.results.schema import Columns, Row
from npusim.results.summary import FIGURES

RESULTS_FILE = "results.parquet"
_REMARKS: Columns = {"warnings": list[str], "error": str}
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
    kind: Kind,
    about: Mapping[str, Any],
    labels: Sequence[Row],
    points: Sequence[Point | str],
    pool: Pool,
    folder: PathLike,
    *,
    columns: Columns,
    pictures: Mapping[str, Callable[[list[Row]], bytes]] = {},
    finish: Callable[[list[Row]], None] = lambda rows: None,
    runs: Sequence[str] = (),
    work: Function | None = None,
    figures: Columns = FIGURES,
) -> Batch:
    """A point is runnable, or the reason why it is not. Its row is its label, then its figures.

    The table is written even after an interruption, with the points that had ended. `pictures` are drawn from the
    rows that have figures.
    """
    outcomes = {position: Outcome(error=point) for position, point in enumerate(points) if isinstance(point, str)}
    runnable = {position: point for position, point in enumerate(points) if not isinstance(point, str)}
    columns = columns | {name: held for name, held in (figures | _REMARKS).items() if name not in columns}
    with claimed(Path(folder)):
        if other := other_batch_in(folder, kind, about):
            raise FileError(f"'{folder}' holds another {kind}, {other}. Choose another --out, or delete that folder.")
        path = Folder(kind, about).save(folder, later=[RESULTS_FILE, *pictures])
        try:
            run_points(runnable, pool, outcomes, folder=path, description=kind.capitalize(), runs=runs, work=work)
        finally:
            rows = [
                dict.fromkeys(columns) | (outcome.value or {}) | labels[position] | {"error": outcome.error}
                for position, outcome in sorted(outcomes.items())
            ]
            finish(rows)
            files = {RESULTS_FILE: parquet_bytes(rows, columns)} if rows else {}
            Folder(kind, about, files).save(path)
        if pictures and (succeeded := [row for row in rows if row["error"] is None]):
            Folder(kind, about, files | {name: draw(succeeded) for name, draw in pictures.items()}).save(path)
    return Batch(path, rows, sum(outcome.resumed for outcome in outcomes.values()))


def other_batch_in(folder: PathLike, kind: Kind, about: Mapping[str, Any]) -> str | None:
    """What the folder holds, if that is not the batch which `about` describes, nor an earlier form of it.

    A sweep goes on from one of the same model if it keeps each of its keys, and some of the values of each.
    """
    earlier = marker_in(folder, kind)
    if earlier is None or earlier.get("unfinished") or not Path(folder, RESULTS_FILE).expanduser().exists():
        return None
    if kind == "suite":
        return None if earlier.get("name") == about["name"] else f"'{earlier.get('name')}'"
    model, varied = str(earlier.get("model")), dict(earlier.get("vary") or {})
    keeps_values = all(any(value in about["vary"].get(key, ()) for value in values) for key, values in varied.items())
    if keeps_values and os.path.abspath(model) == os.path.abspath(about["model"]):
        return None
    return f"of {model} over {', '.join(f'{key}={values}' for key, values in varied.items())}"


def read_batch(folder: PathLike, kind: Kind) -> tuple[Mapping[str, Any], list[Row]]:
    """The content of its marker, and its rows."""
    saved = Folder.open(folder, kind, [RESULTS_FILE])
    return saved.record, read_rows(saved.files[RESULTS_FILE], OUTCOME_COLUMNS, Path(folder, RESULTS_FILE))
