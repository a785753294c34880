"""Products in a row that pass their results on in L1.

Each core takes a band of rows through the whole chain, so it needs no barrier, but it reads all of every weight.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace as replace_field
from functools import partial
from itertools import pairwise

from msgspec.structs import replace

from compiler.ir import Node, Shape, Tensor, ceil_div, round_up
from compiler.ir.dims import symbols_in
from compiler.ir.layout import FRACTAL
from compiler.ir.program import (
    Access,
    Body,
    Buffer,
    Compute,
    Engine,
    Instruction,
    Memory,
    Phase,
    Pipe,
    TileProgram,
    Transfer,
    Unit,
)
from compiler.kernels.cube.shapes import is_transposed_conv, useful_macs
from compiler.kernels.emit import deal, in_sequence
from compiler.kernels.fusion import PRODUCT_FAMILIES, is_positionwise
from compiler.kernels.kernel import Kernel, Subgraph
from compiler.kernels.splicing import Splicer, merged_kernel, only_phase, operands_of, overlaid, renumbered, rewritten
from compiler.kernels.stages import Refusal, part_of
from compiler.ops import OPS, Family
from compiler.ops.windows import Window
from compiler.target import Chip

MOST_LINKS = 3
BAND_SHARE_OF_L1 = 0.5


def find_links(subgraph: Subgraph) -> list[Subgraph]:
    """Its nodes, cut before each product that reads another of them."""
    links: list[list[Node]] = [[]]
    for node in subgraph.nodes:
        if _is_product(node) and any(x.producer in subgraph.nodes for x in node.operands):
            links.append([])
        links[-1].append(node)
    return [part_of(subgraph, nodes) for nodes in links] if len(links) > 1 else []


def chained(
    subgraph: Subgraph, links: Sequence[Subgraph], chip: Chip, cores: int, lower: Callable[[Subgraph], Kernel]
) -> Kernel:
    """`lower` must leave `BAND_SHARE_OF_L1` of L1 free."""
    _require_chain(subgraph, links)
    passed = [link.outputs[0] for link in links[:-1]]
    conv = OPS[links[1].nodes[0].op].family is Family.CONV
    shape = passed[0].shape
    images, height = shape[0] if conv else math.prod(shape[:-2]), shape[-2]
    multiple, line_bytes = 1 if conv else FRACTAL, sum(x.nbytes for x in passed) / (images * height)
    fitting = int(chip.core.l1_bytes * BAND_SHARE_OF_L1 / line_bytes) // multiple * multiple
    if not fitting:
        raise Refusal("one band of the rows between its products does not fit L1")
    waves = ceil_div(images * ceil_div(height, fitting), cores)
    rows = min(height, round_up(ceil_div(height, max(1, waves * cores // images)), multiple), fitting)
    bands = images * ceil_div(height, rows)

    splicer, kernels, phases = Splicer(subgraph), [], []
    for index, link in enumerate(links):
        kernel = lower(_band_of(link, rows, conv))
        tensors = operands_of(link)
        keeping = partial(
            _kept_in_l1,
            taken=tensors.index(passed[index - 1]) if index else None,
            given=len(tensors) - 1 if index < len(passed) else None,
            index=index,
            chip=chip,
        )
        touched = zip(tensors, kernel.program.accesses)
        accesses = [_of_all_bands(x, access, bands, cores, kernel) for x, access in touched]
        numbers = splicer.add([None if x in passed else x for x in tensors], accesses)
        kernels.append(kernel)
        phases.append(renumbered(rewritten(only_phase(kernel), keeping), numbers))

    sizes = [ceil_div(x.nbytes * rows, images * height) for x in passed]
    buffers = overlaid([phase.buffers for phase in phases])
    buffers += tuple(Buffer(f"band {index}", Memory.L1, size, 1) for index, size in enumerate(sizes))
    body: Body = tuple(statement for phase in phases for statement in phase.blocks[0].body)
    engine = Engine.MIX if any(phase.engine is Engine.MIX for phase in phases) else Engine.AI_CORE
    cores = min(cores, chip.cores.vector) if engine is Engine.MIX else cores
    phase = Phase(engine, buffers, deal([(bands, body)], cores, in_sequence), max(phase.setup for phase in phases))
    all_accesses, workspace_bytes = splicer.finish(phase.cores * max(kernel.workspace_bytes for kernel in kernels))
    kernel = merged_kernel(
        kernels,
        program=TileProgram((phase,), all_accesses),
        tiling=f"bands of {rows} rows stay in L1: " + ", then ".join(kernel.tiling for kernel in kernels),
        workspace_bytes=workspace_bytes,
    )
    return replace(kernel, macs=sum(map(useful_macs, subgraph.nodes)))


def _is_product(node: Node) -> bool:
    return OPS[node.op].family in PRODUCT_FAMILIES


def _require_chain(subgraph: Subgraph, links: Sequence[Subgraph]) -> None:
    if len(links) > MOST_LINKS:
        raise Refusal(f"at most {MOST_LINKS} kernels pass their tiles on in L1")
    if symbols_in([x.shape for x in operands_of(subgraph)]):
        raise Refusal("bands of rows need static shapes")
    for link, following in pairwise(links):
        product, result = following.nodes[0], link.outputs[0]
        if len(link.outputs) > 1 or result in subgraph.outputs or list(result.uses) != [(product, 0)]:
            raise Refusal(f"'{product.name}' is not the only reader of the tiles before it, or not as its rows")
    first, family = links[0].nodes[0], OPS[links[1].nodes[0].op].family
    shape = links[0].outputs[0].shape
    batch_axes = 1 if family is Family.CONV else len(shape) - 2
    for node in subgraph.nodes:
        y = node.outputs[0].shape
        same_rows = len(y) == len(shape) > 1 and (y[:batch_axes], y[-2]) == (shape[:batch_axes], shape[-2])
        if not (same_rows and node.outputs[0].elements and _works_by_rows(node, family, node is first)):
            raise Refusal(f"a row of '{node.name}' needs rows that other cores hold")


def _works_by_rows(node: Node, products: Family, first: bool) -> bool:
    family, rank = OPS[node.op].family, len(node.outputs[0].shape)
    if family is Family.NORM:
        return node.attributes.get("axes") == (rank - 1,) and products is Family.MATMUL
    if family is not products:
        return is_positionwise(node)
    if family is Family.MATMUL:
        return not node.attributes["transpose_a"] and len(node.input(1).shape) <= rank == len(node.input(0).shape)
    pointwise = node.input(1).shape[2:] == (1, 1) and node.input(0).shape[2:] == node.outputs[0].shape[2:]
    return rank == 4 and not is_transposed_conv(node) and (first or pointwise)


def _band_of(link: Subgraph, rows: int, conv: bool) -> Subgraph:
    """A copy for one core, which makes `rows` rows of one image or matrix."""
    height = link.nodes[-1].outputs[0].shape[-2]

    def shape(x: Tensor, node: Node, position: int) -> Shape:
        second = _is_product(node) and position > 0
        if len(x.shape) < 2 or (conv and second):
            return x.shape
        kept = x.shape[-3:-2] if conv else ()
        lines = x.shape[-2] if second or x.shape[-2] != height else rows
        if conv and _is_product(node) and position == 0:
            window = Window.of(node.attributes, node.input(1).shape[2:])
            lines = min(x.shape[-2], max(rows * window.strides[0], (rows - 1) * window.strides[0] + window.extents[0]))
        return (*(1,) * (len(x.shape) - 2 - len(kept)), *kept, lines, x.shape[-1])

    twins: dict[Tensor, Tensor] = {}
    nodes = []
    for node in link.nodes:
        for position, x in (*enumerate(node.inputs), *((-1, y) for y in node.outputs)):
            if x is not None:
                twin = Tensor(x.name, x.dtype, shape(x, node, position), x.layout, x.constant)
                if twins.setdefault(x, twin).shape != twin.shape:
                    raise Refusal(f"its nodes need different rows of '{x.name}'")
        inputs, outputs = [x and twins[x] for x in node.inputs], [twins[y] for y in node.outputs]
        nodes.append(replace_field(node, inputs=inputs, outputs=outputs))
    return Subgraph(tuple(nodes), tuple(twins[x] for x in link.inputs), tuple(twins[y] for y in link.outputs), 1)


def _of_all_bands(tensor: Tensor, access: Access, bands: int, cores: int, kernel: Kernel) -> Access:
    """What every band reads whole, a weight, is read again by each wave of bands."""
    access = Access(access.read_bytes + access.uncached_bytes, access.written_bytes, access.rereads)
    read = min(tensor.nbytes, access.read_bytes * bands)
    between = read + cores * sum(each.read_bytes + each.written_bytes for each in kernel.program.accesses)
    again = read * (ceil_div(bands, cores) - 1) if access.read_bytes == tensor.nbytes else 0
    rereads = ((again, between - cores * read),) if again else ()
    return Access(read, tensor.nbytes if access.written_bytes else 0, rereads + access.rereads * bands)


def _kept_in_l1(
    instruction: Instruction, taken: int | None, given: int | None, index: int, chip: Chip
) -> Iterable[Instruction]:
    """The link before this one left operand `taken` in L1, and this one leaves operand `given` there."""
    if instruction.pipe is Pipe.MTE1 and taken is not None:
        return (replace(instruction, uses=(*instruction.uses, f"band {index - 1}")),)
    if not isinstance(instruction, Transfer):
        return (instruction,)
    if nbytes := sum(part.nbytes for part in instruction.parts if part.operand == given):
        if instruction.pipe is Pipe.MTE3 and chip.cores.split:
            raise Refusal(f"on {chip.name} no path leads from UB to L1")
        at_the_store_rate = nbytes * chip.core.l0b_bytes_per_cycle / chip.core.store_port_bytes_per_cycle
        copying = instruction.work or ((Unit.L0B_BYTE, at_the_store_rate),)
        return (Compute(instruction.pipe, copying, uses=instruction.uses, updates=(f"band {index}",)),)
    parts = tuple(part for part in instruction.parts if part.operand != taken)
    return (replace(instruction, parts=parts),) if parts else ()


def is_chained(kernel: Kernel) -> bool:
    """Whether `chained` made it."""
    return any(buffer.name == "band 0" for buffer in kernel.program.phases[0].buffers)
