"""What every block needs while one rank's graph is written: its weights, positions and place on the mesh."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from compiler.frontends.builder import Builder, Handle, apply
from compiler.ir import Constant, DType, NodeRole
from compiler.ir.ranks import Axis, Group, Shard
from workloads.llm import recipes
from workloads.llm.blocks import Model, Norm, Rope
from workloads.llm.projections import project
from workloads.llm.recipes import WHOLE, Cut
from workloads.llm.rotary import frequencies
from workloads.llm.step import Step
from workloads.llm.weights import SMALL, Linear, Weights

if TYPE_CHECKING:
    from compiler.target.system import System

Made = TypeVar("Made")
Runs = tuple[tuple[int, int], ...]
"""Starts and sizes along an axis."""


@dataclass
class RankWriter:
    builder: Builder
    model: Model
    step: Step
    shard: Shard
    system: System | None
    weights: Weights
    outermost: str = ""
    """A scope round the whole model, which the names of its weights lack."""
    _made: dict[Any, Any] = field(default_factory=dict)

    def cut(self, axis: Axis) -> Cut:
        """This rank's part of what is cut along an axis of the mesh."""
        return Cut(self.shard.index(axis), self.shard.parallelism.size(axis))

    @property
    def tp(self) -> Cut:
        return self.cut("tp")

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def name(self, part: str) -> str:
        """The name of a weight in the open scope. All the predictor's passes have the same weights."""
        name = f"{self.builder.layer.removeprefix(self.outermost)}.{part}".lstrip(".")
        return re.sub(r"(?<=^mtp)\.\d+|\.core(?=\.)", "", name)

    def core(self) -> AbstractContextManager[None]:
        """The scope of the nodes whose work depends on the sequences' lengths, and not just on the count of tokens."""
        return self.builder.scope("core", NodeRole.MIXING)

    def hold(self, name: str, constant: Constant) -> Handle:
        return self.builder.parameter(constant, f"{self.builder.layer}.{name}".lstrip("."))

    def linear(self, name: str, features: int, depth: int = 0, bias: bool = False, gain: float = 1.0) -> Linear:
        """A whole projection, by default from the hidden states."""
        return self.weights.linear(self.name(name), features, depth or self.model.hidden, bias, gain)

    def project(self, x: Handle, name: str, linear: Linear) -> Handle:
        with self.builder.scope(name):
            return project(x, linear.weight, linear.scheme, linear.bias)

    def vector(self, name: str, size: int, share: Cut = WHOLE, dtype: DType | None = None) -> Handle:
        """A bias, or the like."""
        return self.hold(name, recipes.cut(self.weights.tensor(self.name(name), (size,), SMALL, dtype), 0, share))

    def gain(self, name: str, size: int, norm: Norm | None = None, share: Cut = WHOLE) -> Handle:
        offset = (norm or self.model.norm).offset
        gain = self.weights.tensor(self.name(f"{name}.weight"), (size,), (0.8 - offset, 1.2 - offset))
        if offset:
            gain = recipes.derived("Add", gain, recipes.cast(Constant.of(1, DType.FP32), gain.dtype))
        return self.hold(f"{name}.weight", recipes.cut(gain, 0, share))

    def norm(self, x: Handle, name: str, norm: Norm | None = None) -> Handle:
        """Along the last axis; of the model's own kind, unless another is given."""
        norm = norm or self.model.norm
        vectors = [self.gain(name, x.shape[-1], norm)]
        if norm.centred:
            vectors.append(self.vector(f"{name}.bias", x.shape[-1]))
        with self.builder.scope(name):
            return apply("LayerNorm" if norm.centred else "RmsNorm", x, *vectors, epsilon=norm.epsilon)

    def collective(self, op: str, x: Handle, over: Axis = "tp", **attributes: Any) -> Handle:
        group = self.shard.group(over)
        return apply(op, x, group=group, **attributes) if len(group) > 1 else x

    def summed(self, y: Handle) -> Handle:
        """A block's result, from each tensor-parallel rank's term of it."""
        if self.model.switches.split_rows:
            return self.collective("ReduceScatter", y, axis=0)
        return self.collective("AllReduce", y)

    def all_rows(self, x: Handle) -> Handle:
        """A block's input, from what `summed` gave."""
        return self.collective("AllGather", x, axis=0) if self.model.switches.split_rows else x

    def neighbours(self, count: int) -> tuple[Group, Cut]:
        """The run of so many data-parallel ranks that holds this one, and its place among them."""
        run, place = divmod(self.shard.index("dp"), count)
        return self.shard.group("dp")[run * count : (run + 1) * count], Cut(place, count)

    def output(self, y: Handle, linear: Linear) -> Handle:
        """Attention's output projection, of this rank's heads."""
        group, mine = self.neighbours(self.model.switches.output_ranks)
        if mine.parts == 1:
            return self.summed(self.project(y, "o_proj", linear.depth(self.tp)))
        y = y.reshape(y.shape[0], mine.parts, -1).permute(1, 0, 2).reshape(mine.parts * y.shape[0], -1)
        y = self.project(apply("AllToAll", y, group=group), "o_proj", linear.depth(mine))
        return apply("ReduceScatter", y, group=group, axis=0)

    def counting(self, runs: Runs) -> Handle:
        """The integers of each run, one after the other. A single run may have symbols."""

        def make() -> Handle:
            if len(runs) > 1:
                return self.builder.const(
                    np.concatenate([np.arange(int(a), int(a + n), dtype=np.int32) for a, n in runs])
                )
            ((start, size),) = runs
            numbers = self.builder.const(np.arange(int(size), dtype=np.int32))[:size]
            return numbers if start == 0 else numbers + self.builder.const(start, "int32")

        return self.once(runs, make)

    def positions(self) -> Handle:
        """Of the tokens in one row of the step's grid."""
        return self.counting(tuple((total - new, new) for new, total in self.step.sequences))

    def for_each_token(self, row: Handle) -> Handle:
        """[tokens, ...] from the values for one row of the grid."""
        if self.step.repeats == 1:
            return row
        return apply("Expand", row[None], shape=(self.step.repeats, *row.shape)).reshape(
            self.step.tokens, *row.shape[1:]
        )

    def rotation(self, rope: Rope) -> tuple[Handle, Handle]:
        """Cosines and sines, [tokens, width]. They are constant, so the compiler folds them."""

        def wave(op: str) -> Handle:
            with self.builder.scope("rotary_emb"):
                y = apply(op, self.positions().to("fp32")[:, None] * frequencies(rope, int(max(self.step.kv_lens))))
                return self.for_each_token((y if rope.amplitude == 1 else y * rope.amplitude).to(self.model.dtype))

        return self.once((rope, self.step), lambda: (wave("Cos"), wave("Sin")))

    def rotate(self, x: Handle, rope: Rope) -> Handle:
        """`x` is [tokens, heads, features]."""
        waves = self.once((rope, self.step, "heads"), lambda: [wave[:, None] for wave in self.rotation(rope)])
        return apply("Rotary", x, *waves, interleaved=rope.interleaved)

    def rows(self, x: Handle, runs: Runs) -> Handle:
        """Some rows of `x`, as a slice where they lie together."""
        if all(start + size == following for (start, size), (following, _) in pairwise(runs)):
            return x[runs[0][0] : sum(runs[-1])]
        return apply("Gather", x, self.counting(runs))
