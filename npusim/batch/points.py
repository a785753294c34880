"""Models as points for the runner: what suites and sweeps have in common."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import msgspec

from compiler.declared import Option
from compiler.errors import Error
from compiler.ir import Graph
from compiler.target import Chip
from npusim.batch.schedule import Function, Outcome, Pool, run_each
from npusim.batch.shipping import Parcel, file_digest
from npusim.options.settings import OPTIONS, Settings
from npusim.options.spelling import with_paths
from npusim.results.encoding import plain
from npusim.results.folders import Folder, seal_of
from npusim.runs.models import Wanted, load_graph, model_file
from npusim.runs.pipeline import run_model
from npusim.runs.plugins import forgetting
from npusim.runs.result import Result, run_folder

JOURNAL_FILE = "points.jsonl"
_SEAL = "seal"
_MOST_GRAPHS = 4
_GRAPHS: dict[str, Graph] = {}
"""Those that this process used last, the latest at the end."""


class Point(TypedDict):
    """One run, as plain data that can be journalled and sent to another process."""

    model: str
    chip: dict[str, Any]
    keywords: dict[str, Any]
    """With each file's absolute path."""
    files: dict[str, str]
    """The digest of each file that it reads, by that path."""
    serves: NotRequired[bool]
    trains: NotRequired[bool]
    """It is a serving run, or a training step, among others that are not."""


def make_point(
    model: str, settings: Settings, others: Mapping[str, Any] = {}, options: Mapping[str, Option] = OPTIONS
) -> Point:
    """The chip is resolved here, so that a worker needs no chip file and a changed one is noticed.

    `others` are keywords beside the settings, and `options` declares them all.
    """
    files = {}

    def found(text: str) -> str:
        path = os.path.abspath(os.path.expanduser(text))
        if not os.path.isfile(path):
            return text  # a name, or a file that the run will say is missing
        files[path] = file_digest(path)
        return path

    keywords = settings.pinned().keywords
    chip = keywords.pop("soc")
    if path := model_file(model):
        model = found(str(path))
    keywords = with_paths({**keywords, **others}, options, found)
    return Point(model=model, chip=plain(chip), keywords=plain(keywords), files=files)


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

    `work` takes the place of a run. With `runs`, it also gives a folder, which is saved under that name in `folder`.
    """
    parcel = Parcel(path for point in points.values() for path in point["files"] if pool.scheduler)
    positions = list(points)

    def collect(index: int, value: tuple[dict[str, Any], Folder | None]) -> dict[str, Any]:
        figures, run = value
        if run:
            return figures | {_SEAL: seal_of(run.save(folder / runs[positions[index]], nested=True))}
        return figures

    def is_kept(index: int, figures: Mapping[str, Any]) -> bool:
        """Its folder may be damaged, or hold a run with other inputs by now."""
        return not runs or figures[_SEAL] == seal_of(folder / runs[positions[index]])

    with closing(
        run_each(
            work or _figures,
            list(points.values()),
            pool,
            shared=parcel,
            journal=folder / JOURNAL_FILE,
            collect=collect,
            still_valid=is_kept,
            description=description,
        )
    ) as ended:
        for index, outcome in ended:
            if outcome.value:
                outcome.value.pop(_SEAL, None)
            outcomes[positions[index]] = outcome


def _figures(point: Point, parcel: Parcel) -> tuple[dict[str, Any], Folder | None]:
    result = _simulated(point, parcel)
    return result.summary | {"warnings": result.warnings}, None


def whole_run(point: Point, parcel: Parcel) -> tuple[dict[str, Any], Folder | None]:
    result = _simulated(point, parcel)
    return result.summary | {"warnings": result.warnings}, run_folder(result)


def unpack_point(point: Point, parcel: Parcel, options: Mapping[str, Option] = OPTIONS) -> tuple[str, dict[str, Any]]:
    """The model and all keywords, with files where this process finds them."""
    keywords = with_paths(point["keywords"], options, parcel.path)
    return parcel.path(point["model"]), {"soc": msgspec.convert(point["chip"], Chip), **keywords}


def _simulated(point: Point, parcel: Parcel) -> Result:
    model, keywords = unpack_point(point, parcel)
    originals = {parcel.path(path): path for path in point["files"]}

    def load(model: str, wanted: Wanted) -> Graph:
        """Most points differ in chip or options alone, and the compiler leaves a graph as it found it."""
        key = repr((model, wanted, point["files"]))
        graph = _GRAPHS.pop(key, None) or load_graph(model, wanted)
        _GRAPHS[key] = graph
        for old in list(_GRAPHS)[:-_MOST_GRAPHS]:
            _GRAPHS.pop(old, None)
        return graph

    settings = Settings.of(**keywords)
    try:
        with forgetting(settings.plugins):
            _, result = run_model(model, settings, load)
    except Error as error:
        raise type(error)(str(error).replace(model, point["model"])) from None
    result.source["model"] = originals.get(model, result.source["model"])
    result.options = with_paths(result.options, OPTIONS, lambda path: originals.get(path, path))
    return result
