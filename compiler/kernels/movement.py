"""Kernels that move data: copies, transposes and format conversions."""

import math
from collections.abc import Callable

from compiler.ir import Format, Node, Shape, Tensor, round_up
from compiler.ir.layout import BLOCK_BYTES, FRACTAL
from compiler.ir.program import Access, Unit
from compiler.kernels.emit import Operands
from compiler.kernels.indexed import gather, scatter
from compiler.kernels.streaming import Pipeline, Setup, Stream, runs
from compiler.kernels.vector_work import ROUND_TRIP_OPERATIONS, SHORT_RUN_BYTES, VectorWork, stored_elements
from compiler.ops import OPS, Family
from compiler.ops.sharing import mutates
from compiler.target import Chip


def copy(node: Node, operands: Operands, chip: Chip) -> Pipeline:
    """The smaller side of a copy is contiguous; on the larger side it makes runs."""
    work = VectorWork.of([node] if _has_mix(node) else [], chip)
    inputs, outputs = operands.subgraph.inputs, operands.subgraph.outputs
    source, result = node.input(0), node.outputs[0]
    loads = [Stream(operands[x], x.nbytes) for x in node.operands]
    stores = [Stream(operands[y], y.nbytes) for y in outputs]
    if mutates(node) and source not in node.operands[1:]:
        loads = loads[1:]
        operands.touch(source, Access())
    elif result.nbytes < source.nbytes:  # slices of the input
        loads[:1] = [runs(operands[source], y.nbytes, *_run(y, source, node)) for y in outputs]
        operands.touch(source, Access(sum(y.nbytes for y in outputs)))
    elif result.nbytes > source.nbytes:  # inputs placed in the output; what they do not cover is filled or repeated
        parts = [x for x in node.operands if len(x.shape) == len(result.shape)] or [source]
        if sum(x.nbytes for x in parts) == result.nbytes:
            stores = [runs(operands[result], x.nbytes, *_run(x, result, node)) for x in parts]
        else:
            stores = [runs(operands[result], result.nbytes, max(_run(source, result, node)[0], 8 * BLOCK_BYTES))]
            work.add(Unit.UNARY_REPEAT, 1, result.nbytes)
    loads, stores = ([_packed(s, work) for s in side if s.nbytes] for side in (loads, stores))
    return Pipeline(max(map(stored_elements, outputs or inputs)), _merged(loads), _merged(stores), work)


