"""Deformable convolution: sample the image at every moved tap, then weigh the samples with a pointwise convolution."""

import math

import numpy as np

from compiler.errors import UnsupportedError
from compiler.frontends.builder import Handle, apply
from compiler.ir.dims import symbols_in
from compiler.ops.windows import Window


def deformable_conv(
    x: Handle, w: Handle, offsets: Handle, bias: Handle | None, mask: Handle | None, window: Window
) -> Handle:
    """The shapes tell the groups of the filter and of the offsets."""
    sizes, counts = x.shape[2:], offsets.shape[2:]
    if symbols_in(sizes):
        raise UnsupportedError("A deformable convolution needs a fixed image size. Give one in --input-shape.")
    rank, taps = len(sizes), math.prod(window.kernel)
    images = x.shape[0] * (offsets.shape[1] // (rank * taps))
    tap, place = np.indices(window.kernel).reshape(rank, -1).T, np.indices(counts).reshape(rank, -1).T
    unmoved = (tap * window.dilations)[:, None] + place * window.strides - window.leading
    moves = offsets.reshape(images, taps, rank, -1).permute(0, 1, 3, 2)
    grid = moves * (2 / np.array(sizes)) + ((2 * unmoved + 1) / sizes - 1)
    grid = apply("Slice", grid, starts=(0, 0, 0, rank - 1), sizes=grid.shape, steps=(1, 1, 1, -1))
    samples = apply(
        "GridSample", x.reshape(images, -1, *sizes), grid.reshape(images, taps, *(1,) * (rank - 2), -1, rank)
    )
    if mask is not None:
        samples = samples * mask.reshape(images, 1, *samples.shape[2:])
    columns, weights = samples.reshape(x.shape[0], -1, *counts), w.reshape(w.shape[0], -1, *(1,) * rank)
    return apply("Conv", columns, weights, *([] if bias is None else [bias]), groups=x.shape[1] // w.shape[1])
