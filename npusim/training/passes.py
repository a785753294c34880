"""The time of a micro-batch's pass through one chunk: its simulated parts in turn, launched by the host."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from compiler.timing.host import Clocks
from compiler.timing.overheads import copy_price
from npusim.training.framework import Framework
from npusim.training.job import Job
from npusim.training.memory import is_swapped
from npusim.training.probes import Sample, sample
from npusim.training.replicas import exchange_us
from workloads.llm.training.parts import Slot

Direction = Literal["forward", "backward"]
_UNFUSED_LAUNCHES = 5
"""For each kernel that sorts tokens or adds their rows, if it is not fused."""


@dataclass(slots=True)
class Pass:
    time_us: float = 0.0
    compute_us: float = 0.0
    recompute_us: float = 0.0
    link_us: float = 0.0
    """What no kernel hides. The host takes the rest of the time."""
    weights_us: float = 0.0
    """The part of `compute_us` that only the weights' gradients need."""
    ends_us: list[float] = field(default_factory=list)
    """When each slot is done, in the order in which they run."""


def runs_of(job: Job, slot: Slot, direction: Direction) -> list[tuple[Sample, bool]]:
    """What a slot runs in a pass, each with whether it is all recomputation."""
    part = job.part(slot)
    again = [(sample(part, "forward", job.chip, job.system), True)] if direction == "backward" and slot.whole else []
    return [*again, (sample(part, direction, job.chip, job.system), False)]


def factor_of(work: str, job: Job, framework: Framework) -> float:
    kernels = framework.kernels
    if work == "routing":
        return kernels.vector_factor * (1 if job.training.moe_permute_fusion else kernels.unfused_routing_factor)
    return float(getattr(kernels, f"{work}_factor", 1.0))


def timed_pass(job: Job, slots: Sequence[Slot], direction: Direction, framework: Framework) -> Pass:
    """It starts on an idle device, since the host has waited for its input."""
    clocks, found, side_us = Clocks(), Pass(), 0.0
    if direction == "forward" and any(isinstance(slot.place, str) for slot in slots):
        clocks.work(framework.host.micro_batch_us)
    earlier_start_us = 0.0
    for slot in slots if direction == "forward" else reversed(slots):
        before_us, after_us = _beside_us(job, slot, direction)
        side_us = max(side_us, earlier_start_us) + before_us  # it is fetched while the slot before runs
        if before_us and side_us > (ready_us := max(clocks.device_us, clocks.host_us)):
            found.link_us += side_us - ready_us
            clocks.device_us = side_us
        earlier_start_us = clocks.device_us
        for own, is_again in runs_of(job, slot, direction):
            _launch(own, is_again, job, framework, clocks, found)
        found.ends_us.append(clocks.device_us)
        if after_us:
            side_us = max(side_us, earlier_start_us if direction == "forward" else clocks.device_us) + after_us
    found.time_us = max(clocks.device_us, clocks.host_us)
    found.link_us += max(0.0, side_us - found.time_us)
    found.time_us = max(found.time_us, side_us)
    return found


def _launch(own: Sample, is_again: bool, job: Job, framework: Framework, clocks: Clocks, found: Pass) -> None:
    kernels_us = sum(time_us * factor_of(work, job, framework) for work, time_us in own.kernels_us.items())
    again_us = kernels_us if is_again else kernels_us * own.recomputed_share
    found.compute_us += kernels_us - again_us
    found.recompute_us += again_us
    is_fused = job.training.use_ascend_mc2 and job.mesh.tp > 1
    fused_us = own.link_us * own.fusable_share if is_fused else 0.0
    link_us = fused_us + (own.link_us - fused_us) * framework.kernels.collective_factor
    found.link_us += link_us
    found.weights_us += 0.0 if is_again else kernels_us * own.weights_share
    count = len(own.launches)
    if "routing" in own.kernels_us:
        if not job.training.moe_permute_fusion:
            count += (_UNFUSED_LAUNCHES - 1) * sum(launch.work == "routing" for launch in own.launches)
        if not job.training.moe_grouped_gemm:
            count += (own.experts - 1) * sum(launch.type == "GroupedMatmul" for launch in own.launches)
        if any(launch.type.startswith("MoeGatingTopK") for launch in own.launches) and not job.recipe.capacity:
            clocks.wait()  # the host reads how many tokens each expert has
    clocks.launch(count, count * framework.host.launch_us, kernels_us + link_us)


def _beside_us(job: Job, slot: Slot, direction: Direction) -> tuple[float, float]:
    """The transfers that a slot must wait for, and those that it leaves to finish beside later slots."""
    part, is_forward = job.part(slot), direction == "forward"
    before_us = after_us = 0.0
    if job.training.use_torch_fsdp2:
        before_us = exchange_us(
            job, 0, "all_gather", part.held._replace(dense=part.held.dense + part.held.frozen), job.dtype
        )
        after_us = 0.0 if is_forward else exchange_us(job, 0, "reduce_scatter", part.held, job.recipe.gradient_dtype)
    if is_swapped(job, slot):
        copy_us = part.kept_bytes / copy_price("d2h" if is_forward else "h2d", True, job.chip).bytes_per_us
        return (before_us, after_us + copy_us) if is_forward else (before_us + copy_us, after_us)
    return before_us, after_us
