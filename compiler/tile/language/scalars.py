"""Symbolic integers: loop indices, dynamic sizes, and elements read from tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from numbers import Integral
from typing import Any

import numpy as np

from compiler.ir import Shape
from compiler.tile.errors import KernelError
from compiler.tile.expressions import Expression, combine, linear, variables_in
from compiler.tile.language.tracer import current

_ONE = Expression(1)


def is_integer(value: Any) -> bool:
    return isinstance(value, Scalar | Integral | np.bool_)


def _less(a: Expression, b: Expression) -> Expression:
    return combine("negative", linear((a, 1), (b, -1)))


def _at_most(a: Expression, b: Expression) -> Expression:
    return _less(a, linear((b, 1), (_ONE, 1)))


def _differs(a: Expression, b: Expression) -> Expression:
    return linear((_less(a, b), 1), (_less(b, a), 1))


def _divided(kind: str, a: Expression, b: Expression) -> Expression:
    if b == Expression(0):
        raise KernelError("an index is divided by zero.")
    return combine(kind, a, b)


def _operator(rule: Callable[[Expression, Expression], Expression], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Scalar, other: Any) -> Any:
        if isinstance(other, float):
            return self._as_number(other)
        if not is_integer(other):
            return NotImplemented
        operands = self.expression, Scalar(other).expression
        return Scalar(rule(*(operands[::-1] if reflected else operands)))

    return method


def _both_ways(rule: Callable[[Expression, Expression], Expression]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(rule), _operator(rule, reflected=True)


class Scalar:
    """An integer that is known only when the kernel runs. A comparison gives 0 or 1, on which `if` branches."""

    __array_ufunc__ = None
    expression: Expression

    def __init__(self, value: Scalar | Expression | int = 0) -> None:
        if not isinstance(value, Expression) and not is_integer(value):
            raise KernelError(f"a whole number is needed here, not {value!r:.60}.")
        value = value.expression if isinstance(value, Scalar) else value
        self.expression = value if isinstance(value, Expression) else Expression(int(value))

    __add__, __radd__ = _both_ways(lambda a, b: linear((a, 1), (b, 1)))
    __sub__, __rsub__ = _both_ways(lambda a, b: linear((a, 1), (b, -1)))
    __mul__, __rmul__ = _both_ways(lambda a, b: combine("*", a, b))
    __floordiv__, __rfloordiv__ = _both_ways(lambda a, b: _divided("//", a, b))
    __truediv__, __rtruediv__ = __floordiv__, __rfloordiv__
    __mod__, __rmod__ = _both_ways(lambda a, b: _divided("%", a, b))
    __and__, __rand__ = _both_ways(lambda a, b: combine("min", _truth(a), _truth(b)))
    __or__, __ror__ = _both_ways(lambda a, b: combine("max", _truth(a), _truth(b)))
    __lt__, __gt__ = _both_ways(_less)
    __le__, __ge__ = _both_ways(_at_most)
    __ne__ = _operator(_differs)
    __eq__ = _operator(lambda a, b: linear((_ONE, 1), (_differs(a, b), -1)))
    __hash__ = object.__hash__

    def __neg__(self) -> Scalar:
        return self * -1

    def __pos__(self) -> Scalar:
        return self

    def __invert__(self) -> Scalar:
        return self == 0

    def min(self, other: Scalar | int) -> Scalar:
        return Scalar(combine("min", self.expression, Scalar(other).expression))

    def max(self, other: Scalar | int) -> Scalar:
        return Scalar(combine("max", self.expression, Scalar(other).expression))

    def as_variable(self) -> Scalar:
        """A hint to PyPTO's code generator."""
        return self

    def __bool__(self) -> bool:
        if not self.expression.terms:
            return bool(self.expression.constant)
        return current().decide(_truth(expression_of(self)))

    def __index__(self) -> int:
        raise KernelError(
            "a loop index or dynamic size is symbolic, so it cannot index a Python list, size a range() or become "
            "a number. Use loop() over it, or range() over plain integers."
        )

    def _as_number(self, other: float) -> Any:
        raise KernelError(f"a symbolic integer cannot be combined with the float {other}. Put it in a tensor first.")

    def __repr__(self) -> str:
        return "<symbolic integer>" if self.expression.terms else str(self.expression.constant)


def _truth(value: Expression) -> Expression:
    """1 where the value is not 0."""
    (atom, factor), *others = value.terms or [(None, 0)]
    is_comparison = atom and not others and atom.kind == "negative" and (value.constant, factor) == (0, 1)
    return value if is_comparison else _differs(value, Expression(0))


def symbolic_scalar(value: Scalar | int = 0) -> Scalar:
    return Scalar(value)


def cond(condition: Any) -> Any:
    """Marks a run-time condition. A bare `if` on a symbolic integer does the same."""
    return condition


def least(*values: Scalar | int) -> Scalar:
    return reduce(Scalar.min, values[1:], Scalar(values[0]))


def greatest(*values: Scalar | int) -> Scalar:
    return reduce(Scalar.max, values[1:], Scalar(values[0]))


def ceildiv(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def expression_of(value: Any) -> Expression:
    expression = Scalar(value).expression
    if expression.terms and not current().integers.keys() >= set(variables_in([expression])):
        raise KernelError("this uses the index of a loop that has ended, or an integer that was read inside one.")
    return expression


def expressions_of(values: Any, rank: int, what: str) -> tuple[Expression, ...]:
    if not isinstance(values, Sequence) or len(values) != rank:
        raise KernelError(f"{what} must list {rank} integers, one for each axis, but it is {values!r:.80}.")
    return tuple(map(expression_of, values))


def fixed(value: Any, what: str) -> int:
    """An integer that is the same in every trip; a dynamic size will do."""
    if not is_integer(value) or (expression := Scalar(value).expression).terms:
        raise KernelError(
            f"{what} must be a whole number that no loop index or tensor value changes, not {value!r:.60}."
        )
    return expression.constant


def fixed_shape(values: Any, what: str) -> Shape:
    if not isinstance(values, Sequence) or isinstance(values, str):
        raise KernelError(f"{what} must be a list of sizes, not {values!r:.60}.")
    return tuple(fixed(value, f"each size in {what}") for value in values)
