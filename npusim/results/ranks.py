"""One table from those of several ranks, and the figures that only a run of several chips has."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any, cast

from compiler.ir.ranks import Parallelism, Shard
from npusim.host.pipeline import Chunk, play
from npusim.host.run import RankRun
from npusim.host.schedules import forward_only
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


def stage_times_us(
    runs: Sequence[RankRun], kernels: Sequence[KernelRow], parallelism: Parallelism, gap_us: float
) -> list[float]:
    """For each stage, the time for which its busiest chip, or that chip's host, works on one batch."""
    spans = defaultdict(list)
    for row in kernels:
        spans[row["rank"]].append((row["start_us"] - gap_us, row["start_us"] + row["duration_us"]))
    times_us = [0.0] * parallelism.pp
    for run in runs:
        host_us = sum(call.end_us - call.start_us for call in run.timeline.host if not call.waiting)
        device_us = sum(end - start for start, end in merged(spans[run.ranks[0]]))
        for stage in {Shard(parallelism, rank).index("pp") for rank in run.ranks}:
            times_us[stage] = max(times_us[stage], host_us, device_us)
    return times_us


def later_batches_us(stages_us: Sequence[float], batches: int) -> float:
    """How long after the first of these batches the last leaves the pipeline."""
    orders = [forward_only(stage, batches) for stage in range(len(stages_us))]
    last = play(orders, [Chunk(stage, time_us) for stage, time_us in enumerate(stages_us)], overlap=True)[-1]
    return last[-1].end_us - last[0].end_us


def merged(spans: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """The times that some span covers."""
    result: list[tuple[Any, Any]] = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1]:
            start, end = result[-1][0], max(end, result.pop()[1])
        result.append((start, end))
    return result
