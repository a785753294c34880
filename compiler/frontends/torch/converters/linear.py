"""Matrix products and attention."""

import math
from typing import Any

from compiler.frontends.builder import Handle, apply
from compiler.frontends.einsum import einsum
from compiler.frontends.torch.converters.common import arange, expanded, for_inference, optional, supported
from compiler.frontends.torch.registry import aten, register
from compiler.ir import DType, Tensor, TensorType


@aten("linear")
def linear(x: Handle, weight: Handle, bias: Handle | None = None, *, meta_outputs: TensorType) -> Handle:
    dtype = meta_outputs.dtype
    rows, columns = (y.to(dtype) if y.rank > 1 else y.to(dtype)[None] for y in (x, weight))
    return apply("MatMul", rows, columns, *optional(bias, dtype), transpose_b=True).reshape(meta_outputs.shape)


@aten("matmul mm bmm mv dot")
def matmul(a: Handle, b: Handle, *_: Any, meta_outputs: TensorType) -> Handle:
    a, b = a.to(meta_outputs.dtype), b.to(meta_outputs.dtype)
    return ((a if a.rank > 1 else a[None]) @ (b if b.rank > 1 else b[:, None])).reshape(meta_outputs.shape)


@aten("addmm baddbmm addmv")
def add_product(x: Handle, a: Handle, b: Handle, beta: Any = 1, alpha: Any = 1, *, meta_outputs: TensorType) -> Handle:
    x, a, b = (operand.to(meta_outputs.dtype) for operand in (x, a, b))
    if alpha == beta == 1 and b.rank > 1 and x.shape == b.shape[-1:]:
        return apply("MatMul", a, b, x)
    y = matmul(a, b, meta_outputs=meta_outputs)
    y = y if alpha == 1 else y * alpha
    return y if beta == 0 else y + (x if beta == 1 else x * beta)


aten("outer")(lambda a, b, *, meta_outputs: a.to(meta_outputs.dtype)[:, None] * b.to(meta_outputs.dtype))


@aten("_grouped_mm")
def grouped_matmul(x: Handle, weights: Handle, offs: Any = None, bias: Any = None, **_: Any) -> Handle:
    """`offs` holds the row at which each group ends."""
    supported(x.rank == 2 and weights.rank == 3 and bias is None, "a form other than rows times a stack of matrices")
    return apply("GroupedMatMul", x, weights, offs - apply("Pad", offs, pads=(1, -1)))


register("transformers.grouped_mm_fallback", grouped_matmul)  # what its expert layers call where torch has no kernel


@aten("einsum")
def einstein_sum(equation: str, tensors: list[Handle], path: Any = None, *, meta_outputs: TensorType) -> Handle:
    builder = tensors[0].builder

    def emit(op: str, *inputs: Tensor, **attributes: Any) -> Tensor:
        result: Handle = builder.op(op, *(Handle(builder, x) for x in inputs), **attributes)
        return result.tensor

    return Handle(builder, einsum(emit, equation, [x.to(meta_outputs.dtype).tensor for x in tensors]))


@aten("scaled_dot_product_attention")
def attention(
    query: Handle,
    key: Handle,
    value: Handle,
    attn_mask: Handle | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    meta_outputs: TensorType,
) -> Handle:
    for_inference(dropout_p > 0)
    dtype, shape = meta_outputs
    queries, keys = query.shape[-2], key.shape[-2]
    if is_causal and queries != keys:  # torch aligns the first query with the first key; the IR aligns the last ones
        attn_mask, is_causal = arange(queries)[:, None] >= arange(keys), False

    def with_four_axes(x: Handle, heads: int | None = None) -> Handle:
        x = x.reshape((1,) * (4 - x.rank) + x.shape)
        x = expanded(x, (*shape[:-3], heads or x.shape[-3], *x.shape[-2:])) if len(shape) > 3 else x
        return x.reshape(-1, *x.shape[-3:])

    q = with_four_axes(query.to(dtype), shape[-3] if len(shape) > 3 else None)
    operands = [q, with_four_axes(key.to(dtype)), with_four_axes(value.to(dtype))]
    if attn_mask is not None:
        mask = attn_mask if attn_mask.dtype is DType.BOOL else attn_mask.to(dtype)
        operands.append(with_four_axes(mask) if len(shape) > 4 else mask)
    return apply("Attention", operands, causal=is_causal, scale=scale).reshape(shape)


def attention_scores(query: Handle, key: Handle, mask: Handle | None, is_causal: bool, scale: float) -> Handle:
    """Written out, as a training step needs them."""
    scores: Handle = apply("MatMul", query, key, transpose_b=True) * scale
    if is_causal:
        mask = arange(query.shape[-2])[:, None] >= arange(key.shape[-2])
    if mask is None:
        return scores
    return apply("Where", mask, scores, -math.inf) if mask.dtype is DType.BOOL else scores + mask.to(scores.dtype)


@aten("_scaled_dot_product_flash_attention_for_cpu")
def attention_for_training(
    query: Handle,
    key: Handle,
    value: Handle,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Handle | None = None,
    scale: float | None = None,
    meta_outputs: list[TensorType],
) -> list[Handle]:
    """It also gives the logarithm of each softmax's sum."""
    keys = repeated_heads(key, query.shape[1])
    scores = attention_scores(query, keys, attn_mask, is_causal, query.shape[-1] ** -0.5 if scale is None else scale)
    result = attention(query, key, value, attn_mask, dropout_p, is_causal, scale, meta_outputs=meta_outputs[0])
    return [result, apply("ReduceLogSumExp", scores, axes=3, keepdims=False)]


def repeated_heads(x: Handle, heads: int) -> Handle:
    shape = (*x.shape[:2], heads // x.shape[1], *x.shape[2:])
    return expanded(x[:, :, None], shape).reshape(x.shape[0], heads, *x.shape[2:])
