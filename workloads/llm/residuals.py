"""What lies round a layer's two blocks in some families: several residual streams, or an input of the layer's own."""

from collections.abc import Callable

import numpy as np

from compiler.frontends.builder import Handle, apply
from compiler.ir import DType
from workloads.layers import spread
from workloads.llm import recipes
from workloads.llm.blocks import LayerInput, Streams
from workloads.llm.feed_forward import activated
from workloads.llm.recipes import Cut
from workloads.llm.schemes import UNQUANTISED
from workloads.llm.vocabulary import input_ids
from workloads.llm.weights import SMALL, Linear
from workloads.llm.writer import RankWriter


def through_streams(
    writer: RankWriter, x: Handle, streams: Streams, name: str, block: Callable[[Handle], Handle]
) -> Handle:
    """`x` is [tokens, streams x hidden]."""
    count, each = streams.count, x.reshape(x.shape[0], streams.count, -1)
    with writer.builder.scope(name):
        logits = _logits(writer, x, (count, count, count * count))
        y, shares = apply("HcPre", each, logits, rounds=streams.rounds, epsilon=streams.epsilon)
    y = block(y)
    with writer.builder.scope(name):
        return apply("HcPost", each, y, shares).reshape(x.shape)


def one_stream(writer: RankWriter, x: Handle, streams: Streams) -> Handle:
    with writer.builder.scope("hc_head"):
        shares = apply("Sigmoid", _logits(writer, x, (streams.count,))) + streams.epsilon
        return apply("ReduceSum", x.reshape(*shares.shape, -1) * shares.to(x.dtype)[..., None], axes=1)


def _logits(writer: RankWriter, x: Handle, sizes: tuple[int, ...]) -> Handle:
    """Each run of them has a scale of its own."""
    weight = writer.weights.tensor(writer.name("fn"), (sum(sizes), x.shape[1]), spread(x.shape[1]))
    rows = apply("RmsNorm", x, epsilon=writer.model.norm.epsilon)
    logits = apply("MatMul", rows, writer.hold("fn", weight), transpose_b=True).to("fp32")
    runs = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    scales = apply("Gather", writer.vector("scale", len(sizes), dtype=DType.FP32), runs)
    return logits * scales + writer.vector("base", sum(sizes), dtype=DType.FP32)


def own_input_term(writer: RankWriter, x: Handle, block: LayerInput, number: int, embedded: Handle) -> Handle:
    """What layer `number` adds at its end. It reads only its own columns of the tables that all layers share."""
    weights, hidden, own = writer.weights, writer.model.hidden, Cut(number % block.layers, block.layers)
    names = "embed_tokens_per_layer.weight", "per_layer_model_projection.weight"
    table = recipes.cut(weights.tensor(names[0], (block.vocabulary, block.layers * block.width), SMALL), 1, own)
    projection = recipes.cut(weights.tensor(names[1], (block.layers * block.width, hidden), spread(1)), 0, own)
    weights.sizes |= dict(zip(names, (block.vocabulary * block.width, hidden * block.width)))
    gain = weights.tensor("per_layer_projection_norm.weight", (block.width,), (0.8, 1.2))
    ids = input_ids(writer).reshape(-1)
    first = writer.tp.run(ids.shape[0])[0] if x.shape[0] != ids.shape[0] else 0
    with writer.builder.scope("own_input"):
        looked_up = apply("Gather", writer.hold("table", table), ids[first : first + x.shape[0]]) * block.width**0.5
        y = writer.project(embedded, "projection", Linear(projection, None, UNQUANTISED)) * hidden**-0.5
        given = (
            apply("RmsNorm", y, writer.hold("gain", gain), epsilon=writer.model.norm.epsilon) + looked_up
        ) * 0.5**0.5
    gate = activated(
        writer.project(x, "per_layer_input_gate", writer.linear("per_layer_input_gate", block.width)), block.activation
    )
    y = writer.project(gate * given, "per_layer_projection", writer.linear("per_layer_projection", hidden, block.width))
    return writer.norm(y, "post_per_layer_input_norm")
