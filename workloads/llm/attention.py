"""Multi-head and grouped-query attention. Each rank has some of the heads."""

import math
from collections.abc import Callable

import numpy as np

from compiler.frontends.builder import Handle, apply
from workloads.llm.blocks import Attention
from workloads.llm.recipes import Cut
from workloads.llm.weights import RESIDUAL_GAIN, Linear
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
    qkv, gate = writer.project(x, "qkv_proj", _projection(writer, block)), None
    if block.gated:
        width = heads * block.head_dim
        qkv, gate = apply("Split", qkv, axis=1, sizes=[qkv.shape[1] - width, width])
    q, k, v = _heads(writer, qkv, block, heads, kv_heads)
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


def alibi_bias(writer: RankWriter, block: Attention, heads: tuple[int, int], keys: int) -> Handle:
    """[1, heads, 1, keys], for a run of the heads. What all of a row's scores have in common does not count."""
    power = 2 ** int(math.log2(block.heads))
    steps = np.concatenate([np.arange(1, power + 1), np.arange(block.heads - power) + 0.5])
    slopes = 2 ** (-8 * steps[heads[0] : sum(heads)] / power)
    places = writer.counting(((0, keys),)).to("fp32")
    return places[None, None, None] * slopes.astype(np.float32)[None, :, None, None]


def _projection(writer: RankWriter, block: Attention) -> Linear:
    """This rank's queries, keys, values and gates."""
    width, kv_width = block.heads * block.head_dim, block.kv_heads * block.head_dim
    sizes = (width * (1 + block.gated), kv_width, kv_width)
    if block.stored_fused:
        q, k, v = writer.linear("qkv_proj", sum(sizes), bias=block.qkv_bias).split(sizes)
    else:
        q, k, v = (writer.linear(f"{part}_proj", size, bias=block.qkv_bias) for part, size in zip("qkv", sizes))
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
