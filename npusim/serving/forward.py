"""One pass through a model's layers: what the host launches for it, and what the device then runs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from compiler.ir.ranks import Parallelism
from compiler.timing.collectives.estimate import hop_us
from compiler.timing.energy import summed
from npusim.results.evidence import Evidence
from npusim.serving.curves import spaced
from npusim.serving.engine import Calls, Engine, Mode
from npusim.serving.experts import exchange_of, imbalance
from npusim.serving.options import Serving
from npusim.serving.parts import DeviceTimer
from npusim.serving.probes import Outcome, Sample, Way
from npusim.serving.scheduler import Batch
from workloads.llm import Step
from workloads.llm.blocks import Experts, LatentAttention, LinearAttention

_CACHED = 8192
_LEAST_SPLIT_TOKENS = 1000
"""Sequence parallelism starts above this in a model without experts."""
_MOST_FUSED_RANKS = 32
"""On more, only steps that could be dispatched have the fused experts' kernel."""
_MOST_PREPROCESSED_TOKENS = 1024
_PREPROCESSED_KERNELS = 7
"""MlaPreprocess saves the starts of so many kernels, from the down-projection to the cache's write."""


class Shape(NamedTuple):
    """All that a pass depends on, apart from its sequences' lengths."""

    mode: Mode
    padded: int
    """The tokens that each rank computes."""
    mean: int
    """Those that a data-parallel rank really has, on average."""
    prefills: bool
    decodes: bool


class Work(NamedTuple):
    """Launches, with their time on the host and on the device."""

    launches: float = 0.0
    host_us: float = 0.0
    compute_us: float = 0.0
    link_us: float = 0.0
    waits: float = 0.0
    """So many times, the host waits for the device in between."""
    reading_us: float = 0.0
    """The part of the host's time in which it then reads values back, and the device is idle."""
    launches_after: float = 0.0
    """This and the next two are the parts of the above that follow those waits in their layers."""
    host_after_us: float = 0.0
    device_after_us: float = 0.0


class Cores(NamedTuple):
    """The time of the work that depends on the sequences' lengths."""

    prefill_us: float
    decode_us: float


def total(works: Iterable[tuple[Work, float]]) -> Work:
    """Each so many times."""
    return Work(*map(sum, zip(*([value * times for value in work] for work, times in works))))


