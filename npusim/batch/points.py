"""Models as points for the runner: what suites and sweeps have in common."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from compiler.errors import Error
from compiler.files import guarded
from compiler.ir import Graph
from compiler.target import Chip
from npusim.batch.schedule import Function, Outcome, Pool, run_each
from npusim.batch.shipping import Parcel, file_digest
from npusim.options.settings import Settings
from npusim.results.encoding import plain
from npusim.results.folders import Folder
from npusim.runs.models import Wanted, load_graph, model_file
from npusim.runs.pipeline import run_model
from npusim.runs.result import Result, load_run, run_folder

JOURNAL_FILE = "points.jsonl"
_FILE_SETTINGS = ("cost_model", "fusion_switch_file", "inputs", "insert_op_conf", "customize_dtypes", "modify_mixlist")
_KEPT_FILE = "keep_dtype."
"""Before the number of each keep-dtype file."""
_MOST_GRAPHS = 4
_GRAPHS: dict[str, Graph] = {}
"""Those that this process used last, the latest at the end."""

Point = dict[str, Any]


def make_point(model: str, settings: Settings) -> Point:
    """The chip is resolved here, so that a worker needs no chip file and a changed one is noticed."""
    keywords = settings.pinned().keywords
    chip = keywords.pop("soc")
    files = {name: keywords.pop(name) for name in _FILE_SETTINGS if keywords.get(name)}
    if os.path.isfile(keywords.get("system", "")):
        files["system"] = keywords.pop("system")
    if lists := [entry for entry in keywords.get("keep_dtype", ()) if os.path.isfile(entry)]:
        files |= {f"{_KEPT_FILE}{number}": path for number, path in enumerate(lists)}
        keywords["keep_dtype"] = [entry for entry in keywords["keep_dtype"] if entry not in lists]
    if path := model_file(model):
        files["model"] = path
    files = {name: os.path.abspath(os.path.expanduser(path)) for name, path in files.items()}
    digests = [file_digest(path) for path in files.values()]
    return plain({"model": model, "chip": chip, "settings": keywords, "files": files, "digests": digests})


def run_points(
    points: Mapping[int, Point],
    pool: Pool,
    outcomes: dict[int, Outcome],
    *,
    folder: Path,
    description: str,
    runs: Sequence[str] = (),
    work: Function | None = None,
) -> None:
    """Adds to `outcomes` as points end, so the caller has them even if interrupted. A value is a run's summary.

    With `runs`, each point also writes the run folder of that name, inside `folder`. `work` takes the place of a run.
    """
    parcel = Parcel(path for point in points.values() for path in point["files"].values() if pool.scheduler)
    positions = list(points)

    def collect(index: int, value: tuple[dict[str, Any], Folder | None]) -> dict[str, Any]:
        figures, run = value
        if run:
            run.save(folder / runs[positions[index]], nested=True)
        return figures

    with closing(
        run_each(
            work or (_whole_run if runs else _figures),
            list(points.values()),
            pool,
            shared=parcel,
            journal=folder / JOURNAL_FILE,
            collect=collect,
            still_valid=lambda index: not runs or _is_whole(folder / runs[positions[index]]),
            description=description,
        )
    ) as ended:
        for index, outcome in ended:
            outcomes[positions[index]] = outcome


def _is_whole(run: Path) -> bool:
    try:
        with guarded():  # a run that is only checked is no input
            load_run(run)
        msgspec.json.decode((run / "trace.json").read_bytes(), type=msgspec.Raw)
    except (Error, OSError, msgspec.DecodeError):
        return False
    return True


def _figures(point: Point, parcel: Parcel) -> tuple[dict[str, Any], Folder | None]:
    result = _simulated(point, parcel)
    return result.summary | {"warnings": result.warnings}, None


def _whole_run(point: Point, parcel: Parcel) -> tuple[dict[str, Any], Folder | None]:
    result = _simulated(point, parcel)
    return result.summary | {"warnings": result.warnings}, run_folder(result)


def unpack_point(point: Point, parcel: Parcel) -> tuple[str, Settings]:
    """The model and the settings, with files where this process finds them."""
    keywords = point["settings"] | {name: parcel.path(path) for name, path in point["files"].items()}
    if lists := [keywords.pop(name) for name in point["files"] if name.startswith(_KEPT_FILE)]:
        keywords["keep_dtype"] = [*keywords["keep_dtype"], *lists]
    return keywords.pop("model", point["model"]), Settings.of(soc=msgspec.convert(point["chip"], Chip), **keywords)


def _simulated(point: Point, parcel: Parcel) -> Result:
    originals = point["files"]
    model, settings = unpack_point(point, parcel)

    def load(model: str, wanted: Wanted) -> Graph:
        """Most points differ in chip or options alone, and the compiler leaves a graph as it found it."""
        key = repr((model, wanted, point["digests"]))
        graph = _GRAPHS.pop(key, None) or load_graph(model, wanted)
        _GRAPHS[key] = graph
        for old in list(_GRAPHS)[:-_MOST_GRAPHS]:
            _GRAPHS.pop(old, None)
        return graph

    try:
        _, result = run_model(model, settings, load)
    except Error as error:
        raise type(error)(str(error).replace(model, originals.get("model", model))) from None
    result.source["model"] = originals.get("model", result.source["model"])
    result.options |= {name: path for name, path in originals.items() if name in result.options}
    return result
