"""Attention over a uniform or a ragged batch, and the indexer that picks the keys of sparse attention."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from compiler.ir import Attributes, DType, TensorType
from compiler.ops.normalisation import softmax
from compiler.ops.registry import Array, Family, Op, register
from compiler.ops.rules import require, same_size, with_dim

MASK, SINKS, QUERY_ROPE, KEY_ROPE, KEY_SCALE, VALUE_SCALE, CHOSEN = range(3, 10)
"""The positions of Attention's optional inputs."""


def _check_lengths(attributes: Attributes, q: TensorType, k: TensorType) -> None:
    queries, keys = attributes["query_lens"], attributes["kv_lens"]
    most = attributes.get("ends") or keys
    if queries or keys:
        tokens = attributes["layout"].index("S")
        require(q.shape[0] == k.shape[0] == 1, "a ragged batch lies along the tokens, so its batch axis must be 1.")
        require(len(queries) == len(keys), "query_lens and kv_lens differ in length.")
        require(all(0 < new <= held for new, held in zip(queries, most)), "a query length is not from 1 to its kv_len.")
        require(sum(queries) == q.shape[tokens], f"query_lens must add up to the {q.shape[tokens]} queries.")
        require(sum(keys) == k.shape[tokens], f"kv_lens must add up to the {k.shape[tokens]} keys.")


def _infer_attention(
    attributes: Attributes, q: TensorType, k: TensorType, v: TensorType, *optional: TensorType | None
) -> TensorType:
    _, sinks, q_rope, k_rope, k_scale, v_scale, _ = (*optional, *[None] * 7)[:7]
    require(len(q.shape) == len(k.shape) == len(v.shape) == 4, "query, key and value need rank 4.")
    heads = attributes["layout"].index("N")
    require(q.shape[heads] % k.shape[heads] == 0, "the key heads must divide the query heads.")
    require(same_size(q.shape[3], k.shape[3]), "query and key differ in head size.")
    require(attributes.get("block", 1) > 0, "a chosen run needs at least one key.")
    require(all(map(same_size, k.shape[:3], v.shape[:3])), "key and value differ in shape.")
    require(sinks is None or sinks.shape == (q.shape[heads],), "it needs one sink for each query head.")
    ropes = [x and x.shape[-1] for x in (q_rope, k_rope)]
    require(ropes[0] == ropes[1], "the rotary parts of query and key differ in size.")
    require(k.dtype.is_float or not q.dtype.is_float or (k_scale and v_scale), "a quantised cache needs its scales.")
    _check_lengths(attributes, q, k)
    return TensorType(q.dtype, with_dim(q.shape, 3, v.shape[3]))


def _sequences(attributes: Attributes) -> Iterator[tuple[slice, slice]]:
    """Where each sequence's queries and keys lie along the tokens. A uniform batch is taken whole."""
    if not attributes["query_lens"]:
        return iter([(slice(None), slice(None))])
    edges = ([0, *accumulate(attributes[key])] for key in ("query_lens", "kv_lens"))
    queries, keys = (map(slice, ends, ends[1:]) for ends in edges)
    return zip(queries, keys)


