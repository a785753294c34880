"""A request inside a server, and the sequences that decode together."""

import heapq
import math
from dataclasses import dataclass

from npusim.serving.request_files import Request


@dataclass(slots=True, eq=False)
class Sequence:
    index: int
    request: Request
    produced: int = 0
    """Output tokens so far. This and `computed` stand still while it is in a cohort, which counts for it."""
    computed: int = 0
    """Tokens whose keys and values are in the cache."""
    cached_tokens: int = 0
    preemptions: int = 0
    replica: int = 0
    sent_us: float = 0.0
    queued_us: float = 0.0
    scheduled_us: float | None = None
    first_token_us: float = 0.0
    last_token_us: float = 0.0

    @property
    def known(self) -> int:
        return self.request.input_tokens + self.produced

    @property
    def is_finished(self) -> bool:
        return self.produced >= self.request.output_tokens


class Cohort:
    """Sequences that gain tokens together. One counter moves them all, so a step costs the same for any number.

    With speculation, steps gain whole tokens in a fixed pattern whose mean is the acceptance length.
    """

    def __init__(self, acceptance_length: float) -> None:
        self._acceptance_length = acceptance_length
        self._steps = 0
        self.progress = 0
        self.offsets: dict[Sequence, int] = {}
        """Oldest first. A member's cached tokens are its offset plus `progress`."""
        self._offset_sum = 0
        self._frozen: tuple[int, ...] | None = ()
        self._ends: list[tuple[int, int, Sequence]] = []
        self.last_token_us = 0.0

    @property
    def cached_tokens(self) -> int:
        return self._offset_sum + len(self.offsets) * self.progress

    def frozen_offsets(self) -> tuple[int, ...]:
        if self._frozen is None:
            self._frozen = tuple(self.offsets.values())
        return self._frozen

    def gain(self, steps: int) -> int:
        """The tokens that each member gains in the next steps."""
        return int((self._steps + steps) * self._acceptance_length + 0.5) - self.progress

    def steps_to_first_end(self) -> int:
        left = self._ends[0][0] - self.progress
        steps = max(1, math.floor(left / self._acceptance_length) - 1)
        while self.gain(steps) < left:
            steps += 1
        return steps

    def join(self, sequence: Sequence) -> None:
        self.offsets[sequence] = offset = sequence.computed - self.progress
        self._offset_sum, self._frozen = self._offset_sum + offset, None
        end = self.progress + sequence.request.output_tokens - sequence.produced
        heapq.heappush(self._ends, (end, sequence.index, sequence))

    def advance(self, steps: int, now_us: float) -> list[Sequence]:
        """Returns those that have ended, and left."""
        self.progress += self.gain(steps)
        self._steps, self.last_token_us = self._steps + steps, now_us
        ended = []
        while self._ends and self._ends[0][0] <= self.progress:
            ended.append(self._leave(heapq.heappop(self._ends)[2]))
        return ended

    def drop_newest(self) -> Sequence:
        sequence = next(reversed(self.offsets))
        self._ends = [entry for entry in self._ends if entry[2] is not sequence]
        heapq.heapify(self._ends)
        return self._leave(sequence)

    def _leave(self, sequence: Sequence) -> Sequence:
        offset = self.offsets.pop(sequence)
        self._offset_sum, self._frozen = self._offset_sum - offset, None
        gained = min(offset + self.progress - sequence.computed, sequence.request.output_tokens - sequence.produced)
        sequence.computed, sequence.produced = sequence.computed + gained, sequence.produced + gained
        if gained:
            sequence.last_token_us = self.last_token_us
        return sequence
