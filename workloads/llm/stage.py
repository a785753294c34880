"""One rank's part of a step: hidden states from tokens or an earlier stage, through layers, to logits or the next."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

from compiler.frontends.builder import Handle, apply
from compiler.ir import DType, Shape
from workloads.llm.attention import attention, block_index, cross_attention
from workloads.llm.blocks import CompressedAttention, Experts, LatentAttention, Layer, LinearAttention, Mixer, Mlp
from workloads.llm.compressed_attention import compressed_attention
from workloads.llm.feed_forward import feed_forward
from workloads.llm.history import History
from workloads.llm.latent_attention import latent_attention, splits_queries
from workloads.llm.linear_attention import linear_attention
from workloads.llm.repeats import Repeats
from workloads.llm.residuals import one_stream, own_input_term, through_streams
from workloads.llm.step import Step
from workloads.llm.vocabulary import embed, first_rows, heard, input_ids, last_rows, logits, sample
from workloads.llm.writer import RankWriter

SecondHalf = Callable[[RankWriter, Handle, Mlp | Experts], Handle]
Stream = tuple[Handle, Handle | None]
"""A block's result, and the residual that it is yet to be added to. The next norm adds them in the same kernel."""


def write_stage(
    writer: RankWriter, layers: Sequence[int], embedding: bool, head: bool, linked: bool, repeats: Repeats | None = None
) -> None:
    """For a missing end, a `linked` stage exchanges the stream with its neighbour; others have inputs and outputs."""
    model, step, builder = writer.model, writer.step, writer.builder
    stages, place = writer.shard.group("pp"), writer.shard.index("pp")

    def arriving(name: str, shape: Shape, dtype: DType, values: tuple[int, int] | None = None) -> Handle:
        if not linked:
            return builder.input(name, shape, dtype, values=values)
        with builder.scope("receive"):
            return builder.op("Receive", peer=stages[place - 1], shape=shape, dtype=dtype)

    history = History(writer, step)
    stream: Stream
    if embedding:
        stream = heard(writer) if model.embedding.mels else embed(writer, input_ids(writer)), None
        history.embedded = stream[0]
        if model.streams:
            stream = apply("Tile", stream[0], repeats=(1, model.streams.count)), None
    else:
        rows = step.tokens // writer.tp.parts if model.switches.split_rows else step.tokens
        x, *residual = (
            arriving(name, (rows, width), model.dtype)
            for name, width in zip(("hidden_states", "residual"), model.carried)
        )
        stream = x, residual[0] if residual else None
    if layers and (count := _borrowed_keys(model.layers[layers[0]])):
        history.chosen_keys = arriving("chosen_keys", (*step.grid, count), DType.INT32, (0, 1))
    for index in filter(repeats.is_built, layers) if repeats else layers:
        history.layer = str(index)
        with builder.scope(f"layers.{index}"), builder.copy_of_block(repeats and repeats.copy_of(index)):
            stream = write_layer(writer, stream, model.layers[index], history)
    if head:
        x = one_stream(writer, total(stream), model.streams) if model.streams else total(stream)
        _head(writer, writer.norm(x, model.final_norm) if model.final_norm else x, history)
    elif not linked:
        builder.output(**{name: x for name, x in zip(("next_hidden_states", "next_residual"), stream) if x is not None})
    else:
        keys = history.chosen_keys if _borrowed_keys(model.layers[layers[-1] + 1]) else None
        with builder.scope("send"):
            for sent in (*stream, keys):
                if sent is not None:
                    apply("Send", sent, peer=stages[place + 1])


def _borrowed_keys(layer: Layer) -> int:
    """How many keys the layer takes from an earlier layer's choice."""
    indexer = layer.mixer.indexer if isinstance(layer.mixer, LatentAttention) else None
    return indexer.count if indexer and indexer.borrowed else 0


def total(stream: Stream) -> Handle:
    x, residual = stream
    return x if residual is None else residual + x


def write_layer(
    writer: RankWriter, stream: Stream, layer: Layer, history: History, second_half: SecondHalf = feed_forward
) -> Stream:
    def normed(x: Handle, position: int) -> Handle:
        return writer.norm(x, layer.norms[position]) if layer.norms[position] else x

    def scaled(x: Handle, gain: str) -> Handle:
        x = x * writer.vector(gain, x.shape[1]) if gain else x
        return x if layer.residual_gain == 1 else x * layer.residual_gain

    def first_half(x: Handle) -> Handle:
        return _mixed(writer, normed(x, 0), layer.mixer, history)

    def later_half(x: Handle) -> Handle:
        x = normed(x, 2)
        with writer.builder.scope("mlp"):
            return second_half(writer, x, layer.feed_forward)

    residual = total(stream)
    if streams := writer.model.streams:
        residual = through_streams(writer, residual, streams, "attn_hc", first_half)
        return through_streams(writer, residual, streams, "ffn_hc", later_half), None
    x = first_half(residual)
    if isinstance(layer.feed_forward, Mlp) and not layer.feed_forward.width:
        return x, residual
    residual = normed(residual + x, 1) if layer.norms_sums else residual + scaled(normed(x, 1), layer.gains[0])
    if layer.cross:
        x = writer.norm(residual, "cross_attn_layernorm")
        with writer.builder.scope("cross_attn"):
            residual = residual + cross_attention(writer, x, layer.cross, *history.encoded(layer.cross))
    x = later_half(residual)
    if layer.norms_sums:
        return normed(residual + x, 3), None
    x = scaled(normed(x, 3), layer.gains[1])
    if not layer.scaled:
        return x, residual
    x = residual + x
    if layer.own_input:  # a layer that is timed alone has only its own input
        x = x + own_input_term(
            writer,
            x,
            layer.own_input,
            int(history.layer),
            total(stream) if history.embedded is None else history.embedded,
        )
    return x * writer.hold("layer_scalar", writer.weights.buffer(writer.name("layer_scalar"), (1,), (0.9, 1))), None


