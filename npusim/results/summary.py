"""The headline figures of a run."""

import math
from collections.abc import Sequence
from typing import TypedDict

from compiler.ir import Graph
from compiler.ir.constant import Seeded
from compiler.ir.program import Engine
from compiler.ops.constants import sources
from compiler.plan.data_sizes import kernels_at_bound
from compiler.plan.plan import Plan
from compiler.target import Chip
from compiler.target.systems import PREFIX
from compiler.timing.energy import summed
from compiler.timing.overheads import queue_gap_us
from npusim.host.run import RankRun
from npusim.results.activity import finished
from npusim.results.attribution import by_cause, causes_of, cube_busy_us, cube_useful_us
from npusim.results.energy import EnergyFigures, energy_figures, of_tasks
from npusim.results.evidence import of_run, unlike_silicon
from npusim.results.link_evidence import of_links
from npusim.results.path import CriticalPath
from npusim.results.ranks import counted, later_batches_us, stage_times_us
from npusim.results.resources import inherited
from npusim.results.schema import CAUSE_COLUMNS, COLLECTIVE_ENGINE, PATH_COLUMNS, blank, columns_of
from npusim.results.tables import KernelRow, StageRow


class _Figures(TypedDict):
    model: str
    soc: str
    chips: int
    layout: str | None
    system: str | None
    overridden: list[str]
    inherited: list[str] | None
    latency_us: float
    latency_low_us: float | None
    latency_high_us: float | None
    no_range_reason: str | None
    unsliced_us: float | None
    end_to_end_us: float
    estimated_us: float | None
    period_us: float | None
    makespan_us: float | None
    quant: str | None
    batch: int | None
    samples_per_s: float | None
    ttft_us: float | None
    tpot_us: float | None
    tokens_per_s: float | None
    context_tokens: int | None
    image_tokens: int | None
    stages: list[StageRow] | None
    uncounted: list[str] | None
    bound: str | None
    cause_cube_us: float
    cause_vector_us: float
    cause_l1_feed_us: float
    cause_port_us: float
    cause_l2_us: float
    cause_dram_us: float
    cause_pcie_us: float
    cause_scalar_us: float
    cause_launch_us: float
    cause_event_wait_us: float
    cause_imbalance_us: float
    cause_aicpu_us: float
    cause_link_us: float
    cause_host_us: float
    macs: float
    issued_macs: float
    cube_utilisation: float
    cube_busy_share: float
    dram_bytes: float
    l2_bytes: float
    link_bytes: float
    peak_memory_bytes: int | None
    weights_bytes: int | None
    kv_cache_bytes: int | None
    activations_bytes: int | None
    workspace_bytes: int | None
    hccl_bytes: int | None
    fits: bool | None
    kernel_count: int
    aicpu_kernel_count: int
    aicpu_us: float
    upper_bound_share: float | None
    random_weights: bool | None
    first_overflow: str | None
    output_error: float | None
    keep_dtype: list[str] | None
    cured_error: float | None
    cured_latency_us: float | None
    validated_share: float
    expected_error_percent: float | None
    simulation_events: int


class Summary(_Figures, EnergyFigures):
    """None where a figure does not apply. Work and bytes moved are those of all chips together."""


FIGURES = columns_of(Summary)


def summarise(
    name: str,
    chip: Chip,
    runs: Sequence[RankRun],
    every: Sequence[KernelRow],
    plan: Plan | None,
    simulation_events: int,
    micro_batches: int = 1,
) -> Summary:
    """Every one of `FIGURES`, from `every` rank's kernels; None where it does not apply, or comes from the path."""
    first_us = min((row["start_us"] for row in every), default=0.0)
    latency_us = max((row["start_us"] + row["duration_us"] for row in every), default=0.0) - first_us
    spans = [(call.start_us, call.end_us) for run in runs for call in run.timeline.host]
    spans += [task[1:] for run in runs for task in finished(run.timeline)]
    kernels = counted(every, [own.rank for own in plan.ranks] if plan else [0])
    chips, plans = (plan.parallelism.chips, len(plan.ranks)) if plan else (1, 1)
    on_aicpu = [row["duration_us"] for row in kernels if row["engine"] == Engine.AI_CPU]
    chip_us = plans * latency_us or math.inf
    copies = chips // plans
    summary = blank(Summary)
    summary |= {
        "model": name,
        "soc": chip.name,
        "chips": chips,
        "overridden": list(chip.overridden),
        "latency_us": latency_us,
        "end_to_end_us": max(end for _, end in spans) - min(start for start, _ in spans) if spans else 0.0,
        "cube_utilisation": sum(map(cube_useful_us, kernels)) / chip_us,
        "cube_busy_share": sum(cube_busy_us(row, chip.cores.cube) for row in kernels) / chip_us,
        "kernel_count": len(kernels),
        "aicpu_kernel_count": len(on_aicpu),
        "aicpu_us": float(sum(on_aicpu)),
        "simulation_events": simulation_events,
    }
    for key in ("macs", "issued_macs", "dram_bytes", "l2_bytes", "link_bytes"):
        summary[key] = float(sum(row[key] or 0 for row in kernels)) * copies
    if plan:
        _add_memory(summary, plan)
        summary["random_weights"] = any(_has_random_weights(own.graph) for own in plan.ranks)
        at_bound = {(own.rank, name) for own in plan.ranks for name in kernels_at_bound(own)}
        bound_us = sum(row["duration_us"] for row in kernels if (row["rank"], row["name"]) in at_bound)
        summary["upper_bound_share"] = min(1.0, bound_us / chip_us)
        summary["estimated_us"] = plan.estimated_us
        if plan.parallelism.pp > 1:
            stages_us = stage_times_us(runs, every, plan.parallelism, queue_gap_us(chip))
            summary["period_us"] = max(stages_us)
            summary["makespan_us"] = latency_us + later_batches_us(stages_us, micro_batches)
        _add_rates(summary, plan)
    if plan and plan.system:
        summary |= {"system": plan.system.name, "layout": str(plan.parallelism)}
        summary["overridden"] += [PREFIX + key for key in plan.system.overridden]
    _add_energy(summary, chip, runs, plan)
    return summary


