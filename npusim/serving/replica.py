"""Ranks that step together, as SimPy processes: one for each batch that can be in the pipeline at once."""

import math
from collections.abc import Callable
from collections.abc import Sequence as Many
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import simpy

from compiler.errors import LimitError
from npusim.device import Process
from npusim.serving.scheduler import Batch, Rules, Scheduler
from npusim.serving.sequences import Cohort, Sequence
from npusim.serving.steps import StepCost, StepSeries

MAX_RECORDS = 1_000_000
_SAME_MOMENT_US = 1e-6
_LEAST_STEADY_TOKENS, _STEADY_SHARE = 128, 8
"""Steps are joined while the sequences grow by this many tokens, or by an eighth. So far time is linear in length."""

Price = Callable[[Many[Batch], float], StepCost]
"""From the batches of the ranks that have work, and the host's lead."""


@dataclass(slots=True)
class History:
    steps: list[StepSeries] = field(default_factory=list)
    gaps_us: list[tuple[float, int]] = field(default_factory=list)
    """Gaps between tokens, each with how many sequences saw it. Those inside joined steps are not listed."""


class _Late(NamedTuple):
    """Of a step with prompts, what an engine with late tokens tells only after it has launched the next."""

    completed: list[Sequence]
    done: list[tuple[int, Sequence]]
    """Each with its rank."""


