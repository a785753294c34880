"""Chrome traces of any folder: of a run, of each workload of a suite, and of two runs side by side."""

from pathlib import Path
from typing import Any

import msgspec

from compiler.errors import OptionError
from compiler.files import write_file
from npusim.export.chrome.trace import DEFAULT_MAX_MB, TRACE_FILE, trace_within
from npusim.results.encoding import json_bytes
from npusim.results.folders import Folder, check_writable, kind_of
from npusim.results.record import Record
from npusim.studies.folder import read_batch
from npusim.studies.suites import file_names

_RESERVED = "export"
"""The name of a folder's own record."""


def export(run: Path, output: Path, max_mb: float = DEFAULT_MAX_MB) -> list[str]:
    if kind_of(run := run.expanduser()) != "suite":
        trace, warnings = _trace(run, max_mb)
        write_file(output, trace, TRACE_FILE)
        return warnings
    check_writable(output, "export")
    about, rows = read_batch(run, "suite")
    files, warnings = {}, []
    for row, name in zip(rows, file_names([*(row["name"] for row in rows), _RESERVED])):
        if row["error"] is None:
            files[f"{name}.json"], own = _trace(run / row["run"], max_mb)
            warnings += [f"{row['name']}: {warning}" for warning in own]
        else:
            warnings.append(f"{row['name']} failed, so it has no trace.")
    Folder("export", {"suite": about.get("name")}, files).save(output)
    return warnings


def side_by_side(a: Path, b: Path) -> tuple[bytes, list[str]]:
    """Each of A's processes is followed by B's like it. Both start at 0."""
    events: list[dict[str, Any]] = []
    warnings = []
    for side, (label, run) in enumerate((("A", a.expanduser()), ("B", b.expanduser()))):
        if kind_of(run) == "suite" or run.suffix.lower() == ".csv":
            raise OptionError(f"'{run}' is a whole suite. Name one workload's folder under its runs/ in each.")
        trace, own = _trace(run, DEFAULT_MAX_MB / 2)
        warnings += [f"{label}: {warning.partition('. Raise')[0]}." for warning in own]
        events += (_moved(event, side, label) for event in msgspec.json.decode(trace)["traceEvents"])
    return json_bytes({"displayTimeUnit": "ns", "traceEvents": events}), warnings


def _moved(event: dict[str, Any], side: int, label: str) -> dict[str, Any]:
    """A gets the even numbers of processes, lanes and arrows, and B the odd ones."""
    event |= {key: 2 * event[key] + side for key in ("pid", "tid", "id") if key in event}
    if event["ph"] == "M" and event["name"] == "process_name":
        event["args"] = {"name": f"{label}: {event['args']['name']}"}
    elif event["ph"] == "M" and event["name"] == "process_sort_index":
        event["args"] = {"sort_index": event["pid"]}
    return event


def _trace(run: Path, max_mb: float) -> tuple[bytes, list[str]]:
    if (kind := kind_of(run)) == "serve" or kind == "train":
        trace = Folder.open(run, kind, ["trace.json"]).files["trace.json"]
        return trace, [f"The trace of `npusim {kind}` cannot be cut to {max_mb:g} MB."] * (len(trace) > max_mb * 1e6)
    trace, omitted = trace_within(Record.load(run), max_mb)
    opening = f"To stay under {max_mb:g} MB the trace leaves out"
    return trace, [f"{opening} {what}. Raise --max-mb to keep it." for what in omitted]
