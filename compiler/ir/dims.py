"""Dimensions: integers, or bounded symbols and arithmetic over them.

A `Symbolic` is an `int` whose value is its size with every symbol at its upper bound. Shape rules written for
integers therefore work on symbols, and tiling and allocation see the bound. `==` is structural (a symbol never
equals a number); `<` and `>` compare the values at the bound. Use `dim_min` and `dim_max` in place of the built-ins.

Expressions are polynomials in normal form, so `(batch * seq * 768) // (batch * seq)` is the plain integer 768.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Shape = tuple[int, ...]
Atom = tuple[Any, ...]  # ("symbol", name, lower, upper), or (operator name, Polynomial, Polynomial)
Polynomial = tuple[tuple[tuple[Atom, ...], int], ...]  # terms: (factors, coefficient)

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "//": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
}


class Symbolic(int):
    terms: Polynomial

    def __new__(cls, terms: Polynomial) -> Symbolic:
        self = super().__new__(cls, _value(terms, {}))
        self.terms = terms
        return self

    def __getnewargs__(self) -> tuple[Any]:
        return (self.terms,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.terms == other.terms

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.terms)

    def __repr__(self) -> str:
        return _text(self.terms)

    def __add__(self, other: Any) -> Any:
        return _dim(self.terms + _terms(other)) if _is_integer(other) else NotImplemented

    def __mul__(self, other: Any) -> Any:
        if not _is_integer(other):
            return NotImplemented
        return _dim(tuple((f + g, a * b) for f, a in self.terms for g, b in _terms(other)))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return _divide(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _divide(other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self


def symbol(name: str, lower: int, upper: int) -> int:
    """A dimension that is bound later to a size from `lower` to `upper`, both included."""
    return upper if lower == upper else Symbolic((((("symbol", name, int(lower), int(upper)),), 1),))


def data_size(number: int, owner: str, upper: int) -> int:
    """A size that the layer `owner` decides from its data as it runs. `number` makes its name unique."""
    return symbol(f"#{number}:{owner}", 0, int(upper))


def at_its_bound(upper: int) -> str:
    """What users are told of such a size."""
    return f"allocated at its upper bound of {int(upper):,}, and timed there unless a count is known (--typical-count)"


def is_data_size(name: str) -> bool:
    return name.startswith("#")


def bounds(dim: int) -> tuple[int, int]:
    """A lower and an upper limit on the dimension; not always tight."""
    return _bounds(_terms(dim))


def dim_min(a: int, b: int) -> int:
    lower, upper = bounds(a - b)
    return a if upper <= 0 else b if lower >= 0 else _opaque("min", a, b)


def dim_max(a: int, b: int) -> int:
    lower, upper = bounds(a - b)
    return a if lower >= 0 else b if upper <= 0 else _opaque("max", a, b)


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, multiple: int) -> int:
    return (a + multiple - 1) // multiple * multiple


def symbols_in(value: Any) -> dict[str, tuple[int, int]]:
    """The symbols in a dimension, or in tuples and dicts of them, with their bounds."""
    if isinstance(value, Symbolic):
        return {name: (lower, upper) for _, name, lower, upper in _symbol_atoms(value.terms)}
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return {name: limits for item in items for name, limits in symbols_in(item).items()}


def bind(value: Any, sizes: Mapping[str, int]) -> Any:
    """Replace symbols in a dimension, or in tuples and dicts of them. A symbol not in `sizes` takes its bound."""
    if isinstance(value, Symbolic):
        return _value(value.terms, sizes)
    if isinstance(value, Mapping):
        return {key: bind(item, sizes) for key, item in value.items()}
    return tuple(bind(item, sizes) for item in value) if type(value) is tuple else value


def _is_integer(value: Any) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


def _terms(dim: int) -> Polynomial:
    return dim.terms if isinstance(dim, Symbolic) else (((), operator.index(dim)),)


def _dim(terms: Polynomial) -> int:
    sums: dict[tuple[Atom, ...], int] = {}
    for factors, coefficient in terms:
        key = tuple(sorted(factors, key=repr))
        sums[key] = sums.get(key, 0) + coefficient
    kept = sorted(((factors, c) for factors, c in sums.items() if c), key=lambda term: (not term[0], repr(term[0])))
    return Symbolic(tuple(kept)) if any(factors for factors, _ in kept) else sums.get((), 0)


def _opaque(name: str, a: int, b: int) -> int:
    return Symbolic(((((name, _terms(a), _terms(b)),), 1),))


def _divide(a: int, b: int) -> int:
    numerator, denominator = _terms(a), _terms(b)
    # Try the quotient of each term by the divisor's first, which finds every quotient that is a single term.
    lead_factors, lead = Counter(denominator[0][0]), denominator[0][1]
    whole = tuple(
        (tuple((Counter(factors) - lead_factors).elements()), coefficient // lead)
        for factors, coefficient in numerator
        if coefficient % lead == 0 and not lead_factors - Counter(factors)
    )
    for quotient in (_dim(whole), *(_dim((term,)) for term in whole)):
        if quotient * b == a:
            return quotient
    if isinstance(b, Symbolic):
        return _opaque("//", a, b)
    rest = a - _dim(whole) * b
    lower, upper = bounds(rest)
    return _dim(whole) + (lower // b if lower // b == upper // b else _opaque("//", rest, b))


def _value(terms: Polynomial, sizes: Mapping[str, int]) -> int:
    def of(atom: Atom) -> int:
        if atom[0] == "symbol":
            return sizes.get(atom[1], atom[3])
        return _OPERATORS[atom[0]](_value(atom[1], sizes), _value(atom[2], sizes))

    return sum(coefficient * math.prod(map(of, factors)) for factors, coefficient in terms)


def _bounds(terms: Polynomial) -> tuple[int, int]:
    def combine(function: Callable[[int, int], int], a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
        inner = [y for y in (-1, 1) if b[0] < y < b[1]]  # a quotient is largest where the divisor is smallest
        corners = [function(x, y) for x in a for y in (*b, *inner)]
        return min(corners), max(corners)

    lower = upper = 0
    for factors, coefficient in terms:
        term = (coefficient, coefficient)
        for atom in factors:
            limits = atom[2:] if atom[0] == "symbol" else combine(_OPERATORS[atom[0]], *map(_bounds, atom[1:]))
            term = combine(operator.mul, term, limits)
        lower, upper = lower + term[0], upper + term[1]
    return lower, upper


def _symbol_atoms(terms: Polynomial) -> Iterator[Atom]:
    for factors, _ in terms:
        for atom in factors:
            yield from [atom] if atom[0] == "symbol" else _symbol_atoms(atom[1] + atom[2])


def _text(terms: Polynomial) -> str:
    def of(atom: Atom) -> str:
        if atom[0] == "symbol":
            return str(atom[1])
        a, b = _text(atom[1]), _text(atom[2])
        return f"(({a})//({b}))" if atom[0] == "//" else f"{atom[0]}({a},{b})"

    products = ("*".join([str(c)] * (c != 1 or not factors) + [of(atom) for atom in factors]) for factors, c in terms)
    return "+".join(products).replace("+-", "-")
