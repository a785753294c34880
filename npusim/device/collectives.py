"""One rank's side of its collectives: meeting the other ranks, and running each round's flows on its own fabric."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Generator, Hashable, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

import simpy

from compiler.errors import PlanError
from compiler.ir.ranks import Group
from compiler.target import Chip
from compiler.target.system import System
from compiler.timing.bandwidth import DRAM
from compiler.timing.collectives import Collective, CollectiveProgram
from compiler.timing.collectives.prices import PricedRound, priced, start_us
from npusim.device.fabric import Fabric
from npusim.device.timeline import RankTask

_PARTNERS = {"send": "receive", "receive": "send"}


class Links:
    """What the ranks of one environment share: the system, and the signals by which they meet."""

    def __init__(self, env: simpy.Environment, system: System, classes: Sequence[Sequence[int]]) -> None:
        self.system = system
        self.stand_ins = {member: members[0] for members in classes for member in members}
        self.signals: dict[Hashable, simpy.Event] = defaultdict(env.event)


class Meeting(NamedTuple):
    """One rank's part in one collective: the signals that it gives, and those that it waits for."""

    signals: dict[Hashable, simpy.Event]
    given: list[Hashable]
    awaited: list[Hashable]

    def at(self, moment: Literal["start", "end"], task: RankTask) -> Generator[simpy.Event, Any, RankTask | None]:
        """Wait until each other rank of the group has come as far. Returns the task that came last, if it waited."""
        for key in self.given:
            self.signals[key, moment].succeed(task)
        last = None
        for key in self.awaited:
            if not (signal := self.signals[key, moment]).triggered:
                last = yield signal
        return last


class Port:
    """A simulated rank's place among the links."""

    def __init__(self, links: Links, rank: int) -> None:
        self.links, self.system, self.rank = links, links.system, rank
        self._turns: Counter[Hashable] = Counter()
        self._channels = cache(self._channels_of)

    def enrol(self, collective: Collective) -> Meeting:
        """As in HCCL, the ranks of a group match their collectives by the order in which they launch them."""
        own, others = self._channels(collective.kind, collective.group)
        self._turns.update(own)
        turns = [self._turns[channel] for channel in own]
        given: list[Hashable] = [(self.rank, channel, turn) for channel, turn in zip(own, turns)]
        awaited: list[Hashable] = [(rank, channel, turns[rank not in collective.group]) for rank, channel in others]
        return Meeting(self.links.signals, given, awaited)

    def _channels_of(self, kind: str, group: Group) -> tuple[list[Hashable], list[tuple[int, Hashable]]]:
        """A member whose stand-in is outside the group comes when that one comes to a group of the same shape."""
        if self.rank not in group or (missing := [rank for rank in group if rank not in self.links.stand_ins]):
            absent = f"rank {missing[0]} does not run" if self.rank in group else f"it runs on rank {self.rank}"
            raise PlanError(f"A collective names the ranks {list(group)}, but {absent}.")
        places = ("group", group), ("shape", tuple(member - group[0] for member in group))
        others = dict.fromkeys(self.links.stand_ins[member] for member in group)
        partner = _PARTNERS.get(kind, kind)
        awaited: list[tuple[int, Hashable]]
        awaited = [(rank, (partner, places[rank not in group])) for rank in others if rank != self.rank]
        return [(kind, place) for place in places], awaited


def run_rounds(
    program: CollectiveProgram, system: System, chip: Chip, fabric: Fabric, exact: bool, expanding_us: float
) -> Generator[simpy.Event, Any, None]:
    """Unless `exact`, the passes of a round after its first go as one, with all their handshakes ahead.

    The AICPU begins on it at `expanding_us`.
    """
    env = fabric.env
    yield env.timeout(start_us(program, system))
    for own in priced(program, system, chip):
        done = -1
        for passes in filter(None, [1] * own.passes if exact else [1, own.passes - 1]):
            yield from _run_passes(own, passes, fabric)
            done += passes
            if (early_us := expanding_us + own.issued_us + done * own.issue_us - env.now) > 0:
                yield env.timeout(early_us)


def _run_passes(own: PricedRound, passes: int, fabric: Fabric) -> Generator[simpy.Event, Any, None]:
    ends = []
    for flow in own.flows:
        links = ((fabric.link(link.name, link.gb_s), float(link.peers)) for link in flow.links)
        usage = ((DRAM, float(flow.dram_bytes_per_byte)), *links)
        ends.append(
            fabric.transfer(passes * flow.nbytes, 1000.0 * flow.limit_gb_s, usage, 1, passes * own.handshake_us)
        )
    yield from ends or [fabric.env.timeout(passes * own.handshake_us)]
