"""Vector kernels that work token by token: expert routing, the split into heads, cache writes and a convolution."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from compiler.ir import Node, Tensor, round_up
from compiler.ir.program import Access, Unit
from compiler.kernels.emit import Operands
from compiler.kernels.sort import PAIR_BYTES, SORTED_BLOCK
from compiler.kernels.streaming import Pipeline, Setup, Stream, runs
from compiler.kernels.vector_work import ROUND_TRIP_OPERATIONS, VectorWork
from compiler.ops.sharing import mutates
from compiler.target import Chip

WIDE_BYTES = 4
FETCH_OPERATIONS = 6 * ROUND_TRIP_OPERATIONS
"""The scalar unit reads a row's place and its share from global memory, each in turn, before it fetches the row."""


def _whole(operands: Operands, tensors: Iterable[Tensor]) -> list[Stream]:
    return [Stream(operands[x], x.nbytes) for x in dict.fromkeys(tensors) if x.nbytes]


def _by_rows(pipeline: Pipeline, rows: int, chip: Chip) -> Pipeline:
    """A row is worth a core, however short. Tiles take whole rows, or parts of one where it is too long for UB."""
    pipeline = replace(pipeline, least_bytes_per_core=1, setup=Setup.TILED)
    whole = replace(pipeline, items=rows)
    return whole if whole.capacity(chip) else replace(pipeline, together=pipeline.items // rows)


def _add_sort(work: VectorWork, rows: int, length: int) -> None:
    """Blocks are sorted, then merged four at a time."""
    passes = 1 + math.ceil(math.log(max(1, length / SORTED_BLOCK), 4))
    work.add(Unit.SORT_REPEAT, passes, WIDE_BYTES * rows * round_up(length, SORTED_BLOCK))


def gating(node: Node, operands: Operands, chip: Chip) -> Pipeline:
    (tokens, experts), k, groups = node.input(0).shape, node.attributes["k"], node.attributes["groups"]
    nbytes = WIDE_BYTES * tokens * round_up(experts, SORTED_BLOCK)
    work = VectorWork(chip.core.vector_bytes_per_cycle, temporary_bytes=4 * nbytes)
    work.add(Unit.UNARY_REPEAT, 4, nbytes)
    work.add(Unit.EXP_REPEAT, 2, nbytes)
    work.add(Unit.REDUCE_REPEAT, 2, tokens * work.repeat_bytes)
    _add_sort(work, tokens, experts)
    if groups > 1:  # each row ranks its groups, and reads which were kept
        _add_sort(work, tokens, groups)
        work.add_per_row(tokens, work.instructions, node.attributes["kept_groups"] * ROUND_TRIP_OPERATIONS)
    work.add(Unit.SHUFFLE_REPEAT, 2, PAIR_BYTES * tokens * k)
    work.add_per_row(tokens, 2 + (experts > SORTED_BLOCK), 0)
    loads, stores = _whole(operands, node.operands[:1]), _whole(operands, operands.subgraph.outputs)
    resident = _whole(operands, node.operands[1:])
    return _by_rows(Pipeline(tokens * experts, loads, stores, work, resident), tokens, chip)


def route(node: Node, operands: Operands, chip: Chip) -> Pipeline:
    """The slots are sorted by expert, and each token's row is stored at each of its places on this chip.

    A quantisation that follows is done once for each token, before the copies.
    """
    x, last, slots = node.input(0), operands.subgraph.nodes[-1], node.input(1).elements
    rows = last.outputs[0]
    local = node.attributes["count"] / (node.attributes["experts"] or node.attributes["count"])
    filled = 1 if node.attributes.get("rows") else local
    work = VectorWork(chip.core.vector_bytes_per_cycle)
    _add_sort(work, 2, slots)  # by expert, and again to invert the order
    work.add_per_row(slots, 0, 2 + local * ROUND_TRIP_OPERATIONS)
    if last is not node:
        work.add(Unit.UNARY_REPEAT, 5, WIDE_BYTES * x.elements)
        work.add_per_row(x.shape[0], 2, ROUND_TRIP_OPERATIONS)
    stores = _whole(operands, (y for y in operands.subgraph.outputs if y is not rows))
    if rows in operands.index:
        written = math.ceil(rows.nbytes * filled)
        operands.touch(rows, Access(written_bytes=written))
        stores.append(runs(operands[rows], written, rows.dtype.nbytes(x.shape[1])))
    return _by_rows(Pipeline(x.elements, _whole(operands, node.operands), stores, work), x.shape[0], chip)


def unpermute(node: Node, operands: Operands, chip: Chip) -> Pipeline:
    """A token's rows are fetched one by one, widened, scaled and added."""
    rows, result, slots = node.input(0), node.outputs[0], node.input(1).elements
    fetched, hidden = slots * node.attributes["local_share"], rows.shape[1]
    nbytes = min(rows.nbytes, rows.dtype.nbytes(math.ceil(fetched * hidden)))
    operands.touch(rows, Access(nbytes))
    work = VectorWork(chip.core.vector_bytes_per_cycle, temporary_bytes=2 * WIDE_BYTES * result.elements)
    work.add(Unit.UNARY_REPEAT, 1 + (rows.dtype.bits < 32), WIDE_BYTES * fetched * hidden)
    work.add(Unit.BINARY_REPEAT, 1, WIDE_BYTES * fetched * hidden)
    work.add(Unit.BINARY_REPEAT, 2 * len(node.inputs[3:]), WIDE_BYTES * result.elements)
    work.add_per_row(fetched, 3, FETCH_OPERATIONS)
    loads = [runs(operands[rows], nbytes, rows.dtype.nbytes(hidden))] if nbytes else []
    loads += _whole(operands, node.operands[1:])
    pipeline = Pipeline(result.elements, loads, _whole(operands, [result]), work)
    return _by_rows(pipeline, result.shape[0], chip)


def unpermute_gradient(node: Node, operands: Operands, chip: Chip) -> Pipeline:
    """A token's gradient goes to each of its rows. With shares it is scaled, and the rows are read too."""
    dy, rows, weighed = node.input(0), node.outputs[0], len(node.operands) > 2
    work = VectorWork(chip.core.vector_bytes_per_cycle, temporary_bytes=2 * WIDE_BYTES * dy.elements)
    work.add(Unit.UNARY_REPEAT, 1 + 2 * weighed, WIDE_BYTES * rows.elements)
    work.add(Unit.BINARY_REPEAT, 2 * weighed, WIDE_BYTES * rows.elements)
    work.add_per_row(rows.shape[0], 3, FETCH_OPERATIONS)
    stores = [runs(operands[rows], rows.nbytes, rows.dtype.nbytes(rows.shape[1]))]
    stores += _whole(operands, (y for y in operands.subgraph.outputs if y is not rows))
    return _by_rows(Pipeline(dy.elements, _whole(operands, node.operands), stores, work), dy.shape[0], chip)


def split_heads(node: Node, operands: Operands, chip: Chip) -> Pipeline:
    qkv, (q, k, _), normed = node.input(0), node.outputs, len(node.operands) > 3
    heads, nbytes = (q.elements + k.elements) // q.shape[2], WIDE_BYTES * (q.elements + k.elements)
    work = VectorWork(chip.core.vector_bytes_per_cycle, temporary_bytes=2 * nbytes)
    work.add(Unit.UNARY_REPEAT, 2, nbytes)
    work.add(Unit.BINARY_REPEAT, 3 * normed, nbytes)
    work.add(Unit.REDUCE_REPEAT, normed, heads * work.repeat_bytes)
    work.add(Unit.UNARY_REPEAT, 1, nbytes * node.input(1).shape[1] / q.shape[2])
    work.add(Unit.BINARY_REPEAT, 3, nbytes * node.input(1).shape[1] / q.shape[2])
    loads, stores = _whole(operands, node.operands[:3]), _whole(operands, operands.subgraph.outputs)
    pipeline = Pipeline(qkv.elements, loads, stores, work, _whole(operands, node.operands[3:]))
    return _by_rows(pipeline, qkv.shape[0], chip)


def cache_write(operands: Operands, chip: Chip) -> Pipeline:
    """Two caches are written at the same places. MLA's kernel normalises and turns the rows on their way."""
    nodes, inputs = operands.subgraph.nodes, operands.subgraph.inputs
    writes = [node for node in nodes if mutates(node)]
    work, stores = VectorWork.of([node for node in nodes if not mutates(node)], chip), []
    for node in writes:
        places, rows, cache = node.input(1).elements, node.input(2), node.outputs[0]
        operands.touch(node.input(0), Access())
        operands.touch(cache, Access(written_bytes=min(rows.nbytes, cache.nbytes)))
        run = rows.dtype.nbytes(math.prod(cache.shape[node.attributes["axis"] + 1 :]))
        stores.append(runs(operands[cache], rows.nbytes, run))
        work.scalar_operations += 2 * rows.nbytes / run
    stores += _whole(operands, (y for y in operands.subgraph.outputs if y.producer not in writes))
    loads = _whole(operands, (x for x in inputs if all(x is not node.input(0) for node in writes)))
    return _by_rows(Pipeline(rows.elements, loads, stores, work), places, chip)


def causal_conv(node: Node, operands: Operands, chip: Chip) -> Pipeline:
    """Cores take strips of the channels, so each reads only its part of the weights."""
    x, width = node.input(1), node.input(2).shape[1]
    nbytes = WIDE_BYTES * x.elements
    work = VectorWork(chip.core.vector_bytes_per_cycle, temporary_bytes=2 * nbytes)
    work.add(Unit.UNARY_REPEAT, 2, nbytes)
    work.add(Unit.BINARY_REPEAT, width, nbytes)
    if node.attributes["activation"]:
        work.add(Unit.UNARY_REPEAT, 2, nbytes)
        work.add(Unit.EXP_REPEAT, 2, nbytes)
    return Pipeline(
        x.elements,
        _whole(operands, node.operands),
        _whole(operands, operands.subgraph.outputs),
        work,
        setup=Setup.TILED,
    )


PIPELINES: dict[str, Callable[[Node, Operands, Chip], Pipeline]] = {
    "MoeGating": gating,
    "MoeRoute": route,
    "MoeUnpermute": unpermute,
    "MoeUnpermuteGrad": unpermute_gradient,
    "SplitNormRotary": split_heads,
    "CausalConv": causal_conv,
}
