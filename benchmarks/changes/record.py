"""Run commands with whichever npusim is on the path, and keep all that they give: python record.py FOLDER CASE..."""

import io
import json
import os
import shlex
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote


def file_of(folder: Path, case: str) -> Path:
    return folder / f"{quote(case, safe='=,').replace('%20', ' ')}.json"


def outcome_of(case: str) -> dict[str, Any]:
    """The exit status, the printed document, and every file of the folder. A run's tables hold its whole plan."""
    import numpy
    import pyarrow.parquet

    from npusim.cli import main

    printed = io.StringIO()
    outcome: dict[str, Any] = {}
    with redirect_stdout(printed), redirect_stderr(io.StringIO()):
        try:
            main([*shlex.split(case), "--json", "--out", "out"])
        except SystemExit as ended:
            outcome["status"] = ended.code
    outcome["printed"] = json.loads(printed.getvalue() or "{}")
    outcome["printed"].pop("kernels", None)  # the table has them
    for path in sorted(Path("out").glob("*")):
        if path.suffix == ".parquet":
            outcome[path.name] = pyarrow.parquet.read_table(path).to_pydict()
        elif path.suffix == ".json":
            outcome[path.name] = json.loads(path.read_bytes())
        elif path.suffix == ".npz":
            outcome[path.name] = {name: array.ravel()[:1000].tolist() for name, array in numpy.load(path).items()}
    return outcome


if __name__ == "__main__":
    for each in sys.argv[2:]:
        with TemporaryDirectory() as scratch:
            os.chdir(scratch)
            file_of(Path(sys.argv[1]), each).write_text(json.dumps(outcome_of(each)))
