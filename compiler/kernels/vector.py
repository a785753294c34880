"""Kernels of elementwise ops, pools, reductions and norms, alone or fused."""

import math
from dataclasses import replace

from compiler.ir import Format, Node, Tensor, ceil_div
from compiler.ir.layout import BLOCK_BYTES
from compiler.ir.program import Access
from compiler.kernels.emit import Operands, even_size
from compiler.kernels.streaming import Pipeline, Setup, Stream, runs
from compiler.kernels.vector_work import SHORT_RUN_BYTES, VectorWork, rows_of, stored_elements
from compiler.ops import OPS, Family
from compiler.ops.resampling import RESIZE_TAPS
from compiler.target import Chip

ROW_FAMILIES = (Family.NORM, Family.REDUCE)
LEAST_STRIP_BYTES = 128
STRIP_BYTES = 256
POSITION_STRIP_BYTES = 6144


def pipeline(operands: Operands, chip: Chip) -> Pipeline:
    subgraph = operands.subgraph
    elements = max(stored_elements(x) for node in subgraph.nodes for x in (*node.operands, *node.outputs))
    resident, loads = _split_inputs(operands, subgraph.inputs, elements, chip)
    stores = [Stream(operands[y], y.nbytes) for y in subgraph.outputs]
    plain = Pipeline(elements, loads, stores, VectorWork.of(subgraph.nodes, chip), resident)
    for node in subgraph.nodes:
        if OPS[node.op].family in ROW_FAMILIES:
            return _by_rows(plain, node, operands, chip)
        if OPS[node.op].family is Family.POOL:
            return _by_windows(plain, node, chip)
    for node in subgraph.nodes:
        if node.op == "Resize" and node.input(0) in subgraph.inputs:
            return _rows_sampled(plain, node, operands)
        if "axis" in node.attributes and node.input(0).elements > node.outputs[0].elements:  # it splits its input
            run = node.outputs[0].dtype.nbytes(math.prod(node.outputs[0].shape[node.attributes["axis"] :]))
            return replace(_in_runs(plain, run, run), setup=Setup.TILED)
        if node.op in ("Rotary", "RotaryGrad"):
            return replace(plain, setup=Setup.TILED)
    return plain


def _split_inputs(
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


def _in_runs(plain: Pipeline, run_bytes: int, stride_bytes: int) -> Pipeline:
    loads, stores = ([runs(*s[:2], run_bytes, stride_bytes) for s in side] for side in (plain.loads, plain.stores))
    return replace(plain, loads=loads, stores=stores)


def _by_rows(plain: Pipeline, node: Node, operands: Operands, chip: Chip) -> Pipeline:
    """A tile holds whole rows. Rows along an inner axis lie side by side, so a tile takes a strip of them."""
    rows, x, modern = rows_of(node), node.input(0), chip.features.register_vector
    folds = OPS[node.op].family is Family.REDUCE and len(operands.subgraph.outputs) == 1
    positions = folds and node.op in ("ArgMax", "ArgMin") and not modern
    plain = replace(plain, setup=Setup.GENERAL if folds and not positions and not modern else Setup.TILED)
    if chip.features.row_passes and not folds:
        return _in_passes(plain, node, operands)
    if rows.inner > 1 and x.layout.format is Format.ND and not modern and (positions or not folds):
        slow_path = "it works down an inner axis without double buffering; make that axis the last"
        plain = replace(plain, slots=1, slow_path=slow_path)
    if rows.inner == 1 and chip.library.core_per_row and not folds:
        plain = replace(plain, least_bytes_per_core=1)
    fitting = replace(plain, items=rows.count).capacity(chip)
    lanes = min(rows.inner, max(1, LEAST_STRIP_BYTES * 8 // x.dtype.bits))
    whole = fitting >= lanes and not (folds and rows.inner > 1)
    widest = fitting if whole else (POSITION_STRIP_BYTES if positions else STRIP_BYTES) * 8 // x.dtype.bits
    strip = even_size(rows.inner, max(lanes, widest // lanes * lanes), lanes) if widest < rows.inner else rows.inner
    strips = rows.outer * ceil_div(rows.inner, strip)
    row_bytes = x.dtype.nbytes(rows.length if rows.inner == 1 else rows.inner)
    if strip < rows.inner:
        plain = _in_runs(plain, x.dtype.nbytes(strip), row_bytes)
    elif row_bytes % BLOCK_BYTES and row_bytes >= SHORT_RUN_BYTES and x.layout.format is Format.ND and not modern:
        plain = _in_runs(plain, row_bytes, row_bytes)
    if whole:
        return replace(plain, items=strips)
    if positions:  # they cannot be combined across cores; down an inner axis, each step compares one line with the best
        one_by_one = replace(plain, items=strips * rows.length, together=rows.length, most_items=int(rows.inner > 1))
        return one_by_one if one_by_one.capacity(chip) else replace(plain, together=strip * rows.length)
    if folds:  # partial results combine across cores, by atomic stores
        return plain
    # Too long for UB: read the rows once for their statistics, and again to write the result.
    in_flight = x.dtype.nbytes(strip * rows.length) * min(strips, chip.vector_cores)
    for tensor in operands.subgraph.inputs:
        if stored_elements(tensor) == plain.items:
            operands.touch(tensor, Access(tensor.nbytes, rereads=((tensor.nbytes, in_flight),)))
    loads = [stream._replace(nbytes=2 * stream.nbytes) for stream in plain.loads]
    return replace(plain, loads=loads, together=strip * rows.length)


def _in_passes(plain: Pipeline, node: Node, operands: Operands) -> Pipeline:
    """Each statistic takes a pass that only reads. A scale and a shift take one more, which writes too."""
    has_weights = any(x.elements < plain.items for x in node.operands)
    again = OPS[node.op].mix_for(node.attributes).reduce + has_weights
    x = next((x for x in operands.subgraph.inputs if stored_elements(x) == plain.items), None)
    if x is None:
        return plain
    operands.touch(x, Access(x.nbytes, rereads=((math.ceil(again * x.nbytes), x.nbytes),)))
    loads = [*plain.loads, Stream(operands[x], math.ceil(again * x.nbytes))]
    return replace(plain, loads=loads, stores=[*plain.stores, *plain.stores[:has_weights]])


def _rows_sampled(plain: Pipeline, node: Node, operands: Operands) -> Pipeline:
    """A resize that shrinks an image leaves the rows between its taps unread."""
    x, y = node.input(0), node.outputs[0]
    taps = x.elements if node.attributes["antialias"] else RESIZE_TAPS[node.attributes["mode"]]
    share = math.prod(min(1, taps * after / before) for before, after in zip(x.shape[:-1], y.shape))
    operands.touch(x, Access(read := math.ceil(x.nbytes * share)))
    loads = [stream._replace(nbytes=read) if stream.operand == operands[x] else stream for stream in plain.loads]
    return replace(plain, loads=loads, setup=Setup.TILED)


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
