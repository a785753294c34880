"""One rank's scheduler, after vLLM's: running requests first, one budget of tokens, and pages for all or preemption.

A pipeline has a batch in flight for each of its stages. Each such lane has its own cohort, and they share the rest.
"""

from collections import deque
from typing import NamedTuple

from npusim.serving.engine import Scheduling
from npusim.serving.pages import Footprint, PrefixCache
from npusim.serving.sequences import Cohort, Sequence


class Rules(NamedTuple):
    scheduling: Scheduling
    footprint: Footprint
    cache_bytes: int
    drafts: int = 0
    acceptance_length: float = 1.0
    lanes: int = 1
    only_prefills: bool = False
    acceptance_spread: float = 0.0


class Batch(NamedTuple):
    """The work of one rank in one step."""

    offsets: tuple[int, ...]
    progress: int
    """The cached tokens of the sequences that decode are their offsets plus this."""
    cached_tokens: int
    """Their sum."""
    chunks: tuple[tuple[int, int], ...] = ()
    """For each prefill, its new tokens and its length with them."""
    completed: tuple[Sequence, ...] = ()
    """Those whose prefill ends in this step."""
    resumed: tuple[Sequence, ...] = ()
    """Those of the cohort whose cache has only just arrived from another pool."""

    def later(self, gain: int) -> "Batch":
        return Batch(self.offsets, self.progress + gain, self.cached_tokens + gain * len(self.offsets))


