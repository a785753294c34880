"""Offsets for blocks with lifetimes, so that the total is small and no two live blocks overlap.

Time is a partial order: a block may take another's bytes only if streams and events put every use of the old block
before every use of the new one.
"""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

_COMPARISONS_PER_BLOCK = 48
_COMPARISONS = 500_000
"""With the above, the work allowed for finding exactly which blocks are live together."""
_LOOK_BACK = 8
"""How many recently freed blocks a new one considers."""


@dataclass(slots=True, eq=False)
class Block:
    nbytes: int
    first: int
    """The issue order of the first step that uses it; `last` is that of the last."""
    born: tuple[int, ...]
    """For each stream, how many of its steps end before any use of this block."""
    last: int = 0
    released: dict[int, int] = field(default_factory=dict)
    """For each stream that uses it, how many of its steps must end before it is free."""

    def free_by(self, ended: Sequence[int]) -> bool:
        return all(ended[stream] >= count for stream, count in self.released.items())


def pack(blocks: Sequence[Block]) -> list[int]:
    """An offset for each block. The blocks must be in order of `first`."""
    conflicts = _conflicts(blocks)
    if conflicts is None:
        return _recycle(blocks)
    sizes = [block.nbytes for block in blocks]
    floor = _largest_live_bytes(blocks)
    orders: list[Callable[[int], tuple[int, ...]]] = [
        lambda i: (-sizes[i], i),
        lambda i: (-sizes[i] * (blocks[i].last - blocks[i].first), i),
        lambda i: (blocks[i].first - blocks[i].last, -sizes[i]),
        lambda i: (-sizes[i].bit_length(), i),
        lambda i: (-sizes[i], -i),
    ]
    best: list[int] = []
    total = 0
    for key in orders:
        order = sorted(range(len(blocks)), key=key)
        for _ in range(3):
            offsets = _lowest_fit(order, sizes, conflicts)
            height = max(map(int.__add__, offsets, sizes), default=0)
            if not best or height < total:
                best, total = offsets, height
            if total <= floor * 1.01:
                return _prefer_recent(blocks, best, total, conflicts)
            order.sort(key=lambda i: offsets[i] + sizes[i] <= floor)  # what stuck out goes first next time
    return _prefer_recent(blocks, best, total, conflicts)


def _largest_live_bytes(blocks: Sequence[Block]) -> int:
    changes = sorted(change for b in blocks for change in ((b.first, b.nbytes), (b.last + 1, -b.nbytes)))
    return max(itertools.accumulate(change for _, change in changes), default=0)


def _conflicts(blocks: Sequence[Block]) -> list[list[int]] | None:
    """For each block, those that may be live with it; None if there are too many to list in linear time."""
    floors = list(itertools.accumulate((b.born for b in reversed(blocks)), lambda a, b: tuple(map(min, a, b))))[::-1]
    budget = _COMPARISONS + _COMPARISONS_PER_BLOCK * len(blocks)
    conflicts: list[list[int]] = []
    active: list[int] = []
    for index, block in enumerate(blocks):
        if (budget := budget - len(active)) < 0:
            return None
        active = [i for i in active if blocks[i].last >= block.first or not blocks[i].free_by(floors[index])]
        conflicts.append([i for i in active if blocks[i].last >= block.first or not blocks[i].free_by(block.born)])
        for other in conflicts[index]:
            conflicts[other].append(index)
        active.append(index)
    return conflicts


def _lowest_fit(order: Sequence[int], sizes: Sequence[int], conflicts: Sequence[Sequence[int]]) -> list[int]:
    offsets = [-1] * len(sizes)
    for index in order:
        offset = 0
        for start, size in sorted([(offsets[i], sizes[i]) for i in conflicts[index] if offsets[i] >= 0]):
            if start - offset >= sizes[index]:
                break
            offset = max(offset, start + size)
        offsets[index] = offset
    return offsets


def _prefer_recent(
    blocks: Sequence[Block], offsets: list[int], total: int, conflicts: Sequence[Sequence[int]]
) -> list[int]:
    """Move each block onto the most recently freed one that costs no memory: those bytes are likely to be in L2."""
    freed = sorted(range(len(blocks)), key=lambda i: (blocks[i].last, blocks[i].nbytes))
    count = 0
    for index, block in enumerate(blocks):
        while blocks[freed[count]].last < block.first:
            count += 1
        for old in reversed(freed[max(0, count - _LOOK_BACK) : count]):
            start, end = offsets[old], offsets[old] + block.nbytes
            if start == offsets[index]:
                break
            if 2 * blocks[old].nbytes < block.nbytes or end > total:
                continue
            if all(offsets[i] >= end or offsets[i] + blocks[i].nbytes <= start for i in conflicts[index]):
                offsets[index] = start
                break
    return offsets


def _recycle(blocks: Sequence[Block]) -> list[int]:
    """For very wide graphs: reuse whole slots, the smallest that fits and then the most recently freed."""
    freed = sorted(range(len(blocks)), key=lambda i: blocks[i].last)
    offsets: list[int] = []
    slot_bytes: list[int] = []
    pools: dict[int, list[tuple[int, int, int]]] = {}  # by a stream that last used it: (bytes, -last use, block)
    total = count = 0
    for block in blocks:
        while blocks[old := freed[count]].last < block.first:
            bisect.insort(pools.setdefault(min(blocks[old].released), []), (slot_bytes[old], -blocks[old].last, old))
            count += 1
        candidates = [
            (slot, pool)
            for pool in pools.values()
            for start in [bisect.bisect_left(pool, (block.nbytes,))]
            for slot in pool[start : start + _LOOK_BACK]
            if blocks[slot[2]].free_by(block.born)
        ]
        if candidates:
            slot, pool = min(candidates, key=lambda candidate: candidate[0])
            del pool[bisect.bisect_left(pool, slot)]
            offsets.append(offsets[slot[2]])
            slot_bytes.append(slot[0])
        else:
            offsets.append(total)
            slot_bytes.append(block.nbytes)
            total += block.nbytes
    return offsets
