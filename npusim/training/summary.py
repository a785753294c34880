"""The headline figures of a training step."""

from collections import Counter
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypedDict, cast

from compiler.ir.ranks import Mesh, Shard
from compiler.kernels.cube.shapes import useful_macs
from compiler.ops import OPS, Family
from compiler.target.systems import load_system
from compiler.timing.energy import Joules, summed
from npusim.results.energy import EnergyFigures, energy_figures
from npusim.results.evidence import unlike_silicon
from npusim.results.schema import blank, columns_of
from npusim.training.framework import Framework
from npusim.training.job import Job
from npusim.training.memory import first_step_bytes, memory_of
from npusim.training.passes import runs_of
from npusim.training.step import Step
from workloads.llm.decoder import Decoder
from workloads.llm.training.parts import Part, Place
from workloads.llm.training.recipe import Recipe

_DAY_S = 86_400


class _Figures(TypedDict):
    model: str
    soc: str
    system: str
    dtype: str
    chips: int
    tp: int
    pp: int
    cp: int
    ep: int
    dp: int
    layout: str
    schedule: str
    recompute: str
    seq_length: int
    micro_batch_size: int
    global_batch_size: int
    micro_batches: int
    step_ms: float
    step_low_ms: float | None
    step_high_ms: float | None
    no_range_reason: str | None
    latency_us: float
    compute_ms: float
    recompute_ms: float
    link_ms: float
    bubble_ms: float
    optimizer_ms: float
    host_ms: float
    bound: str
    tokens_per_s: float
    tokens_per_s_per_chip: float
    mfu: float
    days: float | None
    peak_memory_bytes: int
    first_step_memory_bytes: int
    fullest_stage: int
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    hccl_bytes: int
    usable_bytes: int
    fits: bool
    loss: float | None
    grad_norm: float | None
    random_weights: bool | None


class TrainingSummary(_Figures, EnergyFigures):
    pass


FIGURES = columns_of(TrainingSummary)


def summarise(step: Step, framework: Framework) -> TrainingSummary:
    job, training, mesh = step.job, step.job.training, step.job.mesh
    memories, tokens_per_s = memory_of(job), 1e6 * job.tokens / step.time_us
    fullest = max(range(mesh.pp), key=lambda stage: memories[stage].tensors_bytes)
    peak_macs_per_s = 1e6 * mesh.chips * (job.chip.peak_macs_per_us(job.dtype) or job.chip.peak_macs_per_us())
    summary = blank(TrainingSummary)
    summary |= {
        "model": job.model.name,
        "soc": job.chip.name,
        "system": job.system.name,
        "dtype": job.dtype.value,
        "chips": mesh.chips,
        "tp": mesh.tp,
        "pp": mesh.pp,
        "cp": mesh.size("cp"),
        "ep": mesh.expert_ranks,
        "dp": mesh.dp,
        "layout": str(mesh),
        "schedule": _schedule(job),
        "recompute": _recomputation(job),
        "seq_length": job.recipe.length,
        "micro_batch_size": job.recipe.batch,
        "global_batch_size": job.tokens // job.recipe.length,
        "micro_batches": job.micro_batches,
        "step_ms": step.time_us / 1000,
        "no_range_reason": _unmeasured(job, framework),
        "latency_us": step.time_us,
        "bound": max(step.causes_us, key=step.causes_us.__getitem__),
        "tokens_per_s": tokens_per_s,
        "tokens_per_s_per_chip": tokens_per_s / mesh.chips,
        "mfu": tokens_per_s * macs_per_token(job) / peak_macs_per_s,
        "days": training.tokens and training.tokens / tokens_per_s / _DAY_S,
        "peak_memory_bytes": memories[fullest].tensors_bytes,
        "first_step_memory_bytes": max(first_step_bytes(job, *own) for own in enumerate(memories)),
        "fullest_stage": fullest,
        "usable_bytes": job.chip.dram.usable_bytes,
        "fits": max(map(sum, memories)) <= job.chip.dram.usable_bytes,
    }
    figures = cast(dict[str, Any], summary)
    figures |= memories[fullest]._asdict() | {f"{cause}_ms": us / 1000 for cause, us in step.causes_us.items()}
    figures |= energy_figures(_work(job), step.time_us, mesh.chips, job.chip, summary["global_batch_size"], job.tokens)
    if not summary["no_range_reason"]:
        checked = framework.checked
        low, high = (
            (checked.experts_low, checked.experts_high) if job.model.has_experts else (checked.low, checked.high)
        )
        summary |= {"step_low_ms": low * summary["step_ms"], "step_high_ms": high * summary["step_ms"]}
    return summary


def _work(job: Job) -> Joules:
    """Of all chips' passes. The optimiser and the exchange of gradients count as idle time."""
    slots = Counter(slot for chunk in job.chunks for slot in chunk.slots)
    copies = job.micro_batches * job.mesh.chips / job.mesh.pp
    return summed(
        (own.joules, count * copies)
        for slot, count in slots.items()
        for own, _ in (*runs_of(job, slot, "forward"), *runs_of(job, slot, "backward"))
    )


def macs_per_token(job: Job) -> float:
    """Of the model on one chip, without padding or recomputation. A frozen weight has no gradient of its own."""
    return _macs(job.model, job.recipe.length, bool(job.recipe.lora_rank)) / job.recipe.length


@lru_cache(16)
def _macs(model: Decoder, length: int, is_frozen: bool) -> int:
    model = replace(model, expert_skew=0.0)
    counts: dict[Place, int] = {model.layers.index(layer): count for layer, count in Counter(model.layers).items()}
    counts["head"], total = 1, 0
    for place, count in counts.items():
        for node in Part.of(model, place, Recipe(1, length), Shard(Mesh())).forward_nodes:
            passes = 2 if is_frozen and OPS[node.op].family is Family.MATMUL else 3
            total += count * passes * useful_macs(node)
    return total


def _schedule(job: Job) -> str:
    if job.training.schedules_method == "dualpipev":
        return "DualPipeV"
    return f"interleaved, {len(job.chunks) // job.mesh.pp} chunks a stage" if job.is_interleaved else "1F1B"


def _recomputation(job: Job) -> str:
    slots = [slot for chunk in job.chunks for slot in chunk.slots]
    whole, layers = sum(bool(slot.whole) for slot in slots), len(job.model.layers)
    kinds = sorted({kind for slot in slots for kind in slot.recomputed})
    parts = [f"{whole} of {layers} layers"] if 0 < whole < layers else ["all layers"] if whole else []
    return ", ".join([*parts, *kinds]) or "none"


def _unmeasured(job: Job, framework: Framework) -> str | None:
    """Why the measured jobs say nothing of this one."""
    training = job.training
    if reason := unlike_silicon(job.chip):
        return reason
    if not framework.checked.high:
        return "no training job was measured with these costs of the framework"
    if job.chip.family != framework.checked.family or job.system != load_system(None, job.chip):
        return f"training was measured only on the {framework.checked.family} family, in its usual servers"
    unlike = {
        "FSDP2": training.use_torch_fsdp2,
        "LoRA": training.lora_r,
        "DualPipeV": training.schedules_method == "dualpipev",
        "fp32": job.dtype.bits == 32,
    }
    return next((f"no training job with {name} was measured" for name, is_used in unlike.items() if is_used), None)
