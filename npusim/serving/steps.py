"""What a step costs, and the record of the steps that a server took."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from npusim.serving.engine import Mode
from npusim.serving.scheduler import Batch

PARTS = ("prefill", "decode", "link", "host")


class StepCost(NamedTuple):
    stages_us: tuple[float, ...]
    """How long it holds each stage of the pipeline."""
    parts_us: tuple[float, float, float, float]
    """Their sum, split into `PARTS`. The host's part is what the device waits for it."""
    mode: Mode
    padded_tokens: int
    batch: Batch
    """That of the slowest of the ranks that step together."""
    lead_us: float = 0.0
    """So long before its end, the host has launched it all and turns to the next."""


@dataclass(slots=True)
class StepSeries:
    """One step, or several in which the same sequences only decode. Each of those takes `growth_us` longer."""

    replica: int
    start_us: float
    cost: StepCost
    """Of the first."""
    decoding: int
    prefill_tokens: int
    prefilling: int
    """Sequences. Like the two counts above, it is summed over the ranks that step together."""
    completed: int
    waiting: int
    kv_share: float
    paused: int = 0
    """Sequences that would decode, but wait for the prompts."""
    count: int = 1
    growth_us: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)
    """Of each of `PARTS`."""
    stalled_us: float = 0.0
    """What each waits between stages, for other batches."""

    @property
    def first_us(self) -> float:
        return sum(self.cost.parts_us) + self.stalled_us

    def start_of(self, step: int) -> float:
        return self.start_us + step * self.first_us + step * (step - 1) / 2 * sum(self.growth_us)

    @property
    def end_us(self) -> float:
        return self.start_of(self.count)

    def part_us(self, part: int) -> float:
        return self.count * (self.cost.parts_us[part] + (self.count - 1) / 2 * self.growth_us[part])

    def begun_before(self, time_us: float) -> int:
        return max(1, bisect_left(range(self.count), time_us, key=self.start_of))


def slowest_of(history: Sequence[StepSeries]) -> int:
    """The number of the step that takes longest: the first of those that tie."""
    slowest, longest_us, first = 0, 0.0, 0
    for steps in history:
        growing_us = sum(steps.growth_us)
        later = steps.count - 1 if growing_us > 0 else 0
        if (duration_us := steps.first_us + later * growing_us) > longest_us:
            slowest, longest_us = first + later, duration_us
        first += steps.count
    return slowest


def typical_of(history: Sequence[StepSeries]) -> StepSeries:
    """By their lengths, the steps in the middle of the time."""
    ordered = sorted(history, key=lambda steps: sum(steps.cost.parts_us))
    reached_us = list(accumulate(steps.end_us - steps.start_us for steps in ordered))
    return ordered[bisect_left(reached_us, reached_us[-1] / 2)]
