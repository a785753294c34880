"""The critical path: the chain of host calls, copies, kernels and waits that the end of a run hangs on.

It is found backwards. Each task records what let it start, so the walk steps from a task to that other task, or to the
host call that issued it, and from a host call that blocked to the task that it waited for. From a collective it
steps to the rank that came to it last.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from npusim.results.schema import CAUSE_COLUMNS, Row

_SAME_MOMENT_US = 1e-9


class Step(NamedTuple):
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
    """Steps in order of time, each starting where the one before ends."""

    before: list[Step]
    latency: list[Step]
    """From the first kernel's start to the last kernel's end."""
    after: list[Step]


def critical_path(kernels: Sequence[Row], tasks: Sequence[Row], host: Sequence[Row]) -> CriticalPath:
    walker = _Walker(kernels, tasks, host)
    if not tasks and not host:
        return CriticalPath([], [], [])
    begin_us = min(row["start_us"] for row in (*host, *tasks))
    ending = max((*tasks, *host), key=lambda row: row["end_us"])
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
    def __init__(self, kernels: Sequence[Row], tasks: Sequence[Row], host: Sequence[Row]) -> None:
        self.kernels = {row["task"]: row for row in kernels}
        self.tasks = {row["task"]: row for row in tasks}
        self.host = _by_rank(host)
        self.by_end = _by_rank(sorted(tasks, key=lambda task: task["end_us"]))
        self.by_call = _by_rank(task for task in tasks if task["host_call"] is not None)

    def between(self, start_us: float, end_us: float, last: Row) -> list[Step]:
        """The part of the path to this task or host call that lies between two times."""
        steps: list[Step] = []
        for step in self._backwards(last):
            if step.end_us <= start_us:
                break
            if min(step.end_us, end_us) > max(step.start_us, start_us):
                steps.append(_clipped(step, start_us, end_us))
        reached_us = steps[-1].start_us if steps else end_us
        if reached_us > start_us:  # the first task was put on the device by no call
            steps.append(_step("host", "idle", None, start_us, reached_us, "host"))
        return steps[::-1]

    def _backwards(self, row: Row | None) -> Iterator[Step]:
        now_us = row["end_us"] if row else 0.0
        while row is not None:
            if row.get("kind") == "collective":
                met_us = self.kernels[row["task"]]["start_us"]
                own = _step("collective", row["name"], row["task"], met_us, row["end_us"], "link")
                yield own._replace(rank=row["rank"])
                row = self.tasks.get(row["waited_for"], row)
            rank = row["rank"]
            steps, row = self._task(row) if "kind" in row else self._call(row, now_us)
            for step in steps:
                now_us = step.start_us
                yield step._replace(rank=rank) if rank else step

    def _task(self, task: Row) -> tuple[list[Step], Row | None]:
        number, name, start_us, end_us = task["task"], task["name"], task["start_us"], task["end_us"]
        earlier = self.tasks.get(task["released_by"])
        if earlier and task["released_by"] == task["event_record"] and end_us > start_us:
            return [_step("wait", name, number, earlier["end_us"], end_us, "event_wait")], earlier
        if task["kind"] == "collective":  # only its arrival is left to explain
            own = _step("collective", name, number, start_us, start_us, "link")
        elif kernel := self.kernels.get(number):
            causes = {cause: time_us for cause, column in CAUSE_COLUMNS.items() if (time_us := kernel[column])}
            own = Step("kernel", name, number, start_us, end_us, causes)
        elif task["kind"] == "copy":
            own = _step("copy", name, number, start_us, end_us, "dram" if "d2d" in task["dma_engine"] else "pcie")
        else:
            own = _step("wait", name, number, start_us, end_us, "event_wait")
        if earlier is None or earlier["end_us"] < task["issued_us"]:
            earlier = None if task["host_call"] is None else self.host[task["rank"]][task["host_call"]]
        ready_us = earlier["end_us"] if earlier and "kind" in earlier else task["issued_us"]
        return [own, _step("gap", name, number, ready_us, start_us, "launch")], earlier

    def _call(self, call: Row, now_us: float) -> tuple[list[Step], Row | None]:
        """`now_us` is the call's end, or later if the host then waited for nothing that it records."""
        position, by_call = call["host_call"], self.by_call[call["rank"]]
        if call["waiting"] and (awaited := self._awaited(call)):
            return [_step("host", call["name"], None, awaited["end_us"], now_us, "host")], awaited
        following = bisect_right(by_call, position - 1, key=lambda task: task["host_call"])
        served = by_call[following]["task"] if following < len(by_call) else None
        step = _step("host", call["name"], served, call["start_us"], now_us, "host")
        return [step], self.host[call["rank"]][position - 1] if position else None

    def _awaited(self, call: Row) -> Row | None:
        """The task whose end let a blocked host go on."""
        by_end = self.by_end[call["rank"]]
        position = bisect_right(by_end, call["end_us"] + _SAME_MOMENT_US, key=lambda task: task["end_us"])
        while position and (task := by_end[position - 1])["end_us"] > call["start_us"]:
            if task["issued_us"] <= call["start_us"]:
                return task
            position -= 1
        return None


def _by_rank(rows: Iterable[Row]) -> dict[int, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row["rank"]].append(row)
    return groups


def _step(kind: str, name: str, task: int | None, start_us: float, end_us: float, cause: str) -> Step:
    return Step(kind, name, task, start_us, end_us, {cause: end_us - start_us})


def _clipped(step: Step, start_us: float, end_us: float) -> Step:
    if start_us <= step.start_us and step.end_us <= end_us:
        return step
    start_us, end_us = max(start_us, step.start_us), min(end_us, step.end_us)
    kept = (end_us - start_us) / (step.end_us - step.start_us)
    causes_us = {cause: time_us * kept for cause, time_us in step.causes_us.items()}
    return step._replace(start_us=start_us, end_us=end_us, causes_us=causes_us)
