"""Multi-head latent attention. Each rank has some of the heads, and the whole cache.

A prompt expands the cache into each head's keys and values. Decoding would waste that work on a few queries, so it
absorbs the expansion into the queries and the result, and attends over the cache as it is. So does sparse attention.
"""

from itertools import accumulate

from compiler.frontends.builder import Handle, apply
from workloads.llm import recipes
from workloads.llm.attention import attend
from workloads.llm.blocks import Indexer, LatentAttention, Norm
from workloads.llm.projections import cache_scale
from workloads.llm.step import MAX_DRAFT_TOKENS, Step
from workloads.llm.weights import RESIDUAL_GAIN, Linear
from workloads.llm.writer import RankWriter

_LATENT_NORM = Norm(1e-6)


def latent_attention(writer: RankWriter, x: Handle, block: LatentAttention, layer: str) -> Handle:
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
                writer.chosen_keys = _choose_keys(writer, x, short_q, block.indexer, layer)
    else:
        latent, k_rope = apply("Split", writer.project(x, "kv_a_proj", down), axis=1, sizes=[block.kv_rank, rope.width])
        q = writer.project(x, "q_proj", writer.linear("q_proj", query_width).features(tp))
    q = q.reshape(step.tokens, block.heads // tp.parts, -1)
    q, q_rope = apply("Split", q, axis=2, sizes=[block.plain_dim, rope.width])
    latent = writer.norm(latent, "kv_a_layernorm", _LATENT_NORM)
    parts = [q, writer.rotate(q_rope, rope), latent, writer.rotate(k_rope[:, None], rope)]

    absorbs = [
        bool(block.indexer) or new == 1 or (new != total and new <= 1 + MAX_DRAFT_TOKENS)
        for new, total in step.sequences
    ]
    with writer.core():
        if len(set(absorbs)) == 1:
            y = _attend(writer, parts, block, step, absorbs[0], layer)
        else:
            y = _attend_apart(writer, parts, block, absorbs, layer)
    output = writer.linear("o_proj", x.shape[1], block.heads * block.value_dim, block.bias, RESIDUAL_GAIN)
    return writer.collective("AllReduce", writer.project(y, "o_proj", output.depth(tp)))


def _attend_apart(
    writer: RankWriter, parts: list[Handle], block: LatentAttention, absorbs: list[bool], layer: str
) -> Handle:
    """Decodes and prompts in one step each have their own kernels, and here their own caches."""
    step, results = writer.step, []
    starts = [0, *accumulate(step.query_lens)]
    order = sorted(range(len(absorbs)), key=lambda index: not absorbs[index])
    for absorbed in (True, False):
        chosen = [index for index in order if absorbs[index] == absorbed]
        news, totals = zip(*(step.sequences[index] for index in chosen))
        runs = tuple(zip((starts[index] for index in chosen), news))
        some, name = Step(news, totals).compact(), layer if absorbed else f"{layer}.prompts"
        results.append(_attend(writer, [writer.rows(x, runs) for x in parts], block, some, absorbed, name))
    places = dict(zip(order, accumulate((step.query_lens[index] for index in order), initial=0)))
    runs = tuple((places[index], new) for index, new in enumerate(step.query_lens))
    return writer.rows(apply("Concat", *results, axis=0), runs)


def _attend(
    writer: RankWriter, parts: list[Handle], block: LatentAttention, step: Step, absorbed: bool, layer: str
) -> Handle:
    q, q_rope, latent, k_rope = parts
    heads, held = q.shape[1], tuple((total - new, total) for new, total in step.sequences)
    latents = writer.cache(f"latent_cache.{layer}", latent, step, held, writer.model.quantisation.kv_dtype(q.dtype))
    k_rope = writer.cache(f"rope_cache.{layer}", k_rope, step, held, q.dtype)
    q_rope, scale = q_rope.reshape(*step.grid, heads, -1), cache_scale(latents)
    attributes = {"scale": block.scale, **writer.lengths(step, step.kv_lens)}
    whole = writer.linear("kv_b_proj", block.heads * (block.plain_dim + block.value_dim), block.kv_rank)
    to_keys, to_values = whole.features(writer.tp).split((heads * block.plain_dim, heads * block.value_dim), heads)
    if absorbed:
        q = _for_each_head(writer, q, "absorb_keys", to_keys, transpose=False).reshape(*step.grid, heads, -1)
        chosen = writer.chosen_keys if block.indexer else None
        y = attend([q, latents, latents, None, None, q_rope, k_rope, scale, scale, chosen], **attributes)
        y = _for_each_head(writer, y.reshape(step.tokens, heads, -1), "absorb_values", to_values, transpose=True)
        return y.reshape(step.tokens, -1)
    rows = latents.reshape(-1, block.kv_rank)
    rows = rows if scale is None else rows.to(q.dtype) * scale.to(q.dtype)
    k = writer.project(rows, "k_b_proj", to_keys).reshape(*latents.shape[:2], heads, -1)
    v = writer.project(rows, "v_b_proj", to_values).reshape(*latents.shape[:2], heads, -1)
    y = attend([q.reshape(*step.grid, heads, -1), k, v, None, None, q_rope, k_rope], **attributes | {"paged": 0})
    return y.reshape(step.tokens, -1)


def _for_each_head(writer: RankWriter, x: Handle, name: str, linear: Linear, transpose: bool) -> Handle:
    """[tokens, heads, features] times each head's part of the expansion, which engines keep unquantised for this."""
    with writer.builder.scope(name):
        weight = recipes.reshape(linear.weight, (x.shape[1], -1, linear.weight.shape[1]))
        weight = recipes.swap_last_axes(weight) if transpose else weight
        return apply("MatMul", x.permute(1, 0, 2), writer.hold("weight", weight)).permute(1, 0, 2)


def _choose_keys(writer: RankWriter, x: Handle, short_q: Handle, block: Indexer, layer: str) -> Handle:
    """Every rank makes the whole choice."""
    step = writer.step
    q = writer.project(short_q, "wq_b", writer.linear("wq_b", block.heads * block.head_dim, short_q.shape[1]))
    q = writer.rotate(q.reshape(step.tokens, block.heads, -1), block.rope)
    k = writer.norm(writer.project(x, "wk", writer.linear("wk", block.head_dim)), "k_norm", Norm(1e-6, centred=True))
    held = tuple((total - new, total) for new, total in step.sequences)
    keys = writer.cache(f"index_cache.{layer}", writer.rotate(k[:, None], block.rope), step, held, x.dtype)
    shares = writer.project(x, "weights_proj", writer.linear("weights_proj", block.heads))
    q, shares = q.reshape(*step.grid, block.heads, -1), shares.reshape(*step.grid, -1)
    with writer.core():
        return apply("SparseIndexer", q, keys, shares, count=block.count, **writer.lengths(step, step.kv_lens))
