"""What changed between two runs. Fusion may differ, so layers that share a kernel in either run are compared as one."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Final

import numpy as np

from compiler.errors import OptionError
from compiler.files import PathLike
from compiler.target.systems import PREFIX
from compiler.target.values import flattened
from npusim.results.attribution import NO_LAYER, summed_causes
from npusim.results.closeness import closeness
from npusim.results.folders import kind_of
from npusim.results.schema import PATH_COLUMNS, Row
from npusim.results.tables import LayerRow
from npusim.runs.result import Result, load_run
from npusim.serving.result import ServingResult

FIGURES: Final = (
    "latency_us",
    "end_to_end_us",
    "kernel_count",
    "aicpu_kernel_count",
    "dram_bytes",
    "peak_memory_bytes",
)
SERVING_FIGURES = (
    "latency_us",
    *(f"{statistic}_{metric}_ms" for metric in ("ttft", "tpot", "itl") for statistic in ("mean", "p99")),
    *("output_throughput", "output_throughput_per_chip", "preemptions", "overloaded"),
)
NOISE_US = 1e-6
"""Times are sums of floats, so equal work later in a run may differ by less than this."""


def diff(a: Result | PathLike, b: Result | PathLike) -> dict[str, Any]:
    """How run `b` differs from run `a`. Each is a Result or a run folder, or both are serving runs.

    The changes of `causes`, and those of `layers`, sum to the change of the latency.
    """
    if any(map(_is_serving, (a, b))):
        return _diff_serving(a, b)
    runs = _result(a), _result(b)
    before, after = (run.latency_us for run in runs)
    return {
        **_times(before, after),
        "change_percent": 100 * (after / before - 1) if before else None if after else 0.0,
        "a_version": runs[0].npusim_version,
        "b_version": runs[1].npusim_version,
        "figures": [{"name": key, "a": runs[0].summary[key], "b": runs[1].summary[key]} for key in FIGURES],
        "settings": _changed(*(_settings(run, all(each.system for each in runs)) for run in runs)),
        "causes": _by_cause(*(run.attribution for run in runs)),
        "layers": _by_layer(*runs),
        "outputs": [
            _of_output(name, *runs) for name in runs[0].outputs | runs[1].outputs if all(run.outputs for run in runs)
        ],
    }


def _is_serving(run: Any) -> bool:
    if isinstance(run, str | os.PathLike):
        return kind_of(os.path.expanduser(run)) == "serve"
    return isinstance(run, ServingResult)


def _diff_serving(*given: Any) -> dict[str, Any]:
    """The latency is a request's mean, and its causes are what that was spent on."""
    if not all(map(_is_serving, given)):
        raise OptionError("A serving run can only be compared with another serving run.")
    a, b = (run if isinstance(run, ServingResult) else ServingResult.load(run) for run in given)
    settings = (
        {key: run[key] for key in ("model", "soc")}
        | flattened({key: value for key, value in run.settings.items() if key not in ("layouts", "engine_overrides")})
        | flattened(run.engine, "engine.")
        for run in (a, b)
    )
    return {
        **_times(a["latency_us"], b["latency_us"]),
        "change_percent": 100 * (b["latency_us"] / a["latency_us"] - 1),
        "a_version": a.npusim_version,
        "b_version": b.npusim_version,
        "figures": [{"name": key, "a": a[key], "b": b[key]} for key in SERVING_FIGURES],
        "settings": _changed(*settings),
        "causes": _largest_first({"cause": key, **_times(us, b.attribution[key])} for key, us in a.attribution.items()),
    }


def is_slower(difference: Mapping[str, Any], percent: float) -> bool:
    return bool(difference["change_us"] > difference["a_us"] * percent / 100 + NOISE_US)


def _result(run: Result | PathLike) -> Result:
    if not isinstance(run, Result | str | os.PathLike):
        raise OptionError(f"diff compares two Results or run folders, not a {type(run).__name__}.")
    return run if isinstance(run, Result) else load_run(run)


def _times(before: float, after: float) -> Row:
    return {"a_us": before, "b_us": after, "change_us": after - before if abs(after - before) > NOISE_US else 0.0}


