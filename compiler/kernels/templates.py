"""The fixed templates: a subgraph's main node picks, in `EMITTERS`, the emitter that writes its tile program."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

from compiler.ir import Node, ceil_div
from compiler.ir.program import Access, Blocks, Compute, Engine, Phase, Pipe, TileProgram
from compiler.kernels import aicpu, movement, sort, tokens, vector
from compiler.kernels.cube import delta_rule, product
from compiler.kernels.cube.attention import AttentionEmitter, IndexerEmitter
from compiler.kernels.cube.attention_gradient import AttentionGradientEmitter
from compiler.kernels.cube.emitter import ProductEmitter
from compiler.kernels.cube.recurrent import RecurrentEmitter
from compiler.kernels.cube.shapes import CUBE_FAMILIES, cube_dtype, useful_macs
from compiler.kernels.emit import Operands
from compiler.kernels.engines import engine_type
from compiler.kernels.fusion import PRODUCT_FAMILIES, main_node
from compiler.kernels.kernel import Kernel, Subgraph
from compiler.kernels.streaming import Pipeline, Stream
from compiler.kernels.vector_work import VectorWork
from compiler.ops import OPS, Family
from compiler.target import Chip

Emitted = tuple[Phase, str]
"""A tile program's one phase, and its tiling in words."""
Emitter = Callable[[Node, Operands, Chip], Emitted]

_FAMILY_NAMES = {
    Family.MATMUL: "matmul",
    Family.CONV: "conv",
    Family.ATTENTION: "attention",
    Family.ELEMENTWISE: "elementwise",
    Family.POOL: "pooling",
    Family.REDUCE: "reduction",
    Family.NORM: "reduction",
    Family.TRANSPOSE: "layout",
    Family.TRANSDATA: "layout",
    Family.COPY: "layout",
    Family.GATHER: "gather",
    Family.SCATTER: "gather",
    Family.SORT: "topk",
    Family.ROUTING: "moe",
    Family.SEQUENCE: "sequence",
    Family.RECURRENT: "sequence",
}


class CoreCounts(NamedTuple):
    cube: int
    vector: int


def engine_of(node: Node, chip: Chip) -> Engine:
    """The engine that would run this node alone."""
    family = OPS[node.op].family
    if aicpu.aicpu_reason(node, chip):
        return Engine.AI_CPU
    if family in PRODUCT_FAMILIES or not chip.cores.split:
        return Engine.AI_CORE
    return Engine.MIX if family in CUBE_FAMILIES or node.op in delta_rule.OPS else Engine.AI_VECTOR_CORE


def cann_type(node: Node) -> str:
    if node.op == "MatMul" and len(node.input(1).shape) > 2:
        return "BatchMatMulV2"
    return OPS[node.op].cann_type or node.op


def from_template(subgraph: Subgraph, chip: Chip) -> Kernel:
    """For static shapes. Raises `ChipError` if no tile fits."""
    main, operands = main_node(subgraph), Operands(subgraph)
    if own := OPS[main.op].lower:
        return cast(Kernel, own(subgraph, chip))
    phase, tiling = _emit(main, operands, chip)
    on_cube = phase.engine is not Engine.AI_CPU and OPS[main.op].family in CUBE_FAMILIES
    dtype = cube_dtype(main) if on_cube else (main.operands or main.outputs)[0].dtype
    return Kernel(
        type=engine_type(subgraph.nodes) or cann_type(main),
        ops=tuple(cann_type(node) for node in subgraph.nodes),
        family="aicpu" if phase.engine is Engine.AI_CPU else _FAMILY_NAMES.get(OPS[main.op].family, "layout"),
        dtype=dtype.value,
        program=TileProgram((phase,), operands.accesses),
        tiling=tiling,
        macs=useful_macs(main) if on_cube else 0,
        cube_macs_per_step=chip.macs_per_step(dtype, main.attributes.get("hf32", False)) if on_cube else 0,
        workspace_bytes=operands.workspace_bytes,
    )


def _emit(main: Node, operands: Operands, chip: Chip) -> Emitted:
    if aicpu.aicpu_reason(main, chip):
        return aicpu.emit(main, operands), ""
    family = OPS[main.op].family
    data = [] if family is Family.COPY else main.operands[:1]
    if any(not x.elements for x in (*data, *main.outputs[:1])):
        return _fill(operands, chip, most_cores(operands.subgraph, chip).vector), "empty"
    emitter = EMITTERS.get(main.op) or EMITTERS.get(family, _pointwise)
    return emitter(main, operands, chip)


