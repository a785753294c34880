"""TopK and sorting on the Vector unit: sort blocks of 32, then merge them four at a time, keeping the best k."""

import math
from dataclasses import replace

from compiler.ir import Node, round_up
from compiler.ir.program import Unit
from compiler.kernels.emit import Operands
from compiler.kernels.streaming import Pipeline, Setup, Stream
from compiler.kernels.vector_work import ROUND_TRIP_OPERATIONS, VectorWork, rows_of
from compiler.target import Chip

SORTED_BLOCK = 32
PAIR_BYTES = 8
"""Each value travels with its index."""


def pipeline(node: Node, operands: Operands, chip: Chip) -> Pipeline:
    rows, subgraph = rows_of(node), operands.subgraph
    k, length = node.attributes.get("k", rows.length), round_up(rows.length, SORTED_BLOCK)
    work = VectorWork(chip.core.vector_bytes_per_cycle, temporary_bytes=2 * PAIR_BYTES * rows.count * length)
    work.add(Unit.UNARY_REPEAT, 3, 4 * rows.count * length)
    # The sort unit compares floats. Wide integers go through it 16 bits at a time, each pass moving all their bits.
    x = node.input(0)
    passes = 1 if x.dtype.is_float else max(1, x.dtype.bits // 16) ** 2
    run, kept = SORTED_BLOCK, length
    work.add(Unit.SORT_REPEAT, passes, 4 * rows.count * kept)
    while run < length:
        work.add(Unit.SORT_REPEAT, passes, 4 * rows.count * kept)
        run *= 4
        kept = min(length, math.ceil(length / run) * max(k, SORTED_BLOCK))
    work.add(Unit.SHUFFLE_REPEAT, 2, PAIR_BYTES * rows.count * k)
    work.add_per_row(rows.count, work.instructions, work.instructions * ROUND_TRIP_OPERATIONS)
    loads = [Stream(operands[x], x.nbytes, 0 if rows.inner == 1 else x.dtype.nbytes(min(rows.inner, 16)))]
    loads += [Stream(operands[other], other.nbytes) for other in subgraph.inputs if other is not x]
    whole = Pipeline(
        rows.count, loads, [Stream(operands[y], y.nbytes) for y in subgraph.outputs], work, setup=Setup.GENERAL
    )
    if whole.capacity(chip):
        return whole
    # A long row is sorted in pieces, which cores may share when only a few of its values are wanted.
    return replace(whole, items=rows.count * rows.length, together=min(rows.length, SORTED_BLOCK * max(k, 1)))
