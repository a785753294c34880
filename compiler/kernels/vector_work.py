"""The Vector and scalar instructions that nodes need. Any kernel can take this as its compute stage."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from compiler.ir import DType, Format, Node, Tensor, round_up
from compiler.ir.layout import BLOCK_BYTES
from compiler.ir.program import Unit, Work
from compiler.kernels.emit import work
from compiler.ops import OPS, Family, Mix
from compiler.target import Chip

INT64_INSTRUCTIONS = 32
"""Without 64-bit arithmetic, words are split, worked on in halves with a carry, and joined."""
REFINEMENT_INSTRUCTIONS = 10
"""A Taylor or Newton step that takes an exponential or quotient to fp32."""
NEWTON_INSTRUCTIONS = 4
"""One step for the quotient of a sigmoid or a GELU, which needs it even in fp16."""
ROUND_TRIP_OPERATIONS = 8
"""The scalar unit waits for the Vector unit, reads a value from UB, and issues an instruction with it."""
ROUND_TRIP_ISSUES = 2
"""Meanwhile the Vector unit is idle for as long as this many of its instructions take to start."""
MOST_MERGED_ROW = 2000
"""CANN's norms take longer rows one at a time (ops-nn, the tiling of RmsNorm)."""
SHORT_RUN_BYTES = 256
"""Unaligned runs shorter than this are moved together and rearranged in UB; longer ones are moved one by one."""
SCALAR_OPERATIONS_PER_TILE = 8
"""Addresses, lengths and flags of one trip round a tile loop."""


class Rows(NamedTuple):
    """A tensor seen as [outer, length, inner], with rows along the middle axis."""

    outer: int
    length: int
    inner: int

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.outer * self.inner


