"""The cost model of the search: times that no schedule can beat, from the chip's peak rates and the links' prices.

It compiles nothing, so it can judge every layout. It only prunes and ranks; no figure that is reported comes from it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from compiler.ir.ranks import Parallelism, Shard
from compiler.timing.collectives import Collective, estimate_us
from compiler.timing.collectives.program import Kind
from npusim.serving.deployment import Deployment
from npusim.serving.request_files import Request
from npusim.serving.search.limits import Limits
from workloads.llm.blocks import Experts

_LINK_SHARE = 0.8
"""Of the links' estimated time, so that it stays a bound."""
_LARGE_STEP_TOKENS = 8192
_SMALL_KERNELS_US = 200
"""About what a layer takes beyond its roofline, for ranking."""


class Bound(NamedTuple):
    pressure: float
    """The least that the worse of its two latencies can be, as a multiple of its limit."""
    reason: str


class Roofline:
    def __init__(self, deployment: Deployment, requests: Sequence[Request], limits: Limits) -> None:
        self.deployment, self.limits = deployment, limits
        decoder, chip = deployment.decoder, deployment.chip
        blocks = [layer.feed_forward for layer in decoder.layers if isinstance(layer.feed_forward, Experts)]
        self._experts, self._expert_layers = blocks[0] if blocks else None, len(blocks)
        self._routed = sum(block.count * (2 + block.mlp.gated) * block.mlp.width * decoder.hidden for block in blocks)
        self._shared = max(0, decoder.parameters - self._routed - 2 * decoder.vocabulary * decoder.hidden)
        self._bytes_each = decoder.weight_bytes() / decoder.parameters
        self._macs_per_us = chip.peak_macs_per_us(decoder.quantisation.default.inputs or decoder.dtype) or np.inf
        self._arrivals_us = np.array([request.arrival_us for request in requests])
        self._outputs = np.array([request.output_tokens for request in requests])
        self._inputs = np.array([request.input_tokens for request in requests])
        self._new = self._inputs - (_found(requests) if deployment.engine.scheduler.enable_prefix_caching else 0)

    def free_bytes(self, layout: Parallelism) -> float:
        """The most that the weights can leave of a chip's memory."""
        weights = (self._shared + self._routed / layout.dp) * self._bytes_each / (layout.tp * layout.pp)
        return (
            self.deployment.chip.dram.usable_bytes * self.deployment.engine.scheduler.gpu_memory_utilization - weights
        )

    def bound(self, layout: Parallelism) -> Bound:
        limits, serving, count = self.limits, self.deployment.serving, len(self._inputs)
        gain, width = serving.acceptance_length or 1, 1 + serving.num_speculative_tokens
        token_us = self._step_us(layout, _LARGE_STEP_TOKENS, 0) / _LARGE_STEP_TOKENS
        own_us = self._new * token_us / (layout.pp * layout.dp)
        sent = min(count, serving.max_concurrency or count)  # the others' clocks start later
        ends_us = np.cumsum(own_us)
        ttft_us = ends_us + np.maximum.accumulate(self._arrivals_us - ends_us + own_us) - self._arrivals_us
        ttft_us[sent:] = 0
        ttft_us = np.maximum(ttft_us * (1 if layout.dp == 1 else 0.5), self._new * token_us / layout.pp)
        least_ms = {
            "ttft": limits.judged(ttft_us) / 1000,
            "tpot": self._step_us(layout, width, 0) / (gain + (gain > 1)) / 1000 * (self._outputs.max() > 1),
        }
        bounds = [
            Bound(least_ms[metric] / limit, f"its {metric.upper()} is at least {least_ms[metric]:,.1f} ms")
            for metric, limit in limits.given.items()
        ]
        if limits.ttft_ms and limits.tpot_ms and (limits.percentile or 100) >= 90:
            life_us = 1000 * (limits.ttft_ms + limits.tpot_ms * (self._outputs.mean() - 1))
            allowed_us = self._arrivals_us[-1] + life_us * (count / sent + 1)
            held = self._held_bytes(layout)
            batch = max(1, int(min(2 * self.free_bytes(layout) / held, sent / layout.dp) / layout.pp))
            decode_us = self._step_us(layout, batch * width, batch * held) / batch / gain * (self._outputs - 1).sum()
            work_us = own_us.sum() + decode_us / (layout.pp * layout.dp)
            reason = (
                f"the load is {work_us / 1e6:,.1f} s of work at least, and the limits leave {allowed_us / 1e6:,.1f} s"
            )
            bounds.append(Bound(work_us / allowed_us, reason))
        return max(bounds)

    def likely(self, layout: Parallelism) -> float:
        """No bound, but a guess at the TPOT over its limit: a decode step, and the prompts that join it."""
        serving, outputs, inputs = self.deployment.serving, self._outputs.mean(), int(self._new.mean())
        apart = 1 if self._experts else layout.dp
        host_us = len(self.deployment.decoder.layers) * self.deployment.engine.host.piece_us
        prefill_us, held = max(host_us, self._step_us(layout, inputs, 0)), self._held_bytes(layout)
        sent, step_us = min(len(self._new), serving.max_concurrency or len(self._new)), self._step_us(layout, 1, 0)
        small_us = len(self.deployment.decoder.layers) * _SMALL_KERNELS_US
        for _ in range(4):
            running = min(sent, len(self._new) * outputs * step_us / (self._arrivals_us[-1] or 1))
            batch = int(min(running / layout.dp, self.deployment.engine.scheduler.max_num_seqs) / layout.pp) + 1
            prompts = running / outputs / apart
            prompts = min(prompts, max(1, prompts * apart / layout.dp))
            step_us = self._step_us(layout, batch, batch * held) + small_us + prompts * prefill_us
        return float(step_us / 1000 / self.limits.tpot_ms) if self.limits.tpot_ms else 0.0

    def _held_bytes(self, layout: Parallelism) -> float:
        """The cache of a mean prompt on one chip."""
        whole = self.deployment.decoder.cache_bytes(int(self._new.mean()), Shard(Parallelism(layout.tp, ep=layout.ep)))
        return max(1, whole / layout.pp)

    def _step_us(self, layout: Parallelism, tokens: int, cache_bytes: float) -> float:
        """Through all stages, with so many tokens on each data-parallel rank. The cache is that of one stage."""
        experts, chip = self._experts, self.deployment.chip
        active = experts.active / experts.count if experts else 0
        touched = self._routed * (1 - (1 - active) ** (tokens * layout.dp)) / layout.dp
        nbytes = (self._shared + touched) * self._bytes_each / layout.tp + cache_bytes * layout.pp
        fits_in_l2 = nbytes / layout.pp < chip.l2.size_bytes
        memory_us = 0.0 if fits_in_l2 else nbytes / (1000 * chip.dram.bandwidth_gb_s)
        compute_us = tokens * (self._shared + self._routed * active) / layout.tp / self._macs_per_us
        return max(memory_us, compute_us) + _LINK_SHARE * self._links_us(layout, tokens)

    def _links_us(self, layout: Parallelism, tokens: int) -> float:
        decoder, system = self.deployment.decoder, self.deployment.system
        nbytes, ranks = decoder.dtype.nbytes(tokens * decoder.hidden), layout.tp * layout.dp

        def time_us(kind: Kind, group: Sequence[int], nbytes: int) -> float:
            return estimate_us(Collective(kind, tuple(group), nbytes), system, self.deployment.chip) if group[1:] else 0

        reduce_us = time_us("all_reduce", range(layout.tp), nbytes)
        if not (experts := self._experts):
            return 2 * len(decoder.layers) * reduce_us
        share, replicas = -(-tokens // layout.tp), [layout.rank(dp=rank) for rank in range(layout.dp)]
        if layout.ep and system.expert_exchange(ranks, experts.count, experts.active, True) != "all_gather":
            group = [first + rank for first in replicas for rank in range(layout.tp)]
            exchange_us = 2 * time_us("all_to_all", group, share * experts.active * decoder.hidden)
        else:
            exchange_us = reduce_us + 2 * time_us("all_gather", replicas, nbytes * layout.dp)
        return (2 * len(decoder.layers) - self._expert_layers) * reduce_us + self._expert_layers * exchange_us


def _found(requests: Sequence[Request]) -> list[int]:
    """The tokens of each prompt that a cache without limits could hold already."""
    seen: set[int] = set()
    found = []
    for request in requests:
        found.append(min(request.input_tokens - 1, request.block_tokens * len(seen.intersection(request.prefix))))
        seen.update(request.prefix)
    return found
