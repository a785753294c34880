"""trace_view.json. The tools find processes by these names, and a kernel's host call by the flow between them."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from npusim.export.msprof.clock import STEP, busy_spans, nanoseconds, timestamp
from npusim.export.msprof.tables import NO_MODEL, core_type
from npusim.results.record import Record
from npusim.results.schema import Row

Event = dict[str, Any]
_HOST, _HARDWARE, _OVERLAP = 1, 2, 3
_PROCESSES = {
    _HOST: ("Python", "CPU"),
    _HARDWARE: ("Ascend Hardware", "NPU 0"),
    _OVERLAP: ("Overlap Analysis", "NPU 0"),
}
_OVERLAP_THREADS = ("Communication", "Communication(Not Overlapped)", "Computing", "Free")
_TASK_TYPES = {"copy": "MEMCPY_ASYNC", "record": "EVENT_RECORD", "wait": "EVENT_WAIT"}


def trace_events(result: Record) -> Iterator[Event]:
    for process, (name, label) in _PROCESSES.items():
        yield _about("process_name", process, 0, name=name)
        yield _about("process_labels", process, 0, labels=label)
        yield _about("process_sort_index", process, 0, sort_index=process)
    yield from _host(result)
    yield from _hardware(result)
    yield from _overlap(result)


def _host(result: Record) -> Iterator[Event]:
    calls = result.rows("host")
    yield from _thread(_HOST, _HOST, "Host thread")
    if calls:
        step = {"start_us": calls[0]["start_us"], "end_us": calls[-1]["end_us"], "name": f"ProfilerStep#{STEP}"}
        for call in (step, *calls):
            start_ns, end_ns = _span(call)
            end_ns -= call is not step and end_ns > start_ns  # the tools nest a call that starts as the last one ends
            yield _slice(call["name"], _HOST, _HOST, start_ns, end_ns) | {"cat": "cpu_op"}


def _hardware(result: Record) -> Iterator[Event]:
    tasks, calls = result.rows("tasks"), result.rows("host")
    kernels = {row["task"]: row for row in result.rows("kernels")}
    for stream in sorted({task["stream"] for task in tasks}):
        yield from _thread(_HARDWARE, stream, f"Stream {stream}")
    for task in tasks:
        kernel, stream, (start_ns, end_ns) = kernels.get(task["task"]), task["stream"], _span(task)
        task_type = core_type(kernel) if kernel else _TASK_TYPES[task["kind"]]
        args = {"Model Id": NO_MODEL, "Task Type": task_type, "Physic Stream Id": stream, "Task Id": task["task"]}
        yield _slice(task["name"] if kernel else task_type, _HARDWARE, stream, start_ns, end_ns) | {"args": args}
        if kernel and task["host_call"] is not None:
            flow = {"name": "torch_to_npu", "cat": "async_npu", "id": task["task"] + 1, "bp": "e"}
            called_ns = _span(calls[task["host_call"]])[0]
            yield flow | {"ph": "s", "pid": _HOST, "tid": _HOST, "ts": timestamp(called_ns)}
            yield flow | {"ph": "f", "pid": _HARDWARE, "tid": stream, "ts": timestamp(start_ns)}


def _overlap(result: Record) -> Iterator[Event]:
    for thread, name in enumerate(_OVERLAP_THREADS):
        yield from _thread(_OVERLAP, thread, name)
    busy = busy_spans(result)
    free = [(before[1], after[0]) for before, after in pairwise(busy)]
    for name, spans in (("Computing", busy), ("Free", free)):
        yield from (_slice(name, _OVERLAP, _OVERLAP_THREADS.index(name), *span) for span in spans)


def _span(row: Row) -> tuple[int, int]:
    return nanoseconds(row["start_us"]), nanoseconds(row["end_us"])


def _slice(name: str, process: int, thread: int, start_ns: int, end_ns: int) -> Event:
    timing = {"ts": timestamp(start_ns), "dur": (end_ns - start_ns) / 1000}
    return {"ph": "X", "name": name, "pid": process, "tid": thread, **timing, "args": {}}


def _thread(process: int, thread: int, name: str) -> Iterator[Event]:
    yield _about("thread_name", process, thread, name=name)
    yield _about("thread_sort_index", process, thread, sort_index=thread)


def _about(what: str, process: int, thread: int, /, **args: Any) -> Event:
    return {"ph": "M", "name": what, "pid": process, "tid": thread, "args": args}
