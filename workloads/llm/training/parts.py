"""One part of a model on one rank, for one micro-batch: its two passes, its weights and the memory that it takes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from compiler.frontends.builder import Handle, apply
from compiler.ir import Graph, Node, NodeRole, Tensor
from compiler.ir.ranks import Shard
from compiler.ops.sharing import is_view, source_of
from workloads.llm.blocks import Model
from workloads.llm.stage import total, write_layer
from workloads.llm.training.ends import embedding, head
from workloads.llm.training.experts import second_half
from workloads.llm.training.launching import launched
from workloads.llm.training.mixing import WholeSequences
from workloads.llm.training.recipe import Kind, Recipe
from workloads.llm.training.writer import TrainingWriter

Place = int | Literal["embedding", "head"]
"""A layer's number, or an end."""


class Slot(NamedTuple):
    """A part of the model, with what it recomputes."""

    place: Place
    recomputed: frozenset[Kind] = frozenset()
    whole: int = 0
    """If its whole forward pass is run again, how many layers do so at once, from one kept input."""


class Held(NamedTuple):
    """Counts of the parameters on a rank."""

    dense: int = 0
    experts: int = 0
    frozen: int = 0
    tensors: int = 0
    """How many the trained ones are."""

    def plus(self, other: Held) -> Held:
        return Held(*map(sum, zip(self, other)))


@dataclass(frozen=True, eq=False)
class Part:
    writer: TrainingWriter
    forward_nodes: Sequence[Node]
    backward_nodes: Sequence[Node]
    y: Tensor
    dx: Tensor | None
    sums: Collection[Tensor]
    """The sums of gradients, before and after this micro-batch. They are not its own memory."""
    held: Held

    @staticmethod
    def of(model: Model, place: Place, recipe: Recipe, shard: Shard) -> Part:
        writer = TrainingWriter.of(model, recipe, shard)
        tape, sums, trained = writer.builder, list[Tensor](), set[Tensor]()

        def accumulate(weight: Tensor, term: Handle) -> None:
            trained.add(weight)
            node = term.tensor.producer
            if recipe.fused_accumulation and node and node.op in ("MatMul", "GroupedMatMulGrad"):
                node.attributes = {**node.attributes, "out_dtype": recipe.gradient_dtype}
                term.tensor.dtype = recipe.gradient_dtype
                sums.append(term.tensor)
            else:
                before = tape.input(f"sum.{len(sums)}", term.shape, recipe.gradient_dtype, state=True)
                sums.extend((before.tensor, apply("Accumulate", before, term).tensor))

        with tape:
            x = None if place == "embedding" else tape.input("x", writer.stream_shape, model.dtype)
            y = write_part(writer, place, x, WholeSequences(writer, writer.step))
            forward = list(tape.nodes)
            dx = tape.backward(forward, y, tape.input("dy", y.shape, y.dtype), x, writer.trained(), accumulate)
        held = Held(
            dense=sum(weight.elements for weight in trained - tape.of_experts),
            experts=sum(weight.elements for weight in trained & tape.of_experts),
            frozen=sum(own.tensor.elements for own in tape.parameters.values() if own.tensor not in trained),
            tensors=len(trained),
        )
        return Part(
            writer, forward, tape.nodes[len(forward) :], y.tensor, None if dx is None else dx.tensor, sums, held
        )

    @cached_property
    def kept(self) -> list[Tensor]:
        """What the backward pass reads of the forward pass, with the part's input if it reads that."""
        own, given = set(self.backward_nodes), self.writer.builder.graph_inputs
        read = (source_of(x) for node in self.backward_nodes for x in node.operands)
        others = {*self.sums, given["dy"]}
        return [x for x in dict.fromkeys(read) if x.producer not in own and not x.constant and x not in others]

    @cached_property
    def kept_bytes(self) -> int:
        return sum(x.nbytes for x in self.kept)

    @cached_property
    def working_bytes(self) -> int:
        """The most that either pass holds at once, what is kept included."""
        results = [x for x in (self.dx,) if x]
        return max(self._peak(self.forward_nodes, [*self.kept, self.y]), self._peak(self.backward_nodes, results))

    @cached_property
    def weights_only(self) -> set[str]:
        """The backward nodes that the gradient of the part's input does not wait for."""
        needed = {self.dx}
        for node in reversed(self.backward_nodes):
            if node.op == "Send" or not needed.isdisjoint(node.outputs):
                needed.update(node.operands)
        return {node.name for node in self.backward_nodes if needed.isdisjoint(node.outputs)}

    def forward(self) -> Graph:
        return launched(self.forward_nodes, [*self.kept, self.y], (), self.writer.recipe.pieces)

    def backward(self) -> Graph:
        results = [x for x in (*self.sums, self.dx) if x]
        return launched(self.backward_nodes, results, {*self.kept, *self.sums}, self.writer.recipe.pieces)

    def _peak(self, nodes: Sequence[Node], results: Sequence[Tensor]) -> int:
        """A tensor is freed after its last reader, as in PyTorch. The loss works in place."""
        working = [node for node in nodes if not is_view(node)]
        last_reader = {source_of(x): node for node in working for x in node.operands}
        lasting, made = set(map(source_of, results)), set(nodes)
        alive = {x for x in last_reader if x.producer not in made and not x.constant and x not in self.sums}
        most = 0
        for node in working:
            dying = {x for x in map(source_of, node.operands) if last_reader[x] is node} - lasting
            if node.role is NodeRole.LOSS:
                alive -= {x for x in dying if x.type == node.outputs[0].type}
            alive.update(y for y in node.outputs if y not in self.sums)
            most = max(most, sum(x.nbytes for x in alive))
            alive -= dying | {y for y in node.outputs if y not in last_reader and y not in lasting}
        return most


def write_part(writer: TrainingWriter, place: Place, x: Handle | None, sequences: WholeSequences) -> Handle:
    if x is None:
        return embedding(writer)
    if isinstance(place, str):
        return head(writer, x)
    with writer.builder.scope(f"layers.{place}"):
        return total(write_layer(writer, (x, None), writer.model.layers[place], sequences, second_half))
