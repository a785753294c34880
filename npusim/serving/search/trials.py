"""Simulating layouts that share their kernels: the fewest replicas that hold, and the best batch limits."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from compiler.ir.ranks import Parallelism
from npusim.batch.points import Point
from npusim.batch.shipping import Parcel
from npusim.results.schema import Row
from npusim.serving.deployment import Deployment
from npusim.serving.figures import request_times_ms
from npusim.serving.load import accepted, requests_of
from npusim.serving.options import MAX_SEQUENCES
from npusim.serving.points import unpack_serving
from npusim.serving.request_files import Request
from npusim.serving.room import NoRoom
from npusim.serving.search.limits import Limits
from npusim.serving.summary import summarise, warnings_of

_LEAST_BUDGET, _MOST_BUDGET = 512, 32_768
NO_ROOM, TOO_SLOW, NOT_TRIED = "memory", "cost model", "ranking"
_SHALLOWER = "fewer stages with more replicas have room enough, and are no slower"
_FULL_CACHE = 0.9
_NEAR, _FAR = 1.03, 1.2
"""Misses. After a far one, the first move that fails is the last."""
_MOST_MOVES = 3
_HOPELESS = 1.5
"""Batch limits trade one latency for the other. They cannot save a layout that misses both by this factor."""


class LayoutsPoint(Point):
    limits: dict[str, Any]
    layouts: list[dict[str, Any]]


def try_layouts(point: LayoutsPoint, parcel: Parcel) -> dict[str, Any]:
    """Returns the point's `candidates`, and the layouts that it `pruned`."""
    model, settings, serving = unpack_serving(point, parcel)
    requests = accepted(requests_of(serving), serving)
    trials = _Trials(Deployment.of(model, settings, serving).for_load(requests), requests, Limits(**point["limits"]))
    by_depth = defaultdict(list)
    for sizes in point["layouts"]:
        by_depth[sizes["pp"]].append(Parallelism(**sizes))
    fewest, deeper_may_help = trials.limits.max_chips, True
    for _, layouts in sorted(by_depth.items()):
        layouts, first = [layout for layout in layouts if layout.chips <= fewest], len(trials.candidates)
        if not deeper_may_help:
            trials.pruned += [(layout, TOO_SLOW, _SHALLOWER) for layout in layouts]
        elif layouts:
            fewest = trials.fewest_chips(layouts) or fewest
            deeper_may_help = trials.stages_may_help(trials.candidates[first:])
    return {"candidates": trials.candidates, "pruned": trials.pruned}


def strain(candidate: Row, limits: Limits) -> float:
    """Its worse latency, as a multiple of the limit."""
    return max(float(candidate[f"{metric}_ms"]) / limit for metric, limit in limits.given.items())