def _mixed(writer: RankWriter, x: Handle, mixer: Mixer, history: History) -> Handle:
    x = x if splits_queries(writer, mixer) else writer.all_rows(x)
    with writer.builder.scope("linear_attn" if isinstance(mixer, LinearAttention) else "self_attn"):
        if isinstance(mixer, LatentAttention):
            return latent_attention(writer, x, mixer, history)
        if isinstance(mixer, LinearAttention):
            return linear_attention(writer, x, mixer, history)
        if isinstance(mixer, CompressedAttention):
            return compressed_attention(writer, x, mixer, history)
        if mixer.blocks:
            with writer.builder.scope("indexer"):
                history.choose_blocks(mixer.blocks, *block_index(writer, x, mixer, mixer.blocks))
        return attention(writer, x, mixer, history.attend)


def _head(writer: RankWriter, x: Handle, history: History) -> None:
    model, head, builder = writer.model, writer.model.head, writer.builder
    pooled = None
    if head.pooler:
        pooled = apply(
            "Tanh", writer.project(first_rows(writer, x), "pooler", writer.linear("pooler", model.hidden, bias=True))
        )
    if head.kind == "none":
        builder.output(
            last_hidden_state=x.reshape(*writer.step.grid, -1), **{} if pooled is None else {"pooler_output": pooled}
        )
    elif head.kind == "embedding":
        rows = (last_rows if model.keeps_cache else first_rows)(writer, x).to("fp32")
        builder.output(
            embedding=rows * apply("Rsqrt", apply("ReduceSum", apply("Square", rows), axes=1, keepdims=True))
        )
    elif head.kind == "next_token":
        scores = logits(writer, last_rows(writer, x, drafts=True))
        tokens = sample(writer, scores, model.top_k)
        builder.output(next_token=tokens, logits=scores)
        if writer.step.draft_tokens and model.predictor:
            _draft(writer, x, tokens, model.predictor, replace(history, layer="mtp"))
    else:
        rows = x if head.kind == "each_token" else last_rows(writer, x) if pooled is None else pooled
        y = writer.project(
            rows, "score", writer.linear("score", head.labels, bias=head.kind == "each_token" or head.pooler)
        )
        builder.output(logits=y if head.kind == "sequence" else y.reshape(*writer.step.grid, -1))


def _draft(writer: RankWriter, x: Handle, sampled: Handle, predictor: Layer, history: History) -> None:
    """The predictor takes each token's hidden state with the token after it, and guesses the one after that.

    The first pass covers the step's tokens. Each later one has a token for each sequence, and adds no keys.
    """
    step, drafts = writer.step, []
    with writer.builder.scope("mtp"):
        ids = _following(writer, sampled)
    for turn in range(step.draft_tokens):
        with writer.builder.scope(f"mtp.{turn}"):
            pair = writer.norm(embed(writer, ids), "enorm"), writer.norm(x, "hnorm")
            joined = apply("Concat", *pair, axis=1)
            x = writer.project(joined, "eh_proj", writer.linear("eh_proj", x.shape[1], joined.shape[1]))
            x = last_rows(writer, writer.norm(total(write_layer(writer, (x, None), predictor, history)), "head_norm"))
            ids = sample(writer, logits(writer, x), 0)
        drafts.append(ids)
        writer = replace(writer, step=Step((1,) * len(step.query_lens), step.kv_lens, 0, step.repeats))
        history = replace(history, writer=writer, step=writer.step)
    writer.builder.output(draft_tokens=apply("Concat", *drafts, axis=1) if len(drafts) > 1 else drafts[0])


def _following(writer: RankWriter, sampled: Handle) -> Handle:
    """For each token, the next: a prompt's own, or what was sampled."""
    step, ids = writer.step, input_ids(writer)
    known = apply("Concat", ids, sampled.reshape(step.repeats, -1), axis=1)
    runs, scored = [], ids.shape[1]
    for end, (new, total) in zip(accumulate(step.query_lens), step.sequences):
        count = new if step.decodes(new, total) else 1
        runs += [(end - new + 1, new - count), (scored, count)]
        scored += count
    return apply("Gather", known, writer.counting(tuple(runs)), axis=1)
