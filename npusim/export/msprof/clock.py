"""Times in whole nanoseconds. The tools join the trace to the CSV by start time, so both must round alike."""

from npusim.export.chrome.lanes import nanoseconds
from npusim.results.record import Record

__all__ = ["STEP", "busy_spans", "nanoseconds", "timestamp"]

STEP = 1


def timestamp(time_ns: int) -> str:
    """In microseconds."""
    return f"{time_ns / 1000:.3f}"


def busy_spans(result: Record) -> list[tuple[int, int]]:
    """When at least one kernel runs."""
    spans: list[tuple[int, int]] = []
    for row in result.rows("kernels"):
        start_ns, end_ns = nanoseconds(row["start_us"]), nanoseconds(row["start_us"] + row["duration_us"])
        if spans and start_ns <= spans[-1][1]:
            start_ns, end_ns = spans[-1][0], max(end_ns, spans.pop()[1])
        spans.append((start_ns, end_ns))
    return spans
