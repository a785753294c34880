"""What L2 holds in a repeated run, in closed form: data survives if little was touched since it was last used."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from compiler.ir import Graph, Tensor
from compiler.kernels.program import TileProgram
from compiler.ops import OPS, Family, Trait
from compiler.partition.model.features import Traffic, moved_bytes
from compiler.target import Chip

SOFT_EDGE = 0.15
"""Hits fade out between this far below the capacity and this far above."""
_STEPS = 32

Step = tuple[Sequence[Tensor], TileProgram]
"""A kernel's inputs and outputs, and its program."""


class Residency(NamedTuple):
    misses: tuple[float, ...]
    """For each input and output, the share of its first reads that miss."""
    write_back_bytes: float = 0.0


def capacity_bytes(chip: Chip) -> float:
    return chip.l2.size_bytes * chip.timing.l2_usable_share


def lost_share(distance_bytes: float, chip: Chip) -> float:
    share = 0.5 + (distance_bytes / capacity_bytes(chip) - 1) / (2 * SOFT_EDGE)
    return 0.0 if share <= 0 else 1.0 if share >= 1 else round(share * _STEPS) / _STEPS


def traffic_of(program: TileProgram, residency: Residency, chip: Chip) -> Traffic:
    loaded, stored, bursts_per_byte = moved_bytes(program, chip)
    shares, missed = [], 0.0
    for operand, (access, miss) in enumerate(zip(program.accesses, (*residency.misses, 0.0))):
        nbytes = access.read_bytes * miss + sum(again * lost_share(far, chip) for again, far in access.rereads)
        shares.append(min(1.0, nbytes / loaded[operand]) if loaded[operand] else 0.0)
        missed += shares[-1] * loaded[operand]
    written = residency.write_back_bytes if missed + stored else 0.0
    turnaround = min(missed, written) / (missed + written or 1)
    return Traffic(shares, written / (missed + stored or 1), bursts_per_byte, turnaround)


def memory_of(tensor: Tensor) -> Tensor:
    """The tensor whose bytes it has, through views and writes in place."""
    while (node := tensor.producer) and (OPS[node.op].family is Family.VIEW or Trait.MUTATES in OPS[node.op].traits):
        tensor = node.input(0)
    return tensor


def residencies(graph: Graph, steps: Sequence[Step], chip: Chip, reused_bytes: int | None = None) -> list[Residency]:
    """Activations and workspaces take turns in `reused_bytes`, by default the most that is alive at once."""
    touches = [
        [(memory_of(x), access.read_bytes, access.written_bytes) for x, access in zip(tensors, program.accesses)]
        for tensors, program in steps
    ]
    ruler = _Ruler(touches, [program.accesses[-1].written_bytes for _, program in steps], reused_bytes)
    state = graph.metadata.get("state", ())
    copied_in = {x for name, x in graph.inputs.items() if name not in state}
    last = {x: index for index, step in enumerate(touches) for x, _, _ in step}
    seen: dict[Tensor, int] = {}
    misses, entering, dirty = [], [], []
    for index, step in enumerate(touches):
        shares, evicted = [], 0.0
        for x, read, written in step:
            if x in seen:
                shares.append(lost_share(ruler.between(seen[x], index), chip) if read else 0.0)
            else:
                shares.append(0.0 if not read else 1.0 if x in copied_in else lost_share(ruler.total, chip))
            if written:  # it reaches DRAM unless its bytes are written again in time, soon after its last reader
                distance = ruler.total if x.producer is None else ruler.between(index, last[x] + 2)
                evicted += written * lost_share(distance, chip)
        seen.update((x, index) for x, read, written in step if read or written)
        misses.append(tuple(shares))
        dirty.append(evicted)
        entering.append(evicted + sum(read * share for (_, read, _), share in zip(step, shares)))
    return list(map(Residency, misses, _written_back(entering, dirty, capacity_bytes(chip))))


class _Ruler:
    """Distinct bytes touched from the middle of one kernel to the middle of another."""

    def __init__(self, touches: list[list[tuple[Tensor, int, int]]], workspaces: list[int], reused: int | None) -> None:
        sizes: dict[Tensor, int] = {}
        lasting, passing = [0] * len(touches), list(workspaces)
        first: dict[Tensor, int] = {}
        last: dict[Tensor, int] = {}
        for index, step in enumerate(touches):
            for x, read, written in step:
                sizes[x] = max(sizes.get(x, 0), read, written)
                (passing if x.producer else lasting)[index] += max(read, written)
                if x.producer:
                    first[x], last[x] = first.get(x, index), index
        if reused is None:
            changes = [0] * (len(touches) + 1)
            for x, index in first.items():
                changes[index] += sizes[x]
                changes[last[x] + 1] -= sizes[x]
            reused = max(accumulate(changes)) + max(workspaces, default=0)
        self._reused, self._lasting_bytes = reused, sum(size for x, size in sizes.items() if not x.producer)
        self.total = self._reused + self._lasting_bytes
        self._lasting, self._passing = (
            [end - size / 2 for end, size in zip(accumulate(side), side)] + [sum(side)] for side in (lasting, passing)
        )

    def between(self, earlier: int, later: int) -> float:
        later = min(later, len(self._lasting) - 1)
        lasting, passing = (side[later] - side[earlier] for side in (self._lasting, self._passing))
        return min(lasting, self._lasting_bytes) + min(passing, self._reused)


def _written_back(entering: list[float], dirty: list[float], capacity: float) -> list[float]:
    """What enters L2 pushes out what entered one capacity earlier, in this run or the one before."""
    positions, totals = [0.0, *accumulate(entering)], [0.0, *accumulate(dirty)]
    if not totals[-1]:
        return dirty

    def dirty_before(position: float) -> float:
        runs, position = divmod(position, positions[-1])
        index = min(bisect_right(positions, position), len(entering)) - 1
        inside = dirty[index] * (position - positions[index]) / (entering[index] or 1)
        return runs * totals[-1] + totals[index] + inside

    before = [dirty_before(position - capacity) for position in positions]
    return [max(0.0, float(f"{later - earlier:.2g}")) for earlier, later in pairwise(before)]
