"""The headline figures of a serving run, with what it ran on."""

from typing import TypedDict

from npusim.results.energy import EnergyFigures, energy_figures
from npusim.results.evidence import chip_warnings
from npusim.results.schema import blank, columns_of
from npusim.results.units import labelled
from npusim.serving.deployment import Deployment
from npusim.serving.energy import work_joules
from npusim.serving.figures import figures_of, goodput
from npusim.serving.pools import busy_share, is_overloaded, visits_to
from npusim.serving.ranges import trust_in, unmeasured_in
from npusim.serving.server import Benchmark, Pool


class PoolSummary(TypedDict):
    name: str
    layout: str
    """Of each of its replicas."""
    replicas: int
    chips: int
    busy_share: float
    mean_wait_ms: float
    overloaded: bool


class _Figures(TypedDict):
    model: str
    quant: str | None
    soc: str
    system: str
    engine: str
    chips: int
    tp: int
    pp: int
    dp: int
    ep: bool
    replicas: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int
    runner: str | None
    image_tokens: int | None
    speculative_method: str | None
    acceptance_length: float | None
    ignored_options: list[str]
    duration: float
    completed: int
    failed: int
    total_input_tokens: int
    total_output_tokens: int
    request_throughput: float
    request_goodput: float | None
    output_throughput: float
    total_token_throughput: float
    output_throughput_per_chip: float
    output_throughput_per_user: float | None
    mean_ttft_ms: float
    median_ttft_ms: float
    std_ttft_ms: float
    p99_ttft_ms: float
    mean_tpot_ms: float
    median_tpot_ms: float
    std_tpot_ms: float
    p99_tpot_ms: float
    mean_itl_ms: float
    median_itl_ms: float
    std_itl_ms: float
    p99_itl_ms: float
    mean_e2el_ms: float
    median_e2el_ms: float
    std_e2el_ms: float
    p99_e2el_ms: float
    queueing_ms: float
    prefill_ms: float
    decode_ms: float
    link_ms: float
    host_ms: float
    tail_queueing_ms: float
    """This and the next two split the TTFT of the slowest request in a hundred."""
    tail_transfer_ms: float
    tail_prefill_ms: float
    transfer_ms: float
    preempted_ms: float
    steps: int
    slowest_step: int
    preemptions: int
    recomputed_tokens: int
    prefix_hit_share: float
    peak_kv_share: float
    overloaded: bool
    pools: list[PoolSummary]
    latency_us: float
    latency_low_us: float | None
    latency_high_us: float | None
    ttft_low_ms: float | None
    ttft_high_ms: float | None
    tpot_low_ms: float | None
    tpot_high_ms: float | None
    no_range_reason: str | None
    unmeasured: list[str]
    """What this server has that none of those behind its range had."""


class ServingSummary(_Figures, EnergyFigures):
    """The layout and the limits are those of the servers that decode."""


FIGURES = columns_of(ServingSummary)


