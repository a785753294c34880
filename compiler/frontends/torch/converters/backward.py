"""The gradients of activations, losses and views. Each is a few elementwise ops, which fuse into one kernel."""

import math
from collections.abc import Callable
from typing import Any

from compiler.frontends.builder import Handle, apply
from compiler.frontends.torch.converters import indexing, views
from compiler.frontends.torch.converters.common import expanded, filled, supported
from compiler.frontends.torch.converters.losses import MEAN, class_weights, is_target
from compiler.frontends.torch.registry import aten
from compiler.ir import TensorType


def _where(condition: Handle, gradient: Any, otherwise: Any = 0.0) -> Handle:
    return apply("Where", condition, gradient, otherwise)


def _sum(x: Handle, dim: int) -> Handle:
    return apply("ReduceSum", x, axes=dim, keepdims=True)


aten("threshold_backward")(lambda gradient, x, threshold: _where(x > threshold, gradient))
aten("hardtanh_backward")(lambda gradient, x, low, high: _where((x > low) & (x < high), gradient))
aten("leaky_relu_backward")(lambda gradient, x, slope, _: _where(x > 0, gradient, gradient * slope))
aten("hardsigmoid_backward")(lambda gradient, x: _where(abs(x) < 3, gradient * (1 / 6)))
aten("hardswish_backward")(lambda gradient, x: _where(x > -3, _where(x < 3, gradient * (x * (1 / 3) + 0.5), gradient)))
aten("sigmoid_backward")(lambda gradient, y: gradient * y * (1 - y))
aten("tanh_backward")(lambda gradient, y: gradient * (1 - y * y))
aten("softplus_backward")(lambda gradient, x, beta, _: gradient * apply("Sigmoid", x * beta))
aten("native_dropout_backward")(lambda gradient, mask, scale: _where(mask, gradient * scale))
aten("_softmax_backward_data")(lambda gradient, y, dim, _: y * (gradient - _sum(gradient * y, dim)))
aten("_log_softmax_backward_data")(lambda gradient, y, dim, _: gradient - apply("Exp", y) * _sum(gradient, dim))


@aten("silu_backward")
def silu(gradient: Handle, x: Handle) -> Handle:
    gate: Handle = apply("Sigmoid", x)
    return gradient * gate * (1 + x * (1 - gate))


@aten("mish_backward")
def mish(gradient: Handle, x: Handle) -> Handle:
    gate: Handle = apply("Tanh", apply("Softplus", x))
    return gradient * (gate + x * apply("Sigmoid", x) * (1 - gate * gate))


@aten("gelu_backward")
def gelu(gradient: Handle, x: Handle, approximate: str = "none") -> Handle:
    if approximate == "tanh":
        root = math.sqrt(2 / math.pi)
        gate: Handle = apply("Tanh", (x + x * x * x * 0.044715) * root)
        return gradient * 0.5 * (1 + gate + x * (1 - gate * gate) * (root + x * x * (3 * 0.044715 * root)))
    density = apply("Exp", x * x * -0.5) * (2 * math.pi) ** -0.5
    return gradient * (apply("Erf", x * 0.5**0.5) * 0.5 + 0.5 + x * density)


@aten("elu_backward")
def elu(gradient: Handle, alpha: float, scale: float, input_scale: float, is_result: bool, x: Handle) -> Handle:
    below = x + alpha * scale if is_result else apply("Exp", x * input_scale) * (alpha * scale)
    return gradient * _where(x > 0, float(scale), below * input_scale)


def _of_loss(slope: Callable[..., Handle]) -> Callable[..., Handle]:
    def convert(gradient: Handle, x: Handle, target: Handle, reduction: int, *options: float) -> Handle:
        return slope(x - target, *options) * (gradient / math.prod(x.shape) if reduction == MEAN else gradient)

    return convert


aten("mse_loss_backward")(_of_loss(lambda error: error * 2))
aten("huber_loss_backward")(_of_loss(lambda error, delta: apply("Clip", error, min=-delta, max=delta)))
aten("smooth_l1_loss_backward")(
    _of_loss(lambda error, beta: apply("Clip", error / beta, min=-1.0, max=1.0) if beta else apply("Sign", error))
)


@aten("nll_loss_backward nll_loss2d_backward")
def negative_log_likelihood(
    gradient: Handle, x: Handle, target: Handle, weight: Any, reduction: int, ignore_index: int, total: Handle
) -> Handle:
    share = -class_weights(x, target, weight, ignore_index) * (gradient / total if reduction == MEAN else gradient)
    return _where(is_target(x, target), share[:, None] if x.rank > 1 else share)


@aten("embedding_dense_backward")
def embedding(gradient: Handle, indices: Handle, rows: int, padding_idx: int, scale_grad_by_freq: bool) -> Handle:
    supported(not scale_grad_by_freq, "scale_grad_by_freq")
    if padding_idx >= 0:
        gradient = _where(apply("Equal", indices, padding_idx)[..., None], 0.0, gradient)
    return indexing.index_put(filled((rows, gradient.shape[-1]), 0, gradient.dtype), [indices], gradient, True)


@aten("slice_backward")
def of_slice(
    gradient: Handle, _: Any, dim: int, start: int, end: int, step: int, *, meta_outputs: TensorType
) -> Handle:
    return views.slice_scatter(filled(meta_outputs.shape, 0, gradient.dtype), gradient, dim, start, end, step)


@aten("select_backward")
def of_select(gradient: Handle, _: Any, dim: int, index: int, *, meta_outputs: TensorType) -> Handle:
    return views.select_scatter(filled(meta_outputs.shape, 0, gradient.dtype), gradient, dim, index)


def _of_pool(spatial: int) -> None:
    def window(kernel: Any, stride: Any, padding: Any) -> dict[str, Any]:
        kernel, strides, pads = ((list(sizes) * spatial)[:spatial] for sizes in (kernel, stride or kernel, padding))
        return {"kernel": kernel, "strides": strides, "pads": pads * 2}

    @aten(f"max_pool{spatial}d_with_indices_backward")
    def of_max(gradient: Handle, x: Handle, kernel: Any, stride: Any, padding: Any, dilation: Any, *_: Any) -> Handle:
        return apply(
            "MaxPoolGrad", x, gradient, dilations=(dilation * spatial)[:spatial], **window(kernel, stride, padding)
        )

    @aten(f"avg_pool{spatial}d_backward")
    def of_average(gradient: Handle, x: Handle, kernel: Any, stride: Any, padding: Any, *options: Any) -> Handle:
        counting = {"count_include_pad": options[1], "divisor": options[2]}
        return apply("AveragePoolGrad", gradient, sizes=x.shape[2:], **counting, **window(kernel, stride, padding))

    @aten(f"_adaptive_avg_pool{spatial}d_backward")
    def of_adaptive(gradient: Handle, x: Handle) -> Handle:
        pairs = list(zip(x.shape[2:], gradient.shape[2:]))
        supported(not any(size % count for size, count in pairs), "an output size that does not divide the input's")
        if all(count == 1 for _, count in pairs):
            return expanded(gradient / math.prod(x.shape[2:]), x.shape)
        return of_average(gradient, x, [size // count for size, count in pairs], (), [0], False, True, None)


_of_pool(2)
_of_pool(3)
