"""Whether a benchmark holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from npusim.serving.deployment import Deployment
from npusim.serving.figures import Floats
from npusim.serving.options import Serving
from npusim.serving.pools import is_overloaded, places, visits_to
from npusim.serving.request_files import Request
from npusim.serving.search.limits import Limits
from npusim.serving.server import Benchmark, Pool

MISSES = {
    "ttft": "misses TTFT",
    "tpot": "misses TPOT",
    "overloaded": "overloaded",
    "waiting": "users wait",
    "sustained": "fails in a longer run",
}
"""As a candidate names them, and in words."""
_MOST_WAITING, _THROTTLED_WAITING = 0.5, 0.25
"""Shares of a request's time. A small budget or prefill pool would else meet any TPOT by letting few users in."""


def strains_of(
    deployment: Deployment, benchmark: Benchmark, pools: Sequence[Pool], times: Mapping[str, Floats], limits: Limits
) -> dict[str, float]:
    """For each limit, the figure as a multiple of it; and a value above 1 for anything else that `pools` miss."""
    strains = {metric: limits.judged(times[metric]) / limit for metric, limit in limits.given.items()}
    visits = [visits_to(pool, benchmark) for pool in pools]
    waiting_share = sum(float(np.mean(own.began_us - own.came_us)) for own in visits) / 1000 / times["e2el"].mean()
    if any(is_overloaded(pool, benchmark) for pool in pools):
        strains["overloaded"] = 1.001 + waiting_share
    budget = deployment.engine.scheduler.max_num_batched_tokens
    is_throttled = deployment.role != "server" or budget < deployment.defaults.scheduler.max_num_batched_tokens
    most_waiting = _THROTTLED_WAITING if is_throttled else _MOST_WAITING
    users = must_run_all(deployment.serving, [each.request for each in benchmark.sequences], limits)
    if (not limits.ttft_ms and waiting_share > most_waiting) or (users and places(pools[-1], benchmark) < users):
        strains["waiting"] = 1.001 + waiting_share
    return strains


def slowness_of(summary: Mapping[str, Any]) -> tuple[float, float] | None:
    """How many times as long the first token and later ones take at the slow end of its range, if it has one."""
    if summary["no_range_reason"]:
        return None
    return summary["ttft_high_ms"] / summary["mean_ttft_ms"], summary["latency_high_us"] / summary["latency_us"]


def must_run_all(serving: Serving, requests: Sequence[Request], limits: Limits) -> int:
    """The users who each need a place, if no TTFT is given. With fewer, every request would wait for another to end."""
    if limits.ttft_ms or any(request.arrival_us for request in requests):
        return 0
    return min(serving.max_concurrency or 0, len(requests))
