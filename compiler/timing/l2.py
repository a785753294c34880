"""L2: a write-back LRU over address ranges, which lasts from kernel to kernel; or else a scratchpad."""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from compiler.ir.program import Access
from compiler.target import Chip

MOST_SLICES = 16
SHARE_STEPS = 64
"""Shares are rounded to this many steps, so that a kernel met again in nearly the same state counts as the same."""


class Span(NamedTuple):
    """Bytes of device memory."""

    address: int
    nbytes: int
    kept_share: float = 0.0
    """The share of them that lies in a scratchpad."""


class Residency(NamedTuple):
    """What L2 does for one kernel."""

    hit_shares: tuple[float, ...]
    """For each operand, the share of its first reads that hit. Without a cache, the share that is in the scratchpad."""
    write_back_bytes: float
    """Dirty bytes that the kernel pushes out to DRAM."""


class Visit(NamedTuple):
    """What one task does to L2: the arguments of `L2Cache.run`."""

    accesses: Sequence[Access]
    spans: Sequence[Span]
    overwritten: Span | None = None
    """In DRAM, behind L2's back."""


def visit_of_copy(source: Span | None, destination: Span | None) -> Visit:
    """A missing end is outside the chip. What comes from there lands in DRAM; other copies go through L2."""
    if source is None:
        return Visit((), (), destination)
    if destination is None:
        return Visit((Access(source.nbytes),), (source,))
    return Visit((Access(source.nbytes), Access(written_bytes=destination.nbytes)), (source, destination))


@dataclass(slots=True)
class _Range:
    end: int
    stamp: int
    dirty_share: float


class L2Cache:
    def __init__(self, chip: Chip) -> None:
        self.is_cache = chip.has_cache
        self.capacity = max(1, int(chip.l2_capacity_bytes))
        self._starts: list[int] = []
        self._ranges: dict[int, _Range] = {}
        self._by_age: list[tuple[int, int]] = []  # (stamp, start); entries of ranges since replaced are skipped
        self._used = self._stamp = 0

    def run(self, accesses: Sequence[Access], spans: Sequence[Span], overwritten: Span | None = None) -> Residency:
        """A kernel walks all its operands side by side, so a large one is taken in slices."""
        if not self.is_cache:
            return Residency(tuple(_rounded(span.kept_share) for span in spans), 0.0)
        if overwritten:
            self._remove(overwritten.address, overwritten.address + overwritten.nbytes)
        touched = [
            (index, span.address, min(nbytes, span.nbytes), writes)
            for index, (access, span) in enumerate(zip(accesses, spans))
            for nbytes, writes in ((access.read_bytes, False), (access.written_bytes, True))
            if nbytes and span.nbytes
        ]
        footprint = sum(nbytes for _, _, nbytes, _ in touched)
        slices = min(MOST_SLICES, math.ceil(8 * footprint / self.capacity))
        hits, written_back = [0.0] * len(accesses), 0.0
        for step in range(slices):
            for index, address, nbytes, writes in touched:
                found = self._touch(address + nbytes * step // slices, address + nbytes * (step + 1) // slices, writes)
                hits[index] += 0 if writes else found / nbytes
            written_back += self._evict()
        written_back = _rounded(written_back / footprint) * footprint if footprint else 0.0
        return Residency(tuple(map(_rounded, hits)), written_back)

    def warm(self, visits: Sequence[Visit]) -> None:
        """Leave it as these would. Only the last ones matter, once they touch enough to fill it twice over."""
        count = 8
        while count < len(visits) and _distinct_bytes(visits[-count:]) < 2 * self.capacity:
            count *= 4
        for visit in visits[-count:]:
            self.run(*visit)

    def _touch(self, start: int, end: int, writes: bool) -> int:
        if start == end:
            return 0
        self._stamp += 1
        if (old := self._ranges.get(start)) and old.end == end:  # the usual hit, which need not shift `_starts`
            old.stamp = self._stamp
            if writes:
                old.dirty_share = 1.0
            heapq.heappush(self._by_age, (self._stamp, start))
            return end - start
        found, dirty = self._remove(start, end)
        self._add(start, _Range(end, self._stamp, 1.0 if writes else dirty / (end - start)))
        return found

    def _add(self, start: int, entry: _Range) -> None:
        self._starts.insert(bisect_left(self._starts, start), start)
        self._ranges[start] = entry
        self._used += entry.end - start
        heapq.heappush(self._by_age, (entry.stamp, start))

    def _remove(self, start: int, end: int) -> tuple[int, float]:
        """Returns the bytes that were present, and those that were dirty."""
        starts, found, dirty = self._starts, 0, 0.0
        first, last = bisect_right(starts, start), bisect_left(starts, end)
        if first and self._ranges[starts[first - 1]].end > start:
            first -= 1
        if first == last:
            return 0, 0.0
        overlapping = starts[first:last]
        del starts[first:last]
        for old_start in overlapping:
            old = self._ranges.pop(old_start)
            self._used -= old.end - old_start
            overlap = min(old.end, end) - max(old_start, start)
            found, dirty = found + overlap, dirty + overlap * old.dirty_share
            if old_start < start:
                self._add(old_start, _Range(start, old.stamp, old.dirty_share))
            if old.end > end:
                self._add(end, old)
        return found, dirty

    def _evict(self) -> float:
        written_back = 0.0
        while self._used > self.capacity:
            stamp, start = heapq.heappop(self._by_age)
            if (entry := self._ranges.get(start)) and entry.stamp == stamp:
                del self._ranges[start], self._starts[bisect_left(self._starts, start)]
                cut = min(entry.end, start + self._used - self.capacity)
                self._used -= entry.end - start
                written_back += (cut - start) * entry.dirty_share
                if cut < entry.end:
                    self._add(cut, entry)
        return written_back


@lru_cache(maxsize=2)
def repeated_walk(chip: Chip, visits: tuple[Visit, ...]) -> tuple[Residency, ...]:
    """What L2 does for each visit, in a run that follows another. The estimate and the simulation share it."""
    l2 = L2Cache(chip)
    l2.warm(visits)
    return tuple(l2.run(*visit) for visit in visits)


def _distinct_bytes(visits: Sequence[Visit]) -> int:
    ranges = {
        (span.address, span.address + min(span.nbytes, max(access.read_bytes, access.written_bytes)))
        for visit in visits
        for access, span in zip(visit.accesses, visit.spans)
    }
    nbytes = reached = 0
    for start, end in sorted(ranges):
        nbytes, reached = nbytes + max(0, end - max(start, reached)), max(end, reached)
    return nbytes


def _rounded(share: float) -> float:
    return round(share * SHARE_STEPS) / SHARE_STEPS
