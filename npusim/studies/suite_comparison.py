"""The runs of a suite folder, and how two suites differ."""

from pathlib import Path
from typing import Any

from compiler.files import PathLike
from npusim.studies.comparison import diff
from npusim.studies.folder import read_batch


def diff_suites(a: PathLike, b: PathLike) -> dict[str, Any]:
    """Workloads are matched by name. One that failed counts as absent."""
    before, after = _run_folders(a), _run_folders(b)
    return {
        "workloads": [{"name": name, **diff(run, after[name])} for name, run in before.items() if name in after],
        "only_in_a": [name for name in before if name not in after],
        "only_in_b": [name for name in after if name not in before],
    }


def _run_folders(suite: PathLike) -> dict[str, Path]:
    return {row["name"]: Path(suite, row["run"]) for row in read_batch(suite, "suite")[1] if row["error"] is None}
