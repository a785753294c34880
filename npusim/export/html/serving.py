"""What the page shows of a serving run or a capacity search, read from its folder."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from compiler.errors import FileError
from npusim.results.folders import Folder

MOST_REQUESTS = 20_000
"""In the table. The distributions count all."""
SPANS = 400
_PERCENTILES = (*range(100), 99.5, 99.9, 100)
_REQUEST_COLUMNS = ["request", "input_tokens", "output_tokens", "cached_tokens", "preemptions", "sent_ms"]
_LATENCIES = ["ttft_ms", "tpot_ms", "e2el_ms"]
_LEVELS = ["sequences", "waiting", "kv_share"]


def serve_data(folder: Path) -> dict[str, Any]:
    saved = Folder.open(folder, "serve", ("requests.parquet", "steps.parquet"))
    about = _about(folder, saved, ("summary", "settings", "engine", "warnings"))
    requests = _table(folder, saved, "requests.parquet", [*_REQUEST_COLUMNS, *_LATENCIES])
    steps = _table(folder, saved, "steps.parquet", ["start_ms", "duration_ms", *_LEVELS])
    known = {name: values for name in _LATENCIES if len(values := requests[name].dropna())}
    return about | {
        "percentiles": _PERCENTILES,
        "distributions": {name: np.percentile(values, _PERCENTILES).tolist() for name, values in known.items()},
        "requests": requests.head(MOST_REQUESTS).round(3).to_dict("records"),
        "levels": _levels(steps),
    }


def capacity_data(folder: Path) -> dict[str, Any]:
    keys = ("model", "soc", "limits", "best", "verdict", "launch", "candidates", "pruned", "warnings")
    saved = Folder.open(folder, "capacity")
    return _about(folder, saved, keys) | {"sure": saved.record.get("sure")}


def _about(folder: Path, saved: Folder, keys: tuple[str, ...]) -> dict[str, Any]:
    if missing := [key for key in keys if key not in saved.record]:
        raise FileError(f"'{folder / saved.kind}.json' lacks '{missing[0]}'. Run `npusim {saved.kind}` again.")
    return {key: saved.record[key] for key in keys}


def _table(folder: Path, saved: Folder, name: str, columns: list[str]) -> pandas.DataFrame:
    try:
        return pandas.read_parquet(io.BytesIO(saved.files[name]), columns=columns)
    except (OSError, ValueError):
        raise FileError(f"'{folder / name}' is damaged. Run `npusim serve` again.") from None


def _levels(steps: pandas.DataFrame) -> dict[str, list[float]]:
    """The means, by duration, of the steps that start in each of some even spans."""
    span_ms = (steps.start_ms + steps.duration_ms).max() / SPANS
    spans = steps.start_ms // span_ms
    means = steps[_LEVELS].mul(steps.duration_ms, axis=0).groupby(spans).sum()
    means = means.div(steps.duration_ms.groupby(spans).sum(), axis=0)
    return {"time_ms": steps.start_ms.groupby(spans).min().tolist(), **{name: means[name].tolist() for name in _LEVELS}}
