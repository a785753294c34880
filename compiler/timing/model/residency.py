"""What L2 holds in a repeated run, in closed form: data survives if little was touched since it was last used."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from compiler.ir import Graph, Tensor
from compiler.ir.program import TileProgram
from compiler.ops.sharing import memory_of
from compiler.target import Chip
from compiler.timing.model.features import Traffic, moved_bytes

_STEPS = 32
_SLACK = 1.25
"""Activations spread over this many times the bytes that are alive, as freed blocks do not fit new ones exactly."""
_SOON = 8
_LONG = 64

Step = tuple[Sequence[Tensor], TileProgram]
"""A kernel's inputs and outputs, and its program."""


class Residency(NamedTuple):
    misses: tuple[float, ...]
    """For each input and output, the share of its first reads that miss."""
    write_back_bytes: float = 0.0


def lost_share(distance_bytes: float, chip: Chip) -> float:
    return round((1 - chip.l2_surviving_share(distance_bytes)) * _STEPS) / _STEPS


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


def residencies(graph: Graph, steps: Sequence[Step], chip: Chip, reused_bytes: int | None = None) -> list[Residency]:
    """Activations and workspaces take turns in `reused_bytes`, by default the most that is alive at once."""
    touches = [
        [(memory_of(x), access.read_bytes, access.written_bytes) for x, access in zip(tensors, program.accesses)]
        for tensors, program in steps
    ]
    ruler = _Ruler(touches, [program.accesses[-1].written_bytes for _, program in steps], reused_bytes)
    state = graph.metadata.get("state", ())
    copied_in = {x for name, x in graph.inputs.items() if name not in state}
    cold = lost_share(ruler.total, chip)
    seen: dict[Tensor, tuple[int, int]] = {}  # when it was last touched, and how much of it has been
    misses, entering, dirty = [], [], []
    for index, step in enumerate(touches):
        shares, evicted = [], 0.0
        for x, read, written in step:
            # A result that no kernel wrote is that of a task-free Concat or Split, whose pieces were just written.
            when, known = seen.get(x, (max(0, index - 1), read) if x.producer else (index, 0))
            again = min(1.0, known / read) if read else 0.0
            recent = lost_share(ruler.between(when, index), chip) if again and cold else 0.0
            shares.append(round(again * recent + (1 - again) * (1 if x in copied_in else cold), 2) if read else 0.0)
            if written and cold:
                evicted += written * min(cold, ruler.evicted_share(x, index, chip))
        for x, read, written in step:
            if read or written:
                seen[x] = index, max(read, written, seen.get(x, (0, 0))[1])
        misses.append(tuple(shares))
        dirty.append(evicted)
        entering.append(evicted + sum(read * share for (_, read, _), share in zip(step, shares)))
    return list(map(Residency, misses, _written_back(entering, dirty, chip.l2_capacity_bytes)))


class _Ruler:
    """Measures the distinct bytes that a row of kernels touches. Dead activations make room for new ones."""

    def __init__(self, touches: list[list[tuple[Tensor, int, int]]], workspaces: list[int], reused: int | None) -> None:
        sizes: dict[Tensor, int] = {}
        lasting, passing = [0] * len(touches), list(workspaces)
        first: dict[Tensor, int] = {}
        self._last: dict[Tensor, int] = {}
        for index, step in enumerate(touches):
            for x, read, written in step:
                sizes[x] = max(sizes.get(x, 0), read, written)
                (passing if x.producer else lasting)[index] += max(read, written)
                if x.producer:
                    first[x], self._last[x] = first.get(x, index), index
        changes = [0] * (len(touches) + 1)
        for x, index in first.items():
            changes[index] += sizes[x]
            changes[self._last[x] + 1] -= sizes[x]
        self._alive = [alive + workspace for alive, workspace in zip(accumulate(changes), [*workspaces, 0])]
        self._reused = max(self._alive) if reused is None else reused
        self._lasting_bytes = sum(size for x, size in sizes.items() if not x.producer)
        self.total = self._reused + self._lasting_bytes
        self._lasting, self._passing = (
            [end - size / 2 for end, size in zip(accumulate(side), side)] + [sum(side)] for side in (lasting, passing)
        )

    def between(self, earlier: int, later: int) -> float:
        """From the middle of one kernel to the middle of another."""
        later = min(later, len(self._lasting) - 1)
        lasting, passing = (side[later] - side[earlier] for side in (self._lasting, self._passing))
        room = _SLACK * max(self._alive[earlier : later + 1]) if later - earlier < _LONG else self._reused
        return min(lasting, self._lasting_bytes) + min(passing, room, self._reused)

    def evicted_share(self, tensor: Tensor, written_at: int, chip: Chip) -> float:
        """What reaches DRAM before the kernels after its last reader write over it, if they need that much room."""
        if tensor not in self._last:
            return 1.0
        dead = self._last[tensor] + 1
        overwritten = min(1.0, max(self._alive[dead : dead + _SOON]) / self._alive[written_at])
        return 1 - overwritten * (1 - lost_share(self.between(written_at, dead + 1), chip))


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
