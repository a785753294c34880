"""The Vector and scalar instructions of one op on one tile, counted by the same rules as in built-in kernels."""

import math
from functools import lru_cache

from compiler import ir
from compiler.ir import DType, Shape
from compiler.ir.program import Unit
from compiler.kernels import movement, sort
from compiler.kernels.emit import Operands
from compiler.kernels.kernel import Subgraph
from compiler.kernels.vector_work import VectorWork
from compiler.ops import OPS, Family
from compiler.target import Chip
from compiler.tile.primitives import PRIMITIVES

Type = tuple[DType, Shape]


@lru_cache(maxsize=4096)
def tile_work(
    op: str,
    attributes: tuple[tuple[str, object], ...],
    operands: tuple[Type, ...],
    results: tuple[Type, ...],
    chip: Chip,
) -> VectorWork:
    """A number among the operands has the shape ()."""
    work = VectorWork(chip.core.vector_bytes_per_cycle)
    if op in PRIMITIVES:
        for unit, count in PRIMITIVES[op].instructions.items():
            work.add(unit, count, max(dtype.nbytes(math.prod(shape)) for dtype, shape in (*operands, *results)))
        return work
    inputs, outputs = ([ir.Tensor("", *x) for x in side] for side in (operands, results))
    node = ir.Node(op, op, list(inputs), outputs, dict(attributes))
    family = OPS[op].family if op in OPS else Family.COPY
    alone = Operands(Subgraph((node,), tuple(inputs), tuple(outputs)))
    if family is Family.SORT:
        return sort.pipeline(node, alone, chip).work
    if family in (Family.ELEMENTWISE, Family.REDUCE, Family.NORM):
        return VectorWork.of([node], chip)
    if family is Family.TRANSPOSE and (turned := movement.transpose(node, alone, chip).work).instructions:
        return turned
    if op == "GatherElements":
        work.add(Unit.GATHER_REPEAT, 1, 4 * outputs[0].elements)
    elif op in ("Gather", "WriteRows", "ScatterElements"):  # the scalar unit reads each index, and moves what it names
        work.scalar_operations += 2 * math.prod(operands[-1 if op != "ScatterElements" else 1][1])
    if op not in ("GatherElements", "Gather", "WriteRows", "TensorMove"):
        work.add(Unit.UNARY_REPEAT, 1, outputs[0].nbytes)
    return work
