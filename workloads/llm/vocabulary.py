"""The two ends of a decoder: tokens to hidden states, and hidden states to scores. Ranks share the vocabulary."""

from itertools import accumulate

from compiler.frontends.builder import Handle, apply
from compiler.ir import Constant, NodeRole, TensorRole, ceil_div
from workloads.layers import spread
from workloads.llm import recipes
from workloads.llm.blocks import Head
from workloads.llm.recipes import Cut
from workloads.llm.weights import SMALL, Linear
from workloads.llm.writer import RankWriter


def input_ids(writer: RankWriter) -> Handle:
    return writer.once(
        "input_ids",
        lambda: writer.builder.input(
            "input_ids", writer.step.grid, "int32", values=(0, writer.model.vocabulary), role=TensorRole.TOKENS
        ),
    )


def embed(writer: RankWriter, ids: Handle) -> Handle:
    """[tokens, hidden]."""
    model = writer.model
    with writer.builder.scope("embed_tokens", NodeRole.EMBEDDING):
        x = writer.collective("AllReduce", held_rows(writer, ids))
        x = x + position_rows(writer) if model.learned_positions else x
        x = x if model.embedding_gain == 1 else x * model.embedding_gain
    if types := model.embedding.token_types:
        table = writer.hold("token_types", writer.weights.tensor("embed_types.weight", (types, model.hidden), SMALL))
        kinds = writer.builder.input("token_type_ids", ids.shape, "int32", values=(0, 1), role=TensorRole.OPTIONAL)
        with writer.builder.scope("embed_types", NodeRole.EMBEDDING):
            x = x + apply("Gather", table, kinds.reshape(-1))
    return writer.norm(x, "embed_norm") if model.embedding.normed else x


def heard(writer: RankWriter) -> Handle:
    """[tokens, hidden], from two frames of sound a token."""
    model, (batch, tokens) = writer.model, writer.step.grid
    x = writer.builder.input("input_features", (batch, model.embedding.mels, 2 * tokens), model.dtype)
    for stride in (1, 2):
        with writer.builder.scope(f"conv{stride}", NodeRole.EMBEDDING):
            weight = writer.weights.tensor(writer.name("weight"), (model.hidden, x.shape[1], 3), spread(3 * x.shape[1]))
            operands = writer.hold("weight", weight), writer.vector("bias", model.hidden)
            x = apply("Gelu", apply("Conv", x, *operands, strides=(stride,), pads=(1, 1)))
    with writer.builder.scope("embed_positions", NodeRole.EMBEDDING):
        return x.permute(0, 2, 1).reshape(-1, model.hidden) + position_rows(writer)


def held_rows(writer: RankWriter, ids: Handle) -> Handle:
    """A rank gives zeros for the tokens that it does not hold."""
    table, ids = _table(writer), ids.reshape(-1)
    if writer.tp.parts == 1:
        return apply("Gather", table, ids)
    rows, held = own_places(writer, ids, table.shape[0])
    return apply("Gather", table, rows) * held.to(table.dtype)[:, None]


def own_places(writer: RankWriter, ids: Handle, count: int) -> tuple[Handle, Handle]:
    """Tokens' places among the so many that this rank holds, 0 for others; and 1 for each that it does hold."""
    rows = ids - writer.tp.part * count
    held = ((rows >= 0) & (rows < count)).to("int32")
    return rows * held, held


def position_rows(writer: RankWriter) -> Handle:
    model = writer.model
    first = model.embedding.first_position
    places = writer.weights.tensor("embed_positions.weight", (first + model.max_positions, model.hidden), SMALL)
    places = recipes.take(places, 0, first, model.max_positions)
    return writer.for_each_token(apply("Gather", writer.hold("positions", places), writer.positions()))


def first_rows(writer: RankWriter, x: Handle) -> Handle:
    """Each sequence's first token."""
    step = writer.step
    if not step.ragged:
        return x.reshape(*step.grid, -1)[:, 0]
    return writer.rows(x, tuple((start, 1) for start in accumulate(step.query_lens[:-1], initial=0)))


