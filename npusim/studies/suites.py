"""From a suite's entries to points, and from their results to folders."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compiler.errors import Error, OptionError
from compiler.target.values import flattened
from npusim.batch.journal import digest_of
from npusim.batch.points import Point, make_point
from npusim.batch.schedule import Pool
from npusim.options.settings import OPTIONS, Settings, setting_name
from npusim.options.spelling import with_paths
from npusim.results.folders import folder_name
from npusim.runs.models import parameters_of
from npusim.studies.folder import Batch, run_batch
from workloads.suites import SUITES, Entry, Suite, load_suite

EVERYTHING = "all"


def find_suite(name_or_path: str) -> Suite:
    if name_or_path.lower() != EVERYTHING:
        return load_suite(name_or_path)
    entries = {entry.name: entry for name in SUITES for entry in load_suite(name).entries}
    return Suite(EVERYTHING, tuple(entries.values()))


def run_suite(suite: Suite, settings: Settings, pool: Pool, folder: Path) -> Batch:
    """`settings` win over an entry's own. A parameter among them goes to the workloads that have it."""
    settings.system(settings.chip())
    for key in settings.params:
        if not any(key in parameters_of(entry.model) for entry in suite.entries):
            raise OptionError(f"No workload of the suite '{suite.name}' has a parameter '{key}'.")
    points: list[Point | str] = []
    for entry in suite.entries:
        try:
            own = _settings_of(entry, settings)
        except OptionError as error:
            raise OptionError(f"Workload '{entry.name}': {error}") from None
        try:
            points.append(make_point(entry.model, own))
        except Error as error:
            points.append(str(error))
    # A folder is named by what it holds, so one that an earlier command wrote is never mistaken for another.
    runs = [f"runs/{folder_name(entry.name)}-{digest_of(point)[:8]}" for entry, point in zip(suite.entries, points)]
    labels = [{"name": entry.name, "run": run} for entry, run in zip(suite.entries, runs)]

    def unlink_failures(rows: list[dict[str, Any]]) -> None:
        for row in rows:
            if row["error"] is not None:
                row["run"] = None

    return run_batch(
        "suite",
        {"name": suite.name, "settings": settings.keywords},
        labels,
        points,
        pool,
        folder,
        columns={"name": str, "run": str},
        finish=unlink_failures,
        runs=runs,
    )


def keywords_of(entry: Entry) -> dict[str, Any]:
    """Its options by their Python names, with files found from the suite's folder."""
    return with_paths({setting_name(name): value for name, value in entry.options.items()}, OPTIONS, entry.located)


def _settings_of(entry: Entry, settings: Settings) -> Settings:
    own = keywords_of(entry)
    params = {key: value for key, value in settings.params.items() if key in parameters_of(entry.model)}
    if not isinstance(overrides := own.get("overrides", {}), Mapping):
        raise OptionError("write chip values as a table, such as set = {l2.size_bytes = 1024}.")
    overrides = flattened(overrides) | dict(settings.overrides)
    return Settings.of(**own | settings.keywords | {"params": entry.params | params, "overrides": overrides})
