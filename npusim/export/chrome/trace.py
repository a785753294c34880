"""The trace of a run within a size limit: each part is written in the fullest form that still fits."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from compiler.files import FileKind, write_atomically
from npusim.encoding import json_text
from npusim.export.chrome import cores, counters, schedule
from npusim.export.chrome.lanes import Lanes, merged
from npusim.results.record import Record

DEFAULT_MAX_MB = 50.0
_PROCESSES = (
    schedule.HOST,
    schedule.STREAMS,
    schedule.DMA,
    counters.PROCESS,
    schedule.AICPU,
    *cores.PROCESSES.values(),
)
TRACE_FILE = FileKind("a trace that npusim wrote", r'\A\{"displayTimeUnit":"ns","otherData":')
_SEPARATOR = ",\n"
_FRAME_BYTES = 8_000
_LEAST_SLICE_BYTES = 70
_BYTES_PER_COUNTER_SAMPLE = 5_000  # five tracks at 100 bytes a sample then take a tenth of the limit

_Form = tuple[str | None, Iterable[str]]
"""What a form leaves out, and its events."""


def chrome_trace(result: Record, max_mb: float = DEFAULT_MAX_MB) -> bytes:
    return _trace(result, max_mb)[0]


def export(run: Path, output: Path, max_mb: float = DEFAULT_MAX_MB) -> list[str]:
    trace, omitted = _trace(Record.load(run), max_mb)
    write_atomically(output, trace, TRACE_FILE)
    return [f"To stay under {max_mb:g} MB the trace leaves out {what}. Raise --max-mb to keep it." for what in omitted]


def _trace(result: Record, max_mb: float) -> tuple[bytes, list[str]]:
    lanes, tasks = Lanes(_PROCESSES), schedule.Schedule(result)
    budget = _Budget(int(max_mb * 1e6) - _FRAME_BYTES)
    budget.add([(None, lanes.process_names())])
    budget.add([(None, counters.counter_events(result, lanes, int(max_mb * 1e6) // _BYTES_PER_COUNTER_SAMPLE))])
    left_out = budget.add(_task_forms(tasks, lanes, budget.remaining))
    budget.add([*([] if left_out else [(None, tasks.arrows(lanes))]), ("arrows", ())])
    budget.add(_pipe_forms(result, lanes, budget.remaining))
    about = {key: result.summary[key][:200] for key in ("model", "soc")} | {"omitted": budget.omitted}
    head = f'{{"displayTimeUnit":"ns","otherData":{json_text(about)},"traceEvents":[\n'
    first = [part.removeprefix(_SEPARATOR.encode()) for part in budget.parts[:1]]
    return b"".join([head.encode(), *first, *budget.parts[1:], b"\n]}\n"]), budget.omitted


def _task_forms(tasks: schedule.Schedule, lanes: Lanes, room: int) -> Iterator[_Form]:
    slice_count = sum(map(len, tasks.lanes.values()))
    if slice_count * _LEAST_SLICE_BYTES <= room:
        for left_out, with_args in ((None, True), ("slice arguments", False)):
            yield left_out, (event for item in tasks.lanes.items() for event in lanes.slices(*item, with_args))
    count = max(2, slice_count * _LEAST_SLICE_BYTES // room)
    while count < 2 * slice_count:
        events = (event for lane, slices in tasks.lanes.items() for event in lanes.slices(lane, merged(slices, count)))
        yield f"single tasks (every {count} are one slice)", events
        count *= 2
    yield "tasks", ()


def _pipe_forms(result: Record, lanes: Lanes, room: int) -> Iterator[_Form]:
    if cores.summary_slice_count(result) * _LEAST_SLICE_BYTES <= room:
        yield None, cores.pipe_events(result, lanes, every_core=True, detail=True)
    yield "the pipes of all cores but the first", cores.pipe_events(result, lanes, every_core=False, detail=True)
    if result.rows("instructions"):
        yield (
            "instructions, and all cores but the first",
            cores.pipe_events(result, lanes, every_core=False, detail=False),
        )
    yield "the cores' pipes", ()


class _Budget:
    def __init__(self, nbytes: int) -> None:
        self.remaining = nbytes
        self.parts: list[bytes] = []
        self.omitted: list[str] = []

    def add(self, forms: Iterable[_Form]) -> str | None:
        """Keeps the first form that fits, and returns what it leaves out."""
        for left_out, events in forms:
            if (parts := self._encoded(events)) is not None:
                self.parts += parts
                self.omitted += [left_out] if left_out else []
                self.remaining -= sum(map(len, parts))
                return left_out
        return None

    def _encoded(self, events: Iterable[str]) -> list[bytes] | None:
        parts, length = [], 0
        for event in events:
            parts.append(f"{_SEPARATOR}{event}".encode())
            length += len(parts[-1])
            if length > self.remaining:
                return None
        return parts
