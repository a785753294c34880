"""What an op's gradient rule is, and the pieces that rules share.

A rule takes a `Call` and the gradient of each result, None for a result that the loss does not use. It builds the
gradient of each input from further ops. Whatever it reads of the call must stay in memory from the forward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from compiler.ir import Attributes, Shape, TensorType

Value = Any
"""A handle of the graph builder, which lies above the ops."""


class Call(Protocol):
    """A node of the forward pass, as its rule sees it."""

    @property
    def attributes(self) -> Attributes: ...

    @property
    def given(self) -> int:
        """How many inputs it lists."""

    def type(self, position: int) -> TensorType:
        """That of an input. Unlike its value, this keeps nothing in memory."""

    def input(self, position: int) -> Value:
        """None if it is absent."""

    def output(self, position: int = 0) -> Value: ...

    def wants(self, position: int) -> bool:
        """Whether this input needs a gradient."""

    def op(self, name: str, /, *inputs: Any, **attributes: Any) -> Value: ...


Rule = Callable[..., Sequence[Value]]


def each_input(*rules: Callable[[Call, Value], Value] | None) -> Rule:
    """The rule of an op with one result, from a function for each input. Only those that are wanted are called."""

    def rule(call: Call, dy: Value) -> list[Value]:
        return [own(call, dy) if own and call.wants(position) else None for position, own in enumerate(rules)]

    return rule


def broadcasting(*rules: Callable[[Call, Value], Value] | None) -> Rule:
    """Like `each_input`, for inputs that are broadcast to the result."""

    def rule(call: Call, dy: Value) -> list[Value]:
        wide = enumerate(each_input(*rules)(call, dy))
        return [dx if dx is None else summed_to(call, dx, call.type(position).shape) for position, dx in wide]

    return rule


def summed_to(call: Call, dy: Value, shape: Shape) -> Value:
    """Over the axes along which this shape was broadcast."""
    padded = (1,) * (len(dy.shape) - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size != dy.shape[axis])
    return (call.op("ReduceSum", dy, axes=axes, keepdims=True) if axes else dy).reshape(shape)


def unchanged(call: Call, dy: Value) -> Value:
    return dy
