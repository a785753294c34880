"""Loops, whose bodies are traced and not run."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from compiler.tile import ranges
from compiler.tile.errors import KernelError, user_place
from compiler.tile.expressions import value_of, variable
from compiler.tile.language.scalars import Scalar, expression_of, fixed
from compiler.tile.language.tracer import current
from compiler.tile.statements import Loop


class Index(Scalar):
    begins: Scalar
    ends: Scalar


def loop(
    *limits: Scalar | int,
    name: str = "",
    idx_name: str = "",
    unroll_list: Iterable[int] | None = None,
    submit_before_loop: bool = False,
    parallel: bool = False,
) -> Iterator[Scalar]:
    """`range` with a symbolic index. `parallel` promises that no two trips write the same element."""
    start, trips, step = _range(limits)
    pack = _factors(unroll_list)[0]
    return _trips(start, trips, step, start, start + trips * step, idx_name, parallel, pack)


def loop_unroll(
    *limits: Scalar | int,
    name: str = "",
    idx_name: str = "",
    unroll_list: Iterable[int] | None = None,
    submit_before_loop: bool = False,
    parallel: bool = False,
) -> Iterator[tuple[Scalar, int]]:
    """Yields (index, factor), and the body handles `factor` steps. The largest factor takes all that it can."""
    (first, left, step), factors = _range(limits), _factors(unroll_list)
    for larger, smaller in itertools.pairwise(factors):
        if larger % smaller:
            raise KernelError(f"in unroll_list, {smaller} does not divide {larger}. Use factors such as [8, 4, 1].")
    start, end, left = first, first + left * step, left.max(0)
    for factor in factors:
        for index in _trips(start, left // factor, step * factor, first, end, idx_name, parallel, 1):
            yield index, factor
        start, left = start + left // factor * factor * step, left % factor


def is_loop_begin(index: Scalar) -> Scalar:
    return _checked(index).begins


def is_loop_end(index: Scalar) -> Scalar:
    return _checked(index).ends


def _checked(index: Any) -> Index:
    if not isinstance(index, Index):
        raise KernelError("this needs a loop's own index, not a number or an expression of it.")
    return index


def _range(limits: tuple[Scalar | int, ...]) -> tuple[Scalar, Scalar, int]:
    """The start, the number of trips and the step."""
    if not 1 <= len(limits) <= 3:
        raise KernelError("a loop takes (stop), (start, stop) or (start, stop, step).")
    start, stop = map(Scalar, limits[:2] if len(limits) > 1 else (0, limits[0]))
    step = fixed(limits[2], "a loop's step") if len(limits) == 3 else 1
    if not step:
        raise KernelError("a loop's step cannot be 0.")
    return start, ((stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step), step


def _factors(unroll_list: Iterable[int] | None) -> list[int]:
    if not isinstance(unroll_list or (), Iterable):
        raise KernelError(f"unroll_list must be a list such as [8, 4, 1], not {unroll_list!r:.60}.")
    factors = sorted({1, *(fixed(factor, "each factor in unroll_list") for factor in unroll_list or ())}, reverse=True)
    if factors[-1] < 1:
        raise KernelError(f"the factors in unroll_list must be positive, not {factors[-1]}.")
    return factors


def _trips(
    start: Scalar, trips: Scalar, step: int, first: Scalar, end: Scalar, name: str, parallel: bool, pack: int
) -> Iterator[Scalar]:
    """`first` and `end` bound the whole loop, of which these trips may be a part."""
    tracer, place, count = current(), user_place(), expression_of(trips)
    if not count.terms and count.constant < 1:
        return
    once = not count.terms and count.constant == 1
    number = 0 if once else tracer.number()
    index = Index(expression_of(start) if once else variable(number))
    sign = 1 if step > 0 else -1
    index.begins, index.ends = index * sign <= first * sign, (index + step) * sign >= end * sign
    if once:  # no loop at all, so its tensors live on after it
        yield index
        return
    ends = [value_of(expression_of(x), tracer.integers) for x in (start, start + (trips - 1) * step)][::sign]
    tracer.integers[number] = ranges.Interval(ranges.bounds(ends[0])[0], ranges.bounds(ends[1])[1])
    paths = tracer.paths(place)
    try:
        while True:
            next(paths)
            yield index
    except StopIteration as finished:
        body = finished.value
    del tracer.integers[number]
    spelt = re.search(r"\bfor\s+\(?(\w+)", place.text)
    name = str(name) or (spelt[1] if spelt else "index")
    tracer.emit(Loop(place, number, name, expression_of(start), count, step, body, bool(parallel), pack))
