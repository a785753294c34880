"""Sliding windows over channel-first tensors, for convolution and pooling.

`pads` lists every spatial axis's leading padding, then every trailing one. An empty attribute means its plain value.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from compiler.ir import Attributes, Shape, ceil_div
from compiler.ops.registry import Array
from compiler.ops.rules import require

WINDOW_DEFAULTS = {"strides": (), "pads": (), "dilations": ()}


class Window(NamedTuple):
    kernel: Shape
    strides: Shape
    dilations: Shape
    leading: Shape
    trailing: Shape

    @staticmethod
    def of(attributes: Attributes, kernel: Shape) -> "Window":
        rank = len(kernel)
        strides, dilations = attributes["strides"] or (1,) * rank, attributes["dilations"] or (1,) * rank
        pads = attributes["pads"] or (0,) * 2 * rank
        require(2 * len(strides) == 2 * len(dilations) == len(pads) == 2 * rank, f"its window needs {rank} axes.")
        require(min(*kernel, *strides, *dilations) > 0, "kernel sizes, strides and dilations must be positive.")
        return Window(tuple(kernel), strides, dilations, pads[:rank], pads[rank:])

    @property
    def extents(self) -> Shape:
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations))

    def output_sizes(self, sizes: Shape, ceil_mode: bool = False) -> Shape:
        require(len(sizes) == len(self.kernel), f"its input needs {len(self.kernel)} spatial axes.")
        result = []
        for size, extent, stride, leading, trailing in zip(sizes, self.extents, self.strides, *self[3:]):
            span = size + leading + trailing - extent
            count = (ceil_div(span, stride) if ceil_mode else span // stride) + 1
            require(count > 0, f"its window of {extent} is larger than the padded input of {span + extent}.")
            starts_in_padding = ceil_mode and (count - 1) * stride >= size + leading
            result.append(count - 1 if starts_in_padding else count)
        return tuple(result)

    def taps(self, x: Array, output_sizes: Shape, fill: float = 0) -> Iterator[Array]:
        """For each position in the window, in row-major order, the input element that every output sees there."""
        needed = [(n - 1) * stride + extent for n, stride, extent in zip(output_sizes, self.strides, self.extents)]
        pads = [(lead, max(0, n - lead - size)) for n, lead, size in zip(needed, self.leading, x.shape[2:])]
        if any(map(any, pads)):
            x = np.pad(x, [(0, 0), (0, 0), *pads], constant_values=fill)
        for offsets in itertools.product(*map(range, self.kernel)):
            axes = zip(offsets, self.dilations, output_sizes, self.strides)
            yield x[
                (
                    slice(None),
                    slice(None),
                    *(slice(i * d, i * d + (n - 1) * stride + 1, stride) for i, d, n, stride in axes),
                )
            ]

    def overlap_add(self, columns: Array, sizes: Shape) -> Array:
        """The transpose of `taps`: sums [batch, channels, window positions, ...] into an image of `sizes`."""
        counts = columns.shape[3:]
        reach = [(n - 1) * stride + extent for n, stride, extent in zip(counts, self.strides, self.extents)]
        y = np.zeros((*columns.shape[:2], *reach), columns.dtype)
        for position, tap in enumerate(self._replace(leading=(0,) * len(sizes)).taps(y, counts)):
            tap += columns[:, :, position]
        pads = [(max(-lead, 0), max(lead + size - n, 0)) for lead, size, n in zip(self.leading, sizes, reach)]
        kept = (slice(max(lead, 0), max(lead, 0) + size) for lead, size in zip(self.leading, sizes))
        return np.pad(y, [(0, 0), (0, 0), *pads])[(slice(None), slice(None), *kept)]
