"""The patterns of exchange that collectives are made of, as one rank sees them.

Each leaves a rank with its share of `nbytes`. Run backwards, it gathers the shares again.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from compiler.ir.ranks import Group
from compiler.target.system import DISTANCES, Distance, System
from compiler.timing.collectives.program import Exchange, Round


@dataclass(frozen=True)
class Circle:
    """A group as one of its ranks sees it."""

    system: System
    group: Group
    rank: int

    @property
    def size(self) -> int:
        return len(self.group)

    @cached_property
    def peers(self) -> dict[Distance, tuple[int, ...]]:
        found: dict[Distance, list[int]] = {}
        for other in self.group:
            if other != self.rank:
                found.setdefault(self.system.distance(self.rank, other), []).append(other)
        return {distance: tuple(found[distance]) for distance in DISTANCES if distance in found}

    @cached_property
    def reach(self) -> Distance:
        """The distance between its farthest members."""
        return self.system.distance(min(self.group), max(self.group))

    def split(self, chips: int) -> tuple["Circle", "Circle"]:
        """The members in this rank's block of so many chips; and one member of each block."""
        blocks = {member // chips: member for member in self.group} | {self.rank // chips: self.rank}
        inside = tuple(member for member in self.group if member // chips == self.rank // chips)
        return Circle(self.system, inside, self.rank), Circle(self.system, tuple(blocks.values()), self.rank)

    def direct(self, nbytes_each: float) -> list[Round]:
        """With every peer at once."""
        exchanges = tuple(Exchange(distance, peers, nbytes_each) for distance, peers in self.peers.items())
        return [Round(exchanges)] if exchanges else []

    def uneven(self, nbytes: Sequence[float]) -> list[Round]:
        """With every peer at once, and a size for each member."""
        alike: dict[tuple[Distance, float], list[int]] = {}
        for member, own in zip(self.group, nbytes):
            if member != self.rank:
                alike.setdefault((self.system.distance(self.rank, member), own), []).append(member)
        return [Round(tuple(Exchange(distance, tuple(peers), own) for (distance, own), peers in alike.items()))]

    def ring(self, nbytes: float) -> list[Round]:
        """A ring moves at the pace of its longest hop. A second ring, the other way round, takes half of the data."""
        if self.size == 1:
            return []
        ways = [(self.reach, self._neighbour(1))]
        if self.system.hccl.rings == 2 and self.size > 2:
            ways.append(("package" if "package" in self.peers else self.reach, self._neighbour(-1)))
        each = nbytes / self.size / len(ways)
        return [Round(tuple(Exchange(distance, peer, each) for distance, peer in ways), self.size - 1)]

    def halving(self, nbytes: float) -> list[Round]:
        """Halve the data at each step, the nearest partner first. For a size that is no power of two, this is NHR."""
        return [
            self._hop(stride, (self.size - 1 + stride) // (2 * stride) * nbytes / self.size)
            for stride in self._strides()
        ]

    def doubling(self, nbytes: float) -> list[Round]:
        """Pass the whole buffer, twice as far at each step."""
        return [self._hop(stride, nbytes) for stride in self._strides()]

    def _strides(self) -> list[int]:
        return [2**power for power in range((self.size - 1).bit_length())]

    def _hop(self, stride: int, nbytes: float) -> Round:
        distance = self.system.distance(self.group[0], self.group[stride])
        return Round((Exchange(distance, self._neighbour(stride), nbytes),))

    def _neighbour(self, offset: int) -> tuple[int]:
        return (self.group[(self.group.index(self.rank) + offset) % self.size],)


def marked(rounds: Iterable[Round], **changes: bool) -> list[Round]:
    """The same rounds, with `reduces` or `aligned` set on each exchange."""
    return [own._replace(exchanges=tuple(x._replace(**changes) for x in own.exchanges)) for own in rounds]  # type: ignore[arg-type]
