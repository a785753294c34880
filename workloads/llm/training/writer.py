"""A rank's writer for training. A rank's gradient is its term of a sum over the ranks that hold the same value."""

from dataclasses import dataclass

import numpy as np

from compiler.frontends.builder import Handle, apply
from compiler.ir import Constant, Tensor
from compiler.ir.constant import Seeded
from compiler.ir.ranks import Shard
from compiler.ops import Array
from workloads.llm.blocks import Model
from workloads.llm.checkpoint import Checkpoint
from workloads.llm.step import Step
from workloads.llm.training.eager import EagerTape
from workloads.llm.training.recipe import Recipe
from workloads.llm.weights import SMALL, Linear, Weights
from workloads.llm.writer import RankWriter

_ADAPTERS = ("lora_a", "lora_b")


@dataclass
class TrainingWriter(RankWriter):
    builder: EagerTape

    @staticmethod
    def of(model: Model, recipe: Recipe, shard: Shard, checkpoint: Checkpoint | None = None) -> "TrainingWriter":
        step = Step((recipe.length // shard.parallelism.size("cp"),), (recipe.length,), 0, recipe.batch)
        return TrainingWriter(EagerTape(model.name, recipe), model, step, shard, None, Weights(model, checkpoint))

    @property
    def recipe(self) -> Recipe:
        return self.builder.recipe

    @property
    def stream_shape(self) -> tuple[int, int]:
        """That of the hidden states between blocks."""
        return self.step.tokens // (self.tp.parts if self.recipe.sequence_parallel else 1), self.model.hidden

    def trained(self) -> set[Tensor]:
        weights = self.builder.parameters.items()
        return {x.tensor for name, x in weights if not self.recipe.lora_rank or name.endswith(_ADAPTERS)}

    def positions(self) -> Handle:
        return self.once("positions", lambda: self.builder.const(own_positions(self.shard, self.recipe.length)))

    def all_rows(self, x: Handle) -> Handle:
        """Gathered rows are not kept, but gathered again."""
        if self.tp.parts == 1:
            return x
        if not self.recipe.sequence_parallel:
            return self.builder.with_rule(x, [x], lambda dy: [self.collective("AllReduce", dy, reduction="mean")])
        rows = self.collective("AllGather", x, axis=0)
        self.builder.forgotten.add(self.builder.nodes[-1])
        return rows

    def summed(self, y: Handle) -> Handle:
        """Without sequence parallelism, `all_rows` leaves the ranks equal terms, which need no exchange to add up."""
        if self.recipe.sequence_parallel or self.tp.parts == 1:
            return self.collective("ReduceScatter", y, axis=0)
        return self.builder.with_rule(self.collective("AllReduce", y), [y], lambda dy: [dy * self.tp.parts])

    def project(self, x: Handle, name: str, linear: Linear) -> Handle:
        y, rank = super().project(x, name, linear), self.recipe.lora_rank
        if not rank or name not in self.recipe.lora_targets:
            return y
        with self.builder.scope(name):
            for adapter, features in zip(_ADAPTERS, (rank, y.shape[1])):
                weight = self.hold(adapter, Constant(x.dtype, (features, x.shape[1]), Seeded(0, *SMALL)))
                x = apply("MatMul", x, weight, transpose_b=True)
            return y + x * 2


def own_positions(shard: Shard, length: int) -> Array:
    """Those of a rank's tokens in a sequence. A ring pairs an early chunk with a late one, to even out the work."""
    mesh, places = shard.parallelism, np.arange(length, dtype=np.int32)
    if mesh.size("ring") > 1:
        chunks, place = np.split(places, 2 * mesh.size("ring")), shard.index("ring")
        places = np.concatenate([chunks[place], chunks[-1 - place]])
    return np.split(places, mesh.size("ulysses"))[shard.index("ulysses")]