def rows_of(node: Node) -> Rows:
    x = node.input(0)
    shape = x.shape if OPS[node.op].family is not Family.NORM else node.outputs[0].shape
    if "axes" not in node.attributes and "groups" in node.attributes:
        count = shape[0] * node.attributes["groups"]
        return Rows(count, x.elements // count, 1)
    axes = node.attributes["axes"] if "axes" in node.attributes else (node.attributes["axis"],)
    length, inner = math.prod(shape[axis] for axis in axes), math.prod(shape[max(axes, default=len(shape)) + 1 :])
    if x.layout.format is Format.NC1HWC0 and 1 not in axes:
        inner *= x.layout.c0
    return Rows(max(1, stored_elements(x) // (length * inner)), length, inner)


def stored_elements(tensor: Tensor) -> int:
    return math.prod(tensor.storage_shape)


@dataclass(slots=True)
class VectorWork:
    """Totals over the whole kernel. A tile takes its share of them, plus one issue of each instruction."""

    repeat_bytes: float
    amounts: defaultdict[Unit, float] = field(default_factory=lambda: defaultdict(float))
    instructions: float = 0
    issued_by_row: float = 0
    scalar_operations: float = 0
    temporary_bytes: float = 0
    """UB that intermediate values take, were the whole tensor one tile."""

    @staticmethod
    def of(nodes: Iterable[Node], chip: Chip) -> "VectorWork":
        total = VectorWork(chip.core.vector_bytes_per_cycle)
        for node in nodes:
            total.add_node(node, chip)
        return total

    def add(self, unit: Unit, instructions: float, nbytes: float) -> None:
        self.amounts[unit] += instructions * nbytes / self.repeat_bytes
        self.instructions += instructions

    def add_per_row(self, rows: float, issues: float, scalar_operations: float) -> None:
        """Work that cannot be batched across rows."""
        self.amounts[Unit.VECTOR_ISSUE] += rows * issues
        self.scalar_operations += rows * scalar_operations

    def vector(self, share: float) -> Work:
        amounts = {unit: amount * share for unit, amount in self.amounts.items()}
        amounts[Unit.VECTOR_ISSUE] = amounts.get(Unit.VECTOR_ISSUE, 0) + self.instructions
        return work(amounts)

    def scalar(self, share: float) -> Work:
        return ((Unit.SCALAR_OPERATION, SCALAR_OPERATIONS_PER_TILE + self.scalar_operations * share),)

    def add_node(self, node: Node, chip: Chip) -> None:
        op, result = OPS[node.op], node.outputs[0]
        if op.family is Family.VIEW:
            return
        mix = op.mix_for(node.attributes)
        elements = stored_elements(node.input(0) if op.family is Family.REDUCE else result)
        large = [x for x in (*node.operands, *node.outputs) if 2 * stored_elements(x) > elements]
        width = max(_compute_bytes(x.dtype, mix, chip) for x in large or [result])
        nbytes = elements * width
        if mix == Mix() and op.family is Family.ELEMENTWISE:  # a cast, in steps that halve or double the width
            sizes = [max(x.dtype.bits, 8) for x in (node.input(0), result)]
            self.add(Unit.UNARY_REPEAT, max(1, math.log2(max(sizes) // min(sizes))), elements * max(sizes) / 8)
            return
        self.add(Unit.UNARY_REPEAT, sum(x.dtype.bits < 8 * width for x in large), nbytes)
        times = INT64_INSTRUCTIONS if width == 8 and not chip.features.register_vector else 1
        if op.family is Family.POOL:
            times = math.prod(node.attributes["kernel"])
            self._add_windows(node, times, nbytes, chip.features.register_vector)
        if node.op == "Resize" and result.layout.format is Format.ND:  # with channels apart, each pixel is gathered
            self.add(Unit.GATHER_REPEAT, 1, elements * 4)
        elif node.op == "Resize" and mix.binary:  # each pixel has weights of its own
            self.add_per_row(elements / result.layout.c0, 1, 0)
        with_scalar = len(node.operands) == 2 and any(x.elements == 1 for x in node.operands)
        self.add(Unit.UNARY_REPEAT, mix.unary * times, nbytes)
        self.add(Unit.UNARY_REPEAT if with_scalar else Unit.BINARY_REPEAT, mix.binary * times, nbytes)
        self.add(Unit.EXP_REPEAT, mix.exp * times, elements * max(width, 4))  # as many a cycle in fp16 as in fp32
        self.add(Unit.DIV_REPEAT, mix.div * times, elements * max(width, 4))
        is_coarse, is_sigmoid = not chip.features.fp32_exp, mix.exp and mix.div and op.family is Family.ELEMENTWISE
        if is_coarse and mix.exp and result.dtype is DType.FP32:
            self.add(Unit.BINARY_REPEAT, REFINEMENT_INSTRUCTIONS * (mix.exp + mix.div), elements * 4)
        elif is_sigmoid and (is_coarse or chip.library.newton_sigmoid):
            self.add(Unit.BINARY_REPEAT, NEWTON_INSTRUCTIONS, elements * 4)
        self.add(Unit.GATHER_REPEAT, mix.gather, elements * 4)
        self.scalar_operations += mix.scalar * elements
        if op.family in (Family.NORM, Family.REDUCE):
            self._add_rows(node, mix, width, chip)
        elif op.family is Family.ELEMENTWISE and not chip.features.register_vector:
            self._add_broadcasts(node, width)
        if node.operands and node.input(0).layout != result.layout and node.input(0) in large:
            self.add(Unit.SHUFFLE_REPEAT, 1, nbytes)
        steps = mix.unary + mix.binary + mix.exp + mix.div + mix.reduce
        self.temporary_bytes = max(self.temporary_bytes, nbytes * min(steps - 1, 2))

    def _add_windows(self, node: Node, taps: int, nbytes: int, in_registers: bool) -> None:
        x, y = node.input(0), node.outputs[0]
        if in_registers and y.layout.format is Format.ND:
            self.add(Unit.WINDOW_REPEAT, 1, 4 * max(x.elements, y.elements))  # threads walk the image once
        elif node.attributes.get("adaptive"):
            # Windows differ in size, so the scalar unit issues each tap of each pixel, and a cast of narrow floats
            # (ops-nn: adaptive_avg_pool3d_multi_w.h).
            pixels = y.elements / y.shape[1]
            self.add_per_row(pixels, taps * (2 + (x.dtype.bits < 32)) + ROUND_TRIP_ISSUES * 4, 0)
        else:
            self.add(Unit.WINDOW_REPEAT, taps, nbytes)
            if y.layout.format is Format.ND:  # channels go last, and back
                self.add(Unit.SHUFFLE_REPEAT, 2, nbytes + x.nbytes)

    def _add_rows(self, node: Node, mix: Mix, width: int, chip: Chip) -> None:
        """A row is folded with elementwise instructions down to one repeat, which one slow instruction finishes."""
        rows, x = rows_of(node), node.input(0)
        nbytes = rows.count * rows.length * width
        self.add(Unit.BINARY_REPEAT, mix.reduce, nbytes)
        if "Softmax" in node.op and rows.inner == 1 and x.dtype.nbytes(rows.length) < BLOCK_BYTES <= rows.count:
            self.add(Unit.SHUFFLE_REPEAT, 2, nbytes)  # rows shorter than a block are turned, and folded side by side
            return
        if rows.inner > 1:
            padding = round_up(rows.inner * width, int(self.repeat_bytes)) / (rows.inner * width) - 1
            self.amounts[Unit.BINARY_REPEAT] += mix.reduce * padding * nbytes / self.repeat_bytes
        elif x.layout.format is Format.FRACTAL_NZ:  # what is left of each row is one block, so eight go in a repeat
            self.add(Unit.REDUCE_REPEAT, mix.reduce, rows.count * BLOCK_BYTES * width / 2)
        else:
            self.add(Unit.REDUCE_REPEAT, mix.reduce, rows.count * self.repeat_bytes)
        if chip.features.register_vector:
            return
        if not x.dtype.is_float and rows.inner == 1:  # no instruction reduces integers, so the scalar unit finishes
            lanes = rows.length if width == 8 else min(rows.length, self.repeat_bytes / width)
            self.scalar_operations += 3 * rows.count * lanes * mix.reduce
        if rows.inner > 1 and OPS[node.op].family is Family.NORM and x.layout.format is Format.ND:
            self.add_per_row(nbytes / self.repeat_bytes, mix.reduce, 0)  # each line of a strip is an instruction
        plain_rows = rows.inner == 1 and x.layout.format is Format.ND
        ragged = not chip.library.padded_moves and x.dtype.nbytes(rows.length) % BLOCK_BYTES
        unmerged = plain_rows and OPS[node.op].family is Family.NORM and (ragged or rows.length > MOST_MERGED_ROW)
        if unmerged or node.op == "DynamicQuantize":  # every instruction is issued for each row
            self.add_per_row(rows.count, self.instructions - self.issued_by_row, 0)
            self.issued_by_row = self.instructions
        if (plain_rows and rows.length * width > 2 * self.repeat_bytes) or node.op == "DynamicQuantize":
            self.add_per_row(rows.count, mix.reduce * ROUND_TRIP_ISSUES, mix.reduce * ROUND_TRIP_OPERATIONS)
        if "groups" in node.attributes and x.elements > x.shape[0] * x.shape[1]:  # a scale and a shift per channel
            self.add_per_row(x.shape[0] * x.shape[1], 2, 2 * ROUND_TRIP_OPERATIONS)
        run = x.dtype.nbytes(rows.length if rows.inner == 1 else rows.inner)
        if run % BLOCK_BYTES and run < SHORT_RUN_BYTES and x.layout.format is Format.ND:
            self.add(Unit.SHUFFLE_REPEAT, 2, nbytes * min(2, round_up(run, BLOCK_BYTES) / run))

    def _add_broadcasts(self, node: Node, width: int) -> None:
        result = node.outputs[0]
        nbytes = result.elements * width
        for x in node.operands if result.layout.format is Format.ND else ():
            if 1 < x.elements < result.elements and len(x.shape) <= len(result.shape):
                run, repeated = _inner_run(x.shape, result.shape)
                if (
                    repeated and run * width >= BLOCK_BYTES
                ):  # the scalar unit reads each value, to spread it over its run
                    self.add(Unit.UNARY_REPEAT, 1, nbytes)
                    self.scalar_operations += 2 * result.elements / run
                if run * width % BLOCK_BYTES and run * width < 4 * SHORT_RUN_BYTES and (repeated or run < x.elements):
                    self.add(Unit.SHUFFLE_REPEAT, 2, nbytes * round_up(run * width, BLOCK_BYTES) / (run * width))


def _compute_bytes(dtype: DType, mix: Mix, chip: Chip) -> int:
    if dtype.is_float and dtype.bits < 32:
        native = dtype is DType.FP16 or (dtype is DType.BF16 and chip.features.vector_bf16)
        return 2 if native and not mix.fp32 else 4
    return max(2, dtype.bits // 8)


def _inner_run(shape: tuple[int, ...], full: tuple[int, ...]) -> tuple[int, bool]:
    """The elements in the innermost axes that broadcast alike, and whether the operand is repeated along them."""
    run, repeated = 1, None
    for dim, size in zip(reversed((1,) * len(full) + shape), reversed(full)):
        if size > 1:
            if repeated is not None and repeated != (dim == 1):
                break
            run, repeated = run * size, dim == 1
    return run, bool(repeated)