class Replica:
    def __init__(
        self,
        env: simpy.Environment,
        number: int,
        ranks: int,
        rules: Rules,
        price: Price,
        history: History,
        on_done: Callable[[int, Sequence], None],
    ) -> None:
        """`on_done` gets a rank and a sequence that needs no more steps there, and must have it released."""
        self.env, self.number, self.rules, self.price = env, number, rules, price
        self.history, self.on_done = history, on_done
        self.ranks = [Scheduler(rules) for _ in range(ranks)]
        self._free_us = [0.0] * rules.stages
        self._woken = env.event()
        self._in_flight: dict[int, StepSeries] = {}
        self._joined: dict[int, simpy.Process] = {}
        """The lanes whose steps are joined. Only the first of those is booked on the stages."""
        for lane in range(rules.lanes):
            env.process(self._lane(lane))

    def submit(self, rank: int, sequence: Sequence) -> None:
        sequence.queued_us = self.env.now
        self.ranks[rank].waiting.append(sequence)
        self.wake()

    def wake(self) -> None:
        """Something has changed, so idle lanes look for work and joined steps end with the one under way."""
        if self._woken.callbacks:
            self._woken.succeed()
            self._woken = self.env.event()
        joined, self._joined = self._joined, {}
        for lane, process in joined.items():
            steps = self._in_flight[lane]
            if (begun := steps.begun_before(self.env.now)) < steps.count:
                steps.count = begun
                process.interrupt()
            ends_us = accumulate(steps.cost.stages_us, initial=steps.start_of(begun - 1))
            self._free_us = list(map(max, self._free_us, list(ends_us)[1:]))

    def _lane(self, lane: int) -> Process:
        env, seen_us, lead_us = self.env, math.inf, 0.0
        late = _Late([], [])
        while True:
            while self._in_flight and (free_us := self._free_us[0]) > env.now + _SAME_MOMENT_US:
                yield env.timeout(free_us - env.now)
            work = {
                number: batch
                for number, rank in enumerate(self.ranks)
                if rank.unfinished and (batch := rank.schedule(lane, env.now, seen_us))
            }
            if not work:
                if seen_us == math.inf and not late.completed:
                    yield self._woken
                self._deliver(late)
                seen_us, lead_us, late = math.inf, 0.0, _Late([], [])
                continue
            steps = self._in_flight[lane] = self._plan(lane, work, lead_us, may_join=not late.completed)
            self._call_other_lanes()
            if late.completed:
                yield env.timeout(max(0.0, steps.first_us - steps.cost.lead_us))
                self._deliver(late)
            samples = steps.decoding or steps.completed
            is_awaited = samples or self.rules.lanes == self.rules.stages  # if not, the next may follow it closely
            try:
                yield env.timeout(max(0.0, (steps.end_us if is_awaited else self._free_us[0]) - env.now))
            except simpy.Interrupt:
                yield env.timeout(max(0.0, steps.end_us - env.now))
            del self._in_flight[lane]
            self._joined.pop(lane, None)
            late = self._finish(lane, work, steps)
            lead_us = steps.cost.lead_us and steps.cost.lead_us + (steps.count - 1) * sum(steps.growth_us)
            seen_us = env.now - lead_us + _SAME_MOMENT_US if lead_us else math.inf

    def _plan(self, lane: int, work: dict[int, Batch], lead_us: float, may_join: bool) -> StepSeries:
        batches, now_us = list(work.values()), self.env.now
        cost = self.price(batches, lead_us)
        fullest = self.ranks[max(work, key=lambda number: work[number].cached_tokens)]
        steps = StepSeries(
            self.number,
            now_us,
            cost,
            decoding=sum(len(batch.offsets) for batch in batches),
            prefill_tokens=sum(tokens for batch in batches for tokens, _ in batch.chunks),
            prefilling=sum(len(batch.chunks) for batch in batches),
            completed=sum(len(batch.completed) for batch in batches),
            waiting=sum(len(rank.waiting) for rank in self.ranks),
            kv_share=min(1.0, fullest.used_bytes(1) / self.rules.cache_bytes),
            paused=sum(len(self.ranks[at].cohorts[lane].offsets) - len(batch.offsets) for at, batch in work.items()),
        )
        self.history.steps.append(steps)
        if len(self.history.steps) > MAX_RECORDS:
            raise LimitError(f"The load takes more than {MAX_RECORDS:,} different steps. Lower --num-prompts.")
        stalled_us = max(0.0, self._occupy(now_us, cost.stages_us) - steps.end_us)
        if may_join and not steps.prefilling and self._only_decodes():
            self._join_steps(lane, work, steps)
        if steps.count == 1:
            steps.stalled_us = stalled_us
        elif self._in_flight:  # batches cannot pass each other, so all come round at the pace of the slowest
            stages_us = [cost.stages_us, *(other.cost.stages_us for other in self._in_flight.values())]
            steps.stalled_us = max(*map(sum, stages_us), *map(sum, zip(*stages_us))) - sum(cost.stages_us)
            steps.start_us += max(0.0, stalled_us - steps.stalled_us)
        return steps

    def _only_decodes(self) -> bool:
        """No prefill runs, and none could start before a request comes or ends."""
        return all(
            rank.is_settled
            and rank.running == sum(len(cohort.offsets) for cohort in rank.cohorts)
            and not (rank.could_prefill and self.rules.lanes > 1)
            for rank in self.ranks
            if rank.unfinished
        )

    def _join_steps(self, lane: int, work: dict[int, Batch], steps: StepSeries) -> None:
        batch = steps.cost.batch
        tokens = max(_LEAST_STEADY_TOKENS, batch.cached_tokens // len(batch.offsets) // _STEADY_SHARE)
        count = int(tokens / self.rules.acceptance_length)
        for number in work:
            count = self.ranks[number].steady_steps(lane, count)
        if count == 1:
            return
        last = self.price([each.later(self.ranks[at].cohorts[lane].gain(count - 1)) for at, each in work.items()], 0.0)
        steps.count = count
        steps.growth_us = tuple((end - first) / (count - 1) for first, end in zip(steps.cost.parts_us, last.parts_us))
        assert self.env.active_process is not None
        self._joined[lane] = self.env.active_process

    def _occupy(self, start_us: float, stages_us: Many[float]) -> float:
        """Books each stage in turn, behind the batches that are ahead. Returns the end."""
        for stage, duration_us in enumerate(stages_us):
            start_us = self._free_us[stage] = max(start_us, self._free_us[stage]) + duration_us
        return start_us

    def _finish(self, lane: int, work: dict[int, Batch], steps: StepSeries) -> _Late:
        completed, done = [], []
        for number, batch in work.items():
            rank = self.ranks[number]
            self._note_gaps(batch, rank.cohorts[lane], steps.start_of(1))
            completed += [sequence for sequence in batch.completed if not sequence.produced]
            done += [(number, sequence) for sequence in rank.finish(lane, batch, steps.count, self.env.now)]
        if completed and self.rules.has_late_tokens:
            return _Late(completed, done)
        for number, sequence in done:
            self.on_done(number, sequence)
        self._call_other_lanes()
        return _Late([], [])

    def _deliver(self, late: _Late) -> None:
        for sequence in late.completed:
            sequence.first_token_us = sequence.last_token_us = self.env.now
        for number, sequence in late.done:
            self.on_done(number, sequence)

    def _note_gaps(self, batch: Batch, cohort: Cohort, end_us: float) -> None:
        """Those before the tokens of a step that ends then. A sequence from a prefill pool gets its first."""
        gaps_us, newcomers = self.history.gaps_us, cohort.newcomers if batch.offsets else []
        for sequence in newcomers:
            if not sequence.produced:
                sequence.first_token_us = end_us
        for sequence in (*newcomers, *batch.completed):
            if sequence.produced:
                gaps_us.append((end_us - sequence.last_token_us, 1))
        if continuing := len(batch.offsets) - len(newcomers):
            gaps_us.append((end_us - cohort.last_token_us, continuing))

    def _call_other_lanes(self) -> None:
        if self.rules.lanes > 1 and any(rank.could_prefill for rank in self.ranks):
            self.wake()
