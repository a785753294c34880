"""The device's time for the parts of a step, at any size.

Equal layers are simulated once. A layer is the work that depends on the step's count of tokens, plus its core, which
depends on the sequences' lengths. Both are simulated at a few sizes, as they are needed, and interpolated between.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial

from compiler.ir import round_up
from npusim.serving.curves import between, spaced, tiled
from npusim.serving.probes import Probe, Prober, Sample, Way
from npusim.serving.request_files import MAX_LENGTH
from workloads.llm import Step

_SHORTEST_CACHE = 256
_FULL_STEP_TOKENS = 2048
"""Enough tokens of prompts to keep every core busy in attention."""
_ALIGNED_ROWS = 8
"""HCCL gathers logits faster if a rank's share is aligned, as it usually is for a multiple of so many rows."""
_CACHED = 8192


class DeviceTimer:
    """It serves any engine, and any depth of pipeline."""

    def __init__(self, prober: Prober) -> None:
        self.prober = prober
        self.overlap = cache(self._overlap)
        self.layer = lru_cache(_CACHED)(self._layer)
        self.ends = lru_cache(_CACHED)(self._ends)
        self.chunk_us = lru_cache(_CACHED)(self._chunk_us)
        self._decodes_us = lru_cache(_CACHED)(self._equal_decodes_us)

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

    def _layer(self, layer: int, tokens: int, way: Way) -> Sample:
        ends = tiled(tokens, cells=8) if tokens > 256 else tiled(tokens, cells=2, tile=16)
        if tokens <= 16:
            ends = tokens, tokens
        elif way.exchange not in (None, "all_gather") and (tp := self.prober.layout.tp) > 1 and not ends[1] % tp:
            ends = _alike(tokens, ends, tp)  # tokens that the ranks cannot share evenly are padded first
        probe = partial(self.prober.layer, layer, way=way)
        return _mixed(tokens, _on_one_side(tokens, ends, probe), lambda size: probe(size).sample)

    def _ends(self, rows: int, tokens: int) -> Sample:
        """The head scores `rows` of the tokens."""
        scored = _mixed(
            rows,
            spaced(rows) if rows < 4 else _alike(rows, tiled(rows), _ALIGNED_ROWS),
            lambda size: self.prober.ends(size, 1),
        )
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


def _alike(size: int, ends: tuple[int, int], multiple: int) -> tuple[int, int]:
    """The ends of a run of tiles, moved by one so that they are multiples if `size` is one, and otherwise not."""
    low, high = ends
    return (low, high - 1) if size % multiple else (min(size, round_up(low, multiple)), high)


def _on_one_side(size: int, ends: tuple[int, int], probe: Callable[[int], Probe]) -> tuple[int, int]:
    """Halves the span around `size` until HCCL uses the same algorithms at both its ends."""
    low, high = ends
    while low < size < high and probe(low).algorithms != probe(high).algorithms:
        middle = (low + high) // 2
        low, high = (low, middle) if size <= middle else (middle + 1, high)
    return low, high


def _by_length(cached: int, value: Callable[[int], float]) -> float:
    low, high = spaced(cached, _SHORTEST_CACHE, 4)
    return between(cached, (low, min(high, MAX_LENGTH)), value)


def _mixed(size: int, ends: tuple[int, int], sample: Callable[[int], Sample]) -> Sample:
    if size in ends:
        return sample(size)
    share = (size - ends[0]) / (ends[1] - ends[0])
    return Sample(*(low + (high - low) * share for low, high in zip(*map(sample, ends))))