class Scheduler:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.waiting: deque[Sequence] = deque()
        self.cohorts = [Cohort() for _ in range(rules.lanes)]
        self.running = 0
        self.is_settled = True
        """The last batch left nothing waiting that time alone could let in."""
        self._width = 1 + rules.drafts
        self._prefilling: deque[Sequence] = deque()
        self._reserved_bytes = 0
        self._reserved: dict[Sequence, int] = {}
        """For those that run outside a cohort. A prefill takes the pages of its whole prompt when it starts."""
        self._prefixes = PrefixCache(rules.footprint)

    @property
    def unfinished(self) -> int:
        return self.running + len(self.waiting)

    @property
    def could_prefill(self) -> bool:
        return bool(self._prefilling or (self.waiting and self.running < self.rules.scheduling.max_num_seqs))

    def schedule(self, lane: int, now_us: float, seen_us: float) -> Batch | None:
        """The next batch of a lane. It takes no request that came after `seen_us`."""
        cohort, limits = self.cohorts[lane], self.rules.scheduling
        self.is_settled = True
        while cohort.offsets and not self._fits(0):
            self._preempt(cohort)
        budget = limits.max_num_batched_tokens - len(cohort.offsets) * self._width
        chunks: list[tuple[int, int]] = []
        completed: list[Sequence] = []
        resumed: list[Sequence] = []
        share = -(-self.unfinished // len(self.cohorts))
        while budget >= self._width:
            if not self._prefilling:
                if len(cohort.offsets) + len(chunks) >= share or not (sequence := self._admit(budget, now_us, seen_us)):
                    break
                if sequence.computed == sequence.known - 1 and sequence.produced:
                    self._start_decoding(sequence, cohort)
                    resumed.append(sequence)
                    budget -= self._width
                    continue
                self._prefilling.append(sequence)
            sequence = self._prefilling[0]
            tokens = min(budget, sequence.known - sequence.computed)
            self._compute(sequence, tokens)
            chunks.append((tokens, sequence.computed))
            budget -= max(tokens, self._width)  # it needs that many in the next step
            if sequence.computed == sequence.known:
                completed.append(self._prefilling.popleft())
        if not (chunks or cohort.offsets):
            return None
        offsets = cohort.frozen_offsets()
        return Batch(offsets, cohort.progress, cohort.cached_tokens, tuple(chunks), tuple(completed), tuple(resumed))

    def steady_steps(self, lane: int, most: int) -> int:
        """For how many steps a batch that only decodes can be repeated, if no request comes."""
        cohort = self.cohorts[lane]
        steps = min(most, cohort.steps_to_first_end()) if self.is_settled else 1
        while steps > 1 and not self._fits(0, (steps - 1) * self._width):
            steps //= 2
        return steps

    def finish(self, lane: int, batch: Batch, steps: int, now_us: float) -> list[Sequence]:
        """Hands out the tokens of these steps. Returns those that are done here, which must then be released."""
        cohort = self.cohorts[lane]
        done = cohort.advance(steps, now_us)
        for sequence in done:
            self._reserve(sequence, sequence.computed)
        for sequence in batch.completed:
            if not sequence.produced:
                sequence.first_token_us = now_us
            sequence.produced, sequence.last_token_us = sequence.produced + 1, now_us
            if sequence.is_finished or self.rules.only_prefills:
                done.append(sequence)
            else:
                self._start_decoding(sequence, cohort)
        return done

    def release(self, sequence: Sequence) -> None:
        if self._prefixes.idle:
            self._prefixes.trim(self.rules.cache_bytes - self.used_bytes())
        self._reserved_bytes -= self._reserved.pop(sequence, 0)
        if self.rules.scheduling.enable_prefix_caching and sequence.request.prefix:
            self._prefixes.release(sequence.request, sequence.computed)
        self.running -= 1

    def used_bytes(self, ahead: int = 0) -> int:
        footprint = self.rules.footprint
        decoding = sum(footprint.total(each.offsets.values(), each.progress + ahead) for each in self.cohorts)
        return self._reserved_bytes - self._prefixes.saved_bytes + decoding

    def _fits(self, nbytes: int, gain: int = 0) -> bool:
        """With room for the next step of all that decode, after each has gained so many tokens."""
        ahead, free = gain + self._width, self.rules.cache_bytes - nbytes
        most = self._reserved_bytes - self._prefixes.saved_bytes
        for cohort in self.cohorts:
            count = len(cohort.offsets)
            most += self.rules.footprint.at_most(count, cohort.cached_tokens + count * ahead)
        return most <= free or self.used_bytes(ahead) <= free

    def _admit(self, budget: int, now_us: float, seen_us: float) -> Sequence | None:
        limits = self.rules.scheduling
        if not (self.waiting and self.is_settled) or self.running >= limits.max_num_seqs:
            return None
        sequence = self.waiting[0]
        if sequence.queued_us > seen_us:
            self.is_settled = False
            return None
        shares = limits.enable_prefix_caching and sequence.request.prefix
        if shares and self._prefixes.idle:
            self._prefixes.trim(self.rules.cache_bytes - self.used_bytes())
        found, held_bytes = self._prefixes.find(sequence.request) if shares else (0, 0)
        computed = sequence.computed or found
        if not limits.enable_chunked_prefill and sequence.known - computed > budget and not sequence.produced:
            return None
        if not self._fits(self.rules.footprint.of(sequence.known + self.rules.drafts) - held_bytes):
            return None
        if sequence.scheduled_us is None:
            sequence.scheduled_us, sequence.cached_tokens = now_us, found
        self.running += 1
        self._reserve(sequence, sequence.known)
        sequence.computed = 0
        self._compute(sequence, computed)
        return self.waiting.popleft()

    def _reserve(self, sequence: Sequence, tokens: int) -> None:
        self._reserved[sequence] = nbytes = self.rules.footprint.of(tokens)
        self._reserved_bytes += nbytes

    def _compute(self, sequence: Sequence, tokens: int) -> None:
        if self.rules.scheduling.enable_prefix_caching and sequence.request.prefix:
            self._prefixes.hold(sequence.request, sequence.computed, sequence.computed + tokens)
        sequence.computed += tokens

    def _start_decoding(self, sequence: Sequence, cohort: Cohort) -> None:
        self._reserved_bytes -= self._reserved.pop(sequence)
        cohort.join(sequence)

    def _preempt(self, cohort: Cohort) -> None:
        """The newest loses its pages, and will compute its prompt and its output so far again."""
        sequence = self._prefilling.pop() if self._prefilling else cohort.drop_newest()
        self.release(sequence)
        sequence.computed, sequence.preemptions = 0, sequence.preemptions + 1
        self.waiting.appendleft(sequence)
        self.is_settled = False
