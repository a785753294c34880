"""The headline figures of a run."""

from collections.abc import Sequence
from typing import Any

from compiler.ir.program import Engine
from compiler.plan.plan import Plan
from compiler.target import Chip
from npusim.device.timeline import Timeline
from npusim.results.activity import finished
from npusim.results.attribution import cube_useful_us
from npusim.results.evidence import of_run
from npusim.results.memory import region_sizes
from npusim.results.schema import CAUSE_COLUMNS, PATH_COLUMNS, Columns, Row

FIGURES: Columns = {
    "model": str,
    "soc": str,
    "overridden": [str],
    "latency_us": float,
    "latency_low_us": float,
    "latency_high_us": float,
    "no_range_reason": str,
    "end_to_end_us": float,
    "estimated_us": float,
    "batch": int,
    "samples_per_s": float,
    "ttft_us": float,
    "tpot_us": float,
    "tokens_per_s": float,
    "bound": str,
    **dict.fromkeys(PATH_COLUMNS.values(), float),
    "macs": float,
    "issued_macs": float,
    "cube_utilisation": float,
    "cube_busy_share": float,
    "dram_bytes": float,
    "l2_bytes": float,
    "peak_memory_bytes": int,
    "weights_bytes": int,
    "kv_cache_bytes": int,
    "activations_bytes": int,
    "workspace_bytes": int,
    "fits": bool,
    "kernel_count": int,
    "aicpu_kernel_count": int,
    "aicpu_us": float,
    "validated_share": float,
    "expected_error_percent": float,
    "simulation_events": int,
}


def summarise(
    name: str, chip: Chip, timeline: Timeline, kernels: Sequence[Row], plan: Plan | None, simulation_events: int
) -> dict[str, Any]:
    """Every one of `FIGURES`; None where it does not apply, or comes from the critical path."""
    first_us = min((row["start_us"] for row in kernels), default=0.0)
    latency_us = max((row["start_us"] + row["duration_us"] for row in kernels), default=0.0) - first_us
    spans = [(call.start_us, call.end_us) for call in timeline.host] + [task[1:] for task in finished(timeline)]
    on_aicpu = [row["duration_us"] for row in kernels if row["engine"] == Engine.AI_CPU]
    cube_us = sum(map(cube_useful_us, kernels))
    summary: dict[str, Any] = dict.fromkeys(FIGURES)
    summary.update(
        model=name,
        soc=chip.name,
        overridden=list(chip.overridden),
        latency_us=latency_us,
        end_to_end_us=max(end for _, end in spans) - min(start for start, _ in spans) if spans else 0.0,
        macs=float(sum(row["macs"] or 0 for row in kernels)),
        cube_utilisation=cube_us / latency_us if latency_us else 0.0,
        dram_bytes=float(sum(row["dram_bytes"] for row in kernels)),
        l2_bytes=float(sum(row["l2_bytes"] for row in kernels)),
        kernel_count=len(kernels),
        aicpu_kernel_count=len(on_aicpu),
        aicpu_us=float(sum(on_aicpu)),
        simulation_events=simulation_events,
        **_trust(chip, latency_us, kernels),
    )
    if plan:
        summary.update(region_sizes(plan), peak_memory_bytes=plan.peak_memory_bytes, fits=plan.fits)
        summary.update(_rates(plan, latency_us), estimated_us=plan.estimated_us)
    return summary


def causes_us(kernels: Sequence[Row]) -> dict[str, float]:
    """The kernels' summed time, by cause."""
    return {cause: sum(row[column] for row in kernels) for cause, column in CAUSE_COLUMNS.items()}


def _rates(plan: Plan, latency_us: float) -> dict[str, Any]:
    metadata = plan.graph.metadata
    batch = int(metadata.get("batch") or _shared_first_dimension(plan))
    rates: dict[str, Any] = {"batch": batch}
    if latency_us:
        rates["samples_per_s"] = batch * 1e6 / latency_us
        if metadata.get("tokens"):
            rates["tokens_per_s"] = int(metadata["tokens"]) * 1e6 / latency_us
    if key := {"prefill": "ttft_us", "decode": "tpot_us"}.get(metadata.get("phase", "")):
        rates[key] = latency_us
    return rates


def _shared_first_dimension(plan: Plan) -> int:
    sizes = {int(tensor.shape[0]) for tensor in plan.graph.inputs.values() if len(tensor.shape) > 1}
    return sizes.pop() if len(sizes) == 1 else 1


def _trust(chip: Chip, latency_us: float, kernels: Sequence[Row]) -> dict[str, Any]:
    trust = of_run(chip, latency_us, kernels).trust(chip)
    low_us, high_us = trust.around(latency_us)
    return {
        "latency_low_us": low_us,
        "latency_high_us": high_us,
        "no_range_reason": trust.reason,
        "validated_share": trust.validated_share,
        "expected_error_percent": trust.expected_error_percent,
    }