class Forward:
    def __init__(
        self,
        device: DeviceTimer,
        mixing: DeviceTimer,
        engine: Engine,
        serving: Serving,
        layout: Parallelism,
        most_tokens: int,
    ) -> None:
        """`mixing` times the layers' cores, which many layouts share. `most_tokens` are those of the largest graph."""
        self._mixing = mixing
        self.device, self.engine, self.serving, self.layout = device, engine, serving, layout
        self.decoder = decoder = device.prober.decoder
        self._most_tokens = most_tokens
        firsts = [decoder.layers.index(layer) for layer in decoder.layers]
        stages = map(decoder.stage, layout.first_ranks())
        self._stages = [Counter(firsts[stage.start : stage.stop]) for stage in stages]
        self._counts = Counter(firsts)
        mixers = [(layer.mixer, layer.schemes) for layer in decoder.layers]
        cores = [mixers.index(mixer) for mixer in mixers]  # layers that differ only in their second half have one
        self._cores = [Counter(cores[stage.start : stage.stop]) for stage in map(decoder.stage, layout.first_ranks())]
        self.stages = lru_cache(_CACHED)(self._work_of_stages)
        self.head = lru_cache(_CACHED)(self._head)

    def cores(self, batch: Batch, width: int, stage: int) -> Cores:
        """A sequence that decodes has `width` new tokens."""
        prefill_us = decode_us = 0.0
        for layer, count in self._cores[stage].items():
            own = self._core(layer, batch, width)
            prefill_us += count * own.prefill_us
            decode_us += count * own.decode_us
        return Cores(prefill_us, decode_us)

    def calls(self, calls: Calls) -> Work:
        host, count = self.engine.host, calls.plain + calls.triton + calls.collectives
        host_us = calls.plain * host.kernel_us + calls.triton * host.triton_us + calls.collectives * host.collective_us
        kernels = self.engine.kernels
        return Work(
            count, host_us, (calls.plain + calls.collectives) * kernels.small_us + calls.triton * kernels.triton_us
        )

    def working_bytes(self, tokens: int, rows: int) -> int:
        """The activations and workspace of a step of so many tokens, of which the head scores `rows`."""
        layers = (self.device.layer(layer, tokens, self._way(layer, tokens)) for layer in self._counts)
        return int(max(sample.working_bytes for sample in (self.device.ends(rows, rows), *layers)))

    def outcome(self, batch: Batch) -> Outcome:
        """Of one rank's kernels and collectives, through all layers, in a step like this one."""
        new, length = max(batch.chunks) if batch.chunks else (1, batch.cached_tokens // len(batch.offsets) + 1)
        new, length, count = (spaced(size)[1] for size in (new, length, len(batch.chunks or batch.offsets)))
        step, prober = Step((new,), (length,), 0, count), self.device.prober
        parts = [(prober.outcome(layer, step), times) for layer, times in (*self._counts.items(), (None, 1))]
        evidence = sum((own.evidence * times for own, times in parts), Evidence())
        return Outcome(evidence, summed((own.joules, times) for own, times in parts))

    def _core(self, layer: int, batch: Batch, width: int) -> Cores:
        """Decodes take at least as long as the longest alone."""
        device, count, decode_us = self._mixing, len(batch.offsets), 0.0
        if count:
            mean, longest = batch.cached_tokens // count, max(batch.offsets) + batch.progress
            decode_us = device.decode_us(layer, count, width, mean)
            if longest > 4 * mean:
                decode_us = max(decode_us, device.decode_us(layer, 1, width, longest))
        if not batch.chunks:
            return Cores(0.0, decode_us)
        prefill_us = device.prefill_us(layer, batch.chunks)
        hidden_us = device.overlap(layer) * min(prefill_us, decode_us) if count else 0.0
        if isinstance(self.decoder.layers[layer].mixer, LinearAttention):
            prefill_us *= self.engine.kernels.linear_prefill_factor
        return Cores(prefill_us, decode_us - hidden_us)

    def _work_of_stages(self, shape: Shape) -> Sequence[Work]:
        """Without the cores and the head. The first has the embedding, and all but the last a hop to the next."""
        layers = {layer: self._layer(layer, shape) for layer in self._counts}
        stages = []
        for stage, counts in enumerate(self._stages):
            works = [(layers[layer], count) for layer, count in counts.items()]
            if not stage:
                works.append((Work(compute_us=self.device.ends(1, shape.padded).embedding_us), 1))
            if stage < len(self._stages) - 1:
                works.append((Work(link_us=self._hop_us(stage, shape.padded)), 1))
            stages.append(total(works))
        return stages

    def _head(self, rows: int) -> Work:
        """With the sampler. No graph holds them."""
        ends = self.device.ends(rows, rows)
        own = self.eager(ends)._replace(compute_us=ends.time_us - ends.embedding_us)
        own = own._replace(link_us=ends.collectives * self.engine.host.join_us)
        return total([(own, 1), (self.calls(self.engine.launches.head), self.decoder.head.kind == "next_token")])

    def eager(self, sample: Sample) -> Work:
        host = self.engine.host
        return Work(
            launches=sample.kernels + sample.collectives,
            host_us=sample.kernels * host.kernel_us + sample.collectives * host.collective_us,
            compute_us=sample.time_us - sample.link_us,
            link_us=sample.link_us + sample.collectives * host.join_us,
        )

    def _layer(self, layer: int, shape: Shape) -> Work:
        host, mixer = self.engine.host, self.decoder.layers[layer].mixer
        way = self._way(layer, shape.padded)
        sample, mixing = self.device.layer(layer, shape.padded, way), self._mixing_calls(layer, shape)
        own = self._with_experts(layer, shape, way, sample) if way.exchange else self.eager(sample)
        work = total([(own, 1), (mixing, 1)])
        if shape.mode == "eager":
            kernels = self._mixing.prober.core_kernels(layer, shape.prefills, shape.decodes)
            return work._replace(launches=work.launches + kernels, host_us=work.host_us + kernels * host.kernel_us)
        if shape.mode == "piecewise":
            return Work(1 + mixing.launches, host.piece_us + mixing.host_us, work.compute_us, work.link_us)
        is_sparse = isinstance(mixer, LatentAttention) and mixer.indexer
        reads_lengths_itself = is_sparse or isinstance(mixer, LinearAttention)
        return Work(1, 0.0 if reads_lengths_itself else host.update_us, work.compute_us, work.link_us)

    def _mixing_calls(self, layer: int, shape: Shape) -> Work:
        launches, mixer = self.engine.launches, self.decoder.layers[layer].mixer
        if isinstance(mixer, LinearAttention):
            return self.calls(launches.linear_prefill if shape.prefills else launches.linear_decode)
        if not isinstance(mixer, LatentAttention):
            return Work()
        if self.serving.mla_preprocess and not shape.prefills and shape.padded <= _MOST_PREPROCESSED_TOKENS:
            saved = self.calls(Calls(_PREPROCESSED_KERNELS))
            return Work(0, -saved.host_us * (shape.mode == "eager"), -saved.compute_us)
        prefills, decodes = self.calls(launches.latent_prefill), self.calls(launches.latent_decode)
        return total([(prefills, shape.prefills), (decodes, shape.decodes)])

    def _with_experts(self, layer: int, shape: Shape, way: Way, sample: Sample) -> Work:
        """An all-to-all needs its sizes on the host, which therefore waits for the router in each layer."""
        serving, launches, block = self.serving, self.engine.launches, self._experts(layer)
        assert block
        sample = self._on_busiest_rank(layer, shape, way, sample)
        travel_us, ranks = sample.expert_link_us, self.layout.size("ep")
        is_fused = serving.fused_experts and way.exchange != "all_gather"
        is_fused = is_fused and (way.exchange == "dispatch" or ranks <= _MOST_FUSED_RANKS)
        hidden_us = 0.0
        if is_fused or way.exchange == "dispatch":  # kernels of the layer's own stream, so nothing is handed to HCCL's
            own_kernels = 1 if is_fused else sample.expert_kernels + sample.expert_collectives
            sample = sample._replace(
                kernels=sample.kernels - sample.expert_kernels + own_kernels,
                collectives=sample.collectives - sample.expert_collectives,
            )
        if is_fused:  # while one of a rank's experts works, the tokens of the others travel
            hidden_us = min(travel_us, sample.experts_us - travel_us) * (1 - ranks / block.count)
        if serving.overlap_shared_expert:
            hidden_us += min(sample.shared_us, travel_us - hidden_us)
        own = self.eager(sample._replace(time_us=sample.time_us - hidden_us, link_us=sample.link_us - hidden_us))
        if way.exchange != "all_to_all" or is_fused:
            return total([(own, 1), (self.calls(launches.experts), 1)])
        after = self.eager(Sample(0, kernels=sample.expert_kernels, collectives=sample.expert_collectives))
        reading_us = launches.all_to_all.waits * self.engine.host.wait_us
        own = own._replace(
            host_us=own.host_us + reading_us,
            reading_us=reading_us,
            waits=1,
            launches_after=after.launches,
            host_after_us=after.host_us,
            device_after_us=sample.experts_us,
        )
        return total([(own, 1), (self.calls(launches.experts), 1), (self.calls(launches.all_to_all), 1)])

    def _on_busiest_rank(self, layer: int, shape: Shape, way: Way, sample: Sample) -> Sample:
        """Padding is gathered with the tokens, but it is not sent to any expert."""
        block, layout, spread = self._experts(layer), self.layout, self.engine.expert_spread
        assert block
        routed = shape.padded if way.exchange == "all_gather" else shape.mean
        if layout.ep and spread:
            spread = 0.0 if self.serving.balanced_experts else spread
            routed = round(
                routed * imbalance(spread, block.count, layout.size("ep"), routed * layout.dp * block.active)
            )
        unpadded = way if way.exchange == "all_gather" else Way(way.exchange)  # split rows would be padded again
        busiest = self.device.layer(layer, routed, unpadded)
        return sample._replace(
            time_us=sample.time_us - sample.experts_us + busiest.experts_us,
            link_us=sample.link_us - sample.expert_link_us + busiest.expert_link_us,
            experts_us=busiest.experts_us,
            expert_link_us=busiest.expert_link_us,
        )

    def _experts(self, layer: int) -> Experts | None:
        block = self.decoder.layers[layer].feed_forward
        return block if isinstance(block, Experts) else None

    def _way(self, layer: int, tokens: int) -> Way:
        splits = self.serving.sequence_parallel and self.layout.tp > 1
        splits = splits and (self.decoder.has_experts or tokens > _LEAST_SPLIT_TOKENS)
        if not (block := self._experts(layer)):
            return Way(None, splits)
        return Way(exchange_of(tokens, self._most_tokens, block, self.layout, self.device.prober.system), splits)

    def _hop_us(self, stage: int, tokens: int) -> float:
        """The hidden states and the residual go on to the next stage."""
        prober, pair = self.device.prober, (self.layout.rank(pp=stage), self.layout.rank(pp=stage + 1))
        sizes = (self.decoder.dtype.nbytes(tokens * width) for width in self.decoder.carried)
        return sum(hop_us(pair, nbytes, prober.system, prober.chip) for nbytes in sizes)
