"""A run's result: made from a device's timeline, saved as a run folder, and read back."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from compiler.files import PathLike
from compiler.plan.plan import Plan
from compiler.target import Chip
from npusim.device.timeline import Timeline
from npusim.encoding import plain
from npusim.host.values.arrays import npz_bytes
from npusim.results import activity, attribution, memory
from npusim.results.folders import marker, write_folder
from npusim.results.kernels import kernel_rows
from npusim.results.path import critical_path
from npusim.results.record import OUTPUTS_FILE, RECORD_KEYS, Record
from npusim.results.schema import TABLES, Row
from npusim.results.summary import summarise


class Result(Record):
    """Figures, tables and values of one run. `npusim.simulate` and `npusim.load_run` make it."""

    def save(self, folder: PathLike) -> Path:
        """Write a run folder. An earlier run there is replaced; any other folder with files in it is refused."""
        return write_folder(folder, "run", run_files(self))


def load_run(folder: PathLike) -> Result:
    """Read a folder that `npusim run` or `Result.save` wrote."""
    return Result.load(folder)


def run_files(result: Result) -> dict[str, bytes]:
    """The files of its run folder, by name."""
    from npusim.export.chrome.trace import chrome_trace
    from npusim.results.parquet import parquet_bytes

    files = {"run.json": marker("run", {key: getattr(result, key) for key in (*RECORD_KEYS, "advice")})}
    files |= {f"{name}.parquet": parquet_bytes(result.rows(name), columns) for name, columns in TABLES.items()}
    files["trace.json"] = chrome_trace(result)
    if result.outputs:
        files[OUTPUTS_FILE] = npz_bytes(result.outputs)
    return files


def result_of(
    timeline: Timeline,
    chip: Chip,
    plan: Plan | None = None,
    *,
    name: str = "session",
    simulation_events: int = 0,
    outputs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    source: Mapping[str, Any] | None = None,
) -> Result:
    """Only the tables behind the summary are made at once, so a caller that wants figures alone pays for no other."""
    if plan is None:  # a live device goes on appending to its timeline
        timeline = Timeline(
            list(timeline.host), [task for task, _, _ in activity.finished(timeline)], list(timeline.bandwidth)
        )
    kernels = kernel_rows(timeline, chip, plan)
    tasks, host = activity.task_rows(timeline), activity.host_rows(timeline)
    path = critical_path(kernels, tasks, host)

    @cache
    def tensors() -> list[Row]:
        return memory.tensor_rows(timeline, plan) if plan else []

    tables: dict[str, Callable[[], list[Row]]] = {
        "kernels": lambda: kernels,
        "layers": lambda: attribution.layer_rows(path, kernels, chip.cores.cube),
        "critical_path": lambda: attribution.path_rows(path, kernels),
        "tasks": lambda: tasks,
        "host": lambda: host,
        "pipes": lambda: activity.pipe_rows(timeline),
        "instructions": lambda: activity.instruction_rows(timeline),
        "bandwidth": lambda: activity.bandwidth_rows(timeline),
        "memory": lambda: memory.memory_rows(timeline, plan, tensors()) if plan else [],
        "tensors": tensors,
    }
    record = {
        "summary": summarise(name, chip, timeline, kernels, plan, simulation_events)
        | attribution.figures(path, kernels, chip.cores.cube),
        "source": source or {},
        "options": {**(plan.options if plan else {}), **(options or {})},
        "chip": chip,
        "warnings": plan.warnings if plan else [],
        "decisions": [decision._asdict() for decision in plan.decisions] if plan else [],
        "elided": [node._asdict() for node in plan.elided] if plan else [],
    }
    return Result(plain(record), lambda table: tables[table](), outputs)
