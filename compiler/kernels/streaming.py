"""The load, compute and store pipeline that every vector kernel runs through UB."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from compiler.ir import ceil_div, round_up
from compiler.ir.layout import BLOCK_BYTES
from compiler.ir.program import Blocks, Body, Buffer, Compute, Engine, Memory, Part, Phase, Pipe, Transfer
from compiler.kernels.emit import even_size, loop, pieces, too_small
from compiler.kernels.vector_work import VectorWork
from compiler.target import Chip

LEAST_BYTES_PER_CORE = 4096
"""Less work than this is not worth starting another core for."""
SLOW_PATH = "; slow path: "
"""In a kernel's tiling, what follows this says why."""


class Setup(IntEnum):
    """How much code and tiling data a core fetches before it starts, in the steps that the chip prices.

    CANN publishes no such figures. These steps are declared: their order follows the generality of each template.
    """

    PLAIN = 0  # one loop
    TILED = 1  # rows, or channels into blocks
    GENERAL = 2  # a choice among many schemes: transposes, fractals, reductions and sorts
    STAGED = 3  # attention, or a product whose cores meet at barriers
    CONVERTING = 4  # a convolution that gathers its blocks from plain tensors
    GROUPED = 8  # the clearing and packing of a grouped filter


class Stream(NamedTuple):
    """Bytes of an operand that the tiles move between them, in proportion to their size."""

    operand: int
    nbytes: int
    run_bytes: int = 0
    """The length of its contiguous runs; 0 where a tile is one run."""
    aligned: bool = True

    def part(self, share: float) -> Part:
        nbytes = math.ceil(self.nbytes * share - 1e-9) or 1
        return Part(self.operand, nbytes, min(self.run_bytes or nbytes, nbytes), self.aligned)


def runs(operand: int, nbytes: int, run_bytes: int, stride_bytes: int = 0) -> Stream:
    """A stream of runs that start `stride_bytes` apart (by default, back to back)."""
    if run_bytes >= nbytes:
        return Stream(operand, nbytes)
    return Stream(operand, nbytes, max(1, run_bytes), (stride_bytes or run_bytes) % BLOCK_BYTES == 0)


@dataclass(frozen=True, slots=True)
class Pipeline:
    """`items` equal pieces of work, such as elements or rows, which tiles take whole."""

    items: int
    loads: Sequence[Stream]
    stores: Sequence[Stream]
    work: VectorWork
    resident: Sequence[Stream] = ()
    """Small operands that each core loads once."""
    together: int = 1
    """Consecutive items that must go to the same core."""
    slots: int = 2
    setup: int = Setup.PLAIN
    most_items: int = 0
    """A limit on the items in a tile, where the kernel's loop has one."""
    least_bytes_per_core: int = LEAST_BYTES_PER_CORE
    slow_path: str = ""
    """Why it is far slower than the hardware allows, where CANN's kernel is known to be."""

    def item_bytes(self) -> float:
        """UB that one item takes. A plain copy leaves from the buffer that it came into."""
        loaded, stored = (sum(stream.nbytes for stream in side) for side in (self.loads, self.stores))
        buffered = loaded + stored if self.work.instructions else max(loaded, stored)
        return (self.slots * buffered + self.work.temporary_bytes) / self.items

    def capacity(self, chip: Chip) -> int:
        """The most items in a tile."""
        spare = chip.core.ub_bytes - sum(stream.nbytes for stream in self.resident) - self._slack_bytes()
        return int(spare / self.item_bytes())

    def emit(self, chip: Chip, cores: int) -> tuple[Phase, str]:
        """The phase, and its tiling in words."""
        capacity = self.capacity(chip)
        if capacity < 1:
            needed = self.item_bytes() + self._slack_bytes() + sum(stream.nbytes for stream in self.resident)
            raise too_small(chip, "ub_bytes", math.ceil(needed))
        largest = max(stream.nbytes for stream in (*self.loads, *self.stores))
        cores = min(cores, ceil_div(largest, self.least_bytes_per_core))
        per_core = round_up(ceil_div(self.items, cores), self.together)
        tile = even_size(per_core, min(capacity, self.most_items or capacity))
        blocks = tuple(Blocks(count, self._core(items, tile)) for count, items in pieces(self.items, per_core))
        engine = Engine.AI_VECTOR_CORE if chip.cores.split else Engine.AI_CORE
        phase = Phase(engine, self._buffers(tile), blocks, int(self.setup))
        tiling = f"{ceil_div(per_core, tile)} x {ceil_div(largest * tile, self.items)} B a core"
        return phase, f"{tiling}{SLOW_PATH}{self.slow_path}" if self.slow_path else tiling

    def _slack_bytes(self) -> int:
        return BLOCK_BYTES + self.slots * (len(self.loads) + len(self.stores))

    def _buffers(self, tile: int) -> tuple[Buffer, ...]:
        loaded, stored = (sum(s.part(tile / self.items).nbytes for s in side) for side in (self.loads, self.stores))
        fixed = sum(stream.nbytes for stream in self.resident) + int(self.work.temporary_bytes * tile / self.items)
        computes = bool(self.work.instructions)
        return (
            Buffer("in", Memory.UB, loaded if computes else max(loaded, stored), self.slots),
            Buffer("out", Memory.UB, stored if computes else 0, self.slots),
            Buffer("fixed", Memory.UB, fixed, 1),
        )

    def _core(self, items: int, tile: int) -> Body:
        body: Body = ()
        if self.resident:
            body = (Transfer(Pipe.MTE2, tuple(stream.part(1) for stream in self.resident), fills=("fixed",)),)
        for count, size in pieces(items, tile):
            body += loop(count, self._tile(size / self.items))
        return body

    def _tile(self, share: float) -> Body:
        # The scalar unit works out a tile's addresses before its load; work that it does per row follows the load.
        scalar, per_row = self.work.scalar(share), bool(self.work.scalar_operations)
        body: Body = () if per_row else (Compute(Pipe.SCALAR, scalar, fills=("in",)),)
        if self.loads:
            parts = tuple(stream.part(share) for stream in self.loads)
            body += (
                Transfer(Pipe.MTE2, parts, fills=("in",)) if per_row else Transfer(Pipe.MTE2, parts, updates=("in",)),
            )
        if per_row:
            body += (Compute(Pipe.SCALAR, scalar, updates=("in",)),)
        if self.work.instructions:
            body += (Compute(Pipe.VECTOR, self.work.vector(share), fills=("out",), uses=("in",)),)
        source = "out" if self.work.instructions else "in"
        return (*body, Transfer(Pipe.MTE3, tuple(stream.part(share) for stream in self.stores), uses=(source,)))