def _on_vector_cores(make: Callable[[Node, Operands, Chip], Pipeline]) -> Emitter:
    return lambda main, operands, chip: make(main, operands, chip).emit(
        chip, most_cores(operands.subgraph, chip).vector
    )


def _pointwise(main: Node, operands: Operands, chip: Chip) -> Emitted:
    return vector.pipeline(operands, chip).emit(chip, most_cores(operands.subgraph, chip).vector)


def _product(main: Node, operands: Operands, chip: Chip) -> Emitted:
    subgraph = operands.subgraph
    cores = most_cores(subgraph, chip).cube
    shape = product.of_conv(main, chip) if OPS[main.op].family is Family.CONV else product.of_matmul(main, chip)
    shape = _with_pool_halo(shape, main, subgraph, cores)
    emitter = ProductEmitter(main, [node for node in subgraph.nodes if node is not main], shape, operands, chip, cores)
    return emitter.emit(), str(emitter.tiling)


def _attention(main: Node, operands: Operands, chip: Chip) -> Emitted:
    if not all(x.elements for x in main.operands):
        return _pointwise(main, operands, chip)
    kind = {"SparseIndexer": IndexerEmitter, "FlashAttentionGrad": AttentionGradientEmitter}.get(
        main.op, AttentionEmitter
    )
    emitter = kind(main, operands, chip, most_cores(operands.subgraph, chip).cube)
    return emitter.emit(), str(emitter)


def _recurrent(main: Node, operands: Operands, chip: Chip) -> Emitted:
    return RecurrentEmitter(main, operands, chip, most_cores(operands.subgraph, chip).cube).emit()


def _delta_rule(main: Node, operands: Operands, chip: Chip) -> Emitted:
    return delta_rule.emit(main, operands, chip, most_cores(operands.subgraph, chip).cube)


def _scatter(main: Node, operands: Operands, chip: Chip) -> Pipeline:
    """Engines write a layer's caches in one kernel of their own."""
    if engine_type(operands.subgraph.nodes):
        return tokens.cache_write(operands, chip)
    return movement.PIPELINES[Family.SCATTER](main, operands, chip)


EMITTERS: dict[str | Family, Emitter] = {
    **{key: _on_vector_cores(make) for key, make in movement.PIPELINES.items()},
    **{key: _on_vector_cores(make) for key, make in tokens.PIPELINES.items()},
    **dict.fromkeys(PRODUCT_FAMILIES, _product),
    Family.ATTENTION: _attention,
    Family.RECURRENT: _recurrent,
    Family.SCATTER: _on_vector_cores(_scatter),
    Family.SORT: _on_vector_cores(sort.pipeline),
    **dict.fromkeys(delta_rule.OPS, _delta_rule),
}
"""By op, or else by family. An op with neither streams through the Vector unit."""


def most_cores(subgraph: Subgraph, chip: Chip) -> CoreCounts:
    """The cores that it may take."""
    limits = [node.core_limit for node in subgraph.nodes if node.core_limit]
    cubes = min(chip.cores.cube, subgraph.cores or chip.cores.cube, *(cube for cube, _ in limits))
    vectors = min(chip.vector_cores, subgraph.cores or chip.vector_cores, *(vector for _, vector in limits))
    return CoreCounts(cubes, vectors)


def _with_pool_halo(shape: product.Product, conv: Node, subgraph: Subgraph, cores: int) -> product.Product:
    """Where two cores' shares of an image meet, both convolve the rows that a pool's windows overlap."""
    for pool in (node for node in subgraph.nodes if OPS[node.op].family is Family.POOL):
        overlap = pool.attributes["kernel"][0] - (pool.attributes["strides"] or (1,))[0]
        seams = min(ceil_div(cores, shape.batch), pool.outputs[0].shape[2]) - 1
        shape = replace(shape, m=shape.m + max(0, overlap) * seams * shape.m // conv.outputs[0].shape[2])
    return shape


def _fill(operands: Operands, chip: Chip, cores: int) -> Phase:
    """An op over no elements reads nothing, and writes its identity into whatever outputs it has."""
    for x in operands.subgraph.inputs:
        operands.touch(x, Access())
    work = VectorWork(chip.core.vector_bytes_per_cycle)
    if stores := [Stream(operands[y], y.nbytes) for y in operands.subgraph.outputs if y.nbytes]:
        return Pipeline(sum(stream.nbytes for stream in stores), (), stores, work).emit(chip, cores)[0]
    engine = Engine.AI_VECTOR_CORE if chip.cores.split else Engine.AI_CORE
    return Phase(engine, (), (Blocks(1, (Compute(Pipe.SCALAR, work.scalar(1)),)),))
