"""Convolutions."""

import math
from functools import partial
from typing import Any

from compiler.errors import ShapeError
from compiler.ir import ND, DType, Format, Layout, Shape, Tensor, TensorType
from compiler.ir.layout import storage_shape
from compiler.ops import Family
from npusim.silicon.profiles import Operand
from npusim.silicon.replay.draft import Draft, Rebuilder
from npusim.silicon.replay.geometry import divisors, padding, plain_kernel, plain_stride
from npusim.silicon.replay.operands import View, channel_first, format_of, native_layout
from npusim.silicon.replay.rebuilders.elementwise import finish

KERNEL = ("kernel", "kernel_size", "kernel_shape", "ksize")


def _conv(draft: Draft, op: str = "Conv", converts: bool = False) -> None:
    """With `converts`, plain tensors mean a framework call, which also converts them to blocks and back."""
    image, filter_, *rest = draft.inputs
    output = draft.outputs[0]
    draft.on_cube(image)
    x_view, y_view = channel_first(image), channel_first(output)
    has_bias = rest and abs(rest[0].elements - y_view.shape[1]) < 32
    if has_bias and y_view.layout != ND and 0 <= y_view.shape[1] - rest[0].elements < y_view.layout.c0:
        y_view = _with_channels(y_view, rest[0].elements)
    bias = draft.take(rest.pop(0), View(y_view.shape[1:2]), weight=True) if has_bias else None
    x_view, w_view, y_view, groups = _filter(draft, filter_, x_view, y_view)
    x, w = draft.take(image, x_view), draft.take(filter_, w_view, weight=True)
    if converts := converts and _needs_blocks(draft, x, w):
        x, w = _in_blocks(draft, x, w, groups)
    attributes = window(draft, x.shape[2:], y_view.shape[2:], w.shape[2:]) | _cube(draft, x, output)
    y = draft.apply(op, x, w, *([bias] if bias else []), groups=groups, **attributes)
    if converts:
        y.layout = x.layout
        y = draft.converted(y, ND)
    finish(draft, y, rest, y_view)


def _needs_blocks(draft: Draft, x: Tensor, w: Tensor) -> bool:
    return x.layout == w.layout == ND and not draft.chip.features.register_vector


