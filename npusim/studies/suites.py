"""From a suite's workloads to points, and from their results to folders."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from compiler.errors import Error
from compiler.files import guarded
from npusim.batch.journal import digest_of
from npusim.batch.points import Point, make_point, whole_run
from npusim.batch.schedule import Pool
from npusim.batch.shipping import Parcel
from npusim.options.settings import Settings
from npusim.results.folders import Folder, folder_name, marker_in, remove_if_untouched
from npusim.results.schema import Columns, Row
from npusim.results.summary import FIGURES
from npusim.serving.api import serve_with
from npusim.serving.points import serving_point, unpack_serving
from npusim.serving.summary import FIGURES as OF_SERVING
from npusim.studies.entries import Workload, workloads_of
from npusim.studies.folder import Batch, run_batch
from npusim.training.points import trained, training_point
from npusim.training.summary import FIGURES as OF_TRAINING
from workloads.suites import Suite

RUNS = "runs"
_NAMED_BY_INPUTS = re.compile(r".*-[0-9a-f]{8}")
"""As release 0.1.0 named run folders, of which its suites kept no list."""


def run_suite(suite: Suite, settings: Settings, pool: Pool, folder: Path) -> Batch:
    workloads = workloads_of(suite, settings)
    runs = [f"{RUNS}/{name}" for name in file_names([own.entry.name for own in workloads])]
    labels = [
        {"name": own.entry.name, "run": run, "fail_above": list(own.entry.fail_above)}
        for own, run in zip(workloads, runs)
    ]
    warnings = {own.entry.name: own.warnings for own in workloads}
    with guarded():
        earlier = (marker_in(folder, "suite") or {}).get(RUNS)

    def finish(rows: list[Row]) -> None:
        failed = {row["run"] for row in rows if row["error"] is not None}
        _remove_stale(folder.expanduser(), [*(earlier if isinstance(earlier, list) else ()), *runs], set(runs) - failed)
        for row in rows:
            row["run"] = None if row["error"] is not None else row["run"]
            if own := warnings[row["name"]]:
                row["warnings"] = [*own, *(row["warnings"] or ())]

    return run_batch(
        "suite",
        {"name": suite.name, "settings": settings.keywords, RUNS: runs},
        labels,
        [_point(own) for own in workloads],
        pool,
        folder,
        columns={"name": str, "run": str, "fail_above": list[str]},
        finish=finish,
        runs=runs,
        work=_work,
        figures=_figures(workloads),
    )


def file_names(names: Sequence[str]) -> list[str]:
    """They depend on the workloads' names alone. Those that a file system would confuse get a checksum."""
    plain = [folder_name(name).rstrip(".") for name in names]
    counts = Counter(map(str.casefold, plain))
    return [
        own if own and counts[own.casefold()] == 1 else f"{own}_{digest_of(name)[:8]}"
        for name, own in zip(names, plain)
    ]


def _figures(workloads: Sequence[Workload]) -> Columns:
    served = OF_SERVING if any(own.serving for own in workloads) else {}
    return {**FIGURES, **served, **(OF_TRAINING if any(own.training is not None for own in workloads) else {})}


def _point(workload: Workload) -> Point | str:
    try:
        if workload.training is not None:
            return {**training_point(workload.entry.model, workload.settings, workload.training), "trains": True}
        if workload.serving:
            return {**serving_point(workload.entry.model, workload.settings, workload.serving), "serves": True}
        return make_point(workload.entry.model, workload.settings)
    except Error as error:
        return str(error)


def _work(point: Point, parcel: Parcel) -> tuple[dict[str, Any], Folder | None]:
    if not (point.get("serves") or point.get("trains")):
        return whole_run(point, parcel)
    result = trained(point, parcel) if point.get("trains") else serve_with(*unpack_serving(point, parcel))
    return {**result.summary, "warnings": result.warnings}, result.as_folder()


def _remove_stale(folder: Path, ours: Sequence[str], wanted: set[str]) -> None:
    for path in (folder / RUNS).glob("*"):
        if (run := f"{RUNS}/{path.name}") not in wanted and (run in ours or _NAMED_BY_INPUTS.fullmatch(path.name)):
            remove_if_untouched(path)
