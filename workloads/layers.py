"""Layers that networks share. Weights are scaled so that activations keep a spread near 1, well inside fp16."""

import math

from compiler.frontends.builder import Handle, apply


def spread(fan_in: int, gain: float = 1.0) -> tuple[float, float]:
    """The uniform range that multiplies a signal's spread by `gain` when `fan_in` products are summed."""
    limit = gain * math.sqrt(3 / fan_in)
    return -limit, limit


def vector(x: Handle, size: int, low: float = -0.1, high: float = 0.1) -> Handle:
    return x.builder.weight((size,), x.dtype, values=(low, high))


def linear(x: Handle, name: str, features: int, gain: float = 1.0) -> Handle:
    with x.builder.scope(name):
        weight = x.builder.weight((x.shape[-1], features), x.dtype, values=spread(x.shape[-1], gain))
        return apply("MatMul", x, weight, vector(x, features))


def layer_norm(x: Handle, name: str, epsilon: float = 1e-5) -> Handle:
    with x.builder.scope(name):
        return apply("LayerNorm", x, vector(x, x.shape[-1], 0.8, 1.2), vector(x, x.shape[-1]), epsilon=epsilon)


def rms_norm(x: Handle, name: str, epsilon: float = 1e-5) -> Handle:
    with x.builder.scope(name):
        return apply("RmsNorm", x, vector(x, x.shape[-1], 0.8, 1.2), epsilon=epsilon)


def conv(
    x: Handle,
    name: str,
    filters: int,
    kernel: int = 1,
    stride: int = 1,
    *,
    pad: int | None = None,
    groups: int = 1,
    norm: bool = True,
    activation: str | None = "relu",
    gain: float = 1.0,
) -> Handle:
    """A convolution with BatchNorm or else a bias, then `relu`, `relu6` or nothing."""
    builder, depth = x.builder, x.shape[1] // groups
    with builder.scope(name):
        values = spread(depth * kernel * kernel, gain * (math.sqrt(2) if activation else 1))
        weight = builder.weight((filters, depth, kernel, kernel), x.dtype, values=values)
        bias = [] if norm else [vector(x, filters)]
        y = apply("Conv", x, weight, *bias, strides=stride, pads=kernel // 2 if pad is None else pad, groups=groups)
        if norm:
            scale, variance = vector(x, filters, 0.8, 1.2), vector(x, filters, 0.8, 1.2)
            y = apply("BatchNorm", y, scale, vector(x, filters), vector(x, filters), variance)
        if activation == "relu6":
            return apply("Clip", y, min=0.0, max=6.0)
        return apply("Relu", y) if activation else y


def max_pool(x: Handle, name: str, kernel: int, stride: int, pad: int = 0, ceil_mode: bool = False) -> Handle:
    with x.builder.scope(name):
        return apply("MaxPool", x, kernel=kernel, strides=stride, pads=pad, ceil_mode=ceil_mode)


def global_pool(x: Handle) -> Handle:
    with x.builder.scope("avgpool"):
        return apply("ReduceMean", x, axes=(2, 3), keepdims=True).reshape(x.shape[:2])
