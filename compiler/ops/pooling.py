"""Pooling over channel-first tensors. A global pool is a reduction."""

import math
from functools import reduce

import numpy as np

from compiler.ir import Attributes, DType, TensorType
from compiler.ops.registry import Array, Family, Mix, Op, register
from compiler.ops.rules import like_first
from compiler.ops.windows import WINDOW_DEFAULTS, Window


def _infer(attributes: Attributes, x: TensorType) -> TensorType:
    sizes = Window.of(attributes, attributes["kernel"]).output_sizes(x.shape[2:], attributes["ceil_mode"])
    return TensorType(x.dtype, (*x.shape[:2], *sizes))


def _max_pool(attributes: Attributes, x: Array) -> Array:
    window = Window.of(attributes, attributes["kernel"])
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return reduce(np.maximum, window.taps(x, window.output_sizes(x.shape[2:], attributes["ceil_mode"]), lowest))


def _average_pool(attributes: Attributes, x: Array) -> Array:
    window = Window.of(attributes, attributes["kernel"])
    sizes = window.output_sizes(x.shape[2:], attributes["ceil_mode"])
    pads = [(0, 0), (0, 0), *zip(window.leading, window.trailing)]
    counted = np.pad(np.ones((1, 1, *x.shape[2:]), x.dtype), pads, constant_values=attributes["count_include_pad"])
    counts = reduce(np.add, window._replace(leading=(0,) * len(sizes)).taps(counted, sizes))
    return reduce(np.add, window.taps(x, sizes)) / counts


def _sum_pool(attributes: Attributes, x: Array) -> Array:
    window = Window.of(attributes, attributes["kernel"])
    return reduce(np.add, window.taps(x, window.output_sizes(x.shape[2:], attributes["ceil_mode"])))


def _max_pool_indices(attributes: Attributes, x: Array) -> Array:
    """Where in the flattened input each window's first maximum is."""
    window, sizes = Window.of(attributes, attributes["kernel"]), x.shape[2:]
    counts = window.output_sizes(sizes, attributes["ceil_mode"])
    image = np.arange(math.prod(sizes)).reshape(sizes, order="F" if attributes["column_major"] else "C")
    places = image + image.size * np.arange(len(x) * x.shape[1]).reshape(*x.shape[:2], *(1,) * len(sizes))
    best = np.stack(list(window.taps(x.astype(np.float64), counts, -np.inf))).argmax(0)
    return np.take_along_axis(np.stack(list(window.taps(places, counts))), best[None], 0)[0]


def _local_response_norm(attributes: Attributes, x: Array) -> Array:
    size = attributes["size"]
    squares = np.pad(np.moveaxis(x * x, 1, 0), [((size - 1) // 2, size // 2)] + [(0, 0)] * (x.ndim - 1))
    sums = np.moveaxis(reduce(np.add, (squares[first : first + x.shape[1]] for first in range(size))), 0, 1)
    return x / (attributes["bias"] + attributes["alpha"] / size * sums) ** attributes["beta"]


# A pool's mix is per position in its window.
_DEFAULTS = {**WINDOW_DEFAULTS, "ceil_mode": False}
register(Op("MaxPool", Family.POOL, _infer, _max_pool, "MaxPoolV3", Mix(binary=1), defaults=_DEFAULTS))
register(
    Op(
        "AveragePool",
        Family.POOL,
        _infer,
        _average_pool,
        "AvgPoolV2",
        Mix(binary=1),
        defaults={**_DEFAULTS, "count_include_pad": False},
    )
)
register(Op("SumPool", Family.POOL, _infer, _sum_pool, "AvgPoolV2", Mix(binary=1), defaults=_DEFAULTS))
register(
    Op(
        "MaxPoolIndices",
        Family.POOL,
        lambda attributes, x: TensorType(DType.INT64, _infer(attributes, x).shape),
        _max_pool_indices,
        "MaxPoolWithArgmaxV2",
        Mix(binary=3),
        defaults={**_DEFAULTS, "column_major": False},
    )
)
register(
    Op(
        "LRN",
        Family.ELEMENTWISE,
        like_first,
        _local_response_norm,
        mix=lambda attributes: Mix(unary=3, binary=attributes["size"] + 1, exp=2, fp32=True),
    )
)
