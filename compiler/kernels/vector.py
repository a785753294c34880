"""Kernels of elementwise ops, pools, reductions and norms, alone or fused."""

import math
from dataclasses import replace

from compiler.ir import Format, Node, Tensor, ceil_div
from compiler.kernels.emit import BLOCK_BYTES, Operands
from compiler.kernels.program import Access
from compiler.kernels.streaming import Pipeline, Stream
from compiler.kernels.vector_work import VectorWork, rows_of, stored_elements
from compiler.ops import OPS, Family
from compiler.target import Chip

ROW_FAMILIES = (Family.NORM, Family.REDUCE)


def pipeline(operands: Operands, chip: Chip) -> Pipeline:
    subgraph = operands.subgraph
    elements = max(stored_elements(x) for node in subgraph.nodes for x in (*node.operands, *node.outputs))
    resident, loads = split_inputs(operands, subgraph.inputs, elements, chip)
    stores = [Stream(operands[y], y.nbytes) for y in subgraph.outputs]
    plain = Pipeline(elements, loads, stores, VectorWork.of(subgraph.nodes, chip), resident)
    for node in subgraph.nodes:
        if OPS[node.op].family in ROW_FAMILIES:
            return _by_rows(plain, node, operands, chip)
        if OPS[node.op].family is Family.POOL:
            return _by_windows(plain, node, chip)
    return plain


def split_inputs(
    operands: Operands, inputs: tuple[Tensor, ...], elements: int, chip: Chip
) -> tuple[list[Stream], list[Stream]]:
    """The broadcast inputs that are small enough to stay in UB, and the inputs that stream through it."""
    resident, streamed, spare = [], [], chip.core.ub_bytes // 6
    for x in inputs:
        if x.nbytes <= spare and 2 * stored_elements(x) <= elements:
            spare -= x.nbytes
            resident.append(Stream(operands[x], x.nbytes))
        else:
            streamed.append(Stream(operands[x], x.nbytes))
    return [stream for stream in resident if stream.nbytes], [stream for stream in streamed if stream.nbytes]


def _by_rows(plain: Pipeline, node: Node, operands: Operands, chip: Chip) -> Pipeline:
    """A tile holds whole rows. Rows along an inner axis lie side by side, so a tile takes a strip of them."""
    rows, x = rows_of(node), node.input(0)
    lanes = min(rows.inner, max(1, BLOCK_BYTES * 8 // x.dtype.bits))
    fitting = replace(plain, items=rows.count).capacity(chip)
    folds_in_place = OPS[node.op].family is Family.REDUCE and len(operands.subgraph.outputs) == 1
    whole = fitting >= lanes and not (folds_in_place and rows.inner > 1)
    widest = fitting if whole else int(plain.work.repeat_bytes * 8 * (2 if folds_in_place else 1)) // x.dtype.bits
    strip = min(rows.inner, max(lanes, widest // lanes * lanes))
    strips = rows.outer * ceil_div(rows.inner, strip)
    if strip < rows.inner:
        run, aligned = x.dtype.nbytes(strip), x.dtype.nbytes(rows.inner) % BLOCK_BYTES == 0
        loads, stores = (
            [s._replace(run_bytes=run, aligned=aligned) for s in side] for side in (plain.loads, plain.stores)
        )
        plain = replace(plain, loads=loads, stores=stores)
    if whole:
        return replace(plain, items=strips)
    if folds_in_place:  # sums and maxima of one row combine across cores, by atomic stores; positions do not
        shared = node.outputs[0].dtype is x.dtype
        return replace(plain, items=strips * rows.length, together=1 if shared else rows.length)
    # Too long for UB: read the rows once for their statistics, and again to write the result.
    in_flight = x.dtype.nbytes(strip * rows.length) * min(strips, chip.vector_cores)
    for tensor in operands.subgraph.inputs:
        if stored_elements(tensor) == plain.items:
            operands.touch(tensor, Access(tensor.nbytes, rereads=((tensor.nbytes, 2 * in_flight),)))
    loads = [stream._replace(nbytes=2 * stream.nbytes) for stream in plain.loads]
    return replace(plain, items=strips * rows.length, loads=loads, together=rows.length)


def _by_windows(plain: Pipeline, node: Node, chip: Chip) -> Pipeline:
    """A tile holds whole output rows of one channel block, and reads again the input rows that its neighbour shares."""
    y = node.outputs[0]
    row = y.shape[-1] * (y.layout.c0 if y.layout.format is Format.NC1HWC0 else 1)
    by_rows = replace(plain, items=max(1, stored_elements(y) // row))
    rows = by_rows.capacity(chip)
    kernel, stride = node.attributes["kernel"][0], (node.attributes["strides"] or (1,))[0]
    if rows >= y.shape[2] or kernel <= stride:
        return by_rows if rows else plain
    halo = 1 + (kernel - stride) / (max(1, rows // 2) * stride)
    loads = [stream._replace(nbytes=math.ceil(stream.nbytes * halo)) for stream in plain.loads]
    by_rows = replace(by_rows, loads=loads)
    return by_rows if by_rows.capacity(chip) else replace(plain, loads=loads)
