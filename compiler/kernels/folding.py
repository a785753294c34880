"""A layout change folded into the loads of the kernel that reads it, or into the stores of the one that feeds it.

The tile moves in shorter bursts, and where it passes through UB the Vector unit rearranges it there.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from compiler.ir import Format, Node, Tensor, round_up
from compiler.ir.layout import BLOCK_BYTES, FRACTAL
from compiler.ir.program import (
    STORE_PIPES,
    Access,
    Buffer,
    Compute,
    Instruction,
    Memory,
    Part,
    Pipe,
    TileProgram,
    Transfer,
    Unit,
    instructions,
)
from compiler.kernels.emit import work
from compiler.kernels.fusion import is_positionwise
from compiler.kernels.kernel import Kernel, Subgraph
from compiler.kernels.splicing import Splicer, only_phase, operands_of, renumbered, rewritten, used_bytes
from compiler.kernels.stages import Refusal, part_of
from compiler.ops import OPS, Family
from compiler.ops.sharing import is_view, source_of
from compiler.target import Chip

LAYOUT_FAMILIES = (Family.TRANSDATA, Family.TRANSPOSE)


class NoRoom(Refusal):
    """The rest of the kernel left no UB in which to rearrange a tile."""


class Fold(NamedTuple):
    node: Node
    rest: Subgraph
    near: Tensor
    """The operand of the rest that the layout change reads or makes."""
    into_stores: bool

    @property
    def far(self) -> Tensor:
        """What lies in global memory in its place."""
        return self.node.outputs[0] if self.into_stores else self.node.input(0)


def find_fold(subgraph: Subgraph) -> Fold | None:
    """The last layout change that ends the subgraph, or failing that, the first that starts it."""
    members = set(subgraph.nodes)
    changes = [node for node in subgraph.nodes if OPS[node.op].family in LAYOUT_FAMILIES]
    for node in reversed(changes):
        if node.input(0).producer in members and not members.intersection(node.outputs[0].consumers):
            return _fold(subgraph, node, source_of(node.input(0), members), True)
    for node in changes:
        if node.input(0).producer not in members and members.intersection(node.outputs[0].consumers):
            if any(source_of(y, members) is node.outputs[0] for y in subgraph.outputs):
                raise Refusal(f"other kernels read the result of '{node.name}' too")
            return _fold(subgraph, node, node.outputs[0], False)
    return None


def _fold(subgraph: Subgraph, node: Node, near: Tensor, into_stores: bool) -> Fold:
    rest = part_of(subgraph, [other for other in subgraph.nodes if other is not node], subgraph.cores)
    members = set(subgraph.nodes)
    matches = [x for x in operands_of(rest) if source_of(x, members) is near]
    if len(matches) != 1 or not near.elements:
        raise Refusal(f"the tiles on the other side of '{node.name}' have more than one shape")
    return Fold(node, rest, matches[0], into_stores)


def folded(subgraph: Subgraph, fold: Fold, rest: Kernel, alone: Kernel, chip: Chip) -> Kernel:
    """`alone` is the layout change as a kernel of its own, which says how much rearranging it takes."""
    phase, tensors = only_phase(rest), list(operands_of(fold.rest))
    near = tensors.index(fold.near)
    access, scale = rest.program.accesses[near], fold.far.nbytes / fold.near.nbytes
    if fold.into_stores and (access.written_bytes != fold.near.nbytes or fold.rest.nodes[-1].op == "Assign"):
        raise Refusal(f"'{fold.near.name}' is written in place")
    splicer = Splicer(subgraph)
    also_near = source_of(fold.near, splicer.members) in splicer.numbers
    rereads = tuple((int(nbytes * scale), distance) for nbytes, distance in access.rereads)
    accesses = list(rest.program.accesses[:-1])
    accesses.append(
        Access(int((access.read_bytes + access.uncached_bytes) * scale), fold.far.nbytes * fold.into_stores, rereads)
    )
    operands = [None if x is fold.near and not also_near else x for x in tensors]
    numbers = splicer.add([*operands, fold.far], accesses)
    folder = _Folder(fold, near, len(tensors) + 1, also_near, phase.buffers, alone, chip)
    phase = renumbered(rewritten(phase, folder.rewrite), [*numbers[:-2], numbers[-1], numbers[-2]])
    buffers = (*phase.buffers, Buffer(f"turned {len(subgraph.nodes)}", Memory.UB, folder.scratch_bytes, 1))
    if used_bytes(buffers, Memory.UB) > chip.core.ub_bytes:
        raise NoRoom(f"UB has no room to rearrange a tile for '{fold.node.name}'")
    all_accesses, workspace_bytes = splicer.finish(rest.workspace_bytes)
    program = TileProgram((replace(phase, buffers=buffers),), all_accesses)
    tiling = f"{rest.tiling}, {alone.type} in its {'stores' if fold.into_stores else 'loads'}"
    return replace(rest, program=program, tiling=tiling, workspace_bytes=workspace_bytes)


@dataclass
class _Folder:
    fold: Fold
    near: int
    far: int
    also_near: bool
    buffers: tuple[Buffer, ...]
    alone: Kernel
    chip: Chip
    scratch_bytes: int = 0

    def __post_init__(self) -> None:
        node = self.fold.node
        self.own_side, self.far_side = (node.input(0), node.outputs[0])[:: 1 if self.fold.into_stores else -1]
        self.row_bytes = self.far_side.dtype.nbytes(min(x.shape[-1] if x.shape else 1 for x in self._sides))
        perm = node.attributes.get("perm") or (0,)
        matrices = all(x.layout.format in (Format.ND, Format.FRACTAL_NZ) for x in self._sides)
        self.by_blocks = matrices and perm[-1] == len(perm) - 1 and self.row_bytes % BLOCK_BYTES == 0
        self.rearranges = not self.by_blocks or self.own_side.layout != self.far_side.layout
        if not self.by_blocks and not all(is_view(n) or is_positionwise(n) for n in self.fold.rest.nodes):
            raise Refusal(f"'{node.name}' moves single elements, and so needs a tiling of its own")
        body = only_phase(self.alone).blocks[0].body
        self.steps = list(instructions(body))
        moves = [(step, times) for step, times in self.steps if isinstance(step, Transfer)]
        self.far_part = next(s.parts[0] for s, _ in moves if (s.pipe in STORE_PIPES) == self.fold.into_stores)
        own = [(s, times) for s, times in moves if (s.pipe in STORE_PIPES) != self.fold.into_stores]
        self.own_part = own[0][0].parts[0]
        self.own_bytes = sum(part.nbytes * times for step, times in own for part in step.parts)

    @property
    def _sides(self) -> tuple[Tensor, Tensor]:
        return self.own_side, self.far_side

    def rewrite(self, instruction: Instruction) -> Iterable[Instruction]:
        if not isinstance(instruction, Transfer):
            return (instruction,)
        parts = instruction.parts
        if not self.by_blocks:  # every operand now moves in the layout change's tiles
            parts = tuple(self._in_runs(part, self.own_part) for part in parts)
        near = [part for part in parts if part.operand == self.near]
        if not near:
            return (replace(instruction, parts=parts),)
        names = instruction.uses if self.fold.into_stores else instruction.fills + instruction.updates
        held = tuple(buffer.name for buffer in self.buffers if buffer.name in names and buffer.memory is Memory.UB)
        kept = [part for part in parts if part.operand != self.near or self.also_near]
        moved = replace(instruction, parts=(*kept, *(self._far_part(part, bool(held)) for part in near)))
        if not (held and self.rearranges):
            return (moved,)
        nbytes = sum(part.nbytes for part in near)
        self.scratch_bytes = max(self.scratch_bytes, nbytes, sum(part.nbytes for part in moved.parts[len(kept) :]))
        turns = self._turns(nbytes / self.own_bytes, held[:1])
        return (*turns, moved) if self.fold.into_stores else (moved, *turns)

    def _turns(self, share: float, held: tuple[str, ...]) -> list[Compute]:
        """This tile's share of what the layout change would compute alone."""
        turns = []
        for pipe in (Pipe.VECTOR,) if self.by_blocks else (Pipe.SCALAR, Pipe.VECTOR):
            amounts: dict[Unit, float] = {}
            for step, times in self.steps:
                for unit, amount in step.work if step.pipe is pipe else ():
                    before = amounts.get(unit, 0.0)
                    amounts[unit] = (
                        max(before, amount) if unit is Unit.VECTOR_ISSUE else before + amount * times * share
                    )
            turns += [Compute(pipe, work(amounts), updates=held)] if amounts else []
        return turns

    def _far_part(self, part: Part, in_ub: bool) -> Part:
        nbytes = math.ceil(part.nbytes * self.far_side.nbytes / self.own_side.nbytes)
        if not self.by_blocks:
            return self._in_runs(Part(self.far, nbytes, nbytes), self.far_part)
        run = min(part.burst_bytes, self._line_bytes(self.own_side))
        if self.rearranges and not in_ub and not self.chip.features.nd_to_nz:
            run = BLOCK_BYTES
        elif self.rearranges:  # the tile is a rectangle of blocks, now walked along its other side
            run = min(max(1, part.nbytes // run) * BLOCK_BYTES, self._line_bytes(self.far_side))
        return Part(self.far, nbytes, min(run, nbytes), part.aligned)

    def _line_bytes(self, side: Tensor) -> int:
        """The longest run that is contiguous on this side and stays together on the other."""
        if side.layout.format is Format.ND:
            return self.row_bytes
        return BLOCK_BYTES * min(round_up(x.shape[-2], FRACTAL) for x in self._sides if len(x.shape) > 1)

    @staticmethod
    def _in_runs(part: Part, like: Part) -> Part:
        if like.burst_bytes >= like.nbytes:
            return part
        return replace(part, burst_bytes=min(part.burst_bytes, like.burst_bytes), aligned=part.aligned and like.aligned)