def last_rows(writer: RankWriter, x: Handle, drafts: bool = False) -> Handle:
    """Each sequence's last token; with `drafts`, all the tokens of those that decode."""
    step = writer.step
    counts = [new if drafts and step.decodes(new, total) else 1 for new, total in step.sequences]
    if not step.ragged:
        return x if counts[0] == step.query_lens[0] else x.reshape(*step.grid, -1)[:, -1]
    return writer.rows(x, tuple((end - count, count) for end, count in zip(accumulate(step.query_lens), counts)))


def logits(writer: RankWriter, x: Handle) -> Handle:
    model, head = writer.model, writer.model.head
    with writer.builder.scope("lm_head"):
        group, mine = writer.neighbours(1 if head.tied else model.switches.head_ranks)
        if mine.parts == 1:
            y = writer.collective("AllGather", scores_of(writer, x, writer.tp), axis=1)
        else:
            y = apply("AllToAll", scores_of(writer, apply("AllGather", x, group=group, axis=0), mine), group=group)
            y = y.reshape(mine.parts, x.shape[0], -1).permute(1, 0, 2).reshape(x.shape[0], -1)
        return capped(y[:, : model.vocabulary], head)


def capped(y: Handle, head: Head) -> Handle:
    y = y if head.gain == 1 else y * head.gain
    return apply("Tanh", y / head.soft_cap) * head.soft_cap if head.soft_cap else y


def scores_of(writer: RankWriter, x: Handle, part: Cut) -> Handle:
    """For this part of the vocabulary."""
    model, head = writer.model, writer.model.head
    bias = _share(writer.weights.tensor("lm_head.bias", (model.vocabulary,), SMALL), part) if head.bias else None
    if head.tied:
        return apply("MatMul", x, _table(writer), *([writer.hold("bias", bias)] if bias else []), transpose_b=True)
    whole = writer.weights.linear("lm_head", model.vocabulary, model.hidden, head.bias)
    return writer.project(x, "", Linear(_share(whole.weight, part), bias, whole.scheme))


def sample(writer: RankWriter, logits: Handle, top_k: int) -> Handle:
    """Greedy if `top_k` is 0. Otherwise the likeliest tokens race: each one's probability is divided by noise."""
    with writer.builder.scope("sampler"):
        if not top_k:
            return apply("ArgMax", logits, axes=-1, keepdims=True).to("int32")
        if writer.model.switches.samples_all_tokens:
            return _race_of_all(writer, logits.to("fp32"), min(top_k, logits.shape[1]))
        logits = logits.to("fp16") if logits.dtype.bits == 16 else logits  # not every chip's AI Cores sort bf16
        scores, tokens = apply("TopK", logits, k=min(top_k, logits.shape[1]), indices_dtype="int32")
        noise = writer.builder.input(
            "sampling_noise", scores.shape, scores.dtype, values=(0.01, 2), role=TensorRole.OPTIONAL
        )
        winner = apply("ArgMax", apply("Softmax", scores) / noise, axes=-1, keepdims=True)
        return apply("GatherElements", tokens, winner, axis=1)


def _race_of_all(writer: RankWriter, logits: Handle, top_k: int) -> Handle:
    """The same race, with every token in it and no chance for the unlikely ones."""
    ranked, _ = apply("TopK", logits, k=logits.shape[1], indices_dtype="int32")
    kept = logits - (logits < ranked[:, top_k - 1 : top_k]).to("fp32") * 1e30
    even = writer.builder.input("sampling_noise", logits.shape, "fp32", values=(0.01, 0.99), role=TensorRole.OPTIONAL)
    return apply("ArgMax", apply("Softmax", kept) / -apply("Log", even), axes=-1, keepdims=True).to("int32")


def _table(writer: RankWriter) -> Handle:
    model, name = writer.model, "embed_tokens.weight"
    whole = writer.weights.tensor(name, (model.vocabulary, model.hidden), spread(model.hidden))
    return writer.once(name, lambda: writer.builder.parameter(_share(whole, writer.tp), name))


def _share(whole: Constant, part: Cut) -> Constant:
    """This rank's rows. The vocabulary is padded until the ranks divide it."""
    size, parts = whole.shape[0], part.parts
    if spare := ceil_div(size, parts) * parts - size:
        rank = len(whole.shape)
        whole = recipes.derived("Pad", whole, pads=(*[0] * rank, spare, *[0] * (rank - 1)))
    return recipes.cut(whole, 0, part)
