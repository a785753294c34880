"""What data-parallel replicas exchange: gradients after the last backward pass, and weights before the first pass."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from compiler.ir import DType, round_up
from compiler.ir.ranks import Axis, Shard
from compiler.target import Chip
from compiler.target.system import System
from compiler.timing.collectives import Collective, estimate_us
from compiler.timing.collectives.program import Kind
from npusim.training.job import Job
from npusim.training.memory import held_by
from workloads.llm.training.parts import Held, Slot

_LEAST_BUCKET, _BUCKET_A_REPLICA = 40_000_000, 1_000_000
_ALIGNED_PARAMETERS = 256


def exchange_us(job: Job, stage: int, kind: Kind, held: Held, dtype: DType) -> float:
    """Experts have replicas of their own."""
    counts: dict[Axis, int] = {"data": held.dense, "edp": held.experts}
    shard = job.shard(stage)
    return sum(_exchange_us(shard, axis, kind, count, dtype, job.system, job.chip) for axis, count in counts.items())


def buckets(job: Job, stage: int, slots: Sequence[Slot], overlaps: bool) -> Iterator[tuple[int, int, Held]]:
    """Runs of slots that travel together: the first, the last, and their parameters.

    A later stage has one, since it waits for the others anyway.
    """
    least = max(_LEAST_BUCKET, _BUCKET_A_REPLICA * job.mesh.size("data"))
    first, count = 0, 0
    for last, slot in enumerate(slots):
        count += job.part(slot).held.dense + job.part(slot).held.experts
        if last == len(slots) - 1 or (overlaps and stage == 0 and count >= least):
            yield first, last, held_by(job, slots[first : last + 1])
            first, count = last + 1, 0


@lru_cache(4096)
def _exchange_us(shard: Shard, axis: Axis, kind: Kind, count: int, dtype: DType, system: System, chip: Chip) -> float:
    group = shard.group(axis)
    if len(group) == 1 or not count:
        return 0.0
    nbytes = dtype.nbytes(round_up(count, _ALIGNED_PARAMETERS * len(group)))
    return estimate_us(Collective(kind, group, nbytes), system, chip)
