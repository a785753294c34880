"""What a converter sees: one ONNX node, with its inputs already in the IR, and ways to add IR nodes for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from onnx import AttributeProto, NodeProto, helper

from compiler.errors import ModelError, ShapeError, UnsupportedError
from compiler.frontends.onnx.folding import SMALL, constant_of_array
from compiler.ir import DType, Symbolic, Tensor
from compiler.ir.dims import at_its_bound
from compiler.ops import Array

if TYPE_CHECKING:
    from compiler.frontends.onnx.importer import Importer

Scope = MutableMapping[str, Any]
"""By ONNX name: a tensor, a list of tensors (a sequence), or None (an empty optional)."""
Operand = Tensor | float | None
Converter = Callable[["Call"], Any]
"""Returns the node's output, or a tuple of its outputs."""

CONVERTERS: dict[str, Converter] = {}
_GLUE = ("Reshape", "Cast", "Transpose")


def converts(*names: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


@dataclass
class Frame:
    """The graph or function body that a node is in."""

    scope: Scope
    opset: int
    prefix: str = ""
    arguments: dict[str, AttributeProto] | None = None
    """The attributes that a function was called with."""
    layers: tuple[str, ...] = ()
    """Set within the definition of a standard op, whose inner nodes are not the user's."""
    depth: int = 0


class Call:
    def __init__(self, importer: Importer, proto: NodeProto, frame: Frame) -> None:
        self.importer, self.emitter, self.proto, self.frame = importer, importer.emitter, proto, frame
        self.op, self.opset = proto.op_type, frame.opset
        self.name = frame.prefix + (proto.name or next(filter(None, proto.output), self.op))
        self.layers = frame.layers or (self.name,)
        self.inputs: list[Any] = [frame.scope[name] if name else None for name in proto.input]
        self.attributes: dict[str, AttributeProto] = {}
        for attribute in proto.attribute:
            actual = (frame.arguments or {}).get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
            if actual is not None:
                self.attributes[attribute.name] = actual
        self._named = False

    def __getitem__(self, position: int) -> Tensor:
        if not isinstance(tensor := self.optional(position), Tensor):
            raise ModelError(f"{self} needs a tensor as its input {position}.")
        return tensor

    def __str__(self) -> str:
        return f"Node '{self.name}' ({self.op})"

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def wants(self, output: int) -> bool:
        return output < len(self.proto.output) and bool(self.proto.output[output])

    def get(self, name: str, default: Any = ...) -> Any:
        """An attribute, with lists as tuples and text decoded. Without a default it is required."""
        if name not in self.attributes:
            if default is ...:
                raise ModelError(f"{self} lacks its attribute '{name}'.")
            return default
        value = helper.get_attribute_value(self.attributes[name])
        if isinstance(value, list):
            return tuple(item.decode() if isinstance(item, bytes) else item for item in value)
        return value.decode() if isinstance(value, bytes) else value

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise ShapeError(f"{self}: axis {axis} does not suit rank {rank}.")
        return axis % rank

    def known(self, tensor: Tensor | None) -> Array | None:
        """The values of a small constant without symbols, if the model holds them."""
        if tensor is None or not self.emitter.is_constant(tensor):
            return None
        try:
            values = self.emitter.evaluate(tensor)
        except ModelError:
            return None
        return None if values is None or values.dtype == object else values

    def numbers(self, position: int, attribute: str = "", default: Any = ...) -> Any:
        """A shape or axes operand as a flat tuple, maybe symbolic. Older opsets give it as `attribute`."""
        tensor = self.optional(position)
        if tensor is None and (attribute or default is not ...):
            return self.get(attribute, default)
        values = self.emitter.evaluate(self[position])
        if values is None:
            self.refuse(
                f"its input '{self.proto.input[position]}' decides a shape or an axis, but is known only at run time. "
                + self._remedy(self[position])
            )
        return tuple(values.reshape(-1).tolist())

    def _remedy(self, operand: Tensor) -> str:
        """Follow shape arithmetic back to the one integer that the data decides, if there is one."""
        names = {value: name for name, value in self.frame.scope.items() if isinstance(value, Tensor)}
        size, current = None, operand
        while (node := current.producer) and current.elements <= SMALL and not current.dtype.is_float:
            size = names.get(current, size) if current.elements == 1 else size
            if not (live := [x for x in node.operands if not self.emitter.is_constant(x)]):
                break
            current = live[0]
        if size is None or self.frame.depth:
            return "Make it a constant, or give fixed sizes in --input-shape"
        return f'State an upper bound for the size behind it by adding "{size}:512" to --input-shape'

    def fixed(self, size: int, what: str) -> int:
        if isinstance(size, Symbolic):
            self.refuse(f"its {what} ({size}) must be a fixed size. Give one in --input-shape")
        return size

    def refuse(self, reason: str) -> NoReturn:
        raise UnsupportedError(f"{self} is not supported: {reason}.")

    def warn(self, message: str) -> None:
        self.importer.warn_once(f"{self}: {message}.")

    def data_size(self, upper: int) -> int:
        self.warn(f"its size depends on the data; it is {at_its_bound(upper)}")
        return self.emitter.data_size(self.name, upper)

    def constant(self, values: Any, dtype: DType = DType.INT64) -> Tensor:
        return self.emitter.graph.add_constant(f"{self.name}:constant", constant_of_array(values, dtype))

    def emit_all(self, op: str, /, *inputs: Operand, **attributes: Any) -> list[Tensor]:
        """Add an IR node. A number among the inputs takes the dtype of the last tensor among them."""
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        operands = [self.constant(x, tensors[-1].dtype) if isinstance(x, int | float) else x for x in inputs]
        while operands and operands[-1] is None:
            operands.pop()
        main = not self._named and (op == self.op or op not in _GLUE)
        self._named |= main
        return self.emitter.emit(op, operands, attributes, self.name if main else f"{self.name}/{op}", self.layers)

    def emit(self, op: str, /, *inputs: Operand, **attributes: Any) -> Tensor:
        return self.emit_all(op, *inputs, **attributes)[0]

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype is dtype else self.emit("Cast", x, to=dtype)

    def reshape(self, x: Tensor, shape: Iterable[int]) -> Tensor:
        """One size may be -1."""
        sizes = list(shape)
        if -1 in sizes:
            others = math.prod(size for size in sizes if size != -1)
            sizes[sizes.index(-1)] = math.prod(x.shape) // others if others else 0
        return x if tuple(sizes) == x.shape else self.emit("Reshape", x, shape=tuple(sizes))

    def transpose(self, x: Tensor, perm: Iterable[int]) -> Tensor:
        order = tuple(perm)
        return x if order == tuple(range(len(x.shape))) else self.emit("Transpose", x, perm=order)

    def narrow(self, x: Tensor, axis: int, start: int, size: int, step: int = 1) -> Tensor:
        if (start, size, step) == (0, x.shape[axis], 1):
            return x
        starts, sizes, steps = [0] * len(x.shape), list(x.shape), [1] * len(x.shape)
        starts[axis], sizes[axis], steps[axis] = start, size, step
        return self.emit("Slice", x, starts=tuple(starts), sizes=tuple(sizes), steps=tuple(steps))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return parts[0] if len(parts) == 1 else self.emit("Concat", *parts, axis=axis)

    def stack(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return self.concat([self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)

    def unstack(self, x: Tensor, axis: int) -> list[Tensor]:
        count = self.fixed(x.shape[axis], "number of steps")
        self.importer.check_size(count)
        parts = self.emit_all("Split", x, axis=axis, sizes=(1,) * count) if count > 1 else [x] * count
        return [self.reshape(part, (*x.shape[:axis], *x.shape[axis + 1 :])) for part in parts]

    def fill(self, value: float, dtype: DType, shape: Iterable[int]) -> Tensor:
        return self.emit("Fill", self.constant(value, dtype), shape=tuple(shape))

    def arange(self, count: int, dtype: DType = DType.INT64, trailing_axes: int = 0) -> Tensor:
        positions = self.emit("Range", self.constant(0, dtype), 1, count=count)
        return self.reshape(positions, (count, *(1,) * trailing_axes))

    def scale(self, x: Tensor, factor: float) -> Tensor:
        if not x.dtype.is_float and isinstance(factor, float) and not factor.is_integer():
            self.refuse(f"it scales {x.dtype} values by {factor:g}. Cast its inputs to a float type")
        return x if factor == 1 else self.emit("Mul", x, factor)