def summarise(deployment: Deployment, benchmark: Benchmark, rejected: int = 0) -> ServingSummary:
    layout, limits, serving = deployment.layout, deployment.engine.scheduler, deployment.serving
    rules, limits_ms = benchmark.pools[-1].rules, serving.goodput_limits_ms()
    pools = [_of_pool(deployment.pools[pool.name], pool, benchmark) for pool in benchmark.pools]
    summary = blank(ServingSummary)
    summary.update(figures_of(benchmark, deployment.engine.host))  # type: ignore[typeddict-item]
    summary |= {
        "model": deployment.decoder.name,
        "quant": deployment.decoder.quantisation.label or None,
        "soc": deployment.chip.name,
        "system": deployment.system.name,
        "engine": deployment.engine.name,
        "chips": deployment.chips,
        "tp": layout.tp,
        "pp": layout.pp,
        "dp": layout.dp,
        "ep": layout.ep,
        "replicas": serving.replicas,
        "max_num_seqs": limits.max_num_seqs,
        "max_num_batched_tokens": limits.max_num_batched_tokens,
        "runner": "pooling" if deployment.serving.runner == "pooling" else "generate",
        "image_tokens": deployment.serving.images * deployment.serving.image_tokens or None,
        "kv_cache_tokens": rules.footprint.tokens_in(rules.cache_bytes),
        "speculative_method": serving.speculative_method,
        "acceptance_length": serving.acceptance_length,
        "ignored_options": list(serving.ignored_options),
        "failed": rejected,
        "request_goodput": goodput(benchmark, limits_ms) if limits_ms else None,
        "output_throughput_per_chip": summary["output_throughput"] / deployment.chips,
        "output_throughput_per_user": 1000 / summary["mean_tpot_ms"] if summary["mean_tpot_ms"] else None,
        "overloaded": any(pool["overloaded"] for pool in pools),
        "pools": pools,
        "latency_us": 1000 * summary["mean_e2el_ms"],
    }
    first, later = trust_in(deployment, benchmark)
    summary["ttft_low_ms"], summary["ttft_high_ms"] = first.around(summary["mean_ttft_ms"])
    summary["tpot_low_ms"], summary["tpot_high_ms"] = later.around(summary["mean_tpot_ms"])
    summary["latency_low_us"], summary["latency_high_us"] = later.around(summary["latency_us"])
    summary["no_range_reason"] = later.reason
    summary["unmeasured"] = [] if later.reason else unmeasured_in(deployment)
    tokens = summary["total_input_tokens" if serving.runner == "pooling" else "total_output_tokens"]
    work, time_us = work_joules(deployment, benchmark), 1e6 * summary["duration"]
    energy = energy_figures(work, time_us, deployment.chips, deployment.chip, summary["completed"], tokens)
    summary.update(energy)  # type: ignore[typeddict-item]
    return summary


def _of_pool(own: Deployment, pool: Pool, benchmark: Benchmark) -> PoolSummary:
    visits = visits_to(pool, benchmark)
    return {
        "name": pool.name,
        "layout": str(own.layout),
        "replicas": pool.servers,
        "chips": own.own_chips,
        "busy_share": busy_share(pool, benchmark),
        "mean_wait_ms": float((visits.began_us - visits.came_us).mean()) / 1000,
        "overloaded": is_overloaded(pool, benchmark),
    }


def warnings_of(deployment: Deployment, benchmark: Benchmark, summary: ServingSummary) -> list[str]:
    decoder, serving = deployment.decoder, deployment.serving
    requests = [each.request for each in benchmark.sequences]
    warnings = [*chip_warnings(deployment.chip), *decoder.warnings, *deployment.compiler_warnings()]
    if ignored := serving.ignored_options:
        warnings.append(f"These may change the real server's time, and are not simulated: {', '.join(ignored)}.")
    if scheme := serving.quantization:
        warnings.append(
            f"The model's files name no quantisation, so it is taken as {scheme}. --param quant sets another."
        )
    if behind := [pool["name"] for pool in summary["pools"] if pool["overloaded"]]:
        where = "" if behind == ["server"] else f", in the {' and the '.join(behind)} pool"
        offered = labelled("rate", (len(requests) - 1) * 1e6 / (requests[-1].arrival_us - requests[0].arrival_us))
        warnings.append(
            f"The server is overloaded{where}: {offered} requests come each second and it ends "
            f"{labelled('rate', summary['request_throughput'])}, so a longer benchmark would wait longer."
        )
    if summary["failed"]:
        causes = [f"are longer than --max-model-len {serving.max_model_len}"] if serving.max_model_len else []
        causes += ["are marked as failed in their file"] if serving.requests else []
        warnings.append(f"The figures leave out {summary['failed']:,} requests, which {' or '.join(causes)}.")
    if (
        0
        < decoder.max_positions
        < (longest := max(each.input_tokens + each.output_tokens * (serving.runner != "pooling") for each in requests))
    ):
        warnings.append(f"{longest:,} tokens is past the {decoder.max_positions:,} that the model was made for.")
    rules = benchmark.pools[-1].rules
    starts = rules.footprint.while_prefilling(decoder.max_positions) <= rules.cache_bytes
    if not (starts or serving.max_model_len or serving.kv_cache_tokens):
        warnings.append(
            f"vLLM would not start this server without --max-model-len: the model takes {decoder.max_positions:,} "
            f"tokens, and the cache holds {summary['kv_cache_tokens']:,}."
        )
    is_off = deployment.asked.enable_prefix_caching is None and serving.enable_prefix_caching is False
    if is_off and any(each.prefix for each in requests):
        warnings.append("With linear attention, prefix caching is off unless you add --enable-prefix-caching.")
    return warnings
