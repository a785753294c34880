"""How a finished tile leaves L0C: through FixPipe alone, or through the Vector unit and the ops fused behind it."""

import math
from collections.abc import Sequence

from compiler.ir import DType, Format, Node, Tensor, ceil_div, round_up
from compiler.ir.layout import BLOCK_BYTES, FRACTAL
from compiler.ir.program import Access, Body, Buffer, Compute, Engine, Memory, Part, Pipe, Transfer, Unit
from compiler.kernels.cube.product import Product
from compiler.kernels.cube.tiling import ACCUMULATOR_BYTES, Tiling
from compiler.kernels.emit import Operands, loop, too_small
from compiler.kernels.streaming import Stream
from compiler.kernels.vector_work import VectorWork, stored_elements
from compiler.ops import OPS, Family, Trait
from compiler.target import Chip

FLAG = ((Unit.CROSS_CORE_FLAG, 1.0),)
SCALED_ROW_ELEMENTS = 256
MOST_CHUNK_ELEMENTS = 16384
"""A tile passes through UB in chunks, so that draining it, working on it and storing it overlap."""


def in_fixpipe(node: Node) -> bool:
    """Activations that it knows, conversions, and a bias or scale with one value per channel."""
    if Trait.FIXPIPE in OPS[node.op].traits or node.op in ("Cast", "Quantize", "Dequantize", "BatchNorm", "Reshape"):
        return True
    vectors = [x for x in node.operands if x.constant and x.elements == max(x.shape, default=1)]
    return node.op in ("Add", "Mul") and bool(vectors)


def scaling_passes(node: Node, product: Product, chip: Chip) -> int:
    """The Vector unit's passes over a quantised product's sums, or 0 where FixPipe can scale them.

    FixPipe takes one scale a column, and unless the chip computes in bf16 it cannot round to that.
    """
    if not product.splits_rows and (node.op not in ("QuantMatMul", "GroupedMatMul") or product.dtype.bits > 8):
        return 0
    by_rows = product.splits_rows or node.optional_input(6 if node.op == "QuantMatMul" else 5) is not None
    size = node.attributes.get("group_size")
    groups = product.k // size * (1 + product.splits_rows) if size else 0
    if by_rows or groups or (node.outputs[0].dtype is DType.BF16 and not chip.features.vector_bf16):
        return 3 + 2 * by_rows + groups  # widen, scale and narrow; spread each row's scale, and multiply by it
    return 0


