"""Integers over whole ranges of loop trips, so that a loop can be followed without running it.

A value is a plain `int`, an `Affine` function of loop counters, or an `Interval` where it comes from data. An operation
whose outcome differs within a counter's range raises `Split`, and the loop is then followed again in parts.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

OPERATORS: dict[str, Callable[..., int]] = {
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
    "negative": lambda a: int(a < 0),
}


@dataclass(frozen=True, eq=False, slots=True)
class Counter:
    """Runs from 0 to `count` - 1 over trips that all do the same work."""

    count: int
    depth: int
    family: object = None
    """Shared by the parts into which one run of a loop was split."""
    parallel: bool = False


class Split(Exception):
    """Cut the counter's range at `cuts`, or else into an outer and an inner loop of `period` trips."""

    def __init__(self, counter: Counter, cuts: Sequence[int] = (), period: int = 1) -> None:
        self.counter, self.cuts, self.period = counter, cuts, period


@dataclass(frozen=True, slots=True)
class Affine:
    first: int
    """Its value with every counter at 0."""
    steps: dict[Counter, int]

    def __add__(self, other: Value) -> Value:
        if isinstance(other, int):
            return Affine(self.first + other, self.steps)
        if isinstance(other, Interval):
            return other + self
        steps = {c: step for c in self.steps | other.steps if (step := self.steps.get(c, 0) + other.steps.get(c, 0))}
        return Affine(self.first + other.first, steps) if steps else self.first + other.first

    def __mul__(self, factor: int) -> Value:
        return Affine(self.first * factor, {c: step * factor for c, step in self.steps.items()}) if factor else 0

    __radd__ = __add__


@dataclass(frozen=True, slots=True)
class Interval:
    low: float = -math.inf
    high: float = math.inf
    awaits: Counter | None = None
    """It would be known if this counter's trips were followed one by one."""

    def __add__(self, other: Value) -> Value:
        low, high = bounds(other)
        return Interval(self.low + low, self.high + high, self.awaits or getattr(other, "awaits", None))

    def __mul__(self, factor: int) -> Value:
        low, high = sorted((self.low * factor, self.high * factor))
        return Interval(low, high, self.awaits) if factor else 0

    __radd__ = __add__


Value = int | Affine | Interval


def counting(counter: Counter) -> Value:
    return Affine(0, {counter: 1}) if counter.count > 1 else 0


def bounds(value: Value) -> tuple[float, float]:
    if isinstance(value, int):
        return value, value
    if isinstance(value, Interval):
        return value.low, value.high
    spans = [step * (counter.count - 1) for counter, step in value.steps.items()]
    return value.first + sum(span for span in spans if span < 0), value.first + sum(span for span in spans if span > 0)


def outermost(*values: Value) -> Counter | None:
    """The first counter on which these values depend, or whose trips they wait for."""
    counters = [counter for value in values if isinstance(value, Affine) for counter in value.steps]
    counters += [value.awaits for value in values if isinstance(value, Interval) and value.awaits]
    return min(counters, key=lambda counter: counter.depth, default=None)


def one_by_one(counter: Counter) -> Split:
    return Split(counter, range(1, counter.count))


def apply(kind: str, *operands: Any) -> Value:
    """One of `OPERATORS`, over every trip at once."""
    kinds = set(map(type, operands))
    if kinds == {int}:
        return OPERATORS[kind](*operands)
    if Interval in kinds:
        return _on_intervals(kind, *operands)
    if kind == "negative":
        return int(_is_negative(operands[0]))
    a, b = operands
    if kind in ("min", "max"):
        difference = a + b * -1
        a_is_less = bounds(difference)[1] <= 0 or (bounds(difference)[0] < 0 and _is_negative(difference))
        return a if a_is_less == (kind == "min") else b
    if kind == "*" and int in kinds:
        return a * b if isinstance(b, int) else b * a
    if kind == "*" or not isinstance(b, int):
        raise one_by_one(outermost(a, b))  # type: ignore[arg-type]
    quotient = _quotient(a, b) if b > 0 else _quotient(a * -1, -b)
    return quotient if kind == "//" else a + quotient * -b


def _is_negative(value: Affine) -> bool:
    """Splits off the few trips of one counter in which the sign changes, or failing that takes the outermost apart."""
    low, high = map(int, bounds(value))
    if high < 0 or low >= 0:
        return high < 0
    zones = []
    for counter, step in value.steps.items():
        # At trip t, the other counters take the value from `least + t * step` to `most + t * step`.
        span = step * (counter.count - 1)
        least, most = low - min(span, 0), high - max(span, 0)
        first, end = (-(most // step), -(least // step)) if step > 0 else (least // -step + 1, most // -step + 1)
        cuts = range(max(first, 1), min(end, counter.count - 1) + 1)
        zones.append((len(cuts) > 3, counter.depth, counter, cuts))
    *_, counter, cuts = min(zones, key=lambda zone: zone[:2])
    raise Split(counter, cuts)


def _quotient(value: Affine, divisor: int) -> Value:
    whole = {counter: step // divisor for counter, step in value.steps.items() if step % divisor == 0}
    rest = Affine(value.first, {counter: step for counter, step in value.steps.items() if counter not in whole})
    low, high = (int(end) // divisor for end in bounds(rest))
    if low == high:
        return Affine(low, whole) if whole else low
    for counter, step in rest.steps.items():
        if counter.count > (period := divisor // math.gcd(step, divisor)):
            raise Split(counter, period=period)
    _is_negative(Affine(rest.first - (low + 1) * divisor, rest.steps))
    raise AssertionError("a value on both sides of a multiple always splits")


def _on_intervals(kind: str, *operands: Value) -> Value:
    (low, high), (other_low, other_high) = bounds(operands[0]), bounds(operands[-1])
    if kind == "negative":
        low, high = int(high < 0), int(low < 0)
    elif kind in ("min", "max"):
        low, high = OPERATORS[kind](low, other_low), OPERATORS[kind](high, other_high)
    elif kind == "*":
        products = [a * b if a and b else 0 for a in (low, high) for b in (other_low, other_high)]
        low, high = min(products), max(products)
    elif kind == "%" and other_low > 0:
        low, high = 0, other_high - 1
    elif kind == "//" and other_low == other_high > 0:
        low, high = (end if math.isinf(end) else end // other_low for end in (low, high))
    else:
        low, high = -math.inf, math.inf
    awaits = outermost(*(operand for operand in operands if isinstance(operand, Interval)))
    return int(low) if low == high else Interval(low, high, awaits)
