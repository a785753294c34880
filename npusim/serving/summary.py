"""The headline figures of a serving run, with what it ran on and how far to trust it."""

import math
from collections.abc import Sequence
from typing import Any

from npusim.results.evidence import Evidence, Trust, chip_warnings
from npusim.results.schema import Columns
from npusim.results.units import labelled
from npusim.serving.deployment import Deployment
from npusim.serving.figures import METRICS, STATISTICS, figures_of, queue_growth, request_times_ms
from npusim.serving.server import Benchmark
from npusim.serving.steps import PARTS, StepSeries

FIGURES: Columns = {
    **dict.fromkeys(("model", "soc", "engine"), str),
    **dict.fromkeys(("chips", "tp", "pp", "dp"), int),
    "ep": bool,
    **dict.fromkeys(("max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens"), int),
    "duration": float,
    **dict.fromkeys(("completed", "total_input_tokens", "total_output_tokens"), int),
    **dict.fromkeys(("request_throughput", "output_throughput", "total_token_throughput"), float),
    **dict.fromkeys(("output_throughput_per_chip", "output_throughput_per_user"), float),
    **{f"{statistic}_{metric}_ms": float for metric in METRICS for statistic in STATISTICS},
    **{f"{part}_ms": float for part in ("queueing", *PARTS)},
    **dict.fromkeys(("steps", "slowest_step", "preemptions"), int),
    **dict.fromkeys(("prefix_hit_share", "peak_kv_share"), float),
    "overloaded": bool,
    **dict.fromkeys(("latency_us", "latency_low_us", "latency_high_us"), float),
    **{f"{metric}_{end}_ms": float for metric in ("ttft", "tpot") for end in ("low", "high")},
    "no_range_reason": str,
}


def summarise(deployment: Deployment, benchmark: Benchmark) -> dict[str, Any]:
    """Every one of `FIGURES` but the ranges, which `ranges` adds."""
    layout, limits, engine = deployment.layout, deployment.engine.scheduler, deployment.engine
    figures = figures_of(benchmark, engine.host, {name: own.pp for name, own in deployment.layouts.items()})
    rules = deployment.rules(layout, [each.request for each in benchmark.sequences])
    return dict.fromkeys(FIGURES) | {
        "model": deployment.decoder.name,
        "soc": deployment.chip.name,
        "engine": engine.name,
        "chips": deployment.chips,
        **{name: getattr(layout, name) for name in ("tp", "pp", "dp", "ep")},
        "max_num_seqs": limits.max_num_seqs,
        "max_num_batched_tokens": limits.max_num_batched_tokens,
        "kv_cache_tokens": rules.footprint.tokens_in(rules.cache_bytes),
        **figures,
        "output_throughput_per_chip": figures["output_throughput"] / deployment.chips,
        "output_throughput_per_user": 1000 / figures["mean_tpot_ms"] if figures["mean_tpot_ms"] else None,
        "latency_us": 1000 * figures["mean_e2el_ms"],
    }


def ranges(deployment: Deployment, benchmark: Benchmark, summary: dict[str, Any]) -> dict[str, Any]:
    """Where silicon should land: by the evidence for a typical step, or the engine's own errors if wider."""
    history = benchmark.history.steps
    prefills = _evidence(deployment, benchmark, [steps for steps in history if steps.prefilling])
    decodes = _evidence(deployment, benchmark, [steps for steps in history if not steps.prefilling])
    figures: dict[str, Any] = {}
    for key, value, evidence in (
        ("ttft_{}_ms", summary["mean_ttft_ms"], prefills),
        ("tpot_{}_ms", summary["mean_tpot_ms"], prefills + decodes),
        ("latency_{}_us", summary["latency_us"], prefills + decodes),
    ):
        trust = _widened(evidence.trust(deployment.chip), deployment)
        figures |= dict(zip((key.format("low"), key.format("high")), trust.around(value)))
    return figures | {"no_range_reason": trust.reason}


def warnings_of(deployment: Deployment, benchmark: Benchmark, summary: dict[str, Any]) -> list[str]:
    decoder, requests = deployment.decoder, [each.request for each in benchmark.sequences]
    warnings = [*chip_warnings(deployment.chip), *decoder.warnings, *deployment.compiler_warnings()]
    if growth := queue_growth(request_times_ms(benchmark)):
        offered, ended = (labelled("rate", rate) for rate in (growth[1], summary["request_throughput"]))
        warnings.append(
            f"The server is overloaded: {offered} requests come each second and it ends {ended}. Its queue was still "
            f"growing, at {growth[0]:,} requests, when the last one came, so a longer benchmark would wait longer."
        )
    if 0 < decoder.max_positions < (longest := max(each.input_tokens + each.output_tokens for each in requests)):
        warnings.append(f"{longest:,} tokens is past the {decoder.max_positions:,} that the model was made for.")
    shares = deployment.rules(deployment.layout, requests).scheduling.enable_prefix_caching
    if deployment.engine.scheduler.enable_prefix_caching and not shares and any(each.prefix for each in requests):
        warnings.append(f"Prefix caching is off, since the layers of {decoder.name} do not keep their whole past.")
    return warnings


def _evidence(deployment: Deployment, benchmark: Benchmark, history: Sequence[StepSeries]) -> Evidence:
    """That of the step in the middle of their time, for all of their time on the device."""
    ordered = sorted(history, key=lambda steps: sum(steps.cost.parts_us))
    times_us = [steps.end_us - steps.start_us for steps in ordered]
    left_us = math.fsum(times_us) / 2
    for steps, time_us in zip(ordered, times_us):
        if (left_us := left_us - time_us) <= 0:
            timer = deployment.timer(deployment.layouts[benchmark.replicas[steps.replica][0]])
            evidence = timer.evidence(steps.cost.batch)
            return evidence * (sum(times_us) / evidence.total_us)
    return Evidence()


def _widened(trust: Trust, deployment: Deployment) -> Trust:
    checked, linked = deployment.engine.checked, deployment.chips > 1
    low, high = (checked.linked_low, checked.linked_high) if linked else (checked.low, checked.high)
    if trust.low is None or trust.high is None:
        return trust
    if not high:
        name = deployment.engine.name
        reason = f"the engine {name} was never measured with these costs on {'several chips' if linked else 'one chip'}"
        if checked.misfit_percent:
            reason = f"the fit of the engine {name} left it up to {checked.misfit_percent:.0f}% off its own benchmarks"
        return trust._replace(low=None, high=None, reason=reason)
    return trust._replace(low=min(trust.low, low), high=max(trust.high, high))
