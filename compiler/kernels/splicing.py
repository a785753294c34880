"""Tools for making one tile program out of several: rewriting instructions, and renumbering operands."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from compiler.ir import Tensor, round_up
from compiler.ir.program import Access, Blocks, Body, Buffer, Instruction, Loop, Memory, Phase, Transfer
from compiler.kernels.kernel import Kernel, Subgraph
from compiler.kernels.stages import Refusal
from compiler.ops.sharing import source_of

WORKSPACE_ALIGNMENT_BYTES = 512

Rewrite = Callable[[Instruction], Iterable[Instruction]]


def _rewritten_body(body: Body, rewrite: Rewrite) -> Body:
    return tuple(
        new
        for old in body
        for new in ((Loop(old.count, _rewritten_body(old.body, rewrite)),) if isinstance(old, Loop) else rewrite(old))
    )


def rewritten(phase: Phase, rewrite: Rewrite) -> Phase:
    return replace(
        phase, blocks=tuple(Blocks(each.count, _rewritten_body(each.body, rewrite)) for each in phase.blocks)
    )


def renumbered(phase: Phase, numbers: Sequence[int]) -> Phase:
    def renumber(instruction: Instruction) -> Iterable[Instruction]:
        if not isinstance(instruction, Transfer):
            return (instruction,)
        parts = tuple(replace(part, operand=numbers[part.operand]) for part in instruction.parts)
        return (replace(instruction, parts=parts),)

    return rewritten(phase, renumber)


def used_bytes(buffers: Iterable[Buffer], memory: Memory) -> int:
    return sum(buffer.slot_bytes * buffer.slots for buffer in buffers if buffer.memory is memory)


def overlaid(alternatives: Sequence[Sequence[Buffer]]) -> tuple[Buffer, ...]:
    """Sets of buffers that never hold a core's memory together. In each memory only the largest set takes room."""
    largest = {memory: max(alternatives, key=lambda buffers: used_bytes(buffers, memory)) for memory in Memory}
    merged: dict[str, Buffer] = {}
    for buffers in alternatives:
        for buffer in buffers:
            earlier = merged.get(buffer.name, replace(buffer, slot_bytes=0))
            size = buffer.slot_bytes if buffers is largest[buffer.memory] else earlier.slot_bytes
            merged[buffer.name] = replace(buffer, slot_bytes=size, slots=min(buffer.slots, earlier.slots))
    return tuple(merged.values())


def only_phase(kernel: Kernel) -> Phase:
    if len(kernel.program.phases) > 1:
        raise Refusal(f"{kernel.type} has barriers of its own")
    return kernel.program.phases[0]


def operands_of(subgraph: Subgraph) -> tuple[Tensor, ...]:
    return (*subgraph.inputs, *subgraph.outputs)


class Splicer:
    """Gives the parts of a kernel the operand numbers of the whole, and adds up how they touch each operand.

    A tensor that only the parts see lies in the workspace. What an earlier part touched is read again, at the
    distance of all that the parts since then have touched.
    """

    def __init__(self, whole: Subgraph) -> None:
        self.members = set(whole.nodes)
        self.numbers: dict[Tensor, int] = {}
        for number, tensor in enumerate(operands_of(whole)):
            if self.numbers.setdefault(source_of(tensor, self.members), number) != number:
                raise Refusal(f"other kernels read both '{tensor.name}' and the tensor that it is a view of")
        self.workspace = len(self.numbers)
        self._accesses = [Access()] * (self.workspace + 1)
        self._known: dict[Tensor, tuple[int, int]] = {}  # bytes touched so far, and the footprint before that
        self._footprint = self._intermediate_bytes = 0

    def add(self, tensors: Sequence[Tensor | None], accesses: Sequence[Access]) -> list[int]:
        """The new numbers of a part's operands, then of its workspace. None is an operand that stays on the core."""
        before = self._footprint
        self._footprint += sum(access.read_bytes + access.written_bytes for access in accesses)
        numbers = [
            self._touch(source_of(tensor, self.members), access, before) if tensor else self.workspace
            for tensor, access in zip(tensors, accesses)
        ]
        return [*numbers, self.workspace]

    def finish(self, scratch_bytes: int) -> tuple[tuple[Access, ...], int]:
        """The accesses and the size of the workspace, of which the parts' own kernels need `scratch_bytes`."""
        nbytes = self._intermediate_bytes + scratch_bytes
        return (*self._accesses[:-1], Access(0, nbytes, self._accesses[-1].rereads)), nbytes

    def _touch(self, tensor: Tensor, access: Access, before: int) -> int:
        number = self.numbers.get(tensor, self.workspace)
        if number == self.workspace and tensor not in self._known:
            self._intermediate_bytes += round_up(tensor.nbytes, WORKSPACE_ALIGNMENT_BYTES)
        known, since = self._known.get(tensor, (0, before))
        again, old = min(known, access.read_bytes), self._accesses[number]
        self._accesses[number] = Access(
            old.read_bytes + access.read_bytes - again,
            old.written_bytes + access.written_bytes,
            old.rereads + access.rereads + ((again, self._footprint - since),) * bool(again),
            old.uncached_bytes + access.uncached_bytes,
        )
        self._known[tensor] = max(known, access.read_bytes, access.written_bytes), before
        return number


def merged_kernel(parts: Sequence[Kernel], **fields: object) -> Kernel:
    """A kernel that takes its name from the part with the most arithmetic, or else with the most bytes."""
    main = max(parts, key=lambda part: (part.macs, sum(access.read_bytes for access in part.program.accesses)))
    totals: Mapping[str, object] = {
        "macs": sum(part.macs for part in parts),
        "cube_macs_per_step": max(part.cube_macs_per_step for part in parts),
    }
    return replace(main, **totals, **fields)
