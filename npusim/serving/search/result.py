"""`capacity`, and its answer as a folder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any

from compiler.errors import Error, FileError
from compiler.files import PathLike
from compiler.ir.ranks import MAX_CHIPS
from compiler.target import Chip
from npusim.batch.points import JOURNAL_FILE, Point
from npusim.batch.schedule import Crew, Pool, run_all
from npusim.batch.shipping import Parcel
from npusim.results.folders import Folder, check_writable, marker_in
from npusim.results.locks import claimed
from npusim.results.schema import Row
from npusim.serving.keywords import split_keywords
from npusim.serving.launch.writing import launch_script
from npusim.serving.points import serving_point
from npusim.serving.search.question import Question, question_of
from npusim.serving.search.rounds import Finding, Workers
from npusim.serving.search.rows import COLUMNS, candidate_of, pruned_of
from npusim.serving.search.search import Found, cheapest, highest, level_of
from npusim.serving.search.space import Space
from npusim.serving.search.trials import Job, Report, try_jobs
from npusim.serving.search.wording import answer_text, failure_text

PLOT_FILE, LAUNCH_FILE = "capacity.png", "launch.sh"


@dataclass(frozen=True, repr=False)
class Capacity:
    """`best` is the candidate that answers the question, or None, and `launch` starts it.

    `sure` answers it at the slow end of its range too.
    """

    model: str
    soc: str
    limits: dict[str, Any]
    best: Row | None
    verdict: str
    launch: str | None
    candidates: list[Row]
    pruned: list[Row]
    warnings: list[str]
    sure: Row | None = None

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def save(self, folder: PathLike) -> Path:
        from npusim.results.parquet import parquet_bytes
        from npusim.serving.search.plot import plot_png

        files = {"candidates.parquet": parquet_bytes(self.candidates, COLUMNS)}
        if any(row["output_throughput_per_user"] for row in self.candidates):
            files[PLOT_FILE] = plot_png(f"{self.model} on {self.soc}", self.candidates, self.best, self.limits)
        if self.launch:
            files[LAUNCH_FILE] = f"{self.launch}\n".encode()
        return Folder("capacity", vars(self), files).save(folder)

    @staticmethod
    def load(folder: PathLike) -> Capacity:
        record = Folder.open(folder, "capacity").record
        if missing := [own.name for own in fields(Capacity) if own.name not in record and own.default is MISSING]:
            raise FileError(f"'{Path(folder, 'capacity.json')}' lacks '{missing[0]}'. Run `npusim capacity` again.")
        return Capacity(**{own.name: record[own.name] for own in fields(Capacity) if own.name in record})

    def __repr__(self) -> str:
        return f"<Capacity: {self.model} on {self.soc}. {self.verdict}>"


def capacity(
    model: PathLike = "",
    soc: PathLike | Chip | Sequence[PathLike | Chip] | None = None,
    *,
    ttft_ms: float | None = None,
    tpot_ms: float | None = None,
    workers: int | None = 0,
    scheduler: str | None = None,
    fresh: bool = False,
    out: PathLike | None = None,
    **options: Any,
) -> Capacity:
    """Find the fewest chips that serve a load within limits on the mean TTFT and TPOT, or on a `percentile` of them.

    With `price`, find the cheapest; with `chips`, the highest load on so many. `options` are those of `npusim
    capacity`; a size or a batch limit among them is kept, and not searched. It works in this process, unless `workers`
    asks for others, None being one a core. With `out`, the answer is saved, and a search that was stopped resumes.
    """
    question = question_of(model, {"soc": soc, "ttft_ms": ttft_ms, "tpot_ms": tpot_ms, **options})
    return answered(question, Pool(workers, scheduler, fresh), out)


def answered(question: Question, pool: Pool, out: PathLike | None) -> Capacity:
    files = [path for space in question.spaces for path in _point(space, {})["files"] if pool.scheduler]
    with Crew(pool, Parcel(files), MAX_CHIPS) as crew, claimed(Path(out)) if out else nullcontext():
        answer = _answer(question, _search(question, crew, _journal_in(out) if out else None))
        if out:
            answer.save(out)
    return answer


def _journal_in(out: PathLike) -> Path:
    """An earlier answer there stays until the new one is whole."""
    check_writable(out, "capacity")
    if not marker_in(out, "capacity"):
        Folder("capacity", {"unfinished": True}).save(out)
    return Path(out).expanduser() / JOURNAL_FILE


def _point(space: Space, load: Mapping[str, Any]) -> Point:
    return serving_point(space.model, *split_keywords({**space.keywords, **space.least_drafting, **load}))


def _search(question: Question, crew: Crew, journal: Path | None) -> Found:
    def hire(space: Space, load: Mapping[str, Any], is_slow: bool) -> Workers:
        point = {**_point(space, load), "limits": asdict(question.limits), "is_slow": is_slow}

        def work(groups: Sequence[Sequence[Job]], description: str) -> list[list[Report]]:
            points = [point | {"jobs": jobs} for jobs in groups]
            outcomes = run_all(try_jobs, points, crew.pool, crew=crew, journal=journal, description=description)
            if errors := [outcome.error for outcome in outcomes if outcome.error]:
                raise Error(errors[0])
            return [outcome.value for outcome in outcomes]

        return work

    if question.limits.chips:
        return highest(question.spaces, question.limits, hire, question.requests)
    return cheapest(question.spaces, question.limits, hire)


def _answer(question: Question, found: Found) -> Capacity:
    def place(finding: Finding) -> tuple[Any, ...]:
        """The best first: then those that hold, by their load and cost, and the others by how near they come."""
        row, limits = finding.report["row"], question.limits.given
        merit = (-level_of(finding), finding.space.cost(finding.chips)) if row["meets"] else (0, 0)
        strain = max(row[f"{metric}_ms"] / limit for metric, limit in limits.items())
        return finding is not found.best, not row["meets"], merit, finding is not found.sure, strain

    rows: dict[tuple[str, ...], Row] = {}
    best = sure = launch = None
    for finding in sorted((own for own in found.findings if own.is_candidate), key=place):
        row = candidate_of(finding, question)
        row = rows.setdefault((row["soc"], *row["serve"]), row)
        best, sure = row if finding is found.best else best, row if finding is found.sure else sure
    candidates, pruned, names_chip = list(rows.values()), pruned_of(found.findings, question), len(question.spaces) > 1
    if best and found.best:
        space = found.best.space
        verdict, warnings = answer_text(best, question.limits, names_chip), best["warnings"]
        launch = launch_script(question.hub_name or space.model, space.deployed(found.best.report["chosen"]))
    else:
        verdict = failure_text(candidates, pruned, question.limits, names_chip)
        warnings = candidates[0]["warnings"] if candidates else question.spaces[0].base.decoder.warnings
    limits = asdict(question.limits)
    return Capacity(question.model, question.soc, limits, best, verdict, launch, candidates, pruned, [*warnings], sure)
