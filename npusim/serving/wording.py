"""A serving run's summary in words, for the command line and the report alike."""

from collections.abc import Iterator, Mapping
from typing import Any

from npusim.results.energy import energy_lines
from npusim.results.units import duration
from npusim.results.wording import Line

_TAIL = {"queueing": "waiting for a place", "transfer": "sending their caches", "prefill": "being read"}


def pool_text(pool: Mapping[str, Any]) -> str:
    layout = pool["layout"] if pool["chips"] > pool["replicas"] else "one chip"
    return (
        f"{pool['name']} ".removeprefix("server ")
        + f"{pool['replicas']} replicas of " * (pool["replicas"] > 1)
        + layout
    )


def serving_figures(summary: Mapping[str, Any]) -> Iterator[Line]:
    odds = "by the errors on simpler servers" if summary.get("unmeasured") else "four times in five"
    for metric, label in (
        ("ttft", "Latency" if summary.get("runner") == "pooling" else "First token"),
        ("tpot", "Per token"),
    ):
        low, high = summary[f"{metric}_low_ms"], summary[f"{metric}_high_ms"]
        silicon = "" if low is None else f"; on silicon {low:,.1f} to {high:,.1f} ms, {odds}"
        if summary[f"mean_{metric}_ms"]:
            yield label, f"{summary[f'mean_{metric}_ms']:,.1f} ms", f" on average{silicon}"
    if summary["no_range_reason"]:
        yield "On silicon", "No range", f": {summary['no_range_reason']}"
    rates = (
        f", {summary['output_throughput_per_chip']:,.1f} for each chip; {summary['request_throughput']:,.2f} requests/s"
    )
    if summary.get("runner") == "pooling":
        tokens_per_s = summary["total_input_tokens"] / summary["duration"]
        yield "Throughput", f"{summary['request_throughput']:,.2f} requests/s", f", {tokens_per_s:,.0f} tokens/s"
    else:
        yield "Throughput", f"{summary['output_throughput']:,.1f} output tokens/s", rates
    yield (
        "Benchmark",
        f"{summary['completed']:,} requests",
        f" in {summary['duration']:,.1f} s and {summary['steps']:,} steps",
    )
    if summary["overloaded"]:
        yield "", "Overloaded", ": requests come faster than it can serve them"
    if summary.get("request_goodput") is not None:
        share = summary["request_goodput"] / summary["request_throughput"]
        yield (
            "Goodput",
            f"{summary['request_goodput']:,.2f} requests/s",
            f", the {share:.0%} that are within the limits",
        )
    yield from findings(summary)
    if summary.get("speculative_method"):
        gain = f"{summary['acceptance_length']:g} tokens a step"
        yield "Drafts", gain, f", by {summary['speculative_method']}; --acceptance-length sets that"
    parts = {part: summary[f"{part}_ms"] for part in ("queueing", "prefill", "decode", "link", "host")}
    shares = [
        f"{part} {ms / sum(parts.values()):.0%}"
        for part, ms in sorted(parts.items(), key=lambda own: -own[1])
        if ms > 1e-6
    ]
    yield "A request's time", shares[0], "".join(f", {share}" for share in shares[1:])
    yield from energy_lines(summary)
    if summary.get("image_tokens"):
        yield "Pictures", f"{summary['image_tokens']:,} tokens", " of each prompt"
    if not summary["kv_cache_tokens"]:
        return
    events = f"; {summary['prefix_hit_share']:.0%} of the input was found in it" * bool(summary["prefix_hit_share"])
    yield (
        "KV cache",
        f"{summary['kv_cache_tokens']:,} tokens",
        f" a rank, at most {summary['peak_kv_share']:.0%} used{events}",
    )


def cost_lines(candidate: Mapping[str, Any]) -> Iterator[Line]:
    if candidate.get("cost_per_hour"):
        kind = "input" if candidate.get("runner") == "pooling" else "output"
        tokens = f", or {candidate['cost_per_million_tokens']:,.4g} for a million {kind} tokens"
        yield "Cost", f"{candidate['cost_per_hour']:,.2f} an hour", tokens


def findings(summary: Mapping[str, Any]) -> Iterator[Line]:
    """What limits it, and its range. A run that an earlier release saved lacks some of the figures."""
    if len(pools := summary.get("pools") or ()) > 1:
        limiting = max(pools, key=lambda pool: (pool["overloaded"], pool["mean_wait_ms"]))
        yield (
            "Limited by",
            f"the {limiting['name']} pool",
            f"; a cache takes {summary['transfer_ms']:,.1f} ms between the pools",
        )
        for pool in pools:
            waiting = (
                f", and a request waits {pool['mean_wait_ms']:,.1f} ms for it" + "; overloaded" * pool["overloaded"]
            )
            yield f"{pool['name'].capitalize()} pool", f"{pool['busy_share']:.0%} busy", waiting
    if summary.get("tail_queueing_ms") is not None:
        parts = {part: summary[f"tail_{part}_ms"] for part in _TAIL}
        part, total_ms = max(parts, key=parts.__getitem__), sum(parts.values())
        share = f" to the first token, {parts[part] / total_ms:.0%} of it {_TAIL[part]}"
        yield "The slowest 1%", f"{total_ms:,.1f} ms", share
    if summary["preemptions"] and summary.get("preempted_ms") is not None:
        lost = f", and requests lost {duration(1000 * summary['preempted_ms'])} in all"
        yield (
            "Preemptions",
            f"{summary['preemptions']:,}",
            f"; {summary['recomputed_tokens']:,} tokens were computed again{lost}",
        )
    if unmeasured := summary.get("unmeasured"):
        yield "The range", "Less sure", f": no server with {' or '.join(unmeasured)} was measured"
