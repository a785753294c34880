"""Scoring the presets on the measurements that were set aside, through the same code that users run."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from npusim.calibration.device.cases import WHOLE_MODELS, compiled
from npusim.calibration.device.measurements import latencies, profiles
from npusim.calibration.device.tpu import tpu_latencies
from npusim.results.errors import Errors
from npusim.results.evidence import of_kernels
from npusim.runs.api import simulate
from npusim.silicon.replay.prediction import predict


class Scored(NamedTuple):
    group: str
    measured_us: float
    predicted_us: float | None
    low_us: float | None = None
    high_us: float | None = None


def score_set_aside(folder: Path) -> Iterator[Scored]:
    for _, chip, profile in profiles(folder, set_aside=True):
        for row, measured, predicted in zip(profile.rows, profile.measurements, predict(profile.rows, chip)):
            span: tuple[float | None, float | None] = None, None
            if predicted.work and (time_us := predicted.duration_us):
                span = of_kernels(chip, [(predicted.work, time_us)]).trust(chip).around(time_us)
            yield Scored(row.group, measured.duration_us or 0, predicted.duration_us, *span)
    for latency in (*latencies(folder, set_aside=True), *tpu_latencies(folder, set_aside=True)):
        summary = simulate(compiled(latency, latency.soc)).summary
        yield Scored(
            f"{WHOLE_MODELS} ({latency.soc.removeprefix('Ascend')})",
            latency.latency_us,
            summary["latency_us"],
            summary["latency_low_us"],
            summary["latency_high_us"],
        )


def table(title: str, scores: Sequence[Scored]) -> str:
    """In Markdown, a line for each group. The columns of the range appear where any row has one."""
    ranged = any(score.low_us for score in scores)
    headers = [title, "Rows", "Median", "p90", "Mean", *["In the range", "High / low"] * ranged]
    lines = [headers, ["---", *["--:"] * (len(headers) - 1)]]
    for group in sorted({score.group for score in scores}):
        own = [score for score in scores if score.group == group]
        pairs = [(score.predicted_us, score.measured_us) for score in own if score.predicted_us]
        rows = f"{len(pairs):,}" + f" of {len(own):,}" * (len(pairs) < len(own))
        errors = Errors.of(pairs or [(np.nan, 1)])
        figures = errors.median_percent, errors.p90_percent, errors.mean_percent
        lines.append([group, rows, *(f"{figure:.1f}" for figure in figures), *_of_range(own) * ranged])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _of_range(scores: Sequence[Scored]) -> list[str]:
    spans = [(score.low_us, score.measured_us, score.high_us) for score in scores if score.low_us and score.high_us]
    if not spans:
        return ["", ""]
    held = np.mean([low <= measured <= high for low, measured, high in spans])
    return [f"{held:.0%}", f"{np.median([high / low for low, _, high in spans]):.2f}"]
