"""Attention among a picture's tokens, which ranks share, and its text's, which each has whole.

Tensors are [batch, tokens, heads, size]. Tokens that do not divide among the ranks are padded, and no query sees those.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from compiler.frontends.builder import Handle, apply
from compiler.ir import ceil_div
from compiler.ops import Array
from workloads.diffusion.writer import EPSILON, MediaWriter
from workloads.llm.context import by_heads, by_tokens, passed_on

Waves = Sequence[Handle]
"""The cosines and sines of rotary positions; empty for none."""


class Heads(NamedTuple):
    q: Handle
    k: Handle
    v: Handle


def own_tokens(writer: MediaWriter, x: Handle) -> Handle:
    """This rank's, along the second axis."""
    share = ceil_div(x.shape[1], writer.cut("cp").parts)
    first = share * writer.cut("cp").part
    return _padded(x, 1, share * writer.cut("cp").parts)[:, first : first + share]


def all_tokens(writer: MediaWriter, y: Handle, count: int) -> Handle:
    """Those of all ranks, and of both passes of guidance."""
    return writer.collective("AllGather", writer.collective("AllGather", y, "cp", axis=1)[:, :count], "cfg", axis=0)


def grid_places(extent: Sequence[int]) -> Array:
    """[tokens, axes]"""
    return np.indices(extent, np.float32).reshape(len(extent), -1).T


def waves_of(writer: MediaWriter, places: Array, widths: Sequence[int], theta: float, shared: bool = True) -> Waves:
    """Each axis of `places` turns so many of a head's features. They are constant, so the compiler folds them."""
    rates = np.zeros((len(widths), sum(widths)), np.float32)
    for axis, width in enumerate(widths):
        rates[axis, sum(widths[:axis]) :][:width] = np.repeat(theta ** (-np.arange(0, width, 2) / width), 2)
    with writer.builder.scope("rope"):
        given = writer.builder.const(places[None].astype(np.float32))
        angles = (own_tokens(writer, given) if shared else given) @ writer.builder.const(rates)
        return [apply(op, angles).to(writer.model.dtype)[:, :, None] for op in ("Cos", "Sin")]


def heads_of(
    writer: MediaWriter, x: Handle, names: Sequence[str], size: int, norms: Sequence[str] = (), waves: Waves = ()
) -> Heads:
    """This rank's, by the projections `names`; `norms` are those of each head of queries and keys."""
    q, k, v = (writer.columns(x, name, x.shape[-1]).reshape(*x.shape[:2], -1, size) for name in names)
    if norms:
        q, k = writer.norm(q, norms[0]), writer.norm(k, norms[1])
    return Heads(rotated(q, waves), rotated(k, waves), v)


def rotated(x: Handle, waves: Waves) -> Handle:
    return apply("Rotary", x, *waves, interleaved=True) if waves else x


def normed_across_heads(writer: MediaWriter, x: Handle, name: str, epsilon: float = EPSILON) -> Handle:
    """`x` is [batch, tokens, this rank's features]."""
    gain = writer.gain(name, x.shape[-1] * writer.tp.parts, share=writer.tp)
    with writer.builder.scope(name):
        if writer.tp.parts == 1:
            return apply("RmsNorm", x, gain, epsilon=epsilon)
        squares = apply("ReduceMean", apply("Square", x.to("fp32")), axes=2, keepdims=True)
        scale = apply("Rsqrt", writer.collective("AllReduce", squares, reduction="mean") + epsilon)
        return (x.to("fp32") * scale).to(x.dtype) * gain


def attended(q: Handle, k: Handle, v: Handle) -> Handle:
    """[batch, tokens, features], on one rank."""
    return _flat(apply("Attention", q, k, v, layout="BSND"))


def joint_attention(writer: MediaWriter, picture: Heads, count: int, text: Heads | None = None) -> list[Handle]:
    """The results for the picture, which has `count` tokens in all, and then any for the text."""
    heads, ulysses = picture.q.shape[2], writer.cut("ulysses")
    padded = math.ceil(heads / ulysses.parts) * ulysses.parts
    first, own = ulysses.run(padded)
    with writer.core():
        picture = Heads(*(by_heads(_padded(x, 2, padded), writer.shard) for x in picture))
        text = text and Heads(*(_padded(x, 2, padded)[:, :, first : first + own] for x in text))
        y, tokens = _round_the_ring(writer, picture, count, text), picture.q.shape[1]
        results = [by_tokens(y[:, :tokens], writer.shard)]
        if text:
            results.append(writer.collective("AllGather", y[:, tokens:], "ulysses", axis=2))
        return [_flat(x[:, :, :heads]) for x in results]


def _round_the_ring(writer: MediaWriter, picture: Heads, count: int, text: Heads | None) -> Handle:
    """Keys and values travel on a stream of their own while each rank attends to those that it has."""
    (place, ranks), tokens = writer.cut("ring"), picture.q.shape[1]

    def real(x: Handle, source: int) -> Handle:
        return x[:, : max(0, count - source * tokens)]

    parts = picture.q, real(picture.k, place), real(picture.v, place)
    q, k, v = (apply("Concat", *pair, axis=1) for pair in zip(parts, text)) if text else parts
    if ranks == 1:
        return apply("Attention", q, k, v, layout="BSND")
    blocks = [apply("Concat", picture.k, picture.v, axis=0)]
    with writer.builder.stream("ring"):
        for _ in range(1, ranks):
            blocks.append(passed_on(blocks[-1], writer.shard))
    results = apply("FlashAttention", q, k, v)
    for turn, block in enumerate(blocks[1:], 1):
        k, v = apply("Split", real(block, (place - turn) % ranks), axis=0, sizes=[q.shape[0]] * 2)
        results = apply("AttentionMerge", *results, *apply("FlashAttention", q, k, v))
    return results[0]


def _padded(x: Handle, axis: int, size: int) -> Handle:
    after = [size - x.shape[axis] if at == axis else 0 for at in range(x.rank)]
    return apply("Pad", x, pads=(*[0] * x.rank, *after)) if any(after) else x


def _flat(x: Handle) -> Handle:
    return x.reshape(*x.shape[:2], -1)
