"""A training step in words, for the command line and the report alike; and as the arguments that launch it."""

import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from compiler.declared import flag_of
from npusim.options.spelling import words_of
from npusim.results.energy import energy_lines
from npusim.results.units import duration, size
from npusim.results.wording import Line
from npusim.training.flags import MEGATRON_DEFAULTS
from npusim.training.job import Job
from npusim.training.options import TRAINING_OPTIONS
from npusim.training.step import CAUSES

_OWN = ("chips", "tokens", "inputs")
_PARTS = ("weights", "gradients", "optimizer", "activations")


def training_figures(summary: Mapping[str, Any]) -> Iterator[Line]:
    low, high = summary["step_low_ms"], summary["step_high_ms"]
    silicon = f"; on silicon {duration(1000 * low)} to {duration(1000 * high)}, four times in five" if low else ""
    yield "Step", duration(summary["latency_us"]), silicon
    if summary["no_range_reason"]:
        yield "On silicon", "No range", f": {summary['no_range_reason']}"
    yield "Throughput", f"{summary['tokens_per_s_per_chip']:,.0f} tokens/s a chip", f", an MFU of {summary['mfu']:.1%}"
    if summary["days"]:
        pace = summary["days"] / summary["step_ms"]
        ends = f"; on silicon {pace * low:,.1f} to {pace * high:,.1f}" if low else ""
        yield "Token budget", f"{summary['days']:,.1f} days", ends
    causes = sorted(((summary[f"{cause}_ms"] / summary["step_ms"], cause) for cause in CAUSES), reverse=True)
    shares = [f"{cause} {share:.0%}" for share, cause in causes if share >= 0.005]
    yield "The step's time", shares[0], "".join(f", {share}" for share in shares[1:])
    batch = f" of {summary['seq_length']:,} tokens, in micro-batches of {summary['micro_batch_size']}"
    yield "Batch", f"{summary['global_batch_size']:,} sequences", f"{batch}; recomputed: {summary['recompute']}"
    parts = ", ".join(f"{part} {size(summary[f'{part}_bytes'])}" for part in _PARTS)
    where = f" on stage {summary['fullest_stage']}" if summary["pp"] > 1 else ""
    room = f"{where}, of {size(summary['usable_bytes'] - summary['hccl_bytes'])} beside HCCL's buffers: {parts}"
    yield "Memory", size(summary["peak_memory_bytes"]) + ("" if summary["fits"] else " (does not fit)"), room
    yield from energy_lines(summary)
    if summary["loss"] is not None:
        origin = ", from random weights" if summary["random_weights"] else ""
        yield "Loss", f"{summary['loss']:.5g}", f", and the gradient's norm {summary['grad_norm']:.5g}{origin}"


def how_of(summary: Mapping[str, Any]) -> list[str]:
    return [
        summary["layout"],
        *[summary["schedule"]] * (summary["pp"] > 1),
        summary["dtype"],
        f"system {summary['system']}",
    ]


def size_words(sizes: Mapping[str, Any]) -> list[str]:
    return [word for name, value in sizes.items() for word in (flag_of(name), *([] if value is True else [str(value)]))]


def launch_line(job: Job, sizes: Mapping[str, Any]) -> str:
    """With Megatron's names and defaults. A user adds the flags of the data, and any others of the model."""
    values = asdict(job.training) | {
        "bf16": job.dtype.value == "bf16",
        "sequence_parallel": job.recipe.sequence_parallel,
    }
    options = {}
    for name, option in TRAINING_OPTIONS.items():
        flag = replace(option.flag, spellings=option.spellings[-1:]) if name in ("tp", "pp", "cp") else option.flag
        default = (
            None if name in ("micro_batch_size", "recompute_method") else MEGATRON_DEFAULTS.get(name, option.default)
        )
        options[name] = replace(option, flag=flag, default=default)
    if job.training.recompute_granularity != "full":
        del values["recompute_method"]
    elif values["recompute_num_layers"] is None:
        values["recompute_num_layers"] = 1 if job.training.recompute_method == "uniform" else len(job.model.layers)
    if not job.shares_optimiser:
        values |= {"use_distributed_optimizer": False, "overlap_param_gather": False}
    del values["lora_target_modules"]
    targets = job.training.lora_target_modules
    wanted = {
        name: value
        for name, value in values.items()
        if name not in _OWN and (job.model.has_experts or not name.startswith("moe_"))
    }
    words = words_of(wanted, options) + (["--lora-target-modules", *targets] if targets else [])
    each = (
        math.gcd(job.mesh.chips, job.system.chips_per_server)
        if job.mesh.chips > job.system.chips_per_server
        else job.mesh.chips
    )
    launcher = ["torchrun", "--nproc_per_node", str(each), "--nnodes", str(job.mesh.chips // each), "pretrain_gpt.py"]
    return shlex.join([*launcher, *words, "--attention-dropout", "0", "--hidden-dropout", "0", *size_words(sizes)])
