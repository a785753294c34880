"""A request inside a server, and the sequences that decode together."""

import heapq
import math
from array import array
from collections.abc import Sequence as Many
from dataclasses import dataclass

import numpy as np

from npusim.serving.request_files import Request

_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(slots=True, eq=False)
class Sequence:
    index: int
    request: Request
    acceptance_length: float = 1.0
    """The tokens that it gains in a step, on average."""
    produced: int = 0
    """Output tokens so far. This and `computed` stand still while it is in a cohort, which counts for it."""
    computed: int = 0
    """Tokens whose keys and values are in the cache."""
    cached_tokens: int = 0
    preemptions: int = 0
    recomputed_tokens: int = 0
    preempted_us: float | None = None
    """When it first lost its pages."""
    stalled_since_us: float | None = None
    lost_us: float = 0.0
    """From each preemption until it had computed again what it had."""
    replica: int = 0
    sent_us: float = 0.0
    queued_us: float = 0.0
    scheduled_us: float | None = None
    prefilled_us: float | None = None
    handed_us: float | None = None
    """When its cache reached the decode pool, if there is one."""
    resumed_us: float | None = None
    """When that pool let it run."""
    first_token_us: float = 0.0
    last_token_us: float = 0.0

    @property
    def known(self) -> int:
        return self.request.input_tokens + self.produced

    @property
    def is_finished(self) -> bool:
        return self.produced >= self.request.output_tokens


def acceptance_lengths(count: int, overall: float, drafts: int, spread: float) -> list[float]:
    """Some answers are easier to draft than others. All their tokens over all their steps are still `overall`.

    The steps that a token takes follow a beta distribution. Its quantiles are dealt out evenly, and not at random.
    """
    if not (spread and 1 < overall < 1 + drafts):
        return [overall] * count
    from scipy.special import betaincinv

    least, size = 1 / (1 + drafts), max(spread, 1e-3) ** -2 - 1
    mean = (1 / overall - least) / (1 - least)
    places = np.argsort(np.argsort(np.arange(count) * _GOLDEN_RATIO % 1))
    shares = betaincinv(mean * size, (1 - mean) * size, (places + 0.5) / count)
    steps = least + (1 - least) * np.clip(shares - shares.mean() + mean, 0, 1)
    return list(map(float, 1 / steps))


class Cohort:
    """Sequences that decode together. One counter moves them all, so a step costs the same for any number.

    With speculation each also gains whole drafts, in a fixed pattern whose mean is its own acceptance length.
    """

    def __init__(self) -> None:
        self.progress = 0
        """The steps so far."""
        self.offsets: dict[Sequence, int] = {}
        """Oldest first. A member's cached tokens are its offset plus `progress`."""
        self._offset_sum = 0
        self._frozen: Many[int] | None = ()
        self._ends: list[tuple[int, int, Sequence]] = []
        self._drafting: dict[Sequence, int] = {}
        """The members that accept drafts, each with the step at which it joined."""
        self.last_token_us = 0.0
        self.newcomers: list[Sequence] = []
        """The members that have not yet taken a step in it."""

    @property
    def cached_tokens(self) -> int:
        return self._offset_sum + len(self.offsets) * self.progress

    def frozen_offsets(self) -> Many[int]:
        """As an array, since a long benchmark keeps millions of them."""
        if self._frozen is None:
            self._frozen = array("i", list(self.offsets.values()))
        return self._frozen

    def gain(self, steps: int) -> int:
        """The tokens that the mean member gains in so many steps."""
        drafts = sum([sequence.acceptance_length - 1 for sequence in self._drafting])
        return steps + round(steps * drafts / len(self.offsets))

    def steps_to_first_end(self) -> int:
        return self._ends[0][0] - self.progress

    def join(self, sequence: Sequence) -> None:
        self.offsets[sequence] = offset = sequence.computed - self.progress
        self._offset_sum, self._frozen = self._offset_sum + offset, None
        steps = math.ceil((sequence.request.output_tokens - sequence.produced - 0.499) / sequence.acceptance_length)
        heapq.heappush(self._ends, (self.progress + steps, sequence.index, sequence))
        self.newcomers.append(sequence)
        if sequence.acceptance_length > 1:
            self._drafting[sequence] = self.progress

    def advance(self, steps: int, now_us: float) -> list[Sequence]:
        """Returns those that have ended, and left."""
        self.progress = progress = self.progress + steps
        self.last_token_us, self.newcomers = now_us, []
        if self._drafting:
            for each, joined in self._drafting.items():
                self.offsets[each] = each.computed + int((progress - joined) * each.acceptance_length + 0.5) - progress
            self._offset_sum, self._frozen = sum(self.offsets.values()), None
        ended = []
        while self._ends and self._ends[0][0] <= progress:
            ended.append(self._leave(heapq.heappop(self._ends)[2]))
        return ended

    def drop_newest(self) -> Sequence:
        sequence = next(reversed(self.offsets))
        self._ends = [entry for entry in self._ends if entry[2] is not sequence]
        heapq.heapify(self._ends)
        self.newcomers = [other for other in self.newcomers if other is not sequence]
        return self._leave(sequence)

    def _leave(self, sequence: Sequence) -> Sequence:
        offset = self.offsets.pop(sequence)
        self._drafting.pop(sequence, None)
        self._offset_sum, self._frozen = self._offset_sum - offset, None
        gained = min(offset + self.progress - sequence.computed, sequence.request.output_tokens - sequence.produced)
        sequence.computed, sequence.produced = sequence.computed + gained, sequence.produced + gained
        if gained:
            sequence.last_token_us = self.last_token_us
        return sequence
