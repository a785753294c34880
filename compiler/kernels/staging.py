"""One launch that runs stages in turn, with a barrier between them. A stage's groups take disjoint cores."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from msgspec.structs import replace

from compiler.ir import ceil_div
from compiler.ir.program import Blocks, Engine, Instruction, Phase, Pipe, TileProgram, shared_engine
from compiler.kernels.kernel import Kernel, Subgraph
from compiler.kernels.splicing import Splicer, merged_kernel, only_phase, operands_of, overlaid, renumbered, rewritten
from compiler.kernels.stages import Refusal
from compiler.ops.sharing import is_view, mutates, source_of
from compiler.target import Chip

Lowered = tuple[Subgraph, Kernel]
NEXT_STAGE = "; then "
"""What separates the stages in a kernel's tiling."""
_BESIDE_A_CUBE = {Pipe.MTE2: Pipe.VECTOR_MTE2, Pipe.SCALAR: Pipe.VECTOR_SCALAR}


def staged(subgraph: Subgraph, stages: Sequence[Sequence[Lowered]], chip: Chip) -> Kernel:
    """Results that only later stages read go to the workspace, and come back through L2."""
    require_memory(subgraph)
    splicer, phases, words = Splicer(subgraph), [], []
    for stage in stages:
        lanes = []
        for part, kernel in stage:
            if kernel.engine is Engine.AI_CPU:
                raise Refusal(f"'{part.nodes[0].name}' runs on the AICPU")
            numbers = tuple(splicer.add(operands_of(part), kernel.program.accesses))
            own = kernel.program.phases if len(stage) == 1 else (only_phase(kernel),)
            lanes += [_renumbered(phase, numbers) for phase in own]
        phases += lanes if len(stage) == 1 else [side_by_side(tuple(lanes), chip)]
        words.append(" | ".join(f"{'+'.join(k.ops)} on {_cores(k)} ({k.tiling})" for _, k in stage))
    accesses, workspace_bytes = splicer.finish(max(sum(k.workspace_bytes for _, k in stage) for stage in stages))
    return merged_kernel(
        [kernel for stage in stages for _, kernel in stage],
        program=TileProgram(tuple(phases), accesses),
        tiling=NEXT_STAGE.join(words),
        workspace_bytes=workspace_bytes,
    )


def require_memory(subgraph: Subgraph) -> None:
    """Refuses a kernel whose operands would overlap in memory."""
    members = set(subgraph.nodes)
    for node in subgraph.nodes:
        if mutates(node):
            target = source_of(node.input(0), members).producer
            if target in members:
                raise Refusal(f"'{node.name}' writes in place what '{target.name}' has just made")
    if any(y.producer and is_view(y.producer) for y in subgraph.outputs):
        Splicer(subgraph)


def blocks_needed(programs: Iterable[TileProgram], chip: Chip) -> tuple[int, int]:
    """The blocks that these would take side by side, and how many the chip has of that kind."""
    phases = [program.phases[0] for program in programs]
    engine = shared_engine(phases)
    if engine is Engine.AI_VECTOR_CORE:
        return sum(phase.cores for phase in phases), chip.cores.vector
    lanes = chip.vectors_per_cube
    needed = sum(ceil_div(phase.cores, lanes if phase.engine is Engine.AI_VECTOR_CORE else 1) for phase in phases)
    return needed, min(chip.cores.cube, chip.cores.vector) if engine is Engine.MIX else chip.cores.cube


@lru_cache(maxsize=1024)
def side_by_side(lanes: tuple[Phase, ...], chip: Chip) -> Phase:
    needed, available = blocks_needed((TileProgram((phase,), ()) for phase in lanes), chip)
    if needed > available:
        raise Refusal(f"side by side its groups need {needed} cores, and there are {available}")
    engine = shared_engine(lanes)
    apart = [_apart(phase, str(number), engine, chip) for number, phase in enumerate(lanes)]
    blocks = tuple(blocks for phase in apart for blocks in phase.blocks)
    return Phase(engine, overlaid([phase.buffers for phase in apart]), blocks, max(phase.setup for phase in lanes))


_renumbered = lru_cache(maxsize=4096)(renumbered)


def _cores(kernel: Kernel) -> str:
    return f"{kernel.program.cores} core{'s' * (kernel.program.cores > 1)}"


def _apart(phase: Phase, prefix: str, engine: Engine, chip: Chip) -> Phase:
    """With buffer names of its own. Vector work beside a product takes the vector cores of whole blocks."""
    moves = phase.engine is Engine.AI_VECTOR_CORE and engine is Engine.MIX

    def rename(instruction: Instruction) -> Iterable[Instruction]:
        roles = ("fills", "uses", "updates")
        names = {role: tuple(f"{prefix}.{name}" for name in getattr(instruction, role)) for role in roles}
        pipe = _BESIDE_A_CUBE.get(instruction.pipe, instruction.pipe) if moves else instruction.pipe
        return (replace(instruction, pipe=pipe, **names),)

    if moves:
        phase = replace(phase, blocks=(Blocks(ceil_div(phase.cores, chip.vectors_per_cube), phase.blocks[0].body),))
    buffers = tuple(replace(buffer, name=f"{prefix}.{buffer.name}") for buffer in phase.buffers)
    return replace(rewritten(phase, rename), buffers=buffers)
