"""Which independent groups run side by side in one stage, and how they divide the cores."""

import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler.ir import ceil_div
from compiler.ir.program import Engine
from compiler.kernels.staging import blocks_needed
from compiler.partition.flow import Lane, Nodes, Stage
from compiler.partition.pricing import DOUBT, Menu, Price, Pricer

MOST_LANES = 4
LOOK_AHEAD = 32
"""A group starts at most this many places early, which bounds the search and how long its results hold memory."""
_MOST_TRIED = 6
_ROUNDS = 3
_SHARE_OF_L2 = 0.25


class Division(NamedTuple):
    time_us: float
    cores: tuple[int | None, ...]
    blocks: int


class Siblings:
    def __init__(self, pricer: Pricer, overhead_us: Callable[[Menu], float]) -> None:
        self.pricer, self.flow, self.overhead_us = pricer, pricer.flow, overhead_us
        self._divisions: dict[tuple[Menu, ...], Division | None] = {}

    def stages(self, groups: Sequence[Nodes]) -> list[Stage]:
        """Each stage is the next group in order, with those ready beside it that are predicted to pay."""
        index_of = {node: index for index, nodes in enumerate(groups) for node in nodes}
        waiting, readers = [], [list[int]() for _ in groups]
        for index, nodes in enumerate(groups):
            needs = {index_of[need] for node in nodes for need in self.flow.needs[node]} - {index}
            waiting.append(len(needs))
            for need in needs:
                readers[need].append(index)
        ready, stages = [index for index, count in enumerate(waiting) if not count], []
        while ready:
            tried = [heapq.heappop(ready)]
            while ready and ready[0] <= tried[0] + LOOK_AHEAD and len(tried) < _MOST_TRIED:
                tried.append(heapq.heappop(ready))
            chosen, cores = self._choose([groups[index] for index in tried])
            stages.append(tuple(Lane(groups[tried[at]], limit) for at, limit in zip(chosen, cores)))
            for at, index in enumerate(tried):
                if at not in chosen:
                    heapq.heappush(ready, index)
                for reader in readers[index] if at in chosen else ():
                    waiting[reader] -= 1
                    if not waiting[reader]:
                        heapq.heappush(ready, reader)
        return stages

    def division(self, menus: tuple[Menu, ...]) -> Division | None:
        if menus not in self._divisions:
            single = all(len(menu.full.program.phases) == 1 for menu in menus)
            self._divisions[menus] = self._divide(menus) if single else None
        return self._divisions[menus]

    def _choose(self, tried: list[Nodes]) -> tuple[list[int], tuple[int | None, ...]]:
        chosen, lead = [0], tried[0][0]
        if len(tried) == 1 or lead in self.flow.alone or lead.core_limit:
            return chosen, (None,)
        menus = (self.pricer.menu(tried[0]),)
        best = Division(menus[0].full.time_us, (None,), menus[0].full.program.cores)
        for at, nodes in enumerate(tried):
            if at and len(chosen) < MOST_LANES and not self.flow.apart(lead, nodes[0]):
                menu = self.pricer.menu(nodes)
                division = None if self._crowds((*menus, menu)) else self.division((*menus, menu))
                apart_us = best.time_us + menu.full.time_us + self.overhead_us(menu)
                if division and division.time_us * (1 + 2 * DOUBT) < apart_us:
                    chosen, menus, best = [*chosen, at], (*menus, menu), division  # type: ignore[assignment]
        return chosen, best.cores

    def _crowds(self, menus: Sequence[Menu]) -> bool:
        """Branches that advance together hold more of L2 than one after the other, which no stage's price shows."""
        return sum(menu.activation_bytes for menu in menus) > _SHARE_OF_L2 * self.flow.chip.l2_capacity_bytes

    def _divide(self, menus: tuple[Menu, ...]) -> Division | None:
        """Cores go by each group's work, which is its time on its present share, times that share."""
        chip, prices = self.flow.chip, [menu.full for menu in menus]
        needed, available = blocks_needed((price.program for price in prices), chip)
        if needed <= available:
            return Division(self._time_us(prices), (None,) * len(menus), needed)
        if available < len(menus):
            return None
        on_vectors = [price.program.engine is Engine.AI_VECTOR_CORE for price in prices]
        lanes = [chip.vectors_per_cube if vector and not all(on_vectors) else 1 for vector in on_vectors]
        most = shares = [ceil_div(price.program.cores, each) for price, each in zip(prices, lanes)]
        best = None
        for _ in range(_ROUNDS):
            before, shares = shares, _apportioned([p.time_us * s for p, s in zip(prices, shares)], most, available)
            cores = tuple(share * each for share, each in zip(shares, lanes))
            found = [menu.on(limit) for menu, limit in zip(menus, cores)]
            prices = [price for price in found if price]
            if shares == before or len(prices) < len(menus):
                break
            needed, _ = blocks_needed((price.program for price in prices), chip)
            limits = tuple(None if price is menu.full else n for price, menu, n in zip(prices, menus, cores))
            division = Division(self._time_us(prices), limits, needed)
            if needed <= available and (best is None or division.time_us < best.time_us):
                best = division
        return best

    def _time_us(self, prices: Sequence[Price]) -> float:
        return self.pricer.model.side_by_side_us([(price.program.phases[0], price.traffic) for price in prices])


def _apportioned(works: Sequence[float], most: Sequence[int], available: int) -> list[int]:
    """One core each, then core by core to whoever has the most work for each."""
    shares = [1] * len(works)
    for _ in range(available - len(works)):
        neediest = max(range(len(works)), key=lambda at: (shares[at] < most[at], works[at] / shares[at]))
        shares[neediest] += shares[neediest] < most[neediest]
    return shares
