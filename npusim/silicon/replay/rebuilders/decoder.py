"""The vector kernels of a decoder: rotary positions, cache writes, fused quantisation and linear attention."""

import math
from functools import partial

from compiler.ir import DType, Tensor
from compiler.ops import Family
from npusim.silicon.profiles import Operand
from npusim.silicon.replay.draft import Draft, Rebuilder
from npusim.silicon.replay.operands import View, dtype_of
from npusim.silicon.replay.rebuilders.listed import as_listed

_USUAL_HEAD_SIZE = 128


def _rotary_pair(draft: Draft) -> None:
    """Queries and keys in one kernel, as one tensor with the heads of both."""
    query, key, *tables = draft.inputs[:4]
    if 2 * tables[0].shape[-1] == query.shape[-1] and len(tables[0].shape) < len(query.shape) == 4:
        _rotary_call(draft, query, key, tables)
        return
    both = View(((query.elements + key.elements) // query.shape[-1], query.shape[-1]))
    result = draft.apply("Rotary", draft.take(query, both), *map(draft.take, tables))
    draft.give(result, query._replace(shape=both.shape))


def _rotary_call(draft: Draft, query: Operand, key: Operand, tables: list[Operand]) -> None:
    """Given angles of half width, a framework widens them for every sequence, and puts the heads after the tokens."""
    heads_first = str(draft.attribute("input_layout", "layout", default="")).upper() == "BNSD"
    interleaved = "interleave" in str(draft.attribute("rotary_mode", default=""))
    batch, tokens, size = query.shape[0], query.shape[1 + heads_first], query.shape[3]
    angles = []
    for table in tables:
        half = draft.take(table, View((tokens, size // 2, 1) if interleaved else (tokens, size // 2)))
        if interleaved:
            wide = draft.alone("Expand", half, shape=(tokens, size // 2, 2))
        else:
            wide = draft.alone("Concat", half, half, axis=1)
        wide.shape = (1, tokens, 1, size)
        angles.append(draft.alone("Expand", wide, shape=(batch, tokens, 1, size)) if batch > 1 else wide)
    for x in (query, key) * 2 if heads_first else ():
        draft.alone("Transpose", draft.take(x), perm=(0, 2, 1, 3))
    both = query._replace(shape=(batch, tokens, (query.elements + key.elements) // (batch * tokens * size), size))
    draft.give(draft.apply("Rotary", draft.take(both), *angles, interleaved=interleaved), both)


def _split_heads(draft: Draft) -> None:
    qkv, (q, k, _) = draft.inputs[0], draft.outputs[:3]
    tokens = math.prod(qkv.shape[:-1])
    gains = [x for x in draft.inputs[1:] if len(x.shape) == 1 and dtype_of(x).is_float][:2]
    size = gains[0].elements if gains else q.shape[-1] if len(q.shape) > 2 else _USUAL_HEAD_SIZE
    cos, sin = (draft.take(Operand((tokens, size), qkv.dtype, "ND")) for _ in range(2))
    inputs = [draft.take(qkv, View((tokens, qkv.shape[-1]))), cos, sin, *(draft.take(x, weight=True) for x in gains)]
    heads, kv_heads = (x.elements // (tokens * size) for x in (q, k))
    node = draft.node("SplitNormRotary", inputs, heads=heads, kv_heads=kv_heads)
    for result, operand in zip(node.outputs, draft.outputs):
        draft.give(result, operand)


def _cache_write(draft: Draft) -> None:
    """Its spellings order their inputs differently, but the caches come out again."""
    slots = next(x for x in draft.inputs if dtype_of(x).bits >= 32 and not dtype_of(x).is_float)
    caches, fresh = draft.outputs[-2:], [x for x in draft.inputs if x is not slots]
    for cache in caches:
        fresh.remove(next(x for x in fresh if x.shape == cache.shape))
    places = draft.take(slots, View((slots.elements,)))
    for cache, new in zip(caches, fresh[:2], strict=True):
        row = new.elements // slots.elements
        held, rows = draft.take(cache, View((cache.elements // row, row))), View((slots.elements, row))
        draft.give(draft.apply("ScatterUpdate", held, places, draft.take(new._replace(dtype=cache.dtype), rows)), cache)


def _latent_cache_write(draft: Draft) -> None:
    """Its first input holds each token's latent, as long as its gain, and then its rotary key."""
    kv, gain = draft.inputs[:2]
    tokens, widths = math.prod(kv.shape[:-1]), (gain.elements, kv.shape[-1] - gain.elements)
    latent, key, cos, sin = (draft.take(kv, View((tokens, width))) for width in (*widths, widths[1], widths[1]))
    fresh = (
        draft.apply("RmsNorm", latent, draft.take(gain, weight=True), axes=(1,)),
        draft.apply("Rotary", key, cos, sin),
    )
    places = draft.take(Operand((tokens,), "INT64", "ND"))
    for rows, width in zip(fresh, widths):
        cache = next(y for y in draft.outputs if y.shape[-1] == width)
        draft.give(
            draft.apply("ScatterUpdate", draft.take(cache, View((cache.elements // width, width))), places, rows), cache
        )


def _quantised(draft: Draft, x: Tensor) -> None:
    result = draft.outputs[0]
    draft.give(draft.apply("DynamicQuantize", x, axes=(len(x.shape) - 1,), to=draft.dtype(result)), result)


def _is_taken_apart(draft: Draft) -> bool:
    if apart := draft.is_call and draft.chip.features.register_vector:
        draft.note("the 950 runs this call as a kernel for each op")
    return apart


def _norm_and_quantise(draft: Draft, op: str) -> None:
    images = 1 + op.startswith("Add")
    *addends, gain = *map(draft.take, draft.inputs[:images]), draft.take(draft.inputs[images], weight=True)
    axes = (len(addends[0].shape) - 1,)
    if _is_taken_apart(draft):
        total = [draft.alone("Add", *addends)] if images > 1 else []
        normed = draft.alone("RmsNorm", (total or addends)[0], gain, axes=axes)
    else:
        normed, *total = draft.node(op, [*addends, gain], axes=axes).outputs
    _quantised(draft, normed)
    for result in total:
        draft.give(result, draft.inputs[0])


def _gate_and_quantise(draft: Draft) -> None:
    both = draft.take(draft.inputs[0])
    gate = draft.alone if both.dtype.is_float and _is_taken_apart(draft) else draft.apply
    if not both.dtype.is_float:
        both = draft.apply("Dequantize", both, draft.take(draft.inputs[1], weight=True), to=DType.FP32)
    _quantised(draft, gate("SwiGlu", both, axis=len(both.shape) - 1))


def _recurrent(draft: Draft, op: str) -> None:
    """As exported. An engine's own row lists the states of all its slots, and not which of them it uses."""
    lengths = {key: draft.integers(key) for key in ("query_lens", "kv_lens")}
    node = draft.node(op, [*map(draft.take, draft.inputs)], fresh=bool(draft.flag("fresh")), **lengths)
    for result, operand in zip(node.outputs, draft.outputs):
        draft.give(result, operand)


BY_FAMILY = {Family.SEQUENCE: _recurrent}
BY_TYPE: dict[str, Rebuilder] = {
    "ApplyRotaryPosEmb": _rotary_pair,
    "InterleaveRope": partial(as_listed, op="Rotary", interleaved=True),
    **dict.fromkeys(("SplitQkvRmsNormRope", "split_qkv_rmsnorm_rope_kernel"), _split_heads),
    **dict.fromkeys(("ScatterPaKvCache", "ReshapeAndCache", "ReshapeAndCacheNdKernel"), _cache_write),
    "KvRmsNormRopeCache": _latent_cache_write,
    **{f"{op}DynamicQuant": partial(_norm_and_quantise, op=op) for op in ("RmsNorm", "AddRmsNorm")},
    **dict.fromkeys(("DequantSwigluQuant", "SwiGluQuant"), _gate_and_quantise),
}
