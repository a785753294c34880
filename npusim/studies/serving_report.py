"""What the page shows of a serving run or a capacity search, read from its folder."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas

from compiler.errors import FileError
from npusim.results.energy import energy_lines
from npusim.results.folders import Folder
from npusim.serving.figures import Floats
from npusim.serving.result import ServingResult
from npusim.serving.wording import cost_lines, findings, pool_text

MOST_REQUESTS = 20_000
"""In the table. The distributions count all."""
MOST_STEPS = 200
"""The table has the first so many, and the slowest so many."""
SPANS = 400
_PERCENTILES = (*range(100), 99.5, 99.9, 100)
_LATENCIES = ["ttft_ms", "tpot_ms", "e2el_ms"]
_REQUEST_COLUMNS = ["request", "input_tokens", "output_tokens", "cached_tokens", "preemptions", "sent_ms", *_LATENCIES]
_REQUEST_COLUMNS += ["first_queueing_ms", "first_transfer_ms", "first_prefill_ms", "recomputed_tokens", "lost_ms"]
_STEP_COLUMNS = ["step", "pool", "start_ms", "duration_ms", "mode", "sequences", "prefill_tokens", "decode_tokens"]
_STEP_COLUMNS += ["prefill_ms", "decode_ms", "link_ms", "host_ms"]


def serve_data(folder: Path) -> dict[str, Any]:
    result = ServingResult.load(folder)
    summary, requests, steps = result.summary, result.requests, result.steps
    known = {name: values for name in _LATENCIES if len(values := requests[name].dropna())}
    shown = steps.loc[steps.index[:MOST_STEPS].union(steps.duration_ms.nlargest(MOST_STEPS).index), _STEP_COLUMNS]
    shown = shown.sort_values("duration_ms", ascending=False, kind="stable")  # before rounding makes ties
    return {
        **{key: getattr(result, key) for key in ("summary", "settings", "engine", "warnings")},
        "layouts": [pool_text(pool) for pool in summary["pools"] or ()],
        "findings": list(findings(summary)),
        "energy": list(energy_lines(summary)),
        "percentiles": _PERCENTILES,
        "distributions": {name: np.percentile(values, _PERCENTILES).tolist() for name, values in known.items()},
        "requests": requests.head(MOST_REQUESTS).reindex(columns=_REQUEST_COLUMNS).round(3).to_dict("records"),
        "steps": [row | {"command": result.command(row["step"])} for row in shown.round(3).to_dict("records")],
        "levels": _levels(requests.reindex(columns=[*requests.columns.union(["handed_ms", "preempted_ms"])]), steps),
    }


def capacity_data(folder: Path) -> dict[str, Any]:
    keys = ("model", "soc", "limits", "best", "verdict", "launch", "candidates", "pruned", "warnings")
    saved = Folder.open(folder, "capacity")
    about = _about(folder, saved, keys)
    best = about["best"] or {}
    return about | {"sure": saved.record.get("sure"), "costs": [*cost_lines(best), *energy_lines(best)]}


def _about(folder: Path, saved: Folder, keys: tuple[str, ...]) -> dict[str, Any]:
    if missing := [key for key in keys if key not in saved.record]:
        raise FileError(f"'{folder / saved.kind}.json' lacks '{missing[0]}'. Run `npusim {saved.kind}` again.")
    return {key: saved.record[key] for key in keys}


def _levels(requests: pandas.DataFrame, steps: pandas.DataFrame) -> dict[str, Any]:
    """Means over even spans of time, in which an idle server counts as empty."""
    edges_ms = np.linspace(0, requests.end_ms.max(), SPANS + 1)

    def level(starts_ms: Any, ends_ms: Any, heights: Any = 1.0) -> Floats:
        heights = np.broadcast_to(np.asarray(heights, float), len(starts_ms))
        times_ms, changes = np.concatenate([starts_ms, ends_ms]), np.concatenate([heights, -heights])
        order = np.argsort(times_ms)
        areas = np.concatenate([[0], np.cumsum(np.cumsum(changes[order])[:-1] * np.diff(times_ms[order]))])
        return np.maximum(0, np.diff(np.interp(edges_ms, times_ms[order], areas)) / edges_ms[1])

    waiting = {"Waiting": level(requests.sent_ms, requests.scheduled_ms)}
    if requests.handed_ms.notna().any():
        waiting = {"For prefill": waiting["Waiting"], "For decode": level(requests.handed_ms, requests.resumed_ms)}
    running = level(requests.sent_ms, requests.end_ms) - sum(waiting.values())
    last = steps[steps.pool != "prefill"] if (steps.pool != "prefill").any() else steps
    ends_ms = last.start_ms + last.duration_ms
    stepping = np.maximum(level(last.start_ms, ends_ms), last.replica.nunique())  # a pipeline has several at once
    preempted = np.histogram(requests.preempted_ms.dropna(), edges_ms)[0]
    return {
        "time_ms": edges_ms[:-1].tolist(),
        "running": np.maximum(0, running).round(3).tolist(),
        "waiting": {name: values.round(3).tolist() for name, values in waiting.items()},
        "kv_share": (level(last.start_ms, ends_ms, last.kv_share) / stepping).round(5).tolist(),
        "preempted": preempted.tolist(),
    }
