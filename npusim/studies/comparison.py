"""What changed between two runs. Fusion may differ, so layers that share a kernel in either run are compared as one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final

import numpy as np

from compiler.errors import OptionError
from compiler.files import PathLike
from compiler.target.systems import PREFIX
from npusim.results.attribution import NO_LAYER
from npusim.results.closeness import closeness
from npusim.results.schema import Row
from npusim.runs.result import Result
from npusim.studies.gates import NOISE
from npusim.studies.outlines import TILING, AnyResult, Decision, Layer, Outline, opened, outline_of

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
TRAINING_FIGURES = ("latency_us", "tokens_per_s_per_chip", "mfu", "peak_memory_bytes", "days")


def diff(a: AnyResult | PathLike, b: AnyResult | PathLike) -> dict[str, Any]:
    """How run `b` differs from run `a`. Each is a Result or a run folder, or both are serving runs or training
    steps.

    The changes of `causes`, and those of `layers`, sum to the change of the latency.
    """
    first, second = opened(a), opened(b)
    difference = compared(outline_of(first), outline_of(second))
    if isinstance(first, Result) and isinstance(second, Result) and first.outputs and second.outputs:
        difference["outputs"] = [_of_output(name, first, second) for name in first.outputs | second.outputs]
    return difference


def compared(a: Outline, b: Outline) -> dict[str, Any]:
    if a.kind != b.kind:
        kind = b.kind if a.kind == "run" else a.kind
        raise OptionError(f"A {kind} can only be compared with another {kind}.")
    before, after = a.figures["latency_us"], b.figures["latency_us"]
    settings = _changed(a.settings, b.settings)
    if not (a.figures.get("system") and b.figures.get("system")):  # one chip has no links to compare
        settings = [row for row in settings if not row["name"].startswith(PREFIX)]
    headlines = SERVING_FIGURES if a.is_serving else TRAINING_FIGURES if a.is_training else FIGURES
    difference = {
        **_times(before, after),
        "change_percent": 100 * (after / before - 1) if before else None if after else 0.0,
        "a_version": a.version,
        "b_version": b.version,
        "figures": [{"name": key, "a": a.figures.get(key), "b": b.figures.get(key)} for key in headlines],
        "settings": settings,
        "causes": _by_cause(a.causes_us, b.causes_us),
    }
    if a.kind != "run":
        return difference
    layers = _by_layer(a, b) if a.layers and b.layers else []
    decisions = _by_decision(a.decisions, b.decisions, layers) if layers else []
    return difference | {"layers": layers, "decisions": decisions, "outputs": []}


def _times(before: float, after: float) -> Row:
    return {"a_us": before, "b_us": after, "change_us": after - before if abs(after - before) > NOISE else 0.0}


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
    causes = dict.fromkeys([*before, *after])
    return _largest_first({"cause": cause, **_times(before.get(cause, 0.0), after.get(cause, 0.0))} for cause in causes)


def _largest_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -abs(row["change_us"]))


def _by_decision(before: Sequence[Decision], after: Sequence[Decision], layers: Sequence[Row]) -> list[Row]:
    """Those of one run alone, by rule. The likeliest causes come first: those at the layers that changed most.

    A tiling counts only where both runs have the kernel, since otherwise it follows from another decision.
    """
    groups = {name: number for number, row in enumerate(layers) for name in row["layers"]}
    tiled = [{(own.rule, own.layers) for own in side if own.stage == TILING} for side in (before, after)]
    by_rule: dict[tuple[str, str, bool, str], list[Decision]] = defaultdict(list)
    for side, ours, theirs in (("a", before, after), ("b", after, before)):
        for own in Counter(ours) - Counter(theirs):
            if own.stage != TILING or all((own.rule, own.layers) in kernels for kernels in tiled):
                by_rule[own.stage, own.rule, own.applied, side].append(own)
    rows = []
    for (stage, rule, applied, side), decisions in by_rule.items():
        names = list(dict.fromkeys(name for own in decisions for name in own.layers))
        change_us = sum(layers[number]["change_us"] for number in {groups[name] for name in names if name in groups})
        row = {"stage": stage, "rule": rule, "applied": applied, "only_in": side, "detail": decisions[0].detail}
        rows.append(row | {"count": len(decisions), "layers": names, "change_us": change_us})
    return sorted(rows, key=lambda row: (row["stage"] == TILING, -round(abs(row["change_us"]), 3)))


def _by_layer(a: Outline, b: Outline) -> list[Row]:
    leader = _leaders([*a.fusions, *b.fusions])
    groups: dict[str, tuple[list[Layer], list[Layer]]] = defaultdict(lambda: ([], []))
    for side, run in enumerate((a, b)):
        for layer in run.layers:
            groups[leader.get(layer.name) or layer.name][side].append(layer)
    return _largest_first(_of_group(*sides) for sides in groups.values())


def _of_group(before: list[Layer], after: list[Layer]) -> Row:
    both = [own for side in (before, after) for own in sorted(side, key=lambda own: -own.kernel_us)]
    layers = list(dict.fromkeys([*(own.name for own in both), *(name for own in both for name in own.fused)]))
    times_us = [sum((Counter(own.causes_us) for own in side), Counter[str]()) for side in (before, after)]
    causes = _by_cause(*times_us)
    counts = [sum(own.kernel_count for own in side) for side in (before, after)]
    return {
        "layers": layers,
        **_times(*(float(side.total()) for side in times_us)),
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
