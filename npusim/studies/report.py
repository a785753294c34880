"""The report of a folder: the advice of its runs is simulated, and then its page is written."""

from pathlib import Path
from typing import Any

from compiler.errors import OptionError
from compiler.files import check_output, write_file
from npusim.batch.schedule import Pool, run_all
from npusim.export.html.data import run_data
from npusim.export.html.page import REPORT_FILE, page
from npusim.results.folders import kind_of
from npusim.runs.result import load_run
from npusim.studies.advice import advise
from npusim.studies.diff_wording import headline, listings, remarks
from npusim.studies.folder import read_batch
from npusim.studies.suite_comparison import Verdict
from npusim.studies.suites import RUNS

_JOBS = ("serve", "capacity", "train")
_MOST_LAYERS = 200


def export(run: Path, output: Path, no_advice: bool = False) -> list[str]:
    """Advice that a run folder already holds is shown as it is."""
    check_output(output, REPORT_FILE)
    run = run.expanduser()
    kind = found if (found := kind_of(run)) in ("suite", *_JOBS) else "run"
    title, data = _job(run, kind) if kind in _JOBS else _runs(run, kind, no_advice)
    write_file(output, page(kind, title, data), REPORT_FILE)
    served = [row for row in read_batch(run, "suite")[1] if _is_job(row)] if kind == "suite" else []
    warnings = [f"{row['name']} is no single run. Export '{run / row['run']}' for its report." for row in served]
    return warnings + [f"{own['name']}: {problem}" for own in data.get("runs", ()) for problem in _problems(own)]


def export_difference(verdict: Verdict, run_a: Path, run_b: Path, output: Path) -> None:
    difference = verdict.difference
    if "workloads" in difference:
        changes = [(row["name"], row["change_percent"] or 0) for row in difference["workloads"]]
    else:
        changes = [(row["cause"], row["change_us"]) for row in difference["causes"] if row["change_us"]]
    data = {
        "sides": [f"A: {run_a}", f"B: {run_b}"],
        "headline": headline(difference),
        "failures": verdict.failures,
        "of_suites": "workloads" in difference,
        "changes": changes,
        "listings": listings(difference, _MOST_LAYERS),
        "remarks": list(remarks(difference)),
    }
    write_file(output, page("diff", f"{run_b.name} against {run_a.name}", data), REPORT_FILE)


def _runs(folder: Path, kind: str, no_advice: bool) -> tuple[str, dict[str, Any]]:
    if kind == "run":
        data = _data_of(str(folder), no_advice)
        runs = [{**data, "name": data["summary"]["model"], "error": None}]
        return "{model} on {soc}".format(**data["summary"]), {"runs": runs}
    about, rows = read_batch(folder, "suite")
    rows = [row for row in rows if not _is_job(row)]
    if not rows:
        raise OptionError(f"'{folder}' holds only serving or training. Export each folder under its {RUNS}/ by itself.")
    folders = [str(folder.absolute() / row["run"]) for row in rows if row["error"] is None]
    pool = Pool(workers=0 if no_advice or len(folders) < 2 else None)
    outcomes = iter(run_all(_data_of, folders, pool, shared=no_advice, description="Report"))
    runs = []
    for row in rows:
        found, error, _ = next(outcomes) if row["error"] is None else (None, row["error"], False)
        runs.append({**(found or {}), "name": row["name"], "error": error})
    return f"Suite {about.get('name', '')}", {"runs": runs}


def _is_job(row: dict[str, Any]) -> bool:
    return bool(row.get("engine") or row.get("step_ms"))


def _job(folder: Path, kind: str) -> tuple[str, dict[str, Any]]:
    from npusim.studies.serving_report import capacity_data, serve_data  # these import pandas
    from npusim.studies.training_report import training_data

    if kind == "train":
        data = training_data(folder)
        return "Training {model} on {soc}".format(**data["summary"]), data
    if kind == "serve":
        data = serve_data(folder)
        return "Serving {model} on {soc}".format(**data["summary"]), data
    data = capacity_data(folder)
    return "Capacity for {model} on {soc}".format(**data), data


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
