"""The report of a run or a suite: its advice is simulated, and then its page is written."""

from pathlib import Path
from typing import Any

from compiler.files import check_output, write_atomically
from npusim.analysis.advice import advise
from npusim.batch import Pool
from npusim.batch.folder import read_batch
from npusim.batch.schedule import run_all
from npusim.export.html.data import run_data
from npusim.export.html.page import REPORT_FILE, page
from npusim.result import load_run
from npusim.results.folders import kind_of


def export(run: Path, output: Path, no_advice: bool = False) -> list[str]:
    """Advice that a run folder already holds is shown as it is."""
    check_output(output, REPORT_FILE)
    if kind_of(run) == "suite":
        about, rows = read_batch(run, "suite")
        folders = [str(run.absolute() / row["run"]) for row in rows if row["error"] is None]
        pool = Pool(workers=0 if no_advice or len(folders) < 2 else None)
        outcomes = iter(run_all(_data_of, folders, pool, shared=no_advice, description="Report"))
        runs = []
        for row in rows:
            data, error, _ = next(outcomes) if row["error"] is None else (None, row["error"], False)
            runs.append({**(data or {}), "name": row["name"], "error": error})
        title = f"Suite {about.get('name', '')}"
    else:
        data = _data_of(str(run), no_advice)
        title = "{model} on {soc}".format(**data["summary"])
        about, runs = None, [{**data, "name": data["summary"]["model"], "error": None}]
    write_atomically(output, page(title, {"title": title, "suite": about is not None, "runs": runs}), REPORT_FILE)
    return [f"{own['name']}: {problem}" for own in runs for problem in _problems(own)]


def _data_of(folder: str, no_advice: bool) -> dict[str, Any]:
    result = load_run(folder)
    if result.advice is None and not no_advice:
        advise(result)
    return run_data(result)


def _problems(run: dict[str, Any]) -> list[str]:
    if run["error"]:
        return [run["error"]]
    advice = run["advice"]
    return advice["notes"] if advice and not advice["suggestions"] and not advice["no_gain"] else []
