"""Following a kernel's statements: the rules of valid shapes and bounds that values and timing share."""

import math
from collections.abc import Sequence

from compiler.ir import Shape, ceil_div
from compiler.ops.windows import Window
from compiler.tile import ranges
from compiler.tile.errors import KernelError, Place
from compiler.tile.expressions import Expression, value_of
from compiler.tile.ranges import Affine, Interval, Value
from compiler.tile.statements import (
    CONVOLUTIONS,
    Body,
    Branch,
    Loop,
    Operation,
    Reshape,
    Trace,
    View,
    written_variables,
)


class Walker:
    """A subclass has a method for each kind of statement, named after it."""

    def __init__(self, trace: Trace) -> None:
        self.written = written_variables(trace.body)
        self.integers: dict[int, Value] = {}
        self.loops: list[Loop] = []
        self.guessed = False
        """Some amount of work depends on data that is not known, so nothing can be said about bounds."""

    def run(self, body: Body) -> None:
        for statement in body:
            try:
                getattr(self, f"on_{type(statement).__name__.lower()}")(statement)
            except ZeroDivisionError:
                raise self.error("an index is divided by zero", statement.place) from None

    def on_branch(self, branch: Branch) -> None:
        self.run(branch.then if self.settled(self.value(branch.condition), branch.place) else branch.otherwise)

    def value(self, expression: Expression) -> Value:
        return value_of(expression, self.integers)

    def settled(self, value: Value, place: Place) -> int:
        """A value that decides how much work there is, and so must be one number."""
        assert isinstance(value, int)
        return value

    def error(self, message: str, place: Place, remedy: str = "") -> KernelError:
        trip = ", ".join(f"{loop.name} = {shown(self.integers[loop.index])}" for loop in self.loops)
        return KernelError(f"{message}{f' (at {trip})' if trip else ''}. {remedy}".strip(), place)

    def clamped(self, value: Value, size: int, place: Place) -> int:
        return self.settled(ranges.apply("min", ranges.apply("max", value, 0), size), place)

    def exceeds(self, value: Value, limit: int) -> bool:
        """Whether it is certain to."""
        if self.guessed or isinstance(value, Interval):
            return False
        return bool(ranges.apply("negative", value * -1 + limit))

    def window(self, view: View, shape: Shape, valid: Shape) -> tuple[list[Value], Shape]:
        """The offsets and valid shape of a view into a tensor of this shape and valid shape."""
        offsets = [self.value(offset) for offset in view.offsets]
        if view.valid is None:
            left = [size if isinstance(at, Interval) else at * -1 + size for at, size in zip(offsets, valid)]
        else:
            left = [self.value(size) for size in view.valid]
        sizes = tuple(self.clamped(value, size, view.place) for value, size in zip(left, view.shape))
        if view.valid is None or all(sizes):
            self.require_inside(offsets, shape, view.place)
        return offsets, sizes

    def require_inside(self, index: Sequence[Value], shape: Shape, place: Place) -> None:
        if any(self.exceeds(at * -1, 0) or self.exceeds(at, size - 1) for at, size in zip(index, shape)):
            message = f"read out of bounds: {list(map(shown, index))} lies outside a tensor of shape {list(shape)}"
            raise self.error(message, place, "A window may overhang, but must start inside.")

    def overhang(self, offsets: Sequence[Value], valid: Shape, shape: Shape) -> int | None:
        """The first axis on which a window's valid part leaves the tensor."""
        for axis, (at, size, limit) in enumerate(zip(offsets, valid, shape) if all(valid) else ()):
            if self.exceeds(at * -1, 0) or self.exceeds(at, limit - size):
                return axis
        return None

    def require_fit(self, offsets: Sequence[Value], valid: Shape, name: str, shape: Shape, place: Place) -> None:
        if (axis := self.overhang(offsets, valid, shape)) is not None:
            raise self.error(
                f"write out of bounds: a tile of {list(valid)} at {list(map(shown, offsets))} does not fit "
                f"'{name}', of shape {list(shape)}, on axis {axis}",
                place,
                "Check the offsets and the order of the axes; a tail needs a valid_shape.",
            )

    def reshaped_valid(self, reshape: Reshape, shape: Shape, valid: Shape) -> Shape:
        if reshape.valid is not None:
            sizes = zip(reshape.valid, reshape.shape)
            return tuple(self.clamped(self.value(value), size, reshape.place) for value, size in sizes)
        if valid == shape:
            return reshape.shape
        if math.prod(shape) != math.prod(reshape.shape):  # the same bytes in another dtype
            return (*valid[:-1], valid[-1] * reshape.shape[-1] // shape[-1])
        if not all(valid):
            return (0, *reshape.shape[1:])
        result = list(reshape.shape)
        for old, new in axis_groups(shape, reshape.shape):
            last = 0  # the position, within the group, of its last valid element
            for axis in old:
                last = last * shape[axis] + valid[axis] - 1
            for position, axis in enumerate(new):
                result[axis] = min(
                    result[axis], ceil_div(last + 1, math.prod(reshape.shape[a] for a in new[position + 1 :]))
                )
        return tuple(result)


def shown(value: Value) -> int | str:
    """Its value in the first of the trips that it stands for."""
    return value.first if isinstance(value, Affine) else "?" if isinstance(value, Interval) else value


def axis_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The smallest sets of axes that a reshape turns into each other. Axes of one are left out."""
    left, right = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (old, new))
    groups = []
    while left:
        a, b = [left.pop(0)], [right.pop(0)]
        while difference := math.prod(old[axis] for axis in a) - math.prod(new[axis] for axis in b):
            (b if difference > 0 else a).append((right if difference > 0 else left).pop(0))
        groups.append((a, b))
    return groups


def operation_valid(operation: Operation, operands: Sequence[tuple[Shape, Shape]]) -> tuple[Shape, list[Shape]]:
    """From each operand's shape and valid shape: the result's valid shape, and how much of each operand it reads."""
    if operation.op == "FillPad":
        kept, given = operation.settings.get("kept", ()), operands[0][1]
        filled = tuple(given[axis] if axis in kept else size for axis, size in enumerate(operation.shape))
        return filled, [valid for _, valid in operands]
    if operation.op in CONVOLUTIONS:
        return _convolution_valid(operation, operands)
    joined = operation.settings["axis"] if operation.op == "Concat" else None
    folded = operation.settings["axes"][0] if "keepdims" in operation.settings else None
    result = list(operation.shape)
    for (_, valid), axes in zip(operands, operation.axes):
        for size, axis in zip(valid, axes):
            if axis is not None and axis not in (joined, folded):
                result[axis] = min(result[axis], size)
    reads = []
    for (shape, valid), axes in zip(operands, operation.axes):
        own = [1 if full == 1 else size for full, size in zip(shape, valid)]
        reads.append(
            [size if axis is None or axis in (joined, folded) else result[axis] for size, axis in zip(own, axes)]
        )
    if operation.op == "ScatterElements":
        reads[1] = reads[2] = list(map(min, reads[1], reads[2], operands[1][1]))
    if joined is not None:  # parts keep their places, and the valid part ends in the last that has any
        last = max((index for index, (_, valid) in enumerate(operands) if valid[joined]), default=0)
        for index, (shape, valid) in enumerate(operands):
            reads[index][joined] = shape[joined] if index < last else valid[joined]
        result[joined] = sum(read[joined] for read in reads)
    if operation.op == "MatMul":
        a, b = (-2 if operation.settings["transpose_a"] else -1), (-1 if operation.settings["transpose_b"] else -2)
        reads[0][a] = reads[1][b] = min(operands[0][1][a], operands[1][1][b])
    return tuple(result), [tuple(read) for read in reads]


def _convolution_valid(operation: Operation, operands: Sequence[tuple[Shape, Shape]]) -> tuple[Shape, list[Shape]]:
    """An image that is cut short loses the positions whose windows would leave it. Channels are read whole."""
    (image, seen), (filters, present), *bias = operands
    if operation.op == "ConvTranspose":
        return (seen[0], *operation.shape[1:]), [(seen[0], *image[1:]), filters]
    window = Window.of(operation.attributes, filters[2:])
    spans = (sum(parts) - extent for *parts, extent in zip(seen[2:], window.leading, window.trailing, window.extents))
    sizes = [max(0, span // stride + 1) for span, stride in zip(spans, window.strides)]
    channels = present[0] if operation.settings["groups"] == 1 else filters[0]
    reads = [(seen[0], image[1], *seen[2:]), (channels, *filters[1:]), *((channels,) for _ in bias)]
    return (seen[0], channels, *sizes), reads


def assembled_valid(shape: Shape, valid: Shape, offsets: Sequence[Value], tile: Shape, tile_valid: Shape) -> Shape:
    """A local tensor's valid shape ends with the first tile that is cut short, and grows with those that follow."""
    result = list(valid)
    for axis, (size, at, part) in enumerate(zip(shape, offsets, tile_valid)):
        if not isinstance(at, Interval):
            low, high = map(int, ranges.bounds(at))
            if part < tile[axis] and (low == 0 or valid[axis] == size):
                result[axis] = min(size, max(0, low))
            if part:
                result[axis] = max(result[axis], min(size, high + part))
    return tuple(result)
