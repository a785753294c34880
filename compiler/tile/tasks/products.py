"""The tasks of a matrix product: one for each L1 tile of the result, and with split k, for each L1 step too."""

import itertools
import math
from functools import cached_property

from compiler.ir import DType, Shape, ceil_div, round_up
from compiler.ir.layout import FRACTAL, c0_of
from compiler.ir.program import Body, Compute, Memory, Pipe, Transfer, Unit
from compiler.kernels.cube.array import multiplying
from compiler.kernels.cube.tiling import ACCUMULATOR_BYTES
from compiler.kernels.emit import loop, pieces
from compiler.ops.windows import Window
from compiler.target import Chip
from compiler.tile.analysis.dataflow import Access, Node
from compiler.tile.errors import KernelError
from compiler.tile.statements import CONVOLUTIONS
from compiler.tile.tasks.task import BUSY, Operand, Tasks, part


class Product:
    taps = 1
    """How many times the Cube uses each element that the left operand has in L1."""

    def __init__(self, node: Node, reads: list[Access], writes: list[Access], operand: Operand, chip: Chip) -> None:
        self.node, self.reads, self.writes, self.operand, self.chip = node, reads, writes, operand, chip
        self.m0, self.m1, self.k0, self.k1, self.n0, self.n1, self.split = node.tile
        self.k = depth_of(node, reads)
        self.dtype = reads[0].variable.dtype if self.k else DType.FP16
        self.multiple = max(FRACTAL, c0_of(self.dtype))
        if not chip.depth(self.dtype):
            raise KernelError(f"the Cube of {chip.name} has no {self.dtype}. Cast the operands.", node.operation.place)
        self.needs, self.slot = self._fit()

    @property
    def space(self) -> Shape:
        """The batch axes, m and n."""
        return self.node.space

    def _fit(self) -> tuple[dict[Memory, int], dict[Memory, str]]:
        """What the tiles take of each buffer, which holds two where there is room."""
        m0, m1, k0, k1, n0, n1 = (round_up(size, self.multiple) for size in self.node.tile[:6])
        size = self.dtype.nbytes
        needs, slot = {}, {}
        for memory, name, what, nbytes in (
            (Memory.L0A, "a", f"{m0} x {k0} {self.dtype}", size(m0 * k0)),
            (Memory.L0B, "b", f"{k0} x {n0} {self.dtype}", size(k0 * n0)),
            (Memory.L0C, "c", f"{m0} x {n0} sums", m0 * n0 * ACCUMULATOR_BYTES),
            (Memory.L1, "l1", f"({m1} + {n1}) x {k1} {self.dtype}", size((m1 // self.taps + n1) * k1)),
        ):
            if nbytes > (room := getattr(self.chip.core, f"{memory}_bytes")):
                raise KernelError(
                    f"the cube tile does not fit {memory.upper()}: {what} take {nbytes:,} bytes, and {self.chip.name} "
                    f"has {room:,}. Make it smaller with set_cube_tile_shapes.",
                    self.node.operation.place,
                )
            count = 2 if 2 * nbytes <= room else 1
            needs[memory], slot[memory] = count * nbytes, f"{name} {count}"
        return needs, slot

    def tasks(self) -> list[Tasks]:
        """L0 tiles share an L1 tile's loads only if all of their sums fit L0C, or are complete after one load."""
        *batch, m, n = self.space
        depths = pieces(self.k, self.k1) if self.split and self.k else [(1, self.k)]
        shares = depths[0][1] <= self.k1 or self.m1 * self.n1 * ACCUMULATOR_BYTES <= self.chip.core.l0c_bytes
        rows, columns = (self.m1, self.n1) if shares else (self.m0, self.n0)
        return [
            Tasks(math.prod(batch) * a * b * c, self._task(m, n, k), tuple(self.needs.items()))
            for (a, m), (b, n), (c, k) in itertools.product(pieces(m, rows), pieces(n, columns), depths)
        ]

    def _task(self, m: int, n: int, k: int) -> Body:
        tiles = [(a * b, rows, columns) for a, rows in pieces(m, self.m0) for b, columns in pieces(n, self.n0)]
        l1, sums = (self.slot[Memory.L1],), (self.slot[Memory.L0C],)
        claim = Compute(Pipe.CUBE, ((Unit.CUBE_ISSUE, 1.0),), fills=sums, uses=BUSY)

        def load(depth: int) -> Body:
            parts = tuple(
                part(x, self._extents(x, m, n, depth), self.operand, 1 if position < 2 else depth / k)
                for position, x in enumerate(self.reads if k else ())
            )
            return (Transfer(Pipe.MTE2, parts, fills=l1, uses=BUSY),) if parts else ()

        if k <= self.k1:
            each = (loop(count, (claim, *self._multiply(a, b, k), *self._store(a, b))) for count, a, b in tiles)
            return (*load(k), *itertools.chain(*each))
        body: Body = (claim,)
        for steps, depth in pieces(k, self.k1):
            each = (loop(count, self._multiply(a, b, depth)) for count, a, b in tiles)
            body += loop(steps, (*load(depth), *itertools.chain(*each)))
        return body + self._store(m, n)

    def _multiply(self, m: int, n: int, depth: int) -> Body:
        operands = self.slot[Memory.L0A], self.slot[Memory.L0B]
        body: Body = ()
        for count, k in pieces(round_up(depth, self.multiple), self.k0):
            a, b = (self.dtype.nbytes(round_up(size, FRACTAL) * k) for size in (m, n))
            fed = ((Unit.L0A_BYTE, a), (Unit.L0B_BYTE, b), (Unit.MTE1_ISSUE, 2))
            steps = multiplying(m, n, k, self.chip.depth(self.dtype), self.chip)
            feed = Compute(Pipe.MTE1, fed, fills=operands, uses=(self.slot[Memory.L1],))
            body += loop(count, (feed, Compute(Pipe.CUBE, steps, uses=operands, updates=(self.slot[Memory.L0C],))))
        return body

    def _store(self, m: int, n: int) -> Body:
        """Without FixPipe, the Vector unit takes the sums out of L0C."""
        share, sums = m * n / math.prod(self.node.space), (self.slot[Memory.L0C], *BUSY)
        parts = []
        for x in self.writes:
            extents = self._extents(x, m, n, None)
            parts.append(part(x, extents, self.operand, share * math.prod(x.variable.valid) / math.prod(extents)))
        drain = ((Unit.L0C_ELEMENT, round_up(m, FRACTAL) * round_up(n, FRACTAL)),)
        if self.chip.features.fixpipe:
            return (Transfer(Pipe.FIXPIPE, tuple(parts), uses=sums, work=drain),)
        taken = Compute(Pipe.VECTOR, (*drain, (Unit.VECTOR_ISSUE, 1)), fills=("out 2",), uses=sums)
        return taken, Transfer(Pipe.MTE3, tuple(parts), uses=("out 2", *BUSY))

    def _extents(self, access: Access, m: int, n: int, k: int | None) -> Shape:
        rank = len(self.node.space)
        sizes = {**dict.fromkeys(range(rank - 2), 1), rank - 2: m, rank - 1: n}
        return tuple(
            min(size, (k or size) if axis is None else sizes[axis])
            for size, axis in zip(access.variable.valid, access.axes)
        )


class Convolution(Product):
    """m runs over an image's output positions, n over a group's output channels, and k over its inputs and taps."""

    @cached_property
    def window(self) -> Window:
        return Window.of(self.node.operation.attributes, self.reads[1].variable.shape[2:])

    @cached_property
    def taps(self) -> int:  # type: ignore[override]
        return math.prod(self.window.kernel) if self.k else 1

    @property
    def space(self) -> Shape:
        (images, channels, *sizes), groups = self.node.space, self.node.operation.settings["groups"]
        return images * groups, math.prod(sizes), channels // groups

    def _extents(self, access: Access, m: int, n: int, k: int | None) -> Shape:
        block: list[int] = []
        for size in reversed(self.node.space[2:]):
            block.insert(0, min(size, m))
            m = ceil_div(m, size)
        if access is self.reads[0]:  # with the border that its windows reach into
            axes = zip(block, self.window.strides, self.window.extents)
            is_forward = self.node.operation.op == "Conv"
            block = [
                (size - 1) * step + span if is_forward else ceil_div(size + span - 1, step) for size, step, span in axes
            ]
        sizes = (1, n, *block)
        return tuple(
            size
            if access is self.reads[1] and position > 1
            else min(size, ceil_div(k or 1, self.taps) if axis is None else sizes[axis])
            for position, (size, axis) in enumerate(zip(access.variable.valid, access.axes))
        )


def product_tasks(node: Node, reads: list[Access], writes: list[Access], operand: Operand, chip: Chip) -> list[Tasks]:
    is_convolution = node.operation.op in CONVOLUTIONS and depth_of(node, reads)
    return (Convolution if is_convolution else Product)(node, reads, writes, operand, chip).tasks()


def depth_of(node: Node, reads: list[Access]) -> int:
    """The valid length of the axis that it sums over. Operands that are empty leave no access."""
    if node.operation.op in CONVOLUTIONS:
        outputs, inputs, *kernel = reads[1].variable.valid if reads[1:] else (0, 0)
        return (inputs if node.operation.op == "Conv" else outputs) * math.prod(kernel)
    is_left = len(reads) > 1 and len(node.space) - 2 in reads[0].axes
    return reads[0].variable.valid[-2 if node.operation.settings["transpose_a"] else -1] if is_left else 0
