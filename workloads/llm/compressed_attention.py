"""DeepSeek-V4's attention. A sequence's cache holds its last tokens, and then one entry for each stride of tokens.

Every query attends to a list of places in that cache: its window, and the entries that lie wholly before it, or those
of them that an indexer picks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from compiler.errors import UnsupportedError
from compiler.frontends.builder import Handle, apply
from compiler.ir import Symbolic, TensorRole
from compiler.ir.info import Part
from compiler.ops import Array
from workloads.layers import spread
from workloads.llm import recipes
from workloads.llm.blocks import CompressedAttention, Indexer, Rope
from workloads.llm.history import History
from workloads.llm.rotary import frequencies
from workloads.llm.weights import RESIDUAL_GAIN, SMALL, Linear
from workloads.llm.writer import RankWriter

_UNSEEN = -6e4


def compressed_attention(writer: RankWriter, x: Handle, block: CompressedAttention, history: History) -> Handle:
    step, tp, size = writer.step, writer.tp, block.head_dim
    if any(isinstance(length, Symbolic) for length in (*step.query_lens, *step.kv_lens)):
        raise UnsupportedError(f"{writer.model.name} takes no range of lengths. Give seq_len and kv_len as numbers.")
    both = Linear.join(writer.linear("q_a_proj", block.query_rank), writer.linear("kv_proj", size))
    latent, kv = apply("Split", writer.project(x, "qkv_a_proj", both), axis=1, sizes=[block.query_rank, size])
    latent = writer.norm(latent, "q_a_norm")
    q = writer.project(latent, "q_b_proj", writer.linear("q_b_proj", block.heads * size, block.query_rank).features(tp))
    q = writer.rotate(apply("RmsNorm", q.reshape(step.tokens, -1, size), epsilon=writer.model.norm.epsilon), block.rope)
    kv = writer.rotate(writer.norm(kv, "kv_norm")[:, None], block.rope)
    y = _Cache(writer, history, block).attend(x, latent, q, kv, writer.vector("sinks", block.heads, tp))
    cos, sin = writer.rotation(block.rope)
    y = apply("Rotary", y.reshape(q.shape), cos[:, None], -sin[:, None], interleaved=True)
    depth = block.heads * size // block.groups
    with writer.builder.scope("o_a_proj"):
        weight = writer.weights.tensor(writer.name("weight"), (block.groups * block.output_rank, depth), spread(depth))
        weight = recipes.swap_last_axes(recipes.cut(recipes.reshape(weight, (block.groups, -1, depth)), 0, tp))
        y = (y.reshape(step.tokens, -1, depth).permute(1, 0, 2) @ writer.hold("weight", weight)).permute(1, 0, 2)
    output = writer.linear("o_proj", x.shape[1], block.groups * block.output_rank, gain=RESIDUAL_GAIN)
    return writer.summed(writer.project(y.reshape(step.tokens, -1), "o_proj", output.depth(tp)))


def cached_bytes(block: CompressedAttention, width: int) -> tuple[int, int]:
    """What a token takes for good, and while it is in the window. `width` is the bytes of a number."""
    entry = block.head_dim + (block.indexer.head_dim if block.indexer else 0)
    return width * entry // block.stride if block.stride else 0, width * block.head_dim


@dataclass
class _Cache:
    writer: RankWriter
    history: History
    block: CompressedAttention

    def __post_init__(self) -> None:
        self.step, stride = self.history.step, self.block.stride
        self.pasts = [total - new for new, total in self.step.sequences]
        self.firsts = [min(past, self.block.window - 1) for past in self.pasts]
        """Where each sequence's first new token lies in its window."""
        self.entries = [max(1, total // stride) if stride else 0 for total in self.step.kv_lens]
        self.made = [
            range(past // stride, total // stride) for past, total in zip(self.pasts, self.step.kv_lens) if stride
        ]
        """The entries that this step completes."""

    def attend(self, x: Handle, latent: Handle, q: Handle, kv: Handle, sinks: Handle) -> Handle:
        writer, block, step = self.writer, self.block, self.step
        windows = [first + new for first, new in zip(self.firsts, step.query_lens)]
        lengths = [window + entries for window, entries in zip(windows, self.entries)]
        cache = self._written("kv_cache", lengths, self._new_places(self.firsts), kv)
        if block.stride:
            with writer.builder.scope("compressor"):
                entries = self._compressed(x, "compressor", block.head_dim, block.rope)
            if entries is not None:
                cache = self._scattered(
                    cache, lengths, [np.array(own) + at for own, at in zip(self.made, windows)], entries
                )
        picked = self._picked(x, latent, block.indexer) if block.indexer else None
        with writer.core():
            back = self._by_token(self._new_places(self.firsts)) - writer.counting(((0, block.window),))
            places = [apply("Max", back, -1)[None]]
            if block.stride:
                seen = self._by_token([(own + 1) // block.stride for own in self._new_places(self.pasts)])
                every = writer.counting(((0, max(self.entries)),))
                picked = apply("Where", every < seen, every, -1)[None] if picked is None else picked
                after = self._by_token([np.full(new, at) for new, at in zip(step.query_lens, windows)])
                places.append(apply("Where", picked < 0, picked, picked + after))
            chosen = apply(
                "Concat", *(apply("Expand", own, shape=(*step.grid, own.shape[2])) for own in places), axis=2
            )
            q = q.reshape(*step.grid, *q.shape[1:])
            return apply(
                "Attention",
                q,
                cache,
                cache,
                None,
                sinks,
                *[None] * 4,
                chosen,
                layout="BSND",
                **self.history.lengths(lengths),
            )

    def _picked(self, x: Handle, latent: Handle, indexer: Indexer) -> Handle:
        writer, step = self.writer, self.step
        with writer.builder.scope("indexer"):
            with writer.builder.scope("compressor"):
                keys = self._compressed(x, "index_compressor", indexer.head_dim, indexer.rope)
            cache = self._state("index_cache", self.entries, indexer.head_dim)
            if keys is not None:
                cache = self._scattered(cache, self.entries, list(map(np.array, self.made)), keys)
            q = writer.project(
                latent, "q_b_proj", writer.linear("q_b_proj", indexer.heads * indexer.head_dim, latent.shape[1])
            )
            q = writer.rotate(q.reshape(step.tokens, indexer.heads, -1), indexer.rope).reshape(
                *step.grid, indexer.heads, -1
            )
            shares = writer.project(x, "weights_proj", writer.linear("weights_proj", indexer.heads)).reshape(
                q.shape[:3]
            )
            with writer.core():
                sizes = {
                    "count": min(indexer.count, max(self.entries)),
                    "stride": self.block.stride,
                    "ends": step.kv_lens,
                }
                return apply("SparseIndexer", q, cache, shares, **sizes, **self.history.lengths(self.entries))

    def _compressed(self, x: Handle, name: str, size: int, rope: Rope) -> Handle | None:
        """The new entries. Each is a mean of its tokens' vectors, weighed feature by feature."""
        writer, stride, spans = self.writer, self.block.stride, 2 if self.block.indexer else 1
        both = Linear.join(*(writer.linear(part, spans * size) for part in ("kv_proj", "gate_proj")))
        bias = writer.hold(
            "position_bias", writer.weights.tensor(writer.name("position_bias"), (stride, spans * size), SMALL)
        )
        gain = writer.gain("kv_norm", size)
        starts = [max(0, past // stride - spans + 1) * stride for past in self.pasts]
        kept = [past - start for past, start in zip(self.pasts, starts)]
        lengths = [old + new for old, new in zip(kept, self.step.query_lens)]
        rows = self._written(name, lengths, self._new_places(kept), writer.project(x, "kv_gate_proj", both))
        if not len(numbers := np.concatenate(self.made).astype(np.int32)):
            return None
        offsets = np.repeat(
            [at - start for at, start in zip(accumulate(lengths, initial=0), starts)], list(map(len, self.made))
        )
        tokens = numbers[:, None] * stride + np.arange(stride)
        with writer.core():
            values, scores = [], []
            for span in range(spans):  # the first half of a token's features serves the entry after its own
                own = tokens - (spans - 1 - span) * stride
                taken = apply("Gather", rows[:, :, 0], (np.maximum(own, 0) + offsets[:, None]).astype(np.int32), axis=1)
                values.append(taken[..., span * size :][..., :size])
                score = taken[..., (spans + span) * size :][..., :size] + bias[:, span * size :][:, :size]
                scores.append(
                    score + np.where(own < 0, _UNSEEN, 0).astype(np.float32)[..., None] if own.min() < 0 else score
                )
            shares = apply("Softmax", apply("Concat", *scores, axis=2), axes=(2,))
            y = apply(
                "RmsNorm",
                apply("ReduceSum", apply("Concat", *values, axis=2) * shares, axes=2),
                gain,
                epsilon=writer.model.norm.epsilon,
            )
            angles = writer.builder.const(tokens[:, :1], "fp32") * frequencies(rope, int(max(self.step.kv_lens)))
            return apply("Rotary", y, *(apply(op, angles).to(y.dtype) for op in ("Cos", "Sin")), interleaved=True)

    def _new_places(self, firsts: Sequence[int]) -> list[Array]:
        return [np.arange(first, first + new) for first, new in zip(firsts, self.step.query_lens)]

    def _by_token(self, numbers: Sequence[Array]) -> Handle:
        return self.writer.builder.const(np.concatenate(numbers).astype(np.int32)[:, None])

    def _state(self, name: str, lengths: Sequence[int], size: int) -> Handle:
        shape, dtype = (self.step.repeats, sum(lengths), 1, size), self.writer.model.dtype
        return self.history.state(f"{name}.{self.history.layer}", shape, dtype, Part(2, ()), TensorRole.KV_CACHE)

    def _written(self, name: str, lengths: Sequence[int], places: Sequence[Array], rows: Handle) -> Handle:
        return self._scattered(self._state(name, lengths, rows.shape[-1]), lengths, places, rows)

    def _scattered(self, cache: Handle, lengths: Sequence[int], places: Sequence[Array], rows: Handle) -> Handle:
        """`places` are each sequence's, in its own part of the cache."""
        where = np.concatenate([own + start for own, start in zip(places, accumulate(lengths, initial=0))])
        apply(
            "ScatterUpdate",
            cache,
            where.astype(np.int32),
            rows.reshape(self.step.repeats, -1, 1, rows.shape[-1]),
            axis=1,
        )
        return cache
