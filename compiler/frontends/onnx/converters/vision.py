"""Resizing, sampling and detection."""

import math
from fractions import Fraction

from compiler.frontends.deformable import deformable_conv
from compiler.frontends.onnx.building import CallBuilder
from compiler.frontends.onnx.call import Call, converts
from compiler.frontends.onnx.converters.linear import stated_window
from compiler.ir import Symbolic, Tensor
from compiler.ir.dims import dim_min
from compiler.ops.windows import Window

_MODES = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}


def _scaled_size(size: int, scale: float) -> int:
    if not isinstance(size, Symbolic):
        return math.floor(size * scale)
    ratio = Fraction(scale).limit_denominator(4096)
    return size * ratio.numerator // ratio.denominator


def _operand(call: Call, position: int, attribute: str = "") -> tuple[float, ...]:
    """An absent operand is often written as an empty tensor."""
    tensor = call.optional(position)
    return () if tensor and not tensor.elements else tuple(call.numbers(position, attribute, ()))


@converts("Resize", "Upsample")
def resize(call: Call) -> Tensor:
    x, rank, old = call[0], len(call[0].shape), call.opset < 11 or call.op == "Upsample"
    axes = [call.axis(axis, rank) for axis in call.get("axes", range(rank))]
    sizes, scales, wanted = list(x.shape), [1.0] * rank, _operand(call, 3)
    policy = call.get("keep_aspect_ratio_policy", "stretch")
    if wanted and policy == "stretch":
        scales = []
        for axis, size in zip(axes, wanted, strict=True):
            sizes[axis] = size if isinstance(size, int) else int(size)
    elif wanted:
        ratios = [size / call.fixed(x.shape[axis], "input size") for axis, size in zip(axes, wanted, strict=True)]
        for axis in axes:
            scales[axis] = min(ratios) if policy == "not_larger" else max(ratios)
            sizes[axis] = math.floor(scales[axis] * x.shape[axis] + 0.5)
    else:
        for axis, scale in zip(axes, _operand(call, 1 if old else 2, "scales"), strict=True):
            scales[axis], sizes[axis] = scale, _scaled_size(x.shape[axis], scale)
    coordinates = call.get("coordinate_transformation_mode", "asymmetric" if old else "half_pixel")
    region = [0.0] * rank + [1.0] * rank
    if coordinates == "tf_crop_and_resize":
        for place, edge in zip([*axes, *(rank + axis for axis in axes)], _operand(call, 1), strict=True):
            region[place] = edge
    return call.emit(
        "Resize",
        x,
        sizes=tuple(sizes),
        scales=tuple(scales),
        region=tuple(region),
        mode=_MODES.get(mode := call.get("mode", "nearest"), mode),
        coordinates=coordinates,
        rounding=call.get("nearest_mode", "by_scale" if old else "round_prefer_floor"),
        cubic_a=call.get("cubic_coeff_a", -0.75),
        antialias=bool(call.get("antialias", 0)),
        exclude_outside=bool(call.get("exclude_outside", 0)),
        extrapolation=call.get("extrapolation_value", 0.0),
    )


@converts("GridSample")
def grid_sample(call: Call) -> Tensor:
    mode, padding, corners = call.get("mode", "linear"), call.get("padding_mode", "zeros"), call.get("align_corners", 0)
    attributes = {"mode": _MODES.get(mode, mode), "padding": padding, "align_corners": bool(corners)}
    return call.emit("GridSample", call[0], call[1], **attributes)


@converts("DeformConv")
def deform_conv(call: Call) -> Tensor:
    x, w, offsets, bias, mask = CallBuilder(call).inputs(5)
    return deformable_conv(x, w, offsets, bias, mask, Window.of(stated_window(call), w.shape[2:])).tensor


@converts("Col2Im")
def col2im(call: Call) -> Tensor:
    return call.emit("Col2Im", call[0], sizes=call.numbers(1), kernel=call.numbers(2), **stated_window(call))


@converts("RoiAlign")
def roi_align(call: Call) -> Tensor:
    coordinates = call.get("coordinate_transformation_mode", "half_pixel" if call.opset >= 16 else "")
    return call.emit(
        "RoiAlign",
        *call.inputs,
        sizes=(call.get("output_height", 1), call.get("output_width", 1)),
        mode=call.get("mode", "avg"),
        samples=call.get("sampling_ratio", 0),
        scale=call.get("spatial_scale", 1.0),
        half_pixel=coordinates == "half_pixel",
    )


@converts("NonMaxSuppression")
def non_max_suppression(call: Call) -> Tensor:
    images, classes, boxes = call[1].shape
    per_class = dim_min(max(call.numbers(2, default=(0,))[0], 0), int(boxes))
    return call.emit(
        "NonMaxSuppression",
        *(call.optional(position) for position in (0, 1, 3, 4)),
        per_class=per_class,
        rows=images * classes,
        count=call.data_size(images * classes * per_class),
        centred=bool(call.get("center_point_box", 0)),
    )
