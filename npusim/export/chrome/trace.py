"""The trace of a run within a size limit: each part is written in the fullest form that still fits."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from npusim.export.chrome import cores, counters, schedule
from npusim.export.chrome.lanes import Lanes, merged
from npusim.results.encoding import json_text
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
TRACE_FILE = "a trace"
_SEPARATOR = ",\n"
_FRAME_BYTES = 8_000
_LEAST_SLICE_BYTES = 70
_BYTES_PER_COUNTER_SAMPLE = 5_000  # five tracks at 100 bytes a sample then take a tenth of the limit

_Form = tuple[str | None, Iterable[str]]
"""What a form leaves out, and its events."""


def chrome_trace(result: Record, max_mb: float = DEFAULT_MAX_MB) -> bytes:
    return trace_within(result, max_mb)[0]


def trace_within(result: Record, max_mb: float) -> tuple[bytes, list[str]]:
    """With what it leaves out."""
    tids, ranks = count(max(len(_PROCESSES), len(result.ranks)) + 1), []
    for pid, members in enumerate(result.ranks, start=1):
        process = (pid, _rank_name(members)) if result.system else None
        ranks.append(schedule.RankTracks(result.of_rank(members[0]), Lanes(_PROCESSES, tids, process)))
    samples = max(2, int(max_mb * 1e6) // _BYTES_PER_COUNTER_SAMPLE // len(ranks))
    budget = _Budget(int(max_mb * 1e6) - _FRAME_BYTES)
    budget.add([(None, (event for own in ranks for event in own.writer.process_names()))])
    budget.add([(None, (event for own in ranks for event in counters.counter_events(own.result, own.writer, samples)))])
    left_out = budget.add(_task_forms(ranks, budget.remaining))
    budget.add([*([] if left_out else [(None, schedule.all_arrows(ranks))]), ("arrows", ())])
    budget.add(_pipe_forms(result, ranks, budget.remaining))
    about = {key: result.summary[key][:200] for key in ("model", "soc")} | {"omitted": budget.omitted}
    head = f'{{"displayTimeUnit":"ns","otherData":{json_text(about)},"traceEvents":[\n'
    first = [part.removeprefix(_SEPARATOR.encode()) for part in budget.parts[:1]]
    return b"".join([head.encode(), *first, *budget.parts[1:], b"\n]}\n"]), budget.omitted


def _rank_name(members: Sequence[int]) -> str:
    return f"Rank {members[0]}" + f" (and {len(members) - 1} like it)" * (len(members) > 1)


def _task_forms(ranks: Sequence[schedule.RankTracks], room: int) -> Iterator[_Form]:
    lanes = [(own.writer, lane, slices) for own in ranks for lane, slices in own.lanes.items()]
    slice_count = sum(len(slices) for _, _, slices in lanes)
    if slice_count * _LEAST_SLICE_BYTES <= room:
        for left_out, with_args in ((None, True), ("slice arguments", False)):
            yield (
                left_out,
                (event for writer, lane, slices in lanes for event in writer.slices(lane, slices, with_args)),
            )
    each = max(2, slice_count * _LEAST_SLICE_BYTES // room)
    while each < 2 * slice_count:
        events = (event for writer, lane, slices in lanes for event in writer.slices(lane, merged(slices, each)))
        yield f"single tasks (every {each} are one slice)", events
        each *= 2
    yield "tasks", ()


def _pipe_forms(result: Record, ranks: Sequence[schedule.RankTracks], room: int) -> Iterator[_Form]:
    def events(every_core: bool, detail: bool) -> Iterator[str]:
        for own in ranks:
            yield from cores.pipe_events(own.result, own.writer, every_core=every_core, detail=detail)

    if cores.summary_slice_count(result) * _LEAST_SLICE_BYTES <= room:
        yield None, events(every_core=True, detail=True)
    yield "the pipes of all cores but the first", events(every_core=False, detail=True)
    if result.rows("instructions"):
        yield "instructions, and all cores but the first", events(every_core=False, detail=False)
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
