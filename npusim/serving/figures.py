"""A benchmark's figures, by the definitions of `vllm bench serve`, and where a request's time went."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npusim.serving.engine import HostCosts
from npusim.serving.server import Benchmark
from npusim.serving.steps import PARTS, StepSeries, slowest_of

Floats = NDArray[np.float64]
METRICS = ("ttft", "tpot", "itl", "e2el")
STATISTICS = ("mean", "median", "std", "p99")


def request_times_ms(benchmark: Benchmark) -> dict[str, Floats]:
    """A column for each moment and each latency. TPOT is not a number for a request of one token."""
    rows = [
        (each.request.arrival_us, each.sent_us, each.scheduled_us, each.first_token_us, each.last_token_us)
        for each in benchmark.sequences
    ]
    times = dict(zip(("arrival", "sent", "scheduled", "first_token", "end"), np.array(rows, dtype=float).T / 1000))
    later_tokens = np.array([each.request.output_tokens - 1 or np.nan for each in benchmark.sequences])
    return times | {
        "ttft": times["first_token"] - times["sent"],
        "tpot": (times["end"] - times["first_token"]) / later_tokens,
        "e2el": times["end"] - times["sent"],
    }


def first_token_parts_ms(benchmark: Benchmark) -> dict[str, Floats]:
    """Each request's TTFT by what it was spent on. With two pools, the decode pool's first step counts as `prefill`."""
    rows = [
        (each.sent_us, each.scheduled_us, each.prefilled_us, each.handed_us, each.resumed_us, each.first_token_us)
        for each in benchmark.sequences
    ]
    sent, scheduled, prefilled, handed, resumed, first = np.array(rows, dtype=float).T / 1000
    queueing, transfer = scheduled - sent + np.nan_to_num(resumed - handed), np.nan_to_num(handed - prefilled)
    return {"queueing": queueing, "transfer": transfer, "prefill": first - sent - queueing - transfer}


def figures_of(benchmark: Benchmark, host: HostCosts) -> dict[str, Any]:
    times, sequences, steps = request_times_ms(benchmark), benchmark.sequences, benchmark.history.steps
    duration = float(times["end"].max()) / 1000
    inputs = sum(each.request.input_tokens for each in sequences)
    outputs = sum(each.produced for each in sequences)
    figures: dict[str, Any] = {
        "duration": duration,
        "completed": len(sequences),
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": len(sequences) / duration,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
    }
    for metric in METRICS:
        values, counts = _gaps_ms(benchmark) if metric == "itl" else (times[metric][~np.isnan(times[metric])], None)
        figures |= {f"{name}_{metric}_ms": value for name, value in zip(STATISTICS, _statistics(values, counts))}
    stages = {pool.name: pool.rules.stages for pool in benchmark.pools}
    depths = [stages[pool] for pool, _ in benchmark.replicas]
    parts_us = [sum(each.part_us(at) * _present(each, depths) for each in steps) for at in range(len(PARTS))]
    parts_us[PARTS.index("link")] += benchmark.transfer_us
    parts_us[PARTS.index("host")] += host.request_us * len(sequences) + host.prompt_token_us * inputs
    parts_ms = {f"{part}_ms": time_us / 1000 / len(sequences) for part, time_us in zip(PARTS, parts_us)}
    first_parts, slowest = first_token_parts_ms(benchmark), times["ttft"] >= np.percentile(times["ttft"], 99)
    return figures | {
        "queueing_ms": max(0.0, figures["mean_e2el_ms"] - sum(parts_ms.values())),
        **parts_ms,
        **{f"tail_{part}_ms": float(values[slowest].mean()) for part, values in first_parts.items()},
        "transfer_ms": float(first_parts["transfer"].mean()),
        "preempted_ms": sum(each.lost_us for each in sequences) / 1000,
        "steps": sum(each.count for each in steps),
        "slowest_step": slowest_of(steps),
        "preemptions": sum(each.preemptions for each in sequences),
        "recomputed_tokens": sum(each.recomputed_tokens for each in sequences),
        "prefix_hit_share": sum(each.cached_tokens for each in sequences) / inputs,
        "peak_kv_share": max(each.kv_share for each in steps),
    }


def goodput(benchmark: Benchmark, limits_ms: Mapping[str, float]) -> float:
    """The requests a second that stay within all these limits. An answer of one token has no TPOT to miss."""
    times = request_times_ms(benchmark)
    misses = np.any([times[metric] > limit_ms for metric, limit_ms in limits_ms.items()], axis=0)
    return float(np.sum(~misses) / times["end"].max() * 1000)


def positions(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """0 to count - 1, for each of the counts in turn."""
    return np.asarray(np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))


def _present(steps: StepSeries, depths: Sequence[int]) -> float:
    """The requests that sat through it. A chunk's successor starts as soon as it has left the first stage."""
    return (
        steps.decoding + steps.paused + steps.completed + (steps.prefilling - steps.completed) / depths[steps.replica]
    )


def _gaps_ms(benchmark: Benchmark) -> tuple[Floats, Floats]:
    """Every gap between tokens, with the number of sequences that saw it."""
    joined = [each for each in benchmark.history.steps if each.count > 1]
    counts = np.array([each.count - 1 for each in joined], dtype=np.int64)
    rows = np.array([(each.first_us, sum(each.growth_us), each.decoding) for each in joined]).reshape(-1, 3)
    first_us, growth_us, sequences = np.repeat(rows, counts, axis=0).T
    listed = np.array(benchmark.history.gaps_us, dtype=float).reshape(-1, 2)
    gaps_us = np.concatenate([listed[:, 0], first_us + growth_us * (positions(counts) + 1)])
    return gaps_us / 1000, np.concatenate([listed[:, 1], sequences])


def _statistics(values: Floats, counts: Floats | None) -> tuple[float, ...]:
    """`STATISTICS`, as numpy would give them if each value were repeated by its count."""
    if not len(values):
        return 0.0, 0.0, 0.0, 0.0
    order = np.argsort(values)
    ends = np.cumsum(counts[order]) if counts is not None else np.arange(1, len(values) + 1)

    def quantile(share: float) -> float:
        place = share * (ends[-1] - 1)
        low, high = values[order[np.searchsorted(ends, [np.floor(place), np.ceil(place)], side="right")]]
        return float(low + (high - low) * (place % 1))

    mean = float(np.average(values, weights=counts))
    return mean, quantile(0.5), float(np.average((values - mean) ** 2, weights=counts)) ** 0.5, quantile(0.99)
