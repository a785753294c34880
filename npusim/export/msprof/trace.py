"""trace_view.json. The tools find processes by these names, and a kernel's host call by the flow between them."""

from collections.abc import Iterator, Mapping
from typing import Any

from npusim.export.msprof.clock import STEP, nanoseconds, overlap, timestamp
from npusim.export.msprof.communication import profiler_names
from npusim.export.msprof.tables import NO_MODEL, core_type
from npusim.results.record import Record
from npusim.results.tables import HostRow, TaskRow

Event = dict[str, Any]
_PROCESSES = ("Python", "Ascend Hardware", "Overlap Analysis", "HCCL")
_OVERLAP_THREADS = ("Communication", "Communication(Not Overlapped)", "Computing", "Free")
_TASK_TYPES = {"copy": "MEMCPY_ASYNC", "record": "EVENT_RECORD", "wait": "EVENT_WAIT"}


def trace_events(result: Record) -> Iterator[Event]:
    """Each simulated rank has its own processes."""
    names = profiler_names(result)
    for number, (rank, *_) in enumerate(result.ranks):
        own, processes = result.of_rank(rank), [len(_PROCESSES) * number + 1 + at for at in range(len(_PROCESSES))]
        host, hardware, analysis, links = processes
        for process, name in zip(processes if result.system else processes[:-1], _PROCESSES):
            yield _about("process_name", process, 0, name=name)
            yield _about("process_labels", process, 0, labels="CPU" if process == host else f"NPU {rank}")
            yield _about("process_sort_index", process, 0, sort_index=process)
        yield from _host(own, host)
        yield from _hardware(own, host, hardware)
        yield from _overlap(own, analysis)
        yield from _links(own, links, names)


def _host(result: Record, host: int) -> Iterator[Event]:
    calls = result.rows("host")
    yield from _thread(host, host, "Host thread")
    if calls:
        step = calls[0] | {"end_us": calls[-1]["end_us"], "name": f"ProfilerStep#{STEP}"}
        for call in (step, *calls):
            start_ns, end_ns = _span(call)
            end_ns -= call is not step and end_ns > start_ns  # the tools nest a call that starts as the last one ends
            yield _slice(call["name"], host, host, start_ns, end_ns) | {"cat": "cpu_op"}


def _hardware(result: Record, host: int, hardware: int) -> Iterator[Event]:
    tasks, calls = [task for task in result.rows("tasks") if task["kind"] != "collective"], result.rows("host")
    kernels = {row["task"]: row for row in result.rows("kernels")}
    for stream in sorted({task["stream"] for task in tasks}):
        yield from _thread(hardware, stream, f"Stream {stream}")
    for task in tasks:
        kernel, stream, (start_ns, end_ns) = kernels.get(task["task"]), task["stream"], _span(task)
        task_type = core_type(kernel) if kernel else _TASK_TYPES[task["kind"]]
        args = {"Model Id": NO_MODEL, "Task Type": task_type, "Physic Stream Id": stream, "Task Id": task["task"]}
        yield _slice(task["name"] if kernel else task_type, hardware, stream, start_ns, end_ns) | {"args": args}
        if kernel and task["host_call"] is not None:
            flow = {"name": "torch_to_npu", "cat": "async_npu", "id": task["task"] + 1, "bp": "e"}
            called_ns = _span(calls[task["host_call"]])[0]
            yield flow | {"ph": "s", "pid": host, "tid": host, "ts": timestamp(called_ns)}
            yield flow | {"ph": "f", "pid": hardware, "tid": stream, "ts": timestamp(start_ns)}


def _overlap(result: Record, process: int) -> Iterator[Event]:
    spans = overlap(result)
    for thread, name in enumerate(_OVERLAP_THREADS):
        yield from _thread(process, thread, name)
        yield from (_slice(name, process, thread, *span) for span in spans[name])


def _links(result: Record, process: int, names: Mapping[int, str]) -> Iterator[Event]:
    threads: dict[tuple[int, ...], int] = {}
    for row in (row for row in result.rows("kernels") if row["task"] in names):
        if (group := tuple(row["group"] or ())) not in threads:
            threads[group] = len(threads)
            yield from _thread(process, threads[group], f"Group {threads[group]} Communication")
        span = nanoseconds(row["start_us"]), nanoseconds(row["start_us"] + row["duration_us"])
        yield _slice(names[row["task"]], process, threads[group], *span) | {"args": {"alg_type": row["tiling"]}}


def _span(row: HostRow | TaskRow) -> tuple[int, int]:
    return nanoseconds(row["start_us"]), nanoseconds(row["end_us"])


def _slice(name: str, process: int, thread: int, start_ns: int, end_ns: int) -> Event:
    timing = {"ts": timestamp(start_ns), "dur": (end_ns - start_ns) / 1000}
    return {"ph": "X", "name": name, "pid": process, "tid": thread, **timing, "args": {}}


def _thread(process: int, thread: int, name: str) -> Iterator[Event]:
    yield _about("thread_name", process, thread, name=name)
    yield _about("thread_sort_index", process, thread, sort_index=thread)


def _about(what: str, process: int, thread: int, /, **args: Any) -> Event:
    return {"ph": "M", "name": what, "pid": process, "tid": thread, "args": args}
