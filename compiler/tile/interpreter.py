"""A kernel's values: every trip of every loop runs on its own tiles, and each op rounds once to its dtype."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from compiler.ir import Attributes, Shape
from compiler.ir.casting import convert
from compiler.ops import Array, evaluate
from compiler.tile.primitives import PRIMITIVES, mx_spread
from compiler.tile.statements import (
    PRODUCTS,
    Declare,
    Fetch,
    Literal,
    Loop,
    Operation,
    Reshape,
    Trace,
    View,
    Write,
    WriteRows,
)
from compiler.tile.walker import Walker, assembled_valid, operation_valid

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "rint": np.rint,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
}


@dataclass(slots=True)
class _Held:
    array: Array
    """At least the valid corner; the whole tensor, if the kernel writes to it."""
    shape: Shape
    valid: Shape
    name: str = "a local tensor"
    is_local: bool = True

    def corner(self, shape: Shape | None = None) -> Array:
        return fitted(fitted(self.array, self.valid), self.valid if shape is None else shape)


def run(trace: Trace, arrays: Mapping[int, Array]) -> dict[int, Array]:
    """Every parameter's final value, by number. One that is not given starts as zeros."""
    interpreter = _Interpreter(trace)
    for x in trace.parameters:
        array = convert(arrays[x.number], x.dtype.numpy) if x.number in arrays else np.zeros(x.shape, x.dtype.numpy)
        interpreter.hold(x.number, _Held(array, x.shape, x.shape, x.name, is_local=False))
    with np.errstate(all="ignore"):
        interpreter.run(trace.body)
    return {x.number: interpreter.tensors[x.number].array for x in trace.parameters}


def fitted(array: Array, shape: Shape, filler: Array | float = 0) -> Array:
    """Its leading corner of this shape, filled out where it is smaller."""
    if array.shape == shape:
        return array
    corner = array[tuple(map(slice, shape))]
    if corner.shape == shape:
        return corner
    result = np.full(shape, filler, array.dtype)
    result[tuple(map(slice, corner.shape))] = corner
    return result


class _Interpreter(Walker):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.tensors: dict[int, _Held] = {}

    def hold(self, number: int, held: _Held) -> None:
        if number in self.written:
            held.array = fitted(held.array, held.shape).copy()
        self.tensors[number] = held

    def on_loop(self, loop: Loop) -> None:
        start, trips = (self.settled(self.value(x), loop.place) for x in (loop.start, loop.trips))
        self.loops.append(loop)
        for trip in range(trips):
            self.integers[loop.index] = start + trip * loop.step
            self.run(loop.body)
        self.loops.pop()

    def on_declare(self, declare: Declare) -> None:
        array = np.zeros(declare.shape, declare.dtype.numpy)
        self.tensors[declare.result] = _Held(array, declare.shape, declare.shape, declare.name)

    def on_view(self, view: View) -> None:
        source = self.tensors[view.source]
        offsets, valid = self.window(view, source.shape, source.valid)
        part = source.array[tuple(slice(at, at + size) for at, size in zip(offsets, valid))]  # type: ignore[operator]
        self.hold(view.result, _Held(self._detached(fitted(part, valid), view.source), view.shape, valid))

    def on_reshape(self, reshape: Reshape) -> None:
        source = self.tensors[reshape.source]
        valid = self.reshaped_valid(reshape, source.shape, source.valid)
        if reshape.shares and reshape.source in self.written:
            array = source.array.reshape(reshape.shape)
            self.tensors[reshape.result] = _Held(array, reshape.shape, valid, source.name, is_local=False)
            self.written.add(reshape.result)
            return
        array = fitted(source.array, source.shape)
        if array.dtype != reshape.dtype.numpy:
            array = np.ascontiguousarray(array).view(reshape.dtype.numpy)
        self.hold(
            reshape.result, _Held(self._detached(array.reshape(reshape.shape), reshape.source), reshape.shape, valid)
        )

    def on_fetch(self, fetch: Fetch) -> None:
        source, index = self.tensors[fetch.source], [self.value(at) for at in fetch.index]
        self.require_inside(index, source.shape, fetch.place)
        self.integers[fetch.result] = int(fitted(source.array, source.shape)[tuple(index)])  # type: ignore[arg-type]

    def on_write(self, write: Write) -> None:
        target, source = self.tensors[write.target], self.tensors[write.source]
        offsets = [self.value(at) for at in write.offsets] if write.offsets else [0] * len(target.shape)
        self.require_fit(offsets, source.valid, target.name, target.shape, write.place)
        if all(source.valid):
            part = target.array[tuple(slice(at, at + size) for at, size in zip(offsets, source.valid))]  # type: ignore[operator]
            part[...] = part + source.corner() if write.adds else source.corner()
        if target.is_local:
            grown = assembled_valid(target.shape, target.valid, offsets, source.shape, source.valid)
            target.valid = grown if write.offsets else source.valid

    def on_writerows(self, write: WriteRows) -> None:
        target, source, index = (self.tensors[number] for number in (write.target, write.source, write.index))
        first, count = write.along or (0, len(target.shape) - 1)
        sizes = math.prod(target.shape[:first]), -1, math.prod(target.shape[first + count :])
        live = [fitted(np.ones(x.valid, bool), x.shape) for x in (index, source)]
        chosen = live[0].reshape(-1) & live[1].reshape(sizes).any((0, 2))
        rows, table = index.corner(index.shape).reshape(-1)[chosen], target.array.reshape(sizes)
        if outside := rows[(rows < 0) | (rows >= table.shape[1])].tolist():
            raise self.error(f"write out of bounds: '{target.name}' has no row {outside[0]}", write.place)
        values = source.corner(source.shape).reshape(sizes)[:, chosen]
        if write.adds:
            np.add.at(table.swapaxes(0, 1), rows, values.swapaxes(0, 1))
        else:
            table[:, rows] = values

    def on_operation(self, operation: Operation) -> None:
        held = [self._literal(x) if isinstance(x, Literal) else self.tensors[x] for x in operation.operands]
        valid, reads = operation_valid(operation, [(x.shape, x.valid) for x in held])
        operands = [x.corner(read) for x, read in zip(held, reads)]
        try:
            results = _results(operation.op, operation.attributes, operands, valid) if all(valid) else None
        except IndexError as error:
            raise self.error(f"index out of bounds: {error}", operation.place) from None
        for position, (number, dtype) in enumerate(operation.results):
            array = convert(results[position], dtype.numpy) if results else np.zeros(valid, dtype.numpy)
            if any(x in self.written and np.may_share_memory(array, y) for x, y in zip(operation.operands, operands)):
                array = array.copy()
            self.hold(number, _Held(array, operation.shape, valid))

    def _literal(self, literal: Literal) -> _Held:
        number = float(literal.value) if isinstance(literal.value, str) else self.value(literal.value)
        return _Held(np.array(number).astype(literal.dtype.numpy), (), ())

    def _detached(self, array: Array, source: int) -> Array:
        """A window keeps what it saw, whatever is written to its source later."""
        return array.copy() if source in self.written else array


