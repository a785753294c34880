"""Keep activations in 8 bits from one quantised product to the next.

Rounding to a grid never reorders values, so a Quantize can move up through whatever clips, picks or moves them. It ends
in the product that made them, which rounds its sums as they leave L0C; or at a Dequantize, with which it cancels; or at
a residual Add, which then works on the integers. Averages are taken over the integers too.
"""

import math
from collections.abc import Sequence

from compiler.ir import DType, Node, Tensor
from compiler.ir.layout import c0_of
from compiler.ops.quantised import limits
from compiler.ops.requantisation import Grid
from compiler.passes.context import Context, layers_of, same_scope
from compiler.passes.patterns import scalar_value

_PRODUCTS = ("QuantConv", "QuantMatMul")
_EIGHT_BITS = (DType.INT8, DType.UINT8)
_PICKING = ("MaxPool", "Reshape", "Identity", "Transpose", "Slice", "Concat", "Resize")
_CLIPPING = ("Relu", "Clip")
_AVERAGING = ("AveragePool", "ReduceMean")
_MOST_STEPS = 32
_COARSEST_SKIPPED = 2
"""A rounding that another follows is skipped if its step is at most this many of the other's."""
_INT8_BLOCK, _FP16_BLOCK = c0_of(DType.INT8), c0_of(DType.FP16)


def fold_quantisation(context: Context) -> None:
    if not any(node.op == "Dequantize" or node.op in _PRODUCTS for node in context.graph.nodes):
        return
    for node in reversed(context.sorted_nodes()):
        if node.op == "Quantize" and node in context.graph and context.is_free(node) and (grid := _grid_of(node)):
            folder = _Folder(context, node)
            if folder.gains(node.input(0)) or _follows_convolution(node.input(0)):
                result = folder.on_grid(node.input(0), grid, node.outputs[0].dtype, [node])
                context.applied("requantise", folder.folded, "+".join(other.op for other in reversed(folder.folded)))
                context.graph.replace_uses(node.outputs[0], result)
                context.sweep([node])


def _grid_of(node: Node | None) -> Grid | None:
    """That of a Quantize or Dequantize with one known scale and 8-bit integers."""
    if node is None or node.op not in ("Quantize", "Dequantize") or not node.attributes.get("saturate", True):
        return None
    dtype = (node.outputs[0] if node.op == "Quantize" else node.input(0)).dtype
    scale, zero = scalar_value(node.input(1)), scalar_value(x) if (x := node.optional_input(2)) else 0.0
    if dtype not in _EIGHT_BITS or scale is None or zero is None or not 0 < scale < math.inf or not zero.is_integer():
        return None
    low, high = limits(dtype)
    return Grid(scale, int(zero), int(low), int(high))


