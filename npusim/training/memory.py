"""What each stage's chips hold: weights, gradients, the optimiser's state, and the most activations alive at once."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from compiler.plan.collectives import buffer_bytes
from npusim.host.schedules import Turn
from npusim.training.job import Job
from workloads.llm.training.parts import Held, Slot

_WIDE_BYTES = 4
_GATHERED_LAYERS = 2
"""FSDP2 holds the layer that runs and the next."""


class StageMemory(NamedTuple):
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    hccl_bytes: int

    @property
    def tensors_bytes(self) -> int:
        return sum(self) - self.hccl_bytes


def held_by(job: Job, slots: Sequence[Slot]) -> Held:
    """A head that is tied to the embedding beside it has only its norm."""
    held = reduce(Held.plus, (job.part(slot).held for slot in slots), Held())
    if job.model.head.tied and {"embedding", "head"} <= {slot.place for slot in slots}:
        table = job.part(Slot("embedding")).writer.builder.parameters["embed_tokens.weight"].tensor.elements
        return held.plus(Held(frozen=-table) if job.recipe.lora_rank else Held(dense=-table, tensors=-1))
    return held


def own_share(job: Job, held: Held) -> float:
    """The trained parameters that one rank updates."""
    if job.shares_optimiser or job.training.use_torch_fsdp2:
        return held.dense / job.mesh.size("data") + held.experts / job.mesh.size("edp")
    return held.dense + held.experts


def memory_of(job: Job) -> list[StageMemory]:
    return [stage_memory(job, stage) for stage in range(job.mesh.pp)]


def fits(job: Job) -> bool:
    return all(sum(stage_memory(job, stage)) <= job.chip.dram.usable_bytes for stage in range(job.mesh.pp))


def stage_memory(job: Job, stage: int) -> StageMemory:
    training, slots, shard = job.training, job.slots_of(stage), job.shard(stage)
    held, width, gradient = held_by(job, slots), job.dtype.nbytes(1), job.recipe.gradient_dtype.nbytes(1)
    trained, share = held.dense + held.experts, own_share(job, held)
    master = 0 if width == _WIDE_BYTES else _WIDE_BYTES - width * training.reuse_fp32_param
    wide_gradient = _WIDE_BYTES if gradient < _WIDE_BYTES else 0
    weights_bytes, gradients_bytes = float(width * (trained + held.frozen)), float(gradient * trained)
    if training.use_torch_fsdp2:  # the fp32 weights are the only lasting ones
        largest = max(sum(job.part(slot).held[:3]) for slot in slots)
        weights_bytes = width * (_GATHERED_LAYERS * largest + held.frozen / job.mesh.size("data"))
        gradients_bytes, master, wide_gradient = _WIDE_BYTES * share + gradient * largest, _WIDE_BYTES, 0
    groups = {shard.group(axis) for axis in ("tp", "ulysses", "ring", "data")}
    groups |= {shard.group(axis) for axis in ("ep", "edp")} if held.experts else set()
    return StageMemory(
        round(weights_bytes),
        round(gradients_bytes),
        round(share * (master + _mean_bytes(job) + wide_gradient)),
        max((nbytes for _, nbytes in activation_levels(job, job.orders[stage][: 6 * len(job.chunks)])), default=0),
        buffer_bytes(groups, job.mesh.pp > 1, job.system),
    )


def first_step_bytes(job: Job, stage: int, memory: StageMemory) -> int:
    """The peak that Megatron logs. Adam makes its means only once the first step's activations are gone."""
    means_bytes = round(_mean_bytes(job) * own_share(job, held_by(job, job.slots_of(stage))))
    return memory.tensors_bytes - min(means_bytes, memory.activations_bytes)


def _mean_bytes(job: Job) -> int:
    return 2 * (2 if job.training.o2_optimizer else _WIDE_BYTES)


def activation_levels(job: Job, turns: Iterable[Turn]) -> Iterator[tuple[Turn, int]]:
    """The most bytes of activations during each of a stage's turns."""
    known: dict[int, tuple[int, int]] = {}
    alive = 0
    for turn in turns:
        if turn.chunk not in known:
            known[turn.chunk] = _chunk_bytes(job, job.chunks[turn.chunk].slots)
        kept, most = known[turn.chunk]
        alive += kept if turn.kind == "forward" else 0
        yield turn, alive - kept + most
        alive -= kept if turn.kind in ("backward", "weights") else 0


def _chunk_bytes(job: Job, slots: Sequence[Slot]) -> tuple[int, int]:
    """What a micro-batch keeps between its two passes, and the most that it holds during them."""
    kept = most = 0
    for slot in slots:
        part = job.part(slot)
        most = max(most, kept + part.working_bytes + max(0, slot.whole - 1) * part.kept_bytes)
        if slot.whole:
            kept += min(part.kept_bytes, part.y.nbytes) // slot.whole
        elif not is_swapped(job, slot):
            kept += part.kept_bytes
    return kept, most


def is_swapped(job: Job, slot: Slot) -> bool:
    return job.training.swap_attention and isinstance(slot.place, int) and not slot.whole
