"""Mixing the tokens of whole sequences, which may lie on several ranks. Nothing is cached."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from compiler.errors import UnsupportedError
from compiler.frontends.builder import Handle, apply
from compiler.ir import Constant, DType
from compiler.ir.constant import Absent
from workloads.llm.attention import alibi_bias
from workloads.llm.blocks import Attention, BlockChoice, Indexer, LatentAttention, LinearAttention
from workloads.llm.context import by_heads, by_tokens
from workloads.llm.history import History, expansion
from workloads.llm.training.eager import repeated_heads
from workloads.llm.training.ring import ring_attention
from workloads.llm.training.writer import TrainingWriter
from workloads.llm.writer import Runs

_WHOLE_RING = "Ring attention has no sliding window, as in MindSpeed, so each token is timed as seeing all before it."


@dataclass
class WholeSequences(History):
    writer: TrainingWriter

    def attend(self, block: Attention, q: Handle, k: Handle, v: Handle, sinks: Handle | None) -> Handle:
        if block.borrows or block.buckets or not block.causal:
            raise UnsupportedError("Training is not simulated for layers that share keys, or for encoders.")
        length, bias = self.writer.recipe.length, None
        window, chunk = (span if span < length else 0 for span in (block.window, block.chunk))
        if block.alibi:
            first, count = self.writer.tp.run(block.heads)
            start, own = self.writer.cut("ulysses").run(count)
            bias = alibi_bias(self.writer, block, (first + start, own), length)
            if self.writer.recipe.square_alibi:  # made once, for all layers
                bias = self.writer.builder.const(
                    Constant(q.dtype, (1, own, length, length), Absent("it is only timed"))
                )
        if sinks is not None:
            start, own = self.writer.cut("ulysses").run(sinks.shape[0])
            sinks = sinks[start : start + own]
        return self._attended(
            q, k, v, [bias, sinks], scale=block.scale, soft_cap=block.soft_cap, window=window, chunk=chunk
        )

    def attend_latent(self, block: LatentAttention, parts: list[Handle]) -> Handle:
        q, q_rope, latent, k_rope = parts
        both = self.writer.project(latent, "kv_b_proj", expansion(self.writer, block)).reshape(*q.shape[:2], -1)
        k, v = apply("Split", both, axis=2, sizes=[block.plain_dim, block.value_dim])
        k = apply("Concat", k, apply("Expand", k_rope, shape=q_rope.shape), axis=2)
        if block.indexer and self.chosen_keys is None:  # an earlier layer's choice
            shape = (*self.step.grid, block.indexer.count)
            self.chosen_keys = self.writer.builder.input("chosen_keys", shape, DType.INT32)
        optional = [*[None] * 6, self.chosen_keys] if block.indexer else []
        y = self._attended(apply("Concat", q, q_rope, axis=2), k, v, optional, scale=block.scale)
        return y.reshape(self.step.tokens, -1)

    def choose_keys(self, block: Indexer, q: Handle, k: Handle, shares: Handle) -> None:
        if self.writer.shard.parallelism.size("cp") > 1:
            raise UnsupportedError("Sparse attention is not simulated with context parallelism. Leave out --cp.")
        grid = self.step.grid
        operands = q.reshape(*grid, block.heads, -1), k.reshape(*grid, 1, -1), shares.reshape(*grid, -1)
        self.chosen_keys = apply("SparseIndexer", *operands, count=block.count)

    def choose_blocks(self, block: BlockChoice, q: Handle, k: Handle) -> None:
        raise UnsupportedError("Training is not simulated for attention that picks blocks of keys.")

    def convolve(self, block: LinearAttention, x: Handle, taps: Sequence[Handle], runs: Runs) -> Handle:
        raise UnsupportedError(
            "The ops CausalConv, GatedDeltaRule and SelectiveScan have no gradient rules, so it cannot be trained."
        )

    def _attended(self, q: Handle, k: Handle, v: Handle, optional: list[Handle | None], **options: Any) -> Handle:
        writer, shard = self.writer, self.writer.shard
        q, k, v = (x.reshape(*self.step.grid, *x.shape[1:]) for x in (q, k, v))
        kv_heads = math.lcm(k.shape[2], shard.parallelism.size("ulysses"))
        with writer.core():
            q, k, v = by_heads(q, shard), *(by_heads(repeated_heads(x, kv_heads), shard) for x in (k, v))
            if shard.parallelism.size("ring") == 1:
                return by_tokens(apply("FlashAttention", q, k, v, *optional, causal=True, **options)[0], shard)
            if options.pop("chunk", 0) or any(x is not None for x in optional):
                raise UnsupportedError(
                    "Ring attention takes no ALiBi, sinks or chunks. Use --context-parallel-algo ulysses_cp_algo."
                )
            if options.pop("window", 0):
                writer.builder.warn(_WHOLE_RING)
            return by_tokens(ring_attention(writer, q, k, v, **options), shard)
