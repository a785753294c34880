"""Who last wrote and read each byte of a memory, for finding tasks that streams and events leave unordered."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Use(NamedTuple):
    """A task, placed in the partial order of streams and events."""

    name: str
    stream: int
    position: int
    """Its place in its stream, from 1."""
    clock: Sequence[int] | Mapping[int, int]
    """For each stream, how many of its tasks come no later than this one."""

    def follows(self, other: Use) -> bool:
        return self.clock[other.stream] >= other.position


class Extent(NamedTuple):
    """Adjacent bytes with one history."""

    content: str
    writer: Use | None
    readers: dict[int, Use]
    """On each stream, the last task that read them since they were written."""


class Usage:
    def __init__(self) -> None:
        self._starts = [0]
        self._extents = [Extent("", None, {})]

    def read(self, use: Use, offset: int, nbytes: int) -> list[Extent]:
        """Note a read, and return the extents that it covers."""
        extents = self._extents[self._cover(offset, nbytes)]
        for extent in extents:
            extent.readers[use.stream] = use
        return extents

    def write(self, use: Use, offset: int, nbytes: int, content: str) -> list[Extent]:
        """Note a write, and return the extents that it replaces."""
        covered = self._cover(offset, nbytes)
        extents = self._extents[covered]
        if extents:
            self._starts[covered], self._extents[covered] = [offset], [Extent(content, use, {})]
        return extents

    def _cover(self, offset: int, nbytes: int) -> slice:
        return slice(self._split(offset), self._split(offset + nbytes))

    def _split(self, offset: int) -> int:
        index = bisect.bisect_left(self._starts, offset)
        if index == len(self._starts) or self._starts[index] != offset:
            content, writer, readers = self._extents[index - 1]
            self._starts.insert(index, offset)
            self._extents.insert(index, Extent(content, writer, dict(readers)))
        return index
