"""Offsets for blocks with lifetimes, so that the total is small and no two live blocks overlap.

Time is a partial order: a block may take another's bytes only if streams and events put every use of the old block
before every use of the new one. The pieces of a task-free Concat or Split have lifetimes of their own, and move as one.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from compiler.ir import round_up

BLOCK_ALIGNMENT_BYTES = 512
_COMPARISONS_PER_PIECE = 24
_COMPARISONS = 500_000
"""With the above, the work allowed for finding exactly which pieces are live together, and again for trying orders."""
_LOOK_BACK = 8
"""How many recently freed blocks a new one considers."""
_GOOD_ENOUGH = 1.01


@dataclass(slots=True, eq=False)
class Life:
    first: int = -1
    """The issue order of the first step that uses the bytes; `last` is that of the last."""
    last: int = -1
    born: tuple[int, ...] = ()
    """For each stream, how many of its steps end before any use."""
    released: dict[int, int] = field(default_factory=dict)
    """For each stream that uses them, how many of its steps must end before they are free."""

    def use(self, index: int, stream: int, position: int, seen: tuple[int, ...]) -> None:
        """Note a step, in issue order. `seen` is what ends before it, and `position` its place in its stream."""
        if self.first < 0:
            self.first, self.born = index, seen
        elif len(seen) > 1:
            self.born = tuple(map(min, self.born, seen))
        self.last, self.released[stream] = index, position

    def over_by(self, ended: Sequence[int]) -> bool:
        return all(ended[stream] >= count for stream, count in self.released.items())


@dataclass(slots=True, eq=False)
class Piece:
    block: Block
    start: int
    end: int
    life: Life
    conflicts: list[Piece] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Block:
    nbytes: int
    life: Life = field(default_factory=Life)
    pieces: list[Piece] = field(default_factory=list)
    """Left empty if all its bytes live and die together."""
    offset: int = -1


_ORDERS: tuple[Callable[[Block], tuple[int, ...]], ...] = (
    lambda block: (-block.nbytes, block.life.first),
    lambda block: (block.nbytes * (block.life.first - block.life.last),),
    lambda block: (block.life.first - block.life.last, -block.nbytes),
    lambda block: (-block.nbytes.bit_length(), block.life.first),
    lambda block: (-block.nbytes, -block.life.first),
)


def pack(blocks: Sequence[Block]) -> int:
    """Give each block its offset, and return the total. The blocks must be in order of their first use."""
    for block in blocks:
        block.pieces = block.pieces or [Piece(block, 0, block.nbytes, block.life)]
    pieces = sorted((p for block in blocks for p in block.pieces if p.life.released), key=lambda p: p.life.first)
    if not _find_conflicts(pieces):
        return _recycle(blocks)
    total, offsets = min(_layouts(blocks, pieces), key=lambda layout: layout[0])
    for block, offset in zip(blocks, offsets):
        block.offset = offset
    _prefer_recent(blocks, total)
    return total


def _find_conflicts(pieces: Sequence[Piece]) -> bool:
    """List for each piece those that may be live with it. False if there are too many to list in linear time."""
    floors = list(itertools.accumulate((p.life.born for p in reversed(pieces)), lambda a, b: tuple(map(min, a, b))))
    budget = _COMPARISONS + _COMPARISONS_PER_PIECE * len(pieces)
    active: list[Piece] = []
    for piece, floor in zip(pieces, reversed(floors)):
        if (budget := budget - len(active)) < 0:
            return False
        life = piece.life
        active = [other for other in active if other.life.last >= life.first or not other.life.over_by(floor)]
        for other in active:
            if other.block is not piece.block and (other.life.last >= life.first or not other.life.over_by(life.born)):
                piece.conflicts.append(other)
                other.conflicts.append(piece)
        active.append(piece)
    return True


def _layouts(blocks: Sequence[Block], pieces: Sequence[Piece]) -> Iterator[tuple[int, list[int]]]:
    """Totals and offsets from placing blocks as low as they go, in several orders, until one is as good as can be."""
    changes = [(p.life.first, p.end - p.start) for p in pieces] + [(p.life.last + 1, p.start - p.end) for p in pieces]
    largest_live = max(itertools.accumulate(change for _, change in sorted(changes)), default=0)
    budget, work = _COMPARISONS, sum(1 + len(piece.conflicts) for piece in pieces)
    for key in _ORDERS:
        order = sorted(blocks, key=key)
        for _ in range(4):
            for block in blocks:
                block.offset = -1
            for block in order:
                block.offset = _lowest_offset(_forbidden(block))
            total = max((block.offset + block.nbytes for block in blocks), default=0)
            yield total, [block.offset for block in blocks]
            if total <= largest_live * _GOOD_ENOUGH or (budget := budget - work) < 0:
                return
            order.sort(key=lambda block: block.offset + block.nbytes <= largest_live)  # what stuck out goes first


def _forbidden(block: Block) -> list[tuple[int, int]]:
    """The open intervals of offsets at which it would overlap a block that is placed."""
    return [
        (other.block.offset + other.start - piece.end, other.block.offset + other.end - piece.start)
        for piece in block.pieces
        for other in piece.conflicts
        if other.block.offset >= 0
    ]


def _lowest_offset(forbidden: Iterable[tuple[int, int]]) -> int:
    offset = 0
    for low, high in sorted(forbidden):
        if low >= offset:
            break
        if high > offset:
            offset = round_up(high, BLOCK_ALIGNMENT_BYTES)
    return offset


def _prefer_recent(blocks: Sequence[Block], total: int) -> None:
    """Move each block onto the most recently freed one that costs no memory: those bytes are likely to be in L2."""
    freed = sorted(blocks, key=lambda block: (block.life.last, block.nbytes))
    count = 0
    for block in blocks:
        while freed[count].life.last < block.life.first:
            count += 1
        forbidden = _forbidden(block)
        for old in reversed(freed[max(0, count - _LOOK_BACK) : count]):
            fits = block.nbytes <= 2 * old.nbytes and old.offset + block.nbytes <= total
            if fits and not any(low < old.offset < high for low, high in forbidden):
                block.offset = old.offset
                break


def _recycle(blocks: Sequence[Block]) -> int:
    """For very wide graphs: reuse whole slots, the smallest that fits and then the most recently freed."""
    freed = sorted(range(len(blocks)), key=lambda number: blocks[number].life.last)
    slot_bytes: list[int] = []
    pools: dict[int, list[tuple[int, int, int]]] = {}  # by a stream that used it: (bytes, -last use, block)
    total = count = 0
    for block in blocks:
        while (life := blocks[old := freed[count]].life).last < block.life.first:
            bisect.insort(pools.setdefault(min(life.released), []), (slot_bytes[old], -life.last, old))
            count += 1
        candidates = [
            (slot, pool)
            for pool in pools.values()
            for start in [bisect.bisect_left(pool, (block.nbytes,))]
            for slot in pool[start : start + _LOOK_BACK]
            if blocks[slot[2]].life.over_by(block.life.born)
        ]
        if candidates:
            slot, pool = min(candidates, key=lambda candidate: candidate[0])
            del pool[bisect.bisect_left(pool, slot)]
            block.offset = blocks[slot[2]].offset
            slot_bytes.append(slot[0])
        else:
            block.offset = total
            slot_bytes.append(block.nbytes)
            total += block.nbytes
    return total