def _in_blocks(draft: Draft, x: Tensor, w: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    draft.note("a call on plain tensors: its three layout conversions are included")
    image, filter_ = native_layout(Format.NC1HWC0, x.dtype), native_layout(Format.FRACTAL_Z, w.dtype, groups)
    return draft.converted(x, image), draft.converted(w, filter_)


def _conv_transpose(draft: Draft) -> None:
    """Also the gradient of a convolution's input, which lists the filter first."""
    operands = [x for x in draft.inputs if len(x.shape) > 2]
    filter_first = "backprop" in draft.row.type.lower()
    image, filter_ = operands[1::-1] if filter_first else operands[:2]
    output = draft.outputs[0]
    draft.on_cube(image)
    y_view, w_view, x_view, groups = _filter(draft, filter_, channel_first(output), channel_first(image))
    x, w = draft.take(image, x_view), draft.take(filter_, w_view, weight=True)
    attributes = window(draft, y_view.shape[2:], x.shape[2:], w.shape[2:]) | _cube(draft, x, output)
    if converts := draft.is_call and _needs_blocks(draft, x, w):
        x, w = _in_blocks(draft, x, w, groups)
    result = TensorType(draft.dtype(output), y_view.shape)
    (y,) = draft.declare("ConvTranspose", [x, w], [result], groups=groups, **attributes).outputs
    if converts:
        y.layout = x.layout
        y = draft.converted(y, ND)
    finish(draft, y, operands[2:], y_view)


def _filter_gradient(draft: Draft) -> None:
    """The same products over the same tensors as the forward convolution, summed along other axes."""
    image, gradient = (x for x in draft.inputs if len(x.shape) > 2)
    draft.inputs, draft.outputs = [image, draft.outputs[0]._replace(dtype=image.dtype)], [gradient]
    draft.note("modelled as the forward convolution")
    _conv(draft)


def _cube(draft: Draft, x: Tensor, output: Operand) -> dict[str, Any]:
    dtype = draft.dtype(output)
    hf32 = bool(draft.flag("hf32")) and x.dtype is DType.FP32
    return {"hf32": hf32, "out_dtype": None if dtype is x.dtype and dtype.is_float else dtype}


def _with_channels(view: View, channels: int) -> View:
    return View((view.shape[0], channels, *view.shape[2:]), view.layout)


def _filter(draft: Draft, operand: Operand, x: View, y: View) -> tuple[View, View, View, int]:
    """The views of input, filter and output, with the channels that they agree on, and the groups."""
    inputs, outputs = x.shape[1], y.shape[1]
    if format_of(operand) is not Format.FRACTAL_Z:
        shape = channel_first(operand).shape
        shape = (shape[0], 1, *shape[1:]) if len(shape) < len(x.shape) else shape  # depthwise
        groups = inputs // shape[1] if x.layout == ND else 1
        return _with_channels(x, shape[1] * groups), View(shape), _with_channels(y, shape[0]), groups
    depth, columns, _, c0 = math.prod(operand.shape[:-3]), *operand.shape[-3:]
    if operand.format.startswith("FRACTAL_Z_C04"):
        side = math.isqrt(depth * c0 // 4)
        return _with_channels(x, 4), View((outputs, 4, side, side), Layout(Format.FRACTAL_Z, 4)), y, 1
    given = draft.integers("groups", "group") or tuple(map(int, operand.format.split(":")[1:]))
    depthwise = (outputs,) if "depthwise" in draft.row.type.lower() else ()
    for groups in (*given, *depthwise, 1, *reversed(divisors(math.gcd(inputs, outputs))), outputs):
        if groups < 1 or outputs % groups or groups > inputs:
            continue
        layout = Layout(Format.FRACTAL_Z, c0, groups)
        blocks, own_columns, *_ = storage_shape((outputs, inputs // groups, 1), layout)
        if own_columns == columns and depth % blocks == 0 and inputs % groups < max(x.layout.c0, 1):
            kernel = spatial(draft, len(x.shape) - 2, *KERNEL) or plain_kernel(
                depth // blocks, x.shape[2:], y.shape[2:]
            )
            if groups > 1 and groups not in given:
                draft.note(f"{groups} groups inferred")
            return (
                _with_channels(x, inputs - inputs % groups),
                View((outputs, inputs // groups, *kernel), layout),
                y,
                groups,
            )
    raise ShapeError(f"the filter {list(operand.shape)} does not take {inputs} channels to {outputs}")


def spatial(draft: Draft, rank: int, *names: str) -> Shape:
    """An attribute with a value for each spatial axis, given once for all, for each, or for batch and channels too."""
    values = draft.integers(*names)
    if len(values) == rank + 2:
        return values[1:-1] if draft.inputs[0].format in ("NHWC", "NDHWC") else values[2:]
    return values * rank if len(values) == 1 else values


def window(draft: Draft, sizes: Shape, results: Shape, kernel: Shape) -> dict[str, Any]:
    """Strides, dilations and pads. The pads follow from the others, whichever way the row spells them."""
    rank = len(kernel)
    dilations = spatial(draft, rank, "dilations", "dilation") or (1,) * rank
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    if not (strides := spatial(draft, rank, "strides", "stride")):
        strides = tuple(map(plain_stride, sizes, results, extents))
        draft.note(f"a window of {'x'.join(map(str, kernel))} with stride {'x'.join(map(str, strides))} inferred")
    leading, trailing = zip(*map(padding, sizes, results, extents, strides))
    return {"strides": strides, "dilations": dilations, "pads": leading + trailing}


BY_FAMILY = {Family.CONV: _conv}
BY_TYPE: dict[str, Rebuilder] = {
    **dict.fromkeys(("Conv1D", "Conv2D", "Conv3D", "DepthwiseConv2D"), partial(_conv, converts=True)),
    **dict.fromkeys(("Conv2DV2", "Conv3DV2", "QuantConv2D", "ExtendConv2D"), _conv),
    **dict.fromkeys(
        ("ConvTranspose", "Conv2DTranspose", "Conv2DTransposeD", "Conv3DTranspose", "Deconvolution"), _conv_transpose
    ),
    **dict.fromkeys((f"ConvTranspose{rank}D" for rank in (1, 2, 3)), _conv_transpose),
    **dict.fromkeys((f"{conv}BackpropInput" for conv in ("Conv2D", "Conv3D", "DepthwiseConv2D")), _conv_transpose),
    **dict.fromkeys(("Conv2DBackpropFilter", "Conv3DBackpropFilter"), _filter_gradient),
}