def transpose(node: Node, operands: Operands, chip: Chip) -> Pipeline:
    x, y = node.input(0), node.outputs[0]
    work = VectorWork(chip.core.vector_bytes_per_cycle)
    shape, perm = _coalesced(x.shape, node.attributes["perm"])
    width, slow_path = x.dtype.bits / 8, ""
    side = 1 << max(0, math.isqrt(int(chip.core.ub_bytes / 4 / width)).bit_length() - 1)
    read, written = (0, 0) if len(shape) < 2 else (shape[-1], shape[perm[-1]])
    if read and perm[-1] == len(shape) - 1:  # the last axis stays: whole runs are gathered
        load, store = runs(operands[x], x.nbytes, x.dtype.nbytes(read)), Stream(operands[y], y.nbytes)
        if not (load.aligned or chip.library.padded_moves):  # ragged runs are turned over, moved, and turned back
            work.add(Unit.SHUFFLE_REPEAT, 2, x.nbytes)
        load = _packed(load, work)
    elif read:  # squares, or as near as the two axes allow, are turned over in UB, 16 x 16 at a time
        columns = min(read, max(side, side * side // written))
        rows = min(written, max(side, side * side // read))
        adjacent = len(shape) - perm[-1] == 2 and perm[-2] == len(shape) - 1
        load = runs(operands[x], x.nbytes, x.dtype.nbytes(columns), x.dtype.nbytes(read))
        store = runs(operands[y], y.nbytes, x.dtype.nbytes(rows), x.dtype.nbytes(written))
        load = Stream(*load[:2]) if adjacent and columns == read else load
        store = Stream(*store[:2]) if adjacent and rows == written else store
        padding = min(4, round_up(columns, 16) * round_up(rows, 16) / (columns * rows))
        unaligned = (not load.aligned) + (not store.aligned)
        passes = max(1, width / 2) + unaligned
        if chip.features.register_vector:  # it gathers 32-bit lanes, and must unpack narrower elements
            passes = 4 / width if width >= 4 else 4 + 2 * unaligned
        work.add(Unit.SHUFFLE_REPEAT, passes, x.nbytes * padding)
        # Wide elements in rows that cannot be padded are moved one at a time.
        one_by_one = (
            width >= 4
            and not chip.library.padded_moves
            and any(x.dtype.nbytes(n) % BLOCK_BYTES for n in (read, written))
        )
        work.scalar_operations += x.elements * (1 if one_by_one else 1 / 256)
        slow_path = "it moves wide elements one at a time; use fp16, or rows of whole 32-byte blocks" * one_by_one
    else:
        load, store = Stream(operands[x], x.nbytes), Stream(operands[y], y.nbytes)
    if x.layout != y.layout:
        work.add(Unit.SHUFFLE_REPEAT, 1, max(x.nbytes, y.nbytes))
    return Pipeline(
        x.elements, [load], [store], work, setup=Setup.GENERAL, least_bytes_per_core=BLOCK_BYTES, slow_path=slow_path
    )


def transdata(node: Node, operands: Operands, chip: Chip) -> Pipeline:
    """Between ND and NZ, blocks are only reordered. The channel formats also need their blocks transposed."""
    x, y = node.input(0), node.outputs[0]
    work = VectorWork(chip.core.vector_bytes_per_cycle)
    blocked = y if y.layout.format is not Format.ND else x
    tile = chip.core.ub_bytes // 6
    nbytes, width = max(x.nbytes, y.nbytes), x.dtype.bits / 8
    if blocked.layout.format is Format.FRACTAL_NZ:
        row = x.dtype.nbytes(blocked.shape[-1])
        plain_run = min(row, max(BLOCK_BYTES, tile // 16))
        blocked_run = min(max(1, tile // plain_run), round_up(blocked.shape[-2], FRACTAL)) * BLOCK_BYTES
        work.add(Unit.UNARY_REPEAT, 1, nbytes)
        work.add(Unit.SHUFFLE_REPEAT, 2 * bool(row % BLOCK_BYTES), nbytes)
    else:
        filters = blocked.layout.format is Format.FRACTAL_Z
        row = x.dtype.nbytes(math.prod(blocked.shape[1 if filters else 2 :]))
        plain_run = min(row, max(BLOCK_BYTES, tile // 16))
        blocked_run = 16 * BLOCK_BYTES if filters else tile
        passes = max(1, blocked.layout.c0 * width / BLOCK_BYTES) ** 2  # the instruction turns over 16 blocks
        if passes > 1:  # wide elements: half as many again line up ragged rows, or a ragged block of channels
            passes *= 1.5 if row % BLOCK_BYTES or blocked.shape[1] % blocked.layout.c0 else 1
        elif filters or row % BLOCK_BYTES:
            passes *= 2
        work.add(Unit.BLOCKING_REPEAT, not filters, nbytes)
        work.add(Unit.SHUFFLE_REPEAT, passes - (not filters), nbytes)
        if filters and chip.library.scalar_filter_offsets:
            work.scalar_operations += ROUND_TRIP_OPERATIONS * stored_elements(blocked) / FRACTAL

    def stream(tensor: Tensor) -> Stream:
        if tensor.layout.format is not Format.ND:
            return runs(operands[tensor], tensor.nbytes, blocked_run)
        return runs(operands[tensor], tensor.nbytes, tensor.nbytes if plain_run == row else plain_run, row)

    items = stored_elements(blocked)
    if blocked.layout.groups > 1 and not chip.features.register_vector:  # zeroed first, then filled by one core
        work.scalar_operations = 4 * blocked.shape[0] * math.prod(blocked.shape[2:])
        slow = "one core packs a grouped filter; a constant one is packed when the model is compiled"
        return Pipeline(items, [stream(x)], [stream(y)], work, together=items, setup=Setup.GROUPED, slow_path=slow)
    setup = Setup.GENERAL if blocked.layout.format is Format.FRACTAL_NZ else Setup.TILED
    least = 4096 if work.scalar_operations else 16384
    least = least if chip.library.small_conversions else 512
    return Pipeline(items, [stream(x)], [stream(y)], work, setup=setup, least_bytes_per_core=least)


def _has_mix(node: Node) -> bool:
    mix = OPS[node.op].mix_for(node.attributes)
    return mix != type(mix)()


def _run(part: Tensor, whole: Tensor, node: Node) -> tuple[int, int]:
    """Bytes in each contiguous run that `part` makes inside `whole`, and between their starts."""
    steps = node.attributes.get("steps") or (1,)
    run = stride = part.layout.c0 if steps[-1] != 1 and part.layout.c0 else 1
    if steps[-1] == 1:
        for size, full in zip(reversed(part.storage_shape), reversed(whole.storage_shape)):
            run, stride = run * size, stride * full
            if size != full:
                break
    nbytes = part.dtype.nbytes(run)
    return nbytes, nbytes if nbytes % BLOCK_BYTES else part.dtype.nbytes(stride)


def _packed(stream: Stream, work: VectorWork) -> Stream:
    """Short runs that are not whole blocks are moved with their neighbours, and packed or spread in UB."""
    if stream.aligned or stream.run_bytes >= SHORT_RUN_BYTES:
        return stream
    work.add(Unit.SHUFFLE_REPEAT, 1, stream.nbytes)
    return Stream(stream.operand, stream.nbytes)


def _merged(streams: list[Stream]) -> list[Stream]:
    totals: dict[Stream, int] = {}
    for stream in streams:
        key = stream._replace(nbytes=0)
        totals[key] = totals.get(key, 0) + stream.nbytes
    return [key._replace(nbytes=nbytes) for key, nbytes in totals.items()]


def _coalesced(shape: Shape, perm: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """The same transpose without axes of one, and with axes that stay neighbours merged."""
    kept = [axis for axis in range(len(shape)) if shape[axis] > 1]
    groups: list[list[int]] = []
    for axis in (kept.index(axis) for axis in perm if shape[axis] > 1):
        if groups and groups[-1][-1] == axis - 1:
            groups[-1].append(axis)
        else:
            groups.append([axis])
    in_order = sorted(groups)
    return [math.prod(shape[kept[axis]] for axis in group) for group in in_order], [*map(in_order.index, groups)]


PIPELINES: dict[Family, Callable[[Node, Operands, Chip], Pipeline]] = {
    Family.COPY: copy,
    Family.TRANSPOSE: transpose,
    Family.TRANSDATA: transdata,
    Family.GATHER: gather,
    Family.SCATTER: scatter,
}
