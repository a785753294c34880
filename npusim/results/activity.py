"""The tables that come from the device's timeline alone. Tasks that never finished are left out."""

from collections.abc import Iterator

from compiler.ir.program import VECTOR_PIPES, Pipe
from npusim.device.timeline import KernelStats, TaskRecord, Timeline
from npusim.results.schema import PIPE_COLUMNS, Row


def finished(timeline: Timeline) -> Iterator[tuple[TaskRecord, float, float]]:
    """Each task with its start and end."""
    for task in timeline.tasks:
        if task.start_us is not None and task.end_us is not None:
            yield task, task.start_us, task.end_us


def finished_kernels(timeline: Timeline) -> Iterator[tuple[TaskRecord, KernelStats, float, float]]:
    for task, start_us, end_us in finished(timeline):
        if task.stats is not None:
            yield task, task.stats, start_us, end_us


def task_rows(timeline: Timeline) -> list[Row]:
    return [
        {
            "task": task.index,
            "name": task.name,
            "kind": task.kind,
            "stream": task.stream,
            "issued_us": task.issued_us,
            "start_us": start_us,
            "end_us": end_us,
            "host_call": task.issued_by,
            "released_by": task.released_by,
            "event_record": task.event_record,
            "dma_engine": task.engine or None,
            "copied_bytes": task.nbytes if task.kind == "copy" else None,
            "aicpu_core_ids": list(task.aicpu_cores),
            "waited_for": task.collective and task.collective.waited_for,
        }
        for task, start_us, end_us in finished(timeline)
    ]


def host_rows(timeline: Timeline) -> list[Row]:
    return [{"host_call": position, **call._asdict()} for position, call in enumerate(timeline.host)]


def bandwidth_rows(timeline: Timeline) -> list[Row]:
    return [sample._asdict() for sample in timeline.bandwidth]


def pipe_rows(timeline: Timeline) -> list[Row]:
    rows: list[Row] = []
    for task, stats, start_us, end_us in finished_kernels(timeline):
        duration_us = end_us - start_us
        for activity in stats.activity if not task.aicpu_cores else ():
            by_kind: dict[str, Row] = {}
            for pipe, share in activity.busy.items():
                kind, ids = _cores(task, activity.first_core, activity.cores, activity.on_vector_cores, pipe)
                if kind not in by_kind:
                    by_kind[kind] = {
                        "task": task.index,
                        "core_kind": kind,
                        "core_ids": list(ids),
                        "start_us": start_us + activity.start * duration_us,
                        "end_us": start_us + activity.end * duration_us,
                        **dict.fromkeys(PIPE_COLUMNS.values(), 0.0),
                    }
                by_kind[kind][PIPE_COLUMNS[pipe]] = share * duration_us
            rows += by_kind.values()
    return rows


def instruction_rows(timeline: Timeline) -> list[Row]:
    rows = []
    for task, stats, start_us, end_us in finished_kernels(timeline):
        for span in stats.instructions if not task.aicpu_cores else ():
            kind, ids = _cores(task, span.core, 1, span.on_vector_cores, span.pipe)
            rows += [
                {
                    "task": task.index,
                    "core_kind": kind,
                    "core_id": core,
                    "pipe": str(span.pipe),
                    "label": span.label,
                    "start_us": start_us + span.start * (end_us - start_us),
                    "end_us": start_us + span.end * (end_us - start_us),
                }
                for core in ids
            ]
    return rows


def _cores(task: TaskRecord, first: int, count: int, on_vector_cores: bool, pipe: Pipe) -> tuple[str, tuple[int, ...]]:
    """The physical cores behind positions in a kernel's own numbering."""
    if on_vector_cores:
        return "vector", task.vector_cores[first : first + count]
    if pipe in VECTOR_PIPES and task.cube_cores and task.vector_cores:
        each = max(1, len(task.vector_cores) // len(task.cube_cores))
        return "vector", task.vector_cores[first * each : (first + count) * each]
    return "cube", task.cube_cores[first : first + count]
