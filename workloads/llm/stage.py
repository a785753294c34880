"""One rank's part of a step: hidden states from tokens or an earlier stage, through layers, to logits or the next."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from compiler.frontends.builder import Handle, apply
from compiler.ir import DType, Shape
from workloads.llm.attention import attention
from workloads.llm.blocks import Attention, LatentAttention, Layer
from workloads.llm.context import Context
from workloads.llm.feed_forward import feed_forward
from workloads.llm.latent_attention import latent_attention
from workloads.llm.linear_attention import linear_attention
from workloads.llm.step import Step
from workloads.llm.vocabulary import embed, input_ids, last_rows, logits, sample

Stream = tuple[Handle, Handle | None]
"""A block's result, and the residual that it is yet to be added to. The next norm adds them in the same kernel."""


def write_stage(context: Context, layers: Sequence[int], embedding: bool, head: bool, linked: bool) -> None:
    """For a missing end, a `linked` stage exchanges the stream with its neighbour; others have inputs and outputs."""
    model, step, builder = context.model, context.step, context.builder
    stages, place = context.shard.group("pp"), context.shard.pp_rank

    def arriving(name: str, shape: Shape, dtype: DType, values: tuple[int, int] | None = None) -> Handle:
        if not linked:
            return builder.input(name, shape, dtype, values=values)
        with builder.scope("receive"):
            return builder.op("Receive", peer=stages[place - 1], shape=shape, dtype=dtype)

    stream: Stream
    if embedding:
        stream = embed(context, input_ids(context)), None
    else:
        shape = (step.tokens, model.hidden)
        stream = arriving("hidden_states", shape, model.dtype), arriving("residual", shape, model.dtype)
    if layers and (count := _borrowed_keys(model.layers[layers[0]])):
        context.chosen_keys = arriving("chosen_keys", (*step.grid, count), DType.INT32, (0, 1))
    for index in layers:
        with builder.scope(f"layers.{index}"):
            stream = _layer(context, stream, model.layers[index], str(index))
    if head:
        _head(context, context.norm(_total(stream), "norm"))
    elif not linked:
        builder.output(**{name: x for name, x in zip(("next_hidden_states", "next_residual"), stream) if x is not None})
    else:
        keys = context.chosen_keys if _borrowed_keys(model.layers[layers[-1] + 1]) else None
        with builder.scope("send"):
            for x in (*stream, keys):
                if x is not None:
                    apply("Send", x, peer=stages[place + 1])


def _borrowed_keys(layer: Layer) -> int:
    """How many keys the layer takes from an earlier layer's choice."""
    indexer = layer.mixer.indexer if isinstance(layer.mixer, LatentAttention) else None
    return indexer.count if indexer and indexer.borrowed else 0


def _total(stream: Stream) -> Handle:
    x, residual = stream
    return x if residual is None else residual + x


def _layer(context: Context, stream: Stream, layer: Layer, name: str) -> Stream:
    def normed(x: Handle, position: int) -> Handle:
        return context.norm(x, layer.norms[position]) if layer.norms[position] else x

    def scaled(x: Handle) -> Handle:
        return x if layer.residual_gain == 1 else x * layer.residual_gain

    residual, mixer = _total(stream), layer.mixer
    x = normed(residual, 0)
    with context.builder.scope("self_attn" if isinstance(mixer, Attention | LatentAttention) else "linear_attn"):
        if isinstance(mixer, Attention):
            x = attention(context, x, mixer, name)
        elif isinstance(mixer, LatentAttention):
            x = latent_attention(context, x, mixer, name)
        else:
            x = linear_attention(context, x, mixer, name)
    residual = residual + scaled(normed(x, 1))
    x = normed(residual, 2)
    with context.builder.scope("mlp"):
        x = feed_forward(context, x, layer.feed_forward)
    return scaled(normed(x, 3)), residual


def _head(context: Context, x: Handle) -> None:
    model, head, builder = context.model, context.model.head, context.builder
    if head.kind == "none":
        builder.output(last_hidden_state=x.reshape(*context.step.grid, -1))
    elif head.kind == "next_token":
        scores = logits(context, last_rows(context, x, drafts=True))
        tokens = sample(context, scores, model.top_k)
        builder.output(next_token=tokens, logits=scores)
        if context.step.draft_tokens and model.predictor:
            _draft(context, x, tokens, model.predictor)
    else:
        rows = last_rows(context, x) if head.kind == "sequence" else x
        y = context.project(rows, "score", context.linear("score", head.labels, bias=head.kind == "each_token"))
        builder.output(logits=y if head.kind == "sequence" else y.reshape(*context.step.grid, -1))


def _draft(context: Context, x: Handle, sampled: Handle, predictor: Layer) -> None:
    """The predictor takes each token's hidden state with the token after it, and guesses the one after that.

    The first pass covers the step's tokens. Each later one has a token for each sequence, and adds no keys.
    """
    step, drafts = context.step, []
    with context.builder.scope("mtp"):
        ids = _following(context, sampled)
    for turn in range(step.draft_tokens):
        with context.builder.scope(f"mtp.{turn}"):
            pair = context.norm(embed(context, ids), "enorm"), context.norm(x, "hnorm")
            joined = apply("Concat", *pair, axis=1)
            x = context.project(joined, "eh_proj", context.linear("eh_proj", x.shape[1], joined.shape[1]))
            x = last_rows(context, context.norm(_total(_layer(context, (x, None), predictor, "mtp")), "head_norm"))
            ids = sample(context, logits(context, x), 0)
        drafts.append(ids)
        context = replace(context, step=Step((1,) * len(step.query_lens), step.kv_lens, 0, step.repeats))
    context.builder.output(draft_tokens=apply("Concat", *drafts, axis=1) if len(drafts) > 1 else drafts[0])


def _following(context: Context, sampled: Handle) -> Handle:
    """For each token, the next: a prompt's own, or what was sampled."""
    step, ids = context.step, input_ids(context)
    known = apply("Concat", ids, sampled.reshape(step.repeats, -1), axis=1)
    runs, scored = [], ids.shape[1]
    for end, (new, total) in zip(accumulate(step.query_lens), step.sequences):
        count = new if step.decodes(new, total) else 1
        runs += [(end - new + 1, new - count), (scored, count)]
        scored += count
    return apply("Gather", known, context.counting(tuple(runs)), axis=1)