class _Trials:
    def __init__(self, deployment: Deployment, requests: Sequence[Request], limits: Limits) -> None:
        self.deployment, self.requests, self.limits = deployment, requests, limits
        self.candidates: list[Row] = []
        self.pruned: list[tuple[Parallelism, str, str]] = []
        self._simulated = cache(self._simulate)

    def fewest_chips(self, layouts: Sequence[Parallelism]) -> int | None:
        """More replicas never hurt, so the fewest are found by halving, and then lowered by other batch limits."""
        if not self._holds(layouts[-1]):
            return None
        fewest = bisect_left(layouts, True, hi=len(layouts) - 1, key=lambda layout: self._holds(layout, 0))
        while fewest and self._holds(layouts[fewest - 1]):
            fewest -= 1
        return layouts[fewest].chips

    def stages_may_help(self, shallower: Sequence[Row]) -> bool:
        """Against as many replicas, a pipeline leaves more room for the cache, overlaps a prompt's chunks, and splits
        a limit on sequences. Otherwise it differs little, which can decide a near miss.
        """
        deployment, longest = self.deployment, max(request.input_tokens for request in self.requests)

        def may_gain(row: Row) -> bool:
            is_heavy = (
                deployment.decoder.weight_bytes() / (row["tp"] * row["pp"]) > deployment.chip.dram.usable_bytes / 3
            )
            is_cramped = is_heavy and row["peak_kv_share"] > _FULL_CACHE and "ttft" in row["misses"]
            is_chunked = "ttft" in row["misses"] and longest > 2 * row["max_num_batched_tokens"]
            return bool(is_cramped or is_chunked or deployment.serving.max_num_seqs or strain(row, self.limits) < _NEAR)

        return not shallower or any(may_gain(row) for row in shallower if row["misses"])

    def _holds(self, layout: Parallelism, moves: int = _MOST_MOVES) -> bool:
        """Starts at the engine's batch limits, and moves them for as long as that brings the latencies nearer."""
        defaults = self.deployment.engine.scheduler
        tried = [(defaults.max_num_seqs, defaults.max_num_batched_tokens)]
        best = self._simulated(layout, *tried[0])
        while (
            best
            and len(tried) <= moves
            and (move := next((own for own in self._moves(*best) if own not in tried), None))
        ):
            tried.append(move)
            found = self._simulated(layout, *move)
            if found and strain(found[0], self.limits) < strain(best[0], self.limits):
                best = found
            elif strain(best[0], self.limits) > _FAR:
                break
        return bool(best and best[0]["meets"])

    def _moves(self, candidate: Row, busiest: int, full_share: float) -> Iterator[tuple[int, int]]:
        """`busiest` is the most sequences that a rank ran, and `full_share` that of full steps among prefills."""
        serving, missed = self.deployment.serving, candidate["misses"]
        sequences, budget = candidate["max_num_seqs"], candidate["max_num_batched_tokens"]
        ratios = [candidate[f"{metric}_ms"] / limit for metric, limit in self.limits.given.items()]
        if not missed or (len(ratios) > 1 and min(ratios) > _HOPELESS):
            return
        if not serving.max_num_seqs and "ttft" in missed and busiest >= sequences:
            yield min(MAX_SEQUENCES, 2 * sequences), budget
        chunks, free = self.deployment.engine.scheduler.enable_chunked_prefill, not serving.max_num_batched_tokens
        has_slack = missed == ["tpot"] and (len(ratios) == 1 or min(ratios) * max(ratios) < 1)
        has_slack = has_slack and (max(ratios) < _HOPELESS or len(ratios) == 1 or not self.requests[-1].arrival_us)
        if free and has_slack and chunks and budget > _LEAST_BUDGET:
            yield sequences, max(_LEAST_BUDGET, budget // 4)
        if free and budget < _MOST_BUDGET and max(ratios) < 2 * _HOPELESS and full_share > 0.1:
            yield sequences, min(_MOST_BUDGET, 4 * budget)
        if not serving.max_num_seqs and has_slack and busiest > 1:
            yield max(1, int(busiest / max(1.3, max(ratios) ** 2))), budget

    def _simulate(self, layout: Parallelism, sequences: int, budget: int) -> tuple[Row, int, float] | None:
        deployment = self.deployment.changed(layout, max_num_seqs=sequences, max_num_batched_tokens=budget)
        try:
            benchmark = deployment.run(self.requests)
        except NoRoom as error:
            self.pruned.append((layout, NO_ROOM, str(error)))
            return None
        summary, times = summarise(deployment, benchmark), request_times_ms(benchmark)
        row: Row = dict(summary)
        row |= {f"{metric}_ms": self.limits.judged(times[metric]) for metric in ("ttft", "tpot")}
        misses = [metric for metric, limit in self.limits.given.items() if row[f"{metric}_ms"] > limit]
        row |= {"meets": not misses, "misses": misses, "warnings": warnings_of(deployment, benchmark, summary)}
        self.candidates.append(row)
        costs = [steps.cost for steps in benchmark.history.steps]
        busiest = layout.pp * max(len(cost.batch.offsets) + len(cost.batch.chunks) for cost in costs)
        full = [cost.padded_tokens > 0.75 * budget for cost in costs if cost.batch.chunks]
        return row, busiest, sum(full) / max(1, len(full))
