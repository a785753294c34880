"""Attention and rotary embeddings. Attention is one fused op unless a feature needs its scores written out."""

import math

from compiler.frontends.onnx.call import Call, converts
from compiler.frontends.onnx.tensors import dtype_of
from compiler.ir import DType, Tensor


def split_heads(call: Call, x: Tensor, heads: int) -> Tensor:
    """[batch, sequence, hidden] as [batch, sequence, heads, head size]."""
    return call.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))


def swap_heads(call: Call, x: Tensor) -> Tensor:
    return call.transpose(x, (0, 2, 1, 3))


def merge_heads(call: Call, x: Tensor) -> Tensor:
    return call.reshape(x, (*x.shape[:2], x.shape[2] * x.shape[3]))


def with_past(call: Call, past: Tensor | None, new: Tensor) -> Tensor:
    return call.concat([past, new], 2) if past and past.shape[2] != 0 else new


def _restrict(call: Call, mask: Tensor | None, allowed: Tensor) -> Tensor:
    """A boolean or additive mask that also hides what `allowed` does."""
    if mask is None:
        return allowed
    return call.emit("And", mask, allowed) if mask.dtype is DType.BOOL else call.emit("Where", allowed, mask, -math.inf)


def _mask(call: Call, queries: int, keys: int, fused: bool) -> tuple[Tensor | None, bool]:
    """The mask, and whether the fused op's own causal masking applies on top of it."""
    mask, past, lengths = call.optional(3), call.optional(4), call.optional(6)
    if mask and int(mask.shape[-1]) < int(keys):
        pads = (*(0,) * (2 * len(mask.shape) - 1), keys - mask.shape[-1])
        mask = call.emit("Pad", mask, 0 if mask.dtype is DType.BOOL else -math.inf, pads=pads)
    causal, offset = bool(call.get("is_causal", 0)), past.shape[2] if past else 0
    built_in = fused and causal and not lengths and offset == keys - queries
    left, right = call.get("left_window_size", -1), 0 if causal else call.get("right_window_size", -1)
    if lengths:
        lengths = call.reshape(lengths, (-1, 1, 1, 1))
        mask = _restrict(call, mask, call.emit("Less", call.arange(keys), lengths))
    if left >= 0 or (right >= 0 and not built_in):
        start = call.emit("Sub", lengths, queries) if lengths else offset
        ahead = call.emit("Sub", call.arange(keys), call.emit("Add", call.arange(queries, trailing_axes=1), start))
        if left >= 0:
            mask = _restrict(call, mask, call.emit("GreaterOrEqual", ahead, -left))
        if right >= 0 and not built_in:
            mask = _restrict(call, mask, call.emit("LessOrEqual", ahead, right))
    return mask, built_in


