"""A mixture of experts with Megatron's two ways of bringing tokens to them. Each rank has tokens of its own."""

import math

from compiler.errors import UnsupportedError
from compiler.frontends.builder import Handle, apply
from compiler.ir import NodeRole, ceil_div
from compiler.kernels.cube.loads import expected_loads
from workloads.llm.blocks import Experts, Mlp
from workloads.llm.feed_forward import apply_experts, choose, feed_forward, router_logits, shared_expert, token_sums
from workloads.llm.training.writer import TrainingWriter
from workloads.llm.writer import RankWriter


def second_half(writer: RankWriter, x: Handle, block: Mlp | Experts) -> Handle:
    if isinstance(block, Mlp):
        return feed_forward(writer, x, block)
    assert isinstance(writer, TrainingWriter)
    if block.beside:
        raise UnsupportedError("Training is not simulated for experts that lie beside a dense MLP.")
    rows, shares, chosen = choose(writer, x, router_logits(writer, x, block), block)
    gathers = writer.recipe.gathers_tokens or writer.cut("tep").parts == 1
    with writer.builder.scope("experts", NodeRole.EXPERTS):
        y = (_gathered if gathers else _exchanged)(writer, rows, shares, chosen, block, x.shape[0])
    y = token_sums(writer, y, x.shape[0], block)
    if not block.shared:
        return y
    return y + writer.summed(shared_expert(writer, writer.all_rows(x), block, block.shared, writer.tp))


def _gathered(
    writer: TrainingWriter, x: Handle, shares: list[Handle], chosen: Handle, block: Experts, tokens: int
) -> Handle:
    chosen, *shares, x = (writer.collective("AllGather", part, "tep", axis=0) for part in (chosen, *shares, x))
    local, (routed, room) = writer.cut("ep"), _load(writer, block, tokens)
    first, count = local.run(block.count)
    rows, places, sizes = apply("MoeRoute", x, chosen, count=count, first=first, experts=block.count, rows=room)
    rows = apply_experts(writer, rows, sizes, block, routed, local, writer.cut("etp"))
    y = apply("MoeUnpermute", rows, places, *shares, local_share=1 / local.parts)
    return writer.collective("ReduceScatter", y, "tep", axis=0)


def _exchanged(
    writer: TrainingWriter, x: Handle, shares: list[Handle], chosen: Handle, block: Experts, tokens: int
) -> Handle:
    local, sliced, group = writer.cut("ep"), writer.cut("etp"), writer.shard.group("ep")
    routed, room = _load(writer, block, tokens)
    slots = math.ceil(chosen.tensor.elements * (writer.recipe.capacity or 1))
    sent, places, all_sizes = apply("MoeRoute", x, chosen, count=block.count, rows=slots)
    rows, experts = apply("MoeAllToAll", sent, all_sizes, group=group, rows=ceil_div(room, sliced.parts))
    experts, rows = (writer.collective("AllGather", part, "etp", axis=0) for part in (experts, rows))
    rows, arrivals, sizes = apply("MoeRoute", rows, experts, count=block.count // local.parts)
    rows = apply("MoeUnpermute", apply_experts(writer, rows, sizes, block, routed, local, sliced), arrivals)
    rows = writer.collective("ReduceScatter", rows, "etp", axis=0)
    return apply("MoeUnpermute", apply("MoeAllToAllBack", rows, all_sizes, group=group, rows=slots), places, *shares)


def _load(writer: TrainingWriter, block: Experts, tokens: int) -> tuple[int, int]:
    """From one rank's tokens: those that choose among the experts, and the rows that the busiest rank gets."""
    routed = math.ceil(tokens * writer.cut("tep").parts * (writer.recipe.capacity or 1))
    if writer.recipe.any_routing:
        return routed, routed * block.active
    local = block.count // writer.cut("ep").parts
    return routed, max(1, sum(expected_loads(routed, block.active, block.count, local, writer.model.expert_skew)))
