"""Checks that a kernel's program fits the chip and does all of its subgraph's work."""

from functools import lru_cache

from compiler.ir.program import (
    Engine,
    Memory,
    TileProgram,
    Unit,
)
from compiler.kernels.cube.shapes import useful_macs
from compiler.kernels.kernel import Kernel, Subgraph
from compiler.kernels.splicing import used_bytes
from compiler.ops import OPS, Family, Trait
from compiler.target import Chip
from compiler.timing.totals import totals

_READS_PART = (Family.COPY, Family.GATHER, Family.SCATTER, Family.CONV, Family.ATTENTION, Family.CUSTOM)


@lru_cache(maxsize=4096)
def _fit_problems(program: TileProgram, chip: Chip) -> tuple[str, ...]:
    found = []
    for phase in program.phases:
        for memory in set(Memory) - {Memory.GM}:
            used = used_bytes(phase.buffers, memory)
            if used > (size := getattr(chip.core, f"{memory}_bytes")):
                found.append(f"its tiles take {used} bytes of {memory.upper()}, which has {size}")
        cores = {Engine.AI_CPU: chip.cores.aicpu, Engine.MIX: chip.cores.cube}.get(phase.engine, chip.vector_cores)
        if phase.cores > (chip.cores.cube if phase.engine is Engine.AI_CORE and chip.cores.split else cores):
            found.append(f"it has {phase.cores} blocks, more than the chip has cores")
    return tuple(found)


def problems(kernel: Kernel, subgraph: Subgraph, chip: Chip) -> list[str]:
    program, operands = kernel.program, (*subgraph.inputs, *subgraph.outputs)
    if len(program.accesses) != len(operands) + 1:
        return [f"its program has {len(program.accesses) - 1} operands, and its subgraph {len(operands)}"]
    found = list(_fit_problems(program, chip))
    loaded, stored, work = totals(program, chip.vectors_per_cube)
    ops = [OPS[node.op] for node in subgraph.nodes]
    mutates = any(Trait.MUTATES in op.traits or op.family is Family.CUSTOM for op in ops)
    empty = any(not x.elements for node in subgraph.nodes for x in (*node.operands, *node.outputs))
    routed = any(op.name == "GroupedMatMul" or op.family is Family.ROUTING for op in ops)
    partial = empty or routed or mutates or any(op.family in _READS_PART or op.name == "Resize" for op in ops)
    for index, (tensor, access) in enumerate(zip(operands, program.accesses)):
        if index < len(subgraph.inputs):
            if loaded[index] < (needed := access.read_bytes + access.uncached_bytes if partial else tensor.nbytes):
                found.append(f"it loads {loaded[index]} of the {needed} bytes of '{tensor.name}'")
        elif stored[index] < (needed := access.written_bytes if mutates or routed else tensor.nbytes):
            found.append(f"it stores {stored[index]} of the {needed} bytes of '{tensor.name}'")
    macs = 0 if program.engine is Engine.AI_CPU else sum(map(useful_macs, subgraph.nodes))
    if (issued := round(work[Unit.CUBE_STEP] * kernel.cube_macs_per_step)) < macs:
        found.append(f"it does {issued} of {macs} multiply-accumulates")
    return found
