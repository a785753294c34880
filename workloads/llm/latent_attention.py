"""Multi-head latent attention. Each rank has some of the heads, and all the latents."""

from collections.abc import Callable
from dataclasses import replace

from compiler.frontends.builder import Handle, apply
from compiler.ir.ranks import Shard
from workloads.llm.blocks import Indexer, LatentAttention, Mixer, Norm
from workloads.llm.history import History
from workloads.llm.weights import RESIDUAL_GAIN, Linear
from workloads.llm.writer import RankWriter

_LATENT_NORM = Norm(1e-6)


def latent_attention(writer: RankWriter, x: Handle, block: LatentAttention, history: History) -> Handle:
    if splits_queries(writer, block):
        y = _for_own_tokens(writer, x, block, history)
    else:
        y = _attended(writer, x, block, history, lambda keys: keys)
    output = writer.linear("o_proj", x.shape[1], block.heads * block.value_dim, block.bias, RESIDUAL_GAIN)
    return writer.output(y, output)


def splits_queries(writer: RankWriter, block: Mixer) -> bool:
    return writer.model.switches.split_queries and isinstance(block, LatentAttention) and bool(block.indexer)


def _for_own_tokens(writer: RankWriter, x: Handle, block: LatentAttention, history: History) -> Handle:
    """The ranks gather each other's keys. In the end each gets all tokens of its own heads."""
    ranks, step = writer.tp.parts, writer.step.share(writer.tp.parts)
    alone = replace(writer, shard=Shard(), step=step)

    def shared(keys: Handle) -> Handle:
        return writer.collective("AllGather", keys, axis=0)[-step.tokens :]

    own = replace(history, writer=alone, step=step)
    if own.chosen_keys is not None and own.chosen_keys.shape[:2] != step.grid:
        own.chosen_keys = own.chosen_keys[: step.grid[0], : step.grid[1]]
    y = _attended(alone, x[: step.tokens], block, own, shared)
    history.chosen_keys = own.chosen_keys
    y = y.reshape(step.tokens, ranks, -1).permute(1, 0, 2).reshape(ranks * step.tokens, -1)
    return writer.collective("AllToAll", y)[: writer.step.tokens]


def _attended(
    writer: RankWriter, x: Handle, block: LatentAttention, history: History, shared: Callable[[Handle], Handle]
) -> Handle:
    """`shared` passes what will be cached on to the other ranks that need it."""
    step, tp, rope = writer.step, writer.tp, block.rope
    query_width = block.heads * (block.plain_dim + rope.width)
    down = writer.linear("kv_a_proj_with_mqa", block.kv_rank + rope.width, bias=block.bias)
    if block.query_rank:
        both = Linear.join(writer.linear("q_a_proj", block.query_rank, bias=block.bias), down)
        sizes = [block.query_rank, block.kv_rank, rope.width]
        short_q, latent, k_rope = apply("Split", writer.project(x, "qkv_a_proj", both), axis=1, sizes=sizes)
        short_q = writer.norm(short_q, "q_a_layernorm", _LATENT_NORM)
        q = writer.project(short_q, "q_b_proj", writer.linear("q_b_proj", query_width, block.query_rank).features(tp))
        if block.indexer and not block.indexer.borrowed:
            with writer.builder.scope("indexer"):
                _choose_keys(writer, x, short_q, block.indexer, history)
    else:
        latent, k_rope = apply("Split", writer.project(x, "kv_a_proj", down), axis=1, sizes=[block.kv_rank, rope.width])
        q = writer.project(x, "q_proj", writer.linear("q_proj", query_width).features(tp))
    q = q.reshape(step.tokens, block.heads // tp.parts, -1)
    q, q_rope = apply("Split", q, axis=2, sizes=[block.plain_dim, rope.width])
    latent = writer.norm(latent, "kv_a_layernorm", _LATENT_NORM)
    parts = [q, writer.rotate(q_rope, rope), shared(latent), writer.rotate(k_rope[:, None], rope)]
    return history.attend_latent(block, parts)


def _choose_keys(writer: RankWriter, x: Handle, short_q: Handle, block: Indexer, history: History) -> None:
    """Every rank makes the whole choice."""
    step = writer.step
    q = writer.project(short_q, "wq_b", writer.linear("wq_b", block.heads * block.head_dim, short_q.shape[1]))
    q = writer.rotate(q.reshape(step.tokens, block.heads, -1), block.rope)
    k = writer.norm(writer.project(x, "wk", writer.linear("wk", block.head_dim)), "k_norm", Norm(1e-6, centred=True))
    k = writer.rotate(k[:, None], block.rope)
    shares = writer.project(x, "weights_proj", writer.linear("weights_proj", block.heads))
    history.choose_keys(block, q, k, shares)
