"""The summary of a run, for a terminal."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from npusim.cli.advice import print_advice
from npusim.cli.output import console, memory_parts, print_figures, printable, shortened, table
from npusim.cli.precision import precision_figures, print_layers
from npusim.results.attribution import cube_useful_us, slowest_layers
from npusim.results.energy import energy_lines
from npusim.results.schema import COLLECTIVE_ENGINE
from npusim.results.summary import causes_us
from npusim.results.tables import StageRow
from npusim.results.units import duration, size
from npusim.results.wording import doubt_lines, range_basis, scope_lines
from npusim.runs.result import Result

_MOST_CAUSES = 5
_MOST_LAYERS = 3
_DOMINANT_SHARE = 0.5


def print_summary(result: Result, folder: Path, top: int) -> None:
    terminal = console()
    summary, options = result.summary, result.options
    how = f"batch {summary['batch']}, {options['fidelity']} fidelity, {options['launch']} launch, {options['cache']} L2"
    how = f"{summary['quant']}, {how}" if summary["quant"] else how
    if result.outputs and summary["random_weights"]:
        how = f"values from random weights, {how}"
    chips = f"{summary['chips']:,} x " * (summary["chips"] > 1) + summary["soc"]
    print_figures(f"{summary['model']} on {chips}", how, _figures(result))
    if summary["stages"]:
        terminal.print()
        terminal.print(_stages(summary["stages"]))
    if top and summary["kernel_count"]:
        terminal.print()
        terminal.print(_top_kernels(result, top, terminal.width))
    print_layers(result, top)
    if result.advice:
        print_advice(result.advice)
    terminal.print(f"\nWrote {folder}. Open its trace.json in Perfetto, or make a report:", soft_wrap=True)
    terminal.print(
        f"  npusim export {shlex.quote(str(folder))} --format html -o report.html", style="dim", soft_wrap=True
    )


def _figures(result: Result) -> Iterator[tuple[str, str, str]]:
    summary = result.summary
    if (share := summary["upper_bound_share"] or 0) >= _DOMINANT_SHARE:
        remedy = "For a likely time give --typical-count N, or for NMS, real --inputs."
        yield "Worst case", f"{share:.1%} of the time", f" is work whose size the data decides, at its bound. {remedy}"
    yield from scope_lines(summary)
    if summary["system"]:
        yield "Layout", str(summary["layout"]), f" on {summary['system']}"
    label = "First token" if summary["ttft_us"] else "Per token" if summary["tpot_us"] else "Latency"
    if summary["stages"] and summary["ttft_us"] and summary["tpot_us"]:
        yield label, duration(summary["ttft_us"]), f", and each later one {duration(summary['tpot_us'])}"
        label = "Latency"
    yield label, duration(summary["latency_us"]), f", {duration(summary['end_to_end_us'])} with host and copies"
    if summary["latency_low_us"] is not None and summary["latency_high_us"] is not None:
        low, high = duration(summary["latency_low_us"]), duration(summary["latency_high_us"])
        yield "On silicon", f"{low} to {high}", f", {range_basis(summary)}"
    elif summary["no_range_reason"] and summary["kernel_count"]:
        yield "On silicon", "No range", f": {summary['no_range_reason']}"
    yield from doubt_lines(summary, result.chip)
    if (batches := result.options.get("micro_batches", 1)) > 1:
        yield f"{batches:,} batches", duration(summary["makespan_us"] or 0), ", until the last leaves the pipeline"
    if summary["estimated_us"]:
        yield "Estimate", duration(summary["estimated_us"]), " by the partition cost model"
    if summary["latency_us"]:
        unit = "tokens" if label != "Latency" or (summary["tokens_per_s"] and summary["kv_cache_bytes"]) else "samples"
        rate = summary["tokens_per_s"] if unit == "tokens" else summary["samples_per_s"]
        dram_gb_s = summary["dram_bytes"] / summary["latency_us"] / 1e3 / summary["chips"]
        yield "Throughput", f"{rate or 0:{',.1f' if (rate or 0) >= 1 else '.3g'}} {unit}/s", _steadily(result)
        if summary["macs"]:
            busy = f", and it is busy {summary['cube_busy_share']:.1%} of the time"
            padding = 1 - summary["macs"] / max(summary["macs"], summary["issued_macs"])
            padded = f"; {padding:.0%} of its MACs are padding" if padding >= 0.005 else ""
            yield "Cube", f"{summary['cube_utilisation']:.1%} of its peak", f" is useful work{busy}{padded}"
        each = " a chip" * (summary["chips"] > 1)
        if summary["dram_bytes"] or not each:
            rates = f" at {dram_gb_s:,.0f} of {result.chip['dram']['bandwidth_gb_s']:,.0f} GB/s"
            yield "DRAM traffic", size(summary["dram_bytes"] / summary["chips"]), each + rates
        yield from _links(result)
    yield from energy_lines(summary)
    fullest = " on the fullest chip" * (summary["chips"] > 1)
    yield "Memory", size(summary["peak_memory_bytes"] or 0), f"{fullest}: {memory_parts(summary)}".removesuffix(": ")
    if not summary["fits"]:
        yield "", "Does not fit", f" in the chip's {size(result.chip['dram']['usable_bytes'])}"
    if total_us := sum((causes := result.attribution).values()):
        shares = [
            f"{cause} {us / total_us:.0%}"
            for cause, us in Counter(causes).most_common(_MOST_CAUSES)
            if us >= total_us / 200
        ]
        yield "Critical path", shares[0], "".join(f", {share}" for share in shares[1:])
        slowest = slowest_layers(result.rows("layers"), _MOST_LAYERS)
        shares = [f"{printable(shortened(row['name'], 40))} {row['time_us'] / total_us:.1%}" for row in slowest]
        if len(shares) > 1:
            yield "Slowest layers", shares[0], "".join(f", {share}" for share in shares[1:])
    if summary["aicpu_kernel_count"]:
        types = Counter(row["type"] for row in result.counted_kernels if row["engine"] == "AI_CPU")
        listed = ", ".join(f"{count} {name}" for name, count in types.most_common())
        yield "On the AICPU", duration(summary["aicpu_us"]), f" in {listed}"
    yield from _trust(summary)
    for name, array in result.outputs.items():
        yield "Output", printable(name), f" {array.dtype}{list(array.shape)}"
    yield from precision_figures(result)


def _stages(stages: Sequence[StageRow]) -> RenderableType:
    rows = [
        (
            row["name"],
            f"{row['repeats']:,.4g}",
            duration(row["each_us"]),
            duration(row["latency_us"]),
            f"{row['share']:.1%}",
            row["chips"],
            row["bound"],
        )
        for row in stages
    ]
    return table(("Stage", ">Repeats", ">Each", ">In all", ">Share", ">Chips", "Bound"), rows)


def _steadily(result: Result) -> str:
    summary, stages = result.summary, result.options.get("pp", 1)
    flight = (
        f", with {stages} batches in flight and one done every {duration(summary['period_us'] or 0)}"
        if stages > 1
        else ""
    )
    return f" from all {summary['chips']:,} chips{flight}" if summary["chips"] > 1 else ""


def _links(result: Result) -> Iterator[tuple[str, str, str]]:
    summary, rows = result.summary, [row for row in result.counted_kernels if row["engine"] == COLLECTIVE_ENGINE]
    if rows:
        counts = ", ".join(f"{count} {op}" for op, count in Counter(row["main_op"] for row in rows).most_common())
        yield "Links", size(summary["link_bytes"] / summary["chips"]), f" a chip, in {counts}"


def _trust(summary: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    if summary["validated_share"] is not None and summary["kernel_count"]:
        error = summary["expected_error_percent"]
        expected = "" if error is None else f"; typical error there {error:.0f}%"
        yield (
            "Validated",
            f"{summary['validated_share']:.0%}",
            f" of the time is in kernels of measured types and sizes{expected}",
        )
    if keys := summary["overridden"]:
        yield "Overridden", ", ".join(dict.fromkeys(keys)), ""


def _top_kernels(result: Result, top: int, width: int) -> RenderableType:
    """Kernels that do the same work on the same shapes, as a model's repeated layers do, share a line."""
    kernels, groups = result.counted_kernels, defaultdict(list)
    for row in kernels:
        groups[str([row[key] for key in ("ops", "input_shapes", "input_dtypes", "attributes")])].append(row)
    times_us = {key: sum(row["duration_us"] * (row["repeats"] or 1) for row in rows) for key, rows in groups.items()}
    total_us = sum(times_us.values())
    lines: list[list[Any]] = []
    for key, time_us in Counter(times_us).most_common(top):
        first, count, causes = groups[key][0], len(groups[key]), causes_us(groups[key])
        each_us = sum(row["duration_us"] for row in groups[key]) / count
        fused = f" +{len(first['ops']) - 1}" if len(first["ops"]) > 1 else ""
        lines.append(
            [
                first["name"],
                (first["type"] if width > 100 else first["type"][:14]) + fused,
                count,
                f"{each_us:,.1f}",
                f"{time_us / total_us:.1%}",
                f"{cube_useful_us(first) / each_us:.0%}" if first["macs"] else "",
                Text(max(causes, key=causes.__getitem__), "red" if first["engine"] == "AI_CPU" else "yellow"),
            ]
        )
    headers = ("Kernel", "Type", ">Count", ">Each us", ">Share", ">Cube", "Bound")
    others = sum(2 + max(len(str(cell)) for cell in column) for column in list(zip(headers, *lines))[1:])
    for line in lines:
        line[0] = shortened(line[0], max(12, min(60, width - others)))
    shown = sum(line[2] for line in lines)
    return table(headers, lines, f"Top kernels ({shown:,} of {len(kernels):,})" if shown < len(kernels) else None)
