"""The gradients of convolutions, norms and attention. Those of linear layers are plain matrix products already."""

import math
from collections.abc import Sequence
from typing import Any

from compiler.frontends.builder import Handle, apply
from compiler.frontends.torch.converters.common import supported
from compiler.frontends.torch.converters.linear import attention_scores, repeated_heads
from compiler.frontends.torch.registry import aten
from compiler.ir import Shape
from compiler.ops.windows import Window


def _sum(x: Handle, axes: Sequence[int]) -> Handle:
    return apply("ReduceSum", x, axes=list(axes), keepdims=False) if axes else x


def _all_but_channels(x: Handle) -> list[int]:
    return [0, *range(2, x.rank)]


def _wanted(mask: list[bool], *gradients: Handle) -> list[Handle | None]:
    """The nodes behind the others are dropped, as nothing reads them."""
    return [gradient if wanted else None for wanted, gradient in zip(mask, gradients)]


@aten("convolution_backward")
def convolution(gradient: Handle, x: Handle, weight: Handle, _: Any, *options: Any) -> list[Handle | None]:
    *sizes, transposed, _, groups, mask = options
    strides, pads, dilations = (tuple((list(size) * x.rank)[: x.rank - 2]) for size in sizes)
    window = {"strides": strides, "pads": pads * 2, "dilations": dilations}
    if transposed:
        of_input = apply("Conv", gradient, weight, groups=groups, **window)[tuple(map(slice, x.shape))]
        of_filter = _of_filter(gradient, x, weight.shape, groups, window)
    else:
        axes = zip(x.shape[2:], pads, Window.of(window, weight.shape[2:]).extents, strides)
        unseen = [(size + 2 * pad - extent) % stride for size, pad, extent, stride in axes]
        of_input = apply("ConvTranspose", gradient, weight, groups=groups, output_padding=unseen, **window)
        of_filter = _of_filter(x, gradient, weight.shape, groups, window)
    return _wanted(mask, of_input, of_filter, _sum(gradient, _all_but_channels(gradient)))


def _of_filter(image: Handle, result: Handle, shape: Shape, groups: int, window: dict[str, Shape]) -> Handle:
    """The result's gradient times the image's windows, summed over positions and samples."""
    plain = set(shape[2:]) == set(window["strides"]) == {1} and not any(window["pads"])
    batch, positions = image.shape[0], math.prod(result.shape[2:])
    columns = image if plain else apply("Im2Col", image, kernel=shape[2:], **window)
    a, b = (x.reshape(batch, groups, -1, positions) for x in (result, columns))
    if math.prod(shape) < (a.tensor.elements + b.tensor.elements) // int(batch):  # a product a sample moves less
        return _sum(apply("MatMul", a, b, transpose_b=True), [0]).reshape(shape)
    a, b = (x.permute(1, 2, 0, 3).reshape(groups, -1, batch * positions) for x in (a, b))
    return apply("MatMul", a, b, transpose_b=True).reshape(shape)


def _through_statistics(gradient: Handle, normal: Handle, inverse_deviation: Handle, axes: Sequence[int]) -> Handle:
    """From the gradient of (x - mean) / deviation to that of x, on which both statistics depend."""
    mean, slope = (apply("ReduceMean", y, axes=list(axes), keepdims=True) for y in (gradient, gradient * normal))
    return (gradient - mean - normal * slope) * inverse_deviation


@aten("native_layer_norm_backward")
def layer_norm(
    gradient: Handle, x: Handle, shape: Any, mean: Handle, inverse: Handle, weight: Any, _: Any, mask: list[bool]
) -> list[Handle | None]:
    mean, inverse, first = mean.to(x.dtype), inverse.to(x.dtype), x.rank - len(shape)
    normal, scaled = (x - mean) * inverse, gradient if weight is None else gradient * weight.to(x.dtype)
    of_input = _through_statistics(scaled, normal, inverse, range(first, x.rank))
    return _wanted(mask, of_input, _sum(gradient * normal, range(first)), _sum(gradient, range(first)))


def _by_channel(vector: Handle, x: Handle) -> Handle:
    return vector.to(x.dtype).reshape(-1, *(1,) * (x.rank - 2))


@aten("native_group_norm_backward")
def group_norm(gradient: Handle, x: Handle, mean: Handle, inverse: Handle, weight: Any, *options: Any) -> Any:
    *_, groups, mask = options
    rows, axes = (x.shape[0], groups, -1), _all_but_channels(x)
    mean, inverse = (y.to(x.dtype)[..., None] for y in (mean, inverse))
    normal, scaled = (
        (x.reshape(rows) - mean) * inverse,
        gradient if weight is None else gradient * _by_channel(weight, x),
    )
    of_input = _through_statistics(scaled.reshape(rows), normal, inverse, [2]).reshape(x.shape)
    return _wanted(mask, of_input, _sum(gradient * normal.reshape(x.shape), axes), _sum(gradient, axes))


@aten("native_batch_norm_backward")
def batch_norm(gradient: Handle, x: Handle, weight: Any, *options: Any) -> list[Handle | None]:
    running_mean, running_variance, mean, inverse, training, eps, mask = options
    if not training:
        mean, inverse = running_mean, apply("Rsqrt", running_variance + eps)
    axes, inverse = _all_but_channels(x), _by_channel(inverse, x)
    normal = (x - _by_channel(mean, x)) * inverse
    gain = inverse if weight is None else inverse * _by_channel(weight, x)
    of_input = _through_statistics(gradient, normal, gain, axes) if training else gradient * gain
    return _wanted(mask, of_input, _sum(gradient * normal, axes), _sum(gradient, axes))


@aten("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention(
    gradient: Handle,
    query: Handle,
    key: Handle,
    value: Handle,
    result: Handle,
    _: Handle,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Handle | None = None,
    scale: float | None = None,
) -> list[Handle]:
    """The weights are worked out again, as the fused kernel does."""
    supported(not dropout_p, "dropout inside attention")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    batch, heads, group = query.shape[0], query.shape[1], query.shape[1] // key.shape[1]
    keys, values = repeated_heads(key, heads), repeated_heads(value, heads)
    weights = apply("Softmax", attention_scores(query, keys, attn_mask, is_causal, scale))
    pull = apply("MatMul", gradient, values, transpose_b=True) - apply(
        "ReduceSum", gradient * result, axes=3, keepdims=True
    )
    of_scores = weights * pull * scale
    shared = (apply("MatMul", a, b, transpose_a=True) for a, b in ((of_scores, query), (weights, gradient)))
    return [
        of_scores @ keys,
        *(_sum(x.reshape(batch, -1, group, *x.shape[2:]), [2]) if group > 1 else x for x in shared),
    ]
