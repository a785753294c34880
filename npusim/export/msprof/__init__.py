"""A run as the files of Ascend's profiler, so that its tools open a simulated run as they do a measured one."""

from pathlib import Path

from compiler.files import write_file
from npusim.export.msprof.communication import communication
from npusim.export.msprof.tables import kernel_details, op_statistic, step_trace_time
from npusim.export.msprof.trace import trace_events
from npusim.results.encoding import json_bytes
from npusim.results.folders import Folder
from npusim.results.record import Record
from npusim.silicon.profiles.communication import FILE as COMMUNICATION_FILE
from npusim.silicon.profiles.table import csv_text

FOLDER = "ASCEND_PROFILER_OUTPUT"
_PROFILER_INFO = {
    "config": {
        "common_config": {"activities": ["ProfilerActivity.CPU", "ProfilerActivity.NPU"]},
        "experimental_config": {"_profiler_level": "Level1", "_aic_metrics": "ACL_AICORE_PIPE_UTILIZATION"},
    }
}
"""The settings with which the profiler records the same columns."""


def export(run: Path, output: Path) -> list[str]:
    """Writes `FOLDER` inside `output`, or as `output` if that is its name. A real profile is never overwritten."""
    result = Record.load(run)
    tables = {"kernel_details": kernel_details, "op_statistic": op_statistic, "step_trace_time": step_trace_time}
    files = {f"{name}.csv": csv_text(records(result)).encode() for name, records in tables.items()}
    files["trace_view.json"] = json_bytes(list(trace_events(result)))
    if result.system:
        files[COMMUNICATION_FILE] = json_bytes(communication(result))
    record = {key: result.summary[key] for key in ("model", "soc", "overridden")}
    Folder("export", record, files).save(output if output.name == FOLDER else output / FOLDER)
    if output.name != FOLDER and not any(output.expanduser().glob("profiler_info*.json")):
        write_file(output / "profiler_info.json", json_bytes(_PROFILER_INFO), "a profiler's settings")
    return []
