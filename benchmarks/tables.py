"""Every table that the docs quote from the benchmarks: what measures it, and how it gets into its page."""

import os
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from benchmarks.bench import REPOSITORY, Bench, Report
from npusim.calibration.page import place_of, with_tables

DOCS = REPOSITORY / "docs"


class Table(NamedTuple):
    function: str
    """In this package. It is imported only in the process that measures it."""
    about: str
    runs_commands: bool = False
    """It times whole commands, so its own process must stay small."""
    slow: bool = False


TABLES = {
    "speed": Table("speed.report", "CPU time and memory of everyday commands", runs_commands=True),
    "refusals": Table("scaling.refusals", "How soon a run past a limit is refused", runs_commands=True),
    "precision": Table("precision.report", "What --check-precision costs"),
    "agreement": Table("agreement.report", "How far `fast` is from `exact`"),
    "optimisations": Table("optimisations.report", "What each compiler optimisation saves"),
    "serving": Table("serving.costs", "What `serve` and `capacity` cost", runs_commands=True, slow=True),
    "media": Table("media.costs", "What pictures and video cost", runs_commands=True),
    "training": Table("training.costs", "What `train` costs", runs_commands=True, slow=True),
    "steps": Table("serving.steps", "A server's steps against direct simulation", slow=True),
    "growth": Table("scaling.growth", "Graphs of 2,000 and 20,000 nodes", runs_commands=True, slow=True),
    "peers": Table("peers.report", "Other simulators, installed from PyPI", runs_commands=True, slow=True),
    "partitioning": Table("partitioning.report", "What --partition cost gains", slow=True),
    "cost-model": Table("cost_model.report", "The error of the partitioner's cost model", slow=True),
    "laws": Table("laws.report", "The laws of timing, on random chips and workloads", slow=True),
}


def measure(name: str, bench: Bench) -> tuple[Report, float]:
    """With the CPU time of this process and its children."""
    if not TABLES[name].runs_commands:
        import_module("npusim.batch.process").tune_process()
    module, function = TABLES[name].function.split(".")
    report = getattr(import_module(f"benchmarks.{module}"), function)(bench)
    return report, sum(os.times()[:4])


def pages_of(name: str, docs: Path = DOCS) -> list[Path]:
    place = place_of(f"benchmark: {name}")
    return [page for page in sorted(docs.rglob("*.md")) if place.search(page.read_text("utf-8"))]


def write(name: str, markdown: str, docs: Path = DOCS) -> None:
    if not (pages := pages_of(name, docs)):
        raise SystemExit(f"No page has the lines `<!-- benchmark: {name} -->` and `<!-- end -->`.")
    for page in pages:
        page.write_text(with_tables(page.read_text("utf-8"), {f"benchmark: {name}": markdown}), "utf-8")
