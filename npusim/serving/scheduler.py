"""One rank's scheduler: one budget of tokens, and pages for all or preemption.

vLLM's serves the running requests first, and fills the step with prompts. SGLang's runs prompts first, and alone.
A pipeline may have a batch in flight for each of its stages. Each such lane has a cohort of its own.
"""

from collections import deque
from collections.abc import Sequence as Many
from typing import NamedTuple

from npusim.serving.engine import Scheduling
from npusim.serving.pages import Footprint, Found, PrefixCache
from npusim.serving.sequences import Cohort, Sequence


class Rules(NamedTuple):
    scheduling: Scheduling
    footprint: Footprint
    cache_bytes: int
    drafts: int = 0
    acceptance_length: float = 1.0
    stages: int = 1
    only_prefills: bool = False
    acceptance_spread: float = 0.0
    offload_bytes: int = 0
    has_late_tokens: bool = False
    encoder_tokens: int = 0
    """The most that a vision tower makes in a step."""

    @property
    def lanes(self) -> int:
        """Scheduling asynchronously, vLLM puts every decode into every batch, so they cannot overlap in a pipeline."""
        holds_all = self.scheduling.async_scheduling and not (self.scheduling.prefills_first or self.only_prefills)
        return 1 if holds_all else self.stages


class Batch(NamedTuple):
    """The work of one rank in one step."""

    offsets: Many[int]
    progress: int
    """The cached tokens of the sequences that decode are their offsets plus this."""
    cached_tokens: int
    """Their sum."""
    chunks: tuple[tuple[int, int], ...] = ()
    """For each prefill, its new tokens and its length with them."""
    completed: tuple[Sequence, ...] = ()
    """Those whose prefill ends in this step."""
    loaded_bytes: int = 0
    """Of the pages that its prompts fetch from the host's memory."""
    images: int = 0
    """Those that the vision tower encodes."""

    def later(self, gain: int) -> "Batch":
        return Batch(self.offsets, self.progress + gain, self.cached_tokens + gain * len(self.offsets))


