"""How hard each pool of a benchmark worked, and whether it could keep up."""

from typing import NamedTuple

import numpy as np

from npusim.serving.figures import Floats
from npusim.serving.server import Benchmark, Pool

_FEWEST_REQUESTS = 16
"""Fewer show no trend."""


class Visits(NamedTuple):
    """When each request came to a pool, began to run there, and left."""

    came_us: Floats
    began_us: Floats
    left_us: Floats


def visits_to(pool: Pool, benchmark: Benchmark) -> Visits:
    if pool.name == "decode":
        rows = [(each.handed_us, each.resumed_us, each.last_token_us) for each in benchmark.sequences]
    else:
        rows = [(each.sent_us, each.scheduled_us, each.handed_us or each.last_token_us) for each in benchmark.sequences]
    return Visits(*np.array(rows, dtype=float).T)


def busy_share(pool: Pool, benchmark: Benchmark) -> float:
    """Of the benchmark's time, that in which its mean chip had a step."""
    own = {number for number, (name, _) in enumerate(benchmark.replicas) if name == pool.name}
    steps = (each for each in benchmark.history.steps if each.replica in own)
    busy_us = sum(each.end_us - each.start_us - each.count * each.stalled_us for each in steps)
    duration_us = max(each.last_token_us for each in benchmark.sequences)
    return min(1.0, busy_us / (len(own) * pool.rules.stages * duration_us))


def is_overloaded(pool: Pool, benchmark: Benchmark) -> bool:
    """Its queue grew for as long as requests came, or would in a longer benchmark, for want of places."""
    arrivals_us = np.array([each.request.arrival_us for each in benchmark.sequences])
    count = len(arrivals_us)
    if count < _FEWEST_REQUESTS or arrivals_us[count // 4] == arrivals_us[-1]:
        return False
    came_us, began_us, left_us = visits_to(pool, benchmark)
    came_us = np.sort(came_us) if pool.name == "decode" else arrivals_us  # the client may hold requests back
    wanted = (count - 1) / (came_us[-1] - came_us[0]) * float(np.mean(left_us - began_us))  # Little's law
    return wanted > places(pool, benchmark) or _queue_grows(came_us, began_us)


def places(pool: Pool, benchmark: Benchmark) -> float:
    """The requests that it can run at once, each halfway through its answer."""
    rules, answers = pool.rules, 0 if pool.rules.only_prefills else 1
    own_tokens = (
        each.request.input_tokens - each.cached_tokens + answers * each.request.output_tokens // 2
        for each in benchmark.sequences
    )
    mean_bytes = float(np.mean([rules.footprint.of(tokens) for tokens in own_tokens]))
    room = rules.cache_bytes / mean_bytes if mean_bytes else np.inf
    return pool.servers * pool.ranks * min(rules.scheduling.max_num_seqs, room)


def _queue_grows(came_us: Floats, began_us: Floats) -> bool:
    count = len(came_us)
    queue = np.arange(1, count + 1) - np.searchsorted(np.sort(began_us), came_us, side="right")
    _, second, third, last = (float(part.mean()) for part in np.array_split(queue, 4))
    return bool(second < third < last <= 1.25 * queue[-1] and last > max(1.5 * second, 4, count**0.5 / 2))
