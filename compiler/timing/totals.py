"""The bytes and the work that a tile program adds up to."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from compiler.ir.program import STORE_PIPES, VECTOR_PIPES, Engine, TileProgram, Transfer, Unit, instructions


class Totals(NamedTuple):
    """What a program does on all of its cores together."""

    loaded: Counter[int]
    stored: Counter[int]
    work: dict[Unit, float]


@lru_cache(maxsize=4096)
def totals(program: TileProgram, vectors_per_cube: int) -> Totals:
    result = Totals(Counter(), Counter(), dict.fromkeys(Unit, 0.0))
    for phase in program.phases:
        for blocks in phase.blocks:
            for instruction, times in instructions(blocks.body, blocks.count):
                times *= vectors_per_cube if phase.engine is Engine.MIX and instruction.pipe in VECTOR_PIPES else 1
                for unit, amount in instruction.work:
                    result.work[unit] += amount * times
                if isinstance(instruction, Transfer):
                    moved = result.stored if instruction.pipe in STORE_PIPES else result.loaded
                    for part in instruction.parts:
                        moved[part.operand] += part.nbytes * times
    return result
