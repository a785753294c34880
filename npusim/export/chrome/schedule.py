"""The lanes of the host, streams, DMA engines and AICPU, and the arrows between them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Final

from npusim.export.chrome.lanes import Lane, Lanes, Slice, arrow, nanoseconds, spaced
from npusim.results.record import Record
from npusim.results.schema import Row
from npusim.results.tables import HostRow, KernelRow, TaskRow, operands_of

HOST, STREAMS, DMA, AICPU = "Host", "Streams", "DMA", "AICPU"
_HOST_LANE = Lane(HOST, "Host thread", 0)
_KERNEL_ARGS: Final = (
    *("type", "engine", "bound", "blocks", "tiling", "macs", "dram_bytes", "l2_bytes"),
    *("ops", "layers", "nodes", "cut_reason", "estimated_us", "link_bytes", "waited_us"),
)


class RankTracks:
    """Of one rank."""

    def __init__(self, result: Record, writer: Lanes) -> None:
        self.result, self.writer = result, writer
        self.tasks = sorted(result.rows("tasks"), key=lambda task: (task["start_us"], task["task"]))
        calls = [_slice(call, "waiting" if call["waiting"] else "host") for call in result.rows("host")]
        kernels = {row["task"]: row for row in result.rows("kernels")}
        records_ns: dict[int | None, int] = {
            task["task"]: nanoseconds(task["end_us"]) for task in self.tasks if task["kind"] == "record"
        }
        lanes: dict[Lane, list[Slice]] = defaultdict(list, {_HOST_LANE: calls})
        self.positions: dict[int, tuple[Lane, int]] = {}
        for task in self.tasks:
            item = _slice(task, task["kind"])._replace(args=_args(task, kernels.get(task["task"])))
            if (record_ns := records_ns.get(task["event_record"])) is not None:
                item = item._replace(end_ns=max(item.end_ns, record_ns + 1))  # room for its arrow to land
            stream = Lane(STREAMS, f"Stream {task['stream']}", task["stream"])
            if (
                task["kind"] == "collective"
                and (met_ns := nanoseconds(kernels[task["task"]]["start_us"])) > item.start_ns
            ):
                lanes[stream].append(Slice(item.start_ns, met_ns, "wait for other ranks", "wait"))
                item = item._replace(start_ns=met_ns)
            self.positions[task["task"]] = stream, len(lanes[stream])
            lanes[stream].append(item)
            if engine := task["dma_engine"]:
                lanes[Lane(DMA, engine, 0)].append(item)
            for core in task["aicpu_core_ids"]:
                lanes[Lane(AICPU, f"AICPU {core}", core)].append(item._replace(args=None))
        self.lanes = {lane: spaced(lanes[lane]) for lane in sorted(lanes)}

    def arrows(self) -> Iterator[str]:
        """From each host call to the first task that it put on each stream, and from each record to its waits."""
        launched = set()
        for task in self.tasks:
            stream, item = self.placed(task["task"])
            if task["host_call"] is not None and (task["host_call"], stream) not in launched:
                launched.add((task["host_call"], stream))
                call = self.lanes[_HOST_LANE][task["host_call"]]
                if call.start_ns <= item.start_ns:
                    called = self.writer.place(_HOST_LANE), call.start_ns
                    yield from arrow(2 * task["task"] + 1, "launch", called, (stream, item.start_ns))
            if task["event_record"] in self.positions:
                yield from _arrow_to(task, "event", self.placed(task["event_record"]), (stream, item))

    def placed(self, task: int) -> tuple[str, Slice]:
        lane, position = self.positions[task]
        return self.writer.place(lane), self.lanes[lane][position]


def all_arrows(schedules: Sequence[RankTracks]) -> Iterator[str]:
    """Each rank's own, and from the rank that came last to a collective to each that waited for it."""
    holders = {task: schedule for schedule in schedules for task in schedule.positions}
    for schedule in schedules:
        yield from schedule.arrows()
        for task in schedule.tasks:
            if (other := task["waited_for"]) in holders:
                yield from _arrow_to(task, "collective", holders[other].placed(other), schedule.placed(task["task"]))


def _arrow_to(task: TaskRow, name: str, source: tuple[str, Slice], target: tuple[str, Slice]) -> Iterator[str]:
    if source[1].start_ns < target[1].end_ns:
        yield from arrow(2 * task["task"] + 2, name, (source[0], source[1].start_ns), (target[0], target[1].end_ns - 1))


def _slice(row: TaskRow | HostRow, category: str) -> Slice:
    return Slice(nanoseconds(row["start_us"]), nanoseconds(row["end_us"]), row["name"] or category, category)


def _args(task: TaskRow, kernel: KernelRow | None) -> Row:
    if kernel is None:
        return {"task": task["task"]} | ({"bytes": task["copied_bytes"]} if task["kind"] == "copy" else {})
    args: Row = {"task": task["task"]}
    for key in _KERNEL_ARGS:
        if value := kernel[key]:
            args[key] = (
                ", ".join(value) if isinstance(value, list) else round(value, 3) if isinstance(value, float) else value
            )
    for side in ("input", "output"):
        args[f"{side}s"] = "; ".join(f"{x.dtype}{x.shape} {x.format}" for x in operands_of(kernel, side))
    return args
