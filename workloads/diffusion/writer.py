"""Writing one rank's graph of a denoiser or a decoder. Weights have the names that diffusers gives them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from compiler.frontends.builder import Builder, Handle, apply
from compiler.ir import Graph, Shape
from compiler.ir.ranks import Shard
from workloads.diffusion.parts import Part, Work
from workloads.layers import spread
from workloads.llm import recipes
from workloads.llm.blocks import Head, Model, Norm
from workloads.llm.checkpoint import Checkpoint
from workloads.llm.feed_forward import activated
from workloads.llm.repeats import Repeats
from workloads.llm.schemes import UNQUANTISED
from workloads.llm.step import Step
from workloads.llm.weights import RESIDUAL_GAIN, SMALL, Linear, Weights
from workloads.llm.writer import RankWriter

EPSILON = 1e-6
_TIME_FEATURES = 256


@dataclass
class MediaWriter(RankWriter):
    work: Work = None  # type: ignore[assignment]
    folds: bool = False
    _spared: int = 0
    """The parameters of the blocks that were left out."""

    @staticmethod
    def of(part: Part, work: Work, shard: Shard, folded: bool) -> "MediaWriter":
        model = Model(part.name, (), 0, 0, 0, Norm(EPSILON), Head("none"), work.dtype, work.quantisation)
        checkpoint = Checkpoint.beside(part.file)
        builder, weights = Builder(part.name), Weights(model, checkpoint)
        return MediaWriter(
            builder,
            model,
            Step((1,), (1,)),
            shard,
            None,
            weights,
            part.name,
            work=work,
            folds=folded and not checkpoint,
        )

    def finish(self) -> Graph:
        info = self.builder.info
        info.batch, info.quant = self.work.batch, self.model.quantisation.label
        info.parameters = sum(self.weights.sizes.values()) + self._spared
        if faults := self.weights.faults:
            info.warn(f"Values cannot be computed, because {faults[0]}. The timing follows the config.")
        return self.builder.finish()

    def given(self, name: str, shape: Shape, values: tuple[float, float] | None = None) -> Handle:
        """An input with a row for each of the batch, of which this rank takes its pass of guidance. A time is fp32."""
        x = self.builder.input(name, (self.work.batch, *shape), "fp32" if values else self.model.dtype, values=values)
        first, count = self.cut("cfg").run(self.work.batch)
        return x[first : first + count]

    def blocks(self, name: str, count: int, alike: range | None = None) -> Iterator[int]:
        """Opens each block's scope in turn. Of those that are `alike`, most may be left out."""
        repeats = Repeats(alike.start, 1, len(alike)) if alike and self.folds else None
        repeats = repeats if repeats and repeats.spared_layers > 0 else None
        for index in filter(repeats.is_built, range(count)) if repeats else range(count):
            before = sum(self.weights.sizes.values())
            with self.builder.scope(f"{name}.{index}"), self.builder.copy_of_block(repeats and repeats.copy_of(index)):
                yield index
            if repeats and index == repeats.start:
                self.builder.info.copies = repeats.copies
                self._spared += repeats.spared_layers * (sum(self.weights.sizes.values()) - before)

    def tensor(self, name: str, shape: Shape, values: tuple[float, float] = SMALL) -> Handle:
        return self.hold(name, self.weights.tensor(self.name(name), shape, values))

    def times(self, x: Handle, name: str, linear: Linear) -> Handle:
        """Along the last axis."""
        return self.project(x.reshape(-1, x.shape[-1]), name, linear).reshape(*x.shape[:-1], -1)

    def dense(self, x: Handle, name: str, features: int) -> Handle:
        """A projection that every rank has whole, and that quantisers leave alone."""
        return self.times(x, name, replace(self.linear(name, features, x.shape[-1], True), scheme=UNQUANTISED))

    def columns(self, x: Handle, name: str, features: int) -> Handle:
        """This rank's share of a projection's results."""
        return self.times(x, name, self.linear(name, features, x.shape[-1], True).features(self.tp))

    def joined(self, x: Handle, name: str, features: int) -> Handle:
        """A projection of the ranks' shares, as they came from `columns`."""
        whole = self.linear(name, features, x.shape[-1] * self.tp.parts, True, RESIDUAL_GAIN)
        return self.collective("AllReduce", self.times(x, name, whole.depth(self.tp)))

    def mlp(self, x: Handle, name: str, width: int, activation: str = "gelu_tanh") -> Handle:
        y = self.columns(x, f"{name}.net.0.proj", width)
        with self.builder.scope(name):
            y = activated(y, activation)
        return self.joined(y, f"{name}.net.2", x.shape[-1])

    def embedded(self, x: Handle, name: str, features: int, activation: str = "silu") -> Handle:
        with self.builder.scope(name):
            return self.dense(activated(self.dense(x, "linear_1", features), activation), "linear_2", features)

    def time_embedding(self, time: Handle, name: str, features: int, waves: int = _TIME_FEATURES) -> Handle:
        rates = np.exp(-math.log(1e4) * np.arange(waves // 2) / (waves // 2)).astype(np.float32)
        with self.builder.scope(name):
            angles = time[:, None] * rates
            x = apply("Concat", apply("Cos", angles), apply("Sin", angles), axis=1).to(self.model.dtype)
        return self.embedded(x, name, features)

    def modulations(self, condition: Handle, name: str, count: int) -> Sequence[Handle]:
        """So many shifts, scales and gates, each [batch, 1, hidden]."""
        hidden = condition.shape[-1]
        y = self.dense(condition, name, count * hidden)
        with self.builder.scope(name):
            return apply("Split", y[:, None], axis=2, sizes=[hidden] * count)

    def patches(self, x: Handle, name: str, features: int, patch: Sequence[int]) -> Handle:
        """Tokens, from [batch, channels, ...] by a convolution whose strides are its size."""
        batch, channels, *extent = x.shape
        pairs = [size for whole, each in zip(extent, patch) for size in (whole // each, each)]
        order = [0, *range(2, 2 + len(pairs), 2), 1, *range(3, 2 + len(pairs), 2)]
        depth = channels * math.prod(patch)
        with self.builder.scope(name):
            rows = x.reshape(batch, channels, *pairs).permute(order).reshape(batch, -1, depth)
        weight = self.weights.tensor(self.name(f"{name}.weight"), (features, channels, *patch), spread(depth))
        bias = self.weights.tensor(self.name(f"{name}.bias"), (features,), SMALL)
        return self.times(rows, name, Linear(recipes.reshape(weight, (features, depth)), bias, UNQUANTISED))


def modulated(x: Handle, shift_and_scale: Sequence[Handle], epsilon: float = EPSILON) -> Handle:
    shift, scale = shift_and_scale
    return apply("LayerNorm", x, epsilon=epsilon) * (scale + 1) + shift


def unpatched(y: Handle, extent: Sequence[int], patch: Sequence[int], channels_last: bool) -> Handle:
    """[batch, channels, ...] from tokens, which hold their patch's channels before or after its places."""
    rank, counts = len(patch), [whole // each for whole, each in zip(extent, patch)]
    y = y.reshape(y.shape[0], *counts, *((*patch, -1) if channels_last else (-1, *patch)))
    channel, first_place = (1 + 2 * rank, 1 + rank) if channels_last else (1 + rank, 2 + rank)
    order = [0, channel, *(axis for at in range(rank) for axis in (1 + at, first_place + at))]
    return y.permute(order).reshape(y.shape[0], -1, *extent)
