"""The tile program of a product: load into L1, feed L0A and L0B, accumulate in L0C, and hand over to the epilogue."""

import math
from collections.abc import Sequence

from compiler.ir import Format, Node, ceil_div, round_up
from compiler.ir.layout import FRACTAL
from compiler.ir.program import (
    Access,
    Blocks,
    Body,
    Buffer,
    Compute,
    Memory,
    Part,
    Phase,
    Pipe,
    TileProgram,
    Transfer,
    Unit,
)
from compiler.kernels.cube.array import multiplying, with_crossing
from compiler.kernels.cube.epilogue import FLAG, Epilogue
from compiler.kernels.cube.product import Product, Side
from compiler.kernels.cube.search import choose
from compiler.kernels.cube.tiling import Tiling, l1_element_bytes
from compiler.kernels.emit import Operands, deal, loop, pieces, share_of, work
from compiler.kernels.engines import engine_type
from compiler.kernels.streaming import Setup, Stream
from compiler.kernels.vector_work import SCALAR_OPERATIONS_PER_TILE, VectorWork
from compiler.ops import OPS, Family
from compiler.target import Chip
from compiler.timing.estimate import CostModel

_ENGINE_PRODUCTS = ("QuantMatMul", "WeightQuantMatMul", "GroupedMatMul")
L2_PANEL_SHARE = 0.4
"""Tiles are ordered so that the operand that is read again and again takes no more of L2 than this."""


def _cores_for_images(images: int, cores: int) -> int:
    """Given enough images, a convolution deals them out whole. Each pack of groups counts as an image."""
    return cores if 2 * images <= cores else ceil_div(images, ceil_div(images, cores))


