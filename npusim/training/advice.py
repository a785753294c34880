"""What would make a step quicker: each likely change, simulated by itself."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from compiler.errors import Error
from npusim.training.framework import Framework
from npusim.training.job import Job
from npusim.training.memory import fits
from npusim.training.options import TRAINING_OPTIONS
from npusim.training.space import Changes, changed_words
from npusim.training.step import Step, simulate_step

_LEAST_GAIN_PERCENT = 0.5
_SWITCHES = {
    "Fuse attention, norms, SwiGLU and RoPE": (
        "use_flash_attn",
        "use_fused_rmsnorm",
        "use_fused_swiglu",
        "use_fused_rotary_pos_emb",
    ),
    "Add gradients up inside their matmuls": ("gradient_accumulation_fusion",),
    "Overlap the replicas' exchanges": ("use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"),
    "Fuse matmuls with their collectives": ("sequence_parallel", "use_ascend_mc2"),
    "Fuse the routing of tokens": ("moe_permute_fusion", "moe_grouped_gemm"),
    "Overlap and fuse the ring": ("use_cp_send_recv_overlap", "use_fused_ring_attention_update"),
}


def advice_for(step: Step, framework: Framework) -> dict[str, Any]:
    """In the form of a run's advice."""
    job, rows = step.job, list[dict[str, Any]]()
    for title, changes in _changes(job):
        try:
            other = Job.of(job.model, job.chip, job.system, replace(job.training, **changes))
        except Error:
            continue
        if (other.recipe, other.training) != (job.recipe, job.training) and fits(other):
            time_us = simulate_step(other, framework).time_us
            how = changed_words(job.training, other.training)
            gain = {"latency_us": time_us, "gain_percent": 100 * (1 - time_us / step.time_us)}
            rows.append({"kind": title.lower(), "title": title, "how": how, "caveat": "", **gain})
    rows.sort(key=lambda row: -row["gain_percent"])
    return {
        "suggestions": [row for row in rows if row["gain_percent"] >= _LEAST_GAIN_PERCENT],
        "no_gain": [row for row in rows if row["gain_percent"] < _LEAST_GAIN_PERCENT and row["gain_percent"]],
        "notes": [],
    }


def _changes(job: Job) -> Iterator[tuple[str, Changes]]:
    training, layers = job.training, len(job.model.layers) // job.mesh.pp
    for title, names in _SWITCHES.items():
        yield title, dict.fromkeys(names, True)
    yield (
        "Recompute nothing",
        {name: own.default for name, own in TRAINING_OPTIONS.items() if name.startswith("recompute")},
    )
    yield "Double the micro-batch", {"micro_batch_size": 2 * training.micro_batch_size}
    yield "Halve the micro-batch", {"micro_batch_size": max(1, training.micro_batch_size // 2)}
    if each := next((layers // chunks for chunks in range(2, layers + 1) if layers % chunks == 0), None):
        yield (
            "Interleave the pipeline",
            {"num_layers_per_virtual_pipeline_stage": each} if not job.is_interleaved else {},
        )
    if training.tp % 2 == 0:
        yield "Trade tensor parallelism for replicas", {"tp": training.tp // 2}
        yield "Trade tensor parallelism for stages", {"tp": training.tp // 2, "pp": 2 * training.pp}
    if training.pp % 2 == 0:
        yield "Trade stages for replicas", {"pp": training.pp // 2}
    if job.model.has_experts:
        yield "Send tokens only to their experts", {"moe_token_dispatcher_type": "alltoall"}
