"""A whole step: the pipeline's passes, the replicas' exchanges around them, and the optimiser."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from compiler.timing.collectives import Collective, estimate_us
from compiler.timing.collectives.estimate import hop_us
from compiler.timing.collectives.program import Kind
from npusim.host.pipeline import Chunk, Played, play
from npusim.training.framework import Framework
from npusim.training.job import Job
from npusim.training.memory import held_by, own_share
from npusim.training.passes import Pass, timed_pass
from npusim.training.probes import update_us
from npusim.training.replicas import buckets, exchange_us
from workloads.llm.training.parts import Slot

CAUSES = ("compute", "recompute", "link", "bubble", "optimizer", "host")
_UPDATE_LAUNCHES = 5
"""For each weight: its norm and that squared, clipping, Adam and the cast."""


class Span(NamedTuple):
    """Work of a stage beside its passes."""

    stage: int
    name: str
    start_us: float
    end_us: float


@dataclass(frozen=True)
class Step:
    job: Job
    time_us: float
    causes_us: dict[str, float]
    """Those of the busiest stage. They add up to the step."""
    played: Sequence[Sequence[Played]]
    spans: Sequence[Span]


class Passes(NamedTuple):
    """For each chunk."""

    forward: Sequence[Pass]
    backward: Sequence[Pass]

    @staticmethod
    def of(job: Job, framework: Framework) -> "Passes":
        forward = [timed_pass(job, chunk.slots, "forward", framework) for chunk in job.chunks]
        return Passes(forward, [timed_pass(job, chunk.slots, "backward", framework) for chunk in job.chunks])

    def total_us(self, job: Job, stage: int, part: str = "time_us") -> float:
        own = (both for chunk, *both in zip(job.chunks, *self) if chunk.stage == stage)
        return job.micro_batches * sum(getattr(each, part) for both in own for each in both)


def simulate_step(job: Job, framework: Framework) -> Step:
    training, stages, passes = job.training, range(job.mesh.pp), Passes.of(job, framework)
    spans: list[Span] = []
    earliest_us = _gathered(job, passes.forward, spans)
    chunks = [
        Chunk(
            chunk.stage,
            forward.time_us,
            backward.time_us,
            backward.weights_us,
            _hop_us(job, number),
            earliest_us[number],
        )
        for number, (chunk, forward, backward) in enumerate(zip(job.chunks, *passes))
    ]
    overlaps = job.is_interleaved and training.overlap_p2p_communication
    played = play(job.orders, chunks, overlaps)
    passes_end_us = max(turns[-1].sent_us for turns in played)
    reduced_us = max(passes_end_us, *(_reduced(job, stage, played[stage], passes.backward, spans) for stage in stages))
    reduced_us += _tied_us(job)
    updates_us = [_update_us(job, stage, framework) for stage in stages]
    spans += [Span(stage, "optimiser", reduced_us, reduced_us + updates_us[stage]) for stage in stages]
    time_us = reduced_us + max(updates_us) + framework.host.step_us

    busiest = max(stages, key=lambda stage: passes.total_us(job, stage))
    causes_us = {cause: passes.total_us(job, busiest, f"{cause}_us") for cause in CAUSES[:3]}
    busy_us = passes.total_us(job, busiest)
    host_us = max(0.0, busy_us - sum(causes_us.values())) + framework.host.step_us
    sending_us = 0.0 if overlaps else sum(turn.sent_us - turn.end_us for turn in played[busiest])
    waiting_us = min(sending_us + played[0][0].start_us, passes_end_us - busy_us)
    causes_us["link"] += waiting_us + reduced_us - passes_end_us
    bubble_us = max(0.0, passes_end_us - busy_us - waiting_us) if job.mesh.pp > 1 else 0.0
    causes_us |= {"bubble": bubble_us, "optimizer": max(updates_us), "host": host_us}
    return Step(job, time_us, causes_us, played, spans)


def _hop_us(job: Job, number: int) -> float:
    stages = [chunk.stage for chunk in job.chunks[number : number + 2]]
    if len(set(stages)) == 1:
        return 0.0
    source, target = (job.mesh.rank(pp=stage) for stage in stages)
    return hop_us((source, target), job.part(Slot("embedding")).y.nbytes, job.system, job.chip)


def _gathered(job: Job, forward: Sequence[Pass], spans: list[Span]) -> list[float]:
    """For each chunk, the earliest start at which no layer waits for its weights. They are gathered from the start."""
    overlaps = job.training.overlap_param_gather and job.training.overlap_grad_reduce
    link_us, earliest_us = [0.0] * job.mesh.pp, [0.0] * len(job.chunks)
    for number, (stage, slots) in enumerate(job.chunks if job.shares_optimiser else ()):
        for first, _, held in buckets(job, stage, slots, overlaps):
            if time_us := exchange_us(job, stage, "all_gather", held, job.dtype):
                spans.append(Span(stage, "gather weights", link_us[stage], link_us[stage] + time_us))
                link_us[stage] += time_us
            earliest_us[number] = max(earliest_us[number], link_us[stage] - [0.0, *forward[number].ends_us][first])
    return earliest_us if overlaps else [link_us[chunk.stage] for chunk in job.chunks]


def _reduced(job: Job, stage: int, turns: Sequence[Played], backward: Sequence[Pass], spans: list[Span]) -> float:
    """When a stage's gradients are reduced. With overlap, a bucket leaves once its last backward pass is done."""
    overlaps, link_us = job.training.overlap_grad_reduce, 0.0
    lasts = {turn.turn.chunk: turn for turn in turns[-4 * len(job.chunks) :]}
    for last in sorted(lasts.values(), key=lambda turn: turn.end_us) if not job.training.use_torch_fsdp2 else ():
        own = backward[last.turn.chunk]
        for _, end, held in buckets(job, stage, job.chunks[last.turn.chunk].slots[::-1], overlaps):
            kind: Kind = "reduce_scatter" if job.shares_optimiser else "all_reduce"
            ready_us = (
                max(last.start_us, last.end_us - own.time_us + own.ends_us[end]) if overlaps else turns[-1].end_us
            )
            if time_us := exchange_us(job, stage, kind, held, job.recipe.gradient_dtype):
                link_us = max(link_us, ready_us) + time_us
                spans.append(Span(stage, "reduce gradients", link_us - time_us, link_us))
    return link_us


def _tied_us(job: Job) -> float:
    """The first and the last stage add up their gradients of a shared embedding."""
    last = job.chunks[-1].stage
    if not (job.model.head.tied and last and not job.recipe.lora_rank):
        return 0.0
    nbytes = job.recipe.gradient_dtype.nbytes(job.part(Slot("embedding")).held.dense)
    return estimate_us(Collective("all_reduce", (0, job.mesh.rank(pp=last)), nbytes), job.system, job.chip)


def _update_us(job: Job, stage: int, framework: Framework) -> float:
    held = held_by(job, job.slots_of(stage))
    trained, share = held.dense + held.experts, own_share(job, held)
    each_us, own_us = update_us(job.dtype, job.recipe.gradient_dtype, job.chip, job.system)
    device_us = (share if job.training.use_torch_fsdp2 else trained) * each_us + share * own_us
    launches = _UPDATE_LAUNCHES * held.tensors * (share / trained if job.shares_optimiser and trained else 1)
    return max(device_us * framework.kernels.vector_factor, launches * framework.host.launch_us)
