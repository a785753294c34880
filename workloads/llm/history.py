"""What a decoder's layers remember of earlier tokens, and the ops that read it. Only this module knows of caches.

A prompt expands a latent cache into each head's keys and values. Decoding would waste that work on a few queries, so it
absorbs the expansion into the queries and the result, and attends over the cache as it is. So does sparse attention.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any

from compiler.errors import UnsupportedError
from compiler.frontends.builder import Handle, apply
from compiler.ir import DType, Shape, Symbolic, TensorRole
from compiler.ir.dims import dim_min
from compiler.ir.info import Part
from workloads.llm import recipes
from workloads.llm.attention import alibi_bias, bucket_bias, keys_and_values, kv_share
from workloads.llm.blocks import Attention, BlockChoice, Indexer, LatentAttention, LinearAttention
from workloads.llm.projections import cache_scale, cached
from workloads.llm.step import MAX_DRAFT_TOKENS, Step
from workloads.llm.weights import Linear
from workloads.llm.writer import RankWriter, Runs


@dataclass
class History:
    """That of the layer which is being written, for the sequences of a step."""

    writer: RankWriter
    step: Step
    layer: str = ""
    """What ends the names of the layer's caches."""
    chosen_keys: Handle | None = None
    """What the latest sparse indexer picked."""
    embedded: Handle | None = None
    """The first layer's input."""
    lent: dict[int, tuple[Handle, Handle]] = field(default_factory=dict)
    """By window, the latest layer's keys and values."""

    def attend(self, block: Attention, q: Handle, k: Handle, v: Handle, sinks: Handle | None) -> Handle:
        if not self.writer.model.keeps_cache:
            return self._attend_afresh(block, q, k, v, sinks)
        held = tuple(_held(block, new, total) for new, total in self.step.sequences)
        lengths = [length for _, length in held]
        dtype = self.writer.model.quantisation.kv_dtype(q.dtype)
        heads = (kv_share(block, self.writer.tp).run(block.kv_heads),)
        if not block.borrows:
            self.lent[block.window] = (
                self._cache("key_cache", k, held, dtype, heads),
                self._cache("value_cache", v, held, dtype, heads),
            )
        elif block.window not in self.lent:  # a layer that is timed alone
            shape = (self.step.repeats, sum(lengths), heads[0][1], block.head_dim)
            keys, values = (
                self.state(f"{kind}_cache", shape, dtype, Part(2, heads), TensorRole.KV_CACHE)
                for kind in ("key", "value")
            )
            self.lent[block.window] = keys, values
        keys, values = self.lent[block.window]
        window, chunk = (span if span < max(lengths) else 0 for span in (block.window, block.chunk))
        with self.writer.core():
            q, scale = q.reshape(*self.step.grid, q.shape[1], -1), cache_scale(keys)
            options = {"scale": block.scale, "window": window, "chunk": chunk, "soft_cap": block.soft_cap}
            operands = [q, keys, values, self._bias(block, q, keys), sinks, None, None, scale, scale]
            if block.blocks and self.chosen_keys is not None:
                operands, options["block"] = [*operands, self.chosen_keys], block.blocks.size
            return _attention(operands, **options, **self.lengths(lengths))

    def encoded(self, block: Attention) -> list[Handle]:
        """The keys and values of the encoder's result. A prompt makes them, and later steps find them in a cache."""
        writer, model = self.writer, self.writer.model
        if self.step.ragged:
            raise UnsupportedError(f"{model.name} takes only batches of equal lengths, since it has an encoder.")
        share, found = kv_share(block, writer.tp), []
        shape = (self.step.batch, model.encoded_tokens, block.kv_heads // share.parts, block.head_dim)
        for kind, linear in zip("kv", keys_and_values(writer, block)):
            cache = self.state(
                f"encoded_{kind}.{self.layer}",
                shape,
                model.dtype,
                Part(2, (share.run(block.kv_heads),)),
                TensorRole.STATE,
            )
            if not self.step.reads_history:
                whole = (*shape[:2], model.hidden)
                x = writer.once("encoded", partial(writer.builder.input, "encoder_hidden_states", whole, model.dtype))
                fresh = writer.project(x.reshape(-1, model.hidden), f"{kind}_proj", linear.features(share))
                cache = apply("ScatterUpdate", cache, writer.counting(((0, shape[1]),)), fresh.reshape(shape), axis=1)
            found.append(cache)
        return found

    def _bias(self, block: Attention, q: Handle, k: Handle) -> Handle | None:
        if block.buckets:
            return bucket_bias(self.writer, block, block.buckets, q.shape[1], k.shape[1])
        return alibi_bias(self.writer, block, self.writer.tp.run(block.heads), k.shape[1]) if block.alibi else None

    def _attend_afresh(self, block: Attention, q: Handle, k: Handle, v: Handle, sinks: Handle | None) -> Handle:
        """Among a step's own tokens, with no cache."""
        with self.writer.core():
            q, k, v = (x.reshape(*self.step.grid, *x.shape[1:]) for x in (q, k, v))
            window, chunk = (span if span < max(self.step.kv_lens) else 0 for span in (block.window, block.chunk))
            options = {"scale": block.scale, "window": window, "chunk": chunk, "soft_cap": block.soft_cap}
            operands = [q, k, v, self._bias(block, q, k), sinks]
            return _attention(operands, causal=block.causal, **options, **self.lengths(self.step.kv_lens))

    def attend_latent(self, block: LatentAttention, parts: list[Handle]) -> Handle:
        """`parts` are the queries without and with their positions, the latents, and the keys with theirs."""
        absorbs = [
            bool(block.indexer) or new == 1 or (new != total and new <= 1 + MAX_DRAFT_TOKENS)
            for new, total in self.step.sequences
        ]
        with self.writer.core():
            if len(set(absorbs)) == 1:
                return self._attend_alike(block, parts, absorbs[0])
            return self._attend_apart(block, parts, absorbs)

    def choose_keys(self, block: Indexer, q: Handle, k: Handle, shares: Handle) -> None:
        keys = self._cache("index_cache", k, self._all_tokens(), k.dtype)
        q, shares = q.reshape(*self.step.grid, block.heads, -1), shares.reshape(*self.step.grid, -1)
        with self.writer.core():
            lengths = self.lengths(self.step.kv_lens)
            self.chosen_keys = apply("SparseIndexer", q, keys, shares, count=block.count, **lengths)

    def choose_blocks(self, block: BlockChoice, q: Handle, k: Handle) -> None:
        """There is nothing to choose while all would be picked."""
        keys, self.chosen_keys = self._cache("index_cache", k, self._all_tokens(), k.dtype), None
        if max(self.step.kv_lens) > block.size * block.count:
            with self.writer.core():
                q = q.reshape(*self.step.grid, -1, block.head_dim)
                alike = apply("Fill", self.writer.builder.const(1, q.dtype), shape=q.shape[:3])
                sizes = {"count": block.count, "block": block.size, "nearest": block.nearest}
                self.chosen_keys = apply("SparseIndexer", q, keys, alike, **sizes, **self.lengths(self.step.kv_lens))

    def convolve(self, block: LinearAttention, x: Handle, taps: Sequence[Handle], runs: Runs) -> Handle:
        """`taps` are the weights and any bias. `runs` are this rank's among the channels of one chip."""
        shape = (self.step.batch, block.taps - 1, x.shape[1])
        recent = self.state(f"conv_state.{self.layer}", shape, x.dtype, Part(2, runs), TensorRole.STATE)
        _, y = apply("CausalConv", recent, x, *taps, **self._recurrent_lengths())
        return y

    def recur(self, block: LinearAttention, q: Handle, k: Handle, v: Handle, decay: Handle, strength: Handle) -> Handle:
        shape = (self.step.batch, v.shape[1], block.key_dim, block.value_dim)
        dtype = DType.FP32 if block.wide_state else v.dtype
        part = Part(1, (self.writer.tp.run(block.value_heads),))
        state = self.state(f"recurrent_state.{self.layer}", shape, dtype, part, TensorRole.STATE)
        _, y = apply(
            "SelectiveScan" if block.mamba else "GatedDeltaRule",
            state,
            q,
            k,
            v,
            decay,
            strength,
            **self._recurrent_lengths(),
        )
        return y

    def _attend_apart(self, block: LatentAttention, parts: list[Handle], absorbs: list[bool]) -> Handle:
        """Decodes and prompts in one step each have their own kernels, and here their own caches."""
        writer, step, results = self.writer, self.step, []
        starts = [0, *accumulate(step.query_lens)]
        order = sorted(range(len(absorbs)), key=lambda index: not absorbs[index])
        for absorbed in (True, False):
            chosen = [index for index in order if absorbs[index] == absorbed]
            news, totals = zip(*(step.sequences[index] for index in chosen))
            runs = tuple(zip((starts[index] for index in chosen), news))
            layer = self.layer if absorbed else f"{self.layer}.prompts"
            some = replace(self, step=Step(news, totals).compact(), layer=layer)
            results.append(some._attend_alike(block, [writer.rows(x, runs) for x in parts], absorbed))
        places = dict(zip(order, accumulate((step.query_lens[index] for index in order), initial=0)))
        runs = tuple((places[index], new) for index, new in enumerate(step.query_lens))
        return writer.rows(apply("Concat", *results, axis=0), runs)

    def _attend_alike(self, block: LatentAttention, parts: list[Handle], absorbed: bool) -> Handle:
        writer, step = self.writer, self.step
        q, q_rope, latent, k_rope = parts
        heads, held = q.shape[1], self._all_tokens()
        latents = self._cache("latent_cache", latent, held, writer.model.quantisation.kv_dtype(q.dtype))
        k_rope = self._cache("rope_cache", k_rope, held, q.dtype)
        q_rope, scale = q_rope.reshape(*step.grid, heads, -1), cache_scale(latents)
        attributes = {"scale": block.scale, **self.lengths(step.kv_lens)}
        to_keys, to_values = expansion(writer, block).split((heads * block.plain_dim, heads * block.value_dim), heads)
        if absorbed:
            q = _for_each_head(writer, q, "absorb_keys", to_keys, transpose=False).reshape(*step.grid, heads, -1)
            chosen = self.chosen_keys if block.indexer else None
            y = _attention([q, latents, latents, None, None, q_rope, k_rope, scale, scale, chosen], **attributes)
            y = _for_each_head(writer, y.reshape(step.tokens, heads, -1), "absorb_values", to_values, transpose=True)
            return y.reshape(step.tokens, -1)
        rows = latents.reshape(-1, block.kv_rank)
        rows = rows if scale is None else rows.to(q.dtype) * scale.to(q.dtype)
        k = writer.project(rows, "k_b_proj", to_keys).reshape(*latents.shape[:2], heads, -1)
        v = writer.project(rows, "v_b_proj", to_values).reshape(*latents.shape[:2], heads, -1)
        q = q.reshape(*step.grid, heads, -1)
        y = _attention([q, k, v, None, None, q_rope, k_rope], **attributes | {"paged": 0})
        return y.reshape(step.tokens, -1)

    def state(self, name: str, shape: Shape, dtype: DType, part: Part, role: TensorRole) -> Handle:
        """An input that stays on the device. This rank has the `part` of what one chip would hold."""
        builder = self.writer.builder
        while builder.has_input(name):  # the predictor's later passes regroup the sequences
            name += ".later"
        if part.runs and self.writer.tp.parts > 1:
            builder.info.input_parts[name] = part
        return builder.input(name, shape, dtype, role=role)

    def _cache(self, kind: str, fresh: Handle, held: Runs, dtype: DType, heads: Runs = ()) -> Handle:
        """Write tokens, of one head or more, into a cache. `held` has each sequence's first slot and its length.

        A cache is written once in a step: the predictor's later passes only read it.
        """
        step, name = self.step, f"{kind}.{self.layer}"
        starts = [0, *accumulate(length for _, length in held)]
        token = (1, *fresh.shape[1:])[-2:]
        shape = (step.repeats, starts[-1], *token)

        def write() -> Handle:
            runs = tuple((start + slot, new) for start, (slot, _), new in zip(starts, held, step.query_lens))
            cache = self.state(name, shape, dtype, Part(2, heads), TensorRole.KV_CACHE)
            rows = cached(fresh, dtype).reshape(*step.grid, *token)
            return apply("ScatterUpdate", cache, self.writer.counting(runs), rows, axis=1)

        return self.writer.once((name, shape), write)

    def _all_tokens(self) -> Runs:
        """The `held` of a cache that keeps every token."""
        return tuple((total - new, total) for new, total in self.step.sequences)

    def lengths(self, held: Sequence[int]) -> dict[str, Any]:
        """The attributes of an op that reads caches. A whole prompt has only just made its keys, so it skips pages."""
        ragged = {"query_lens": self.step.query_lens, "kv_lens": tuple(held)} if self.step.ragged else {}
        return {"paged": self.writer.model.page_size if self.step.reads_history else 0, **ragged}

    def _recurrent_lengths(self) -> dict[str, Any]:
        if self.step.ragged:
            return {"query_lens": self.step.query_lens, "kv_lens": self.step.kv_lens}
        return {"fresh": not self.step.reads_history}


def expansion(writer: RankWriter, block: LatentAttention) -> Linear:
    """From a latent to the keys and values of this rank's heads, head by head."""
    whole = writer.linear("kv_b_proj", block.heads * (block.plain_dim + block.value_dim), block.kv_rank)
    return whole.features(writer.tp)


def _attention(operands: list[Handle | None], **attributes: object) -> Handle:
    while operands[-1] is None:
        operands.pop()
    return apply("Attention", *operands, **{"layout": "BSND", "causal": True} | attributes)


def _for_each_head(writer: RankWriter, x: Handle, name: str, linear: Linear, transpose: bool) -> Handle:
    """[tokens, heads, features] times each head's part of the expansion, which engines keep unquantised for this."""
    with writer.builder.scope(name):
        weight = recipes.reshape(linear.weight, (x.shape[1], -1, linear.weight.shape[1]))
        weight = recipes.swap_last_axes(weight) if transpose else weight
        return apply("MatMul", x.permute(1, 0, 2), writer.hold("weight", weight)).permute(1, 0, 2)


def _held(block: Attention, new: int, total: int) -> tuple[int, int]:
    """The slot of a sequence's first new token, and how many tokens its cache holds.

    To decode one token, it holds only those that the token sees: a window as a ring, or the current chunk.
    """
    if new == 1 and 0 < block.window < total:
        return (total - 1) % block.window, dim_min(block.window, total)
    if new == 1 and block.chunk and not isinstance(total, Symbolic):
        return (total - 1) % block.chunk, (total - 1) % block.chunk + 1
    return total - new, total
