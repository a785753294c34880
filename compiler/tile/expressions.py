"""Integer expressions of loop indices and of values read from tensors, as data.

They are sums in normal form, so `(i + 1) * 64 - i * 64` is the constant 64. A condition is 0 or 1.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from compiler.tile import ranges
from compiler.tile.ranges import Value


class Atom(Struct, frozen=True, order=True, array_like=True, cache_hash=True):
    kind: str
    """"variable", or one of `ranges.OPERATORS`."""
    number: int = 0
    operands: tuple[Expression, ...] = ()


class Expression(Struct, frozen=True, order=True, array_like=True, cache_hash=True):
    constant: int = 0
    terms: tuple[tuple[Atom, int], ...] = ()


def variable(number: int) -> Expression:
    return Expression(0, ((Atom("variable", number), 1),))


def linear(*parts: tuple[Expression, int]) -> Expression:
    """The sum of expressions, each times its factor."""
    totals: dict[Atom, int] = {}
    for expression, factor in parts:
        for atom, coefficient in expression.terms:
            totals[atom] = totals.get(atom, 0) + coefficient * factor
    constant = sum(expression.constant * factor for expression, factor in parts)
    return Expression(constant, tuple(sorted(term for term in totals.items() if term[1])))


def combine(kind: str, *operands: Expression) -> Expression:
    a, b = operands[0], operands[-1]
    if not a.terms and not b.terms:
        return Expression(ranges.OPERATORS[kind](*(operand.constant for operand in operands)))
    if kind == "*" and not (a.terms and b.terms):
        return linear((a, b.constant) if a.terms else (b, a.constant))
    if kind in ("min", "max") and a.terms == b.terms:
        return a if (a.constant < b.constant) == (kind == "min") else b
    if kind in ("//", "%") and not b.terms and all(factor % b.constant == 0 for _, factor in a.terms):
        quotient = Expression(a.constant // b.constant, tuple((x, factor // b.constant) for x, factor in a.terms))
        return quotient if kind == "//" else Expression(a.constant % b.constant)
    return Expression(0, ((Atom(kind, 0, operands), 1),))


def value_of(expression: Expression, values: Mapping[int, Value]) -> Value:
    total: Value = expression.constant
    for atom, factor in expression.terms:
        if atom.operands:
            value = ranges.apply(atom.kind, *(value_of(operand, values) for operand in atom.operands))
        else:
            value = values[atom.number]
        total = total + value * factor
    return total


def upper_bound(expression: Expression, values: Mapping[int, Value]) -> float:
    """Tighter than interval arithmetic where terms cancel inside a minimum, as in `min(i + 64, n) - i`."""
    best = ranges.bounds(value_of(expression, values))[1]
    for atom, factor in expression.terms:
        if atom.kind == ("min" if factor > 0 else "max"):
            rest = linear((expression, 1), (Expression(0, ((atom, factor),)), -1))
            return min(best, *(upper_bound(linear((rest, 1), (arm, factor)), values) for arm in atom.operands))
    return best


def variables_in(expressions: Iterable[Expression]) -> Iterator[int]:
    for expression in expressions:
        for atom, _ in expression.terms:
            yield from variables_in(atom.operands) if atom.operands else [atom.number]
