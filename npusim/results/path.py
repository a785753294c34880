"""The critical path: the chain of host calls, copies, kernels and waits that the end of a run hangs on.

It is found backwards. Each task records what let it start, so the walk steps from a task to that other task, or to the
host call that issued it, and from a host call that blocked to the task that it waited for. From a collective it
steps to the rank that came to it last.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeGuard, cast

from npusim.results.schema import CAUSE_COLUMNS, Typed
from npusim.results.tables import HostRow, KernelRow, TaskRow

_SAME_MOMENT_US = 1e-9
_Link = TaskRow | HostRow
"""What the path leads through."""


class Stretch(NamedTuple):
    kind: str
    """kernel, collective, gap (from being ready to starting), copy, wait or host."""
    name: str
    task: int | None
    """The task, or for a host call the next one that the host issued."""
    start_us: float
    end_us: float
    causes_us: Mapping[str, float]
    rank: int = 0


class CriticalPath(NamedTuple):
    """Stretches in order of time, each starting where the one before ends."""

    before: list[Stretch]
    latency: list[Stretch]
    """From the first kernel's start to the last kernel's end."""
    after: list[Stretch]


def critical_path(kernels: Sequence[KernelRow], tasks: Sequence[TaskRow], host: Sequence[HostRow]) -> CriticalPath:
    walker = _Walker(kernels, tasks, host)
    if not tasks and not host:
        return CriticalPath([], [], [])
    links: list[_Link] = [*tasks, *host]
    begin_us = min(row["start_us"] for row in links)
    ending = max(links, key=lambda row: row["end_us"])
    if not kernels:
        return CriticalPath(walker.between(begin_us, ending["end_us"], ending), [], [])
    first = min(kernels, key=lambda row: row["start_us"])
    last = max((walker.tasks[row["task"]] for row in kernels), key=lambda task: task["end_us"])
    return CriticalPath(
        walker.between(begin_us, first["start_us"], walker.tasks[first["task"]]),
        walker.between(first["start_us"], last["end_us"], last),
        walker.between(last["end_us"], ending["end_us"], ending),
    )


class _Walker:
    def __init__(self, kernels: Sequence[KernelRow], tasks: Sequence[TaskRow], host: Sequence[HostRow]) -> None:
        self.kernels = {row["task"]: row for row in kernels}
        self.tasks: dict[int | None, TaskRow] = {row["task"]: row for row in tasks}
        self.host = _by_rank(host)
        self.by_end = _by_rank(sorted(tasks, key=lambda task: task["end_us"]))
        self.by_call = _by_rank(task for task in tasks if task["host_call"] is not None)

    def between(self, start_us: float, end_us: float, last: _Link) -> list[Stretch]:
        """The part of the path to this task or host call that lies between two times."""
        stretches: list[Stretch] = []
        for stretch in self._backwards(last):
            if stretch.end_us <= start_us:
                break
            if min(stretch.end_us, end_us) > max(stretch.start_us, start_us):
                stretches.append(_clipped(stretch, start_us, end_us))
        reached_us = stretches[-1].start_us if stretches else end_us
        if reached_us > start_us:  # the first task was put on the device by no call
            stretches.append(_stretch("host", "idle", None, start_us, reached_us, "host"))
        return stretches[::-1]

    def _backwards(self, row: _Link | None) -> Iterator[Stretch]:
        now_us = row["end_us"] if row else 0.0
        while row is not None:
            if _is_task(row) and row["kind"] == "collective":
                met_us = self.kernels[row["task"]]["start_us"]
                own = _stretch("collective", row["name"], row["task"], met_us, row["end_us"], "link")
                yield own._replace(rank=row["rank"])
                row = self.tasks.get(row["waited_for"], row)
            rank = row["rank"]
            stretches, row = self._task(row) if _is_task(row) else self._call(cast(HostRow, row), now_us)
            for stretch in stretches:
                now_us = stretch.start_us
                yield stretch._replace(rank=rank) if rank else stretch

    def _task(self, task: TaskRow) -> tuple[list[Stretch], _Link | None]:
        number, name, start_us, end_us = task["task"], task["name"], task["start_us"], task["end_us"]
        earlier = self.tasks.get(task["released_by"])
        if earlier and task["released_by"] == task["event_record"] and end_us > start_us:
            return [_stretch("wait", name, number, earlier["end_us"], end_us, "event_wait")], earlier
        if task["kind"] == "collective":  # only its arrival is left to explain
            own = _stretch("collective", name, number, start_us, start_us, "link")
        elif kernel := self.kernels.get(number):
            causes = {cause: time_us for cause, column in CAUSE_COLUMNS.items() if (time_us := kernel[column])}
            own = Stretch("kernel", name, number, start_us, end_us, causes)
        elif task["kind"] == "copy":
            own = _stretch(
                "copy", name, number, start_us, end_us, "dram" if "d2d" in (task["dma_engine"] or "") else "pcie"
            )
        else:
            own = _stretch("wait", name, number, start_us, end_us, "event_wait")
        if earlier and earlier["end_us"] >= task["issued_us"]:
            return [own, _stretch("gap", name, number, earlier["end_us"], start_us, "launch")], earlier
        call = None if task["host_call"] is None else self.host[task["rank"]][task["host_call"]]
        return [own, _stretch("gap", name, number, task["issued_us"], start_us, "launch")], call

    def _call(self, call: HostRow, now_us: float) -> tuple[list[Stretch], _Link | None]:
        """`now_us` is the call's end, or later if the host then waited for nothing that it records."""
        position, by_call = call["host_call"], self.by_call[call["rank"]]
        if call["waiting"] and (awaited := self._awaited(call)):
            return [_stretch("host", call["name"], None, awaited["end_us"], now_us, "host")], awaited
        following = bisect_right(by_call, position - 1, key=lambda task: task["host_call"] or 0)
        served = by_call[following]["task"] if following < len(by_call) else None
        stretch = _stretch("host", call["name"], served, call["start_us"], now_us, "host")
        return [stretch], self.host[call["rank"]][position - 1] if position else None

    def _awaited(self, call: HostRow) -> TaskRow | None:
        """The task whose end let a blocked host go on."""
        by_end = self.by_end[call["rank"]]
        position = bisect_right(by_end, call["end_us"] + _SAME_MOMENT_US, key=lambda task: task["end_us"])
        while position and (task := by_end[position - 1])["end_us"] > call["start_us"]:
            if task["issued_us"] <= call["start_us"]:
                return task
            position -= 1
        return None


def _is_task(row: _Link) -> TypeGuard[TaskRow]:
    return "kind" in row


def _by_rank(rows: Iterable[Typed]) -> dict[int, list[Typed]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row["rank"]].append(row)
    return groups


def _stretch(kind: str, name: str, task: int | None, start_us: float, end_us: float, cause: str) -> Stretch:
    return Stretch(kind, name, task, start_us, end_us, {cause: end_us - start_us})


def _clipped(stretch: Stretch, start_us: float, end_us: float) -> Stretch:
    if start_us <= stretch.start_us and stretch.end_us <= end_us:
        return stretch
    start_us, end_us = max(start_us, stretch.start_us), min(end_us, stretch.end_us)
    kept = (end_us - start_us) / (stretch.end_us - stretch.start_us)
    causes_us = {cause: time_us * kept for cause, time_us in stretch.causes_us.items()}
    return stretch._replace(start_us=start_us, end_us=end_us, causes_us=causes_us)
