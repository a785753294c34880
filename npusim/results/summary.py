"""The headline figures of a run."""

import math
from collections.abc import Sequence
from typing import Any

from compiler.ir import Graph
from compiler.ir.constant import Seeded
from compiler.ir.program import Engine
from compiler.ops.constants import sources
from compiler.plan.data_sizes import kernels_at_bound
from compiler.plan.plan import Plan
from compiler.target import Chip
from compiler.target.system import System
from compiler.target.systems import PREFIX
from compiler.timing.overheads import queue_gap_us
from npusim.host.run import RankRun
from npusim.results.activity import finished
from npusim.results.attribution import cube_busy_us, cube_useful_us
from npusim.results.evidence import of_run
from npusim.results.link_evidence import of_links
from npusim.results.ranks import counted, period_us
from npusim.results.schema import CAUSE_COLUMNS, COLLECTIVE_ENGINE, PATH_COLUMNS, Columns, Row

FIGURES: Columns = {
    "model": str,
    "soc": str,
    "chips": int,
    "layout": str,
    "system": str,
    "overridden": [str],
    "latency_us": float,
    "latency_low_us": float,
    "latency_high_us": float,
    "no_range_reason": str,
    "end_to_end_us": float,
    "estimated_us": float,
    "period_us": float,
    "quant": str,
    "batch": int,
    "samples_per_s": float,
    "ttft_us": float,
    "tpot_us": float,
    "tokens_per_s": float,
    "context_tokens": int,
    "bound": str,
    **dict.fromkeys(PATH_COLUMNS.values(), float),
    "macs": float,
    "issued_macs": float,
    "cube_utilisation": float,
    "cube_busy_share": float,
    "dram_bytes": float,
    "l2_bytes": float,
    "link_bytes": float,
    "peak_memory_bytes": int,
    "weights_bytes": int,
    "kv_cache_bytes": int,
    "activations_bytes": int,
    "workspace_bytes": int,
    "hccl_bytes": int,
    "fits": bool,
    "kernel_count": int,
    "aicpu_kernel_count": int,
    "aicpu_us": float,
    "upper_bound_share": float,
    "random_weights": bool,
    "first_overflow": str,
    "output_error": float,
    "keep_dtype": [str],
    "cured_error": float,
    "cured_latency_us": float,
    "validated_share": float,
    "expected_error_percent": float,
    "simulation_events": int,
}
_TOTALS = ("macs", "issued_macs", "dram_bytes", "l2_bytes", "link_bytes")
"""Those of all chips together."""


def summarise(
    name: str, chip: Chip, runs: Sequence[RankRun], every: Sequence[Row], plan: Plan | None, simulation_events: int
) -> dict[str, Any]:
    """Every one of `FIGURES`, from `every` rank's kernels; None where it does not apply, or comes from the path."""
    first_us = min((row["start_us"] for row in every), default=0.0)
    latency_us = max((row["start_us"] + row["duration_us"] for row in every), default=0.0) - first_us
    spans = [(call.start_us, call.end_us) for run in runs for call in run.timeline.host]
    spans += [task[1:] for run in runs for task in finished(run.timeline)]
    kernels = counted(every, [own.rank for own in plan.ranks] if plan else [0])
    chips, plans = (plan.parallelism.chips, len(plan.ranks)) if plan else (1, 1)
    on_aicpu = [row["duration_us"] for row in kernels if row["engine"] == Engine.AI_CPU]
    chip_us = plans * latency_us or math.inf
    summary: dict[str, Any] = dict.fromkeys(FIGURES)
    summary.update(
        {key: float(sum(row[key] or 0 for row in kernels)) * (chips // plans) for key in _TOTALS},
        model=name,
        soc=chip.name,
        chips=chips,
        overridden=list(chip.overridden),
        latency_us=latency_us,
        end_to_end_us=max(end for _, end in spans) - min(start for start, _ in spans) if spans else 0.0,
        cube_utilisation=sum(map(cube_useful_us, kernels)) / chip_us,
        cube_busy_share=sum(cube_busy_us(row, chip.cores.cube) for row in kernels) / chip_us,
        kernel_count=len(kernels),
        aicpu_kernel_count=len(on_aicpu),
        aicpu_us=float(sum(on_aicpu)),
        simulation_events=simulation_events,
    )
    if plan:
        summary.update(plan.fullest.memory._asdict(), peak_memory_bytes=plan.peak_memory_bytes, fits=plan.fits)
        summary["random_weights"] = any(_has_random_weights(own.graph) for own in plan.ranks)
        at_bound = {(own.rank, name) for own in plan.ranks for name in kernels_at_bound(own)}
        bound_us = sum(row["duration_us"] for row in kernels if (row["rank"], row["name"]) in at_bound)
        summary["upper_bound_share"] = min(1.0, bound_us / chip_us)
        if plan.parallelism.pp > 1:
            summary["period_us"] = period_us(runs, every, queue_gap_us(chip))
        summary.update(_rates(plan, latency_us, summary["period_us"] or latency_us), estimated_us=plan.estimated_us)
    if plan and plan.system:
        summary.update(system=plan.system.name, layout=str(plan.parallelism))
        summary["overridden"] += [PREFIX + key for key in plan.system.overridden]
    return summary


def causes_us(kernels: Sequence[Row]) -> dict[str, float]:
    """The kernels' summed time, by cause."""
    return {cause: sum(row[column] for row in kernels) for cause, column in CAUSE_COLUMNS.items()}


def _rates(plan: Plan, latency_us: float, period_us: float) -> dict[str, Any]:
    """Each replica finishes a batch in each period."""
    info = plan.graph.info
    batch = int(info.batch or _shared_first_dimension(plan))
    rates: dict[str, Any] = {"batch": batch, "quant": info.quant or None}
    rates["context_tokens"] = info.context_tokens and int(info.context_tokens)
    if latency_us:
        batches_per_s = plan.parallelism.dp * 1e6 / period_us
        rates["samples_per_s"] = batch * batches_per_s
        if info.tokens:
            rates["tokens_per_s"] = int(info.tokens) * batches_per_s
    if key := {"prefill": "ttft_us", "decode": "tpot_us"}.get(info.phase or ""):
        rates[key] = latency_us
    return rates


def _has_random_weights(graph: Graph) -> bool:
    recipes = (source.recipe for x in graph.tensors() if x.constant for source in sources(x.constant))
    return any(isinstance(recipe, Seeded) and recipe.low != recipe.high for recipe in recipes)


def _shared_first_dimension(plan: Plan) -> int:
    sizes = {int(tensor.shape[0]) for tensor in plan.inputs.values() if len(tensor.shape) > 1}
    return sizes.pop() if len(sizes) == 1 else 1


def trust_figures(
    chip: Chip, system: System | None, summary: Row, runs: Sequence[RankRun], kernels: Sequence[Row]
) -> dict[str, Any]:
    """For a summary that has its causes. Of the collectives, only the time that no kernel hides counts."""
    latency_us = summary["latency_us"]
    links = of_links(system, summary["cause_link_us"], (task for run in runs for task in run.timeline.tasks))
    trust = of_run(chip, latency_us, [row for row in kernels if row["engine"] != COLLECTIVE_ENGINE], links).trust(chip)
    low_us, high_us = trust.around(latency_us)
    return {
        "latency_low_us": low_us,
        "latency_high_us": high_us,
        "no_range_reason": trust.reason,
        "validated_share": trust.validated_share,
        "expected_error_percent": trust.expected_error_percent,
    }
