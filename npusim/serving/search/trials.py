"""Simulating layouts that share their kernels: the fewest replicas that hold, and the best batch limits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from compiler.ir.ranks import Parallelism
from npusim.batch.points import Point
from npusim.batch.shipping import Parcel
from npusim.results.schema import Row
from npusim.serving.deployment import Deployment, NoRoom
from npusim.serving.figures import request_times_ms
from npusim.serving.load import requests_of
from npusim.serving.options import MAX_SEQUENCES
from npusim.serving.points import unpack_serving
from npusim.serving.request_files import Request
from npusim.serving.search.limits import Limits
from npusim.serving.summary import ranges, summarise, warnings_of

_LEAST_BUDGET, _MOST_BUDGET = 512, 32_768
_MOST_MOVES = 3
_HOPELESS = 1.5
"""Batch limits trade one latency for the other. They cannot save a layout that misses both by this factor."""


def try_layouts(point: Point, parcel: Parcel) -> dict[str, Any]:
    """A point also has `limits` and `layouts`. Returns its `candidates`, and what it found to have no room."""
    model, settings, serving = unpack_serving(point, parcel)
    requests = requests_of(serving)
    trials = _Trials(Deployment.of(model, settings, serving).for_load(requests), requests, Limits(**point["limits"]))
    by_depth = defaultdict(list)
    for sizes in point["layouts"]:
        by_depth[sizes["pp"]].append(Parallelism(**sizes))
    fewest = trials.limits.max_chips
    for _, layouts in sorted(by_depth.items()):
        layouts = [layout for layout in layouts if layout.chips <= fewest]
        low, high = 0, len(layouts) - 1  # more replicas never hurt, so the most are tried first, and then halves
        if layouts and trials.holds(layouts[high]):
            while low < high:
                middle = (low + high) // 2
                low, high = (low, middle) if trials.holds(layouts[middle]) else (middle + 1, high)
            fewest = layouts[high].chips
    return {"candidates": trials.candidates, "no_room": trials.no_room}


def strain(candidate: Row, limits: Limits) -> float:
    """Its worse latency, as a multiple of the limit."""
    return max(float(candidate[f"{metric}_ms"]) / limit for metric, limit in limits.given.items())


class _Trials:
    def __init__(self, deployment: Deployment, requests: Sequence[Request], limits: Limits) -> None:
        self.deployment, self.requests, self.limits = deployment, requests, limits
        self.candidates: list[Row] = []
        self.no_room: list[tuple[Parallelism, str]] = []

    def holds(self, layout: Parallelism) -> bool:
        """Starts at the engine's batch limits, and moves them for as long as that brings the latencies nearer."""
        defaults = self.deployment.engine.scheduler
        tried = {(defaults.max_num_seqs, defaults.max_num_batched_tokens)}
        if not (first := self._simulated(layout, *next(iter(tried)))):
            return False
        best, busiest = first
        for _ in range(_MOST_MOVES):
            before = best
            for move in (move for move in self._moves(before, busiest) if move not in tried):
                tried.add(move)
                if (found := self._simulated(layout, *move)) and strain(found[0], self.limits) < 0.99 * strain(
                    best, self.limits
                ):
                    best, busiest = found
                if found and found[0]["meets"]:
                    return True
            if best is before:
                break
        return bool(best["meets"])

    def _moves(self, candidate: Row, busiest: int) -> Iterator[tuple[int, int]]:
        """`busiest` is the most sequences that a rank had running."""
        serving, missed = self.deployment.serving, candidate["misses"]
        sequences, budget = candidate["max_num_seqs"], candidate["max_num_batched_tokens"]
        ratios = [candidate[f"{metric}_ms"] / limit for metric, limit in self.limits.given.items()]
        if not missed or (len(ratios) > 1 and min(ratios) > _HOPELESS):
            return
        if not serving.max_num_seqs and "ttft" in missed and busiest >= sequences:
            yield min(MAX_SEQUENCES, 2 * sequences), budget
        if not serving.max_num_seqs and missed == ["tpot"] and busiest > 1:
            yield max(1, int(busiest / max(1.3, max(ratios) ** 2))), budget
        if not serving.max_num_batched_tokens and budget < _MOST_BUDGET and max(ratios) < 2 * _HOPELESS:
            yield sequences, min(_MOST_BUDGET, 4 * budget)
        chunks = self.deployment.engine.scheduler.enable_chunked_prefill
        if not serving.max_num_batched_tokens and budget > _LEAST_BUDGET and missed == ["tpot"] and chunks:
            yield sequences, max(_LEAST_BUDGET, budget // 4)

    def _simulated(self, layout: Parallelism, sequences: int, budget: int) -> tuple[Row, int] | None:
        deployment = self.deployment.changed(layout, max_num_seqs=sequences, max_num_batched_tokens=budget)
        try:
            benchmark = deployment.run(self.requests)
        except NoRoom as error:
            self.no_room.append((layout, str(error)))
            return None
        row, times = summarise(deployment, benchmark), request_times_ms(benchmark)
        row |= ranges(deployment, benchmark, row)
        row |= {f"{metric}_ms": self.limits.judged(times[metric]) for metric in ("ttft", "tpot")}
        misses = [metric for metric, limit in self.limits.given.items() if row[f"{metric}_ms"] > limit]
        row |= {"meets": not misses, "misses": misses, "warnings": warnings_of(deployment, benchmark, row)}
        self.candidates.append(row)
        batches = (steps.cost.batch for steps in benchmark.history.steps)
        return row, layout.pp * max(len(batch.offsets) + len(batch.chunks) for batch in batches)
