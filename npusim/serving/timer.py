"""The time of any step, put together from simulated parts.

Equal layers are simulated once. A layer is the work that depends on the step's count of tokens, plus its core, which
depends on the sequences' lengths. Both are simulated at a few sizes, as they are needed, and interpolated between.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

from compiler.ir.ranks import Parallelism
from compiler.timing.collectives.estimate import hop_us
from npusim.results.evidence import Evidence
from npusim.serving.curves import between, spaced, tiled
from npusim.serving.engine import Engine, Mode
from npusim.serving.probes import Prober, Sample
from npusim.serving.request_files import MAX_LENGTH
from npusim.serving.scheduler import Batch
from npusim.serving.steps import StepCost
from workloads.llm import Step

_SHORTEST_CACHE = 256
_FULL_STEP_TOKENS = 2048
"""Enough tokens of prompts to keep every core busy in attention."""
_CACHED = 8192


class DeviceTimer:
    """The device's time for the parts of a step. It serves any engine, and any depth of pipeline."""

    def __init__(self, prober: Prober) -> None:
        self.prober, self.overlap = prober, cache(self._overlap)
        self.layer, self.ends = lru_cache(_CACHED)(self._layer), lru_cache(_CACHED)(self._ends)
        self._decodes_us, self.chunk_us = lru_cache(_CACHED)(self._equal_decodes_us), lru_cache(_CACHED)(self._chunk_us)

    def prefill_us(self, layer: int, chunks: Sequence[tuple[int, int]]) -> float:
        """The largest chunk takes what it would alone. The others fill the cores that it leaves idle."""
        (new, length), *others = sorted(chunks, key=lambda chunk: -chunk[0] * chunk[1])
        alone_us = self.chunk_us(layer, new, length - new, False)
        return alone_us + sum(self.chunk_us(layer, new, length - new, True) for new, length in others)

    def _overlap(self, layer: int) -> float:
        """In one kernel, prompts compute while decodes read. This share of the shorter then takes no time."""
        count, length, core_us = 32, 1024, self.prober.core_us
        apart_us = core_us(layer, 1, length, 0), core_us(layer, count, 1, length)
        mixed = Step((*[1] * count, length), (*[length + 1] * count, length))
        return min(1.0, max(0.0, sum(apart_us) - self.prober.core_of(layer, mixed)) / min(apart_us))

    def _layer(self, layer: int, tokens: int) -> Sample:
        ends = tiled(tokens, cells=8) if tokens > 256 else tiled(tokens, cells=2, tile=16)
        return _mixed(tokens, ends, lambda size: self.prober.layer(layer, size))

    def _ends(self, rows: int, tokens: int) -> Sample:
        """The head scores `rows` of the tokens."""
        scored = _mixed(rows, tiled(rows), lambda size: self.prober.ends(size, 1))
        if tokens - rows < 16:
            return scored
        longer = _mixed(tokens - rows + 1, spaced(tokens - rows + 1, factor=8), lambda size: self.prober.ends(1, size))
        return Sample(*(a + b - c for a, b, c in zip(scored, longer, self.prober.ends(1, 1))))

    def decode_us(self, layer: int, sequences: int, new: int, cached: int) -> float:
        return _by_length(cached, lambda length: self._decodes_us(layer, sequences, new, length))

    def _equal_decodes_us(self, layer: int, sequences: int, new: int, cached: int) -> float:
        ends = spaced(sequences, cells=4, least_width=4)
        return between(sequences, ends, lambda count: self.prober.core_us(layer, count, new, max(1, cached)))

    def _chunk_us(self, layer: int, new: int, cached: int, among_others: bool) -> float:
        """A power law in the new tokens, since a prompt's attention grows from linear to quadratic."""

        def at(size: int) -> float:
            count = max(1, _FULL_STEP_TOKENS // max(size, 16)) if among_others else 1
            return _by_length(cached, lambda length: self.prober.core_us(layer, count, size, length)) / count

        low, high = spaced(new, factor=4) if among_others else tiled(new, cells=2)
        return at(new) if new in (low, high) else at(low) * (at(high) / at(low)) ** math.log(new / low, high / low)


class StepTimer:
    """Adds what an engine does: padding, the host's work, drafting, and the hops between stages."""

    def __init__(self, device: DeviceTimer, engine: Engine, layout: Parallelism, drafts: int) -> None:
        self.device, self.engine, self.layout, self.drafts = device, engine, layout, drafts
        decoder = device.prober.decoder
        firsts = [decoder.layers.index(layer) for layer in decoder.layers]
        stages = map(decoder.stage, layout.first_ranks())
        self._stages = [list(Counter(firsts[stage.start : stage.stop]).items()) for stage in stages]
        mixers = [(layer.mixer, layer.schemes) for layer in decoder.layers]
        self._core_layers = {layer: mixers.index(mixers[layer]) for layer in firsts}
        """Layers that differ only in their second half have one core."""
        self._counts, self._draft_layer = Counter(firsts), firsts[-1]
        self._experts = max(getattr(layer.feed_forward, "count", 0) for layer in decoder.layers)
        self._active = max(getattr(layer.feed_forward, "active", 0) for layer in decoder.layers)
        self._hop_us, self._frame = lru_cache(_CACHED)(self._hop), lru_cache(_CACHED)(self._without_cores)

    def price(self, batches: Sequence[Batch]) -> StepCost:
        """Ranks that step together wait for the slowest, and are padded to the most tokens that any has."""
        if self.device.prober.layout.dp == 1:
            mode, padded = self.engine.launch(self._tokens(batches[0]), bool(batches[0].chunks), self.drafts)
            return self._cost(batches[0], mode, padded, padded)
        tokens = [self._tokens(batch) for batch in batches]
        mode, padded = self.engine.launch(max(tokens), any(batch.chunks for batch in batches), self.drafts)
        longest = max(batches, key=lambda batch: batch.cached_tokens)
        batch = max((longest, *(batch for batch in batches if batch.chunks)), key=self._core_us)
        pads = mode != "eager" and self.engine.graphs.sizes
        return self._cost(batch, mode, padded, padded if pads else self._routed(tokens, padded))

    def working_bytes(self, tokens: int, sequences: int) -> int:
        """The activations and workspace of a full step, which the engine sets aside before it makes the cache."""
        rows = min(tokens, sequences * (1 + self.drafts))
        samples = [self.device.ends(rows, rows), *(self.device.layer(layer, tokens) for layer in self._counts)]
        return int(max(sample.working_bytes for sample in samples))

    def evidence(self, batch: Batch) -> Evidence:
        """Of the device's time for a step like this one."""
        new, length = max(batch.chunks) if batch.chunks else (1, batch.cached_tokens // len(batch.offsets) + 1)
        new, length, count = (spaced(size)[1] for size in (new, length, len(batch.chunks or batch.offsets)))
        step, prober = Step((new,), (length,), 0, count), self.device.prober
        layers = (prober.evidence(layer, step) * count for layer, count in self._counts.items())
        return sum(layers, prober.evidence(None, step))

    def _tokens(self, batch: Batch) -> int:
        return len(batch.offsets) * (1 + self.drafts) + sum([new for new, _ in batch.chunks])

    def _routed(self, tokens: Sequence[int], padded: int) -> int:
        """Tokens that are sent to their experts need no padding, so the experts of each rank get the mean."""
        return padded if self._exchange(padded) == "all_gather" else -(-sum(tokens) // self.layout.dp)

    def _exchange(self, tokens: int) -> str:
        """How a step's tokens reach their experts. The engine dispatches no more than a full batch of decodes."""
        system, ranks = self.device.prober.system, self.layout.tp * self.layout.dp
        if not self.layout.ep or ranks == 1:
            return "all_gather"
        exchange = system.expert_exchange(ranks, self._experts // ranks, -(-tokens // self.layout.tp))
        too_many = tokens > self.engine.scheduler.max_num_seqs * (1 + self.drafts)
        return "all_to_all" if exchange == "dispatch" and too_many and system.experts.all_to_all else exchange

    def _core_us(self, batch: Batch) -> float:
        return sum(count * sum(self._cores_us(layer, batch)) for layer, count in self._counts.items())

    def _cores_us(self, layer: int, batch: Batch) -> tuple[float, float]:
        """Of the prefills, and of the decodes. Those take at least as long as the longest alone."""
        device, count, new, decode_us = self.device, len(batch.offsets), 1 + self.drafts, 0.0
        layer = self._core_layers[layer]
        if count:
            mean, longest = batch.cached_tokens // count, max(batch.offsets) + batch.progress
            decode_us = device.decode_us(layer, count, new, mean)
            if longest > 4 * mean:
                decode_us = max(decode_us, device.decode_us(layer, 1, new, longest))
        prefill_us = device.prefill_us(layer, batch.chunks) if batch.chunks else 0.0
        hidden_us = device.overlap(layer) * min(prefill_us, decode_us) if prefill_us and count else 0.0
        return prefill_us, decode_us - hidden_us

    def _cost(self, batch: Batch, mode: Mode, padded: int, routed: int) -> StepCost:
        host, decoding, prefilling = self.engine.host, len(batch.offsets), len(batch.chunks)
        cores_us = {layer: self._cores_us(layer, batch) for layer in self._counts}
        frame = self._frame(mode, padded, routed, decoding, prefilling, self._tokens(batch))
        stages_us, prefill_us, decode_us, link_us = [], 0.0, 0.0, 0.0
        prepare_us = host.step_us + host.sequence_us * (decoding + prefilling)
        for layers, (prefills, decodes, links, launch_us, idle_us) in zip(self._stages, frame):
            for layer, count in layers:
                prefills, decodes = prefills + count * cores_us[layer][0], decodes + count * cores_us[layer][1]
            if drafts := self.drafts * (layers is self._stages[-1]):
                drafting = cores_us[self._draft_layer]
                prefills, decodes = prefills + drafting[0], decodes + self.drafts * drafting[1]
            device_us = prefills + decodes + links + idle_us + host.gap_us + host.draft_us * drafts
            if self.engine.scheduler.async_scheduling:
                stages_us.append(max(device_us, prepare_us + launch_us))
            else:
                stages_us.append(prepare_us + max(device_us, launch_us))
            prefill_us, decode_us, link_us, prepare_us = prefill_us + prefills, decode_us + decodes, link_us + links, 0
        host_us = max(0.0, sum(stages_us) - prefill_us - decode_us - link_us)
        return StepCost(tuple(stages_us), (prefill_us, decode_us, link_us, host_us), mode, padded, batch)

    def _without_cores(
        self, mode: Mode, padded: int, routed: int, decoding: int, prefilling: int, tokens: int
    ) -> list[tuple[float, float, float, float, float]]:
        """For each stage: the device's prefills, decodes and links, the host's launches, and the device's waits.

        An all-to-all needs its sizes on the host, which so cannot run ahead: it and the device take turns.
        """
        host, device, decode_tokens = self.engine.host, self.device, decoding * (1 + self.drafts)
        takes_turns = mode == "eager" and self._exchange(padded) == "all_to_all"

        def part(sample: Sample) -> tuple[float, float, float, float]:
            eager_us = sample.kernels * host.kernel_us + sample.collectives * host.collective_us
            launch_us = host.update_us if mode == "graph" else host.piece_us if mode == "piecewise" else eager_us
            idle_us = launch_us if takes_turns and sample.experts_us else 0.0
            link_us = sample.link_us + sample.collectives * host.join_us
            return sample.time_us - sample.link_us, link_us, launch_us, idle_us

        parts, layout = {}, self.layout
        if layout.ep:
            choices = routed * layout.dp * self._active
            routed = round(routed * self.engine.imbalance(self._experts, layout.tp * layout.dp, choices))
        for layer in self._counts:
            sample = device.layer(layer, padded)
            if routed != padded and sample.experts_us:
                time_us = sample.time_us - sample.experts_us + (fewer := device.layer(layer, routed)).experts_us
                link_us = sample.link_us - sample.expert_link_us + fewer.expert_link_us
                sample = sample._replace(time_us=time_us, link_us=link_us)
            parts[layer] = part(sample)
        ends = device.ends(decode_tokens + prefilling, padded)
        tail = [(part(ends._replace(time_us=ends.time_us - ends.embedding_us, link_us=0)), 1)]
        if self.drafts:  # one layer like the last, over all tokens and then over one of each sequence; and the head
            layer, sequences = self._draft_layer, decoding + prefilling
            tail += [(parts[layer], 1), (part(device.layer(layer, sequences)), self.drafts - 1)]
            tail.append((part(device.ends(sequences, sequences)), self.drafts))
        frame = []
        for stage, layers in enumerate(self._stages):
            work = [(parts[layer], count) for layer, count in layers]
            work += tail if layers is self._stages[-1] else [((0, self._hop_us(stage, padded), 0, 0), 1)]
            own_us, link_us, launch_us, idle_us = 0.0 if stage else ends.embedding_us, 0.0, 0.0, 0.0
            for (own, link, launch, idle), count in work:
                own_us, link_us = own_us + count * own, link_us + count * link
                launch_us, idle_us = launch_us + count * launch, idle_us + count * idle
            decode_us = own_us * decode_tokens / tokens
            frame.append((own_us - decode_us, decode_us, link_us, launch_us, idle_us))
        return frame

    def _hop(self, stage: int, tokens: int) -> float:
        """The hidden states and the residual go on to the next stage."""
        prober, pair = self.device.prober, (self.layout.rank(pp=stage), self.layout.rank(pp=stage + 1))
        nbytes = prober.decoder.dtype.nbytes(tokens * prober.decoder.hidden)
        return 2 * hop_us(pair, nbytes, prober.system, prober.chip)


def _by_length(cached: int, value: Callable[[int], float]) -> float:
    low, high = spaced(cached, _SHORTEST_CACHE, 4)
    return between(cached, (low, min(high, MAX_LENGTH)), value)


def _mixed(size: int, ends: tuple[int, int], sample: Callable[[int], Sample]) -> Sample:
    if size in ends:
        return sample(size)
    share = (size - ends[0]) / (ends[1] - ends[0])
    return Sample(*(low + (high - low) * share for low, high in zip(*map(sample, ends))))
