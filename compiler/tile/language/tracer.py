"""The state of a trace. A body that branches on a run-time condition is run once for each path through it."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from compiler.ir import Shape
from compiler.tile import ranges
from compiler.tile.errors import KernelError, Place, user_place
from compiler.tile.expressions import Expression, linear, value_of
from compiler.tile.statements import Body, Branch, Declare, Reshape, Statement, Write, WriteRows

MAX_PATHS = 256
MAX_STATEMENTS = 200_000
_ACTIVE: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


class TileSizes(NamedTuple):
    vector_tile: Shape = ()
    cube_tile: Shape = ()
    label: str = ""
    options: Mapping[Any, Any] = MappingProxyType({})
    """All else that PyPTO lets a kernel set and read back."""


_OUTSIDE: ContextVar[TileSizes] = ContextVar("settings", default=TileSizes())  # noqa: B039
"""What is set outside any kernel, and each starts from."""


@dataclass(slots=True, eq=False)
class Scope:
    """One path through a loop's body, or through the kernel's."""

    place: Place
    choices: list[bool]
    facts: dict[Expression, tuple[float, float]]
    """The bounds that the choices so far put on expressions."""
    forks: list[tuple[Place, Expression]] = field(default_factory=list)
    parts: list[list[Statement]] = field(default_factory=lambda: [[]])
    """The statements before the first fork, then those after each."""
    is_open: bool = True


class Site(NamedTuple):
    """A call that sets a tile shape, with the shape that the source gives it."""

    place: Place
    on_cube: bool
    tile: Shape


class Tracer:
    def __init__(self, tiles: dict[Site, Shape]) -> None:
        self.tiles = tiles
        """The shapes to use in place of the source's. Sites that it lacks are added as they are met."""
        self.scopes: list[Scope] = []
        self.settings = _OUTSIDE.get()
        self.integers: dict[int, ranges.Value] = {}
        """The bounds of the integer variables in scope."""
        self.warnings: dict[str, None] = {}
        self.fetched: set[int] = set()
        """Parameters whose elements are read as integers."""
        self.scattered: set[int] = set()
        self.blank: set[int] = set()
        """Declared tensors to which nothing has been written yet."""
        self.mirrors: dict[tuple[int, int], Place] = {}
        """(target, source): parameters that stand for the same cache, which scatter_update changes in place."""
        self._numbers = self._statements = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def number(self) -> int:
        self._numbers += 1
        return self._numbers

    def emit(self, statement: Statement) -> None:
        self._statements += 1
        if self._statements > MAX_STATEMENTS:
            raise KernelError(f"the kernel has over {MAX_STATEMENTS:,} statements. Use loop() in place of range().")
        self.scopes[-1].parts[-1].append(statement)
        if isinstance(statement, Declare):
            self.blank.add(statement.result)
        elif isinstance(statement, Write | WriteRows | Reshape):  # a reshape may share its memory
            self.blank.discard(statement.source if isinstance(statement, Reshape) else statement.target)

    def warn(self, message: str) -> None:
        self.warnings[f"{user_place()}: {message}"] = None

    def paths(self, place: Place) -> Generator[None, None, Body]:
        """Yields once for each path, which the caller then runs; returns them merged into branches."""
        numbers, settings, integers = self._numbers, self.settings, dict(self.integers)
        highest, finished = numbers, []
        choices: list[bool] = []
        while True:
            # Paths count from the same number, so that they agree on the statements that they share.
            self._numbers, self.settings = numbers, settings
            scope = Scope(place, choices, dict(self.scopes[-1].facts) if self.scopes else {})
            self.scopes.append(scope)
            yield
            if (last := self.scopes.pop()) is not scope:
                raise KernelError("break and return cannot leave this loop. Put the rest under an `if`.", last.place)
            scope.is_open, self.integers, highest = False, dict(integers), max(highest, self._numbers)
            finished.append(scope)
            if not any(choices):
                self._numbers = highest
                return _merged(finished, 0)
            if len(finished) == MAX_PATHS:
                raise KernelError(f"this body has over {MAX_PATHS} paths. Use min, max or where for some `if`s.", place)
            choices = [*choices[: len(choices) - choices[::-1].index(True) - 1], False]

    def decide(self, condition: Expression) -> bool:
        """Whether a condition of 0 or 1 holds on this path. If nothing settles that, the body will be run both ways."""
        scope = self.scopes[-1]
        subject, limit, holds_below = _threshold(condition)
        low, high = ranges.bounds(value_of(subject, self.integers))
        known_low, known_high = scope.facts.get(subject, (-math.inf, math.inf))
        low, high = max(low, known_low), min(high, known_high)
        if high < limit or low >= limit:
            return (high < limit) == holds_below
        if len(scope.forks) == len(scope.choices):
            scope.choices.append(True)
        choice = scope.choices[len(scope.forks)]
        scope.forks.append((user_place(), condition))
        scope.parts.append([])
        scope.facts[subject] = (low, limit - 1) if choice == holds_below else (limit, high)
        return choice


def tracing() -> Tracer | None:
    return _ACTIVE.get()


def current() -> Tracer:
    if tracer := _ACTIVE.get():
        return tracer
    raise KernelError("this call works only inside a kernel. Decorate the function with frontend.jit.")


def in_force() -> TileSizes:
    return tracer.settings if (tracer := tracing()) else _OUTSIDE.get()


def change(**changes: Any) -> None:
    if tracer := tracing():
        tracer.settings = tracer.settings._replace(**changes)
    else:
        _OUTSIDE.set(_OUTSIDE.get()._replace(**changes))


def set_tile(tile: Shape, on_cube: bool) -> None:
    if tracer := tracing():
        tile = tracer.tiles.setdefault(Site(user_place(), on_cube, tile), tile)
    change(**{"cube_tile" if on_cube else "vector_tile": tile})


@contextmanager
def restoring(**changes: Any) -> Iterator[None]:
    """Whatever is set within the block ends with it."""
    before = in_force()
    change(**changes)
    try:
        yield
    finally:
        change(**before._asdict())


def _threshold(condition: Expression) -> tuple[Expression, int, bool]:
    """The condition as a bound: (subject, limit, whether it holds below the limit or from it on)."""
    (atom, factor), *others = condition.terms
    if others or atom.kind != "negative" or (condition.constant, factor) != (0, 1):
        return condition, 1, False
    subject, constant = Expression(0, atom.operands[0].terms), atom.operands[0].constant
    return (subject, -constant, True) if subject.terms[0][1] > 0 else (linear((subject, -1)), constant + 1, False)


def _merged(paths: Sequence[Scope], depth: int) -> Body:
    first = paths[0]
    if depth == len(first.forks):
        return tuple(first.parts[depth])
    place, condition = first.forks[depth]
    if any(path.forks[depth : depth + 1] != [(place, condition)] for path in paths):
        raise KernelError("the body ran differently when traced again. It must not change Python state.", place)
    then, otherwise = ([path for path in paths if path.choices[depth] is choice] for choice in (True, False))
    return (*first.parts[depth], Branch(place, condition, _merged(then, depth + 1), _merged(otherwise, depth + 1)))
