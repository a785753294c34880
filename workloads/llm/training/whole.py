"""A rank's whole share of one micro-batch as one graph, which gives values: the loss, and every weight's gradient."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from compiler.frontends.builder import Handle, apply
from compiler.ir import Constant, Graph, Node, NodeRole, Tensor
from compiler.ir.ranks import Axis, Shard
from workloads.llm.blocks import Model
from workloads.llm.checkpoint import Checkpoint
from workloads.llm.training.mixing import WholeSequences
from workloads.llm.training.parts import Place, Slot, write_part
from workloads.llm.training.recipe import Recipe
from workloads.llm.training.writer import TrainingWriter
from workloads.llm.weights import Weights


class RankGradients(NamedTuple):
    graph: Graph
    """Its outputs are `loss` on one rank, and the gradients that this rank reports for its replicas."""
    constants: dict[str, Constant]
    """By output, the weight whose gradient it is."""
    weights: Weights


class _Written(NamedTuple):
    x: Handle | None
    y: Handle
    nodes: Sequence[Node]


def whole_rank(
    model: Model,
    recipe: Recipe,
    shard: Shard,
    route: Sequence[tuple[int, Slot]],
    checkpoint: Checkpoint | None,
) -> RankGradients:
    """`route` has each part in turn, with its stage."""
    writer = TrainingWriter.of(model, recipe, shard, checkpoint)
    tape, stage, peers = writer.builder, shard.index("pp"), shard.group("pp")
    sequences, sums = WholeSequences(writer, writer.step), dict[Tensor, Handle]()

    def written(slot: Slot, x: Handle | None) -> _Written:
        first, tape.recipe = len(tape.nodes), replace(recipe, recomputed=slot.recomputed)
        return _Written(x, write_part(writer, slot.place, x, sequences), tape.nodes[first:])

    def handed(x: Handle | None, source: int, target: int) -> Handle | None:
        if source == stage != target:
            apply("Send", x, peer=peers[target])
        elif target == stage != source:
            return tape.op("Receive", peer=peers[source], shape=writer.stream_shape, dtype=model.dtype)
        return x

    def take(weight: Tensor, term: Handle) -> None:
        sums[weight] = sums[weight] + term.to("fp32") if weight in sums else term.to("fp32")

    with tape:
        x, passes = None, dict[Place, _Written]()
        for number, (owner, slot) in enumerate(route):
            x = handed(x, route[number - 1][0], owner) if number else None
            if owner == stage:
                passes[slot.place] = written(slot, x)
                x = passes[slot.place].y
        if "head" in passes:
            loss = writer.collective("AllReduce", passes["head"].y, "data")
            if shard.index("data") == shard.index("tp") == 0:
                tape.output(loss=loss)
        for number, (owner, slot) in reversed(list(enumerate(route))):
            x = x if slot.place == "head" else handed(x, route[number + 1][0], owner)
            if owner == stage and x is not None:
                with tape.scope("", NodeRole.RECOMPUTED):
                    own = written(slot, passes[slot.place].x) if slot.whole else passes[slot.place]
                x = tape.backward(own.nodes, own.y, x, own.x, writer.trained(), take)
        constants = {}
        for name, weight in tape.parameters.items():
            if weight.tensor in sums and weight.tensor.constant:
                axis: Axis = "edp" if weight.tensor in tape.of_experts else "data"
                reduced = writer.collective("AllReduce", sums[weight.tensor], axis)
                if shard.index(axis) == 0:
                    tape.output(**{(output := f"{name} on {shard.rank}"): reduced})
                    constants[output] = weight.tensor.constant
    return RankGradients(tape.finish(), constants, writer.weights)
