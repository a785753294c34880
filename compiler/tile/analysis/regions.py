"""Strided sets of element addresses, and exact questions about them that cost the same however long the strides run."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

MOST_STEPS = 300_000
Strides = tuple[tuple[int, int], ...]
"""(count, stride) pairs."""


class TooIntricate(Exception):
    """The sets repeat with periods so unlike that they would have to be listed."""


class Region(NamedTuple):
    """Runs of `run` addresses. `strides` go from the outermost in, and each repeats the whole of those after it."""

    start: int
    run: int
    strides: Strides = ()

    @property
    def extent(self) -> int:
        return self.run + sum((count - 1) * stride for count, stride in self.strides)

    @property
    def size(self) -> int:
        return self.run * math.prod(count for count, _ in self.strides)


Tagged = tuple[Hashable, Region]


def regions(start: int, strides: Iterable[tuple[int, int]]) -> list[Region]:
    """The addresses `start + sum(i * stride)`, with each i below its count. Strides may interleave or repeat."""
    pairs = list(strides)
    if any(count < 1 for count, _ in pairs):
        return []
    start += sum((count - 1) * stride for count, stride in pairs if stride < 0)
    nested, starts, extent = [(1, 1)], [start], 1
    for stride, count in sorted((abs(stride), count) for count, stride in pairs if count > 1 and stride):
        inner_count, inner_stride = nested[-1]
        if stride % inner_stride == 0 and stride <= inner_count * inner_stride:
            nested[-1] = inner_count + (count - 1) * stride // inner_stride, inner_stride
        elif stride >= extent:
            nested.append((count, stride))
        elif len(starts) * count > MOST_STEPS // 10:
            raise TooIntricate
        else:
            starts = [at + index * stride for at in starts for index in range(count)]
            continue
        extent += (count - 1) * stride
    return [Region(at, nested[0][0], tuple(nested[:0:-1])) for at in starts]


def first_gap(wanted: Iterable[Region], present: Iterable[Region]) -> int | None:
    """The lowest address of `wanted` that none of `present` has."""
    items: list[Tagged] = [*((True, region) for region in wanted), *((False, region) for region in present)]
    return _Search(lambda tags, solid: True in tags and False not in solid).first(items)


def first_overlap(items: Iterable[Tagged]) -> int | None:
    """The lowest address that regions with different tags share."""
    return _Search(lambda tags, _: len(tags) > 1).first(list(items))


def meet(a: Iterable[Region], b: Iterable[Region]) -> int | None:
    return first_overlap([*((0, region) for region in a), *((1, region) for region in b)])


class _Search:
    """Cuts the addresses where a region begins or ends. Between cuts all repeat, so one common period decides."""

    def __init__(self, possible: Callable[[set[Hashable], set[Hashable]], bool]) -> None:
        self.possible = possible
        """Given the tags of the regions over a stretch, and of those that fill it: might an answer lie there?"""
        self.steps = 0

    def first(self, items: list[Tagged], low: float = -math.inf, high: float = math.inf) -> int | None:
        changes: dict[int, list[int]] = {}
        for index, (_, region) in enumerate(items):
            begin, end = _span(region)
            if max(begin, low) < min(end, high):
                changes.setdefault(int(max(begin, low)), []).append(index)
                changes.setdefault(int(min(end, high)), []).append(index)
        live: dict[int, Tagged] = {}
        for begin, end in itertools.pairwise(sorted(changes)):
            for index in changes[begin]:
                if live.pop(index, None) is None:
                    live[index] = items[index]
            self._spend(len(live))
            if (found := self._within(list(live.values()), begin, end)) is not None:
                return found
        return None

    def _within(self, live: list[Tagged], begin: int, end: int) -> int | None:
        if not self.possible({tag for tag, _ in live}, {tag for tag, region in live if not region.strides}):
            return None
        periods = {region.strides[0][1] for _, region in live if region.strides}
        if not periods:
            return begin
        end, longest, parts = min(end, begin + math.lcm(*periods)), max(periods), []
        for tag, region in live:
            if not region.strides or region.strides[0][1] < longest:
                parts.append((tag, region))
                continue
            first, last = max(0, (begin - region.start) // longest), (end - 1 - region.start) // longest
            self._spend(last + 1 - first)
            parts += [
                (tag, Region(region.start + i * longest, region.run, region.strides[1:]))
                for i in range(first, last + 1)
            ]
        return self.first(parts, begin, end)

    def _spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MOST_STEPS:
            raise TooIntricate


def _span(region: Region) -> tuple[int, int]:
    """A stretch over which it repeats, starting on a multiple of its stride if it can, so that columns line up."""
    if not region.strides:
        return region.start, region.start + region.run
    count, stride = region.strides[0]
    lead = region.start % stride
    begin = region.start - lead if lead + region.extent - (count - 1) * stride <= stride else region.start
    return begin, begin + count * stride
