"""`npusim serve`."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from compiler.declared import Use, options_of
from npusim.cli import options
from npusim.cli.engine_flags import WithEngineFlags, scripts_option
from npusim.cli.output import RUNS_FOLDER, console, print_figures, print_json, table, warn
from npusim.serving.options import Serving

if TYPE_CHECKING:
    from npusim.serving.result import ServingResult
    from npusim.serving.summary import PoolSummary

_METRICS = {"ttft": "First token (TTFT)", "tpot": "Per token (TPOT)", "itl": "Between tokens (ITL)", "e2el": "Request"}


@click.command("serve", cls=WithEngineFlags)
@options.model_argument
@options.out_option(f"{RUNS_FOLDER}/serve-MODEL-CHIP")
@options.settings_options(Use.SERVE)
@options.declared(options_of(Serving).values())
@click.option(
    "--step", type=int, metavar="N", help="MODEL is a saved serving run: print this step's `npusim run` line."
)
@scripts_option
@options.json_option
def command(
    model: str | None, atc_model: str | None, out: Path | None, step: int | None, as_json: bool, **rest: Any
) -> None:
    """Simulate `vllm bench serve` against MODEL; print TTFT, TPOT and throughput, and write a folder.

    MODEL is a built-in language model, a Hugging Face config.json or its folder, or a name on the hub.
    No port is opened.
    """
    from npusim.results.folders import check_writable, folder_name
    from npusim.serving.api import serve
    from npusim.serving.result import ServingResult

    model = options.one_model(model, atc_model) if model or atc_model or not rest["scripts"] else ""
    if step is not None:
        if out or options.given(rest):
            raise click.UsageError("--step reads a saved serving run, so it takes no option but --json.")
        line = ServingResult.load(model).command(step)
        if as_json:
            print_json({"step": step, "command": line})
        else:
            click.echo(line)
        return
    if out:
        check_writable(out, "serve")
    result = serve(model, **options.given(rest))
    summary = result.summary
    folder = result.save(out or Path(RUNS_FOLDER, folder_name("serve", summary["model"], summary["soc"])))
    for warning in result.warnings:
        warn(warning)
    if as_json:
        print_json({**summary, "out": folder, "warnings": result.warnings})
    else:
        _print_summary(result, folder)


def _print_summary(result: "ServingResult", folder: Path) -> None:
    summary = result.summary
    pools = ", ".join(map(_pool_text, summary["pools"]))
    title = f"{summary['model']} on {summary['chips']} x {summary['soc']}"
    how = [summary["quant"], pools, f"system {summary['system']}", f"engine {summary['engine']}"]
    print_figures(title, ", ".join(filter(None, how)), serving_figures(summary))
    statistics, terminal = ("mean", "median", "p99"), console()
    rows = [(label, *(f"{result[f'{name}_{key}_ms']:,.1f}" for name in statistics)) for key, label in _METRICS.items()]
    terminal.print()
    terminal.print(table(("Latency", ">Mean ms", ">Median ms", ">P99 ms"), rows))
    terminal.print(
        f"\nWrote {folder}. Open its trace.json in Perfetto, make a report, or look into the slowest step:",
        soft_wrap=True,
    )
    terminal.print(
        f"  npusim export {shlex.quote(str(folder))} --format html -o report.html", style="dim", soft_wrap=True
    )
    terminal.print(
        f"  npusim serve {shlex.quote(str(folder))} --step {summary['slowest_step']}", style="dim", soft_wrap=True
    )


def _pool_text(pool: "PoolSummary") -> str:
    layout = pool["layout"] if pool["chips"] > pool["replicas"] else "one chip"
    return (
        f"{pool['name']} ".removeprefix("server ")
        + f"{pool['replicas']} replicas of " * (pool["replicas"] > 1)
        + layout
    )


def serving_figures(summary: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    for metric, label in (("ttft", "First token"), ("tpot", "Per token")):
        low, high = summary[f"{metric}_low_ms"], summary[f"{metric}_high_ms"]
        silicon = "" if low is None else f"; on silicon {low:,.1f} to {high:,.1f} ms, four times in five"
        if summary[f"mean_{metric}_ms"]:
            yield label, f"{summary[f'mean_{metric}_ms']:,.1f} ms", f" on average{silicon}"
    if summary["no_range_reason"]:
        yield "On silicon", "No range", f": {summary['no_range_reason']}"
    rates = (
        f", {summary['output_throughput_per_chip']:,.1f} for each chip; {summary['request_throughput']:,.2f} requests/s"
    )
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
    for pool in pools if len(pools := summary.get("pools") or ()) > 1 else ():
        waiting = f", and a request waits {pool['mean_wait_ms']:,.1f} ms for it" + "; overloaded" * pool["overloaded"]
        yield f"{pool['name'].capitalize()} pool", f"{pool['busy_share']:.0%} busy", waiting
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
    events = f"; {summary['preemptions']:,} preemptions cost {summary.get('recomputed_tokens') or 0:,} tokens" * bool(
        summary["preemptions"]
    )
    events += f"; {summary['prefix_hit_share']:.0%} of the input was found in it" * bool(summary["prefix_hit_share"])
    yield (
        "KV cache",
        f"{summary['kv_cache_tokens']:,} tokens",
        f" a rank, at most {summary['peak_kv_share']:.0%} used{events}",
    )
