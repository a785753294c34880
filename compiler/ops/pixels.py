"""AIPP, which turns a frame of 8-bit pixels into a model's input."""

from typing import NamedTuple

import numpy as np

from compiler.ir import Attributes, DType, Shape, TensorType
from compiler.ops import linear, resampling  # noqa: F401
from compiler.ops.registry import OPS, Array, Family, Mix, Op, register

PLANES = {"RGB888_U8": 3, "XRGB8888_U8": 4, "YUV420SP_U8": 1, "YUV400_U8": 1}


class PixelOps(NamedTuple):
    """In the order in which they are taken. A frame is [images, planes, rows, columns]."""

    input_format: str
    crop: Shape
    """The top, left, height and width; or nothing."""
    size: Shape
    """The height and width to resize to; or nothing."""
    order: Shape
    """Which of the frame's channels come first, second and so on."""
    matrix: Shape
    """The colour conversion, in 256ths, row by row, and then its three biases; or nothing."""
    shifts: tuple[float, ...]
    gains: tuple[float, ...]
    """One for each channel of the result."""
    pads: Shape
    """Top, left, bottom and right."""
    pad_value: float

    def frame_shape(self, images: int, height: int, width: int) -> Shape:
        """YUV420SP has half as many rows again, which hold U and V in turn for each square of four pixels."""
        return images, PLANES[self.input_format], height * 3 // 2 if self.is_subsampled else height, width

    def result_shape(self, frame: Shape) -> Shape:
        height, width = self.size or self.crop[2:] or (frame[2] * 2 // 3 if self.is_subsampled else frame[2], frame[3])
        return frame[0], len(self.gains), height + sum(self.pads[::2]), width + sum(self.pads[1::2])

    @property
    def is_subsampled(self) -> bool:
        return self.input_format == "YUV420SP_U8"


def _preprocess(attributes: Attributes, frame: Array) -> Array:
    steps, x = PixelOps(*attributes["steps"]), frame.astype(np.float32)
    if steps.is_subsampled:
        luma, chroma = np.split(x, [x.shape[2] * 2 // 3], 2)
        x = np.concatenate([luma, *(chroma[..., first::2].repeat(2, 2).repeat(2, 3) for first in (0, 1))], 1)
    if steps.crop:
        top, left, height, width = steps.crop
        x = x[:, :, top : top + height, left : left + width]
    if steps.size:
        resize = OPS["Resize"]
        x = np.rint(resize.value({**resize.defaults, "mode": "linear", "sizes": (*x.shape[:2], *steps.size)}, x))
    x = x[:, list(steps.order)]
    if steps.matrix:
        matrix, biases = np.reshape(steps.matrix[:9], (3, 3)), np.reshape(steps.matrix[9:], (3, 1, 1))
        before, after = (biases, 0) if steps.input_format.startswith("YUV") else (0, biases)
        x = np.clip(np.floor(np.einsum("oc,nchw->nohw", matrix, x[:, :3] - before) / 256) + after, 0, 255)
    shifts, gains = (np.reshape(vector, (-1, 1, 1)) for vector in (steps.shifts, steps.gains))
    pads = [(0, 0), (0, 0), steps.pads[::2], steps.pads[1::2]]
    return np.pad((x[:, : len(gains)] - shifts) * gains, pads, constant_values=steps.pad_value).astype(np.float32)


def _infer(attributes: Attributes, frame: TensorType) -> TensorType:
    return TensorType(attributes.get("to", DType.FP32), PixelOps(*attributes["steps"]).result_shape(frame.shape))


register(
    Op(
        "Aipp",
        Family.ELEMENTWISE,
        _infer,
        _preprocess,
        mix=lambda attributes: Mix(unary=2, binary=3 * bool(PixelOps(*attributes["steps"]).matrix)),
    )
)
# A convolution that takes those steps as it loads the frame into L1.
register(
    Op(
        "AippConv",
        Family.CONV,
        lambda attributes, frame, *others: linear.infer_conv(attributes, _infer(attributes, frame), *others),
        lambda attributes, frame, *others: linear.conv(attributes, _preprocess(attributes, frame), *others),
        "Conv2D",
        defaults=linear.CONV_DEFAULTS,
    )
)