class Epilogue:
    def __init__(
        self, anchor: Node, followers: Sequence[Node], product: Product, operands: Operands, chip: Chip
    ) -> None:
        self.chip, self.product, self.operands = chip, product, operands
        subgraph, self.result = operands.subgraph, anchor.outputs[0]
        self.computed = sum(count * rows for count, rows in product.groups) * product.n
        self.elements = max(self.computed, self.result.elements) if product.loads else self.computed
        self.is_conv = OPS[anchor.op].family is Family.CONV
        read_later = {x for node in followers for x in node.operands}
        self.inputs = [x for x in subgraph.inputs if x.nbytes and (x in read_later or x not in anchor.operands[:2])]
        experts = anchor.input(1).shape[:1] if product.loads else None
        self._of_experts = {x for x in anchor.operands[2:] if x.constant and x.shape[:1] == experts}
        on_vector = list(followers)
        if chip.features.fixpipe and len(subgraph.outputs) == 1:
            while on_vector and in_fixpipe(on_vector[0]):
                on_vector.pop(0)
        passes = scaling_passes(anchor, product, chip)
        self.direct = chip.features.fixpipe and not on_vector and not passes
        self.work = VectorWork.of(on_vector, chip)
        self.work.add(Unit.BINARY_REPEAT, passes, ACCUMULATOR_BYTES * self.elements)
        if passes and not chip.features.register_vector:  # a tile's rows are scaled one by one
            self.work.add_per_row(self.elements / min(product.n, SCALED_ROW_ELEMENTS), 2, 0)
        self.tile_dtype = DType.INT32 if passes else self.result.dtype
        if not chip.features.fixpipe and len(anchor.operands) > 2 and not self.is_conv:
            self.work.add(Unit.UNARY_REPEAT, 1, self.result.nbytes)
        if self.result.layout.format is Format.ND and not chip.features.nd_to_nz:
            self.work.add(Unit.SHUFFLE_REPEAT, 1, self.result.nbytes)
        # A pool keeps the rows that its windows still need.
        pools = [node for node in followers if OPS[node.op].family is Family.POOL]
        self.kept_pixels = sum(node.attributes["kernel"][0] * node.input(0).shape[-1] for node in pools)
        self.mixed = chip.cores.split and (not self.direct or product.dequantises)
        self.lanes = chip.vectors_per_cube
        # On a coupled core, the Cube waits until the Vector unit has finished with the tile.
        self.holds_cube = not chip.cores.split and bool(self.work.instructions)

    @property
    def engine(self) -> Engine:
        return Engine.MIX if self.mixed else Engine.AI_CORE

    def buffers(self, tiling: Tiling, cores: int, spare_ub: int) -> tuple[Buffer, ...]:
        """Also settles how many chunks a tile takes to pass through UB."""
        tile = tiling.m * tiling.n
        if self.chip.features.fixpipe and not self.holds_cube:
            # It drains fractals as the Cube finishes them, so L0C acts as two halves
            l0c = Buffer("c", Memory.L0C, tile * ACCUMULATOR_BYTES // 2)
        else:
            slots = min(2 - self.holds_cube, self.chip.core.l0c_bytes // (tile * ACCUMULATOR_BYTES))
            l0c = Buffer("c", Memory.L0C, tile * ACCUMULATOR_BYTES, slots)
        if self.direct:
            return (l0c,)
        per_element = [sum(map(self._bytes, side)) / self.elements for side in (self._streamed(), self._outputs())]
        tile_bytes, kept = self.tile_dtype.bits / 8, self.result.dtype.nbytes(self.kept_pixels * tiling.n)
        element_bytes = 2 * (sum(per_element) + tile_bytes) + self.work.temporary_bytes / self.elements
        self.chunk = min(ceil_div(tile, self.lanes), int((spare_ub - kept - BLOCK_BYTES) / element_bytes))
        self.chunk = min(self.chunk, MOST_CHUNK_ELEMENTS)
        if self.chunk < FRACTAL:
            raise too_small(self.chip, "ub_bytes", math.ceil(kept + FRACTAL * element_bytes + BLOCK_BYTES))
        ring = 0 if self.chip.features.l0c_to_ub else self.tile_dtype.nbytes(tile)
        self.operands.reserve(2 * ring * cores)
        return (
            l0c,
            Buffer("ring", Memory.GM, ring),
            Buffer("tile", Memory.UB, int(self.chunk * tile_bytes)),
            Buffer("extra", Memory.UB, int(self.chunk * per_element[0])),
            Buffer("out", Memory.UB, int(self.chunk * per_element[1])),
            Buffer("kept", Memory.UB, kept + int(self.chunk * self.work.temporary_bytes / self.elements), 1),
        )

    def record_rows_used(self) -> None:
        """A grouped matmul leaves alone the rows of other chips' experts, and the vectors of idle ones."""
        for x in self.inputs if self.product.loads else ():
            self.operands.touch(x, Access(self._bytes(x) * self.computed // self.elements))
        for y in self._outputs() if self.product.loads else ():
            self.operands.touch(y, Access(written_bytes=y.nbytes * self.computed // self.elements))

    def vectors(self, m: int, n: int) -> list[Stream]:
        """A tile's part of the biases and scales, which rides along with its loads into L1."""
        streams = []
        for x in self.inputs:
            if x not in self._streamed():
                columns = min(x.nbytes, x.dtype.nbytes(n))
                streams.append(Stream(self.operands[x], max(columns, ceil_div(self._bytes(x) * m * n, self.elements))))
        return streams

    def emit(self, m: int, n: int) -> Body:
        share = m * n / self.elements
        elements = round_up(m, FRACTAL) * round_up(n, FRACTAL)
        if self.direct:
            stores = self._parts(self._outputs(), share, m, n)
            return (Transfer(Pipe.FIXPIPE, stores, uses=("c",), work=((Unit.L0C_ELEMENT, elements),)),)
        chunks = ceil_div(ceil_div(m * n, self.lanes), self.chunk)
        share /= chunks * self.lanes
        rows = max(1, m // (chunks * self.lanes))
        extra, load_pipe = self._parts(self._streamed(), share, rows, n), self.vector_load_pipe
        head: Body = ()
        if self.chip.features.l0c_to_ub:
            pipe = Pipe.FIXPIPE if self.chip.features.fixpipe else Pipe.VECTOR
            drained = ((Unit.L0C_ELEMENT, elements / chunks), (Unit.VECTOR_ISSUE, 1.0))
            body: Body = (Compute(pipe, drained, fills=("tile",), uses=("c",)),)
        else:  # the tile crosses to the vector cores through L2
            nbytes = self.tile_dtype.nbytes(m * n)
            whole = Stream(self.operands.workspace, nbytes)
            head = (
                Transfer(Pipe.FIXPIPE, (whole.part(1),), ("ring",), ("c",), work=((Unit.L0C_ELEMENT, elements),)),
                Compute(Pipe.VECTOR_SCALAR, FLAG, updates=("ring",)),
            )
            body = (Transfer(load_pipe, (whole.part(1 / (chunks * self.lanes)),), fills=("tile",), uses=("ring",)),)
        if extra:
            body = (Transfer(load_pipe, extra, fills=("extra",)), *body)
        source = "tile"
        if self.work.instructions:
            uses = ("tile", "extra", "c") if self.holds_cube else ("tile", "extra")
            body += (Compute(Pipe.VECTOR, self.work.vector(share), fills=("out",), uses=uses),)
            source = "out"
        body += (Transfer(Pipe.MTE3, self._parts(self._outputs(), share, rows, n), uses=(source,)),)
        return head + loop(chunks, body)

    @property
    def vector_load_pipe(self) -> Pipe:
        return Pipe.VECTOR_MTE2 if self.chip.cores.split else Pipe.MTE2

    def _bytes(self, x: Tensor) -> int:
        """What all `elements` of the result would read of it. Only experts that get rows have their scales read."""
        if x not in self._of_experts:
            return x.nbytes
        return ceil_div(x.nbytes * self.product.b.copies * self.elements, x.shape[0] * self.computed)

    def _outputs(self) -> Sequence[Tensor]:
        return self.operands.subgraph.outputs

    def _streamed(self) -> list[Tensor]:
        """Inputs that are too large to be a vector of the tile's columns, such as a residual."""
        columns = self.product.n * self.product.b.copies
        return (
            [] if self.direct else [x for x in self.inputs if stored_elements(x) > FRACTAL * round_up(columns, FRACTAL)]
        )

    def _parts(self, tensors: Sequence[Tensor], share: float, m: int, n: int) -> tuple[Part, ...]:
        parts = []
        for x in tensors:
            if x.layout.format is not Format.ND:
                padded = x.layout.format is Format.FRACTAL_NZ and self.product.m < FRACTAL
                run, aligned = x.dtype.nbytes((FRACTAL if padded else m) * x.layout.c0), True
            else:
                inner, size = (m, self.product.m) if self.is_conv else (n, self.product.n)
                run, aligned = x.dtype.nbytes(inner), x.dtype.nbytes(size) % BLOCK_BYTES == 0
            parts.append(Stream(self.operands[x], self._bytes(x), run, aligned).part(share))
        return tuple(parts)
