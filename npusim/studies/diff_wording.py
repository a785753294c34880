"""A comparison as a headline and tables of text, for the command line and the report alike."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from npusim.results.units import duration, labelled
from npusim.studies.regressions import change_text, decision_text, explanation

_MOST_SETTINGS = 8
_NOT_FINITE = {"A": "a_not_finite_share", "B": "not_finite_share"}


class Listing(NamedTuple):
    headers: Sequence[str]
    """One that starts with `>` is of numbers."""
    rows: Sequence[Sequence[str]]


def headline(difference: Mapping[str, Any]) -> str:
    if "workloads" in difference:
        changes = [row["change_us"] for row in difference["workloads"]]
        slower, quicker = sum(us > 0 for us in changes), sum(us < 0 for us in changes)
        return f"Of {len(changes):,} workloads, {slower:,} got slower and {quicker:,} quicker"
    return f"Latency {duration(difference['a_us'])} -> {duration(difference['b_us'])} ({change_text(difference)})"


def listings(difference: Mapping[str, Any], top: int) -> list[Listing]:
    """Those that have rows. `top` limits the layers and the decisions."""
    found = _of_suites(difference) if "workloads" in difference else _of_runs(difference, top)
    return [listing for listing in found if listing.rows]


def remarks(difference: Mapping[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Each is a line, and the lines under it."""
    if "workloads" not in difference:
        if "layers" in difference and not _changed_layers(difference):
            yield "No layer's time has changed.", []
        return
    for row in difference["workloads"]:
        if row["failures"] or row["change_us"] > 0:
            yield row["name"], [f"{label}: {text}" for label, text in explanation(row)]
    for side in "ab":
        if names := difference[f"only_in_{side}"]:
            yield f"Only {side.upper()} has a result for: {', '.join(names)}", []


def _of_runs(difference: Mapping[str, Any], top: int) -> Iterator[Listing]:
    settings = difference["settings"]
    lines = [(row["name"], _setting(row, "a"), _setting(row, "b")) for row in settings[:_MOST_SETTINGS]]
    if len(settings) > _MOST_SETTINGS:
        lines.append((f"and {len(settings) - _MOST_SETTINGS} more: see --json", "", ""))
    yield Listing(("Setting", "A", "B"), lines)
    figures = [(row["name"], _setting(row, "a"), _setting(row, "b")) for row in difference["figures"][1:]]
    yield Listing(("Figure", ">A", ">B"), [(name, a, b) for name, a, b in figures if a != b])
    causes = [(row["cause"], *_times(row)) for row in difference["causes"] if abs(row["change_us"]) >= 0.05]
    yield Listing(("Cause", ">A us", ">B us", ">Change us"), causes)
    if "layers" not in difference:
        return
    layers = _changed_layers(difference)
    rows = [(_names(row["layers"]), *_times(row), _kernels(row), _mostly(row["changes_us"])) for row in layers[:top]]
    if rest := layers[top:]:
        summed = {key: sum(row[key] for row in rest) for key in ("a_us", "b_us", "change_us")}
        rows.append((f"{len(rest):,} more", *_times(summed), "", ""))
    yield Listing(("Layers", ">A us", ">B us", ">Change us", ">Kernels", "Mostly"), rows if top else [])
    yield Listing(("Decisions that changed",), [(decision_text(row),) for row in difference["decisions"][:top]])
    yield Listing(("Output", "B against A"), [(row["name"], _values(row)) for row in difference["outputs"]])


def _of_suites(difference: Mapping[str, Any]) -> Iterator[Listing]:
    rows = []
    for row in difference["workloads"]:
        mostly = _mostly({own["cause"]: own["change_us"] for own in row["causes"]})
        rows.append((row["name"], *_times(row), change_text(row), mostly))
    yield Listing(("Workload", ">A us", ">B us", ">Change us", ">Change", "Mostly"), rows)


def _changed_layers(difference: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [row for row in difference["layers"] if row["changes_us"] or row["a_kernel_count"] != row["b_kernel_count"]]


def _values(row: Mapping[str, Any]) -> str:
    if row["a_shape"] != row["b_shape"]:
        return f"{row['a_shape'] or 'absent'} in A, {row['b_shape'] or 'absent'} in B"
    spoilt = [f"{row[key]:.1%} not finite in {side}" for side, key in _NOT_FINITE.items() if row[key]]
    if row["equal"] or spoilt or row["cosine"] is None:
        return ", ".join(["equal" if row["equal"] else "different", *spoilt])
    return f"cosine {row['cosine']:.6f}, relative error {row['relative_error']:.2e}"


def _times(row: Mapping[str, Any]) -> tuple[str, str, str]:
    return f"{row['a_us']:,.1f}", f"{row['b_us']:,.1f}", f"{row['change_us']:+,.1f}"


def _setting(row: Mapping[str, Any], side: str) -> str:
    value = row[side]
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    return "default" if value is None else str(value) if isinstance(value, dict) else labelled(row["name"], value)


def _names(layers: Sequence[str]) -> str:
    return layers[0] + (f" +{len(layers) - 1}" if len(layers) > 1 else "")


def _kernels(row: Mapping[str, Any]) -> str:
    before, after = row["a_kernel_count"], row["b_kernel_count"]
    return str(before) if before == after else f"{before} -> {after}"


def _mostly(changes_us: Mapping[str, float]) -> str:
    """The largest change of those that go the way of their sum."""
    sign = math.copysign(1, sum(changes_us.values()))
    return max((cause for cause, us in changes_us.items() if us), key=lambda own: sign * changes_us[own], default="")
