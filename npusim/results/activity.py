"""The tables that come from the device's timeline alone. Tasks that never finished are left out."""

from collections.abc import Iterator, Mapping

from compiler.ir.program import VECTOR_PIPES, Pipe
from npusim.device.timeline import KernelStats, TaskRecord, Timeline
from npusim.results.schema import PIPE_COLUMNS, blank
from npusim.results.tables import BandwidthRow, HostRow, InstructionRow, PipeRow, TaskRow


def finished(timeline: Timeline) -> Iterator[tuple[TaskRecord, float, float]]:
    """Each task with its start and end."""
    for task in timeline.tasks:
        if task.start_us is not None and task.end_us is not None:
            yield task, task.start_us, task.end_us


def finished_kernels(timeline: Timeline) -> Iterator[tuple[TaskRecord, KernelStats, float, float]]:
    for task, start_us, end_us in finished(timeline):
        if task.stats is not None:
            yield task, task.stats, start_us, end_us


def task_rows(timeline: Timeline, first_tasks: Mapping[int, int]) -> list[TaskRow]:
    """`first_tasks` has the number that each rank's tasks start at in the whole run."""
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
            "waited_for": first_tasks[last.rank] + last.task
            if task.collective and (last := task.collective.waited_for)
            else None,
            "rank": 0,
        }
        for task, start_us, end_us in finished(timeline)
    ]


def host_rows(timeline: Timeline) -> list[HostRow]:
    return [
        HostRow(
            host_call=position, name=call.name, start_us=call.start_us, end_us=call.end_us, waiting=call.waiting, rank=0
        )
        for position, call in enumerate(timeline.host)
    ]


def bandwidth_rows(timeline: Timeline) -> list[BandwidthRow]:
    return [
        BandwidthRow(
            time_us=sample.time_us,
            dram_gb_s=sample.dram_gb_s,
            l2_gb_s=sample.l2_gb_s,
            h2d_gb_s=sample.h2d_gb_s,
            d2h_gb_s=sample.d2h_gb_s,
            rank=0,
        )
        for sample in timeline.bandwidth
    ]


def pipe_rows(timeline: Timeline) -> list[PipeRow]:
    rows: list[PipeRow] = []
    for task, stats, start_us, end_us in finished_kernels(timeline):
        duration_us = end_us - start_us
        for activity in stats.activity if not task.aicpu_cores else ():
            by_kind: dict[str, PipeRow] = {}
            for pipe, share in activity.busy.items():
                kind, ids = _cores(task, activity.first_core, activity.cores, activity.on_vector_cores, pipe)
                if kind not in by_kind:
                    by_kind[kind] = blank(PipeRow) | {
                        "task": task.index,
                        "core_kind": kind,
                        "core_ids": list(ids),
                        "start_us": start_us + activity.start * duration_us,
                        "end_us": start_us + activity.end * duration_us,
                    }
                    for column in PIPE_COLUMNS.values():
                        by_kind[kind][column] = 0.0
                by_kind[kind][PIPE_COLUMNS[pipe]] = share * duration_us
            rows += by_kind.values()
    return rows


def instruction_rows(timeline: Timeline) -> list[InstructionRow]:
    rows: list[InstructionRow] = []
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
                    "rank": 0,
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