class _Remains(NamedTuple):
    """The pages of a preempted sequence, which stay valid until others take them, the last first."""

    tokens: int
    safe_until_bytes: int
    """Others begin to take them once the rank has handed out this much in all."""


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
        self._prefixes = PrefixCache(rules.footprint, rules.offload_bytes)
        self._promised_bytes = 0
        """What those that run will need for the part of their answers that the engine reserves."""
        self._released_bytes = 0
        """All that sequences have ever given back."""
        self._preempted: dict[Sequence, _Remains] = {}
        self._loaded_bytes = self._images = 0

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
            self._preempt(cohort, now_us)
        budget = limits.max_num_batched_tokens
        if not limits.prefills_first:
            budget -= len(cohort.offsets) * self._width
        chunks: list[tuple[int, int]] = []
        completed: list[Sequence] = []
        self._loaded_bytes = self._images = 0
        while budget >= self._width:
            if not self._prefilling:
                if not (sequence := self._admit(budget, now_us, seen_us)):
                    break
                if sequence.handed_us is not None and sequence.computed == sequence.known - 1:
                    self._start_decoding(sequence, cohort)
                    budget -= self._width
                    continue
                self._prefilling.append(sequence)
            sequence = self._prefilling[0]
            tokens = self._chunk(sequence, budget, is_alone=not (chunks or cohort.offsets))
            if not (tokens := self._with_pictures(sequence, tokens) if sequence.request.images else tokens):
                break
            self._compute(sequence, tokens)
            chunks.append((tokens, sequence.computed))
            budget -= max(tokens, self._width)  # it needs that many in the next step
            if sequence.computed < sequence.known:
                break
            completed.append(self._prefilling.popleft())
        prompts = tuple(chunks), tuple(completed), self._loaded_bytes, self._images
        if chunks and limits.prefills_first:
            return Batch((), 0, 0, *prompts)
        if not (chunks or cohort.offsets):
            return None
        return Batch(cohort.frozen_offsets(), cohort.progress, cohort.cached_tokens, *prompts)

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
        done = cohort.advance(steps, now_us) if batch.offsets else []
        for sequence in done:
            self._reserve(sequence, self.rules.footprint.of(sequence.computed))
        for sequence in batch.completed:
            if sequence.stalled_since_us:
                sequence.lost_us += now_us - sequence.stalled_since_us
                sequence.stalled_since_us = None
        if self.rules.only_prefills:  # its token is dropped, and the decode pool makes the first again
            return list(batch.completed)
        for sequence in batch.completed:
            if not sequence.produced:
                sequence.first_token_us = now_us
            sequence.produced, sequence.last_token_us = sequence.produced + 1, now_us
            if sequence.is_finished:
                done.append(sequence)
            else:
                self._start_decoding(sequence, cohort)
        return done

    def release(self, sequence: Sequence) -> None:
        if self._prefixes.idle:
            self._prefixes.trim(self.rules.cache_bytes - self.used_bytes())
        self._reserved_bytes -= self._reserved.pop(sequence, 0)
        self._released_bytes += self.rules.footprint.of(sequence.computed)
        self._promised_bytes -= self._promise(sequence)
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
        found = self._prefixes.find(sequence.request, spare_pages=bool(self.rules.drafts)) if shares else Found()
        computed = sequence.computed or max(found.tokens, self._left_of(sequence))
        if not limits.enable_chunked_prefill and sequence.known - computed > budget and not sequence.produced:
            return None
        footprint, promise = self.rules.footprint, self._promise(sequence)
        size_of = footprint.of if sequence.computed else footprint.while_prefilling
        if not self._fits(size_of(sequence.known + self.rules.drafts) - found.held_bytes):
            return None
        promised = self._promised_bytes + promise - self._prefixes.saved_bytes - found.held_bytes
        if self.running and promise and promised > self.rules.cache_bytes:
            return None
        if sequence.scheduled_us is None:
            sequence.scheduled_us, sequence.cached_tokens = now_us, found.tokens
        elif sequence.handed_us is not None and sequence.resumed_us is None:
            sequence.resumed_us = now_us
        if remains := self._preempted.pop(sequence, None):
            sequence.recomputed_tokens += max(0, remains.tokens - computed)
        self.running += 1
        self._promised_bytes += promise
        self._loaded_bytes += 0 if sequence.computed else found.offloaded_bytes
        self._reserve(sequence, size_of(sequence.known))
        sequence.computed = 0
        self._compute(sequence, computed)
        return self.waiting.popleft()

    def _promise(self, sequence: Sequence) -> int:
        if self.rules.only_prefills or not (most := self.rules.scheduling.reserved_output_tokens):
            return 0
        return self.rules.footprint.of(sequence.request.input_tokens + min(most, sequence.request.output_tokens))

    def _left_of(self, sequence: Sequence) -> int:
        """The tokens that a preempted sequence finds again. A window or a state cannot go on from an earlier page."""
        footprint, remains = self.rules.footprint, self._preempted.get(sequence)
        is_plain = not footprint.has_states and footprint.page_bytes == footprint.lasting_page_bytes
        if not (remains and is_plain and self.rules.scheduling.enable_prefix_caching):
            return 0
        taken_bytes = max(0, self._released_bytes + self.used_bytes(self._width) - remains.safe_until_bytes)
        pages = -(-remains.tokens // footprint.page_tokens) - -(-taken_bytes // footprint.page_bytes)
        full_pages = min(remains.tokens, sequence.known - 1) // footprint.page_tokens
        return max(0, min(pages, full_pages) - bool(self.rules.drafts)) * footprint.page_tokens

    def _chunk(self, sequence: Sequence, budget: int, is_alone: bool) -> int:
        """To cache states, chunks end with a page, and one of them with the prompt's last whole page."""
        tokens, page = min(budget, sequence.known - sequence.computed), self.rules.footprint.page_tokens
        if not (self.rules.footprint.has_states and self.rules.scheduling.enable_prefix_caching):
            return tokens
        last_end = (sequence.known // page - bool(self.rules.drafts)) * page
        if sequence.computed >= last_end:
            return tokens
        end = min(last_end, (sequence.computed + tokens) // page * page)
        return max(0, end - sequence.computed) or tokens * is_alone

    def _with_pictures(self, sequence: Sequence, tokens: int) -> int:
        """A picture is encoded whole when a chunk reaches it. The chunk ends before one past the budget."""
        request, each = sequence.request, sequence.request.image_tokens
        for start in range(request.input_tokens - request.images * each, request.input_tokens, each):
            if sequence.computed <= start < sequence.computed + tokens:
                if (self._images + 1) * each > self.rules.encoder_tokens:
                    return start - sequence.computed
                self._images += 1
        return tokens

    def _reserve(self, sequence: Sequence, nbytes: int) -> None:
        self._reserved[sequence] = nbytes
        self._reserved_bytes += nbytes

    def _compute(self, sequence: Sequence, tokens: int) -> None:
        if self.rules.scheduling.enable_prefix_caching and sequence.request.prefix:
            self._prefixes.hold(sequence.request, sequence.computed, sequence.computed + tokens)
        sequence.computed += tokens

    def _start_decoding(self, sequence: Sequence, cohort: Cohort) -> None:
        self._reserved_bytes -= self._reserved.pop(sequence)
        cohort.join(sequence)

    def _preempt(self, cohort: Cohort, now_us: float) -> None:
        """The newest loses its pages, and will compute again what is gone of its prompt and its output so far."""
        self._prefixes.trim(0)  # pages that none holds have gone first
        sequence = self._prefilling.pop() if self._prefilling else cohort.drop_newest()
        self._preempted[sequence] = _Remains(sequence.computed, self._released_bytes + self.rules.cache_bytes)
        self.release(sequence)
        sequence.computed, sequence.preemptions = 0, sequence.preemptions + 1
        sequence.preempted_us = sequence.preempted_us or now_us
        sequence.stalled_since_us = sequence.stalled_since_us or now_us
        self.waiting.appendleft(sequence)
        self.is_settled = False
