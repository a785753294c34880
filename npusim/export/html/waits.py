"""What each kernel waited for, by name."""

from typing import NamedTuple

from npusim.results.record import Record
from npusim.results.tables import KernelRow, TaskRow

_EVENTS = ("record", "wait")


class Wait(NamedTuple):
    gap: float
    """The microseconds since its stream last worked; 0 for a stream's first work."""
    after: str
    """What let it start."""
    follows: bool = False
    """That came before it on its own stream, so the gap is only the time to launch it."""


class Waits:
    def __init__(self, result: Record) -> None:
        self._tasks: dict[int | None, TaskRow] = {row["task"]: row for row in result.rows("tasks")}
        self._calls: dict[tuple[int, int | None], str] = {
            (row["rank"], row["host_call"]): row["name"] for row in result.rows("host")
        }
        self._idle_from: dict[int, float] = {}
        ended: dict[tuple[int, int], float] = {}
        for task in self._tasks.values():
            if task["kind"] not in _EVENTS:
                if (stream := (task["rank"], task["stream"])) in ended:
                    self._idle_from[task["task"]] = ended[stream]
                ended[stream] = task["end_us"]

    def before(self, kernel: KernelRow) -> Wait:
        gap_us = max(0.0, kernel["start_us"] - self._idle_from.get(kernel["task"], kernel["start_us"]))
        return Wait(round(gap_us, 3), *self._releaser(self._tasks[kernel["task"]]))

    def _releaser(self, task: TaskRow) -> tuple[str, bool]:
        """Leads back through records and waits to the work that they stand for."""
        if late := self._tasks.get(task["waited_for"]):
            return f"rank {late['rank']} to reach {late['name']}", False
        step = task
        while (earlier := self._tasks.get(step["released_by"])) and earlier["end_us"] >= step["issued_us"]:
            if earlier["kind"] not in _EVENTS:
                elsewhere = f" on stream {earlier['stream']}" * (earlier["stream"] != task["stream"])
                return "the copy of " * (earlier["kind"] == "copy") + earlier["name"] + elsewhere, not elsewhere
            step = earlier
        call = self._calls.get((step["rank"], step["host_call"]))
        return f"the host's call '{call}'" if call else "nothing", False