def _results(op: str, attributes: Attributes, operands: list[Array], valid: Shape) -> list[Array]:
    if op in PRIMITIVES:
        return PRIMITIVES[op].value(attributes, *operands)
    if op in PRODUCTS:
        return [_product(op, attributes, operands)]
    x = operands[0]
    if op == "FillPad":
        return [fitted(x, valid, operands[1])]
    if op in ("Expand", "Fill"):
        return [np.broadcast_to(x, valid)]
    if op == "Cast":
        return [_cast(x, attributes)]
    if op == "TopKV2" and x.shape[axis := attributes["axis"]] < attributes["k"]:
        ends = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if x.dtype.kind in "iu" else (-np.inf, np.inf)
        operands = [
            fitted(x, (*x.shape[:axis], attributes["k"], *x.shape[axis + 1 :]), ends[not attributes["largest"]])
        ]
    return evaluate(op, attributes, operands)


def _product(op: str, attributes: Attributes, operands: list[Array]) -> Array:
    """The operands are the two factors, maybe a bias and then a scale, and last the two MX scales, if there are any."""
    if transposed := attributes.get("mx_transposed"):
        *operands, left, right = operands
        for side, (scale, flag) in enumerate(((left, "transpose_a"), (right, "transpose_b"))):
            x = operands[side].mT if attributes[flag] else operands[side]
            scale = scale.swapaxes(-3, -2) if transposed[side] else scale
            operands[side] = x.astype(np.float32) * mx_spread(scale, -1 - side, x.shape)
        attributes = {**attributes, "transpose_a": False, "transpose_b": False}
    if len(operands) == 4:
        product = evaluate(op, {**attributes, "out_dtype": attributes["sum_dtype"]}, operands[:3])[0]
        is_packed = operands[3].dtype in (np.int64, np.uint64)  # the low half holds the bits of an fp32
        product = product * (operands[3].astype(np.uint32).view if is_packed else operands[3].astype)(np.float32)
    else:
        product = evaluate(op, attributes, operands)[0]
    return np.maximum(product, product.dtype.type(0)) if attributes["relu"] else product


def _cast(x: Array, attributes: Attributes) -> Array:
    to, rounding = attributes["to"], attributes["rounding"]
    if not rounding and not attributes["saturate"]:
        return x
    wide = x.astype(np.float64)
    wide = _ROUNDINGS[rounding](wide) if rounding else wide
    if to.is_float:
        return evaluate("Cast", attributes, [wide])[0]
    if attributes["saturate"]:
        low = 0 if to.startswith("u") else -(2 ** (to.bits - 1))
        wide = np.clip(np.nan_to_num(wide), low, np.nextafter(float(low + 2**to.bits), 0))
    return wide.astype(np.int64)
