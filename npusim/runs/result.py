"""A run's result: made from a device's timeline, saved as a run folder, and read back."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from compiler.files import PathLike
from compiler.options import Options
from compiler.passes.dtype_files import kept_text
from compiler.plan.plan import Plan
from compiler.target import Chip
from npusim.device.timeline import Timeline
from npusim.host.run import RankRun
from npusim.host.values.arrays import npz_bytes
from npusim.results import activity, attribution, memory
from npusim.results.encoding import plain
from npusim.results.evidence import chip_warnings
from npusim.results.folders import Folder
from npusim.results.kernels import kernel_rows
from npusim.results.numerics import KEEP_DTYPE_FILE, Findings
from npusim.results.path import critical_path
from npusim.results.ranks import counted, first_tasks, joined_rows
from npusim.results.record import OUTPUTS_FILE, RECORD_KEYS, Record
from npusim.results.schema import NUMERICS, TABLES, Typed
from npusim.results.summary import add_causes, add_trust, summarise
from npusim.results.tables import MemoryRow, TensorRow


class Result(Record):
    """Figures, tables and values of one run. `npusim.simulate` and `npusim.load_run` make it."""

    live_options: Options | None = None
    """With the user's own passes, which no folder can hold."""

    def save(self, folder: PathLike) -> Path:
        """Write a run folder. An earlier run there is replaced; any other folder with files in it is refused."""
        saved = run_folder(self)
        if not self._applies_the_list_in(folder):
            return saved.save(folder)
        if self.summary["cured_latency_us"] is None:  # it found nothing to add
            saved = replace(saved, files={name: data for name, data in saved.files.items() if name != KEEP_DTYPE_FILE})
        return saved.save(folder, spared=[KEEP_DTYPE_FILE])

    def _applies_the_list_in(self, folder: PathLike) -> bool:
        """Whether it was compiled with the layers to keep that an earlier run left in this folder."""
        listed = Path(folder, KEEP_DTYPE_FILE).expanduser().resolve()
        entries = [entry for entry in self.options.get("keep_dtype", ()) if os.path.isfile(os.path.expanduser(entry))]
        return any(Path(entry).expanduser().resolve() == listed for entry in entries)


def load_run(folder: PathLike) -> Result:
    """Read a folder that `npusim run` or `Result.save` wrote."""
    return Result.load(folder)


def run_folder(result: Result) -> Folder:
    from npusim.export.chrome.trace import chrome_trace
    from npusim.results.parquet import parquet_bytes

    keys = ("npusim_version", *RECORD_KEYS, "system", "ranks", "planned_ranks", "advice")
    files = {f"{name}.parquet": parquet_bytes(result.rows(name), columns) for name, columns in TABLES.items()}
    if rows := result.rows("numerics"):
        files["numerics.parquet"] = parquet_bytes(rows, NUMERICS)
    if layers := result.summary["keep_dtype"]:
        files[KEEP_DTYPE_FILE] = kept_text(layers).encode("utf-8", "replace")
    files["trace.json"] = chrome_trace(result)
    if result.outputs:
        files[OUTPUTS_FILE] = npz_bytes(result.outputs)
    return Folder("run", {key: getattr(result, key) for key in keys}, files)


def result_of(
    ran: Sequence[RankRun] | Timeline,
    chip: Chip,
    plan: Plan | None = None,
    *,
    name: str = "session",
    simulation_events: int = 0,
    outputs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    source: Mapping[str, Any] | None = None,
    findings: Findings | None = None,
) -> Result:
    """Only the tables behind the summary are made at once, so a caller that wants figures alone pays for no other."""
    figures, warnings, numerics = findings or Findings({}, [], [])
    runs = [RankRun([0], None, _so_far(ran))] if isinstance(ran, Timeline) else ran
    kernels = joined_rows(runs, lambda run: kernel_rows(run.timeline, chip, run.plan))
    kernels.sort(key=lambda row: (row["start_us"], row["task"]))
    tasks = _of_timelines(runs, lambda timeline: activity.task_rows(timeline, first_tasks(runs)))
    host = _of_timelines(runs, activity.host_rows)
    path, plans = critical_path(kernels, tasks, host), plan.ranks if plan else []
    planned = [own.rank for own in plans] or [0]

    @cache
    def tensors(index: int) -> list[TensorRow]:
        return memory.tensor_rows(runs[index].timeline, own) if (own := runs[index].plan) else []

    def memory_rows(run: RankRun) -> list[MemoryRow]:
        return memory.memory_rows(run.timeline, run.plan, tensors(runs.index(run))) if run.plan else []

    tables: dict[str, Callable[[], list[Any]]] = {
        "kernels": lambda: kernels,
        "layers": lambda: attribution.layer_rows(path, kernels, counted(kernels, planned), chip.cores.cube),
        "critical_path": lambda: attribution.path_rows(path, kernels),
        "tasks": lambda: tasks,
        "host": lambda: host,
        "pipes": lambda: _of_timelines(runs, activity.pipe_rows),
        "instructions": lambda: _of_timelines(runs, activity.instruction_rows),
        "bandwidth": lambda: _of_timelines(runs, activity.bandwidth_rows),
        "memory": lambda: joined_rows(runs, memory_rows),
        "numerics": lambda: numerics,
        "tensors": lambda: joined_rows(runs, lambda run: tensors(runs.index(run))),
    }
    summary = summarise(name, chip, runs, kernels, plan, simulation_events, (options or {}).get("micro_batches", 1))
    add_causes(summary, path)
    add_trust(summary, chip, plan, runs, counted(kernels, planned))
    record = {
        "summary": {**summary, **figures},
        "system": plan and plan.system,
        "planned_ranks": planned,
        "ranks": [run.ranks for run in runs],
        "source": source or {},
        "options": {**(plan.options if plan else {}), **(options or {})},
        "chip": chip,
        "warnings": [*chip_warnings(chip), *(plan.warnings if plan else ()), *warnings],
        "decisions": [decision._asdict() for own in plans for decision in own.decisions],
        "elided": [node._asdict() for own in plans for node in own.elided],
    }
    return Result(plain(record), lambda table: tables[table](), outputs)


def _of_timelines(runs: Sequence[RankRun], rows_of: Callable[[Timeline], list[Typed]]) -> list[Typed]:
    return joined_rows(runs, lambda run: rows_of(run.timeline))


def _so_far(timeline: Timeline) -> Timeline:
    """A live device goes on appending to its own."""
    return Timeline(list(timeline.host), [task for task, _, _ in activity.finished(timeline)], list(timeline.bandwidth))
