"""The fast fidelity's core: the busiest one stands for all, and skips loop trips once their period repeats."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from compiler.ir.program import Buffer
from compiler.timing.steps import Priced, Repeat
from npusim.device.core import Core, Issued
from npusim.device.fabric import Fabric

SAME_PERIOD = 0.005
LONG_TRIP_TRANSFERS = 6
"""A trip with this many transfers outlasts the buffers, so it settles in one; shorter ones are averaged in pairs."""
MOST_WINDOWS = 6


class _Mark(NamedTuple):
    instruction: Issued
    skipped_us: float

    @property
    def time_us(self) -> float:
        return self.instruction.end_us + self.skipped_us


class SkippingCore(Core):
    """`crowd` lists (bytes, cores): until this core has moved that many bytes, that many cores are still at work."""

    def __init__(
        self, body: Repeat, buffers: Sequence[Buffer], fabric: Fabric, crowd: list[tuple[float, float]]
    ) -> None:
        super().__init__(body, buffers, fabric)
        self.crowd = [*crowd[:-1], (math.inf, crowd[-1][1])]
        self.skipped_us = 0.0

    def _members(self, step: Priced) -> float:
        while self._issued_bytes >= self.crowd[0][0]:
            self.crowd.pop(0)
        return self.crowd[0][1] * step.lanes

    def _paced_loop(self, repeat: Repeat) -> Iterator[Issued]:
        window = 1 if repeat.transfers >= LONG_TRIP_TRANSFERS else 2
        firsts: list[_Mark] = []
        lasts: list[_Mark] = []
        left = repeat.count
        while left:
            crowd, skipped_before = len(self.crowd), self.skipped_us
            gate = yield from self._trip(repeat)
            left -= 1
            if not left:
                break
            assert self._last is not None
            firsts.append(_Mark(gate, skipped_before if repeat.transfers else self.skipped_us))
            lasts.append(_Mark(self._last, self.skipped_us))
            yield gate
            if crowd != len(self.crowd):
                firsts, lasts = [], []
            elif period_us := _period(firsts, lasts, window, max(repeat.pipe_us)):
                same_crowd = (self.crowd[0][0] - self._issued_bytes) / repeat.nbytes if repeat.nbytes else math.inf
                trips = int(min(left, max(0, same_crowd)))
                left -= trips
                self.skipped_us += trips * period_us
                self._issued_bytes += trips * repeat.nbytes
                firsts, lasts = [], []


def _period(firsts: list[_Mark], lasts: list[_Mark], window: int, least_us: float) -> float | None:
    """The time of a trip, once its start and its end advance alike. No trip is shorter than its busiest pipe.

    With two slots to a buffer, long and short trips can take turns, so a single trip must also agree with a pair.
    """
    if len(firsts) < window + 2:
        return None
    ended = [mark for mark in lasts if mark.instruction.end_us < math.inf]
    for trips in range(window, min(3, len(ended))):
        periods = [_mean_us(firsts, 2), _mean_us(firsts, trips), _mean_us(ended, trips)]
        if max(*periods, least_us) - min(periods) <= SAME_PERIOD * max(periods):
            return max(*periods, least_us)
    if len(ended) < MOST_WINDOWS * window:
        return None
    trips = len(ended) // 4 * 2  # it wanders, so take the mean over the later half
    return max(_mean_us(firsts, trips), _mean_us(ended, trips), least_us)


def _mean_us(marks: list[_Mark], trips: int) -> float:
    return (marks[-1].time_us - marks[-1 - trips].time_us) / trips
