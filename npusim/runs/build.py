"""From a device's timeline, with or without the plan that it ran, to a result."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from compiler.plan.plan import Plan
from compiler.target import Chip
from npusim.analysis import attribution
from npusim.analysis.path import critical_path
from npusim.device.timeline import Timeline
from npusim.encoding import plain
from npusim.runs import activity, memory
from npusim.runs.kernels import kernel_rows
from npusim.runs.result import Result
from npusim.runs.schema import Row
from npusim.runs.summary import summarise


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
