"""One table from those of several ranks, and the figures that only a run of several chips has."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any, cast

from npusim.host.run import RankRun
from npusim.results.schema import Typed
from npusim.results.tables import KernelRow

_TASK_COLUMNS = ("task", "released_by", "event_record")


def first_tasks(runs: Sequence[RankRun]) -> dict[int, int]:
    """By rank. Tasks are numbered on through the ranks, so that a number names one task in a run."""
    return dict(zip((run.ranks[0] for run in runs), accumulate((len(run.timeline.tasks) for run in runs), initial=0)))


def joined_rows(runs: Sequence[RankRun], rows_of: Callable[[RankRun], list[Typed]]) -> list[Typed]:
    """Each row gets its rank, and the numbers that its tasks have in the whole run."""
    firsts = first_tasks(runs)
    rows = []
    for run in runs:
        rank = run.ranks[0]
        rows += (own := rows_of(run))
        for row in cast(list[dict[str, Any]], own):
            row["rank"] = rank
            for column in _TASK_COLUMNS if firsts[rank] else ():
                if row.get(column) is not None:
                    row[column] += firsts[rank]
    return rows


def counted(kernels: Sequence[KernelRow], ranks: Iterable[int]) -> list[KernelRow]:
    """Given one rank for each distinct plan, the kernels that count however many ranks were simulated."""
    chosen = set(ranks)
    return [row for row in kernels if row["rank"] in chosen]


def period_us(runs: Sequence[RankRun], kernels: Sequence[KernelRow], gap_us: float) -> float:
    """The time between batches in a full pipeline: that for which the busiest chip, or its host, works on one."""
    spans: dict[int, list[tuple[float, float]]] = {}
    for row in kernels:
        spans.setdefault(row["rank"], []).append((row["start_us"] - gap_us, row["start_us"] + row["duration_us"]))
    hosts_us = [sum(call.end_us - call.start_us for call in run.timeline.host if not call.waiting) for run in runs]
    return max(*hosts_us, *(sum(end - start for start, end in merged(own)) for own in spans.values()), 0.0)


def merged(spans: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """The times that some span covers."""
    result: list[tuple[Any, Any]] = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1]:
            start, end = result[-1][0], max(end, result.pop()[1])
        result.append((start, end))
    return result
