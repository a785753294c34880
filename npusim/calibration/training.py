"""Refits the costs of the training framework: `python -m npusim.calibration.training MEASUREMENTS`."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import to_builtins
from msgspec.structs import replace

from compiler.errors import Error
from compiler.files.toml import toml_text
from compiler.ops import Array
from compiler.target.values import values_of
from npusim.calibration.fitting import Bounds, Search, cross_fitted, solve
from npusim.calibration.page import fitting_command, publish
from npusim.results.errors import Errors
from npusim.serving.launch.shell import Word
from npusim.training.api import Question
from npusim.training.flags import keywords_of
from npusim.training.framework import FITTED, Checked, Framework, fitted_framework
from npusim.training.job import Job
from npusim.training.step import Passes, simulate_step
from npusim.training.summary import macs_per_token, summarise

BOUNDS = {
    "host.launch_us": (5, 300),
    "host.micro_batch_us": (100, 100_000),
    "host.step_us": (1000, 1_000_000),
    "kernels.product_factor": (0.7, 1.6),
    "kernels.attention_factor": (0.5, 2),
    "kernels.vector_factor": (0.7, 4),
    "kernels.collective_factor": (0.8, 3),
    "kernels.unfused_routing_factor": (1, 50),
}
_SET_ASIDE = re.compile("qwen2|aquila|codellama")
_WEIGHTS = {"A": 1.0, "B": 0.4}
_SEARCH = Search(pull=0.03, noise=0.04, rounds=30)


class Case(NamedTuple):
    job: Job
    family: str
    grade: str
    source: str
    """`ml` and `ci` ran on MindSpeed, and `mf` on another framework."""
    step_us: float
    memory_bytes: float

    @property
    def ideal_us(self) -> float:
        """At an MFU of 1."""
        return self.job.tokens * macs_per_token(self.job) / (self.job.mesh.chips * self.job.chip.peak_macs_per_us())


def read_cases(folder: Path, set_aside: bool = False) -> Iterator[Case]:
    """Without the rows whose flags are refused, or whose sequences had unknown lengths."""
    with (folder / "training.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if bool(_SET_ASIDE.search(row["id"])) == set_aside]
    for row in rows:
        keywords = keywords_of("", [Word(word, 1) for word in row["flags"].split()], [])
        with suppress(Error):
            question = Question.of(
                folder / "configs" / "training" / f"{row['model']}.json", keywords | {"soc": row["soc"]}
            )
            if not question.request.warnings:
                source, family = re.findall("[a-z]+", row["id"])[:2]
                measured = 1000 * float(row["step_ms"]), 2**20 * float(row["peak_memory_mib"] or 0)
                yield Case(question.job(question.training), family, row["grade"], source, *measured)


def fit(cases: Sequence[Case], start: Framework) -> Framework:
    """A step is taken to grow with its busiest stage, so that the pipeline is played only once."""

    def busiest_us(job: Job, framework: Framework) -> float:
        passes = Passes.of(job, framework)
        return max(passes.total_us(job, stage) for stage in range(job.mesh.pp))

    def errors(point: Array) -> Array:
        own = at(point)
        times_us = [ratio * busiest_us(case.job, own) + own.host.step_us for case, ratio in zip(cases, ratios)]
        return np.array(
            [_WEIGHTS[case.grade] * np.log(time_us / case.step_us) for case, time_us in zip(cases, times_us)]
        )

    def at(point: Array) -> Framework:
        return Framework().overridden(dict(zip(BOUNDS, np.exp(point).tolist())))

    ratios = [(_step_us(case.job, start) - start.host.step_us) / busiest_us(case.job, start) for case in cases]
    first, usual = (np.log([values_of(own)[key] for key in BOUNDS]) for own in (start, Framework()))
    point = solve(errors, first, Bounds(*np.log(list(BOUNDS.values())).T), _SEARCH, usual).point
    return Framework().overridden({key: float(f"{value:.4g}") for key, value in zip(BOUNDS, np.exp(point))})


@cache
def _step_us(job: Job, framework: Framework) -> float:
    return simulate_step(job, framework).time_us


def refit(cases: Sequence[Case]) -> list[tuple[Case, float]]:
    """Returns each step as predicted by a fit that saw no job of its family."""
    whole = fit(cases, fit(cases, Framework()))
    families = sorted({case.family for case in cases})
    fits = cross_fitted(families, 6, lambda held: fit([case for case in cases if case.family not in held], whole))
    held_out = [(case, _step_us(case.job, fits[case.family])) for case in cases]
    ends = []
    for has_experts in (False, True):
        own = [case.step_us / time_us for case, time_us in held_out if case.job.model.has_experts == has_experts]
        low, high = np.quantile(own, (0.1, 0.9)).tolist()
        ends += [round(min(1.0, low), 2), round(max(1.0, high), 2)]
    checked = Checked(ends[0], ends[1], ends[2], ends[3], cases[0].job.chip.family)
    heading = (
        "The training framework's costs, fitted to measured jobs, and their range. Generated: see docs/accuracy.md."
    )
    FITTED.write_text(toml_text(to_builtins(replace(whole, checked=checked)), heading), encoding="utf-8")
    fitted_framework.cache_clear()
    return held_out


def table(title: str, scores: Sequence[tuple[Case, float]], mfu: float) -> str:
    lines = [
        f"| {title} | Rows | Median % | p90 % | Signed median % | One fitted MFU: median, p90 |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    groups = defaultdict(list)
    for case, time_us in scores:
        kind = "MindFormers" if case.source == "mf" else "experts" if case.job.model.has_experts else "dense"
        groups[f"grade {case.grade}, {kind}"].append((case, time_us))
        if case.grade == "A":
            groups["grade A, all"].append((case, time_us))
    for name, own in sorted(groups.items()):
        rows, median, p90, _, bias = Errors.of((time_us, case.step_us) for case, time_us in own)
        plain = Errors.of((case.ideal_us / mfu, case.step_us) for case, _ in own)
        baseline = f"{plain.median_percent:.1f}, {plain.p90_percent:.0f}"
        lines.append(f"| {name} | {rows} | {median:.1f} | {p90:.0f} | {bias:+.0f} | {baseline} |")
    return "\n".join(lines)


def memory_table(cases: Sequence[Case]) -> str:
    measured = [
        (summarise(simulate_step(case.job, Framework()), Framework()), case.memory_bytes)
        for case in cases
        if case.memory_bytes
    ]
    lines = ["| Against the logged peak | Rows | Median % | p90 % | Signed median % |", "|---|--:|--:|--:|--:|"]
    for key in ("first_step_memory_bytes", "peak_memory_bytes") if measured else ():
        rows, median, p90, _, bias = Errors.of((summary[key], nbytes) for summary, nbytes in measured)
        lines.append(f"| `{key}` | {rows} | {median:.1f} | {p90:.0f} | {bias:+.0f} |")
    return "\n".join(lines)


@fitting_command(__doc__)
def main(folder: Path, score: bool, docs: Path | None) -> None:
    cases = [case for case in read_cases(folder) if case.source != "mf"]
    mfu = float(np.median([case.ideal_us / case.step_us for case in cases if case.grade == "A"]))
    if score:
        aside = list(read_cases(folder, set_aside=True))
        scores = [(case, _step_us(case.job, fitted_framework())) for case in aside]
        publish({"training set aside": table("Set aside", scores, mfu)}, docs)
    else:
        left_out = table("Each family left out", refit(cases), mfu)
        publish({"training left out": left_out, "training memory": memory_table(cases)}, docs)


if __name__ == "__main__":
    main()
