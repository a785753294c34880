"""Multi-head and grouped-query attention. Each rank has some of the heads."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from compiler.errors import UnsupportedError
from compiler.frontends.builder import Handle, apply
from compiler.ir import Constant
from compiler.ir.constant import Seeded
from workloads.llm import recipes
from workloads.llm.blocks import Attention, BlockChoice, Buckets
from workloads.llm.recipes import Cut
from workloads.llm.weights import RESIDUAL_GAIN, SMALL, Linear
from workloads.llm.writer import RankWriter

Mix = Callable[[Attention, Handle, Handle, Handle, Handle | None], Handle]
"""Attends: from this rank's queries, keys and values, each [tokens, heads, features], and any sinks."""


def kv_share(block: Attention, tp: Cut) -> Cut:
    """With fewer KV heads than ranks, neighbours hold copies of one."""
    parts = min(block.kv_heads, tp.parts)
    return Cut(tp.part * parts // tp.parts, parts)


def attention(writer: RankWriter, x: Handle, block: Attention, mix: Mix) -> Handle:
    step, tp = writer.step, writer.tp
    heads, kv_heads = block.heads // tp.parts, block.kv_heads // kv_share(block, tp).parts
    gate = None
    qkv = writer.project(x, "qkv_proj", _projection(writer, block))
    if block.gated:
        width = heads * block.head_dim
        qkv, gate = apply("Split", qkv, axis=1, sizes=[qkv.shape[1] - width, width])
    if block.borrows:
        q = writer.norm(qkv.reshape(step.tokens, heads, -1), "q_norm")
        q = k = v = writer.rotate(q, block.rope) if block.rope else q
    else:
        qkv = apply("Concat", qkv, qkv[:, heads * block.head_dim :], axis=1) if block.keys_as_values else qkv
        q, k, v = _heads(writer, qkv, block, heads, kv_heads)
        v = apply("RmsNorm", v, epsilon=writer.model.norm.epsilon) if block.value_norm else v
    if block.temperature:
        gain, span, shift = block.temperature.gain, block.temperature.span, block.temperature.shift
        spans = apply("Floor", (writer.positions().to("fp32") + shift) / span)
        q = q * writer.for_each_token((apply("Log1p", spans) * gain + 1).to(q.dtype))[:, None, None]

    sinks = writer.vector("sinks", block.heads, tp) if block.sinks else None
    y = mix(block, q, k, v, sinks)
    y = y.reshape(step.tokens, -1)
    if gate is not None:
        y = y * apply("Sigmoid", gate)
    output = writer.linear("o_proj", x.shape[1], block.heads * block.head_dim, block.output_bias, RESIDUAL_GAIN)
    return writer.output(y, output)


def block_index(writer: RankWriter, x: Handle, block: Attention, choice: BlockChoice) -> list[Handle]:
    """The queries, one for each of this rank's KV heads, and the keys by which blocks are picked."""
    q = writer.linear("q_proj", block.kv_heads * choice.head_dim).features(kv_share(block, writer.tp))
    both = writer.project(x, "qk_proj", Linear.join(q, writer.linear("k_proj", choice.head_dim)))
    both = both.reshape(x.shape[0], -1, choice.head_dim)
    parts = apply("Split", both, axis=1, sizes=[both.shape[1] - 1, 1])
    parts = [writer.norm(part, name) for part, name in zip(parts, ("q_norm", "k_norm"))]
    return [writer.rotate(part, block.rope) for part in parts] if block.rope else parts


def alibi_bias(writer: RankWriter, block: Attention, heads: tuple[int, int], keys: int) -> Handle:
    """[1, heads, 1, keys], for a run of the heads. What all of a row's scores have in common does not count."""
    power = 2 ** int(math.log2(block.heads))
    steps = np.concatenate([np.arange(1, power + 1), np.arange(block.heads - power) + 0.5])
    slopes = 2 ** (-8 * steps[heads[0] : sum(heads)] / power)
    places = writer.counting(((0, keys),)).to("fp32")
    return places[None, None, None] * slopes.astype(np.float32)[None, :, None, None]


def bucket_bias(writer: RankWriter, block: Attention, buckets: Buckets, queries: int, keys: int) -> Handle:
    """[1, this rank's heads, queries, keys], for queries that are the last tokens."""
    if writer.step.ragged:
        raise UnsupportedError(
            f"{writer.model.name} takes only batches of equal lengths, since its scores have a bias."
        )
    name = f"{'layers.0.self_attn' if buckets.shared else writer.name('').rstrip('.')}.relative_attention_bias.weight"

    def make() -> Handle:
        ahead = np.arange(1 - keys, queries)
        count = buckets.count if block.causal else buckets.count // 2
        distance, exact = np.maximum(-ahead, 0) if block.causal else abs(ahead), max(1, count // 2)
        far = exact + np.log(np.maximum(distance, 1) / exact) / math.log(buckets.farthest / exact) * (count - exact)
        chosen = np.where(distance < exact, distance, np.minimum(far + 1e-6, count - 1)) + count * (ahead > 0) * (
            not block.causal
        )
        table = recipes.cut(writer.weights.tensor(name, (buckets.count, block.heads), SMALL), 1, writer.tp)
        by_distance = apply(
            "Gather", writer.builder.parameter(table, name).permute(1, 0), chosen.astype(np.int32), axis=1
        )
        places = writer.counting(((queries - 1, keys),)) - writer.counting(((0, queries),))[:, None]
        return apply("Gather", by_distance, places, axis=1)[None]

    return writer.once(name, make)


def cross_attention(writer: RankWriter, x: Handle, block: Attention, k: Handle, v: Handle) -> Handle:
    """To keys and values of [batch, encoded tokens, heads, features]."""
    width = block.heads * block.head_dim
    q = writer.project(x, "q_proj", _linear(writer, block, "q", width).features(writer.tp))
    y = apply("Attention", q.reshape(*writer.step.grid, -1, block.head_dim), k, v, layout="BSND", scale=block.scale)
    output = writer.linear("o_proj", x.shape[1], width, block.output_bias, RESIDUAL_GAIN)
    return writer.output(y.reshape(x.shape[0], -1), output)


def keys_and_values(writer: RankWriter, block: Attention) -> tuple[Linear, Linear]:
    """Their whole projections."""
    width = block.kv_heads * block.head_dim
    return _linear(writer, block, "k", width), _linear(writer, block, "v", width)


def _linear(writer: RankWriter, block: Attention, part: str, features: int) -> Linear:
    if part != "k" or block.key_bias or not block.qkv_bias:
        return writer.linear(f"{part}_proj", features, bias=block.qkv_bias)
    linear = writer.linear("k_proj", features)
    return replace(linear, bias=Constant(linear.weight.dtype, (features,), Seeded(0, 0, 0)))


def _projection(writer: RankWriter, block: Attention) -> Linear:
    """This rank's queries, keys, values and gates."""
    width, kv_width = block.heads * block.head_dim, block.kv_heads * block.head_dim
    sizes = (width * (1 + block.gated), kv_width, kv_width)
    if block.borrows or block.keys_as_values:
        q = _linear(writer, block, "q", width).features(writer.tp)
        return (
            q
            if block.borrows
            else Linear.join(q, _linear(writer, block, "k", kv_width).features(kv_share(block, writer.tp)))
        )
    if block.stored_fused:
        groups = block.kv_heads if block.stored_by_group else 1
        q, k, v = writer.linear("qkv_proj", sum(sizes), bias=block.qkv_bias).split(sizes, groups)
    else:
        q, k, v = _linear(writer, block, "q", sizes[0]), *keys_and_values(writer, block)
    q, *gates = q.split((width, width), block.heads) if block.gated else [q]
    tp, kv = writer.tp, kv_share(block, writer.tp)
    return Linear.join(q.features(tp), k.features(kv), v.features(kv), *(gate.features(tp) for gate in gates))


def _heads(
    writer: RankWriter, qkv: Handle, block: Attention, heads: int, kv_heads: int
) -> tuple[Handle, Handle, Handle]:
    """Queries, keys and values as [tokens, heads, features], with their norms and rotation."""
    rope, epsilon = block.rope, writer.model.norm.epsilon
    if rope and block.qk_norm != "whole":
        gains = [writer.gain(f"{part}_norm", block.head_dim) for part in "qk" if block.qk_norm == "head"]
        sizes = {"heads": heads, "kv_heads": kv_heads, "epsilon": epsilon, "interleaved": rope.interleaved}
        q, k, v = apply("SplitNormRotary", qkv, *writer.rotation(rope), *gains, **sizes)
    else:
        q, k, v = apply("Split", qkv, axis=1, sizes=[count * block.head_dim for count in (heads, kv_heads, kv_heads)])
        if block.qk_norm == "whole":
            q, k = _norm_across_heads(writer, q, k, block)
        q, k, v = (x.reshape(x.shape[0], -1, block.head_dim) for x in (q, k, v))
        if rope:
            q, k = writer.rotate(q, rope), writer.rotate(k, rope)
    if block.qk_norm == "rotated" or (block.qk_norm == "head" and not rope):
        q, k = writer.norm(q, "q_norm"), writer.norm(k, "k_norm")
    elif block.qk_norm == "plain":
        q, k = apply("RmsNorm", q, epsilon=epsilon), apply("RmsNorm", k, epsilon=epsilon)
    return q, k, v


def _norm_across_heads(writer: RankWriter, q: Handle, k: Handle, block: Attention) -> tuple[Handle, Handle]:
    """The heads lie on several ranks, which add up their mean squares."""
    tp = writer.tp
    if tp.parts == 1:
        return writer.norm(q, "q_norm"), writer.norm(k, "k_norm")
    squares = [apply("ReduceMean", apply("Square", x.to("fp32")), axes=1, keepdims=True) for x in (q, k)]
    means = writer.collective("AllReduce", apply("Concat", *squares, axis=1)) / tp.parts
    q_scale, k_scale = apply("Split", apply("Rsqrt", means + writer.model.norm.epsilon), axis=1, sizes=[1, 1])
    q_gain = writer.gain("q_norm", block.heads * block.head_dim, share=tp)
    k_gain = writer.gain("k_norm", block.kv_heads * block.head_dim, share=kv_share(block, tp))
    return (q.to("fp32") * q_scale).to(q.dtype) * q_gain, (k.to("fp32") * k_scale).to(k.dtype) * k_gain
