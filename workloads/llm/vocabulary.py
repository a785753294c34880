"""The two ends of a decoder: tokens to hidden states, and hidden states to scores. Ranks share the vocabulary."""

from itertools import accumulate

from compiler.frontends.builder import Handle, apply
from compiler.ir import Constant, NodeRole, TensorRole, ceil_div
from workloads.layers import spread
from workloads.llm import recipes
from workloads.llm.context import Context
from workloads.llm.weights import SMALL, Linear


def input_ids(context: Context) -> Handle:
    return context.once(
        "input_ids",
        lambda: context.builder.input(
            "input_ids", context.step.grid, "int32", values=(0, context.model.vocabulary), role=TensorRole.TOKENS
        ),
    )


def embed(context: Context, ids: Handle) -> Handle:
    """[tokens, hidden]. A rank gives zeros for the tokens that it does not hold."""
    model, table, ids = context.model, _table(context), ids.reshape(-1)
    with context.builder.scope("embed_tokens", NodeRole.EMBEDDING):
        if context.tp.parts == 1:
            x = apply("Gather", table, ids)
        else:
            rows = ids - context.tp.part * table.shape[0]
            held = ((rows >= 0) & (rows < table.shape[0])).to("int32")
            x = context.collective("AllReduce", apply("Gather", table, rows * held) * held.to(table.dtype)[:, None])
        if model.learned_positions:
            places = context.weights.tensor("embed_positions.weight", (model.max_positions, model.hidden), SMALL)
            x = x + context.for_each_token(apply("Gather", context.hold("positions", places), context.positions()))
        return x if model.embedding_gain == 1 else x * model.embedding_gain


def last_rows(context: Context, x: Handle, drafts: bool = False) -> Handle:
    """Each sequence's last token; with `drafts`, all the tokens of those that decode."""
    step = context.step
    counts = [new if drafts and step.decodes(new, total) else 1 for new, total in step.sequences]
    if not step.ragged:
        return x if counts[0] == step.query_lens[0] else x.reshape(*step.grid, -1)[:, -1]
    return context.rows(x, tuple((end - count, count) for end, count in zip(accumulate(step.query_lens), counts)))


def logits(context: Context, x: Handle) -> Handle:
    model, head = context.model, context.model.head
    with context.builder.scope("lm_head"):
        bias = (
            _share(context, context.weights.tensor("lm_head.bias", (model.vocabulary,), SMALL)) if head.bias else None
        )
        if head.tied:
            y = apply("MatMul", x, _table(context), *([context.hold("bias", bias)] if bias else []), transpose_b=True)
        else:
            whole = context.weights.linear("lm_head", model.vocabulary, model.hidden, head.bias)
            y = context.project(x, "", Linear(_share(context, whole.weight), bias, whole.scheme))
        y = context.collective("AllGather", y, axis=1)[:, : model.vocabulary]
        y = y if head.gain == 1 else y * head.gain
        return apply("Tanh", y / head.soft_cap) * head.soft_cap if head.soft_cap else y


def sample(context: Context, logits: Handle, top_k: int) -> Handle:
    """Greedy if `top_k` is 0. Otherwise the likeliest tokens race: each one's probability is divided by noise."""
    with context.builder.scope("sampler"):
        if not top_k:
            return apply("ArgMax", logits, axes=-1, keepdims=True).to("int32")
        logits = logits.to("fp16") if logits.dtype.bits == 16 else logits  # not every chip's AI Cores sort bf16
        scores, tokens = apply("TopK", logits, k=min(top_k, logits.shape[1]), indices_dtype="int32")
        noise = context.builder.input(
            "sampling_noise", scores.shape, scores.dtype, values=(0.01, 2), role=TensorRole.OPTIONAL
        )
        winner = apply("ArgMax", apply("Softmax", scores) / noise, axes=-1, keepdims=True)
        return apply("GatherElements", tokens, winner, axis=1)


def _table(context: Context) -> Handle:
    model, name = context.model, "embed_tokens.weight"
    whole = context.weights.tensor(name, (model.vocabulary, model.hidden), spread(model.hidden))
    return context.once(name, lambda: context.builder.parameter(_share(context, whole), name))


def _share(context: Context, whole: Constant) -> Constant:
    """This rank's rows. The vocabulary is padded until the ranks divide it."""
    size, parts = whole.shape[0], context.tp.parts
    if spare := ceil_div(size, parts) * parts - size:
        rank = len(whole.shape)
        whole = recipes.derived("Pad", whole, pads=(*[0] * rank, spare, *[0] * (rank - 1)))
    return recipes.cut(whole, 0, context.tp)
