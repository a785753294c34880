"""From a subgraph to a kernel: pick the family, and reuse the kernel of an equal subgraph."""

from collections.abc import Hashable
from dataclasses import replace
from typing import cast

from msgspec import structs

from compiler.errors import ChipError, PlanError
from compiler.ir import Node, Symbolic, Tensor, ceil_div
from compiler.ir.dims import bind, symbols_in
from compiler.kernels import aicpu, movement, sort, vector
from compiler.kernels.chaining import BAND_SHARE_OF_L1, chained, find_links
from compiler.kernels.cube import product
from compiler.kernels.cube.attention import AttentionEmitter
from compiler.kernels.cube.emitter import ProductEmitter
from compiler.kernels.cube.shapes import cube_dtype, useful_macs
from compiler.kernels.emit import Operands
from compiler.kernels.folding import LAYOUT_FAMILIES, NoRoom, find_fold, folded
from compiler.kernels.fusion import PRODUCT_FAMILIES, main_node, structural_refusal, tile_refusal
from compiler.kernels.kernel import Kernel, Subgraph
from compiler.kernels.program import Access, Blocks, Compute, Engine, Phase, Pipe, TileProgram
from compiler.kernels.stages import Group, Refusal, Stages, is_view, part_of, stages_of
from compiler.kernels.staging import require_memory, staged
from compiler.kernels.streaming import Pipeline, Stream
from compiler.kernels.vector_work import VectorWork
from compiler.ops import OPS, Family
from compiler.target import Chip

SCRATCH_SHARE_OF_UB = 0.3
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
        self._groups: dict[Hashable, Kernel] = {}
        self._staged: dict[Hashable, Kernel] = {}
        self._smaller: dict[str, Lowering] = {}

    def refusal(self, subgraph: Subgraph) -> str | None:
        """Why no fixed template makes these nodes one kernel, or None if one does."""
        if reason := structural_refusal(subgraph, self.chip):
            return reason
        try:
            self._cached(subgraph)
        except ChipError as error:
            return str(error).removesuffix(".")
        return None

    def lower(self, subgraph: Subgraph) -> Kernel:
        try:
            if stages := stages_of(subgraph):
                return self._lower_stages(subgraph, stages)
            if reason := structural_refusal(subgraph, self.chip):
                raise Refusal(reason)
            return self._cached(subgraph)
        except Refusal as refusal:
            raise PlanError(f"The nodes {list(subgraph.nodes)} cannot be one kernel: {refusal}.") from None
        except ChipError as error:
            raise ChipError(f"For node {main_node(subgraph)}, {error} Raise it with --set.") from None

    def lower_group(self, subgraph: Subgraph) -> Kernel:
        """Nodes that share their tiles: a template, with layout changes folded in and products chained in L1.

        Raises `Refusal` if they cannot; a single node that fits no tile raises `ChipError`.
        """
        if len(subgraph.nodes) == 1:
            return self._cached(subgraph)
        key = signature(subgraph)
        if key not in self._groups:
            try:
                self._groups[key] = _with_ops(self._group(subgraph), subgraph)
            except ChipError as error:
                raise Refusal(str(error).removesuffix(".")) from None
        return self._groups[key]

    def _group(self, subgraph: Subgraph) -> Kernel:
        if not all(node.outputs[0].elements for node in subgraph.nodes):
            raise Refusal("one of its results is empty")
        require_memory(subgraph)
        if fold := find_fold(subgraph):
            alone = self._cached(part_of(subgraph, [fold.node]))
            try:
                return _compound(folded(subgraph, fold, self._on_cores(fold.rest), alone, self.chip))
            except NoRoom:
                rest = self._with_less("ub_bytes", 1 - SCRATCH_SHARE_OF_UB)._on_cores(fold.rest)
                return _compound(folded(subgraph, fold, rest, alone, self.chip))
        if node := next((node for node in subgraph.nodes if OPS[node.op].family in LAYOUT_FAMILIES), None):
            raise Refusal(f"'{node.name}' can fold into the kernel before it or the one after it, but not both")
        for part in (links := find_links(subgraph)) or [subgraph]:
            if reason := structural_refusal(part, self.chip) or tile_refusal(part, self.chip):
                raise Refusal(reason)
            if links and engine_of(main_node(part), self.chip) is not Engine.AI_CORE:
                raise Refusal(f"on {self.chip.name} no path leads from '{main_node(part).name}' to L1")
        if not links:
            return self._cached(subgraph)
        beside_bands = self._with_less("l1_bytes", 1 - BAND_SHARE_OF_L1)._cached
        return _compound(chained(subgraph, links, self.chip, _core_limits(subgraph, self.chip)[0], beside_bands))

    def _on_cores(self, subgraph: Subgraph) -> Kernel:
        kernel = self.lower_group(subgraph)
        if kernel.engine is Engine.AI_CPU:
            raise Refusal(f"'{subgraph.nodes[0].name}' runs on the AICPU")
        return kernel

    def _with_less(self, key: str, share: float) -> "Lowering":
        """For the same chip, but with only this share of one buffer."""
        if key not in self._smaller:
            core = structs.replace(self.chip.core, **{key: max(1, int(getattr(self.chip.core, key) * share))})
            self._smaller[key] = Lowering(structs.replace(self.chip, core=core))
        return self._smaller[key]

    def _lower_stages(self, subgraph: Subgraph, stages: Stages) -> Kernel:
        key = signature(subgraph), stages
        if key not in self._staged:
            try:
                kernel = self._in_stages(subgraph, stages)
            except Refusal:  # the stages were chosen for larger shapes; each node in turn is always sound
                nodes = enumerate(subgraph.nodes)
                kernel = self._in_stages(subgraph, tuple((Group((at,)),) for at, node in nodes if not is_view(node)))
            self._staged[key] = _with_ops(kernel, subgraph)
        return self._staged[key]

    def _in_stages(self, subgraph: Subgraph, stages: Stages) -> Kernel:
        if len(stages) == 1 and [len(group.members) for group in stages[0]] == [len(subgraph.nodes)]:
            return self.lower_group(replace(subgraph, cores=stages[0][0].cores))
        parts = [
            [part_of(subgraph, [subgraph.nodes[at] for at in group.members], group.cores) for group in stage]
            for stage in stages
        ]
        lowered = [[(part, self.lower_group(part)) for part in stage] for stage in parts]
        return _compound(staged(subgraph, lowered, self.chip))

    def _cached(self, subgraph: Subgraph) -> Kernel:
        key = signature(subgraph)
        if key not in self._kernels:
            self._kernels[key] = _lower(_at_bound(subgraph) if _is_symbolic(subgraph) else subgraph, self.chip)
        return self._kernels[key]


