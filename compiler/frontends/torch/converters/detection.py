"""torchvision's ops."""

from typing import Any

from compiler.frontends.builder import Handle, apply
from compiler.frontends.deformable import deformable_conv
from compiler.frontends.torch.converters.common import data_size, tensor
from compiler.frontends.torch.registry import register
from compiler.ir import DType
from compiler.ops.windows import Window


def nms(boxes: Handle, scores: Handle, iou_threshold: float) -> Handle:
    most, overlap = int(scores.shape[0]), tensor(iou_threshold, DType.FP32)
    sizes = {"per_class": most, "count": data_size("nms", most), "rows": 1}
    chosen: Handle = apply("NonMaxSuppression", boxes[None], scores[None, None], overlap, **sizes)
    return chosen[:, 2]


def roi_align(x: Handle, rois: Handle, scale: float, height: int, width: int, samples: int, aligned: bool) -> Handle:
    attributes = {"sizes": (height, width), "scale": scale, "samples": max(samples, 0), "half_pixel": aligned}
    return apply("RoiAlign", x, rois[:, 1:], rois[:, 0].to(DType.INT32), **attributes)


def deform_conv2d(x: Handle, weight: Handle, offsets: Handle, mask: Handle, bias: Handle, *options: Any) -> Handle:
    """The options are the strides, pads and dilations, both kinds of groups, and whether the mask counts."""
    window = Window(weight.shape[2:], options[0:2], options[4:6], options[2:4], options[2:4])
    return deformable_conv(x, weight, offsets, bias, mask if options[8] else None, window)


for _function in (nms, roi_align, deform_conv2d):
    register(f"torchvision.{_function.__name__}", _function)
