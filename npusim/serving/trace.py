"""A benchmark as a Chrome trace: the steps of each replica, the life of each request, and the cache and the queue."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain, count
from typing import Any

from npusim.export.chrome.lanes import Lane, Lanes, Slice, nanoseconds, spaced, trace_bytes
from npusim.serving.server import Benchmark
from npusim.serving.steps import PARTS, StepSeries

MOST_STEPS, MOST_REQUESTS = 50_000, 20_000
_STEPS, _COUNTERS, _REQUESTS = _PROCESSES = ("Steps", "Cache and queue", "Requests")


def serving_trace(benchmark: Benchmark, about: Mapping[str, Any]) -> bytes:
    lanes = Lanes(_PROCESSES, count(len(_PROCESSES) + 1))
    omitted = [f"all but the first {MOST_STEPS:,} slices of steps"] * (len(benchmark.history.steps) > MOST_STEPS)
    omitted += [f"all but the first {MOST_REQUESTS:,} requests"] * (len(benchmark.sequences) > MOST_REQUESTS)
    events = chain(lanes.process_names(), _step_events(benchmark, lanes), _request_events(benchmark, lanes))
    return trace_bytes({**about, "omitted": omitted}, events)


def _step_events(benchmark: Benchmark, lanes: Lanes) -> Iterator[str]:
    history = benchmark.history.steps[:MOST_STEPS]
    names = [f"{pool} {rank}" for pool, rank in benchmark.replicas]
    by_replica: dict[int, list[list[Slice]]] = defaultdict(list)
    for number, steps in zip(accumulate((steps.count for steps in history), initial=0), history):
        by_replica[steps.replica].append([_slice(number, steps)])
        start_ns, name = nanoseconds(steps.start_us), names[steps.replica]
        yield lanes.counter(_COUNTERS, f"KV cache of {name}", start_ns, "percent", round(100 * steps.kv_share, 2))
        yield lanes.counter(_COUNTERS, f"Queue of {name}", start_ns, "requests", steps.waiting)
    for replica, groups in sorted(by_replica.items()):
        for number, slices in enumerate(_packed(groups)):
            name = names[replica] + f", batch {number + 1} in the pipeline" * bool(number)
            yield from lanes.slices(Lane(_STEPS, name, replica * 1000 + number), spaced(slices))


def _slice(number: int, steps: StepSeries) -> Slice:
    kind = "decode" if not steps.prefilling else "mixed" if steps.decoding else "prefill"
    arguments: dict[str, Any] = {
        "step": number,
        "steps": steps.count,
        "mode": steps.cost.mode,
        "decoding": steps.decoding,
    }
    arguments |= {"prefill_tokens": steps.prefill_tokens}
    arguments |= {f"{part}_ms": round(steps.part_us(at) / 1000, 3) for at, part in enumerate(PARTS)}
    return Slice(nanoseconds(steps.start_us), nanoseconds(steps.end_us), kind, "step", arguments)


def _request_events(benchmark: Benchmark, lanes: Lanes) -> Iterator[str]:
    groups = []
    for each in benchmark.sequences[:MOST_REQUESTS]:
        times_us = (each.sent_us, each.scheduled_us or 0.0, each.first_token_us, each.last_token_us)
        times = [nanoseconds(time_us) for time_us in times_us]
        arguments = {"request": each.index, "input": each.request.input_tokens, "output": each.produced}
        phases = zip(times, times[1:], ("queued", "prefill", "decode"))
        groups.append([Slice(start, end, name, "request", arguments) for start, end, name in phases if end > start])
    for number, slices in enumerate(_packed(groups)):
        yield from lanes.slices(Lane(_REQUESTS, f"slot {number}", number), spaced(slices))


def _packed(groups: Sequence[list[Slice]]) -> list[list[Slice]]:
    """Each group of slices goes to a lane that is free when it starts."""
    lanes: list[list[Slice]] = []
    ends: list[tuple[int, int]] = []
    for group in filter(None, groups):
        if ends and ends[0][0] <= group[0].start_ns + 1:
            lane = heapq.heappop(ends)[1]
        else:
            lane = len(lanes)
            lanes.append([])
        lanes[lane] += group
        heapq.heappush(ends, (group[-1].end_ns, lane))
    return lanes