class _Folder:
    """Moves one Quantize up."""

    def __init__(self, context: Context, root: Node) -> None:
        self.context, self.root = context, root
        self.folded = [root]

    def gains(self, x: Tensor, steps: int = _MOST_STEPS) -> bool:
        """Whether integers lie behind `x`."""
        if self._dequantizer(x):
            return True
        if not steps or (node := self._owner(x)) is None:
            return False
        if node.op in _PRODUCTS:
            return node.optional_input(2) is not None
        if node.op == "Add":
            makers = [y.producer for y in node.operands if y.producer and y.shape == x.shape]
            return any(maker.op in _PRODUCTS or self._dequantizer(maker.outputs[0]) for maker in makers)
        if node.op in _AVERAGING:
            counts_padding = node.attributes.get("count_include_pad") and any(node.attributes["pads"])
            return self._dequantizer(node.input(0)) is not None and not counts_padding
        return _keeps_order(node) and any(self.gains(y, steps - 1) for y in node.operands)

    def on_grid(self, x: Tensor, grid: Grid, to: DType, passed: list[Node]) -> Tensor:
        """`x` as integers. `passed` are the nodes on the way here whose work the grid does."""
        node = x.producer
        if node is None or not self.gains(x):
            return self._requantize([(x, 1.0, 0)], grid, to, self.root, passed)
        self.folded.append(node)
        if node.op == "Dequantize":
            return self._from_integers(node, grid, to, [node, *passed])
        if node.op in _CLIPPING:
            lowest, highest = (0.0, None) if node.op == "Relu" else (node.attributes["min"], node.attributes["max"])
            grid = grid.clamped(-math.inf if lowest is None else lowest, math.inf if highest is None else highest)
            return self.on_grid(node.input(0), grid, to, [node, *passed])
        if node.op in _PRODUCTS:
            return self._again(node, node.inputs, passed, out_dtype=to, grid=tuple(grid))
        if node.op == "Add":
            return self._sum(node, grid, to, passed)
        if node.op in _AVERAGING:
            stored, scale, zero = self._term(node.input(0))
            mean = self._again(node, [self.context.compute("Cast", [stored], node, to=x.dtype)], [])
            return self._requantize([(mean, scale, zero)], grid, to, self.root, passed)
        return self._again(node, [self.on_grid(y, grid, to, []) for y in node.operands], passed)

    def _from_integers(self, dequantizer: Node, grid: Grid, to: DType, passed: list[Node]) -> Tensor:
        stored, scale, zero = self._term(dequantizer.outputs[0])
        if stored.dtype is to and _grid_of(dequantizer) == grid:
            return stored
        if (found := self._round_trip(dequantizer.outputs[0])) and scale <= _COARSEST_SKIPPED * grid.scale:
            quantizer, inner = found
            self.folded.append(quantizer)
            grid = grid.clamped(inner.real(inner.low), inner.real(inner.high))
            return self.on_grid(quantizer.input(0), grid, to, [quantizer, *passed])
        return self._requantize([(stored, scale, zero)], grid, to, self.root, passed)

    def _sum(self, add: Node, grid: Grid, to: DType, passed: list[Node]) -> Tensor:
        """A product that only the Add reads hands over 16-bit integers, which the Vector unit need not widen."""
        operands = sorted(add.operands, key=lambda x: not self._dequantizer(x))
        terms = [self._term(x) for x in operands]
        for position, x in enumerate(operands):
            if (found := self._round_trip(x)) and (source := self._owner(found[0].input(0))) and source.op in _PRODUCTS:
                quantizer, inner = found
                wide = self.on_grid(quantizer.input(0), inner, DType.INT16, [quantizer])
                terms = [terms[1 - position], (wide, inner.scale, inner.zero)]
                break
        return self._requantize(terms, grid, to, add, [*filter(None, map(self._dequantizer, operands)), *passed])

    def _term(self, x: Tensor) -> tuple[Tensor, float, int]:
        """What is stored for `x`, with its scale and zero point."""
        if (node := self._dequantizer(x)) and (grid := _grid_of(node)):
            return node.input(0), grid.scale, grid.zero
        return x, 1.0, 0

    def _round_trip(self, x: Tensor) -> tuple[Node, Grid] | None:
        """The Quantize and its grid, if `x` is only its result read back, and nothing else needs either."""
        dequantizer = self._owner(x) and self._dequantizer(x)
        quantizer = dequantizer and self._owner(dequantizer.input(0))
        if quantizer and quantizer.op == "Quantize" and (grid := _grid_of(quantizer)) and grid == _grid_of(dequantizer):
            return quantizer, grid
        return None

    def _dequantizer(self, x: Tensor) -> Node | None:
        node = x.producer
        return node if node and node.op == "Dequantize" and self.context.is_free(node) and _grid_of(node) else None

    def _owner(self, x: Tensor) -> Node | None:
        """The producer, if it may be rewritten because `x` has one reader."""
        node = x.producer
        free = node and self.context.sole_reader(x) and self.context.is_free(node) and same_scope(node, self.root)
        return node if free else None

    def _requantize(
        self, terms: Sequence[tuple[Tensor, float, int]], grid: Grid, to: DType, like: Node, passed: list[Node]
    ) -> Tensor:
        inputs, scales, zeros = zip(*terms)
        node = self.context.add("Requantize", inputs, like, scales=scales, zeros=zeros, grid=tuple(grid), to=to)
        node.layers = layers_of([like, *passed])
        return node.outputs[0]

    def _again(self, old: Node, inputs: Sequence[Tensor | None], passed: list[Node], **changes: object) -> Tensor:
        node = self.context.add(old.op, inputs, old, **{**old.attributes, **changes})
        node.name, node.layers = old.name, layers_of([old, *passed])
        return node.outputs[0]


def _follows_convolution(x: Tensor, steps: int = 3) -> bool:
    """A residual branch that stays in floats is quantised in the kernel that makes it, as a second result."""
    node = x.producer
    if node is None or node.op not in ("Add", *_CLIPPING) or not steps:
        return node is not None and node.op == "QuantConv"
    return any(_follows_convolution(y, steps - 1) for y in node.operands)


def _keeps_order(node: Node) -> bool:
    if node.op == "Resize":
        return node.attributes["mode"] == "nearest" and node.attributes["coordinates"] != "tf_crop_and_resize"
    if node.op == "Concat" and node.attributes["axis"] == 1 and len(node.outputs[0].shape) == 4:
        widths = [x.shape[1] for x in node.operands[:-1]]  # channels that fill whole blocks must go on doing so
        return not any(width % _INT8_BLOCK for width in widths) or any(width % _FP16_BLOCK for width in widths)
    return node.op in (*_PICKING, *_CLIPPING)
