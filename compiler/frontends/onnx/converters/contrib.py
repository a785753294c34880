"""The fused float ops that onnxruntime's optimisers and model builders write."""

from compiler.frontends.onnx.call import Call, converts
from compiler.frontends.onnx.converters import attention
from compiler.frontends.onnx.converters.elementwise import silu
from compiler.frontends.onnx.converters.linear import conv, gemm, product
from compiler.ir import DType, Tensor
from compiler.ops import OPS


def _plus(call: Call, x: Tensor, bias: Tensor | None) -> Tensor:
    return call.emit("Add", x, bias) if bias else x


def _without(call: Call, inputs: dict[int, str], *attributes: str) -> None:
    """Refuse the node if it uses any of these."""
    used = [name for position, name in inputs.items() if call.optional(position)]
    if used := used + [name for name in attributes if call.get(name, 0)]:
        call.refuse(f"it uses {', '.join(used)}. Import the model as it was before onnxruntime optimised it")


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def gelu(call: Call) -> Tensor:
    approximate = "tanh" if call.op == "FastGelu" else "none"
    return call.emit("Gelu", _plus(call, call[0], call.optional(1)), approximate=approximate)


@converts("com.microsoft.QuickGelu")
def quick_gelu(call: Call) -> Tensor:
    return silu(call, call[0], call.get("alpha", 1.702))


@converts("com.microsoft.FusedMatMul")
def fused_matmul(call: Call) -> Tensor:
    _without(call, {}, "transBatchA", "transBatchB")
    a, b = (bool(call.get(name, 0)) and len(x.shape) > 1 for name, x in (("transA", call[0]), ("transB", call[1])))
    return call.scale(product(call, "MatMul", call[0], call[1], transpose_a=a, transpose_b=b), call.get("alpha", 1.0))


@converts("com.microsoft.FusedConv", "com.microsoft.FusedGemm")
def with_activation(call: Call) -> Tensor:
    y = _plus(call, conv(call), call.optional(3)) if call.op == "FusedConv" else gemm(call)
    if not (op := call.get("activation", "")):
        return y
    if op not in ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "HardSwish", "Clip"):
        call.refuse(f"its activation is {op}")
    given = dict(zip(OPS[op].defaults, call.get("activation_params", ())))
    named = {key: call.get(f"activation_{key}", default) for key, default in OPS[op].defaults.items()}
    return call.emit(op, y, **named | given)


