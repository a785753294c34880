"""Times in whole nanoseconds. The tools join the trace to the CSV by start time, so both must round alike."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from npusim.export.chrome.lanes import nanoseconds
from npusim.results.ranks import merged
from npusim.results.record import Record
from npusim.results.schema import COLLECTIVE_ENGINE
from npusim.results.tables import KernelRow

__all__ = ["STEP", "nanoseconds", "overlap", "timestamp"]

STEP = 1
Spans = list[tuple[int, int]]


def timestamp(time_ns: int) -> str:
    """In microseconds."""
    return f"{time_ns / 1000:.3f}"


def overlap(result: Record) -> dict[str, Spans]:
    """The profiler's overlap analysis of one rank, and the time in its receives. Kernels hide communication."""
    kernels = result.rows("kernels")
    collectives = [row for row in kernels if row["engine"] == COLLECTIVE_ENGINE]
    computing = _busy(row for row in kernels if row["engine"] != COLLECTIVE_ENGINE)
    return {
        "Communication": _busy(collectives),
        "Communication(Not Overlapped)": _without(_busy(collectives), computing),
        "Computing": computing,
        "Free": [(before[1], after[0]) for before, after in pairwise(_busy(kernels))],
        "Bubble": _without(_busy(row for row in collectives if row["main_op"] == "Receive"), computing),
    }


def _busy(kernels: Iterable[KernelRow]) -> Spans:
    return merged((nanoseconds(row["start_us"]), nanoseconds(row["start_us"] + row["duration_us"])) for row in kernels)


def _without(spans: Spans, others: Sequence[tuple[int, int]]) -> Spans:
    left, first = [], 0
    for start, end in spans:
        while first < len(others) and others[first][0] < end:
            if others[first][0] > start:
                left.append((start, others[first][0]))
            start = max(start, others[first][1])
            if start > end:
                break
            first += 1
        if start < end:
            left.append((start, end))
    return left
