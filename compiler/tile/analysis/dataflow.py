"""The tile graph: ops with the sizes that they really have, the loops around them, and the memory that they touch."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from compiler.ir import DType, Shape
from compiler.tile.analysis.regions import Region, Strides, meet, regions
from compiler.tile.errors import KernelError, Place
from compiler.tile.ranges import Affine, Counter, Interval, Value
from compiler.tile.statements import PRODUCTS, Axes, Operation, Parameter

Counters = tuple[Counter, ...]
Trips = Mapping[Counter, tuple[int, int]]
"""(first, count) for the counters that do not run through their whole range."""


@dataclass(eq=False, slots=True)
class Storage:
    """The memory of a parameter, a declared tensor or an op's result. It is new in each trip of `counters`."""

    name: str
    dtype: DType
    shape: Shape
    place: Place
    counters: Counters = ()
    parameter: Parameter | None = None
    is_declared: bool = False

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False, slots=True)
class Node:
    """An op, over the valid part of its result. Nodes of one segment lie in the same stretch of code between loops."""

    index: int
    segment: int
    counters: Counters
    pack: int
    operation: Operation
    space: Shape
    tile: Shape

    @property
    def is_product(self) -> bool:
        return self.operation.op in PRODUCTS

    @property
    def runs(self) -> int:
        return math.prod(counter.count for counter in self.counters)


class Variable(NamedTuple):
    """A tensor of the kernel, as a strided window of some storage."""

    storage: Storage
    dtype: DType
    shape: Shape
    valid: Shape
    base: Value
    strides: Shape
    maker: Node | None = None
    """The node whose result it is, so that a reader in the same task can take it from UB."""
    axes: Axes = ()
    """For each axis, the axis of the maker's result that it runs along."""
    seen_at: int | None = None
    """For a window, how many accesses came before it was taken."""
    cover: Strides | None = None
    """The addresses that it lies within, where its own strides cannot be stated."""
    is_exact: bool = True


@dataclass(eq=False, slots=True)
class Access:
    variable: Variable
    node: Node | None
    """None where the scheduler reads an integer."""
    axes: Axes
    """For each axis, the axis of the node's result that it runs along."""
    writes: bool
    order: int
    counters: Counters
    place: Place
    maker: Node | None = None
    """For a read, the node in the same segment that made the value."""
    parallel: bool = False
    adds: bool = False

    @property
    def storage(self) -> Storage:
        return self.variable.storage

    @property
    def is_known(self) -> bool:
        """Its addresses do not depend on data."""
        return not isinstance(self.variable.base, Interval)

    @property
    def window(self) -> Hashable:
        """Equal for accesses to the same elements."""
        x = self.variable
        at = (x.base.first, *x.base.steps.items()) if isinstance(x.base, Affine) else x.base
        return x.storage, id(at) if isinstance(at, Interval) else at, x.valid, x.strides

    @property
    def scope(self) -> Counters:
        """The counters in whose trips it touches the same storage."""
        return self.counters[len(self.storage.counters) :]

    def step(self, counter: Counter) -> int:
        return self.variable.base.steps.get(counter, 0) if isinstance(self.variable.base, Affine) else 0

    def regions(self, trips: Trips | None = None) -> list[Region]:
        """What it touches in these trips; all of its storage if that is not known."""
        x = self.variable
        if isinstance(x.base, Interval):
            return [Region(0, self.storage.elements)]
        start, strides = x.base if isinstance(x.base, int) else x.base.first, list(x.cover or zip(x.valid, x.strides))
        for counter in self.scope:
            first, count = (trips or {}).get(counter, (0, counter.count))
            start += first * self.step(counter)
            strides.append((count, self.step(counter)))
        return regions(start, strides)


@dataclass(slots=True)
class Dataflow:
    nodes: list[Node] = field(default_factory=list)
    accesses: list[Access] = field(default_factory=list)
    """In the order of the source."""
    warnings: list[str] = field(default_factory=list)
    overruns: list[KernelError] = field(default_factory=list)
    """Reads past a tensor's end. A write out of bounds, which often follows, says more."""
    passed_on: set[Storage] = field(default_factory=set)
    """Tensors whose value went straight from its maker into another tensor, and so has no read."""
    guessed: bool = False
    uses_data: bool = False
    """Values read from tensors decide where it writes, or how much."""

    def by_storage(self) -> dict[Storage, list[Access]]:
        result: dict[Storage, list[Access]] = {}
        for access in self.accesses:
            result.setdefault(access.storage, []).append(access)
        return result


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def meet_across(first: Sequence[Access], later: Sequence[Access], counter: Counter) -> int | None:
    """An address that `first` touch in one of the counter's trips, and `later` in a later one."""
    outer = dict.fromkeys(first[0].counters[: counter.depth], (0, 1))
    last = counter.count - 1
    pairs = [((0, 1), (1, last))]
    if len({access.step(counter) for access in (*first, *later)}) > 1:  # otherwise all pairs of trips look alike
        pairs.append(((0, last), (last, 1)))
    for before, after in pairs:
        a = [region for access in first for region in access.regions({**outer, counter: before})]
        b = [region for access in later for region in access.regions({**outer, counter: after})]
        if (address := meet(a, b)) is not None:
            return address
    return None