@converts("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def skip_norm(call: Call) -> tuple[Tensor | None, ...]:
    simplified = "Simplified" in call.op
    if call.wants(1) or call.wants(2):
        call.refuse("its mean and variance outputs are for training")
    x = _plus(call, call[0], call.optional(3 if simplified else 4))
    operands = (x, call[1], call[2], None if simplified else call.optional(3))
    attributes = {"axes": (len(x.shape) - 1,), "epsilon": call.get("epsilon", 1e-12)}
    y, total = call.emit_all("AddRmsNorm" if simplified else "AddLayerNorm", *operands, **attributes)
    return y, None, None, total


@converts("com.microsoft.EmbedLayerNormalization")
def embed_norm(call: Call) -> tuple[Tensor, ...]:
    positions = call.optional(8) or call.arange(call[0].shape[1])
    total = call.emit("Add", call.emit("Gather", call[2], call[0]), call.emit("Gather", call[3], positions))
    if segments := call.optional(1):
        total = call.emit("Add", total, call.emit("Gather", call[4], segments))
    y = call.emit("LayerNorm", total, call[5], call[6], axes=(2,), epsilon=call.get("epsilon", 1e-12))
    mask = call.optional(7)
    return y, call.emit("ReduceSum", mask, axes=(1,)) if mask else call.fill(0, DType.INT32, y.shape[:1]), total


def _padding_mask(call: Call, padding: Tensor | None, bias: Tensor | None, k: Tensor) -> Tensor | None:
    """`padding` holds each sequence's length, or ones where a key may be seen. `k` is [batch, heads, keys, size]."""
    if padding is None:
        return bias
    if len(padding.shape) == 1 and int(padding.shape[0]) == int(k.shape[0]):
        seen = call.emit("Less", call.arange(k.shape[2], padding.dtype), call.reshape(padding, (-1, 1, 1, 1)))
    elif len(padding.shape) in (2, 3):
        seen = call.emit("Greater", call.reshape(padding, (padding.shape[0], 1, -1, padding.shape[-1])), 0)
    else:
        call.refuse(f"its mask has the shape {list(padding.shape)}")
    hidden = call.constant(call.get("mask_filter_value", -10000.0), k.dtype)
    return _plus(call, call.emit("Where", seen, 0, hidden), bias)


def _attend(call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **attributes: object) -> Tensor:
    y = call.emit("Attention", q, k, v, mask, scale=call.get("scale", 0.0) or None, **attributes)
    return attention.merge_heads(call, attention.swap_heads(call, y))


def _by_head(call: Call, x: Tensor, heads: int) -> Tensor:
    return x if len(x.shape) == 4 else attention.swap_heads(call, attention.split_heads(call, x, heads))


@converts("com.microsoft.Attention")
def packed_attention(call: Call) -> Tensor:
    _without(call, {4: "a past state"}, "do_rotary")
    packed = call.emit("MatMul", call[0], call[1], call.optional(2))
    parts = call.emit_all("Split", packed, axis=2, sizes=call.get("qkv_hidden_sizes", (packed.shape[2] // 3,) * 3))
    q, k, v = (_by_head(call, x, call.get("num_heads")) for x in parts)
    mask = _padding_mask(call, call.optional(3), call.optional(5), k)
    return _attend(call, q, k, v, mask, causal=bool(call.get("unidirectional", 0)))


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(call: Call) -> tuple[Tensor, ...]:
    _without(call, {8: "a shared cache buffer", 9: "beam search"})
    if not (call.optional(1) and call.optional(2)):
        call.refuse("its query, key and value are packed into one tensor")
    parts, start = [call[0], call[1], call[2]], 0
    for position, x in enumerate(parts):
        if len(x.shape) == 3 and call.optional(3):
            parts[position] = call.emit("Add", x, call.narrow(call[3], 0, start, x.shape[2]))
            start += x.shape[2]
    q, k, v = (_by_head(call, x, call.get("num_heads")) for x in parts)
    k, v = attention.with_past(call, call.optional(6), k), attention.with_past(call, call.optional(7), v)
    mask = _padding_mask(call, call.optional(4), call.optional(5), k)
    return _attend(call, q, k, v, mask, causal=bool(call.get("unidirectional", 0))), k, v


@converts("com.microsoft.GroupQueryAttention")
def group_query_attention(call: Call) -> tuple[Tensor, ...]:
    extras = dict.fromkeys(range(11, len(call.inputs)), "sinks or a quantised cache")
    _without(call, extras, "softcap", "qk_output")
    if call.get("smooth_softmax", 0) > 0:
        call.refuse("it uses smooth_softmax")
    heads, past = (call.get("num_heads"), *(call.get("kv_num_heads"),) * 2), call.optional(3)
    parts = call.inputs[:3]
    if not call.optional(1):
        parts = call.emit_all("Split", call[0], axis=2, sizes=tuple(call[0].shape[2] // sum(heads) * n for n in heads))
    q, k, v = (_by_head(call, x, count) for x, count in zip(parts, heads))
    first = past.shape[2] if past else 0
    total = call.emitter.evaluate(call[6])
    if total is not None and int(total.item()) != int(first + q.shape[2]):
        call.refuse("its cache is not exactly as long as the past. Give the past's true length in --input-shape")
    call.importer.warn_once("GroupQueryAttention is taken to have no padding: every sequence fills its cache.")
    if call.get("do_rotary", 0):
        positions = call.optional(9) or call.reshape(call.emit("Add", call.arange(q.shape[2]), first), (1, -1))
        cos, sin = (call.emit("Gather", call[position], positions) for position in (7, 8))
        q, k = (attention.rotate(call, x, cos, sin, 1, bool(call.get("rotary_interleaved", 0))) for x in (q, k))
    k, v = attention.with_past(call, past, k), attention.with_past(call, call.optional(4), v)
    return _attend(call, q, k, v, call.optional(10), causal=True, window=max(call.get("local_window_size", 0), 0)), k, v