def _add_energy(summary: Summary, chip: Chip, runs: Sequence[RankRun], plan: Plan | None) -> None:
    system, replicas = (plan.system, plan.parallelism.dp) if plan else (None, 1)
    work = summed((of_tasks(run.timeline.tasks, chip, system), len(run.ranks)) for run in runs)
    samples, tokens = (count and replicas * int(count) for count in (summary["batch"], plan and plan.graph.info.tokens))
    summary.update(energy_figures(work, summary["latency_us"], summary["chips"], chip, samples, tokens))  # type: ignore


def add_causes(summary: Summary, path: CriticalPath) -> None:
    causes = by_cause(path.latency)
    for cause, time_us in causes.items():
        summary[PATH_COLUMNS[cause]] = time_us
    summary["bound"] = max(causes, key=causes.__getitem__) if path.latency else None


def causes_us(kernels: Sequence[KernelRow]) -> dict[str, float]:
    """The kernels' summed time, by cause."""
    return {cause: sum(row[column] for row in kernels) for cause, column in CAUSE_COLUMNS.items()}


def _add_memory(summary: Summary, plan: Plan) -> None:
    memory = plan.fullest.memory
    summary |= {
        "peak_memory_bytes": plan.peak_memory_bytes,
        "weights_bytes": memory.weights_bytes,
        "kv_cache_bytes": memory.kv_cache_bytes,
        "activations_bytes": memory.activations_bytes,
        "workspace_bytes": memory.workspace_bytes,
        "hccl_bytes": memory.hccl_bytes,
        "fits": plan.fits,
    }


def _add_rates(summary: Summary, plan: Plan) -> None:
    """Each replica finishes a batch in each period."""
    info, latency_us = plan.graph.info, summary["latency_us"]
    batch = int(info.batch or _shared_first_dimension(plan))
    summary |= {"batch": batch, "quant": info.quant or None}
    summary["context_tokens"] = info.context_tokens and int(info.context_tokens)
    if latency_us:
        batches_per_s = plan.parallelism.dp * 1e6 / (summary["period_us"] or latency_us)
        summary["samples_per_s"] = batch * batches_per_s
        if info.tokens:
            summary["tokens_per_s"] = int(info.tokens) * batches_per_s
    if info.phase == "prefill":
        summary["ttft_us"] = latency_us
    elif info.phase == "decode":
        summary["tpot_us"] = latency_us


def _has_random_weights(graph: Graph) -> bool:
    recipes = (source.recipe for x in graph.tensors() if x.constant for source in sources(x.constant))
    return any(isinstance(recipe, Seeded) and recipe.low != recipe.high for recipe in recipes)


def _shared_first_dimension(plan: Plan) -> int:
    sizes = {int(tensor.shape[0]) for tensor in plan.inputs.values() if len(tensor.shape) > 1}
    return sizes.pop() if len(sizes) == 1 else 1


def add_trust(
    summary: Summary, chip: Chip, plan: Plan | None, runs: Sequence[RankRun], kernels: Sequence[KernelRow]
) -> None:
    """For a summary that has its causes. Of the collectives, only the time that no kernel hides counts."""
    latency_us, system = summary["latency_us"], plan.system if plan else None
    links = of_links(system, summary["cause_link_us"], (task for run in runs for task in run.timeline.tasks))
    trust = of_run(chip, latency_us, [row for row in kernels if row["engine"] != COLLECTIVE_ENGINE], links).trust(chip)
    low_us, high_us = trust.around(latency_us)
    if plan and plan.unsliced_ratio:
        summary["unsliced_us"] = plan.unsliced_ratio * latency_us
        low_us = low_us and low_us * min(1, plan.unsliced_ratio)
        high_us = high_us and high_us * max(1, plan.unsliced_ratio)
    summary |= {
        "latency_low_us": low_us,
        "latency_high_us": high_us,
        "no_range_reason": trust.reason,
        "inherited": inherited(chip, causes_of(summary)) if unlike_silicon(chip) else [],
        "validated_share": trust.validated_share,
        "expected_error_percent": trust.expected_error_percent,
    }