def _repeat_heads(call: Call, x: Tensor, heads: int) -> Tensor:
    batch, groups, *rest = x.shape
    if groups == heads:
        return x
    repeated = call.emit("Expand", call.reshape(x, (batch, groups, 1, *rest)), shape=(heads // groups, *rest))
    return call.reshape(repeated, (batch, heads, *rest))


def _in_steps(call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The result, and the scores at the stage that the node asks for."""
    k, v = (_repeat_heads(call, x, q.shape[1]) for x in (k, v))
    scaled = call.scale(q, call.get("scale", q.shape[3] ** -0.5))
    raw = capped = call.emit("MatMul", scaled, k, transpose_b=True)
    if cap := call.get("softcap", 0.0):
        capped = call.scale(call.emit("Tanh", call.scale(raw, 1 / cap)), cap)
    masked = capped
    if mask and mask.dtype is DType.BOOL:
        masked = _restrict(call, capped, mask)
    elif mask:
        masked = call.emit("Add", capped, call.cast(mask, q.dtype))
    precision = dtype_of(call.get("softmax_precision")) if "softmax_precision" in call.attributes else q.dtype
    weights = call.cast(call.emit("Softmax", call.cast(masked, precision), axes=(3,)), q.dtype)
    if mask:  # a query that may see nothing gives zeros
        weights = call.emit("Where", call.emit("IsNaN", weights), 0, weights)
    y = call.cast(call.emit("MatMul", call.cast(weights, v.dtype), v), q.dtype)
    return y, (raw, capped, masked, weights)[call.get("qk_matmul_output_mode", 0)]


@converts("Attention")
def attention(call: Call) -> tuple[Tensor | None, ...]:
    q, k, v = call[0], call[1], call[2]
    flat, fused = len(q.shape) == 3, not (call.get("softcap", 0.0) or call.wants(3))
    if flat:
        q, k, v = (split_heads(call, x, call.get(f"{kind}_num_heads")) for x, kind in ((q, "q"), (k, "kv"), (v, "kv")))
        if fused and not (call.optional(4) or call.wants(1) or call.wants(2)):
            mask, causal = _mask(call, q.shape[1], k.shape[1], fused)
            y = call.emit("Attention", q, k, v, mask, layout="BSND", scale=call.get("scale", None), causal=causal)
            return (merge_heads(call, y),)
        q, k, v = (swap_heads(call, x) for x in (q, k, v))
    k, v = with_past(call, call.optional(4), k), with_past(call, call.optional(5), v)
    mask, causal = _mask(call, q.shape[2], k.shape[2], fused)
    if fused:
        y, scores = call.emit("Attention", q, k, v, mask, scale=call.get("scale", None), causal=causal), None
    else:
        y, scores = _in_steps(call, q, k, v, mask)
    return merge_heads(call, swap_heads(call, y)) if flat else y, k, v, scores


def rotate(call: Call, x: Tensor, cos: Tensor, sin: Tensor, heads_axis: int, interleaved: bool) -> Tensor:
    """`cos` and `sin` are [batch, sequence, pairs]. What lies past those pairs in each head passes through."""

    def widened(table: Tensor) -> Tensor:
        doubled = call.stack([table, table], 3) if interleaved else call.concat([table, table], 2)
        shape = [*table.shape[:2], 2 * table.shape[2]]
        return call.reshape(doubled, (*shape[:heads_axis], 1, *shape[heads_axis:]))

    width, size = 2 * cos.shape[2], x.shape[3]
    y = call.emit("Rotary", call.narrow(x, 3, 0, width), widened(cos), widened(sin), interleaved=interleaved)
    return y if width == size else call.concat([y, call.narrow(x, 3, width, size - width)], 3)


@converts("RotaryEmbedding", "com.microsoft.RotaryEmbedding")
def rotary_embedding(call: Call) -> Tensor:
    x, flat = call[0], len(call[0].shape) == 3
    cos, sin, positions = (
        (call[2], call[3], call[1]) if call.proto.domain == "com.microsoft" else (call[1], call[2], call.optional(3))
    )
    if flat:
        x = split_heads(call, x, call.get("num_heads", 0) or x.shape[2] // (2 * cos.shape[-1]))
    if positions and len(positions.shape) < 2:  # the first token's position
        positions = call.reshape(call.emit("Add", call.arange(x.shape[1 if flat else 2]), positions), (1, -1))
    if positions:
        cos, sin = (call.emit("Gather", table, positions, axis=0) for table in (cos, sin))
    pairs = (call.get("rotary_embedding_dim", 0) or x.shape[3]) // 2
    cos, sin = (call.narrow(table, 2, 0, pairs) for table in (cos, sin))
    return call.reshape(rotate(call, x, cos, sin, 2 if flat else 1, bool(call.get("interleaved", 0))), call[0].shape)


@converts("SwiGLU")
def swiglu(call: Call) -> Tensor:
    if (alpha := call.get("alpha", 1.0)) == 1 and call[0].shape == call[1].shape:
        return call.emit("SwiGlu", call[0], call[1])
    gate = call.emit("Mul", call[0], call.emit("Sigmoid", call.scale(call[0], alpha)))
    return call.emit("Mul", gate, call[1])
