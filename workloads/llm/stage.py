"""One rank's part of a step: hidden states from tokens or an earlier stage, through layers, to logits or the next."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

from compiler.frontends.builder import Handle, apply
from compiler.ir import DType, Shape
from workloads.llm.attention import attention
from workloads.llm.blocks import Attention, Experts, LatentAttention, Layer, Mlp
from workloads.llm.feed_forward import feed_forward
from workloads.llm.history import History
from workloads.llm.latent_attention import latent_attention, splits_queries
from workloads.llm.linear_attention import linear_attention
from workloads.llm.repeats import Repeats
from workloads.llm.step import Step
from workloads.llm.vocabulary import embed, input_ids, last_rows, logits, sample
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
        stream = embed(writer, input_ids(writer)), None
    else:
        shape = (step.tokens // writer.tp.parts if model.switches.split_rows else step.tokens, model.hidden)
        stream = arriving("hidden_states", shape, model.dtype), arriving("residual", shape, model.dtype)
    if layers and (count := _borrowed_keys(model.layers[layers[0]])):
        history.chosen_keys = arriving("chosen_keys", (*step.grid, count), DType.INT32, (0, 1))
    for index in filter(repeats.is_built, layers) if repeats else layers:
        history.layer = str(index)
        with builder.scope(f"layers.{index}"), builder.copy_of_block(repeats and repeats.copy_of(index)):
            stream = write_layer(writer, stream, model.layers[index], history)
    if head:
        _head(writer, writer.norm(total(stream), "norm"), history)
    elif not linked:
        builder.output(**{name: x for name, x in zip(("next_hidden_states", "next_residual"), stream) if x is not None})
    else:
        keys = history.chosen_keys if _borrowed_keys(model.layers[layers[-1] + 1]) else None
        with builder.scope("send"):
            for x in (*stream, keys):
                if x is not None:
                    apply("Send", x, peer=stages[place + 1])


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

    def scaled(x: Handle) -> Handle:
        return x if layer.residual_gain == 1 else x * layer.residual_gain

    residual, mixer = total(stream), layer.mixer
    x = normed(residual, 0)
    x = x if splits_queries(writer, mixer) else writer.all_rows(x)
    with writer.builder.scope("self_attn" if isinstance(mixer, Attention | LatentAttention) else "linear_attn"):
        if isinstance(mixer, Attention):
            x = attention(writer, x, mixer, history.attend)
        elif isinstance(mixer, LatentAttention):
            x = latent_attention(writer, x, mixer, history)
        else:
            x = linear_attention(writer, x, mixer, history)
    residual = residual + scaled(normed(x, 1))
    x = normed(residual, 2)
    with writer.builder.scope("mlp"):
        x = second_half(writer, x, layer.feed_forward)
    return scaled(normed(x, 3)), residual


def _head(writer: RankWriter, x: Handle, history: History) -> None:
    model, head, builder = writer.model, writer.model.head, writer.builder
    if head.kind == "none":
        builder.output(last_hidden_state=x.reshape(*writer.step.grid, -1))
    elif head.kind == "next_token":
        scores = logits(writer, last_rows(writer, x, drafts=True))
        tokens = sample(writer, scores, model.top_k)
        builder.output(next_token=tokens, logits=scores)
        if writer.step.draft_tokens and model.predictor:
            _draft(writer, x, tokens, model.predictor, replace(history, layer="mtp"))
    else:
        rows = last_rows(writer, x) if head.kind == "sequence" else x
        y = writer.project(rows, "score", writer.linear("score", head.labels, bias=head.kind == "each_token"))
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