def _compound(kernel: Kernel) -> Kernel:
    """CANN has no such kernel, so no measurement of its main op's family validates it."""
    return structs.replace(kernel, family="compound")


def _with_ops(kernel: Kernel, subgraph: Subgraph) -> Kernel:
    return structs.replace(kernel, ops=tuple(cann_type(node) for node in subgraph.nodes))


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


def _is_symbolic(subgraph: Subgraph) -> bool:
    tensors = (*subgraph.inputs, *(y for node in subgraph.nodes for y in node.outputs))
    in_shapes = any(isinstance(dim, Symbolic) for x in tensors for dim in x.shape)
    return in_shapes or bool(symbols_in([node.attributes for node in subgraph.nodes if node.attributes]))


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
    if own := OPS[main.op].lower:
        return cast(Kernel, own(subgraph, chip))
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
    cubes, vectors = _core_limits(subgraph, chip)
    if any(not x.elements for x in (*main.operands[: 1 if family is not Family.COPY else 0], *main.outputs[:1])):
        return _fill(operands, chip, vectors), "empty"
    if family in PRODUCT_FAMILIES:
        shape = product.of_conv(main, chip) if family is Family.CONV else product.of_matmul(main, chip)
        shape = _with_pool_halo(shape, main, subgraph, cubes)
        emitter = ProductEmitter(main, [n for n in subgraph.nodes if n is not main], shape, operands, chip, cubes)
        return emitter.emit(), str(emitter.tiling)
    if family is Family.ATTENTION and all(x.elements for x in main.operands):
        attention = AttentionEmitter(main, operands, chip, cubes)
        return attention.emit(), str(attention)
    if family in movement.PIPELINES:
        return movement.PIPELINES[family](main, operands, chip).emit(chip, vectors)
    pipeline = sort.pipeline(main, operands, chip) if family is Family.SORT else vector.pipeline(operands, chip)
    return pipeline.emit(chip, vectors)


def _core_limits(subgraph: Subgraph, chip: Chip) -> tuple[int, int]:
    limits = [node.core_limit for node in subgraph.nodes if node.core_limit]
    cubes = min(chip.cores.cube, subgraph.cores or chip.cores.cube, *(cube for cube, _ in limits))
    return cubes, min(chip.vector_cores, subgraph.cores or chip.vector_cores, *(vector for _, vector in limits))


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
