"""Convolution, pooling, padding and resampling."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from compiler.frontends.builder import Handle, apply
from compiler.frontends.torch.converters.common import optional, supported, tensor
from compiler.frontends.torch.registry import aten
from compiler.frontends.torch.sizes import require_fixed
from compiler.ir import TensorType, ceil_div

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _batched(x: Handle, spatial: int, function: Callable[[Handle], Handle]) -> Handle:
    """torch also takes a single image with no batch axis."""
    return function(x) if x.rank == spatial + 2 else function(x[None])[0]


@aten("convolution _convolution")
def convolution(x: Handle, weight: Handle, bias: Any, *options: Any, meta_outputs: TensorType) -> Handle:
    stride, padding, dilation, transposed, output_padding, groups = options[:6]
    dtype, spatial = meta_outputs.dtype, weight.rank - 2
    if isinstance(padding, str):
        spacing = dilation * spatial if len(dilation) == 1 else dilation
        totals = [(size - 1) * step * (padding == "same") for size, step in zip(weight.shape[2:], spacing)]
        padding = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    window = {"strides": stride, "pads": padding, "dilations": dilation, "groups": groups}
    window |= {"output_padding": output_padding} if transposed else {}
    op, others = "ConvTranspose" if transposed else "Conv", [weight.to(dtype), *optional(bias, dtype)]
    return _batched(x.to(dtype), spatial, lambda images: apply(op, images, *others, **window))


@aten("conv1d conv2d conv3d")
def conv(
    x: Handle,
    weight: Handle,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = (1,),
    groups: int = 1,
    *,
    meta_outputs: TensorType,
) -> Handle:
    return convolution(x, weight, bias, stride, padding, dilation, False, 0, groups, meta_outputs=meta_outputs)


@aten("conv_transpose1d conv_transpose2d conv_transpose3d")
def conv_transpose(
    x: Handle,
    weight: Handle,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    *,
    meta_outputs: TensorType,
) -> Handle:
    options = stride, padding, dilation, True, output_padding, groups
    return convolution(x, weight, bias, *options, meta_outputs=meta_outputs)


def _pools(spatial: int) -> None:
    def pool(op: str, x: Handle, kernel: Any, stride: Any, padding: Any, **others: Any) -> Handle:
        window = {"kernel": kernel, "strides": stride or kernel, "pads": padding}
        return _batched(x, spatial, lambda images: apply(op, images, **window, **others))

    @aten(f"max_pool{spatial}d")
    def max_pool(
        x: Handle,
        kernel_size: Any,
        stride: Any = (),
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        *,
        op: str = "MaxPool",
    ) -> Handle:
        return pool(op, x, kernel_size, stride, padding, dilations=dilation, ceil_mode=ceil_mode)

    @aten(f"avg_pool{spatial}d")
    def average_pool(
        x: Handle,
        kernel_size: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Handle:
        if divisor_override:
            return pool("SumPool", x, kernel_size, stride, padding, ceil_mode=ceil_mode) * (1 / divisor_override)
        flags = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
        return pool("AveragePool", x, kernel_size, stride, padding, **flags)

    def adaptive(kind: str, x: Handle, shape: tuple[int, ...]) -> Handle:
        sizes, counts = x.shape[-spatial:], shape[-spatial:]
        if all(count == 1 for count in counts):
            return apply("ReduceMax" if kind == "Max" else "ReduceMean", x, axes=range(-spatial, 0), keepdims=True)
        require_fixed(*sizes, *counts)
        if not any(size % count for size, count in zip(sizes, counts)):
            kernel = [size // count for size, count in zip(sizes, counts)]
            return x if sizes == counts else pool(f"{kind}Pool", x, kernel, kernel, 0)
        supported(kind == "Average", "an output size that does not divide the input's")
        for axis, size, count in zip(range(-spatial, 0), sizes, counts):
            x = (x.transpose(axis, -1) @ tensor(_averaging_matrix(size, count), x.dtype)).transpose(axis, -1)
        return x

    @aten(f"max_pool{spatial}d_with_indices")
    def max_pool_with_indices(x: Handle, *arguments: Any, **keywords: Any) -> tuple[Handle, Handle]:
        places = max_pool(x, *arguments, op="MaxPoolIndices", **keywords)
        return max_pool(x, *arguments, **keywords), apply(
            "Mod", places, tensor(math.prod(x.shape[-spatial:]), places.dtype)
        )

    aten(f"adaptive_max_pool{spatial}d")(
        lambda x, _, *, meta_outputs: (adaptive("Max", x, meta_outputs[0].shape), None)
    )
    names = f"adaptive_avg_pool{spatial}d _adaptive_avg_pool{spatial}d"
    aten(names)(lambda x, _, *, meta_outputs: adaptive("Average", x, meta_outputs.shape))
    aten(f"reflection_pad{spatial}d")(lambda x, padding: pad(x, padding, "reflect"))
    aten(f"replication_pad{spatial}d")(lambda x, padding: pad(x, padding, "replicate"))


def _averaging_matrix(size: int, count: int) -> Any:
    """Windows of uneven width, as a product."""
    matrix = np.zeros((size, count), np.float32)
    for index in range(count):
        start, end = index * size // count, ceil_div((index + 1) * size, count)
        matrix[start:end, index] = 1 / (end - start)
    return matrix


@aten("pad")
def pad(x: Handle, pad: list[int], mode: str = "constant", value: Any = None) -> Handle:
    """torch lists pairs of pads from the last axis backwards."""
    if all(amount == 0 for amount in pad):
        return x
    untouched = [0] * (x.rank - len(pad) // 2)
    pads = [*untouched, *pad[-2::-2], *untouched, *pad[::-2]]
    return apply("Pad", x, *([tensor(value, x.dtype)] if value else []), pads=pads, mode=_PAD_MODES[mode])


aten("constant_pad_nd")(lambda x, padding, value=0: pad(x, padding, "constant", value))


def _upsample(mode: str, coordinates: str, **fixed_attributes: Any) -> Any:
    def convert(x: Handle, output_size: Any, *options: Any, meta_outputs: TensorType) -> Handle:
        """After the size come `align_corners`, unless nearest, and the scale factors, in a list or one by one."""
        corners, options = (False, options) if mode == "nearest" else (options[0], options[1:])
        factors = options[0] if options and isinstance(options[0], list) else options
        scales = (1.0, 1.0, *factors) if len(factors) == x.rank - 2 and all(factors) and not corners else ()
        attributes = {"mode": mode, "coordinates": "align_corners" if corners else coordinates, "scales": scales}
        return apply("Resize", x, sizes=meta_outputs.shape, **attributes, **fixed_attributes)

    return convert


for _spatial in (1, 2, 3):
    _pools(_spatial)
    aten(f"upsample_nearest{_spatial}d")(_upsample("nearest", "asymmetric", rounding="floor"))
    aten(f"_upsample_nearest_exact{_spatial}d")(_upsample("nearest", "half_pixel", rounding="round_prefer_ceil"))
aten("upsample_linear1d upsample_bilinear2d upsample_trilinear3d")(_upsample("linear", "half_pixel"))
aten("upsample_bicubic2d")(_upsample("cubic", "half_pixel"))
aten("_upsample_bilinear2d_aa")(_upsample("linear", "half_pixel", antialias=True, exclude_outside=True))
aten("_upsample_bicubic2d_aa")(_upsample("cubic", "half_pixel", antialias=True, exclude_outside=True, cubic_a=-0.5))


@aten("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(x: Handle, grid: Handle, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Handle:
    mode, padding = ("linear", "nearest", "cubic")[interpolation_mode], ("zeros", "border", "reflection")[padding_mode]
    return apply("GridSample", x, grid, mode=mode, padding=padding, align_corners=align_corners)


@aten("pixel_shuffle")
def pixel_shuffle(x: Handle, factor: int, *, meta_outputs: TensorType) -> Handle:
    blocks = x.reshape(math.prod(meta_outputs.shape[:-2]), factor, factor, *x.shape[-2:])
    return blocks.permute(0, 3, 1, 4, 2).reshape(meta_outputs.shape)


@aten("pixel_unshuffle")
def pixel_unshuffle(x: Handle, factor: int, *, meta_outputs: TensorType) -> Handle:
    height, width = meta_outputs.shape[-2:]
    blocks = x.reshape(math.prod(x.shape[:-2]), height, factor, width, factor)
    return blocks.permute(0, 2, 4, 1, 3).reshape(meta_outputs.shape)
