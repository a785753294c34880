"""From a subgraph to a kernel: pick the family, and reuse the kernel of an equal subgraph."""

from collections.abc import Hashable
from dataclasses import replace

from compiler.errors import ChipError, PlanError
from compiler.ir import Node, Tensor
from compiler.ir.dims import bind, symbols_in
from compiler.kernels import aicpu, movement, sort, vector
from compiler.kernels.cube import product
from compiler.kernels.cube.attention import AttentionEmitter
from compiler.kernels.cube.emitter import ProductEmitter
from compiler.kernels.cube.shapes import cube_dtype, useful_macs
from compiler.kernels.emit import Operands
from compiler.kernels.fusion import PRODUCT_FAMILIES, main_node, structural_refusal
from compiler.kernels.kernel import Kernel, Subgraph
from compiler.kernels.program import Access, Blocks, Compute, Engine, Phase, Pipe, TileProgram
from compiler.kernels.streaming import Pipeline, Stream
from compiler.kernels.vector_work import VectorWork
from compiler.ops import OPS, Family
from compiler.target import Chip

FAMILY_NAMES = {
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
}


def engine_of(node: Node, chip: Chip) -> Engine:
    """The engine that would run this node alone."""
    family = OPS[node.op].family
    if aicpu.aicpu_reason(node, chip):
        return Engine.AI_CPU
    if family in PRODUCT_FAMILIES or not chip.cores.split:
        return Engine.AI_CORE
    return Engine.MIX if family is Family.ATTENTION else Engine.AI_VECTOR_CORE


def cann_type(node: Node) -> str:
    if OPS[node.op].family is Family.MATMUL and node.op == "MatMul" and len(node.input(1).shape) > 2:
        return "BatchMatMulV2"
    return OPS[node.op].cann_type or node.op


class Lowering:
    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self._kernels: dict[Hashable, Kernel] = {}

    def refusal(self, subgraph: Subgraph) -> str | None:
        """Why these nodes cannot be one kernel, or None if they can."""
        if reason := structural_refusal(subgraph, self.chip):
            return reason
        try:
            self._cached(subgraph)
        except ChipError as error:
            return str(error).removesuffix(".")
        return None

    def lower(self, subgraph: Subgraph) -> Kernel:
        if reason := structural_refusal(subgraph, self.chip):
            raise PlanError(f"The nodes {list(subgraph.nodes)} cannot be one kernel: {reason}.")
        try:
            return self._cached(subgraph)
        except ChipError as error:
            raise ChipError(f"For node {main_node(subgraph)}, {error} Raise it with --set.") from None

    def _cached(self, subgraph: Subgraph) -> Kernel:
        key = signature(subgraph)
        if key not in self._kernels:
            self._kernels[key] = _lower(_at_bound(subgraph) if symbols_in(key) else subgraph, self.chip)
        return self._kernels[key]


def signature(subgraph: Subgraph) -> Hashable:
    """Equal for subgraphs that differ only in names and values."""
    number = {x: index for index, x in enumerate(subgraph.inputs)}
    parts: list[Hashable] = [(x.dtype, x.shape, x.layout, x.constant is None) for x in subgraph.inputs]
    for node in subgraph.nodes:
        inputs = tuple(x and number[x] for x in node.inputs)
        parts.append((node.op, tuple(node.attributes.items()), inputs, node.core_limit))
        for y in node.outputs:
            number[y] = len(number)
            parts.append((y.dtype, y.shape, y.layout))
    return (*parts, tuple(number[y] for y in subgraph.outputs), subgraph.cores)


def _at_bound(subgraph: Subgraph) -> Subgraph:
    """A copy in which every symbol has its upper bound."""
    twins = {
        x: Tensor(x.name, x.dtype, bind(x.shape, {}), x.layout, x.constant)
        for node in subgraph.nodes
        for x in (*node.operands, *node.outputs)
    }
    nodes = tuple(
        replace(
            node,
            inputs=[x and twins[x] for x in node.inputs],
            outputs=[twins[y] for y in node.outputs],
            attributes=bind(node.attributes, {}),
        )
        for node in subgraph.nodes
    )
    inputs, outputs = (tuple(twins[x] for x in side) for side in (subgraph.inputs, subgraph.outputs))
    return replace(subgraph, nodes=nodes, inputs=inputs, outputs=outputs)


def _lower(subgraph: Subgraph, chip: Chip) -> Kernel:
    main, operands = main_node(subgraph), Operands(subgraph)
    phase, tiling = _emit(main, operands, chip)
    on_cube = phase.engine is not Engine.AI_CPU and OPS[main.op].family in (*PRODUCT_FAMILIES, Family.ATTENTION)
    dtype = cube_dtype(main) if on_cube else (main.operands or main.outputs)[0].dtype
    return Kernel(
        type=cann_type(main),
        ops=tuple(cann_type(node) for node in subgraph.nodes),
        family="aicpu" if phase.engine is Engine.AI_CPU else FAMILY_NAMES.get(OPS[main.op].family, "layout"),
        dtype=dtype.value,
        program=TileProgram((phase,), operands.accesses),
        tiling=tiling,
        macs=useful_macs(main) if on_cube else 0,
        cube_macs_per_step=256 * chip.depth(dtype, main.attributes.get("hf32", False)) if on_cube else 0,
        workspace_bytes=operands.workspace_bytes,
    )


def _emit(main: Node, operands: Operands, chip: Chip) -> tuple[Phase, str]:
    subgraph, family = operands.subgraph, OPS[main.op].family
    if aicpu.aicpu_reason(main, chip):
        return aicpu.emit(main, operands), ""
    limits = [node.core_limit for node in subgraph.nodes if node.core_limit]
    cubes = min(chip.cores.cube, subgraph.cores or chip.cores.cube, *(cube for cube, _ in limits))
    vectors = min(chip.vector_cores, subgraph.cores or chip.vector_cores, *(vector for _, vector in limits))
    if any(not x.elements for x in (*main.operands[: 1 if family is not Family.COPY else 0], *main.outputs[:1])):
        return _fill(operands, chip, vectors), "empty"
    if family in PRODUCT_FAMILIES:
        shape = product.of_conv(main, chip) if family is Family.CONV else product.of_matmul(main, chip)
        emitter = ProductEmitter(main, [n for n in subgraph.nodes if n is not main], shape, operands, chip, cubes)
        return emitter.emit(), str(emitter.tiling)
    if family is Family.ATTENTION and all(x.elements for x in main.operands):
        attention = AttentionEmitter(main, operands, chip, cubes)
        return attention.emit(), str(attention)
    if family in movement.PIPELINES:
        return movement.PIPELINES[family](main, operands, chip).emit(chip, vectors)
    pipeline = sort.pipeline(main, operands, chip) if family is Family.SORT else vector.pipeline(operands, chip)
    return pipeline.emit(chip, vectors)


def _fill(operands: Operands, chip: Chip, cores: int) -> Phase:
    """An op over no elements reads nothing, and writes its identity into whatever outputs it has."""
    for x in operands.subgraph.inputs:
        operands.touch(x, Access())
    work = VectorWork(chip.core.vector_bytes_per_cycle)
    if stores := [Stream(operands[y], y.nbytes) for y in operands.subgraph.outputs if y.nbytes]:
        return Pipeline(sum(stream.nbytes for stream in stores), (), stores, work).emit(chip, cores)[0]
    engine = Engine.AI_VECTOR_CORE if chip.cores.split else Engine.AI_CORE
    return Phase(engine, (), (Blocks(1, (Compute(Pipe.SCALAR, work.scalar(1)),)),))