def _settings(run: Result, both_linked: bool) -> dict[str, Any]:
    """The values of the chip and the system go by the keys that --set takes."""
    source = {key: value for key, value in run.source.items() if key not in ("model", "params", "overrides")}
    chip = {key: value for key, value in run.chip.items() if key not in ("name", "overridden")}
    named = {"model": run.summary["model"], "soc": run.summary["soc"]}
    links = flattened(run.system or {}) if both_linked else {}
    system = {PREFIX + key: value for key, value in links.items() if key not in ("name", "overridden")}
    options = run.options | {"system": run.summary["system"]}
    return {**named, **run.source.get("params", {}), **source, **options, **flattened(chip), **system}


def _changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[Row]:
    keys = dict.fromkeys([*before, *after])
    return [
        {"name": key, "a": before.get(key), "b": after.get(key)} for key in keys if before.get(key) != after.get(key)
    ]


def _of_output(name: str, a: Result, b: Result) -> Row:
    """B's values, with A's as the reference."""
    shapes = [list(run.outputs[name].shape) if name in run.outputs else None for run in (a, b)]
    row: Row = {"name": name, "a_shape": shapes[0], "b_shape": shapes[1], "equal": False}
    figures = ("cosine", "relative_error", "peak_error", "not_finite_share")
    if shapes[0] != shapes[1]:
        return row | dict.fromkeys((*figures, "a_not_finite_share"))
    before, after = (run.outputs[name] for run in (a, b))
    row["equal"] = np.array_equal(before.astype(np.float64), after.astype(np.float64), equal_nan=True)
    row["a_not_finite_share"] = float(np.mean(~np.isfinite(before))) if before.size else 0.0
    close = closeness(after, before)
    return row | {key: getattr(close, key) for key in figures}


def _by_cause(before: Mapping[str, float], after: Mapping[str, float]) -> list[Row]:
    causes = (cause for cause in PATH_COLUMNS if cause in before or cause in after)
    return _largest_first({"cause": cause, **_times(before.get(cause, 0.0), after.get(cause, 0.0))} for cause in causes)


def _largest_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -abs(row["change_us"]))


def _by_layer(a: Result, b: Result) -> list[Row]:
    leader = _leaders(row["layers"] for run in (a, b) for row in run.rows("kernels"))
    groups: dict[str, tuple[list[LayerRow], list[LayerRow]]] = defaultdict(lambda: ([], []))
    for side, run in enumerate((a, b)):
        for row in run.rows("layers"):
            groups[leader.get(row["layer"]) or row["layer"]][side].append(row)
    return _largest_first(_of_group(*sides) for sides in groups.values())


def _of_group(before: list[LayerRow], after: list[LayerRow]) -> Row:
    rows = [row for side in (before, after) for row in sorted(side, key=lambda row: -row["kernel_us"])]
    layers = list(dict.fromkeys([*(row["layer"] for row in rows), *(n for row in rows for n in row["fused_layers"])]))
    causes = _by_cause(summed_causes(before), summed_causes(after))
    counts = [sum(row["kernel_count"] for row in side) for side in (before, after)]
    return {
        "layers": layers,
        **_times(*(float(sum(row["critical_us"] for row in side)) for side in (before, after))),
        "a_kernel_count": counts[0],
        "b_kernel_count": counts[1],
        "only_in": None if all(counts) or layers == [NO_LAYER] else "a" if counts[0] else "b",
        "changes_us": {row["cause"]: row["change_us"] for row in causes if row["change_us"]},
    }


def _leaders(fusions: Iterable[list[str]]) -> dict[str, str]:
    """For each layer, one name that it has in common with all that it is fused with, directly or through others."""
    parents: dict[str, str] = {}

    def root(layer: str) -> str:
        while (parent := parents.setdefault(layer, layer)) != layer:
            parents[layer] = parents[parent]
            layer = parents[layer]
        return layer

    for layers in fusions:
        for layer in layers[1:]:
            parents[root(layer)] = root(layers[0])
    return {layer: root(layer) for layer in list(parents)}
