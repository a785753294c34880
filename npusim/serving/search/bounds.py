"""Times that no choice of batch limits can beat, from a few steps of a pool's own timer.

They rest on two facts about a step: with more tokens it takes no less time, and with more decodes no more time for
each. Every doubt is settled in the pool's favour. They only prune; no figure that is reported comes from them.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from npusim.serving.deployment import Deployment
from npusim.serving.request_files import Request
from npusim.serving.room import Room
from npusim.serving.scheduler import Batch
from npusim.serving.search.batches import BUDGETS, batch_sizes
from npusim.serving.search.limits import Limits
from npusim.serving.search.loads import has_rate
from npusim.serving.search.verdicts import must_run_all
from npusim.serving.steps import PARTS

_SHARE = 0.9
"""Of a step's time. The rest allows for tiles that fit one size better than the next."""
_STEP_TOKENS = (2048, 512, 8192, 1024, 256, 4096, 128)
"""The likeliest to be good enough come first. No larger step is more efficient."""
_AMPLE_LEAD_US = 1e6
_BATCHES = (1, 2, 4, 8, 16, math.inf)


class Bound(NamedTuple):
    pressure: float
    """The least that something can be, as a multiple of what it may be."""
    reason: str


class Floor:
    def __init__(self, pool: Deployment, requests: Sequence[Request], limits: Limits) -> None:
        self.pool, self.limits = pool, limits
        serving, layout = pool.serving, pool.layout
        self._ranks = min(len(requests), layout.dp * serving.replicas)
        self._users = min(len(requests), serving.max_concurrency or len(requests))
        self._arrivals_us = np.array([request.arrival_us for request in requests])
        self._outputs = np.array([request.output_tokens for request in requests])
        self._inputs = np.array([request.input_tokens for request in requests])
        self._new = self._inputs - (_found(requests) if pool.engine.scheduler.enable_prefix_caching else 0)
        self._must_run_all = must_run_all(serving, requests, limits)
        self._width = 1 + serving.num_speculative_tokens
        self._sizes = [size for size in batch_sizes(pool.engine) if size <= max(pool.engine.graphs.sizes or [math.inf])]
        asked = replace(pool.asked, max_num_seqs=serving.max_num_seqs or self._sizes[-1])
        self._timer = replace(pool, settings=pool.settings.changed(pp=1), asked=asked).timer
        """Stages only add to a step, so one timer serves all depths."""
        self._link_share = 0.5 if pool.steps_together and layout.pp > 1 else 1.0
        """Stages also move the ranks that share experts onto other links."""

    def of_one_request(self) -> Bound | None:
        """It holds for any number of replicas."""
        if not self.limits.tpot_ms or self.pool.role == "prefill":
            return None
        gain = self._width if self.limits.percentile else self.pool.serving.acceptance_length or 1
        later = np.where(self._outputs > 1, self._outputs - 1, np.nan)
        steps_a_token = self.limits.judged(np.maximum(0, later / gain - 1) / later)  # the first token may leave late
        least_ms = steps_a_token * self._step_us(1, int(self._inputs.min()), ranks=1) / 1000
        return _broken(least_ms / self.limits.tpot_ms, f"its TPOT is at least {least_ms:,.1f} ms, even for one user")

    def of_the_load(self, room: Room) -> Bound | None:
        prompt_bytes = room.footprint.of(int(self._new.min()))
        places = min(self.pool.serving.max_num_seqs or math.inf, max(1, room.cache_bytes // max(1, prompt_bytes)))
        if self._must_run_all and self.pool.role != "prefill" and (most := places * self._ranks) < self._users:
            return Bound(self._users / most, f"it has room for at most {most:,} of the {self._users:,} users")
        return self._of_work(min(places, math.ceil(self._users / self._ranks))) or self._of_queue()

    def _of_queue(self) -> Bound | None:
        """Prompts wait for those before them, even if nothing else does."""
        if not self.limits.ttft_ms or self.pool.role == "decode":
            return None
        lead_us = self._step_us(1, int(self._inputs.max())) if self.pool.model.keeps_cache else _AMPLE_LEAD_US
        least_ms = _least((self._ttft_ms(tokens, lead_us) for tokens in _STEP_TOKENS), self.limits.ttft_ms)
        return _broken(least_ms / self.limits.ttft_ms, f"its TTFT is at least {least_ms:,.1f} ms")

    def _ttft_ms(self, tokens: int, lead_us: float) -> float:
        alone_us = self._new * self._step_us(0, 0, tokens, lead_us) / tokens / self.pool.layout.pp
        shared_us = alone_us / self._ranks
        ends_us = np.cumsum(shared_us)
        queued_us = ends_us + np.maximum.accumulate(self._arrivals_us - ends_us + shared_us) - self._arrivals_us
        queued_us[self._users :] = 0  # their clocks start later
        overtaking = 1 if self._ranks == 1 else 0.5
        return self.limits.judged(np.maximum(queued_us * overtaking, alone_us)) / 1000

    def _of_work(self, places: float) -> Bound | None:
        """A rank must end its share of the requests in the time that they leave it, and step often enough meanwhile."""
        count = len(self._inputs)
        life_us = self._life_us()
        is_closed = not self._arrivals_us.any()
        if has_rate(self.pool.serving):
            allowed_us = self._arrivals_us[-1]
        elif life_us == math.inf:
            return None
        else:
            allowed_us = self._arrivals_us[-1] + life_us * (count / self._users + (not is_closed))
        is_steady = is_closed or (has_rate(self.pool.serving) and self.pool.serving.burstiness >= 1)
        gain = self.pool.serving.acceptance_length or 1
        steps_each = max(0.0, (self._outputs.mean() - 1) / gain - 1) * (self.pool.role != "prefill")
        decodes = steps_each * count / self._ranks
        least_steps = min(decodes, allowed_us / life_us * steps_each * is_steady)  # pauses need no steps
        steps = max(least_steps, decodes / places)
        # The last users of a closed loop wait for only some of each other's work, but all take their own steps.
        share = 1 - self._users / count / 2 * is_closed
        own_us = (1 - share) * least_steps * self._step_us(1, int(self._inputs.min()), ranks=1) if share < 1 else 0
        works_us = (own_us + share * self._work_us(steps, decodes, tokens) for tokens in _STEP_TOKENS)
        work_us = _least(works_us, allowed_us)
        reason = f"the load is at least {work_us / 1e6:,.1f} s of work, which must be done in {allowed_us / 1e6:,.1f} s"
        return _broken(work_us / allowed_us, reason)

    def _life_us(self) -> float:
        """Without a limit on the TTFT, users may wait for as long as they are served. Any budget may serve them."""
        limits, prompt = self.limits, self._new.mean()
        if limits.ttft_ms or not limits.tpot_ms or self.pool.role != "server":
            return 1000 * limits.life_ms(self._outputs.mean())
        if self.pool.serving.images:
            return math.inf
        token_us = self._step_us(0, 0, _STEP_TOKENS[0]) / _STEP_TOKENS[0] / _SHARE
        first_ms = limits.tpot_ms * prompt / BUDGETS[0] + token_us * (prompt + BUDGETS[-1]) / 1000
        return 2000 * replace(limits, ttft_ms=first_ms).life_ms(self._outputs.mean())

    def _work_us(self, steps: float, decodes: float, tokens: int) -> float:
        """Those of its `steps` that hold prompts have so many `tokens`.

        Where every batch of a pipeline holds every decode, prompts overlap in it only while none decodes.
        """
        stages, scheduling = self.pool.layout.pp, self.pool.engine.scheduler
        if stages == 1 or not scheduling.async_scheduling or scheduling.prefills_first:
            return self._mixed_us(steps, decodes / stages, tokens, stages)
        if self._new.mean() / tokens * decodes > steps * self._outputs.mean():  # prompts outlast the answers
            return self._mixed_us(steps, decodes, tokens, stages)
        times_us = []
        for least, most in pairwise(_BATCHES):  # of a batch of n, one prompt in n finds none decoding
            overlap = 1 / (1 - 1 / least + 1 / least / stages)
            times_us.append(self._mixed_us(max(steps, decodes / most), decodes, tokens, overlap))
            if decodes / most <= steps:
                break
        return min(times_us)

    def _mixed_us(self, steps: float, decodes: float, tokens: int, overlap: float) -> float:
        prompt_tokens = self._new.sum() / self._ranks * (self.pool.role != "decode")
        prefills = prompt_tokens / tokens
        batch = decodes / max(steps, prefills / overlap) if steps else 0
        batch = ([0, *self._sizes])[bisect_right(self._sizes, batch)] or int(steps > prefills)
        length = int(self._inputs.mean() + self._outputs.mean() / 2)
        decode_us = self._step_us(batch, length) if batch else 0.0
        if not prefills or batch * self._width >= tokens:
            return steps * decode_us if not prefills else math.inf
        own = tokens - batch * self._width
        prefills, mixed_us = prompt_tokens / own, self._step_us(batch, length, own, decode_us)
        if prefills > steps:
            return max(steps * decode_us, prefills * mixed_us / overlap)
        return steps * decode_us + prefills * max(0.0, mixed_us - decode_us) / overlap

    def _step_us(self, decodes: int, length: int, tokens: int = 0, lead_us: float = 0.0, ranks: int = 0) -> float:
        """With so many decodes of a `length` and `tokens` of prompts, on all ranks that step together or on `ranks`."""
        prompt = int(self._new.mean())
        whole, rest = divmod(tokens, prompt)
        chunks = ((prompt, prompt),) * whole + ((rest, rest),) * bool(rest)
        batch = Batch((length,) * decodes, 0, decodes * length, chunks)
        ranks = ranks or (min(self._ranks, self.pool.layout.dp) if self.pool.steps_together else 1)
        parts_us = self._timer.price([batch] * ranks, lead_us).parts_us
        return _SHARE * (sum(parts_us) - (1 - self._link_share) * parts_us[PARTS.index("link")])


def _least(values: Iterator[float], enough: float) -> float:
    """Or the first that is small enough, since each costs simulated kernels."""
    least = math.inf
    for value in values:
        if (least := min(least, value)) <= enough:
            break
    return least


def _broken(pressure: float, reason: str) -> Bound | None:
    return Bound(float(pressure), reason) if pressure > 1 else None


def _found(requests: Sequence[Request]) -> list[int]:
    """The tokens of each prompt that a cache without limits could hold already."""
    seen: set[int] = set()
    found = []
    for request in requests:
        found.append(min(request.input_tokens - 1, request.block_tokens * len(seen.intersection(request.prefix))))
        seen.update(request.prefix)
    return found
