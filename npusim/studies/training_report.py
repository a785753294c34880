"""What the page shows of a training step, read from its folder. Its headlines are the command line's."""

import shlex
from pathlib import Path
from typing import Any

from npusim.results.energy import energy_lines
from npusim.training.result import TrainingResult
from npusim.training.wording import how_of, training_figures

MOST_PASSES = 6000
"""In the timeline, which keeps each stage's first and last ones."""


def training_data(folder: Path) -> dict[str, Any]:
    result = TrainingResult.load(folder)
    passes, each = result.passes.sort_values("start_ms"), max(1, MOST_PASSES // (2 * result["pp"]))
    by_stage = passes.groupby("stage")
    shown = passes.loc[by_stage.head(each).index.union(by_stage.tail(each).index)]
    candidates = [row | {"command": _command(row["train"])} for row in result.candidates]
    return {
        **{key: getattr(result, key) for key in ("summary", "settings", "launch", "advice", "warnings")},
        "tags": how_of(result.summary),
        "headlines": list(training_figures(result.summary)),
        "energy": list(energy_lines(result.summary)),
        "causes_us": result.attribution,
        "command": _command(result.train),
        "passes": shown.round(3).to_dict("records"),
        "omitted_passes": len(passes) - len(shown),
        "stages": result.stages.to_dict("records"),
        "kernels": result.kernels.round(3).to_dict("records"),
        "candidates": candidates,
    }


def _command(arguments: list[str]) -> str:
    return shlex.join(["npusim", "train", *arguments])
