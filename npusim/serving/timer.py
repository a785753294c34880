"""The time of a step: the engine's sequence of host work, launches and waits, played against the device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from compiler.ir import ceil_div
from compiler.timing.host import Clocks
from compiler.timing.overheads import copy_price
from npusim.serving.forward import Cores, Forward, Shape, Work
from npusim.serving.graphs import Captured
from npusim.serving.scheduler import Batch
from npusim.serving.seeing import Seeing
from npusim.serving.steps import StepCost

_NO_CORES = Cores(0.0, 0.0)
_NO_WORK = Work()


class _Pass(NamedTuple):
    layers: Work
    cores: Cores
    head: Work


@dataclass(slots=True)
class _Stage:
    """What one stage of the pipeline does in a step."""

    batch: Batch
    shape: Shape
    own: _Pass
    drafts: Sequence[_Pass]
    is_first: bool
    is_last: bool
    pictures: Work
    clocks: Clocks = field(default_factory=Clocks)
    """They count from when the device ended the step before."""


class StepTimer:
    def __init__(self, model: Forward, drafter: Forward | None, graphs: Captured, seeing: Seeing | None = None) -> None:
        self._seeing = seeing
        self.model, self.drafter, self.graphs = model, drafter, graphs
        self._engine, self._host, self._drafts = model.engine, model.engine.host, model.serving.num_speculative_tokens
        self._together = model.device.prober.layout.dp
        self._agree_us = self._host.agree_us * math.ceil(math.log2(self._together))
        self._verify_work = model.calls(model.engine.launches.verify) if self._drafts else Work()
        self._phases: list[Callable[[_Stage], None]] = [getattr(self, f"_{phase}") for phase in self._engine.step]
        self._runs_ahead = self._engine.scheduler.async_scheduling and model.layout.pp == 1

    def price(self, batches: Sequence[Batch], lead_us: float = 0.0) -> StepCost:
        """`lead_us` is how far the host is ahead of the device. A step that only decodes is timed as one of many."""
        batch, shape = self._agreed(batches)
        decode_share = len(batch.offsets) * (1 + self._drafts) / self._tokens(batch)
        stages_us, prefill_us, decode_us, link_us = [], 0.0, 0.0, 0.0
        for stage in self._stages(batch, shape):
            if self._runs_ahead and not shape.prefills:
                lead_us = self._play(stage, 0.0)
            lead_us = self._play(stage, lead_us if self._runs_ahead else 0.0)
            stages_us.append(stage.clocks.device_us)
            prefill_us, link_us = prefill_us + stage.pictures.compute_us, link_us + stage.pictures.link_us
            compute_us = self._verify_work.compute_us * stage.is_last
            for layers, cores, head in (stage.own, *stage.drafts):
                compute_us += layers.compute_us + head.compute_us
                link_us += layers.link_us + head.link_us
                prefill_us += cores.prefill_us
                decode_us += cores.decode_us
            prefill_us += compute_us * (1 - decode_share)
            decode_us += compute_us * decode_share
            link_us += self._loading_us(batch)
        parts_us = prefill_us, decode_us, link_us, max(0.0, sum(stages_us) - prefill_us - decode_us - link_us)
        return StepCost(tuple(stages_us), parts_us, shape.mode, shape.padded, batch, lead_us * self._runs_ahead)

    def _agreed(self, batches: Sequence[Batch]) -> tuple[Batch, Shape]:
        """Ranks that step together take one mode, are padded to the most tokens, and wait for the slowest."""
        tokens = [self._tokens(batch) for batch in batches]
        prefilling = [batch for batch in batches if batch.chunks]
        mode, padded = self.graphs.launch(max(tokens), bool(prefilling))
        slowest = max(batches, key=lambda batch: batch.cached_tokens)
        if prefilling and len(batches) > 1:
            slowest = max((slowest, *prefilling), key=lambda batch: sum(self.model.cores(batch, 1 + self._drafts, 0)))
            slowest = slowest._replace(images=max(batch.images for batch in batches))
        mean = ceil_div(sum(tokens), self._together)
        return slowest, Shape(mode, padded, mean, bool(prefilling), bool(slowest.offsets))

    def _tokens(self, batch: Batch) -> int:
        return len(batch.offsets) * (1 + self._drafts) + sum([new for new, _ in batch.chunks])

    def _stages(self, batch: Batch, shape: Shape) -> list[_Stage]:
        model, width, stages = self.model, 1 + self._drafts, []
        for number, layers in enumerate(model.stages(shape)):
            is_last = number == model.layout.pp - 1
            head = model.head(len(batch.offsets) * width + len(batch.chunks)) if is_last else Work()
            own = _Pass(layers, model.cores(batch, width, number), head)
            drafts = self._draft_passes(self.drafter, batch, shape) if is_last and self.drafter else ()
            sees = self._seeing if batch.images and not number else None
            pictures = model.eager(sees.sample(batch.images)) if sees else _NO_WORK
            stages.append(_Stage(batch, shape, own, drafts, not number, is_last, pictures))
        return stages

    def _draft_passes(self, drafter: Forward, batch: Batch, shape: Shape) -> list[_Pass]:
        """The first covers the step's tokens, and each later one a token of each sequence."""
        sequences = len(batch.offsets) + len(batch.chunks)
        shape = shape._replace(mode="eager") if drafter.serving.eager_drafts else shape
        head = drafter.head(sequences)
        head = head._replace(host_us=0.0) if shape.mode == "graph" else head
        passes = [_Pass(drafter.stages(shape)[0], drafter.cores(batch, 1 + self._drafts, 0), head)]
        if self._drafts > 1:
            later = Shape(shape.mode, sequences, sequences, prefills=False, decodes=True)
            cores = drafter.cores(batch.later(0), 1, 0)
            passes += [_Pass(drafter.stages(later)[0], cores, head)] * (self._drafts - 1)
        return passes

    def _play(self, stage: _Stage, lead_us: float) -> float:
        """Returns the host's lead at the end. It starts no step before the one before has begun."""
        stage.clocks = clocks = Clocks(-lead_us)
        for phase in self._phases:
            phase(stage)
        clocks.device_us = max(clocks.device_us, clocks.host_us)
        return clocks.device_us - max(0.0, clocks.host_us)

    def _prepare(self, stage: _Stage) -> None:
        """A later stage has done so while it waited for its inputs."""
        if stage.is_first:
            sequences = len(stage.batch.offsets) + len(stage.batch.chunks)
            stage.clocks.work(self._host.step_us + self._host.sequence_us * sequences)

    def _agree(self, stage: _Stage) -> None:
        stage.clocks.work(self._agree_us)

    def _drain(self, stage: _Stage) -> None:
        """A whole graph may be told its new lengths only once its last replay has ended."""
        if stage.shape.mode == "graph":
            stage.clocks.wait()

    def _forward(self, stage: _Stage) -> None:
        stage.clocks.launch(1, 0.0, self._host.gap_us + self._loading_us(stage.batch))
        if stage.batch.images:
            _launch(stage.clocks, stage.pictures)
        _launch(stage.clocks, stage.own.layers, stage.own.cores)

    def _head(self, stage: _Stage) -> None:
        _launch(stage.clocks, stage.own.head)

    def _verify(self, stage: _Stage) -> None:
        if stage.is_last:
            _launch(stage.clocks, self._verify_work)

    def _read(self, stage: _Stage) -> None:
        """The host reads the tokens that prompts gave, to hand them to the drafter."""
        if stage.drafts and stage.shape.prefills:
            stage.clocks.wait()

    def _draft(self, stage: _Stage) -> None:
        if stage.drafts and self.drafter and self.drafter.decoder.has_experts and "agree" in self._engine.step:
            self._agree(stage)
        for layers, cores, head in stage.drafts:
            stage.clocks.work(self._host.draft_us)
            _launch(stage.clocks, layers, cores)
            _launch(stage.clocks, head)

    def _loading_us(self, batch: Batch) -> float:
        """Of the pages that come back from the host's memory."""
        if not batch.loaded_bytes:
            return 0.0
        price = copy_price("h2d", True, self.model.device.prober.chip)
        return price.latency_us + batch.loaded_bytes / price.bytes_per_us


def _launch(clocks: Clocks, work: Work, cores: Cores = _NO_CORES) -> None:
    """Work with waits is played as so many equal rounds. After two of them the clocks have settled."""
    device_us = work.compute_us + work.link_us + cores.prefill_us + cores.decode_us
    if not work.waits:
        clocks.launch(work.launches, work.host_us, device_us)
        return
    after = work.launches_after, work.host_after_us, work.device_after_us
    before = work.launches - after[0], work.host_us - work.reading_us - after[1], device_us - after[2]
    started_us = 0.0
    for _ in range(min(2, round(work.waits))):
        started_us = clocks.device_us
        clocks.launch(*(value / work.waits for value in before))
        clocks.wait()
        clocks.work(work.reading_us / work.waits)
        clocks.launch(*(value / work.waits for value in after))
    clocks.skip(max(0, work.waits - 2) * (clocks.device_us - started_us))