def _visible(queries: int, keys: int, window: int = 0, chunk: int = 0) -> Array:
    place, key = np.arange(keys - queries, keys)[:, None], np.arange(keys)
    seen = key <= place
    if window:
        seen &= key > place - window
    return seen & (key // chunk == place // chunk) if chunk else seen


def scale_of(attributes: Attributes, head_size: int) -> float:
    return float(head_size**-0.5 if attributes["scale"] is None else attributes["scale"])


def capped_scores(attributes: Attributes, q: Array, k: Array) -> Array:
    """[batch, heads, queries, keys], from operands in BNSD."""
    grouped = q.reshape(len(q), k.shape[1], q.shape[1] // k.shape[1], *q.shape[2:])
    scores = grouped @ k[:, :, None].mT * scale_of(attributes, q.shape[3])
    scores = scores.reshape(len(scores), q.shape[1], *scores.shape[3:])
    cap = attributes["soft_cap"]
    return cap * np.tanh(scores / cap) if cap else scores


def masked(
    attributes: Attributes, scores: Array, mask: Array | None, sinks: Array | None, chosen: Array | None
) -> Array:
    """What the softmax takes. Sinks are one more column."""
    batch, heads, queries, keys = scores.shape
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if attributes["causal"]:
        scores = np.where(_visible(queries, keys, attributes["window"], attributes["chunk"]), scores, -np.inf)
    if chosen is not None:
        chosen = chosen.reshape(batch, queries, -1, chosen.shape[-1]).transpose(0, 2, 1, 3)
        picked = np.zeros((*chosen.shape[:3], keys + 1), np.bool_)  # -1 lands in the spare last column
        np.put_along_axis(picked, chosen, True, 3)
        picked = picked[..., np.arange(keys) // (attributes.get("block") or 1)]
        scores = np.where(picked.repeat(heads // picked.shape[1], 1), scores, -np.inf)
    if sinks is not None:
        scores = np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))], 3)
    return scores


def _attention(attributes: Attributes, q: Array, k: Array, v: Array, *optional: Array | None) -> Array:
    mask, sinks, q_rope, k_rope, k_scale, v_scale, chosen = (*optional, *[None] * 7)[:7]
    order = tuple(map(attributes["layout"].index, "BNSD"))
    q, k, v = (x.transpose(order) for x in (q, k, v))
    if k_scale is not None and v_scale is not None:
        k, v = (x * (scale[:, None] if scale.ndim == 2 else scale) for x, scale in ((k, k_scale), (v, v_scale)))
    if q_rope is not None and k_rope is not None:
        k_rope = np.broadcast_to(k_rope.transpose(order), (*k.shape[:3], k_rope.shape[3]))
        q, k = np.concatenate([q, q_rope.transpose(order)], 3), np.concatenate([k, k_rope], 3)
    batch, heads = max(len(q), len(k)), q.shape[1]
    results = []
    for new, held in _sequences(attributes):
        part = None if mask is None else np.broadcast_to(mask, (batch, heads, q.shape[2], k.shape[2]))[:, :, new, held]
        scores = capped_scores(attributes, q[:, :, new], k[:, :, held])
        scores = masked(attributes, scores, part, sinks, None if chosen is None else chosen[:, new])
        queries, keys = q[:, :, new].shape[2], k[:, :, held].shape[2]
        weights = np.nan_to_num(softmax(scores, (3,)))[..., :keys]
        sums = weights.reshape(len(scores), k.shape[1], heads // k.shape[1], queries, keys) @ v[:, :, None, held]
        results.append(sums.reshape(len(sums), heads, queries, v.shape[3]))
    return np.concatenate(results, 2).transpose(order)


def _infer_indexer(attributes: Attributes, q: TensorType, k: TensorType, weights: TensorType) -> TensorType:
    require(len(q.shape) == len(k.shape) == 4 and k.shape[2] == 1, "it needs queries of rank 4 and one key head.")
    require(same_size(q.shape[3], k.shape[3]), "query and key differ in head size.")
    require([*map(int, weights.shape)] == [*map(int, q.shape[:3])], "it needs one weight for each query and head.")
    require(attributes["count"] > 0, "it must choose at least one key.")
    require(attributes.get("stride", 1) > 0, "a key must stand for at least one token.")
    require(attributes.get("nearest", 0) <= attributes["count"], "it cannot keep more runs than it chooses.")
    _check_lengths(attributes, q, k)
    return TensorType(DType.INT32, (*q.shape[: 3 if attributes.get("block") else 2], attributes["count"]))


def _indexer(attributes: Attributes, q: Array, k: Array, weights: Array) -> Array:
    block, count = attributes.get("block", 0), attributes["count"]
    chosen = np.full((*q.shape[:2], q.shape[2] if block else 1, count), -1)
    for number, (new, held) in enumerate(_sequences(attributes)):
        scores = q[:, new] @ k[:, None, held, 0].mT
        scores = scores * weights[:, new, :, None] if block else weights[:, new, None] @ np.maximum(scores, 0)
        queries, keys = scores.shape[1], scores.shape[3]
        end = attributes["ends"][number] if attributes.get("ends") else keys
        seen = (1 + np.arange(end - queries, end)[:, None, None]) // attributes.get("stride", 1)
        scores = np.where(np.arange(keys) < seen, scores, -np.inf)
        if block:
            scores = np.maximum.reduceat(scores, np.arange(0, keys, block), 3)
            behind = (seen - 1) // block - np.arange(scores.shape[3])
            scores = np.where((behind >= 0) & (behind < attributes.get("nearest", 0)), np.inf, scores)
        best = np.argsort(-scores, 3, stable=True)[..., :count]
        chosen[:, new, :, : best.shape[3]] = np.where(np.take_along_axis(scores, best, 3) > -np.inf, best, -1)
    return chosen if block else chosen[:, :, 0]


# `layout` is BNSD or BSND: batch, heads, sequence, head size. With `query_lens` and `kv_lens` the batch is ragged: its
# axis is 1, and sequences follow one another along the tokens. `paged` changes timing only: keys and values lie in
# scattered blocks of that many tokens.
_BATCH = {"paged": 0, "query_lens": (), "kv_lens": ()}

# `causal` aligns a sequence's last query with its last key. Then a `window` lets each query see only that many keys,
# its own included, and a `chunk` only those in its own run of that many. A `soft_cap` c makes a score c tanh(s / c).
# The optional inputs:
# - A mask broadcasts to [B, N, queries, keys] and is added, or if boolean says what may be seen.
# - Sinks are one more score for each head, which takes part in the softmax and has no value.
# - The rotary parts of query and key lengthen their heads, as in MLA. A latent cache is given as both key and value.
# - The scales of a quantised cache are scalars, or [key heads, head size].
# - `chosen` lists the keys that each query sees, as SparseIndexer gives them, or with `block` runs of so many keys.
_MASKS = {"causal": False, "window": 0, "chunk": 0, "soft_cap": 0.0}
register(
    Op(
        "Attention",
        Family.ATTENTION,
        _infer_attention,
        _attention,
        "FusedInferAttentionScore",
        defaults={"layout": "BNSD", "scale": None, **_MASKS, **_BATCH},
    )
)
# For each query, the `count` earlier keys with the largest sum over heads of weight * relu(q . k), then -1s.
# With `block`, each head picks runs of so many keys by their largest score, and always the last `nearest` runs. With
# `stride`, a key sums up so many tokens, and is seen once they are all past; `ends` then has each sequence's tokens.
register(
    Op(
        "SparseIndexer",
        Family.ATTENTION,
        _infer_indexer,
        _indexer,
        "LightningIndexer",
        defaults={"layout": "BSND", "causal": True, **_BATCH},
    )
)
