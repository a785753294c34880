"""Rounding layers' widths to the Cube's block of 16.

A new width flows from the layer that makes it to the layers that read it, whose weights follow. Where it meets an op
that cannot take it, such as a reshape into heads, that layer keeps its width and the walk starts again.
"""

from collections.abc import Callable
from typing import NamedTuple

from compiler.errors import ShapeError
from compiler.ir import Graph, Node, Shape, Tensor, TensorType, round_up
from compiler.ir.layout import FRACTAL
from compiler.ops import OPS, Family, infer
from compiler.target import Chip
from npusim.studies.rewrites.editing import folded, weight

MOST_TRIMMED_SHARE = 1 / 8
_IMAGE_CHANNELS = 4
_MOST_WALKS = 8


class _Change(NamedTuple):
    """A node's new attributes, and the new shapes of its constants by position."""

    attributes: dict[str, object]
    constants: dict[int, Shape]


def padded(graph: Graph, chip: Chip) -> Graph | None:
    return _rounded(folded(graph, chip), lambda width: round_up(width, FRACTAL), with_interface=True)


def trimmed(graph: Graph, chip: Chip) -> Graph | None:
    """Only widths just over a multiple, and never those of the model's inputs and outputs."""

    def lower(width: int) -> int:
        return width - width % FRACTAL if width % FRACTAL <= width * MOST_TRIMMED_SHARE else width

    return _rounded(folded(graph, chip), lower, with_interface=False)


def _rounded(graph: Graph, rounding: Callable[[int], int], with_interface: bool) -> Graph | None:
    fixed: set[Tensor] = set()
    for _ in range(_MOST_WALKS):
        walk = _Walk(graph, rounding, with_interface, fixed)
        if not walk.refused:
            return walk.applied() if walk.shapes else None
        fixed |= walk.refused
    return None


class _Walk:
    """`sources` holds, for each tensor with a new shape, the tensors whose rounding gave it that."""

    def __init__(self, graph: Graph, rounding: Callable[[int], int], with_interface: bool, fixed: set[Tensor]) -> None:
        self.graph, self.rounding, self.fixed = graph, rounding, fixed
        self.shapes: dict[Tensor, Shape] = {}
        self.sources: dict[Tensor, set[Tensor]] = {}
        self.changes: dict[Node, _Change] = {}
        self.refused: set[Tensor] = set()
        for x in graph.inputs.values() if with_interface else ():
            self._round_input(x)
        for node in graph.nodes:
            self._visit(node)
        for y in () if with_interface else graph.outputs.values():
            self.refused |= self.sources.get(y, set())

    def applied(self) -> Graph:
        for tensor, shape in self.shapes.items():
            tensor.shape = shape
        for node, (attributes, constants) in self.changes.items():
            node.attributes = attributes
            for position, shape in constants.items():
                if (old := node.input(position)).shape != shape:
                    self.graph.set_input(node, position, weight(self.graph, old.name, old.dtype, shape))
        return self.graph

    def _width(self, tensor: Tensor, width: int) -> int:
        return width if tensor in self.fixed or type(width) is not int else self.rounding(width)

    def _round_input(self, x: Tensor) -> None:
        if x.uses and all(position == 0 and _is_layer(node) for node, position in x.uses):
            axis = _depth_axis(x.consumers[0])
            if x.shape[axis] > _IMAGE_CHANNELS and (width := self._width(x, x.shape[axis])) != x.shape[axis]:
                self.shapes[x], self.sources[x] = _with(x.shape, axis, width), {x}

    def _visit(self, node: Node) -> None:
        sources = {source for x in node.operands for source in self.sources.get(x, ())}
        if not sources and not _is_layer(node):
            return
        try:
            change = self._of_layer(node) if _is_layer(node) else self._of_follower(node)
            inputs = [
                TensorType(x.dtype, change.constants.get(position) or self.shapes.get(x, x.shape)) if x else None
                for position, x in enumerate(node.inputs)
            ]
            results = infer(node.op, change.attributes, inputs)
        except ShapeError:
            self.refused |= sources
            return
        self.changes[node] = change
        for y, (_, shape) in zip(node.outputs, results):
            if shape != y.shape:
                self.shapes[y] = shape
                self.sources[y] = {y} if _is_layer(node) and node.attributes.get("groups", 1) == 1 else sources

    def _of_layer(self, node: Node) -> _Change:
        x, w, y = node.input(0), node.input(1), node.outputs[0]
        depth, groups = self.shapes.get(x, x.shape)[_depth_axis(node)], node.attributes.get("groups", 1)
        attributes = dict(node.attributes)
        if groups > 1:
            if not groups == x.shape[1] == y.shape[1]:  # only a depthwise filter follows its input
                return _Change(attributes, {})
            width = attributes["groups"] = depth
            shape = _with(w.shape, 0, depth)
        else:
            outer, inner = (0, 1) if node.op == "Conv" or attributes.get("transpose_b") else (1, 0)
            width = self._width(y, w.shape[outer])
            shape = _with(_with(w.shape, outer, width), inner, depth)
        return _Change(attributes, {1: shape} | ({2: (width,)} if node.optional_input(2) else {}))

    def _of_follower(self, node: Node) -> _Change:
        """Its per-channel constants follow its input, and so does a reshape that keeps the channels as an axis."""
        x = next(x for x in node.operands if x in self.shapes)
        widths = {old: new for old, new in zip(x.shape, self.shapes[x]) if old != new}

        def follow(shape: Shape) -> Shape:
            return tuple(widths.get(dim, dim) for dim in shape)

        if node.op == "Reshape":
            return _Change({**node.attributes, "shape": follow(node.outputs[0].shape)}, {})
        if OPS[node.op].family not in (Family.ELEMENTWISE, Family.NORM, Family.POOL, Family.REDUCE) and (
            node.op not in ("Concat", "Transpose", "Identity", "Pad")
        ):
            raise ShapeError("it names positions along the axis")
        constants = {position: follow(c.shape) for position, c in enumerate(node.inputs) if c and c.constant}
        attributes = dict(node.attributes)
        if node.op == "Resize":
            attributes["sizes"] = follow(node.outputs[0].shape[:2]) + node.outputs[0].shape[2:]
        return _Change(attributes, constants)


def _is_layer(node: Node) -> bool:
    """A convolution or a matmul whose weight and bias are constants."""
    if node.op not in ("Conv", "ConvTranspose", "MatMul") or not all(x.constant for x in node.operands[1:]):
        return False
    return node.op != "MatMul" or len(node.input(1).shape) == 2


def _depth_axis(node: Node) -> int:
    return 1 if node.op != "MatMul" else -2 if node.attributes["transpose_a"] else -1


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return tuple(size if own == axis % len(shape) else dim for own, dim in enumerate(shape))
