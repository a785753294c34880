"""One of two pools by itself, as it would run beside the most helpful partner that the limits allow."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from npusim.serving.deployment import Deployment
from npusim.serving.engine import HostCosts, Scheduling
from npusim.serving.options import MAX_SEQUENCES, MAX_STEP_TOKENS
from npusim.serving.request_files import Request
from npusim.serving.search.limits import Limits
from npusim.serving.server import Benchmark, Pool, run_benchmark
from npusim.serving.steps import StepCost

_LENIENT = 0.97
"""A real prefill pool evens out the arrivals a little."""
_FOREVER_MS = 1e7
_INSTANT_US = 1e-3


def run_alone(pool: Deployment, requests: Sequence[Request], limits: Limits) -> tuple[Benchmark, Limits]:
    """The other pool takes no time, and users pause for as long as it might. The limits are then its own."""
    own, users = pool.pool(requests), pool.serving.max_concurrency
    answer_ms = limits.tpot_ms * fmean(each.output_tokens for each in requests) if limits.tpot_ms else _FOREVER_MS
    first_ms = limits.ttft_ms or 2 * answer_ms  # any longer, and users mostly wait
    if pool.role == "prefill":
        pools = [own, _instant("decode", own)]
        benchmark = run_benchmark(requests, pools, pool.engine.host, users, pause_us=1000 * answer_ms)
        return benchmark, replace(limits, ttft_ms=first_ms, tpot_ms=None)
    handed = requests
    if not requests[-1].arrival_us:  # a real pool hands the first users over one by one
        first = min(users or math.inf, len(requests))
        handed = [each._replace(arrival_us=2000 * first_ms * min(1, at / first)) for at, each in enumerate(requests)]
    benchmark = run_benchmark(handed, [_instant("prefill", own), own], HostCosts(), users, pause_us=1000 * first_ms)
    for sequence, request in zip(benchmark.sequences, requests):
        sequence.request = request  # so that it is judged as the kind of load that it is
    return benchmark, limits.tightened(_LENIENT, _LENIENT)


def _instant(name: str, like: Pool) -> Pool:
    unlimited = Scheduling(MAX_STEP_TOKENS, MAX_SEQUENCES, enable_prefix_caching=False)
    rules = like.rules._replace(scheduling=unlimited, cache_bytes=2**62, stages=1, only_prefills=name == "prefill")
    rules = rules._replace(has_late_tokens=False, offload_bytes=0)
    parts_us = (0.0, 0.0, 0.0, _INSTANT_US)
    return Pool(name, 1, False, rules, lambda batches, _: StepCost((_INSTANT_US,), parts_us, "graph", 0, batches[0]))