class ProductEmitter:
    def __init__(
        self, anchor: Node, followers: Sequence[Node], product: Product, operands: Operands, chip: Chip, cores: int
    ) -> None:
        self.product, self.operands, self.chip = product, operands, chip
        self._tiles: dict[tuple[Tiling, int, int, str], Body] = {}
        self.epilogue = Epilogue(anchor, followers, product, operands, chip)
        self.cores = min(cores, chip.cores.vector) if self.epilogue.mixed else cores
        if OPS[anchor.op].family is Family.CONV:
            self.cores = _cores_for_images(product.batch, self.cores)
        # A convolution that gathers its blocks from plain tensors is a far larger kernel.
        gathers = OPS[anchor.op].family is Family.CONV and anchor.input(1).layout.format is Format.ND
        self.setup = int(Setup.CONVERTING) if gathers and chip.features.channel_blocks else 0
        # CANN's quantised and grouped products read their weights past L2 when one tile holds all the rows.
        self.bypasses_l2 = (
            chip.library.streamed_weights and anchor.op in _ENGINE_PRODUCTS and product.batch == product.b.copies
        )
        if product.splits_rows or engine_type((anchor, *followers)):
            self.setup = int(Setup.STAGED)
        elif anchor.op in _ENGINE_PRODUCTS and (self.epilogue.mixed or product.loads):
            self.setup = int(Setup.TILED)
        whole_rows = any(OPS[node.op].family in (Family.NORM, Family.REDUCE) for node in followers)
        whole_rows &= not engine_type((anchor, *followers))  # that kernel gathers its rows in the workspace
        self.tiling = choose(
            product, chip, self.cores, whole_rows and OPS[anchor.op].family is Family.MATMUL, self._try
        )

    def emit(self) -> Phase:
        phase = Phase(self.epilogue.engine, self._buffers(), deal(self._shapes(), self.cores, self._core), self.setup)
        self._record_reuse()
        if self.bypasses_l2 and self.product.m <= self.tiling.m:
            self.operands.touch(self.product.b.tensor, Access(uncached_bytes=self.product.b.read_bytes))
        self.epilogue.record_rows_used()
        return phase

    def _try(self, tiling: Tiling) -> float:
        """Its estimate, if every core did as much as the first, which is dealt the most."""
        self.tiling, reserved = tiling, self.operands.workspace_bytes
        buffers, shapes = self._buffers(), self._shapes()
        cores = min(self.cores, sum(count for count, _ in shapes))
        blocks = Blocks(cores, self._core(share_of(0, shapes, self.cores)))
        phase = Phase(self.epilogue.engine, buffers, (blocks,), self.setup)
        self.operands.workspace_bytes = reserved
        self._record_reuse()
        return CostModel(self.chip).unplaced_us(TileProgram((phase,), self.operands.accesses))

    def _buffers(self) -> tuple[Buffer, ...]:
        product, tiling = self.product, self.tiling
        a_element, b_element = l1_element_bytes(product, tiling.m * tiling.strip)
        l1 = {"": 0, "a": tiling.m * a_element, "b": tiling.n * b_element}
        buffers: tuple[Buffer, ...] = (
            Buffer("l1", Memory.L1, int((l1["a"] + l1["b"]) * tiling.k_l1)),
            Buffer("panel", Memory.L1, int(l1[tiling.resident] * product.k), 1),
            Buffer("a", Memory.L0A, product.dtype.nbytes(tiling.m * tiling.k)),
            Buffer("b", Memory.L0B, product.dtype.nbytes(tiling.n * tiling.k)),
        )
        spare_ub = self.chip.core.ub_bytes
        if product.dequantises:
            spare_ub //= 2
            ring = product.dtype.nbytes(tiling.n * tiling.k_l1)
            self.operands.reserve(2 * ring * self.cores)
            buffers += (Buffer("narrow", Memory.UB, spare_ub // 6), Buffer("wide", Memory.UB, spare_ub // 3))
            buffers += (Buffer("weights", Memory.GM, ring),)
        return buffers + self.epilogue.buffers(tiling, self.cores, spare_ub)

    def _shapes(self) -> list[tuple[int, tuple[int, int]]]:
        """How many tiles have each shape, from the largest."""
        product, tiling = self.product, self.tiling
        shapes = [
            (products * rows * columns, (m, n))
            for products, all_rows in product.groups
            for rows, m in pieces(all_rows, tiling.m)
            for columns, n in pieces(product.n, tiling.n)
        ]
        return sorted(shapes, key=lambda shape: -math.prod(shape[1]))

    def _core(self, share: list[tuple[int, tuple[int, int]]]) -> Body:
        """A resident operand is loaded during the first of the tiles that share it."""
        product, tiling = self.product, self.tiling
        body: Body = ()
        for count, (m, n) in share:
            if not tiling.resident:
                body += loop(count, self._tile(m, n, "ab"))
                continue
            kept_a = tiling.resident == "a"
            size, tile, total = (n, tiling.n, product.n) if kept_a else (m, tiling.m, product.m)
            streamed = "b" if kept_a else "a"
            if body and size < tile <= total:  # tails use the panel that the full tiles before them loaded
                body += loop(count, self._tile(m, n, streamed))
                continue
            sharing = max(1, total // tile) * product.batch // (product.a if kept_a else product.b).copies
            for panels, tiles in pieces(count, sharing):
                rest = loop(tiles - 1, self._tile(m, n, streamed)) if tiles > 1 else ()
                body += loop(panels, self._tile(m, n, "ab") + rest)
        return with_crossing(body, product.depth, self.chip)

    def _tile(self, m: int, n: int, loads: str) -> Body:
        if (key := (self.tiling, m, n, loads)) not in self._tiles:
            self._tiles[key] = self._write_tile(m, n, loads)
        return self._tiles[key]

    def _write_tile(self, m: int, n: int, loads: str) -> Body:
        scalar = Compute(Pipe.SCALAR, ((Unit.SCALAR_OPERATION, SCALAR_OPERATIONS_PER_TILE),), fills=("l1",))
        body: Body = (Compute(Pipe.CUBE, ((Unit.CUBE_ISSUE, 1.0),), fills=("c",)),)
        vectors = self.epilogue.vectors(m, n)
        for count, k in pieces(self.product.k, self.tiling.k_l1):
            parts = tuple(self._part(side, rows, k) for name, side, rows in self._sides(m, n) if name in loads)
            before: Body = ()
            if self.product.dequantises and "b" in loads:
                before, parts = self._dequantise(parts[-1], n * k), (*parts[:-1], *self._from_ring(n * k))
            parts += tuple(stream.part(k / self.product.k) for stream in vectors)
            pixels = parts[0].nbytes * self.product.pixels_per_byte if "a" in loads else 0
            uses = ("weights",) if before else ()
            load = Transfer(Pipe.MTE2, parts, uses=uses, updates=("l1",), work=work({Unit.PIXEL: pixels}))
            body += loop(count, (*before, scalar, load, *self._accumulate(m, n, k)))
        return body + self.epilogue.emit(m, n)

    def _sides(self, m: int, n: int) -> tuple[tuple[str, Side, int], ...]:
        return ("a", self.product.a, m), ("b", self.product.b, n)

    def _part(self, side: Side, rows: int, k: int) -> Part:
        nbytes = math.ceil(self.tiling.tile_bytes(side, rows, k))
        return Part(self.operands[side.tensor], nbytes, max(1, min(nbytes, side.burst(rows, k))), side.aligned)

    def _accumulate(self, m: int, n: int, k_l1: int) -> Body:
        product = self.product
        body: Body = ()
        for count, k in pieces(round_up(k_l1, product.k_multiple), self.tiling.k):
            fed = {
                side.feed_unit: product.dtype.nbytes(round_up(rows, FRACTAL) * k) * side.feed_factor
                for _, side, rows in self._sides(m, n)
            }
            feed = Compute(Pipe.MTE1, work({**fed, Unit.MTE1_ISSUE: 2}), fills=("a", "b"), uses=("l1",))
            steps = multiplying(m, n, k, product.depth, self.chip)
            body += loop(count, (feed, Compute(Pipe.CUBE, steps, uses=("a", "b"), updates=("c",))))
        return body

    def _from_ring(self, elements: int) -> tuple[Part, ...]:
        """Nothing, where a path leads from UB to L1."""
        ring = Stream(self.operands.workspace, self.product.dtype.nbytes(elements))
        return () if self.chip.features.l0c_to_ub else (ring.part(1),)

    def _dequantise(self, weights: Part, elements: int) -> Body:
        """The vector cores expand a step's weights, and pass them to the Cube, through L2 if they must."""
        wide = Stream(self.operands.workspace, self.product.dtype.nbytes(elements))
        lanes = self.chip.vectors_per_cube
        chunks = ceil_div(wide.nbytes, lanes * max(1, self.chip.core.ub_bytes // 6))
        share = 1 / (chunks * lanes)
        expand = VectorWork(self.chip.core.vector_bytes_per_cycle)
        expand.add(Unit.UNARY_REPEAT, 1, wide.nbytes)
        expand.add(Unit.BINARY_REPEAT, 1, wide.nbytes)
        narrow = Stream(weights.operand, weights.nbytes, weights.burst_bytes, weights.aligned).part(share)
        chunk = (
            Transfer(self.epilogue.vector_load_pipe, (narrow,), fills=("narrow",)),
            Compute(Pipe.VECTOR, expand.vector(share), fills=("wide",), uses=("narrow",)),
            Compute(Pipe.MTE3, ((Unit.L0B_BYTE, wide.nbytes * share),), uses=("wide",), updates=("weights",))
            if self.chip.features.l0c_to_ub
            else Transfer(Pipe.MTE3, (wide.part(share),), uses=("wide",), updates=("weights",)),
        )
        claim = Compute(Pipe.MTE3, ((Unit.VECTOR_ISSUE, 1.0),), fills=("weights",))
        flag = Pipe.VECTOR_SCALAR if self.chip.cores.split else Pipe.SCALAR
        return (claim, *loop(chunks, chunk), Compute(flag, FLAG, updates=("weights",)))

    def _record_reuse(self) -> None:
        """Cores sweep the smaller operand, a panel at a time, for each band of the larger one."""
        product, tiling = self.product, self.tiling
        m_tiles, n_tiles = ceil_div(product.m, tiling.m), ceil_div(product.n, tiling.n)
        sides = [(product.a, m_tiles, n_tiles), (product.b, n_tiles, m_tiles)]
        (small, small_tiles, bands), (large, _, _) = sorted(sides, key=lambda side: side[0].read_bytes)
        if small.tensor is large.tensor:
            return
        small_bytes, large_bytes = small.read_bytes / small.copies, large.read_bytes / small.copies
        bands *= product.batch // small.copies
        panels = min(small_tiles, math.ceil(small_bytes / (L2_PANEL_SHARE * self.chip.l2.size_bytes or 1)))
        sweeps = ceil_div(bands * ceil_div(small_tiles, panels), max(self.cores, ceil_div(small_tiles, panels)))
        result_bytes = self.epilogue.result.nbytes / small.copies
        between = small_bytes / panels + (large_bytes + result_bytes / panels) / sweeps
        rereads = ((small.read_bytes * (sweeps - 1), int(between)),) if sweeps > 1 else ()
        self.operands.touch(small.tensor, Access(small.read_bytes, rereads=rereads))
        between = large_bytes + (small_bytes + result_bytes) / panels
        rereads = ((large.read_bytes * (panels - 1), int(between)),) if panels > 1 else ()
        self.operands.touch(large.tensor, Access(large.read_bytes, rereads=rereads))
